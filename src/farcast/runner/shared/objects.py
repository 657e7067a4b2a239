"""The content-addressed store, the same on a client and on a node.

Contents sit in packs, because creating one file costs as much as writing a hundred kilobytes. A pack is the contents
back to back, an index of `DIGEST OFFSET SIZE` lines, then the index's offset and a mark. A large content has a pack to
itself, so that it can be cloned and deleted whole. A manifest is only stored once all of its contents are. On a node,
where a purge may take any file, one that has lost contents is renamed to `ID.partial` until they are sent again.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time

from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.wire import CHUNK, write_all
from farcast.runner.shared.files import Lock, list_folder, private_folder, read_file, remove_file, replace_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Tuple

    from farcast.runner.protocol.manifest import Manifest

    Content = Tuple[str, bytes, int]
    """A digest, a path that has it, and its size."""

LARGE = 2**25

_PACK = 2**27
"""The size of a pack. It is the most that a cut connection costs, unless one file is larger."""
_FOOTER = struct.Struct("!Q8s")
_MARK = b"fcpack1\n"
_PARTIAL = ".partial"
_INVENTORY, _INVENTORY_MARK = "inventory", "farcast-packs-1"
"""Among a node's packs: the names of those that its manifests rely on."""


def in_packs(contents: list[Content]) -> Iterator[list[Content]]:
    pack: list[Content] = []
    size = 0
    for content in contents:
        if content[2] >= LARGE:
            yield [content]
            continue
        pack.append(content)
        size += content[2]
        if size >= _PACK:
            yield pack
            pack, size = [], 0
    if pack:
        yield pack


