"""Follows a job from launch to launch: its logs as events, and the latest report of each of its nodes."""

import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from farcast.controller.scope import Following
from farcast.fleet import rental_of
from farcast.lifecycle.journals import logs
from farcast.lifecycle.journals.feeds import Feeds, Frames, Inbox, Item
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state.assess import assess
from farcast.model.backoff import Backoff
from farcast.model.events import Event, Notice, Step
from farcast.model.launch import Launch, NodeReport
from farcast.model.record import JobRecord
from farcast.schedulers.capabilities import WithQueue, WithTransientNodes

_BLAMED_SILENCE = 4
"""Seconds of silence after which the client agrees with a job's other nodes that one is gone."""
_SILENCE = 60
"""Seconds that the end of a launch waits for the logs of silent nodes that nobody blames."""
_ASK_ABOUT_SILENCE = 8
_QUEUE = Backoff(1, 60)


class Follower:
    def __init__(self, context: NodeContext, record: JobRecord, following: Following, inbox: Inbox) -> None:
        self.stream: Stream | None = None
        self._context = context
        self._following = following
        self._inbox = inbox
        self._next = 0 if following.logs and following.tail is None else record.launch.attempt
        """No launch before this attempt is left to show."""
        self._tail = following.tail
        self._said: str | None = None
        self._is_step = bool(record.group and context.jobs.submission(record.id).step)
        """A pipeline may have a thousand steps that wait, so each is only polled until it starts."""

    def is_done(self, record: JobRecord) -> bool:
        return not (self.stream or record.active) and self._next > record.launch.attempt

    def advance(self, record: JobRecord) -> Iterator[Event]:
        """Replays the launches that are over, and opens a stream to the one that is not."""
        while self.stream is None and self._next <= record.launch.attempt:
            launch = next(one for one in self._context.jobs.launches(record.id) if one.attempt >= self._next)
            is_live = record.active and launch.attempt == record.launch.attempt
            if is_live and not (launch.submitted and (record.started or not self._is_step)):
                return
            if record.controller and launch.released and launch.attempt == record.launch.attempt:
                return  # Its log comes when the controller ends.
            wanted = self._following
            ranks = [rank for rank in range(len(launch.placements)) if wanted.logs and wanted.node in (None, rank)]
            tail, self._tail, self._next = self._tail, None, launch.attempt + 1
            if is_live:
                self.stream = Stream(self._context, launch, ranks, tail, self._inbox)
            else:
                yield from logs.replay(self._context, launch, ranks, tail)

    def explain(self, record: JobRecord) -> Iterator[Event]:
        """Says why a job waits between launches, whenever that changes."""
        news = record.reason or record.unreachable
        if (
            self.stream is None
            and record.active
            and (record.started or not self._is_step)
            and news not in (None, self._said)
        ):
            self._said = news
            yield Notice(str(news))


