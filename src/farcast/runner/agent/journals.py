"""Streams journals and events to a client. It polls, because no notification crosses a network file system."""

from __future__ import annotations

import os
import time

from farcast.runner.job.finalize import report
from farcast.runner.protocol import journal
from farcast.runner.protocol.wire import CHUNK, widen_pipe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.answers import JournalPiece
    from farcast.runner.protocol.events import Event
    from farcast.runner.protocol.wire import Wire
    from farcast.runner.storage.root import JobFolder

_HEARTBEAT = 1.5


def send_journals(wire: Wire, offsets: dict[JobFolder, int | None], *, follow: bool, nodes: int) -> None:
    """Sends what there is; with `follow`, until every job has ended or the client closes the connection."""
    shortest = 0.001 * (1 + nodes)  # On many nodes, frequent polls only slow the slowest node down.
    feeds = [_Feed(wire, folder, offset, follow=follow) for folder, offset in offsets.items()]
    busy_at = looked_at = time.monotonic()
    while feeds:
        busy = [feed.advance() for feed in feeds]
        feeds = [feed for feed in feeds if not feed.done]
        now = time.monotonic()
        if now - looked_at > _HEARTBEAT:
            looked_at = now
            wire.send({"more": True})
            for feed in feeds:
                feed.check_runner()
        if any(busy):
            busy_at = now
        elif feeds and wire.readable(min(0.1, shortest + (now - busy_at) / 30)):
            return


class _Feed:
    def __init__(self, wire: Wire, folder: JobFolder, offset: int | None, *, follow: bool) -> None:
        self.folder = folder
        self.done = False
        self._wire = wire
        self._offset = offset
        self._events_size: int | None = -1
        self._unwritten: list[Event] | None = None
        self.check_runner()
        self._goal = None if follow else _size(folder.file("journal")) or 0

    def check_runner(self) -> None:
        events = report(self.folder)
        if events and events[-1]["event"] == "ended" and self.folder.ending() is None:
            self._unwritten, self._events_size = events, -1

    def advance(self) -> bool:
        """Sends the next piece, and says if there was one. The end is reported only after the whole journal."""
        size = _size(self.folder.file("events.jsonl"))
        if size is None and self.folder.is_gone():
            self.done = True
            self._send_events(report(self.folder))
            return False
        events = (self._unwritten or self.folder.events()) if size != self._events_size else None
        sent = self._send_frames()
        if events is not None:
            ended = any(event["event"] == "ended" for event in events)
            if not (ended and sent):
                self._events_size, self.done = size, ended
                self._send_events(events)
        if self._goal is not None and not sent:
            self.done = True
        return sent or events is not None

    def _send_events(self, events: list[Event] | None) -> None:
        piece: JournalPiece = {"more": True, "folder": self.folder.name, "events": events}
        self._wire.send(piece)

    def _send_frames(self) -> bool:
        if self._offset is None or (self._goal is not None and self._offset >= self._goal):
            return False
        try:
            # Opened each time, because that is when NFS shows what another host has written.
            descriptor = os.open(self.folder.file("journal"), os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            frames = journal.read_frames(descriptor, self._offset)
        finally:
            os.close(descriptor)
        if len(frames) > CHUNK // 2:
            widen_pipe(1)
        if frames:
            self._wire.send({"more": True, "folder": self.folder.name}, frames)
            self._offset += len(frames)
        return bool(frames)


def _size(path: str) -> int | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return None
