"""Sends a node the part of a snapshot that it lacks."""

import os
from collections.abc import Collection, Iterator

from farcast.data.meter import Meter
from farcast.data.snapshots import Manifest, Snapshots
from farcast.model.errors import InputError
from farcast.model.job import job_part
from farcast.model.launch import Snapshot
from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.wire import CHUNK
from farcast.runner.shared.objects import in_packs
from farcast.transport.agent import AgentSession
from farcast.transport.session import Session

_WORTH_ASKING = 2**18
"""Below this, sending a content that the node may have is quicker than a round trip to ask."""
_ENTRY = 100
"""About what a file adds to a manifest and to a pack's index, in bytes."""

Content = tuple[str, bytes, int]


def upload(
    session: Session, snapshots: Snapshots, snapshot: Snapshot, held: Collection[str], meter: Meter, *, empty: bool
) -> int:
    """`held` are snapshots that the node has; `empty` says that it has no content at all. Returns the bytes sent.

    Nothing is waited for: the node's answer to the next request vouches for the upload too.
    """
    if snapshot.id in held:
        return 0
    agent = AgentSession(session)
    base, changes = _changes(snapshots, snapshot, held)
    contents = [(digest, path, size) for digest, (path, size) in manifests.contents(changes).items()]
    part = job_part(snapshot.source)
    if part or (not empty and sum(size for _, _, size in contents) > _WORTH_ASKING):
        missing = set(agent.missing(digests=[digest for digest, _, _ in contents], job=part[0] if part else None))
        contents = [content for content in contents if content[0] in missing]
    total = sum(size for _, _, size in contents)
    snapshots.announce(snapshot.source, ((size, path) for _, path, size in contents))
    meter.expect(total)
    for pack in in_packs(contents):
        chunks = _metered(_chunks(snapshots, snapshot, pack), meter)
        agent.pack(chunks, contents=[(digest, size) for digest, _, size in pack])
    agent.snapshot(manifests.encode(changes), snapshot=snapshot.id, base=base)
    return total


def size_of_upload(snapshots: Snapshots, snapshot: Snapshot, held: Collection[str]) -> int:
    """An estimate of the most that `upload` would send, in bytes."""
    if snapshot.id in held:
        return 0
    base, changes = _changes(snapshots, snapshot, held)
    size = sum(size for _, size in manifests.contents(changes).values()) if base else snapshot.bytes
    return size + _ENTRY * (len(changes) + 1)


def contents_of(
    snapshots: Snapshots, snapshot: Snapshot
) -> tuple[Manifest, list[tuple[str, int]], Iterator[bytes | bytearray]]:
    """Returns a whole snapshot: its manifest, each content's digest and size, and their bytes in that order."""
    manifest = _manifest(snapshots, snapshot)
    contents = [(digest, path, size) for digest, (path, size) in manifests.contents(manifest).items()]
    return manifest, [(digest, size) for digest, _, size in contents], _chunks(snapshots, snapshot, contents)


def _manifest(snapshots: Snapshots, snapshot: Snapshot) -> Manifest:
    manifest = snapshots.manifest(snapshot.id)
    if manifest is None:
        raise InputError(f"the snapshot of {snapshot.source} is no longer stored. Use `farcast run` to take a new one.")
    return manifest


def _changes(snapshots: Snapshots, snapshot: Snapshot, held: Collection[str]) -> tuple[str | None, Manifest]:
    """The latest snapshot that the node has, and the difference from it."""
    for base in snapshots.history(snapshot.source):
        if base in held and (changes := snapshots.difference(base, snapshot.id)) is not None:
            return base, changes
    return None, _manifest(snapshots, snapshot)


def _metered(chunks: Iterator[bytes | bytearray], meter: Meter) -> Iterator[bytes | bytearray]:
    for chunk in chunks:
        yield chunk
        meter.advance(len(chunk))


def _chunks(snapshots: Snapshots, snapshot: Snapshot, pack: list[Content]) -> Iterator[bytes | bytearray]:
    objects, batch = snapshots.objects(), bytearray()
    with snapshots.originals(snapshot) as originals, snapshots.offered(snapshot, pack) as paths:
        objects.borrow(snapshot.id, {}, paths)
        for digest, path, size in pack:
            descriptor, offset = objects.open(digest) or (originals.open(path, digest, size), 0)
            for start in range(0, size, CHUNK):
                data = os.pread(descriptor, min(CHUNK, size - start), offset + start)
                if not batch and len(data) == CHUNK:
                    yield data
                    continue
                batch += data
                if len(batch) >= CHUNK // 4:
                    yield batch
                    batch = bytearray()
        objects.close()
    if batch:
        yield batch
