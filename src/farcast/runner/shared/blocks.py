"""Looks into, changes and compares encoded manifests at a cost that follows the paths concerned.

A manifest is cut into blocks of whole rows. Only a block that holds one of those paths is decoded. The others are
written or compared as bytes where they lie, because fresh memory for a copy costs more than all the rest.
"""

from __future__ import annotations

import bisect
import itertools

from farcast.runner.protocol import manifest as manifests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from farcast.runner.protocol.manifest import Manifest

_SIZE = 2**14
_REACH = 2**18
"""How far from its old place a block is looked for."""
_START = manifests.encode({})[:-1]
"""Each row follows this as a NUL, its path, a NUL and its entry."""


class Blocks:
    def __init__(self, encoded: bytes) -> None:
        """Raises ValueError unless this is a manifest."""
        if not encoded.startswith(_START + b"\0"):
            raise ValueError("not a manifest of this version")
        self._blocks: list[bytes | memoryview] = []
        self._bounds: list[bytes] = []
        """The first path of each block but the first."""
        self._decoded: dict[int, Manifest] = {}
        start, view = len(_START), memoryview(encoded)
        while start + 1 < len(encoded):
            end = encoded.find(b"\0", start + _SIZE)
            if end > 0 and encoded.count(b"\0", start, end) % 2:
                end = encoded.find(b"\0", end + 1)
            if self._blocks:
                self._bounds.append(encoded[start + 1 : encoded.find(b"\0", start + 1)])
            self._blocks.append(view[start : end if end > 0 else None])
            start += len(self._blocks[-1])
        self._blocks = self._blocks or [b""]

    @property
    def size(self) -> int:
        return sum(map(len, self._blocks))

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(paths for paths, _ in self.columns())

    def __contains__(self, path: bytes) -> bool:
        return self.get(path) is not None

    def __getitem__(self, path: bytes) -> bytes:
        return self._rows(bisect.bisect_right(self._bounds, path))[path]

    def get(self, path: bytes) -> bytes | None:
        return self._rows(bisect.bisect_right(self._bounds, path)).get(path)

    def part(self, paths: Iterable[bytes]) -> Manifest:
        return {path: entry for path in paths if (entry := self.get(path))}

    def starting_with(self, start: bytes) -> Manifest:
        first = last = bisect.bisect_right(self._bounds, start)
        while last < len(self._bounds) and self._bounds[last].startswith(start):
            last += 1
        rows = (row for number in range(first, last + 1) for row in self._rows(number).items())
        return {path: entry for path, entry in rows if path.startswith(start)}

    def columns(self) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """Yields each block's paths and their entries, so that the whole manifest is never decoded at once."""
        for block in self._blocks:
            parts = bytes(block).split(b"\0")
            yield parts[1::2], parts[2::2]

    def with_entries(self, change: Callable[[list[bytes], list[bytes]], list[bytes]]) -> Blocks:
        """Returns a manifest of the same paths. `change` is given each block's columns, and returns its new entries."""
        changed = Blocks(manifests.encode({}))
        changed._bounds = self._bounds
        encoded = (
            manifests.encode_columns(paths, change(paths, entries)) for paths, entries in self.columns() if paths
        )
        changed._blocks = [block[len(_START) :] for block in encoded] or [b""]
        return changed

    def patched(self, changes: Manifest) -> list[bytes | memoryview]:
        """Returns the encoded manifest after a `difference`, in parts."""
        by_block: dict[int, Manifest] = {}
        for path, entry in changes.items():
            by_block.setdefault(bisect.bisect_right(self._bounds, path), {})[path] = entry
        blocks: list[bytes | memoryview] = [_START, *self._blocks]
        for number, own in by_block.items():
            rows = manifests.patched(self._rows(number), own)
            blocks[number + 1] = manifests.encode(rows)[len(_START) :] if rows else b""
        return blocks if any(blocks[1:]) else [manifests.encode({})]

    def difference(self, new: bytes) -> Manifest:
        """Returns what turns this manifest into the encoded one."""
        before: Manifest = {}
        between, done, expected = [], len(_START), len(_START)
        for number, block in enumerate(self._blocks):
            at = new.find(block[:200], max(done, expected - _REACH), expected + _REACH)
            end = at + len(block)
            is_whole = at >= 0 and new.startswith(block, at) and new[end : end + 1] in (b"", b"\0")
            if is_whole and not new.count(b"\0", done, at) % 2:
                between.append(new[done:at])
                done = expected = end
            else:
                before.update(self._rows(number))
                expected += len(block)
        return manifests.difference(before, _decoded(b"".join([*between, new[done:]])))

    def _rows(self, number: int) -> Manifest:
        if number not in self._decoded:
            self._decoded[number] = _decoded(bytes(self._blocks[number]))
        return self._decoded[number]


def _decoded(rows: bytes) -> Manifest:
    return manifests.decode(_START + (rows or b"\0"))
