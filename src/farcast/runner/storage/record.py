"""Writes a job's journal and event file, even on a full disk."""

from __future__ import annotations

import json
import os
import threading
import time

from farcast.runner.protocol import journal
from farcast.runner.protocol.wire import write_all
from farcast.runner.shared.files import remove_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.events import EventName
    from farcast.runner.storage.root import JobFolder

_RESERVE = 2**16
_LONGEST_MESSAGE = 4000


def reserve_space(folder: JobFolder) -> None:
    """Sets aside the room to say how the job ended."""
    with open(folder.file("reserve"), "wb") as reserve:
        reserve.write(bytes(_RESERVE))


class Record:
    """Events go to both files: a status query reads only the short one, and a follower only the journal."""

    def __init__(self, folder: JobFolder) -> None:
        self.dropped = 0
        """Bytes of output that did not fit on the disk."""
        self.is_quiet = False
        """Leaves out the events `started` and `phase`. A trial worker would write too many for every status query."""
        self.listener: Callable[[int, bytes], None] | None = None
        """Is given each frame that the journal has taken, in their order."""
        self._folder = folder
        self._lock = threading.Lock()
        self._events = os.open(folder.file("events.jsonl"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._journal = os.open(folder.file("journal"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._length = journal.whole_length(self._journal)
        if self._length != os.fstat(self._journal).st_size:
            os.ftruncate(self._journal, self._length)

    def output(self, kind: int, data: bytes) -> None:
        with self._lock:
            for start in range(0, len(data), journal.LARGEST_FRAME):
                part = data[start : start + journal.LARGEST_FRAME]
                if not self._append(kind, part):
                    self.dropped += len(part)

    def event(self, event: EventName, **details: object) -> None:
        if self.is_quiet and event in ("started", "phase"):
            return
        if event == "decided":
            remove_file(self._folder.file("reserve"))
        text = json.dumps({"event": event, "time": time.time(), **details}).encode()
        with self._lock:
            # The journal comes first: whoever sees `ended` in the event file can count on a complete journal.
            self._append(journal.EVENT, text)
            try:
                size = os.fstat(self._events).st_size
                torn = size and os.pread(self._events, 1, size - 1) != b"\n"
                write_all(self._events, b"\n" if torn else b"", text, b"\n")
            except OSError:
                if event == "ended":
                    raise

    def mark(self, event: EventName, **details: object) -> None:
        """Writes an event to the journal only, to say what the output after it belongs to."""
        with self._lock:
            self._append(journal.EVENT, json.dumps({"event": event, "time": time.time(), **details}).encode())

    def notice(self, message: str) -> None:
        self.event("notice", message=message[:_LONGEST_MESSAGE])

    def __enter__(self) -> Record:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._events)
        os.close(self._journal)

    def _append(self, kind: int, data: bytes) -> bool:
        parts = journal.frame(kind, data)
        try:
            write_all(self._journal, *parts)
        except OSError:
            os.ftruncate(self._journal, self._length)
            return False
        self._length += sum(map(len, parts))
        if self.listener:
            self.listener(kind, data)
        return True