class Stream:
    """What the feeds of one launch have said so far."""

    def __init__(
        self, context: NodeContext, launch: Launch, ranks: Sequence[int], tail: int | None, inbox: Inbox
    ) -> None:
        self.launch = launch
        self.feeds = Feeds(context, launch, ranks, tail=tail, inbox=inbox)
        self._scheduler = context.scheduler(launch.target)
        self._reports: list[NodeReport | None] = [None] * len(launch.placements)
        self._asked, self._questions = time.monotonic(), 0
        self._is_abandoned = False

    @property
    def reports(self) -> list[NodeReport]:
        return [
            report or NodeReport(unreachable=f"{placement.host} has not answered")
            for report, placement in zip(self._reports, self.launch.placements, strict=True)
        ]

    @property
    def has_heard_all(self) -> bool:
        return None not in self._reports

    def take(self, item: Item) -> Iterator[Event]:
        news = self.feeds.take(item)
        if isinstance(news, Frames):
            yield from logs.events(self.launch, news)
        elif news:
            rank, report = news.rank, news.report
            before, self._reports[rank] = self._reports[rank] or NodeReport(), report
            if report.events and report.events[-1]["event"] == "interrupted":  # The scheduler will have news soon.
                self._asked, self._questions = 0, 0
            if report.waiting and report.waiting != before.waiting:
                yield Step(rank, "queued", None, report.waiting)
            if report.unreachable and not before.unreachable:
                yield Notice(f"{report.unreachable}. The job does not need this connection; trying again.", True)
            elif before.unreachable and not report.unreachable:
                yield Notice(f"{self.launch.placements[rank].host} answers again.")

    def is_over(self, record: JobRecord) -> bool:
        """Returns whether nothing is left to wait for."""
        if self.feeds.exhausted or self._is_abandoned:
            return True
        self._give_up_on_blamed_nodes()
        if not self.has_heard_all:
            return False
        reports = self.reports
        if (found := assess(self.launch, reports)) is None:
            return not record.active or record.launch.attempt != self.launch.attempt
        # The other nodes' logs are still worth waiting for, unless they are the ones that went away.
        if not (found.cause and (silent := {rank for rank, report in enumerate(reports) if report.unreachable})):
            return False
        away_for = time.monotonic() - max(self.feeds.heard[rank] for rank in silent)
        return silent <= {found.blamed, *reports[0].lost_workers} or away_for > _SILENCE

    def next_question(self) -> float | None:
        """Returns when to ask the scheduler, if it may know something that the runners cannot."""
        if isinstance(self._scheduler, WithQueue):
            return self._asked + _QUEUE.pause(self._questions)
        if self._may_be_abandoned() or self._is_between_pods():
            return self._asked + _QUEUE.first
        return self._asked + _ASK_ABOUT_SILENCE if self._may_be_gone() else None

    def ask_scheduler(self) -> list[NodeReport]:
        """Asking also closes the folders of a job that the scheduler has ended, which the feeds then see."""
        self._asked, self._questions = time.monotonic(), self._questions + 1
        seconds = _ASK_ABOUT_SILENCE / 2 if self._may_be_gone() else None
        return self._scheduler.observe([self.launch], seconds=seconds, may_prompt=False)[0]

    def hear_scheduler(self, told: list[NodeReport]) -> Iterator[Event]:
        pairs = zip(told, self.reports, strict=True)
        if self._may_be_abandoned() and all(new.ending and (old.ending or not new.has_started) for new, old in pairs):
            self._reports[:], self._is_abandoned = told, True
        # An answer about other events is older or newer than what the feed has shown.
        elif (first := self._reports[0]) and first.events == told[0].events and first.waiting != told[0].waiting:
            self._reports[0] = replace(first, waiting=told[0].waiting)
            if told[0].waiting:
                yield Step(0, "queued", None, told[0].waiting)

    def final_reports(self) -> list[NodeReport]:
        """A scheduler whose nodes are transient knows better than the runners why one of them went."""
        reports = self.reports
        found = assess(self.launch, reports)
        if isinstance(self._scheduler, WithTransientNodes) and found and found.cause in ("lost", "node_failure"):
            return [new if new.ending else old for new, old in zip(self.ask_scheduler(), reports, strict=True)]
        return reports

    def _may_be_abandoned(self) -> bool:
        """Returns whether a node has ended before the rest have started. They may then never start."""
        if not isinstance(self._scheduler, WithTransientNodes):
            return False
        waiting = [report for report in self.reports if not report.ending]
        return 0 < len(waiting) < len(self._reports) and not any(report.has_started for report in waiting)

    def _may_be_gone(self) -> bool:
        """Returns whether a rented machine is silent. Its cloud knows of a preemption long before SSH gives up."""
        waiting = (rank for rank, report in enumerate(self._reports) if not (report and report.ending))
        is_silent = any(time.monotonic() - self.feeds.heard[rank] > _ASK_ABOUT_SILENCE for rank in waiting)
        return is_silent and rental_of(self.launch.target) is not None

    def _is_between_pods(self) -> bool:
        """Returns whether transient nodes all wait for each other, or one has left its folder open.

        Neither changes until their scheduler is asked.
        """
        if not isinstance(self._scheduler, WithTransientNodes):
            return False
        events = [report.events for report in self.reports]
        is_meeting = len(events) > 1 and all(report.events == [] and not report.waiting for report in self.reports)
        return is_meeting or any(own and own[-1]["event"] == "interrupted" for own in events)

    def _give_up_on_blamed_nodes(self) -> None:
        for report in self.reports:
            if (ending := report.ending) and (blamed := ending["node"]) is not None:
                own, silence = self._reports[blamed], time.monotonic() - self.feeds.heard[blamed]
                if not (own and (own.ending or own.unreachable)) and silence > _BLAMED_SILENCE:
                    host = self.launch.placements[blamed].host
                    self._reports[blamed] = NodeReport(unreachable=f"{host} is unreachable (silent)")
