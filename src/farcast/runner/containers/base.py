"""What is the same for every engine: the mounts, the variables, and how a script is started inside."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shlex
import threading

from farcast.runner.protocol import IMAGE_COMMAND
from farcast.runner.shared import programs
from farcast.runner.shared.files import private_folder, read_file, remove_file, replace_file
from farcast.runner.storage.outputs import output_dir
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.job.workspace import Workspace
    from farcast.runner.protocol.spec import ImageSpec
    from farcast.runner.storage.root import JobFolder

_PASSED_ON = ("SLURM_", "PBS_", "NCCL_", "FI_", "UCX_", "MIOPEN_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_RUN_SCRIPT = "[ ! -f /.singularity.d/runscript ] || exec sh /.singularity.d/runscript; exec sh /etc/rc"
"""Where Apptainer, and else Enroot, keeps the command of the image that it has converted."""
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")


def login_variables() -> dict[str, str]:
    """The node's variables that describe its place in a cluster. The others would only hide those of the image."""
    return {
        name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON) or name.lower() in _PROXIES
    }


def pull_error(name: str, complaint: str, login: list[str] | None) -> NodeError:
    advice = "the registry's login" if login else "give a private image `username` and `password_secret`"
    return NodeError(f"cannot pull {name}: {complaint}. Check the name, and {advice}")


class Gpus:
    def __init__(self, indexes: list[str], uuids: list[str]) -> None:
        """Only NVIDIA's GPUs have `uuids`."""
        self.indexes = indexes
        self.uuids = uuids


