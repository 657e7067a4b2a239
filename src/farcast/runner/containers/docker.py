"""Docker and Podman: a container per attempt, which every script enters. What `setup` installs is kept as an image."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import math
import os
import re
import shlex
import stat
import time

from farcast.runner.containers import leftovers
from farcast.runner.containers.base import Container, pull_error
from farcast.runner.resources.processes import which
from farcast.runner.shared import programs
from farcast.runner.shared.files import private_folder, remove_file, remove_tree, replace_file
from farcast.runner.storage.outputs import output_dir
from farcast.runner.storage.root import CONTAINER, REGISTRY_LOGIN, NodeError, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.containers.base import Gpus

_FIRST_PROCESS = (
    "trap 'stop=1' TERM; (exec <\"$1\" && ! read -r _ && kill -TERM $$) 2>/dev/null & "
    "until [ $stop ]; do sleep 86400 & wait $!; done; "
    "[ $$ = 1 ] && kill -TERM -1 && while sleep 0.02; kill -0 -1 2>/dev/null; do :; done; exit 0"
)
"""The script of the container's first process, which is the only process that an engine signals.

It passes a signal on, unless the container shares the node's processes. It does the same when its lifeline ends, which
is a pipe that only the supervisor holds open. Without that, an engine would let a script run on with no runner, and
throw away what it prints.
"""
_HUB = "docker.io"


def registry_of(name: str) -> str:
    first, slash, _ = name.partition("/")
    return first if slash and ("." in first or ":" in first or first == "localhost") else _HUB


class Docker(Container):
    runs_as_daemon = True
    _base = ""
    _user = ""
    _running = False
    _lifeline: int | None = None

    def fetch(self, login: list[str] | None, announce: Callable[[], None]) -> None:
        name, policy = self._image["name"].replace("docker://", "", 1), self._image["pull"]
        found = None if policy == "always" else self._inspect(name)
        if found is None and policy == "never":
            raise NodeError(f"the image {name} is not on this node, and `pull` is `never`. Load it there first")
        if found is None:
            announce()
            name = self._pull(name, login)
            found = self._inspect(name)
        if found is None:
            raise NodeError(f"the image {name} disappeared after it was pulled. Run the job again")
        self._base = self.identity = found["Id"]
        config = found.get("Config") or {}
        self._image_folder = config.get("WorkingDir") or ""
        words = [word for key in ("Entrypoint", "Cmd") for word in config.get(key) or ()]
        self._own_command = f"exec {shlex.join(words)}" if words else ""
        self._user = self._image["user"] or config.get("User") or ""

    def has_setup(self) -> bool:
        return super().has_setup() and self._inspect(self._kept_image) is not None

    def start(self, gpus: Gpus | None, *, afresh: bool) -> None:
        if afresh:
            self._forget_setup()
        image = self._kept_image if not afresh and self.has_setup() else self._base
        binds = self._binds(functools.lru_cache(None)(lambda: self._ask_image(image, 'echo "$HOME"') or "/"))
        for source, _, _ in binds:
            if not os.path.exists(source):  # Docker would make it, as root.
                raise NodeError(f"`image.mounts` names {source}, which this node lacks. Create it, or remove the mount")
        self.open_folders()
        write_json(self._folder.file(CONTAINER), self._record())
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        options = ["--network=host", f"--shm-size={memory // 2**20}m", "--security-opt=label=disable"]
        options += [f"--volume={':'.join(filter(None, bind))}" for bind in binds]
        if self._image["privileged"]:
            options.append("--privileged")
        options += _as_user(self._user) + self._device_options(gpus) + self._image["options"]
        fixed = ["--detach", f"--name={self._name}", "--init=false", "--stop-signal=SIGTERM", "--entrypoint=sh"]
        self._running = True
        self._must(
            "start the container", "run", *options, *fixed, image, "-c", _FIRST_PROCESS, "sh", self._make_lifeline()
        )

    def open_folders(self) -> None:
        if not self._is_root:
            _open_folders([self._workspace.path, output_dir(self._folder), *self._written])

    def processes(self) -> int | None:
        return len(programs.run(self._enter(["sh", "-c", "echo /proc/[0-9]*"]), self._check).output.split())

    def keep_setup(self) -> None:
        earlier = self._inspect(self._kept_image)
        write_json(leftovers.setup_record(self._workspace.path), {"program": self._program})
        self._must("keep what `setup` installed", "commit", self._name, self._kept_image)
        super().keep_setup()
        if earlier:
            self._call("rmi", "--no-prune", earlier["Id"])

    def hand_back(self, paths: list[str]) -> None:
        if self._is_root:  # Any other user would lose the right to write there.
            leftovers.reclaim(self._record(), paths, self._folder.root.path)

    def stop(self, grace: float) -> None:
        if self._running:
            self._running = False
            programs.run([self._program, "stop", "-t", str(math.ceil(grace)), self._name], seconds=grace + 60)
            leftovers.remove_container(self._record())

    def _make_lifeline(self) -> str:
        """Makes the lifeline, and returns its path. Where a named pipe cannot be made, the container does without."""
        path = os.path.join(self._scripts, "lifeline")
        if self._lifeline is None:
            with contextlib.suppress(OSError):
                remove_file(path)
                os.mkfifo(path)
                self._lifeline = os.open(path, os.O_RDWR)
                os.chmod(path, 0o644)
        return path

    def _user_of(self, phase: str) -> str | None:
        if phase == "environment":
            return self._owner
        return "0" if phase == "setup" and self._image["setup_as_root"] else None

    def _enter(self, command: list[str], user: str | None = None) -> list[str]:
        return [self._program, "exec", "--interactive", *_as_user(user), self._name, *command]

    def _with_terminal(self, words: list[str]) -> list[str]:
        # The engines' own keys for detaching start with Ctrl-P, which shells use.
        return [*words[:2], "--tty", "--detach-keys=ctrl-^,ctrl-^", *words[2:]]

    @property
    def _owner(self) -> str:
        """The node's user, as the container knows it."""
        return "0:0" if self._is_rootless else f"{os.getuid()}:{os.getgid()}"

    @property
    def _name(self) -> str:
        return f"farcast-{self._folder.name}"

    @property
    def _kept_image(self) -> str:
        return leftovers.setup_image(self._workspace.path)

    @property
    def _is_root(self) -> bool:
        return self._user.partition(":")[0] in ("", "0", "root")

    @functools.cached_property
    def _is_rootless(self) -> bool:
        return "rootless" in self._call("info", "--format", "{{.SecurityOptions}}").output

    def _record(self) -> dict[str, Any]:
        written = [self._workspace.path, output_dir(self._folder), *self._written]
        written += [os.path.expanduser(path) for path in self._image["outside"]]
        return {
            "program": self._program,
            "name": self._name,
            "folder": self._start_folder(),
            "image": self._base,
            "owner": self._owner,
            "written": [] if self._is_root and (self._is_rootless or not os.getuid()) else written,
            "began": (read_json(self._folder.file(CONTAINER)) or {}).get("began", time.time()),
        }

    def _device_options(self, gpus: Gpus | None) -> list[str]:
        options = []
        if os.path.isdir("/dev/infiniband"):
            options.append("--device=/dev/infiniband")
            if not self._is_rootless:
                options.append("--ulimit=memlock=-1")
        if gpus is None:
            return [*options, "--env=NVIDIA_VISIBLE_DEVICES=void"]  # CUDA images ask for all by default.
        if not gpus.uuids:
            groups = {os.stat(path).st_gid for path in ("/dev/kfd", "/dev/dri/renderD128") if os.path.exists(path)}
            allowed = ["keep-groups"] if self._is_rootless and isinstance(self, Podman) else sorted(groups)
            return [*options, "--device=/dev/kfd", "--device=/dev/dri", *(f"--group-add={group}" for group in allowed)]
        # Inside, they are numbered from 0. A privileged container also sees all others.
        inside = gpus.uuids if self._image["privileged"] else map(str, range(len(gpus.uuids)))
        self._variables["CUDA_VISIBLE_DEVICES"] = ",".join(inside)
        return options + self._nvidia_options(gpus)

    def _nvidia_options(self, gpus: Gpus) -> list[str]:
        return ["--gpus", f'"device={",".join(gpus.uuids)}"']

    def _pull(self, name: str, login: list[str] | None) -> str:
        """Pulls the image, and returns the name that it was pulled under."""
        env, folder = dict(os.environ), self._folder.file(REGISTRY_LOGIN)
        login = login or _ecr_login(registry_of(name), self._check)
        try:
            if login:
                env.update(_log_in(private_folder(folder), self._image["registry"] or registry_of(name), login))
            pulled = programs.run([self._program, "pull", "--quiet", name], self._check, env=env)
        finally:
            remove_tree(folder)
        if not pulled.ok:
            raise pull_error(name, pulled.complaint, login)
        return name

    def _inspect(self, name: str) -> dict[str, Any] | None:
        found = self._call("image", "inspect", name)
        return json.loads(found.output)[0] if found.ok else None

    def _ask_image(self, image: str, script: str) -> str:
        options = ["--rm", "--network=host", "--entrypoint=sh", *_as_user(self._user)]
        return self._must("start the container", "run", *options, image, "-c", script).strip()

    def _call(self, *arguments: str) -> programs.Result:
        return programs.run([self._program, *arguments], self._check)

    def _must(self, purpose: str, *arguments: str) -> str:
        # A half-made container could appear after the clean-up, so `run` is never interrupted.
        done = programs.run([self._program, *arguments], None if arguments[0] == "run" else self._check)
        if not done.ok:
            raise NodeError(f"{os.path.basename(self._program)} could not {purpose}: {done.complaint}")
        return done.output


