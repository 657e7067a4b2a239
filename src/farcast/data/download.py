"""Fetches output files into a staging folder beside their destination. An interrupted fetch carries on from there."""

import os
import zlib
from collections.abc import Iterator

from farcast.data.merging import OutputFile
from farcast.data.meter import Meter
from farcast.model.errors import InfrastructureError
from farcast.runner.protocol.wire import CHUNK, write_all
from farcast.runner.shared.files import remove_file
from farcast.transport.agent import AgentSession, Download
from farcast.transport.session import Session


class DamagedError(InfrastructureError):
    """A fetched file did not match the node's checksum. It has been thrown away, so another try starts afresh."""


def download(session: Session, folder: str, staged: dict[OutputFile, str], meter: Meter, *, resuming: bool) -> None:
    """Afterwards each path holds its whole file, checked against the node's CRC-32, with its mode and time."""
    starts = {file: _resume_at(path, file.size) if resuming else 0 for file, path in staged.items()}
    meter.expect(sum(file.size - start for file, start in starts.items()))
    wanted = [(file.number, file.name, start) for file, start in starts.items()]
    incoming = _Incoming(AgentSession(session).fetch(folder=folder, wanted=wanted), session.route.name, meter)
    checksums = [_receive(incoming, file, path, starts[file]) for file, path in staged.items()]
    expected = incoming.finish()
    damaged = [file for file, ours, theirs in zip(staged, checksums, expected, strict=True) if ours != theirs]
    for file in damaged:
        remove_file(staged[file])
    if damaged:
        raise DamagedError(f"{damaged[0].name} from {session.route.name} did not match its checksum. Fetch it again.")


class _Incoming:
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

    def finish(self) -> list[int]:
        """Reads the stream to its end, and returns the node's checksums."""
        for _ in self._stream:
            continue
        assert self._stream.checksums is not None
        return self._stream.checksums


def _resume_at(path: str, size: int) -> int:
    try:
        if (have := os.stat(path).st_size) <= size and os.access(path, os.W_OK):
            return have
    except FileNotFoundError:
        return 0
    remove_file(path)
    return 0


def _receive(incoming: _Incoming, file: OutputFile, path: str, start: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, file.mode & 0o777 | 0o600)
    try:
        checksum = 0
        for _ in range(0, start, CHUNK):
            checksum = zlib.crc32(os.read(descriptor, CHUNK), checksum)
        for part in incoming.take(file.size - start):
            checksum = zlib.crc32(part, checksum)
            if (written := os.write(descriptor, part)) < len(part):
                write_all(descriptor, part[written:])
        os.utime(descriptor, ns=(file.mtime, file.mtime))
        return checksum
    finally:
        os.close(descriptor)