class Container:
    """The container of one launch. `fetch` is called once, and then each attempt calls `start` and `stop`."""

    runs_as_daemon = False
    """The engine makes its mounts as another user than the node's."""
    shares_setup = False
    """What `setup` installs lies beside the workspace, where other nodes that see it can `join` it."""

    unset_variables: tuple[str, ...] = ()
    """Variables that the engine may invent, and that would be wrong for the job."""

    def __init__(
        self, program: str, image: ImageSpec, folder: JobFolder, workspace: Workspace, check: Callable[[], None]
    ) -> None:
        self.identity = ""
        """It is set by `fetch`, and changes when the image's name comes to stand for other content."""
        self.warnings: list[str] = []
        self._program = program
        self._image = image
        self._folder = folder
        self._workspace = workspace
        self._check = check
        self._image_folder = ""
        self._own_command = _RUN_SCRIPT
        self._scripts = private_folder(folder.file("scripts"))
        self._variables: dict[str, str] = {}
        self._shared: list[str] = []
        self._written: list[str] = []

    def fetch(self, login: list[str] | None, announce: Callable[[], None]) -> None:
        """Applies the pull policy. `login` is the registry's user and password."""
        raise NotImplementedError

    def share(self, folder: str, *, is_written: bool = False) -> None:
        """Before `start`: mounts a folder of the node at the same path. `is_written`: the job's scripts write there."""
        self._shared.append(folder)
        if is_written:
            self._written.append(folder)

    def open_folders(self) -> None:
        """Lets the container's user write in the folders that the node has made for it."""

    def processes(self) -> int | None:
        """Counts the processes inside. None if they are the runner's own descendants."""
        return None

    def start(self, gpus: Gpus | None, *, afresh: bool) -> None:
        """Starts the container. With `afresh`, it lacks what earlier setups installed."""
        raise NotImplementedError

    def join(self, gpus: Gpus | None) -> None:
        """Takes the place of `start`, once another node of the job has started its own container and run `setup`."""
        raise NotImplementedError

    def keep_setup(self) -> None:
        """Makes what has been installed so far part of the workspace."""
        replace_file(self._kept_file, self.identity.encode())

    def has_setup(self) -> bool:
        return read_file(self._kept_file) == self.identity.encode()

    def hand_back(self, paths: list[str]) -> None:
        """Lets the node's user read what the running container has written under these paths."""

    def stop(self, grace: float) -> None:
        """Ends the processes that are no descendants of the runner."""

    def command(self, phase: str, text: str, shell: list[str], env: dict[str, str]) -> tuple[list[str], int]:
        """Returns the command to start, and a pipe for its standard input.

        The variables travel through the pipe, so they stay out of files and command lines.
        """
        launcher = self._launcher(phase, text, shell, env) + b" </dev/null\n"
        return self._enter(["sh", "-s"], self._user_of(phase)), programs.piped(launcher)

    def command_with_input(
        self, phase: str, text: str, shell: list[str], env: dict[str, str], *, terminal: bool
    ) -> list[str]:
        """As `command`, for a script that reads its standard input. The variables travel through a named pipe."""
        launcher, path = self._launcher(phase, text, shell, env), os.path.join(self._scripts, f"{phase}.pipe")
        remove_file(path)
        os.mkfifo(path)
        os.chmod(path, 0o644)

        def feed() -> None:
            with contextlib.suppress(OSError), open(path, "wb") as pipe:
                remove_file(path)
                pipe.write(launcher + b"\n")

        threading.Thread(target=feed, daemon=True).start()
        words = self._enter(["sh", "-c", '. "$0"', path], self._user_of(phase))
        return self._with_terminal(words) if terminal else words

    def _with_terminal(self, words: list[str]) -> list[str]:
        """Makes a command of `_enter` give the script a terminal. `srun` must be asked, and Apptainer passes it on."""
        return ["--pty" if word == "--unbuffered" else word for word in words]

    def _launcher(self, phase: str, text: str, shell: list[str], env: dict[str, str]) -> bytes:
        """Writes the script, and returns the shell text that starts it inside."""
        path = os.path.join(self._scripts, f"{phase}.sh")
        replace_file(path, os.fsencode(text) + b"\n")
        os.chmod(path, 0o644)
        # The user inside may not be the workspace's owner, whose repository git would then refuse to read.
        trust = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory"}
        trust["GIT_CONFIG_VALUE_0"] = self._workspace.path
        own = {
            name: value
            for name, value in {**trust, **env, **self._variables}.items()
            if name.isascii() and name.isidentifier()
        }
        if IMAGE_COMMAND in text:
            own[IMAGE_COMMAND] = self._own_command
        lines = [f"unset {name}" for name in self.unset_variables]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in own.items() if name not in ("PATH", "PWD")]
        # A PATH that ends with the default one stands for the image's own, after those folders.
        before, is_default = env["PATH"][: -len(os.defpath)], f":{env['PATH']}".endswith(f":{os.defpath}")
        is_own = all(one.startswith(self._folder.root.path) for one in before.split(os.pathsep)[:-1])
        search = f'{shlex.quote(before)}"$PATH"' if is_default and is_own else shlex.quote(env["PATH"])
        lines += [
            f"cd {shlex.quote(self._start_folder())} || exit",
            f"shell=$(command -v {shlex.quote(shell[0])}) && set -- {shlex.join(shell[1:])} || {self._without(shell)}",
            f"export PATH={search}",
            f'exec "$shell" "$@" {shlex.quote(path)}',
        ]
        return os.fsencode("\n".join(lines))

    def build_command(self, text: str, shell: list[str], env: dict[str, str]) -> tuple[list[str], int]:
        """As `command`, for a tool that builds the environment. It runs as the node's user."""
        return self.command("environment", text, shell, env)

    def _user_of(self, phase: str) -> str | None:
        """Who runs this phase's script, for an engine that has users. None is the container's own."""
        return None

    def _enter(self, command: list[str], user: str | None = None) -> list[str]:
        raise NotImplementedError

    def _own_file(self) -> str:
        """The path of an image whose name is a file on the node."""
        path = os.path.join(self._workspace.path, os.path.expanduser(self._image["name"]))
        if not os.path.exists(path):
            raise NodeError(f"the image {path} does not exist on this node. Fix the path")
        return path

    def _warn_of_ignored_keys(self, engine: str) -> None:
        """Warns of the job's keys that an engine with only one user cannot honour."""
        if unused := [f"`image.{key}`" for key in ("user", "privileged") if self._image.get(key)]:
            self.warnings.append(f"{engine} runs with your own rights, whatever {' and '.join(unused)} says")

    def _without(self, shell: list[str]) -> str:
        """Shell text for an image that lacks the job's shell. Small ones have no bash, and seldom need it."""
        if shell[0] != "bash":
            said = f"`{shell[0]}` is not in the image {self._image['name']}. Give the job another `shell`."
            return f"{{ echo {shlex.quote(said)} >&2; exit 127; }}"
        said = f"{self._image['name']} has no bash, so sh runs the script."
        plain = "-e" if any(flag.startswith("-e") for flag in shell) else ""
        flags = f'set -- {shlex.join(shell[1:])}; sh "$@" -c : 2>/dev/null || set -- {plain}'
        return f"{{ echo {shlex.quote(said)} >&2; shell=$(command -v sh); {flags}; }}"

    @property
    def _kept_file(self) -> str:
        return os.path.join(os.path.dirname(self._workspace.path), "image")

    def _forget_setup(self) -> None:
        remove_file(self._kept_file)

    def _start_folder(self) -> str:
        """The folder that scripts start in. A job without code runs the image's, so it starts where the image says."""
        in_image = self._image["own_code"] and self._image_folder not in ("", "/") and "." not in self._image["places"]
        return self._image_folder if in_image else self._workspace.path

    def _binds(self, home: str | Callable[[], str]) -> list[tuple[str, str, str]]:
        """Each mount's path on the node, its path inside, and its options. `home` is the home inside, or finds it."""
        workspace = self._workspace.path
        os.chmod(self._scripts, 0o755)
        os.chmod(self._folder.file("hostfile"), 0o644)
        binds = [(path, path, "") for path in (workspace, output_dir(self._folder), *self._shared)]
        binds += [(path, path, "ro") for path in (self._scripts, self._folder.file("hostfile"))]

        def inside(path: str) -> str:
            if path.startswith("~"):
                path = (home() if callable(home) else home) + path[1:]
            return posixpath.normpath(posixpath.join(self._start_folder(), path))

        for mount in self._image["mounts"]:
            source, _, rest = mount.partition(":")
            target, _, options = rest.partition(":")
            binds.append((os.path.join(workspace, os.path.expanduser(source)), inside(target or source), options))
        for path, kept_at in self._image["places"].items():
            source = os.path.normpath(os.path.join(workspace, kept_at))
            if inside(path) != source:
                if path in self._image["files"]:
                    raise NodeError(
                        f"the output `{path}` is named like a file, and from the image's {self._start_folder()} only "
                        f"folders can be given back. Name a folder to write it in, or write `{path}/` if it is one"
                    )
                if not os.path.lexists(source):
                    os.makedirs(source)
                binds.append((source, inside(path), ""))
        return sorted({bind[1]: bind for bind in binds}.values(), key=lambda bind: bind[1])
