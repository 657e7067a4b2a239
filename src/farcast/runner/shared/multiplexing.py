"""Carries many streams over one pair of pipes, for a login node that allows one SSH session on a connection.

Its text is also the program on that node, where it runs each stream's command. So it imports nothing of Farcast.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import socket
import struct
import subprocess
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

READY = b"farcast-multiplexer\n"
_HEADER = struct.Struct("!IBI")
"""The stream's number, the kind of frame, and the length of its data."""
_OPEN, _DATA, _TAKEN, _END = range(4)
_FRAME = 2**17
_WINDOW = 32
"""The frames of one stream that may be under way. So a reader that stalls holds up no other stream."""


class _Stream:
    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        """An empty item ends it."""
        self.room = threading.Semaphore(_WINDOW)


class Multiplexer:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.is_open = True
        self._incoming = incoming
        self._outgoing = outgoing
        self._sending = threading.Lock()
        self._changing = threading.Lock()
        self._streams: dict[int, _Stream] = {}
        self._numbers = itertools.count()

    def open(self, script: str) -> socket.socket:
        """Has the other side run a POSIX script. Returns a socket that leads to its standard input and output."""
        number, (near, far) = next(self._numbers), socket.socketpair()
        self._add(number, far)
        self._send(number, _OPEN, script.encode())
        return near

    def serve(self) -> None:
        """Returns when the other side has gone, and then ends every stream."""
        with contextlib.suppress(OSError):
            while len(header := self._incoming.read(_HEADER.size)) == _HEADER.size:
                number, kind, length = _HEADER.unpack(header)
                self._take(number, kind, self._incoming.read(length))
        with self._changing:
            self.is_open = False
            for stream in self._streams.values():
                stream.inbox.put(b"")

    def _take(self, number: int, kind: int, data: bytes) -> None:
        if kind == _OPEN:
            near, far = socket.socketpair()
            self._add(number, near)
            with far, contextlib.suppress(OSError):  # The stream of a command that cannot start ends at once.
                process = subprocess.Popen(["sh", "-c", data.decode()], stdin=far.fileno(), stdout=far.fileno())
                threading.Thread(target=process.wait, daemon=True).start()
        elif stream := self._streams.get(number):
            if kind == _TAKEN:
                stream.room.release()
            else:
                stream.inbox.put(data)

    def _add(self, number: int, end: socket.socket) -> None:
        with self._changing:
            stream = self._streams[number] = _Stream(end)
            if not self.is_open:
                stream.inbox.put(b"")
        threading.Thread(target=self._deliver, args=(number, stream), daemon=True).start()

    def _deliver(self, number: int, stream: _Stream) -> None:
        collector = threading.Thread(target=self._collect, args=(number, stream), daemon=True)
        collector.start()
        while data := stream.inbox.get():
            with contextlib.suppress(OSError):  # What its reader said before it went still has to travel.
                stream.end.sendall(data)
            self._send(number, _TAKEN)
        with self._changing:
            del self._streams[number]
        with contextlib.suppress(OSError):
            stream.end.shutdown(socket.SHUT_RDWR)
        stream.room.release()
        collector.join()
        stream.end.close()

    def _collect(self, number: int, stream: _Stream) -> None:
        with contextlib.suppress(OSError):
            while stream.room.acquire() and number in self._streams and (data := stream.end.recv(_FRAME)):
                self._send(number, _DATA, data)
        self._send(number, _END)

    def _send(self, number: int, kind: int, data: bytes = b"") -> None:
        with self._sending, contextlib.suppress(OSError, ValueError):  # `serve` notices that the other side has gone.
            self._outgoing.write(_HEADER.pack(number, kind, len(data)) + data)
            self._outgoing.flush()


if __name__ == "__main__":
    sys.stdout.buffer.write(b"\n" + READY)
    sys.stdout.buffer.flush()
    # Unlike those of `sys`, these files are not closed at exit under the threads that use them.
    Multiplexer(open(0, "rb", closefd=False), open(1, "wb", closefd=False)).serve()  # noqa: SIM115
