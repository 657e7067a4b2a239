"""Follows a job: its logs and steps as events, until it has ended. While it does, it is the job's reconciler."""

import contextlib
import json
import time
from collections.abc import Collection, Generator, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.lifecycle import reconcile
from farcast.lifecycle.context import Context
from farcast.lifecycle.journals.feeds import Feeds, Frames, Report
from farcast.lifecycle.polling import Poller
from farcast.lifecycle.state.assess import assess, describe
from farcast.model.errors import UnreachableError
from farcast.model.events import Delivery, Event, LogChunk, Notice, Step
from farcast.model.launch import Launch, NodeReport
from farcast.runner.protocol import journal
from farcast.schedulers.capabilities import WithQueue, WithTransientNodes
from farcast.transport.parallel import Task

if TYPE_CHECKING:
    from farcast.lifecycle.ray.attendance import Attendance

_TICK = 1.0
_NOTE_CONTACT_EVERY = 30
_BLAMED_SILENCE = 4
"""Seconds of silence after which the client agrees with a job's other nodes that one is gone."""


def follow(
    context: Context,
    job: str,
    *,
    live: bool,
    logs: bool = True,
    node: int | None = None,
    tail: int | None = None,
    deadline: float | None = None,
    drives: bool = False,
) -> Generator[Event, None, None]:
    """Without `live`, only what is there now. Raises TimeoutError at `deadline`, which is by the monotonic clock.

    With `drives`, it runs the script of a Ray job that wants that done on the client.
    """
    launches = context.jobs.launches(job)
    if node is not None:
        launches[-1].require_rank(node)
    shown = len(launches) - 1 if tail is not None or not logs else 0
    pause, said = 0.1, None
    while True:
        status, launches = context.jobs.get(job), context.jobs.launches(job)
        if shown < len(launches) and (launches[shown].submitted or not status.active):
            launch, shown = launches[shown], shown + 1
            ranks = [rank for rank in range(len(launch.placements)) if logs and node in (None, rank)]
            if live and status.active and shown == len(launches):
                yield from _Watcher(context, launch, deadline, drives=drives).watch(ranks, tail)
            elif ranks and launch.submitted:
                yield from _replay(context, launch, ranks, tail, strict=shown == len(launches) and not live)
            pause, tail = 0.1, None
        elif live and status.active:
            # Between launches: another command is submitting it, or it waits for nodes to retry on.
            _check(deadline, job)
            time.sleep(pause if deadline is None else max(0, min(pause, deadline - time.monotonic())))
            pause = min(5, pause * 1.5)
            reconcile.reconcile(context, [job])
            status = context.jobs.get(job)
            if status.active and "`farcast secrets set" in (status.reason or ""):
                from farcast.lifecycle.validation import secrets_again

                secrets_again(context, job)  # Raises what it lacks: no wait would bring that.
            if status.active and (news := status.reason or status.unreachable) not in (said, None):
                yield Notice(said := str(news))
        else:
            return


def _check(deadline: float | None, job: str) -> None:
    if deadline is not None and time.monotonic() >= deadline:
        raise TimeoutError(f"job {job} has not ended yet")


def _replay(context: Context, launch: Launch, ranks: list[int], tail: int | None, *, strict: bool) -> Iterator[Event]:
    missing = {}
    with contextlib.closing(Feeds(context, launch, ranks, live=False, tail=tail, replay=True)) as feeds:
        while not feeds.exhausted:
            item = feeds.get(_TICK)
            if isinstance(item, Frames):
                yield from _events(launch, item)
            elif item and item.report.events is None:
                missing[item.rank] = item.report.unreachable or f"{launch.node_name(item.rank)} no longer has the job"
    if missing:
        message = f"this log may be incomplete: {'; '.join(dict.fromkeys(missing.values()))}."
        if strict and len(missing) == len(ranks) and context.has_files(launch):
            raise UnreachableError(message)
        yield Notice(message, warning=True)


def _events(launch: Launch, frames: Frames) -> Iterator[Event]:
    skip = frames.skip
    for kind, data in journal.frames(frames.data):
        if kind != journal.EVENT:
            yield LogChunk(frames.rank, "stdout" if kind == journal.STDOUT else "stderr", data[skip:])
        elif (event := json.loads(bytes(data)))["event"] == "notice":
            yield Notice(f"{launch.node_name(frames.rank)}: {event['message']}.", warning=True)
        elif event["event"] == "ended":
            yield from (Delivery(sent["to"], sent["files"], sent["bytes"]) for sent in event.get("uploaded", ()))
        elif event["event"] == "trial":
            yield Step(frames.rank, "trial", event["attempt"], str(event["number"]))
        elif event["event"] in ("queued", "started", "phase", "retrying", "uploading"):
            detail = describe(launch, event) if event["event"] == "retrying" else event.get("message")
            yield Step(frames.rank, event.get("phase", event["event"]), event.get("attempt"), detail or "")
        skip = 0


