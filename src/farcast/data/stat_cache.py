"""Tells which files of a folder are still as its last snapshot has them, without reading any.

The cache is that snapshot's id, and a stamp for each path of its manifest, in the manifest's order. A stamp is a hash
of the file's size, modification time, change time and inode. No program can set the change time back, so an edit that
keeps the size and the modification time is seen. The inode shows that a folder was moved, or a link turned elsewhere.
"""

import array
import bisect
import contextlib
import functools
import os
import stat

import msgspec

from farcast.runner.protocol import manifest as manifests
from farcast.runner.shared.blocks import Blocks
from farcast.runner.shared.files import private_folder, read_file, replace_file
from farcast.runner.shared.objects import Objects

_VERSION = 3
UNSURE = 0
"""The stamp of a file that has to be read again."""


class _Stored(msgspec.Struct, array_like=True):
    version: int = _VERSION
    snapshot: str = ""
    stamps: bytes | list[int] | dict[bytes, tuple[int, int, int, bytes]] = []
    """Eight bytes each. Version 2 has a list, and version 1 each path's two times, size and entry."""
    size: int = 0
    modified: bytes | None = None
    rules: str = ""


def stamp_of(found: os.stat_result) -> int:
    """Only a plain file gets the stamp that `StatCache.unchanged` looks for."""
    size = found.st_size if stat.S_ISREG(found.st_mode) else ~found.st_size
    return hash((found.st_mtime_ns, found.st_ctime_ns, size, found.st_ino))


class StatCache:
    def __init__(self, source: str, path: str, objects: Objects) -> None:
        self.source = source
        self._path = path
        try:
            stored = msgspec.msgpack.decode(read_file(path) or b"", type=_Stored)
            # A hit also means that the content is stored, which holds only while that snapshot is.
            self._manifest = Blocks(objects.encoded_manifest(stored.snapshot) or b"")
            self.paths = list(self._manifest)
            stamps = stored.stamps
            if isinstance(stamps, dict):
                stored.size = sum(map(manifests.size_of, map(self._manifest.get, self.paths)))
                stamps = [self._migrated(one, stamps[one][:3]) for one in self.paths]
            self._stamps = array.array("q", stamps)
            if stored.version > _VERSION or len(self._stamps) != len(self.paths):
                raise ValueError("not a cache of this manifest")
        except (msgspec.MsgspecError, ValueError, KeyError):
            stored, self._manifest = _Stored(), Blocks(manifests.encode({}))
            self.paths, self._stamps = [], array.array("q")
        self.snapshot = stored.snapshot
        self.size = stored.size
        self.modified = stored.modified
        """A tracked file that differed from the commit. If it still does, git need not look at the others."""
        self.rules = stored.rules
        """A digest of the ignore files and filters that every path has passed."""

    def get(self, path: bytes) -> tuple[int, bytes | None]:
        """Returns a path's stamp and its entry in the manifest."""
        at = bisect.bisect_left(self.paths, path)
        return (self._stamps[at], self._manifest.get(path)) if self.paths[at : at + 1] == [path] else (UNSURE, None)

    @functools.cached_property
    def unchanged(self) -> list[bytes]:
        """The plain files whose stamps still hold, sorted. This loop is most of what a large project costs."""
        paths, lstat = [], os.lstat
        try:
            top = os.open(self.source, os.O_RDONLY | os.O_DIRECTORY)
        except NotADirectoryError:
            return []
        for path, stamp in zip(self.paths, self._stamps, strict=True):
            try:
                found = lstat(path, dir_fd=top)
            except OSError:
                continue
            if hash((found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino)) == stamp:
                paths.append(path)
        os.close(top)
        return paths

    def updated(self, changes: "manifests.Manifest") -> tuple[list[bytes | memoryview], int]:
        """Returns the parts of the encoded manifest after this difference, and the size of its files."""
        growth = (manifests.size_of(entry) - manifests.size_of(self.get(path)[1]) for path, entry in changes.items())
        return self._manifest.patched(changes), self.size + sum(growth)

    def save(
        self, snapshot: str, size: int, stamps: dict[bytes, int | None], modified: bytes | None, rules: str
    ) -> None:
        """`stamps` are those that have changed, with None for a path that is gone."""
        merged, done = array.array("q"), 0
        for path in sorted(stamps):
            at = bisect.bisect_left(self.paths, path, done)
            merged += self._stamps[done:at]
            done = at + (self.paths[at : at + 1] == [path])
            if (stamp := stamps[path]) is not None:
                merged.append(stamp)
        merged += self._stamps[done:]
        private_folder(os.path.dirname(self._path))
        replace_file(
            self._path, msgspec.msgpack.encode(_Stored(_VERSION, snapshot, merged.tobytes(), size, modified, rules))
        )

    def _migrated(self, path: bytes, noted: tuple[int, int, int]) -> int:
        with contextlib.suppress(OSError):
            found = os.lstat(self.source if path == manifests.ITSELF else os.path.join(self.source, os.fsdecode(path)))
            if noted == (found.st_mtime_ns, found.st_ctime_ns, found.st_size):
                return stamp_of(found)
        return UNSURE
