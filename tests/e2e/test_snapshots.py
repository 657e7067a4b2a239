"""Which files reach the workspace, and in what state."""

import json
import os
import shutil
import subprocess

import pytest

from driver import files_in

LIST = """
import json, os
found = {}
for folder, folders, names in os.walk(b"."):
    for name in names + [name for name in folders if os.path.islink(os.path.join(folder, name))]:
        path = os.path.join(folder, name)
        key = path[2:].decode("latin-1")
        found[key] = os.readlink(path).decode() if os.path.islink(path) else os.access(path, os.X_OK)
print(json.dumps(found))
"""


@pytest.fixture
def git(farcast):
    def run(*arguments, cwd=None):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "protocol.file.allow=always"]
        return subprocess.check_output(
            ["git", *settings, *arguments], cwd=cwd or farcast.project, env=farcast.env, text=True
        )

    return run


def uploaded(farcast, *arguments, **options):
    return json.loads(farcast("run", *arguments, "--", "python3", "-c", LIST, **options).stdout)


@pytest.mark.parametrize("situation", ["repository", "no repository", "no git"])
def test_ignore_rules_mean_what_they_mean_to_git(farcast, git, situation, tmp_path):
    farcast.write(".gitignore", "scripts/*\n!scripts/keep.sh\ndata/*\n*.log\nbuild/\n!build/never\n")
    farcast.write("src/.gitignore", "!wanted.log\n/local\n")
    kept = {"scripts/keep.sh", "src/pkg/data/table", "src/wanted.log", "src/pkg/local", "src/build"}
    for name in kept | {"scripts/drop.sh", "data/big", "run.log", "src/local", "build/never"}:
        farcast.write(name)
    env = {}
    if situation == "repository":
        git("init", "-q")
    elif situation == "no git":
        (tmp_path / "bin").mkdir()
        for program, path in {
            "bash": shutil.which("bash"),
            "python3": os.path.realpath(shutil.which("python3")),
        }.items():
            (tmp_path / "bin" / program).symlink_to(path)
        env = {"PATH": str(tmp_path / "bin")}
    assert set(uploaded(farcast, env=env)) == kept | {".gitignore", "src/.gitignore"}


def test_tracked_files_excludes_submodules_and_worktrees(farcast, git, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "lib.py").touch()
    (library / ".gitignore").write_text("*.so\n")
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "library"]):
        git(*step, cwd=library)
    git("init", "-q")
    for name in ("forced.bin", "other.bin", "private", "vanished"):
        farcast.write(name)
    farcast.write(".gitignore", "*.bin\n")
    farcast.write(".git/info/exclude", "private\n")
    git("add", "-f", "forced.bin", ".gitignore", "vanished")
    git("submodule", "-q", "add", str(library), "vendor")
    git("commit", "-qm", "project")
    tracked = {".gitignore", ".gitmodules", "forced.bin", "vanished"}
    assert set(uploaded(farcast)) == tracked | {"vendor/lib.py", "vendor/.gitignore"}
    assert (farcast.status()["commit"], farcast.status()["dirty"]) == (git("rev-parse", "HEAD").strip(), False)

    (farcast.project / "vanished").unlink()
    farcast.write("vendor/new.py")
    farcast.write("vendor/built.so")
    assert set(uploaded(farcast)) == tracked - {"vanished"} | {"vendor/lib.py", "vendor/.gitignore", "vendor/new.py"}
    assert farcast.status()["dirty"] is True

    git("worktree", "add", "-q", str(tmp_path / "tree"))
    (tmp_path / "tree/private").touch()
    assert set(uploaded(farcast, cwd=tmp_path / "tree")) == tracked
    described = farcast("run", "workdir.include_git=true", "--", "git", "log", "--format=%s", cwd=tmp_path / "tree")
    assert described.stdout == "project\n"


def test_a_nested_farcastignore_that_git_ignores_applies(farcast, git):
    farcast.write(".gitignore", ".farcastignore\n*.csv\n")
    for name in ("data/deep/private.txt", "data/deep/small.csv", "data/deep/code.py"):
        farcast.write(name, "x")
    assert set(uploaded(farcast)) == {".gitignore", "data/deep/private.txt", "data/deep/code.py"}
    farcast.write("data/.farcastignore", "private.txt\n!small.csv\n")
    assert set(uploaded(farcast)) == {".gitignore", "data/deep/small.csv", "data/deep/code.py"}


def test_an_ignore_file_may_lie_outside_the_project(farcast, git, tmp_path):
    (rules := tmp_path / "rules").write_text("private.txt\nfarcast.yaml\n")
    farcast.write("private.txt", "x")
    farcast.write("code.py", "x")
    farcast.job_file(workdir={"path": ".", "ignore_files": [str(rules)]})
    assert set(uploaded(farcast)) == {"code.py"}


