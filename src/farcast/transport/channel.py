"""Routes to nodes, and the channels that they open."""

import contextlib
import os
import stat
import subprocess
from collections.abc import Callable, Sequence
from typing import Protocol

from farcast.model.errors import InfrastructureError

SSH_ADDRESS = r"^(ssh://)?([^\s@-][^\s]*@)?(\[[0-9A-Fa-f:.%\w]+\]|[^\s@:/\[-][^\s@:/]*)(:[0-9]{1,5})?/?$"


class Route(Protocol):
    """How to reach one node. Equal routes share their sessions, so a route is hashable."""

    @property
    def name(self) -> str: ...

    @property
    def root(self) -> str:
        """Farcast's folder there. `~` and variables are expanded on the node."""

    def open(self, program: str, *, may_prompt: bool) -> "Link":
        """Runs the Python text `program` there. Raises UnreachableError."""

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        """The command that runs a POSIX shell script there, with the caller's input and output."""

    def hang_up(self) -> None:
        """Forgets any connection that channels share, because it has gone silent."""


def is_local(route: Route) -> bool:
    """Whether the node's folders are on this machine. A route says so with an attribute `is_local`."""
    return bool(getattr(route, "is_local", False))


def is_connected(route: Route) -> bool:
    """Whether a channel opens without a login. A route says so with an attribute `is_connected`."""
    return is_local(route) or bool(getattr(route, "is_connected", False))


class Link(Protocol):
    """Two descriptors that lead to a program on a node."""

    incoming: int
    outgoing: int

    def last_words(self) -> str:
        """Why the channel ended."""

    def interrupt(self) -> None:
        """Makes a read or write in another thread end."""

    def close(self) -> None: ...


class Channel:
    """The usual link: the standard input and output of a process."""

    def __init__(
        self, command: Sequence[str], on_close: Callable[[], None] = lambda: None, env: dict[str, str] | None = None
    ) -> None:
        self._on_close = on_close
        self._errors = scratch_file()
        try:
            # In a session of its own, Ctrl-C does not reach it, so the user can still choose to carry on.
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
                env=env,
            )
        except BaseException:
            os.close(self._errors)
            on_close()
            raise
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self.incoming = self._process.stdout.fileno()
        self.outgoing = self._process.stdin.fileno()

    def last_words(self) -> str:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            status = None
        return last_line(self._errors) or ("the connection was lost" if status != 0 else "it closed the connection")

    def interrupt(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        with self._process:
            os.close(self._errors)
        self._on_close()


def allow_channels(count: int) -> None:
    """Raises the limit on open files. Each channel takes several, and the usual limit is 1,024, or 256 on macOS."""
    import resource

    (soft, hard), needed = resource.getrlimit(resource.RLIMIT_NOFILE), 64 + 9 * count
    if soft != resource.RLIM_INFINITY and soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))


def runtime_folder() -> str:
    """A private folder for sockets, which cannot live on NFS and whose paths must be short."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    if not (0 < len(base) <= 50 and base.replace("/", "").replace("-", "").isalnum() and os.access(base, os.W_OK)):
        base = "/tmp"
    path = os.path.join(base, f"farcast-{os.geteuid()}")
    os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise InfrastructureError(
            f"{path} is not private to you. Remove it, or set XDG_RUNTIME_DIR to a folder that is."
        )
    return path


def scratch_file() -> int:
    """A file with no name. Unlike a pipe it never fills, and a background process that inherits it blocks no one."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("farcast")
    path = os.path.join(runtime_folder(), os.urandom(8).hex())
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def read_scratch(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    return os.pread(descriptor, 8192, max(0, size - 8192)).decode(errors="replace")


def last_line(descriptor: int) -> str:
    return read_scratch(descriptor).strip().rpartition("\n")[2].strip()
