"""Finds what has happened to a folder's files since they were placed, without reading or changing any."""

from __future__ import annotations

import contextlib
import os
import stat

from farcast.runner.protocol import manifest as manifests
from farcast.runner.shared.blocks import Blocks
from farcast.runner.shared.files import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


def stamp_of(found: os.stat_result) -> bytes:
    return b"%d.%d" % (found.st_ctime_ns, found.st_ino)


class Survey:
    """What a folder of Farcast's own held at one moment. Raises OSError or ValueError."""

    def __init__(self, target: str, ledger: str) -> None:
        self._ledger = ledger
        self._ledger_stamp = stamp_of(os.stat(ledger))
        paths, notes = manifests.columns(read_file(ledger) or b"")
        self._needs_mending = any(odd_folders(os.fsencode(target), paths))
        self._altered, entries = [], []
        lstat, top = os.lstat, os.open(target, os.O_RDONLY | os.O_DIRECTORY)
        for path, noted in zip(paths, notes):
            stamp, _, entry = noted.partition(b" ")
            entries.append(entry)
            try:
                found = lstat(path, dir_fd=top)
                if stamp != b"%d.%d" % (found.st_ctime_ns, found.st_ino):
                    self._altered.append(path)
            except OSError:
                self._altered.append(path)
        os.close(top)
        self._placed = Blocks(manifests.encode_columns(paths, entries))

    def due(self, wanted: bytes) -> list[bytes] | None:
        """Returns the paths that may differ from this encoded manifest, or None if all have to be looked at."""
        with contextlib.suppress(FileNotFoundError):
            if not self._needs_mending and stamp_of(os.stat(self._ledger)) == self._ledger_stamp:
                return [*self._altered, *self._placed.difference(wanted)]
        return None


def odd_folders(top: bytes, paths: Iterable[bytes]) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yields the folders of these paths that a job has closed, or put a link in the place of. Parents come first."""
    folders = {path.rpartition(b"/")[0] for path in paths}
    folders.update(one.rsplit(b"/", depth)[0] for one in list(folders) for depth in range(1, one.count(b"/") + 1))
    for folder in sorted(folders | {b""}):
        try:
            mode = (status := os.lstat(path := top + b"/" + folder if folder else top)).st_mode
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) and mode & 0o700 != 0o700):
            yield path, status