def test_farcastignore_leaves_out_even_tracked_files(farcast, git):
    for name in ("a.ipynb", "keep.ipynb", "code.py"):
        farcast.write(name)
    farcast.write(".farcastignore", "*.ipynb\n!keep.ipynb\n")
    git("init", "-q")
    git("add", ".")
    assert set(uploaded(farcast)) == {".farcastignore", "keep.ipynb", "code.py"}


@pytest.mark.parametrize("kind", ["local", "ssh"])
def test_odd_names_links_and_run_bits_survive_both_ways(farcast, kind, request):
    target = request.getfixturevalue(f"{kind}_target")
    names = [b"a b", b'it\'s "so"', b"two\nlines", b"caf\xe9", b"-rf", b"back\\slash", "日本/語".encode(), b"$(x)"]
    for name in names:
        farcast.write(os.fsdecode(name), name)
    farcast.write("tool").chmod(0o755)
    (farcast.project / "link").symlink_to("a b")
    (farcast.project / "dangling").symlink_to("/nowhere")
    expected = {name.decode("latin-1"): False for name in names} | {"tool": True, "link": "a b", "dangling": "/nowhere"}
    assert uploaded(farcast, "--on", target) == expected
    farcast("run", "--on", target, "--", "bash", "-c", 'cp -a . "$FARCAST_OUTPUT_DIR"')
    back = farcast.project / "farcast-outputs" / farcast.status()["id"]
    assert json.loads(subprocess.check_output(["python3", "-c", LIST], cwd=back)) == expected
    assert all((back / os.fsdecode(name)).read_bytes() == name for name in names)


def test_the_workspace_follows_deletions_and_undoes_a_jobs_edits(farcast):
    for name in ("gone/deep/file", "swap", "edited"):
        farcast.write(name, "ours")
    farcast("run", "--", "bash", "-c", "printf mine > edited; touch made-by-job")
    shutil.rmtree(farcast.project / "gone")
    (farcast.project / "swap").unlink()
    farcast.write("swap/inner")
    assert farcast("run", "--", "bash", "-c", "cat edited; echo; find . -mindepth 1 | sort").stdout.split() == [
        "ours",
        *("./edited", "./made-by-job", "./swap", "./swap/inner"),
    ]


