"""Pyxis, Slurm's plugin for Enroot. Each script is a job step in a named container on this node."""

from __future__ import annotations

import os

from farcast.runner.containers import stored
from farcast.runner.containers.base import Container
from farcast.runner.containers.docker import registry_of
from farcast.runner.resources.processes import MARKER, Family, marked, which
from farcast.runner.shared import programs
from farcast.runner.shared.files import private_folder, remove_file, remove_tree, replace_file, temporary_name
from farcast.runner.storage.root import REGISTRY_LOGIN, NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.containers.base import Gpus
    from farcast.runner.protocol.spec import ImageSpec
    from farcast.runner.storage.root import JobFolder

_TIMEOUT = 120
_LOGIN_HOSTS = {"docker.io": ["registry-1.docker.io", "auth.docker.io"], "nvcr.io": ["authn.nvidia.com"]}
"""Enroot looks a login up under the registry's real host, and sends it to the host that issues tokens."""
_OF_THE_OUTER_STEP = ("SLURM_CPU_BIND", "SLURM_TASKS_PER_NODE", "SLURM_DISTRIBUTION")


def find() -> str | None:
    """The path of `srun`, if it has the plugin."""
    srun = which("enroot") and which("srun")
    return srun if srun and "--container-image" in programs.run([srun, "--help"], seconds=_TIMEOUT).output else None


def is_file_image(name: str) -> bool:
    return name.endswith((".sqsh", ".squashfs"))


def stored_image(folder: JobFolder, image: ImageSpec, login: list[str] | None, check: Callable[[], None]) -> str:
    """Imports the image as a file. Meanwhile the login is in the job's folder, and whoever closes that removes it."""
    source, settings = image["name"].replace("docker://", "", 1), folder.file(REGISTRY_LOGIN)

    def pull(path: str) -> None:
        _import(source, path, login, settings, check)

    return stored.obtain(folder.root, image["name"], ".sqsh", image["pull"], pull, check)


def _import(name: str, path: str, login: list[str] | None, settings: str, check: Callable[[], None]) -> None:
    registry = name.partition("#")[0] if "#" in name else registry_of(name)
    rest = name[len(registry) + 1 :] if name.startswith((registry + "/", registry + "#")) else name
    source = rest if registry == "docker.io" else f"{registry}#{rest}"
    env, fresh = dict(os.environ), temporary_name(path)
    try:
        if login:
            hosts = [registry.partition(":")[0], *_LOGIN_HOSTS.get(registry, ())]
            lines = "".join(f"machine {host} login {login[0]} password {login[1]}\n" for host in hosts)
            replace_file(os.path.join(private_folder(settings), ".credentials"), os.fsencode(lines))
            env["ENROOT_CONFIG_PATH"], source = settings, f"{login[0]}@{source}"
        done = programs.run(["enroot", "import", "--output", fresh, "--", f"docker://{source}"], check, env=env)
        if not done.ok:
            raise NodeError(f"cannot import {name}: {done.complaint}. Check the name, and the registry's login")
        os.replace(fresh, path)
    finally:
        remove_file(fresh)
        remove_tree(settings)


class Pyxis(Container):
    shares_setup = True
    # In PyTorch's images, each node's step of one task is a world.
    unset_variables = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    _path = ""
    _drivers: tuple[str, ...] = ()
    _options: list[str] | None = None

    def fetch(self, login: list[str] | None, announce: Callable[[], None]) -> None:
        if is_file_image(self._image["name"]):
            self._path = self._own_file()
        else:
            self._path = stored_image(self._folder, self._image, login, self._check)
        found = os.stat(self._path)
        self.identity = f"{found.st_size}-{found.st_mtime_ns}"
        self._warn_of_ignored_keys("Pyxis")

    def start(self, gpus: Gpus | None, *, afresh: bool) -> None:
        if afresh:
            self._forget_setup()
        image = self._saved if self.has_setup() else self._path
        mounts = [":".join(filter(None, bind)) for bind in self._binds("/root")]
        if odd := next((mount for mount in mounts if "," in mount), None):
            raise NodeError(f"Pyxis cannot mount {odd}, which has a comma")
        # Enroot's hook adds the driver only on request, and CUDA's library only for `compute`.
        wanted = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
        self._drivers = tuple(
            f"{name}={os.environ.get(name, value)}" for name, value in wanted.items() if gpus and gpus.uuids
        )
        self._variables[MARKER] = self._name
        self._options = [f"--container-name={self._name}", f"--container-mounts={','.join(mounts)}"]
        self._options += ["--container-remap-root", "--no-container-mount-home", "--container-writable"]
        self._options += self._image["options"]
        folder = self._must("start the container", f"--container-image={image}", "sh", "-c", "pwd").strip()
        self._image_folder = self._image_folder or folder

    def join(self, gpus: Gpus | None) -> None:
        self.start(gpus, afresh=False)

    def processes(self) -> int | None:
        return len(marked(f"{MARKER}={self._name}"))

    def keep_setup(self) -> None:
        fresh = temporary_name(self._saved)
        try:
            self._must("keep what `setup` installed", f"--container-save={fresh}", "sh", "-c", "true")
            os.replace(fresh, self._saved)
        finally:
            remove_file(fresh)
        super().keep_setup()

    def stop(self, grace: float) -> None:
        """Signals the job's processes directly.

        They descend from Slurm's daemon, and `srun` would give them no grace.
        """
        if self._options is None:
            return
        self._options = None
        Family(self._name, adopting=False).end(grace)
        for name in programs.run(["enroot", "list"], seconds=_TIMEOUT).output.split():
            if name.startswith("pyxis_") and name.endswith(self._name):
                programs.run(["enroot", "remove", "--force", name], seconds=_TIMEOUT)

    def _enter(self, command: list[str], user: str | None = None) -> list[str]:
        without = [f"-u{name}" for name in os.environ if name.startswith(_OF_THE_OUTER_STEP)]
        here = ["--nodes=1", "--ntasks=1", f"--nodelist={os.environ['SLURMD_NODENAME']}", "--overlap"]
        quiet = ["--quiet", "--unbuffered"]
        env = [which("env") or "/usr/bin/env", *without, *self._drivers]
        return [*env, self._program, *here, *quiet, *(self._options or ()), *command]

    def _must(self, purpose: str, *arguments: str) -> str:
        done = programs.run(self._enter(list(arguments)), self._check)
        if not done.ok:
            said = [line for line in done.errors.splitlines() if "pyxis" in line]
            raise NodeError(f"Pyxis could not {purpose}: {'; '.join(said) or done.complaint}")
        return done.output

    @property
    def _name(self) -> str:
        return f"farcast-{self._folder.name}-step"

    @property
    def _saved(self) -> str:
        return os.path.join(os.path.dirname(self._workspace.path), "setup.sqsh")
