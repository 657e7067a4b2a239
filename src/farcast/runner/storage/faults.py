"""Says what is wrong with a node's disk or Python, in the same words to a job and to `doctor`."""

from __future__ import annotations

import errno
import os

from farcast.runner.shared.files import NO_LOCKS, Lock, remove_file, replace_file, temporary_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

    from farcast.runner.storage.root import Root

_ELSEWHERE = "Set the target's `root` to a folder on another disk"
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)


def describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("farcast"):
        return f"its Python lacks the standard module `{error.name}`. Install the whole of `python3` there"
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    return error.strerror + (f": {os.fsdecode(error.filename)}" if error.filename else "")


def with_remedy(error: Exception) -> str:
    """For an error in Farcast's own folder."""
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT):
        return f"{describe(error)}. Make room there, as with `farcast gc`"
    return f"{describe(error)}. {_ELSEWHERE}" if number in (errno.EROFS, *NO_LOCKS) else describe(error)


def make_link(target: bytes, path: bytes) -> None:
    try:
        os.symlink(target, path)
    except OSError as error:
        if error.errno in _NO_LINKS:
            raise OSError(error.errno, "Symbolic links do not work on this file system", path) from None
        raise


def examine(root: Root) -> list[str]:
    """Does what every job does in Farcast's folder, and raises as it would. Returns what only some jobs miss."""
    path, lacks = temporary_name(os.path.join(root.path, "probe")), []
    try:
        replace_file(path, b"trial")
        with Lock(path):
            remove_file(path)
        try:
            make_link(b"nothing", os.fsencode(path))
        except OSError as error:
            lacks.append(f"{error.strerror}: {root.path}. Jobs with links or `dependencies` fail. {_ELSEWHERE}.")
    finally:
        remove_file(path)
    if os.statvfs(root.path).f_flag & getattr(os, "ST_NOEXEC", 0):
        lacks.append(f"{root.path} is mounted `noexec`, so a job cannot run programs of its own. {_ELSEWHERE}.")
    return lacks


class UnlessReadOnly:
    """A block of bookkeeping that is passed over on a read-only disk, whose results can still be read."""

    was_refused = False

    def __enter__(self) -> UnlessReadOnly:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.was_refused = isinstance(error, OSError) and error.errno == errno.EROFS
        return self.was_refused
