"""The standard input of an interactive job's script: a terminal or a pipe, which outlasts any client.

A client that attaches is told how many bytes of input have been `taken`, and later how many are `written`, so after a
dropped link it sends exactly the rest. The terminal's output goes to the journal like any other. The client also gets
it at once, with its `attempt` and its `position` since the script began, because the journal is only polled.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import threading

from farcast.runner.access import ptys
from farcast.runner.protocol import journal
from farcast.runner.protocol.wire import Wire, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from farcast.runner.protocol.access import Interactive

_MOST_WAITING = 64
"""Pieces of output for a client that is slow. It gets the rest from the journal."""


class Terminal:
    def __init__(self, interactive: Interactive) -> None:
        spec = interactive["terminal"]
        self.variables = {"TERM": spec["term"]} if spec else {}
        self._input, self.stdin = ptys.open_pty(spec["size"]) if spec else os.pipe()[::-1]
        self.master = self._input if spec else None
        self._identity = os.urandom(4).hex()
        self._lock = threading.Lock()
        self._typed: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        self._client: queue.SimpleQueue[tuple[Mapping[str, object], bytes] | None] | None = None
        self._taken = self._attempt = self._position = 0
        threading.Thread(target=self._feed, daemon=True).start()

    def on_frame(self, kind: int, data: bytes) -> None:
        """Is given each frame of the journal, and never waits."""
        if kind == journal.EVENT:
            event = json.loads(data)
            if event["event"] == "started":
                self._attempt = event["attempt"]
            elif event.get("phase") == "run":
                self._position = 0
        elif kind == journal.STDOUT and self.master is not None:
            if (client := self._client) and client.qsize() < _MOST_WAITING:
                client.put(({"attempt": self._attempt, "position": self._position}, data))
            self._position += len(data)

    def serve(self, link: socket.socket) -> None:
        """Serves one client until it leaves, or another attaches."""
        wire = Wire(link.fileno(), link.fileno())
        own: queue.SimpleQueue[tuple[Mapping[str, object], bytes] | None] = queue.SimpleQueue()

        def send() -> None:
            with contextlib.suppress(EOFError):
                for message, data in iter(own.get, None):
                    wire.send(message, data)

        with self._lock:
            if self._client:
                self._client.put(({"replaced": True}, b""))
            own.put(({"identity": self._identity, "taken": self._taken, "position": self._position}, b""))
            self._client = own
        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        with contextlib.suppress(EOFError):
            while True:
                message, data = wire.receive()
                with self._lock:
                    if self._client is own:
                        self._take(message, data)
        with self._lock:
            if self._client is own:
                self._client = None
        own.put(None)
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
        sender.join()

    def _take(self, message: Mapping[str, list[int]], data: bytearray) -> None:
        if "input" in message:
            self._taken += len(data)
            self._typed.put(data)
        elif self.master is None:
            if "end" in message:
                self._typed.put(None)
        elif "size" in message:
            ptys.resize(self.master, message["size"])

    def _feed(self) -> None:
        written = 0
        for data in iter(self._typed.get, None):
            write_all(self._input, data)
            written += len(data)
            if client := self._client:
                client.put(({"written": written}, b""))
        os.close(self._input)
