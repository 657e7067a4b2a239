"""Streams one launch's journals from its nodes, through lost connections, and keeps a copy on the client.

The copy is the same bytes at the same offsets, so any number of commands may extend it at once.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Collection, Iterator

from msgspec import Struct

from farcast.lifecycle.nodes import NodeContext
from farcast.model.backoff import Backoff
from farcast.model.errors import FarcastError, GoneError, NotYetError
from farcast.model.launch import Launch, NodeReport
from farcast.runner.protocol import journal
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route, is_local
from farcast.transport.session import Session

_SILENCE = 12
"""An agent sends a sign of life every second or two. This many seconds without one mean that the link is dead."""
_WHILE_PENDING = Backoff(0.5, 5, 1.1)
_AFTER_FAILURES = Backoff(0.25, 5, 2.5)


class Frames(Struct, frozen=True):
    rank: int
    data: bytes | bytearray | memoryview
    skip: int = 0
    """Bytes of the first frame that lie before the lines that were asked for."""


class Report(Struct, frozen=True):
    rank: int
    report: NodeReport


class _Finished(Struct, frozen=True):
    error: BaseException | None


class _Closed(Exception):
    pass


class _Cursor:
    """How far one rank's journal has been passed on."""

    def __init__(self, rank: int, copy: str | None, *, wanted: bool, tail: int | None) -> None:
        self.rank = rank
        self.copy = copy
        self.offset: int | None = 0 if wanted else None
        self.tail = tail if wanted else None
        self.skip = 0
        self.missed = False
        """The copy lacks some of what was passed on."""

    def keep(self, data: bytearray) -> None:
        assert self.offset is not None
        if self.copy is not None:
            written = 0
            with contextlib.suppress(OSError):  # A full disk here is no reason to stop showing the log.
                descriptor = os.open(self.copy, os.O_WRONLY | os.O_CREAT, 0o600)
                try:
                    if os.fstat(descriptor).st_size >= self.offset:
                        written = os.pwrite(descriptor, data, self.offset)
                finally:
                    os.close(descriptor)
            self.missed |= written < len(data)

    def advance(self, data: bytes | bytearray | memoryview) -> Frames:
        assert self.offset is not None
        frames = Frames(self.rank, data, self.skip)
        self.offset, self.skip = self.offset + len(data), 0
        return frames


Item = Frames | Report | _Finished
Inbox = queue.Queue["tuple[Feeds, Item] | None"]
"""Where feeds leave what they read. None only wakes the reader."""


def new_inbox() -> Inbox:
    """The queue is short, so that a slow reader slows the nodes' agents down and nothing piles up here."""
    return queue.Queue(4)


