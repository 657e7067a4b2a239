"""Finds what has happened to a folder's files since they were placed, without reading or changing any."""

from __future__ import annotations

import contextlib
import os
import stat

from farcast.runner.shared.blocks import Blocks
from farcast.runner.shared.files import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from farcast.runner.protocol.manifest import Manifest


def stamp_of(found: os.stat_result) -> bytes:
    return b"%d.%d" % (found.st_ctime_ns, found.st_ino)


class Survey:
    """What a folder of Farcast's own held at one moment. Raises OSError or ValueError."""

    def __init__(self, target: str, ledger: str) -> None:
        self._ledger = ledger
        self._ledger_stamp = stamp_of(os.stat(ledger))
        self.ledger = Blocks(read_file(ledger) or b"")
        self._altered: list[bytes] = []
        self._folders: set[bytes] = set()
        top = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
        self._placed = self.ledger.with_entries(lambda paths, notes: self._examine(top, paths, notes))
        os.close(top)
        self._needs_mending = any(odd_folders(os.fsencode(target), self._folders))

    def due(self, wanted: bytes, also: Iterable[bytes] = ()) -> Manifest | None:
        """Returns the rows of this encoded manifest that may differ from the folder, as a difference has them.

        The paths in `also` count as altered. None means that all have to be looked at.
        """
        with contextlib.suppress(FileNotFoundError):
            if not self._needs_mending and stamp_of(os.stat(self._ledger)) == self._ledger_stamp:
                return {**self._placed.part([*self._altered, *also]), **self._placed.difference(wanted)}
        return None

    def _examine(self, top: int, paths: list[bytes], notes: list[bytes]) -> list[bytes]:
        """Returns the entries of these rows of the ledger. This loop is most of what a large project costs a node."""
        self._folders.update(folders_of(paths))
        entries, lstat = [], os.lstat
        for path, noted in zip(paths, notes):
            stamp, _, entry = noted.partition(b" ")
            entries.append(entry)
            try:
                found = lstat(path, dir_fd=top)
                if stamp != b"%d.%d" % (found.st_ctime_ns, found.st_ino):
                    self._altered.append(path)
            except OSError:
                self._altered.append(path)
        return entries


def folders_of(paths: Iterable[bytes]) -> set[bytes]:
    return {path.rpartition(b"/")[0] for path in paths}


def odd_folders(top: bytes, folders: set[bytes]) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yields those of these folders and their parents that a job has closed or replaced by a link, parents first."""
    parents = {one.rsplit(b"/", depth)[0] for one in folders for depth in range(1, one.count(b"/") + 1)}
    for folder in sorted({b"", *folders, *parents}):
        try:
            mode = (status := os.lstat(path := top + b"/" + folder if folder else top)).st_mode
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) and mode & 0o700 != 0o700):
            yield path, status
