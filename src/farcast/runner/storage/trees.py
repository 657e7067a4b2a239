"""Walks and copies the trees that a script has left, whatever it has done to their permissions."""

from __future__ import annotations

import contextlib
import os
import stat
import time

from farcast.runner.shared.files import remove_file
from farcast.runner.storage.copying import copy_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator

PARTIAL = ".farcast-partial"
"""The name of a copy until it is whole. A killed process leaves one behind."""
_COARSEST_CLOCK = 2.5
"""Seconds. Some file systems keep times in steps of one or two."""


def within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def walk(
    top: str,
    avoid: Collection[str] = (),
    enter: Callable[[str, os.stat_result], None] | None = None,
    fail: Callable[[str, OSError], None] | None = None,
) -> Iterator[tuple[str, os.stat_result]]:
    """Yields all that is under `top` by its name there, parents first. The name of `top` itself is empty.

    `enter` is called before a folder is listed, and `fail` with the name of what cannot be listed or examined.
    """
    pending = [""]
    while pending:
        name = pending.pop()
        if (path := f"{top}/{name}" if name else top) in avoid:
            continue
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                if enter:
                    enter(path, status)
                pending += [f"{name}/{child}" if name else child for child in sorted(os.listdir(path), reverse=True)]
        except OSError as error:
            if fail and not isinstance(error, (FileNotFoundError, NotADirectoryError)):
                fail(name, error)
            continue
        yield name, status


def is_plain(top: str) -> bool:
    """Whether a tree can be listed and has no link. It is much faster than `walk`, since it examines no file."""
    pending = [top] if os.path.lexists(top) else []
    try:
        while pending:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        return False
                    if entry.is_dir():
                        pending.append(entry.path)
    except OSError:
        return False
    return True


def open_folder(path: str, status: os.stat_result) -> None:
    """Gives the owner of a folder back the right to list it and to change it."""
    if status.st_mode & 0o700 != 0o700:
        with contextlib.suppress(PermissionError):
            os.chmod(path, stat.S_IMODE(status.st_mode) | 0o700)


def open_file(path: str, folder: int | None = None) -> int:
    """Opens a file for reading, also if its owner has taken that right away. Its mode stays as it is."""
    try:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
    except PermissionError:
        if (status := os.stat(path, dir_fd=folder)).st_uid != os.getuid():
            raise
    os.chmod(path, 0o400, dir_fd=folder)
    try:
        return os.open(path, os.O_RDONLY, dir_fd=folder)
    finally:
        os.chmod(path, stat.S_IMODE(status.st_mode), dir_fd=folder)


def copy_file(path: str, target: str, check: Callable[[], None] | None = None) -> None:
    """Replaces `target` in one step by a copy with the same mode and time. The two may be one path."""
    fresh = _partial_beside(target)
    try:
        with open(open_file(path), "rb", buffering=0) as original, open(fresh, "wb", buffering=0) as copy:
            status = os.fstat(original.fileno())
            copy_range(original.fileno(), 0, status.st_size, copy.fileno(), check)
        os.chmod(fresh, status.st_mode & 0o777)
        os.utime(fresh, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.replace(fresh, target)
    finally:
        remove_file(fresh)


def make_link(text: str, target: str) -> None:
    os.symlink(text, fresh := _partial_beside(target))
    os.replace(fresh, target)


def _partial_beside(target: str) -> str:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    remove_file(path := os.path.join(os.path.dirname(target), PARTIAL))
    return path


def clock_after(path: str, latest: int) -> int:
    """Returns the time of the file system that holds `path`, once that is past the change time `latest`.

    Until then, a file with that change time could change again without its time moving.
    """
    deadline, descriptor = time.monotonic() + _COARSEST_CLOCK, os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        while True:
            os.utime(descriptor)
            now = os.fstat(descriptor).st_ctime_ns
            if now > latest or latest - now > _COARSEST_CLOCK * 1e9 or time.monotonic() > deadline:
                return now
            time.sleep(0.002)
    finally:
        os.close(descriptor)