class Feeds:
    def __init__(
        self,
        context: NodeContext,
        launch: Launch,
        ranks: Collection[int],
        *,
        tail: int | None = None,
        replay: bool = True,
        inbox: Inbox | None = None,
    ) -> None:
        """Reads the journals of `ranks`. Without `replay`, it passes on only what the client's copy lacks.

        With an `inbox` it follows the launch to its end, and also passes on the events of every rank. Without one it
        reads what is there now, for `items`.
        """
        live = inbox is not None
        self.heard = dict.fromkeys(range(len(launch.placements)), time.monotonic())
        """When each rank's agent last gave a sign of life."""
        self._context = context
        self._launch = launch
        self._live = live
        self._replay = replay
        self._inbox = inbox or new_inbox()
        self._closed = threading.Event()
        self._sessions: set[Session] = set()
        self._cursors: list[_Cursor] = []
        self._running = 0
        self._began = time.monotonic()
        for route, on_route in context.ranks_by_route(launch).items():
            cursors = {
                launch.folder(rank): _Cursor(rank, self._copy(route, rank), wanted=rank in ranks, tail=tail)
                for rank in on_route
                if live or rank in ranks
            }
            self._cursors += cursors.values()
            self._running += 1
            threading.Thread(target=self._run, args=(route, cursors), daemon=True).start()

    @property
    def exhausted(self) -> bool:
        return not self._running

    @property
    def kept_all(self) -> bool:
        return not any(cursor.missed for cursor in self._cursors)

    def items(self) -> Iterator[Frames | Report]:
        with contextlib.closing(self):
            while not self.exhausted:
                if (entry := self._inbox.get()) and (item := self.take(entry[1])):
                    yield item

    def take(self, item: Item) -> Frames | Report | None:
        """Accounts for an item from the inbox. Returns it, unless it only says that a route is done."""
        if not isinstance(item, _Finished):
            return item
        self._running -= 1
        if item.error:
            raise item.error
        return None

    def close(self) -> None:
        self._closed.set()
        for session in list(self._sessions):
            self._context.sessions.interrupt(session)

    def _copy(self, route: Route, rank: int) -> str | None:
        return None if is_local(route) else _copy_of(self._context, self._launch, rank)

    def _put(self, item: Item) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                return self._inbox.put((self, item), timeout=0.5)
        raise _Closed

    def _run(self, route: Route, cursors: dict[str, _Cursor]) -> None:
        with contextlib.suppress(_Closed):
            try:
                complete = [folder for folder, cursor in cursors.items() if self._read_copy(cursor)]
                rest = {folder: cursor for folder, cursor in cursors.items() if self._live or folder not in complete}
                if self._context.has_files(self._launch):
                    self._pump(route, rest)
                elif rest:
                    self._say_gone(rest)
            except Exception as error:
                self._put(_Finished(error))
            else:
                self._put(_Finished(None))

    def _read_copy(self, cursor: _Cursor) -> bool:
        """Passes the copy on, and returns True if it is the whole journal."""
        if cursor.copy is None or cursor.offset is None or not os.path.exists(cursor.copy):
            return False
        with open(cursor.copy, "rb", buffering=0) as file:
            complete = journal.is_complete(file.fileno())
            if not self._replay:
                cursor.offset = journal.whole_length(file.fileno())
                return complete
            if cursor.tail is not None:
                if not complete and self._context.has_files(self._launch):
                    return False
                cursor.offset, cursor.skip, _ = journal.tail_start(file.fileno(), cursor.tail)
                cursor.tail = None
            while data := journal.read_frames(file.fileno(), cursor.offset):
                self._put(cursor.advance(data))
            return complete and cursor.offset == os.fstat(file.fileno()).st_size

    def _pump(self, route: Route, cursors: dict[str, _Cursor]) -> None:
        failures, pending = 0, _WHILE_PENDING.pauses()
        while cursors:
            began = time.monotonic()
            try:
                with self._context.sessions.borrow(route) as session:
                    self._sessions.add(session)
                    try:
                        self._stream(session, cursors)
                    finally:
                        self._sessions.discard(session)
                return
            except NotYetError as waiting:
                failures = 0
                for cursor in cursors.values():
                    self._put(Report(cursor.rank, NodeReport([], waiting=waiting.reason)))
                if not self._live:
                    return
                waiting.pause(next(pending))
            except GoneError:
                self._say_gone(cursors)
                return
            except FarcastError as error:
                timeout = 0 if self._live else self._context.scheduler(self._launch.target).retry_timeout_for(error)
                if time.monotonic() - self._began < timeout and not self._closed.wait(0.5):
                    continue
                # A kept session may simply have gone stale, so only a second failure in a row is worth a word.
                failures = 1 if time.monotonic() - began > 2 * _SILENCE else failures + 1
                if failures > 1:
                    for cursor in cursors.values():
                        self._put(Report(cursor.rank, NodeReport(unreachable=str(error))))
                    if not self._live:
                        return
                if self._closed.wait(_AFTER_FAILURES.pause(failures - 2) if failures > 1 else 0):
                    return

    def _say_gone(self, cursors: dict[str, _Cursor]) -> None:
        """Another command may have completed the copy before it gave the node back."""
        incomplete = [cursor for cursor in cursors.values() if not self._read_copy(cursor) or self._live]
        reports = self._context.observe(self._launch, may_prompt=False) if self._live else None
        for cursor in incomplete:
            self._put(Report(cursor.rank, reports[cursor.rank] if reports else NodeReport()))

    def _stream(self, session: Session, cursors: dict[str, _Cursor]) -> None:
        """Removes a cursor once its rank has ended."""
        for folder, cursor in cursors.items():
            if cursor.tail is not None:
                cursor.offset, cursor.skip, _ = AgentSession(session).tail(folder=folder, lines=cursor.tail)
                cursor.tail = None
        offsets = {folder: cursor.offset for folder, cursor in cursors.items()}
        agent = AgentSession(session, timeout=_SILENCE)
        for message, frames in agent.journal(offsets=offsets, follow=self._live, nodes=len(self._launch.placements)):
            for cursor in cursors.values():
                self.heard[cursor.rank] = time.monotonic()
            if "events" in message:
                report = NodeReport(message["events"])
                self._put(Report(cursors[message["folder"]].rank, report))
                if report.events is None or report.ending:
                    del cursors[message["folder"]]
            elif "folder" in message:
                cursor = cursors[message["folder"]]
                cursor.keep(frames)
                self._put(cursor.advance(frames))


def save_logs(context: NodeContext, launch: Launch) -> bool:
    """Completes the client's copy of the launch's logs. Returns False if a node may still have more."""
    if has_logs(context, launch):
        return True
    feeds = Feeds(context, launch, _copied_ranks(context, launch), replay=False)
    silent = [item for item in feeds.items() if isinstance(item, Report) and item.report.unreachable]
    return not silent and feeds.kept_all


def has_logs(context: NodeContext, launch: Launch) -> bool:
    """Returns whether `save_logs` has nothing left to ask the nodes for."""
    for rank in _copied_ranks(context, launch):
        try:
            with open(_copy_of(context, launch, rank), "rb", buffering=0) as file:
                if not journal.is_complete(file.fileno()):
                    return False
        except OSError:
            return False
    return True


def _copied_ranks(context: NodeContext, launch: Launch) -> set[int]:
    if not launch.submitted or launch.released:
        return set()
    routes = context.ranks_by_route(launch)
    remote = {rank for route, ranks in routes.items() if not is_local(route) for rank in ranks}
    return remote - set(launch.silent)


def _copy_of(context: NodeContext, launch: Launch, rank: int) -> str:
    return context.job_file(launch.job, f"{launch.folder(rank)}.journal")
