"""A snapshot's manifest: for each path, `MODE DIGEST SIZE`. Paths are bytes, so any name survives.

MODE is 644, 755, 600 or 700 for a file, `lnk` for a symbolic link (its content is the target) or `dir` for an empty
folder. The path `.` is the snapshot itself, when that is a single file.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Dict

    Manifest = Dict[bytes, bytes]

LINK, FOLDER, ITSELF = b"lnk", b"dir", b"."
EMPTY_FOLDER = "folder"
"""Among outputs, what such a folder has in place of a digest."""
PIECE = 2**26
"""A file larger than this is digested piece by piece, which lets the pieces be read in parallel."""

REMOVED = b"-"
"""In a difference, the entry of a path that is gone."""

_HEADER = b"farcast-manifest 1\0"


def encode(manifest: Manifest) -> bytes:
    paths = sorted(manifest)
    return encode_columns(paths, list(map(manifest.__getitem__, paths)))


def decode(data: bytes) -> Manifest:
    return dict(zip(*columns(data)))


def columns(data: bytes) -> tuple[list[bytes], list[bytes]]:
    """Returns the sorted paths and their entries."""
    if not data.startswith(_HEADER):
        raise ValueError("not a manifest of this version")
    parts = data.split(b"\0")
    return parts[1:-1:2], parts[2::2]


def encode_columns(paths: list[bytes], entries: list[bytes]) -> bytes:
    parts = [_HEADER[:-1]] * (1 + 2 * len(paths))
    parts[1::2], parts[2::2] = paths, entries
    return b"\0".join(parts) if paths else _HEADER


def difference(old: Manifest, new: Manifest) -> Manifest:
    changes = {path: entry for path, entry in new.items() if old.get(path) != entry}
    changes.update(dict.fromkeys(old.keys() - new.keys(), REMOVED))
    return changes


def patched(old: Manifest, changes: Manifest) -> Manifest:
    return {path: entry for path, entry in {**old, **changes}.items() if entry != REMOVED}


def size_of(entry: bytes | None) -> int:
    return int(entry.rpartition(b" ")[2]) if entry and entry != REMOVED else 0


def contents(manifest: Manifest) -> dict[str, tuple[bytes, int]]:
    """For each distinct content that is not empty, by digest: one path that has it, and its size."""
    found = {}
    for path, entry in manifest.items():
        if entry != REMOVED:
            _, digest, size = entry.split()
            if size != b"0":
                found[digest.decode()] = (path, int(size))
    return found


def digest_of(data: bytes | memoryview, *more: bytes | memoryview) -> str:
    import hashlib

    state = hashlib.sha256(data)
    for part in more:
        state.update(part)
    return state.hexdigest()[:32]


def digest_of_file(
    descriptor: int, size: int, spread: Callable[[Callable[[int], bytes], Iterable[int]], Iterable[bytes]] = map
) -> str:
    """`spread` is `map`, or the `map` of a thread pool."""
    import hashlib

    def piece(start: int) -> bytes:
        state = hashlib.sha256()
        for offset in range(start, min(start + PIECE, size), 2**18):
            state.update(os.pread(descriptor, min(2**18, size - offset), offset))
        return state.digest()

    return digest_of_pieces([piece(0)] if size <= PIECE else list(spread(piece, range(0, size, PIECE))))


def digest_of_pieces(pieces: list[bytes]) -> str:
    """The digest of a file, from the SHA-256 of each of its pieces."""
    return digest_of(b"pieces" + b"".join(pieces)) if pieces[1:] else pieces[0].hex()[:32]


class Digest:
    """The digest of a file whose content comes in order, in parts of any size."""

    def __init__(self) -> None:
        import hashlib

        self._new = hashlib.sha256
        self._pieces = [self._new()]
        self._room = PIECE

    def update(self, data: bytes | memoryview) -> None:
        while len(data) > self._room:
            self._pieces[-1].update(data[: self._room])
            self._pieces.append(self._new())
            data, self._room = data[self._room :], PIECE
        self._pieces[-1].update(data)
        self._room -= len(data)

    def result(self) -> str:
        return digest_of_pieces([piece.digest() for piece in self._pieces])


def is_log(name: str) -> bool:
    """Whether an output is a log. A log stays open for as long as the job runs, and any start of it is of use."""
    return name.endswith((".log", ".jsonl", "metrics.csv")) or "tfevents" in os.path.basename(name)
