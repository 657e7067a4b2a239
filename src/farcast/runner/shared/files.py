"""File operations that stay right when the process is killed at any moment, and on NFS."""

from __future__ import annotations

import errno
import fcntl
import os
import time

from farcast.runner.protocol.wire import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """An advisory lock that ends with the last process holding it. As a context manager it waits for the lock."""

    def __init__(self, path: str, *, shared: bool = False, read_only: bool = False) -> None:
        """`read_only` takes a shared lock on a file that exists, which also works on a read-only disk."""
        self.descriptor = -1
        self._path = path
        self._flags = os.O_RDONLY if read_only else os.O_RDWR | os.O_CREAT
        self._kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX

    def acquire(self, *, wait: bool = True) -> bool:
        descriptor = os.open(self._path, self._flags, 0o600)
        try:
            fcntl.flock(descriptor, self._kind | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            if isinstance(error, OSError) and error.errno in NO_LOCKS:
                raise OSError(error.errno, "File locks (flock) do not work on this file system", self._path) from None
            raise
        self.descriptor = descriptor
        return True

    def acquire_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (held := self.acquire(wait=False)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return held

    def acquire_checking(self, check: Callable[[], None]) -> Lock:
        """Acquires the lock for a `with` block. `check` is called during the wait, and ends it by raising."""
        while not self.acquire(wait=False):
            check()
            time.sleep(0.1)
        return self

    patiently = acquire_checking
    """The released name."""

    def release(self) -> None:
        """Releases the lock, also for every forked process that shares it."""
        if self.descriptor >= 0:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            self.leave_to_child()

    def leave_to_child(self) -> None:
        os.close(self.descriptor)
        self.descriptor = -1

    def __enter__(self) -> Lock:
        if self.descriptor < 0:
            self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def is_held(path: str) -> bool:
    """Whether someone holds the exclusive lock on `path`."""
    probe = Lock(path, shared=True, read_only=True)
    try:
        return not probe.acquire(wait=False)
    except FileNotFoundError:
        return False
    finally:
        probe.release()


def private_folder(path: str) -> str:
    """Makes `path` and its missing parents for this user alone."""
    if not os.path.isdir(path):
        private_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)
    return path


def temporary_name(path: str) -> str:
    return f"{path}.{os.urandom(6).hex()}.tmp"


def replace_file(path: str, data: bytes | memoryview, *more: bytes | memoryview, durable: bool = False) -> None:
    """Readers see the old content or the new, never a part."""
    temporary = temporary_name(path)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        try:
            write_all(descriptor, data, *more)
            if durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except BaseException:
        remove_file(temporary)
        raise


def read_file(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError:
        return None


def create_file(path: str, mode: int = 0o600) -> None:
    """Makes an empty file, unless there is a file already."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, mode))


def remove_file(path: str | bytes) -> None:
    try:  # noqa: SIM105
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        pass


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def remove_tree(path: str | bytes) -> None:
    """Removes a tree, read-only folders included, which package caches leave. Links are removed, never followed."""
    if os.path.islink(path) or not os.path.isdir(path):
        remove_file(path)
        return
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(path, 0o700)
    with os.scandir(os.fsencode(path)) as entries:
        children = [(entry.path, entry.is_dir(follow_symlinks=False)) for entry in entries]
    for child, is_folder in children:
        (remove_tree if is_folder else remove_file)(child)
    os.rmdir(path)


def tree_size(path: str) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            try:
                total += os.lstat(os.path.join(folder, name)).st_size
            except OSError:
                continue
    return total