class Podman(Docker):
    runs_as_daemon = False

    @functools.cached_property
    def _is_rootless(self) -> bool:
        return os.getuid() != 0

    def _nvidia_options(self, gpus: Gpus) -> list[str]:
        # Every release of NVIDIA's toolkit names devices by index, but under a batch system those are not the node's.
        return [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus.indexes or gpus.uuids]

    def _pull(self, name: str, login: list[str] | None) -> str:
        """Pulls the image under its full name, because Podman would ask which registry a short name means."""
        short = registry_of(name) == _HUB and not name.startswith(_HUB + "/")
        return super()._pull(f"{_HUB}/{name}" if short else name, login)


def _as_user(user: str | None) -> list[str]:
    return [f"--user={user}"] if user else []


def _ecr_login(registry: str, check: Callable[[], None]) -> list[str] | None:
    """Returns a login for Amazon's registry, if the node has the `aws` command and a role that may pull."""
    found = re.fullmatch(r"\d{12}\.dkr\.ecr\.([a-z0-9-]+)\.amazonaws\.com(\.cn)?", registry)
    if not found or not (aws := which("aws")):
        return None
    asked = programs.run([aws, "ecr", "get-login-password", "--region", found[1]], check)
    return ["AWS", asked.output.strip()] if asked.ok else None


def _log_in(folder: str, registry: str, login: list[str]) -> dict[str, str]:
    """The variables under which either engine uses this login, and leaves the user's own files alone."""
    own = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    names = [registry, "https://index.docker.io/v1/"] if registry == _HUB else [registry]
    entry = {"auth": base64.b64encode(os.fsencode(":".join(login))).decode()}
    context = (read_json(os.path.join(own, "config.json")) or {}).get("currentContext", "")
    settings = {"auths": dict.fromkeys(names, entry), "currentContext": context}
    replace_file(os.path.join(folder, "config.json"), json.dumps(settings).encode())
    os.symlink(os.path.join(own, "contexts"), os.path.join(folder, "contexts"))
    return {"DOCKER_CONFIG": folder, "REGISTRY_AUTH_FILE": os.path.join(folder, "config.json")}


def _open_folders(tops: list[str]) -> None:
    """Lets a container's own user write there. The folders above are private, so nobody else gains anything."""
    for top in tops:
        for path, status in leftovers.walk(top):
            if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o777 != 0o777:
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o777)
