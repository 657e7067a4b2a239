"""Carries a task's standard streams over the gang's links, one piece at a time, so that no link ever fills up."""

from __future__ import annotations

import base64
import contextlib
import os
import queue
import select
import threading

from farcast.runner.protocol.wire import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Dict

    Message = Dict[str, Any]
    Send = Callable[[Message], None]

_PIECE = 2**16


class Sender:
    """Reads a descriptor to its end, and closes it. Each piece goes to every receiver, and waits for all to take it."""

    def __init__(self, descriptor: int, stream: int, receivers: list[Send]) -> None:
        self._descriptor = descriptor
        self._stream = stream
        self._receivers = receivers
        self._taken = threading.Semaphore(0)
        self._stopped = False
        threading.Thread(target=self._run, daemon=True).start()

    def taken(self) -> None:
        self._taken.release()

    def stop(self) -> None:
        self._stopped = True
        for _ in self._receivers:
            self._taken.release()

    def _run(self) -> None:
        while not self._stopped:
            if not select.select([self._descriptor], [], [], 0.2)[0] or self._stopped:
                continue
            try:
                data = os.read(self._descriptor, _PIECE)
            except OSError:
                data = b""
            for send in self._receivers:
                send({"stream": self._stream, "data": base64.b64encode(data).decode()})
            if not data:
                break
            for _ in self._receivers:
                self._taken.acquire()
        os.close(self._descriptor)


class Receiver:
    """Writes the pieces of one stream to a descriptor, and closes it at their end."""

    def __init__(
        self, descriptor: int, stream: int, send: Send, label: bytes | None = None, lock: threading.Lock | None = None
    ) -> None:
        """With a `label`, only whole lines are written, each after it. Tasks that write to one place share `lock`."""
        self._writing = lock or threading.Lock()
        self._descriptor = descriptor
        self._stream = stream
        self._send = send
        self._label = label
        self._pieces: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def take(self, data: str) -> None:
        self._pieces.put(base64.b64decode(data))

    def _run(self) -> None:
        held = b""
        while data := self._pieces.get():
            held += data
            end = len(held) if self._label is None else max(map(held.rfind, b"\n\r")) + 1
            if len(held) - end > _PIECE:  # A line this long is not held back.
                end = len(held)
            self._write(held[:end])
            held = held[end:]
            self._send({"taken": self._stream})
        self._write(held)
        os.close(self._descriptor)

    def _write(self, data: bytes) -> None:
        with self._writing, contextlib.suppress(OSError):  # Its reader has gone, and the rest is dropped.
            write_all(self._descriptor, b"".join((self._label or b"") + line for line in data.splitlines(True)))
