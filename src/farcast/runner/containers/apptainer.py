"""Apptainer and Singularity. Scripts stay descendants of the runner, and `setup` writes to the workspace's overlay."""

from __future__ import annotations

import contextlib
import json
import os

from farcast.runner.containers import stored
from farcast.runner.containers.base import Container, pull_error
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared import programs
from farcast.runner.shared.files import remove_file, remove_tree, temporary_name
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.containers.base import Gpus
    from farcast.runner.protocol.spec import ImageSpec
    from farcast.runner.storage.root import Root

_AS_ROOT = ["--fakeroot", "--ignore-subuid", "--ignore-fakeroot-command"]
"""Maps only the user, to root: every file stays theirs, and the image need not match the node's C library."""
_OVERLAY_MEGABYTES = 32768
"""The size of an overlay that is a file. It is sparse."""
_INSTALLING = ("post_launch", "environment", "setup")


def is_file_image(name: str) -> bool:
    return name.startswith(("/", "~/", "./")) or (name.endswith(".sif") and "://" not in name)


def stored_image(
    program: str,
    root: Root,
    image: ImageSpec,
    login: list[str] | None,
    check: Callable[[], None],
    announce: Callable[[], None] = lambda: None,
) -> str:
    def pull(path: str) -> None:
        announce()
        _pull(program, image["name"], path, login, check)

    return stored.obtain(root, image["name"], ".sif", image["pull"], pull, check)


def _pull(program: str, name: str, path: str, login: list[str] | None, check: Callable[[], None]) -> None:
    env, fresh = dict(os.environ), temporary_name(path)
    for brand in ("APPTAINER", "SINGULARITY"):
        env.setdefault(f"{brand}_CACHEDIR", os.path.join(os.path.dirname(path), stored.CACHE))
        if login:
            env[f"{brand}_DOCKER_USERNAME"], env[f"{brand}_DOCKER_PASSWORD"] = login
    try:
        source = name if "://" in name else f"docker://{name}"
        pulled = programs.run([program, "--silent", "pull", fresh, source], check, env=env)
        if not pulled.ok:
            raise pull_error(name, pulled.complaint, login)
        # The cache hands out the same file for the same content, and then what `setup` installed still fits.
        if not os.path.exists(path) or _fingerprint(path) != _fingerprint(fresh):
            os.replace(fresh, path)
    finally:
        remove_file(fresh)


def _fingerprint(path: str) -> str:
    """Identifies an image file. A SIF file's header has an id that is made when it is built."""
    if os.path.isdir(path):
        return path
    with open(path, "rb") as file:
        return digest_of(file.read(4096))


def _overlay(path: str, *, is_writer: bool) -> list[str]:
    return [f"--overlay={path}"] if is_writer else [f"--overlay={path}:ro", "--writable-tmpfs"]


class Apptainer(Container):
    shares_setup = True
    _path = ""
    _options: list[str]

    def fetch(self, login: list[str] | None, announce: Callable[[], None]) -> None:
        if is_file_image(self._image["name"]):
            self._path = self._own_file()
        else:
            self._path = stored_image(self._program, self._folder.root, self._image, login, self._check, announce)
        self.identity = _fingerprint(self._path)
        self._image_folder = self._declared_folder() if self._image["own_code"] else ""
        self._warn_of_ignored_keys("Apptainer")

    def start(self, gpus: Gpus | None, *, afresh: bool) -> None:
        if afresh or not self.has_setup():
            self._forget_setup()
            remove_tree(self._layer())
        for name in ("overlay", "home"):
            os.makedirs(self._layer(name), exist_ok=True)
        self._start_with(gpus, is_writer=True, will_install=afresh)

    def join(self, gpus: Gpus | None) -> None:
        self._start_with(gpus, is_writer=False, will_install=False)  # An overlay can have only one writer.

    def command(self, phase: str, text: str, shell: list[str], env: dict[str, str]) -> tuple[list[str], int]:
        """The writer of an overlay file locks everyone else out, so only the phases that install write to it."""
        command, stdin = super().command(phase, text, shell, env)
        if phase not in _INSTALLING and (writing := f"--overlay={self._layer('overlay.img')}") in command:
            place = command.index(writing)
            command[place : place + 1] = _overlay(self._layer("overlay.img"), is_writer=False)
        return command, stdin

    def _layer(self, *name: str) -> str:
        return os.path.join(os.path.dirname(self._workspace.path), "layer", *name)

    def _start_with(self, gpus: Gpus | None, *, is_writer: bool, will_install: bool) -> None:
        """Apptainer cannot write to an overlay folder on NFS, but to a file system in a file there."""
        file, home = self._layer("overlay.img"), self._layer("home")
        in_folder = ["--no-home", *_overlay(self._layer("overlay"), is_writer=is_writer)]
        if not os.path.exists(file) and self._try_overlay(gpus, in_folder, "/root"):
            return
        if will_install and not os.path.exists(file):
            owner = ["--fakeroot"] if os.getuid() else []
            create = ["overlay", "create", "--sparse", f"--size={_OVERLAY_MEGABYTES}", *owner, file]
            programs.run([self._program, "--silent", *create], self._check)
        in_file = [f"--home={home}", *_overlay(file, is_writer=is_writer)]
        if os.path.exists(file) and self._try_overlay(gpus, in_file, home):
            return
        if will_install:
            remove_file(file)
        if not (tried := self._try(gpus, [f"--home={home}"], home, ":")).ok:
            raise NodeError(f"{os.path.basename(self._program)} could not start the container: {tried.complaint}")
        self.warnings.append("overlays do not work here, so scripts can write only to the workspace and to `~`")

    def _try_overlay(self, gpus: Gpus | None, options: list[str], home: str) -> bool:
        """It writes a file, since an overlay may be mounted and yet refuse that."""
        users = [_AS_ROOT, ["--fakeroot"]] if os.getuid() else [[]]
        return any(self._try(gpus, [*options, *user], home, ": > /.farcast-writable").ok for user in users)

    def _try(self, gpus: Gpus | None, options: list[str], home: str, script: str) -> programs.Result:
        binds = [f"--bind={':'.join(filter(None, bind))}" for bind in self._binds(home)]
        devices = ["--nv" if gpus.uuids else "--rocm"] if gpus else []
        self._options = ["--cleanenv", "--pwd=/", *options, *binds, *devices, *self._image["options"]]
        return programs.run(self._enter(["sh", "-c", script]), self._check)

    def _enter(self, command: list[str], user: str | None = None) -> list[str]:
        return [self._program, "--silent", "exec", *self._options, self._path, *command]

    def _declared_folder(self) -> str:
        """The WORKDIR of the Docker image that it was made from, which Apptainer keeps but does not use."""
        for line in programs.run([self._program, "sif", "list", self._path], self._check).output.splitlines():
            if "JSON" in line:
                text = programs.run([self._program, "sif", "dump", line.split()[0], self._path], self._check).output
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    return str(json.loads(text)["WorkingDir"])
        return ""
