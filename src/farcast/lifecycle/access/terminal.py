"""Joins this process's standard input and output to those of an interactive job's script.

The terminal's output comes twice: at once from the supervisor, and in the journal, which has no gaps. Both count the
bytes since the script began, and whichever is first is shown.
"""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from farcast.lifecycle.access.links import Connection, NodeLink
from farcast.lifecycle.keyboard import Keyboard, window
from farcast.model.backoff import Backoff
from farcast.model.errors import FarcastError
from farcast.model.events import Event, LogChunk, Notice, Step

DETACH = b"\x1d"
"""Ctrl-]."""
_MOST_UNWRITTEN = 2**22
_QUERY = re.compile(rb"\x1b\[[>=?]?[0-9;]*[nc]|\x1b\][0-9;]+;\?(\x07|\x1b\\)")
"""A terminal answers these as if it were typing, which must not happen again when a log is replayed."""


class Terminal:
    def __init__(self, link: NodeLink, *, is_terminal: bool, replays: bool) -> None:
        """`replays` says that the script may have printed before."""
        self._link = link
        self._is_terminal = is_terminal
        self._keyboard = Keyboard(raw=is_terminal)
        self._over = threading.Event()
        self._showing = threading.Lock()
        self._attempt: int | None = None
        """The attempt whose script the journal has got to."""
        self._shown = 0
        self._live_from = float("inf") if replays else 0
        self._input = threading.Condition()
        self._connection: Connection | None = None
        self._unwritten = bytearray()
        self._written: tuple[str, int] | None = None
        """The supervisor's identity, and its count of the bytes before those that are unwritten."""
        self._has_ended = False

    def among(self, events: Iterator[Event]) -> Iterator[Event]:
        """Passes the job's events on, without the terminal's output. Raises Detached."""
        attempt, position, has_begun = None, 0, False
        with self._keyboard as keyboard, contextlib.ExitStack() as leaving:
            leaving.callback(self._leave)
            for event in events:
                if isinstance(event, Step) and event.node == 0 and event.step in ("started", "run"):
                    attempt = event.attempt if event.step == "started" else attempt
                    with self._showing:
                        self._attempt, self._shown, position = attempt if event.step == "run" else None, 0, 0
                    if event.step == "run" and not has_begun:
                        has_begun = True
                        if keyboard.is_raw:
                            yield Notice("This terminal is the job's. Ctrl-] detaches.")
                        keyboard.start(self._type, self._resize)
                        threading.Thread(target=self._stay_connected, daemon=True).start()
                if self._is_terminal and self._attempt and isinstance(event, LogChunk) and _is_the_scripts(event):
                    self._show(self._attempt, position, bytes(event.data))
                    position += len(event.data)
                else:
                    yield event

    def _leave(self) -> None:
        with self._showing:
            self._over.set()
        if connection := self._connection:
            connection.hang_up()
        with self._input:
            self._input.notify_all()

    def _show(self, attempt: int, position: int, data: bytes) -> None:
        with self._showing:
            if attempt == self._attempt and position <= self._shown and not self._over.is_set():
                new = data[self._shown - position :]
                self._shown += len(new)
                self._keyboard.show(_QUERY.sub(b"", new) if position < self._live_from else new)

    def _type(self, data: bytes) -> None:
        if self._keyboard.is_raw and DETACH in data:
            self._keyboard.detach()
            return
        with self._input:
            self._unwritten += data
            self._has_ended = not data
            if self._connection:
                self._connection.send({"input": True} if data else {"end": True}, data)
            self._input.wait_for(lambda: len(self._unwritten) < _MOST_UNWRITTEN or self._over.is_set())

    def _resize(self, size: tuple[int, int]) -> None:
        if connection := self._connection:
            connection.send({"size": size})

    def _stay_connected(self) -> None:
        """The command that follows the job says when its node cannot be reached."""
        failures = 0
        while not self._over.is_set():
            with contextlib.suppress(FarcastError, EOFError, OSError):
                with contextlib.closing(connection := self._link.enter({"folder": "", "attaches": True})):
                    self._greet(connection, connection.receive()[0])
                    failures = 0
                    while "replaced" not in (received := connection.receive())[0]:
                        self._hear(*received)
                self._keyboard.detach()
                return
            self._connection = None
            self._over.wait(Backoff(0.05, 2).pause(failures))
            failures += 1

    def _greet(self, connection: Connection, hello: Mapping[str, Any]) -> None:
        self._live_from = min(self._live_from, hello["position"])
        with self._input:
            if self._written is None or self._written[0] != hello["identity"]:
                self._written = (hello["identity"], hello["taken"])
            self._note_written(hello["taken"])
            self._connection = connection
            if self._keyboard.is_raw and (now := window()):
                self._resize(now.size)
            connection.send({"input": True}, self._unwritten)
            if self._has_ended:
                connection.send({"end": True})

    def _hear(self, message: Mapping[str, Any], data: bytearray) -> None:
        if "written" in message:
            with self._input:
                self._note_written(message["written"])
        else:
            self._show(message["attempt"], message["position"], bytes(data))

    def _note_written(self, count: int) -> None:
        assert self._written is not None
        identity, before = self._written
        del self._unwritten[: max(0, count - before)]
        self._written = (identity, max(before, count))
        self._input.notify_all()


def _is_the_scripts(chunk: LogChunk) -> bool:
    return chunk.node == 0 and chunk.stream == "stdout"
