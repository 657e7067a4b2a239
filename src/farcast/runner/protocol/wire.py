"""Messages between a client and a node's agent: two lengths, a JSON object, then raw bytes."""

from __future__ import annotations

import fcntl
import json
import os
import select
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

CHUNK = 2**20
"""Bulk data travels in payloads of about this size, so memory stays flat."""

_LENGTHS = struct.Struct("!II")
_LARGEST = 2**29
_MOST_PARTS = 1024
"""IOV_MAX, on Linux and on macOS."""
_SET_PIPE_SIZE = 1031


class Wire:
    """Raises EOFError when the other end is gone, and TimeoutError when it is silent for `timeout` seconds."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.timeout: float | None = None
        self._incoming = incoming
        self._outgoing = outgoing
        self._poll = select.poll()
        self._poll.register(incoming, select.POLLIN)

    def send(self, message: Mapping[str, object], payload: bytes | bytearray | memoryview = b"") -> None:
        text = json.dumps(message, separators=(",", ":")).encode()
        self.write(_LENGTHS.pack(len(text), len(payload)) + text, payload)

    def write(self, *parts: bytes | bytearray | memoryview) -> None:
        try:
            write_all(self._outgoing, *parts)
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> tuple[dict[str, Any], bytearray]:
        text_length, payload_length = _LENGTHS.unpack(self.read(_LENGTHS.size))
        if max(text_length, payload_length) > _LARGEST:
            raise EOFError
        return json.loads(self.read(text_length)), self.read(payload_length)

    def fileno(self) -> int:
        return self._incoming

    def readable(self, seconds: float) -> bool:
        return bool(self._poll.poll(seconds * 1000))

    def read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            if self.timeout is not None and not self.readable(self.timeout):
                raise TimeoutError
            try:
                count = os.readv(self._incoming, [rest])
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return data


def write_all(descriptor: int, *parts: bytes | bytearray | memoryview) -> None:
    rest = [memoryview(part) for part in parts if part]
    while rest:
        try:
            count = os.writev(descriptor, rest[:_MOST_PARTS])
        except BlockingIOError:
            select.select([], [descriptor], [])
            continue
        while rest and count >= len(rest[0]):
            count -= len(rest.pop(0))
        if count:
            rest[0] = rest[0][count:]


def widen_pipe(descriptor: int) -> None:
    """A larger pipe means fewer context switches for bulk data. Only Linux can, and only within a quota."""
    try:  # noqa: SIM105
        fcntl.fcntl(descriptor, _SET_PIPE_SIZE, CHUNK)
    except OSError:
        pass
