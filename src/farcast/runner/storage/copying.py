"""Copies file contents the cheapest way that the file system allows."""

from __future__ import annotations

import errno
import fcntl
import os
import sys

from farcast.runner.protocol.wire import CHUNK, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_CLONE = 0x40049409
_STEP = 2**26


def copy_range(source: int, offset: int, size: int, target: int, check: Callable[[], None] | None = None) -> None:
    """Fills the empty file `target`. `check` is called between steps, and may raise to stop the copy."""
    if size <= CHUNK:
        data = os.pread(source, size, offset)
        if len(data) != size:
            raise OSError(errno.EIO, "the source is shorter than expected")
        if size and (written := os.write(target, data)) < size:
            write_all(target, data[written:])
        return
    if offset == 0 and size > CHUNK * 16 and _clone(source, size, target):
        return
    done = 0
    while done < size:
        if check:
            check()
        count = _copy_some(source, offset + done, min(_STEP, size - done), target)
        if not count:
            raise OSError(errno.EIO, "the source is shorter than expected")
        done += count


def _clone(source: int, size: int, target: int) -> bool:
    """On Btrfs, XFS and ZFS, the copy shares the source's blocks until either changes."""
    if sys.platform != "linux":
        return False
    try:
        fcntl.ioctl(target, _CLONE, source)
    except OSError:
        return False
    os.ftruncate(target, size)
    return True


def _copy_some(source: int, offset: int, size: int, target: int) -> int:
    if sys.platform == "linux":
        try:
            return os.sendfile(target, source, offset, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise
    data = os.pread(source, min(size, CHUNK), offset)
    write_all(target, data)
    return len(data)