class Objects:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._packs = os.path.join(folder, "packs")
        self._manifests = os.path.join(folder, "manifests")
        self._index: dict[str, tuple[str, int, int]] = {}
        self._indexed: set[str] = set()
        self._unread: list[str] = []
        self._open: tuple[str, int] | None = None
        self._borrowed: dict[str, Manifest] = {}
        self._elsewhere: dict[str, str] = {}

    def lock(self, *, shared: bool) -> Lock:
        """The lock is shared from storing a snapshot until a job refers to it. `keep_only` needs it exclusively."""
        return Lock(os.path.join(private_folder(self._folder), "lock"), shared=shared)

    def has_manifest(self, snapshot: str) -> bool:
        return os.path.exists(os.path.join(self._manifests, snapshot))

    def manifest(self, snapshot: str) -> Manifest | None:
        data = self.encoded_manifest(snapshot)
        return self._borrowed.get(snapshot) if data is None else manifests.decode(data)

    def borrow(self, snapshot: str, manifest: Manifest, paths: dict[str, str]) -> None:
        """Lets this reader open a snapshot that is not stored. `paths` has its contents' files by their digests."""
        self._borrowed[snapshot] = manifest
        self._elsewhere.update(paths)

    def is_borrowed(self, snapshot: str) -> bool:
        return snapshot in self._borrowed

    def add_contents(self, contents: dict[str, bytes]) -> None:
        with self.new_pack() as pack:
            for digest, data in contents.items():
                pack.expect(digest, len(data))
                pack.write(data)

    def encoded_manifest(self, snapshot: str) -> bytes | None:
        path = os.path.join(self._manifests, snapshot)
        return read_file(path) or read_file(path + _PARTIAL)

    def add_manifest(self, snapshot: str, encoded: bytes | memoryview, *more: bytes | memoryview) -> None:
        if not self.has_manifest(snapshot):
            replace_file(os.path.join(private_folder(self._manifests), snapshot), encoded, *more)

    def notice_losses(self, *, is_known: bool = False) -> None:
        """Sets aside the manifests that have lost contents. They are read if a pack is gone, or with `is_known`."""
        self._borrowed.clear()
        path = os.path.join(self._packs, _INVENTORY)
        noted = set((read_file(path) or b"").decode(errors="replace").split())
        present = {_INVENTORY_MARK, *self._pack_names()}
        if is_known or _INVENTORY_MARK not in noted or not noted <= present:
            snapshots = [name for name in list_folder(self._manifests) if "." not in name]
            self._index, self._indexed = {}, set()
            self.refresh()
            for snapshot in snapshots:
                if not self._is_whole(snapshot):
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(whole := os.path.join(self._manifests, snapshot), whole + _PARTIAL)
        if noted != present:
            private_folder(self._packs)
            replace_file(path, "".join(f"{name}\n" for name in present).encode())

    def _is_whole(self, snapshot: str) -> bool:
        try:
            return all(map(self.find, manifests.contents(self.manifest(snapshot) or {})))
        except ValueError:
            return False

    def is_empty(self) -> bool:
        return not self._pack_names()

    def new_pack(self) -> PackWriter:
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}.pack"
        return PackWriter(os.path.join(private_folder(self._packs), name))

    def refresh(self) -> None:
        """Notices the packs that were finished since the last call."""
        packs = self._pack_names()
        if not self._indexed <= packs:  # `keep_only` has moved contents to new ones.
            self._index, self._indexed = {}, set()
        self._unread = sorted(packs - self._indexed)

    def find(self, digest: str) -> tuple[str, int, int] | None:
        """A content's pack, offset and size.

        Indexes are read newest first and only as far as needed, which is usually one.
        """
        while digest not in self._index and self._unread:
            name = self._unread.pop()
            self._indexed.add(name)
            with contextlib.suppress(FileNotFoundError):
                self._index.update(self._read_index(name))
        return self._index.get(digest)

    def open(self, digest: str) -> tuple[int, int] | None:
        """A descriptor, valid until the next call, and the content's offset in it."""
        found = self.find(digest) or ((self._elsewhere[digest], 0, 0) if digest in self._elsewhere else None)
        if found is None:
            return None
        if self._open is None or self._open[0] != found[0]:
            self.close()
            try:
                self._open = (found[0], os.open(os.path.join(self._packs, found[0]), os.O_RDONLY))
            except FileNotFoundError:
                return None
        return self._open[1], found[1]

    def read(self, digest: str) -> Iterator[bytes]:
        found, opened = self.find(digest), self.open(digest)
        if found is None or opened is None:
            raise FileNotFoundError(digest)
        for start in range(0, found[2], CHUNK):
            yield os.pread(opened[0], min(CHUNK, found[2] - start), opened[1] + start)

    def close(self) -> None:
        if self._open is not None:
            os.close(self._open[1])
            self._open = None

    def keep_only(self, snapshots: Iterable[str], *, dry_run: bool = False) -> int:
        """Deletes what these snapshots do not need, and returns its size. The caller holds the exclusive lock."""
        kept = set(snapshots)
        needed: set[str] = set()
        doomed = [os.path.join(self._packs, name) for name in list_folder(self._packs) if name.endswith(".tmp")]
        for name in list_folder(self._manifests):
            if name in kept or (name.endswith(_PARTIAL) and name[: -len(_PARTIAL)] in kept):
                needed.update(manifests.contents(self.manifest(name) or {}))
            else:
                doomed.append(os.path.join(self._manifests, name))
        freed = sum(map(os.path.getsize, doomed))
        if not dry_run:
            for path in doomed:
                remove_file(path)
        for name in sorted(self._pack_names(), reverse=True):
            index = self._read_index(name)
            live = {digest: place for digest, place in index.items() if digest in needed}
            needed -= live.keys()
            if len(live) < len(index) or not index:
                freed += sum(size for digest, (_, _, size) in index.items() if digest not in live)
                if not dry_run:
                    self._rewrite(name, live)
        return freed

    def _pack_names(self) -> set[str]:
        return {name for name in list_folder(self._packs) if name.endswith(".pack")}

    def _rewrite(self, name: str, live: dict[str, tuple[str, int, int]]) -> None:
        path = os.path.join(self._packs, name)
        with self.new_pack() as pack, open(path, "rb") as old:
            for digest, (_, offset, size) in live.items():
                pack.expect(digest, size)
                for start in range(0, size, CHUNK):
                    pack.write(os.pread(old.fileno(), min(CHUNK, size - start), offset + start))
        remove_file(path)

    def _read_index(self, name: str) -> dict[str, tuple[str, int, int]]:
        with open(os.path.join(self._packs, name), "rb") as pack:
            end = pack.seek(0, os.SEEK_END) - _FOOTER.size
            start, mark = _FOOTER.unpack(os.pread(pack.fileno(), _FOOTER.size, end)) if end >= 0 else (0, b"")
            if mark != _MARK:  # Cut short by a power failure.
                return {}
            words = iter(os.pread(pack.fileno(), end - start, start).decode().split())
        return {digest: (name, int(offset), int(size)) for digest, offset, size in zip(words, words, words)}


class PackWriter:
    """`expect` contents, then `write` their bytes in that order. The pack appears when the block ends normally."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = -1
        self._index: list[str] = []
        self._pending: list[bytes | bytearray] = []
        self._expected = 0
        self._received = 0
        self._flushed = 0

    @property
    def lacking(self) -> int:
        return self._expected - self._received

    def expect(self, digest: str, size: int) -> None:
        self._index.append(f"{digest} {self._expected} {size}\n")
        self._expected += size

    def write(self, data: bytes | bytearray) -> None:
        self._pending.append(data)
        self._received += len(data)
        if self._received - self._flushed >= CHUNK // 2 or len(self._pending) >= 500:
            self._flush()

    def _flush(self) -> None:
        if self._descriptor < 0:
            self._descriptor = os.open(self._path + ".tmp", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        write_all(self._descriptor, *self._pending)
        self._pending.clear()
        self._flushed = self._received

    def __enter__(self) -> PackWriter:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None and self._index:
                self._pending += ["".join(self._index).encode(), _FOOTER.pack(self._expected, _MARK)]
                self._flush()
                os.rename(self._path + ".tmp", self._path)
                folder, name = os.path.split(self._path)
                if os.path.exists(inventory := os.path.join(folder, _INVENTORY)):
                    with open(inventory, "a") as names:
                        names.write(f"{name}\n")
        finally:
            if self._descriptor >= 0:
                os.close(self._descriptor)
                remove_file(self._path + ".tmp")
