"""Fetches output files into a staging folder beside their destination. An interrupted fetch carries on from there."""

import collections
import contextlib
import errno
import os
from collections.abc import Iterator

from msgspec import Struct

from farcast.data.merging import OutputFile
from farcast.data.meter import Meter
from farcast.model.errors import InfrastructureError
from farcast.runner.protocol.manifest import Digest
from farcast.runner.protocol.wire import CHUNK, write_all
from farcast.runner.shared.files import remove_file
from farcast.transport.agent import AgentSession, Download
from farcast.transport.session import Session


class DamagedError(InfrastructureError):
    """The stream of files has ended early."""


class Fetched(Struct):
    digests: dict[OutputFile, str] = {}
    """Of the files that are staged whole, with their modes and times."""
    damaged: list[OutputFile] = []
    """These did not arrive as they were listed, and have been thrown away."""
    too_large: list[OutputFile] = []
    """The client's file system cannot hold these."""


def download(session: Session, folder: str, staged: dict[OutputFile, str], meter: Meter, *, resuming: bool) -> Fetched:
    starts = {file: _resume_at(path, file.size) if resuming else 0 for file, path in staged.items()}
    meter.expect(sum(file.size - start for file, start in starts.items()))
    wanted = [file.wanted(start) for file, start in starts.items()]
    incoming = Incoming(AgentSession(session).fetch(folder=folder, wanted=wanted), session.route.name, meter)
    digests = [_receive(incoming, file, path, starts[file]) for file, path in staged.items()]
    fetched = Fetched()
    for file, ours, theirs in zip(staged, digests, incoming.finish(), strict=True):
        if ours is not None and ours == (file.digest or theirs):
            fetched.digests[file] = ours
        else:
            remove_file(staged[file])
            (fetched.too_large if ours is None else fetched.damaged).append(file)
    return fetched


def verified(stream: Download, file: OutputFile) -> Iterator[bytes]:
    """Yields one file's content, and its last part only if the whole has the right digest."""
    digest, held = Digest(), b""
    for part in filter(None, stream):
        if held:
            yield held
        digest.update(held := bytes(part))
    assert stream.digests is not None
    if digest.result() != (file.digest or stream.digests[0]):
        raise DamagedError(f"{file.name} has changed on its node since it was listed.")
    yield held


class Incoming:
    """Cuts the stream into files."""

    def __init__(self, stream: Download, node: str, meter: Meter) -> None:
        self._stream = stream
        self._node = node
        self._meter = meter
        self._rest = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._rest:
                if (payload := next(self._stream, None)) is None:
                    raise DamagedError(f"the outputs on {self._node} changed while being fetched.")
                self._rest = memoryview(payload)
                self._meter.advance(len(payload))
            part, self._rest = self._rest[:size], self._rest[size:]
            size -= len(part)
            yield part

    def finish(self) -> list[str | None]:
        """Reads the stream to its end, and returns the node's digests."""
        for _ in self._stream:
            continue
        assert self._stream.digests is not None
        return self._stream.digests


def _resume_at(path: str, size: int) -> int:
    try:
        if (have := os.stat(path).st_size) <= size and os.access(path, os.W_OK):
            return have
    except FileNotFoundError:
        return 0
    remove_file(path)
    return 0


def _receive(incoming: Incoming, file: OutputFile, path: str, start: int) -> str | None:
    """Returns the digest of what has been written, or None if the file is too large for its file system."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, file.mode & 0o777 | 0o600)
    digest, parts = Digest(), incoming.take(file.size - start)
    try:
        for _ in range(0, start, CHUNK):
            digest.update(os.read(descriptor, CHUNK))
        for part in parts:
            digest.update(part)
            if (written := os.write(descriptor, part)) < len(part):
                write_all(descriptor, part[written:])
        with contextlib.suppress(PermissionError):  # Some network drives keep no times.
            os.utime(descriptor, ns=(file.mtime, file.mtime))
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        collections.deque(parts, 0)
        return None
    finally:
        os.close(descriptor)
    return digest.result()
