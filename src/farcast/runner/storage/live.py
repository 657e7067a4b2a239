"""Lists the outputs that a running job has written so far, without those that it is still writing."""

from __future__ import annotations

import fcntl
import os
import signal
import stat
import sys
import time

from farcast.runner.protocol.manifest import is_log
from farcast.runner.storage import baseline, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from farcast.runner.protocol.answers import OutputEntry
    from farcast.runner.storage.root import JobFolder

_QUIET = 10
"""Seconds without a change after which a file counts as written, where the kernel cannot tell."""
_SET_SIGNAL, _SET_LEASE = 10, 1024


class Listing:
    def __init__(self) -> None:
        self.files: list[tuple[str, OutputEntry]] = []
        """Each with its path. None has a digest yet."""
        self.is_complete = True
        """No file was left out for being written."""


def listing(folder: JobFolder, numbers: Collection[int]) -> Listing:
    found, noted = Listing(), baseline.read(folder)
    if noted is None:  # A worker is between two trials, or the outputs have just been sealed.
        found.is_complete = False
        return found
    own = baseline.OutputPath(0, os.path.normpath(folder.file("outputs", "0", noted.trial)), {}, {}, lambda name: True)
    is_here = folder.is_here()
    for output in (output for output in (own, *noted.paths) if output.number in numbers):
        for name, status in trees.walk(output.real, noted.avoided):
            is_link, path, kept_as = stat.S_ISLNK(status.st_mode), output.source(name), output.kept_as(name)
            if not ((is_link or stat.S_ISREG(status.st_mode)) and output.is_new(name, status) and output.keep(kept_as)):
                continue
            if not is_link and not is_log(kept_as) and _is_being_written(path, status, is_here=is_here):
                found.is_complete = False
                continue
            link, size = (os.readlink(path), 0) if is_link else (None, status.st_size)
            named = os.path.join(noted.trial, kept_as)
            found.files.append(
                (path, (output.number, named, status.st_mode & 0o777, size, status.st_mtime_ns, link, None))
            )
    found.is_complete = found.is_complete and not folder.is_decided()
    return found


def is_open_for_writing(path: str) -> bool | None:
    """Returns None where the kernel cannot tell. It knows only the processes of this machine."""
    if sys.platform != "linux":
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            # Linux refuses this lease while the file is open for writing. Breaking it sends a harmless signal.
            fcntl.fcntl(file, _SET_SIGNAL, signal.SIGURG)
            fcntl.fcntl(file, _SET_LEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _is_being_written(path: str, status: os.stat_result, *, is_here: bool) -> bool:
    is_open = is_open_for_writing(path)
    if is_open or (is_open is False and is_here):
        return is_open
    return time.time() - status.st_ctime < _QUIET