def test_an_edit_that_keeps_size_and_time_is_noticed(farcast):
    path = farcast.write("value", "1")
    before = path.stat()
    assert farcast("run", "--", "cat", "value").stdout == "1"
    path.write_text("2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert farcast("run", "--", "cat", "value").stdout == "2"


def test_what_a_job_or_a_person_has_done_to_the_workspace_unseen_is_undone(farcast, tmp_path):
    for name in ("a/x", "b/x", "c", "d"):
        farcast.write(name, name)
    (data := tmp_path / "data").write_text("input")
    hidden = "for f in c in; do touch -r $f t; tr a-z A-Z < $f 1<> $f; touch -r t $f; done; mv a z; mv b a; mv z b"
    for inputs in ([], [f"inputs.in={data}"]):
        workspace = farcast("run", *inputs, "--", "sh", "-c", f"touch in; {hidden}; pwd").stdout.strip()
        with open(f"{workspace}/d", "w") as file:
            file.write("D")
        shown = farcast("run", *inputs, "--", "cat", "a/x", "b/x", "c", "d", "in").stdout
        assert shown.strip() == "a/xb/xcd" + "input" * len(inputs)


def test_fetched_outputs_are_not_uploaded_again(farcast):
    farcast.write("results/notes.md", "mine")
    farcast.job_file(outputs={"out": "./results"}, run="mkdir out; date > out/model; date > $FARCAST_OUTPUT_DIR/log")
    farcast("run")
    assert set(files_in(farcast.project / "results")) == {"model", "notes.md"}
    assert set(uploaded(farcast)) == {"farcast.yaml", "results/notes.md"}


def test_a_very_large_upload_names_its_biggest_files(farcast):
    for name, megabytes in {"small": 1, "weights.bin": 200, "corpus.bin": 60}.items():
        os.truncate(farcast.write(name, name), megabytes * 2**20)
    done = farcast("run", "--", "wc", "-c", "weights.bin")
    assert done.stdout.split()[0] == str(200 * 2**20)
    assert done.stderr.index("weights.bin") < done.stderr.index("corpus.bin") < done.stderr.index("Job ")
    assert "biggest" not in farcast("run", "--", "true").stderr
    shutil.rmtree(farcast.home / "node")
    farcast.write("weights.bin", "changed")
    assert "weights.bin has changed" in farcast("rerun", "last", status=2).stderr


def test_an_editable_install_runs_the_new_code(farcast):
    # The package builds itself, so that pip needs no index.
    farcast.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n')
    farcast.write(
        "backend.py",
        """
import os, zipfile
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{wheel_directory}/pkg-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pkg.pth", os.path.abspath("src"))
        wheel.writestr("pkg-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: pkg\\nVersion: 1\\n")
        wheel.writestr("pkg-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("pkg-1.dist-info/RECORD", "")
    return "pkg-1-py3-none-any.whl"
""",
    )
    setup = "python3 -m venv .venv && pip install -q --no-index --disable-pip-version-check -e . && echo installed"
    farcast.job_file(setup=setup, run="cd / && python -c 'import pkg'")
    farcast.write("src/pkg.py", "print('one')")
    assert farcast("run").stdout == "installed\none\n"
    farcast.write("src/pkg.py", "print('two')")
    assert farcast("run").stdout == "two\n"


def test_an_input_never_overwrites_a_file_of_the_nodes_user(farcast, new_host, tmp_path):
    host = new_host()
    (tmp_path / "netrc").write_text("ours")
    farcast.job_file(target=f"ssh://{host.name}", inputs={"~/.netrc": str(tmp_path / "netrc")}, run="cat ~/.netrc")
    assert farcast("run").stdout == "ours"
    (tmp_path / "netrc").write_text("ours, edited")
    assert farcast("run").stdout == "ours, edited"
    host.write(".netrc", "theirs")
    assert "would overwrite" in farcast("run", status=125).stderr
    assert (host.home / ".netrc").read_text() == "theirs"


@pytest.mark.parametrize("situation", ["repository", "no repository"])
def test_a_line_with_an_exclamation_mark_keeps_files_and_brings_ignored_ones_back(farcast, git, situation):
    farcast.write(".gitignore", "data/*\nbuilt/\n*.log\n")
    farcast.write(".farcastignore", "*\n!*/\n!*.py\n!data/small.csv\n")
    kept = {"top.py", "src/a.py", "src/deep/b.py", "data/small.csv", "built/made.py"}
    for name in kept | {"src/big.bin", "data/big.csv", "run.log", "built/made.so"}:
        farcast.write(name)
    if situation == "repository":
        git("init", "-q")
    assert set(uploaded(farcast)) == kept


def test_a_link_that_leaves_the_upload_arrives_as_content_or_is_named(farcast, tmp_path):
    for name in ("store/rows", "blobs/1", "blobs/2"):
        farcast.write(f"../{name}", name)
    farcast.write(".gitignore", "runs\n")
    farcast.write("runs/7")
    farcast.write("src/a.py", "code")
    farcast.write("../hub/config", "config")
    links = {
        "project/dataset": "../store",
        "project/inner": "dataset/rows",
        "project/absolute": farcast.project / "src",
        "project/scratch": tmp_path / "store",
        "project/latest": "runs/7",
        "store/more": "../blobs/2",
        "store/loop": "..",
        "hub/model.bin": "../blobs/1",
        "hub/all": tmp_path / "blobs",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    read = "cat dataset/rows dataset/more inner absolute/a.py model/model.bin model/all/2; echo; find . -type l | sort"
    farcast.job_file(inputs={"model": {"from": "../hub", "filters": ["- all/1"]}}, run=f"{read}; ls model/all")
    done = farcast("run")
    content = "store/rowsblobs/2store/rowscodeblobs/1blobs/2"
    assert done.stdout.split() == [content, "./dataset/loop", "./inner", "./latest", "./scratch", "2"]
    named = "dataset/loop (to .., which contains the link), latest (to runs/7, which is ignored), scratch (to /"
    assert named in " ".join(done.stderr.split())

    (tmp_path / "hub/model.bin").unlink()
    (tmp_path / "hub/model.bin").symlink_to("../blobs/2")
    assert farcast("run", "--", "cat", "model/model.bin").stdout == "blobs/2"


def test_an_input_of_one_file_goes_into_a_path_that_names_a_folder(farcast, tmp_path):
    for name in ("a", "b", "c", "d", "folder/e"):
        farcast.write(f"../given/{name}", name[-1])
    farcast.write("conf/own", "own")
    inputs = {".": "a", "conf/": "b", "~": "c", "~/new/.": "d", "into/": "folder/"}
    run = "cat a conf/b conf/own ~/c ~/new/d into/e"
    farcast.job_file(inputs={path: f"../given/{source}" for path, source in inputs.items()}, run=run)
    (home := tmp_path / "user").mkdir()
    assert farcast("run", env={"HOME": str(home)}).stdout == "abowncde"


def test_git_finds_no_repository_above_the_workspace(farcast, git, tmp_path):
    git("init", "-q", cwd=farcast.home)
    ask = "git rev-parse --show-toplevel 2>/dev/null || echo none"
    own = "git init -q own; cd own; git rev-parse --is-inside-work-tree"
    farcast.job_file(run=f"{ask}; (cd $FARCAST_OUTPUT_DIR; {ask}); {own}")
    assert farcast("run").stdout.split() == ["none", "none", "true"]
    assert farcast("ssh", "last", "--", ask).stdout == "none\n"