class _Watcher:
    """Stays with one launch until it has ended, as far as can be known."""

    def __init__(self, context: Context, launch: Launch, deadline: float | None, *, drives: bool) -> None:
        self._context = context
        self._launch = launch
        self._deadline = deadline
        self._reports: list[NodeReport | None] = [None] * len(launch.placements)
        self._recorded: object = None
        self._cancelling: Task[None] | None = None
        scheduler = context.scheduler(launch.target)
        self._poller = Poller(scheduler, launch) if isinstance(scheduler, WithQueue) else None
        self._drives = drives
        self._ray: Attendance | None = None

    def watch(self, ranks: Collection[int], tail: int | None) -> Iterator[Event]:
        launch, look_at = self._launch, time.monotonic() + _TICK
        with contextlib.closing(Feeds(self._context, launch, ranks, live=True, tail=tail, replay=True)) as feeds:
            while not feeds.exhausted:
                item = feeds.get(max(0.001, min(look_at, self._deadline or look_at) - time.monotonic()))
                if isinstance(item, Frames):
                    yield from _events(launch, item)
                elif item:
                    yield from self._note(item)
                yield from self._poll()
                if not isinstance(item, Frames) or time.monotonic() >= look_at:
                    yield from self._attend_ray()
                if not feeds.exhausted:
                    _check(self._deadline, launch.job)
                if time.monotonic() >= look_at:
                    look_at = time.monotonic() + _TICK
                    if self._look(feeds):
                        break
        reports, scheduler = self._known(), self._context.scheduler(launch.target)
        if (
            isinstance(scheduler, WithTransientNodes)
            and (seen := assess(launch, reports))
            and seen.cause in ("lost", "node_failure")
        ):
            told = scheduler.observe([launch], seconds=None, may_prompt=False)[0]
            reports = [new if new.ending else old for new, old in zip(told, reports, strict=True)]
        if self._ray:
            yield from self._ray.finish(reports[0])
        reconcile.advance(self._context, launch, reports)

    def _attend_ray(self) -> Iterator[Event]:
        head = self._reports[0] or NodeReport()
        if self._ray is None and any("ray" in (event["event"], event.get("phase")) for event in head.events or ()):
            from farcast.lifecycle.ray.attendance import Attendance

            self._ray = Attendance(self._context, self._launch, drives=self._drives)
        if self._ray:
            yield from self._ray.look(head)

    def _known(self) -> list[NodeReport]:
        return [
            report or NodeReport(unreachable=f"{placement.host} has not answered")
            for report, placement in zip(self._reports, self._launch.placements, strict=True)
        ]

    def _poll(self) -> Iterator[Event]:
        answer, known = self._poller and self._poller.answer(), self._reports[0]
        # An answer about other events is older or newer than what the feed has shown.
        if answer and known and known.events == answer.events and known.waiting != answer.waiting:
            self._reports[0] = replace(known, waiting=answer.waiting)
            if answer.waiting:
                yield Step(0, "queued", None, answer.waiting)

    def _note(self, item: Report) -> Iterator[Event]:
        before, self._reports[item.rank] = self._reports[item.rank], item.report
        if self._poller and item.report.events and item.report.events[-1]["event"] == "interrupted":
            self._poller.hurry()
        if item.report.waiting and item.report.waiting != (before and before.waiting):
            yield Step(item.rank, "queued", None, item.report.waiting)
        was_away = before is not None and before.unreachable is not None
        if item.report.unreachable and not was_away:
            yield Notice(f"{item.report.unreachable}. The job does not need this connection; trying again.", True)
        elif was_away and not item.report.unreachable:
            yield Notice(f"{self._launch.placements[item.rank].host} answers again.")

    def _look(self, feeds: Feeds) -> bool:
        """Keeps the store current and a cancellation on its way. True if there is nothing left to wait for."""
        context, launch = self._context, self._launch
        for blamed in {ending["node"] for report in self._reports if report and (ending := report.ending)} - {None}:
            own = self._reports[blamed]
            if (
                not (own and (own.ending or own.unreachable))
                and time.monotonic() - feeds.heard[blamed] > _BLAMED_SILENCE
            ):
                self._reports[blamed] = NodeReport(
                    unreachable=f"{launch.placements[blamed].host} is unreachable (silent)"
                )
        if self._is_abandoned():
            return True
        if None in self._reports:
            return False
        assessment = assess(launch, self._known())
        if assessment and assessment.cause:
            # The other nodes' logs are still worth waiting for, unless they are the ones that went away.
            silent = {rank for rank, report in enumerate(self._known()) if report.unreachable}
            given_up = {event["worker"] for event in self._known()[0].events or () if event.get("what") == "lost"}
            return bool(silent) and (silent <= {assessment.blamed, *given_up} or self._away_for(feeds, silent) > 60)
        news = (assessment or self._known()[0].unreachable, time.monotonic() // _NOTE_CONTACT_EVERY)
        if self._recorded != news:
            self._recorded = news
            reconcile.advance(context, launch, self._known())
        if context.jobs.cancel_requested(launch.job):
            if self._cancelling is None or (self._cancelling.done and self._cancelling.outcome()):
                self._cancelling = Task(lambda: context.scheduler(launch.target).cancel(launch, may_prompt=False))
            return assessment is None and not context.jobs.get(launch.job).active
        return False

    def _is_abandoned(self) -> bool:
        """Whether a node has ended before the rest have started, and the scheduler says that they never will."""
        scheduler, known = self._context.scheduler(self._launch.target), self._known()
        if not isinstance(scheduler, WithTransientNodes) or not any(report.ending for report in known):
            return False
        if any(not report.ending and report.has_started for report in known):
            return False
        told = scheduler.observe([self._launch], seconds=None, may_prompt=False)[0]
        if abandoned := all(
            new.ending and (old.ending or not new.has_started) for new, old in zip(told, known, strict=True)
        ):
            self._reports[:] = told
        return abandoned

    def _away_for(self, feeds: Feeds, ranks: Collection[int]) -> float:
        return time.monotonic() - max(feeds.heard[rank] for rank in ranks)
