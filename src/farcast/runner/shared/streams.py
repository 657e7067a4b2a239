"""Carries many connections over one channel. Each has a window of its own, so one that stalls holds up no other.

A message names its stream under `stream`. Its payload is the stream's data, `took` makes room for as many more bytes,
`end` says that no more data will come, and `deaf` that no more is wanted.
"""

from __future__ import annotations

import collections
import contextlib
import os
import socket
import threading

from farcast.runner.protocol.wire import CHUNK
from farcast.runner.shared.files import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any, Union

    Payload = Union[bytes, bytearray]

HEARTBEAT = 3
"""Seconds between the agent's signs of life."""
_WINDOW = 8 * CHUNK


def network() -> str:
    """Is the same for two processes that have the same loopback."""
    try:
        return f"{(read_file('/proc/sys/kernel/random/boot_id') or b'').hex()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return os.uname().nodename


class Streams:
    def __init__(self, send: Callable[[Mapping[str, object], Payload], None]) -> None:
        """`send` raises EOFError once the channel is gone."""
        self._send = send
        self._sending = threading.Lock()
        self._streams: dict[int, Stream] = {}
        self.is_closed = False

    def send(self, message: Mapping[str, object], payload: Payload = b"") -> None:
        with self._sending, contextlib.suppress(EOFError):  # The thread that receives will notice too.
            if not self.is_closed:
                self._send(message, payload)

    def add(self, number: int) -> Stream:
        stream = self._streams[number] = Stream(self, number)
        if self.is_closed:
            stream.take({"end": True, "deaf": True}, b"")
        return stream

    def remove(self, number: int) -> None:
        del self._streams[number]

    def take(self, message: Mapping[str, Any], payload: Payload) -> None:
        """Never waits."""
        if stream := self._streams.get(message.get("stream", -1)):
            stream.take(message, payload)

    def close(self) -> None:
        """Ends every stream. Nothing is sent once this has returned."""
        with self._sending:
            self.is_closed = True
        for stream in list(self._streams.values()):
            stream.take({"end": True, "deaf": True}, b"")


class Stream:
    def __init__(self, streams: Streams, number: int) -> None:
        self.problem: str | None = None
        """Why the other end could not connect it."""
        self._streams = streams
        self._number = number
        self._changed = threading.Condition()
        self._inbox: collections.deque[Payload] = collections.deque()
        self._room = _WINDOW
        self._is_heard = True
        self._link: socket.socket | None = None

    def take(self, message: Mapping[str, Any], payload: Payload) -> None:
        with self._changed:
            self.problem = message.get("problem", self.problem)
            self._room += message.get("took", 0)
            if payload or "end" in message:
                self._inbox.append(payload)
            if "deaf" in message:
                self._is_heard = False
                self._shut(socket.SHUT_RD)
            self._changed.notify_all()

    def refuse(self, problem: str) -> None:
        self._say(problem=problem, end=True, deaf=True)
        self._streams.remove(self._number)

    def carry(self, link: socket.socket) -> None:
        """Returns once both directions have ended, and closes the link."""
        self._link = link
        inwards = threading.Thread(target=self._inwards, args=(link,), daemon=True)
        inwards.start()
        with contextlib.suppress(OSError):
            while (room := self._await_room()) and (data := link.recv(min(room, CHUNK))):
                with self._changed:
                    self._room -= len(data)
                self._streams.send({"stream": self._number}, data)
        self._say(end=True)
        inwards.join()
        with self._changed:
            self._link = None
        link.close()
        self._streams.remove(self._number)

    def _await_room(self) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._room or not self._is_heard)
            return self._room if self._is_heard else 0

    def _inwards(self, link: socket.socket) -> None:
        taken = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._inbox)
                data = self._inbox.popleft()
            if not data:
                self._shut(socket.SHUT_WR)
                return
            try:
                link.sendall(data)
            except OSError:
                self._say(deaf=True)
                return
            if (taken := taken + len(data)) >= _WINDOW // 4:
                self._say(took=taken)
                taken = 0

    def _shut(self, direction: int) -> None:
        with contextlib.suppress(OSError, EOFError):
            if self._link:
                self._link.shutdown(direction)

    def _say(self, **message: object) -> None:
        self._streams.send({"stream": self._number, **message})
