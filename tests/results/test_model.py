"""Random scripts run as jobs, retries and trials. Each delivered tree must be what a model says was left."""

import os
import random

import pytest

import farcast as api

SUBMITTED = {"out/base": "base\n", "out/deep/kept": "kept\n", "src/code": "code\n"}
OUTPUTS = ("out/a", "out/b", "out/deep/c", "out/new/d", "$OUT/e", "$OUT/sub/f")
SCRATCH = ("last", "ckpt/step")
"""These stay in the workspace, where a later script writes into the same file."""
SEEDS = [int(seed) for seed in os.environ.get("FARCAST_TEST_SEEDS", "1 2 3").split()]


class File:
    def __init__(self, text, *, is_touched=True):
        self.text, self.is_touched, self.mode, self.time = text, is_touched, 0o644, None


class Model:
    """A workspace. A path holds a `File`, which hard links share, or the path that a symbolic link leads to."""

    def __init__(self, chance):
        self.chance = chance
        self.paths = {path: File(text, is_touched=False) for path, text in SUBMITTED.items()}

    def script(self):
        steps = (self.write, self.write, self.append, self.link, self.symlink, self.rename, self.chmod, self.delete)
        lines = [self.chance.choice((*steps, self.set_time))() for _ in range(self.chance.randint(3, 12))]
        return "\n".join(["mkdir -p out/deep out/new ckpt $OUT/sub", *filter(None, lines)])

    def left(self, top):
        """Each file that is to arrive from under `top`, with links followed."""
        own = {path: self.paths.get(one) if isinstance(one, str) else one for path, one in self.paths.items()}
        return {
            path.removeprefix(top): (file.text, bool(file.mode & 0o100), file.time)
            for path, file in own.items()
            if path.startswith(top) and isinstance(file, File) and (file.is_touched or file is not self.paths[path])
        }

    def write(self):
        path, text = self.chance.choice((*OUTPUTS, *SCRATCH, *SUBMITTED)), f"{self.chance.randrange(10, 99)}"
        if not isinstance(file := self.paths.get(path), File):
            self.paths[path] = File(f"{text}\n")
            clear = f"! test -e {path} || chmod 644 {path}" if path in SCRATCH else f"rm -f {path}"
            return f"{clear}; echo {text} > {path}"
        file.text, file.is_touched, file.mode, file.time = f"{text}\n", True, 0o644, None
        return f"chmod 644 {path}; echo {text} > {path}"

    def append(self):
        if path := self._touch():
            file = self.paths[path]
            file.text, file.mode, file.time = file.text + "more\n", 0o644, None
            return f"chmod 644 {path}; echo more >> {path}"
        return None

    def link(self):
        if (new := self._free()) and (path := self._touch()):
            self.paths[new] = self.paths[path]
            return f"ln {path} {new}"
        return None

    def symlink(self):
        if (new := self._free()) and (path := self._any()):
            self.paths[new] = path
            return f"ln -s{self.chance.choice(['r', ''])} $(realpath {path}) {new}"
        return None

    def rename(self):
        if (new := self._free()) and (path := self._touch()):
            self.paths[new] = self.paths.pop(path)
            return f"mv {path} {new}"
        return None

    def chmod(self):
        if path := self._touch():
            self.paths[path].mode = self.chance.choice([0o000, 0o444, 0o755, 0o600])
            return f"chmod {self.paths[path].mode:o} {path}"
        return None

    def delete(self):
        if path := self._touch():
            del self.paths[path]
            return f"rm -f {path}"
        return None

    def set_time(self):
        if path := self._touch():
            self.paths[path].time = 1_700_000_000
            return f"touch -d @1700000000 {path}"
        return None

    def _any(self):
        files = [path for path, one in self.paths.items() if isinstance(one, File)]
        return self.chance.choice(files) if files else None

    def _touch(self):
        if path := self._any():
            self.paths[path].is_touched = True
        return path

    def _free(self):
        """A name that nothing has, and that no link leads to."""
        free = [path for path in OUTPUTS if path not in self.paths and path not in self.paths.values()]
        return self.chance.choice(free) if free else None


def tree(folder, expected):
    found = {}
    for path in (path for path in folder.rglob("*") if path.is_file()):
        name, status = str(path.relative_to(folder)), path.stat()
        is_timed = expected.get(name, (None,) * 3)[2]
        assert path.resolve().is_relative_to(folder)
        found[name] = (path.read_text(), bool(status.st_mode & 0o100), int(status.st_mtime) if is_timed else None)
    return found


def launch(client, farcast, chance, target):
    """Returns the handle, and a model for each folder under its destinations."""
    job = {"workdir": ".", "outputs": {"out": "./results/{job_id}"}, "target": target}
    begin, kind = "umask 022; OUT=$FARCAST_OUTPUT_DIR\n", chance.choice(["job", "retry", "sweep"])
    if kind == "sweep":
        models = {str(number): Model(chance) for number in range(3)}
        cases = "".join(f"{number})\n{model.script()}\n;;\n" for number, model in models.items())
        run = f"{begin}case $FARCAST_TRIAL in\n{cases}esac"
        return client.sweep(job | {"run": run}, ["env.N=0,1,2"], parallel=chance.choice([1, 2])), models
    model = Model(chance)
    first = f"if [ $FARCAST_ATTEMPT = 1 ]; then\n{model.script()}\nexit 1\nfi\n" if kind == "retry" else ""
    closing = chance.choice(["", "chmod a-w out out/deep src", "chmod 644 out/deep $OUT/sub"])
    return client.run(job | {"run": f"{begin}{first}{model.script()}\n{closing}", "retry": 2}), {"": model}


@pytest.mark.parametrize("seed", SEEDS)
def test_every_delivered_tree_is_what_its_script_left(farcast, ssh_target, monkeypatch, seed):
    chance = random.Random(seed)
    for path, text in SUBMITTED.items():
        farcast.write(path, text).chmod(0o644)
    monkeypatch.chdir(farcast.project)
    with api.Client(farcast.home) as client:
        launched, unfetched = [], []
        for _ in range(10):
            launched.append(launch(client, farcast, chance, ssh_target))
            unfetched.append(launched[-1][0])
            if chance.random() < 0.8:
                assert unfetched[-1].wait(pull=False).state == "succeeded"
            while unfetched and chance.random() < 0.3:
                assert unfetched.pop(chance.randrange(len(unfetched))).wait().exit_status == 0
        for handle in chance.sample(unfetched, len(unfetched)):
            assert handle.wait().exit_status == 0
    for handle, models in launched:
        for part, model in models.items():
            for top, folder in (("out/", "results"), ("$OUT/", "farcast-outputs")):
                expected = model.left(top)
                assert tree(farcast.project / folder / handle.id / part, expected) == expected, (handle.id, part, top)
