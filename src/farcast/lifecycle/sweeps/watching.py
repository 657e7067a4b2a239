"""Stays with a group: keeps it reconciled, fetches what its trials have made, and merges its jobs' output."""

import queue
import threading
import time
from collections.abc import Iterator

from msgspec.structs import replace

from farcast.lifecycle import summaries
from farcast.lifecycle.context import Context
from farcast.lifecycle.follow import follow
from farcast.lifecycle.reconcile import reconcile
from farcast.lifecycle.sweeps.fetching import Harvest
from farcast.model.errors import InputError
from farcast.model.events import Event, LogChunk, Notice, Step
from farcast.model.groups import Group, Trial
from farcast.schedulers.capabilities import WithQueue

_LONGEST_PAUSE = {False: 1.0, True: 15.0}
"""By whether each look troubles a scheduler."""


def watch(context: Context, group: Group, *, pull: bool, deadline: float | None) -> Iterator[Trial]:
    """Yields each trial as it is heard to have ended, until the group has. Raises TimeoutError at `deadline`."""
    began, cursor, told, said = time.monotonic(), 0, set[int](), None
    harvest = Harvest(context, group, pull=pull)
    while True:
        reconcile(context, [job.id for job in context.jobs.of_group(group.id) if job.active])
        # In this order, so that a group that has ended has no news left.
        status, jobs = summaries.status_of(context, group), context.jobs.of_group(group.id)
        cursor, changed = context.groups.changes(group.id, cursor)
        for trial in changed:
            if not trial.active and trial.number not in told:
                told.add(trial.number)
                yield summaries.described(group, trial)
        harvest.gather(jobs)
        if not status.active:
            harvest.report()
            return
        waiting = next((job.reason for job in reversed(jobs) if job.active and status.state != "running"), None)
        if (news := status.unreachable or waiting) and news != said:
            context.listener(Notice(said := news, warning=bool(status.unreachable)))
        if deadline is not None and time.monotonic() >= deadline:
            raise TimeoutError(f"{group.kind} {group.id} has not ended yet")
        is_gentle = any(
            isinstance(context.scheduler(context.jobs.launches(job.id)[-1].target), WithQueue) for job in jobs[:1]
        )
        pause = min(_LONGEST_PAUSE[is_gentle], 0.02 + 0.5 * is_gentle + (time.monotonic() - began) / 20)
        time.sleep(pause if deadline is None else max(0, min(pause, deadline - time.monotonic())))


def output(context: Context, group: Group, *, live: bool, only: int | None) -> Iterator[Event]:
    """The output of all trials, or of one. A chunk's `node` is its trial's number."""
    trials = summaries.trials_of(context, group)
    if only is not None and only not in group.numbers:
        raise InputError(f"{group.kind} {group.id} has no trial {only}. `farcast trials {group.id}` lists them.")
    numbers = {trial.job: trial.number for trial in trials if trial.job and only in (None, trial.number)}
    jobs = [job.id for job in reversed(context.jobs.of_group(group.id))]
    jobs = list(numbers) if only is not None and numbers else jobs
    feeds = [
        _by_trial(context, job, numbers.get(job) if group.kind == "suite" else None, only, live=live) for job in jobs
    ]
    return _merged(feeds) if live else (event for feed in feeds for event in feed)


def _by_trial(context: Context, job: str, fixed: int | None, only: int | None, *, live: bool) -> Iterator[Event]:
    """What a lane prints before its first trial is its setup's, and has the number -1."""
    current, past, nodes = dict[int, int](), set[int](), context.jobs.get(job).nodes
    for event in follow(context, job, live=live):
        if isinstance(event, Step) and event.step == "trial":
            if only is not None and current.get(event.node) == only != int(event.detail):
                past.add(event.node)
            if len(past) == nodes:
                return
            current[event.node] = int(event.detail)
        elif isinstance(event, LogChunk):
            if only in (None, number := current.get(event.node, -1) if fixed is None else fixed):
                yield replace(event, node=number)
        else:
            yield event


def _merged(feeds: list[Iterator[Event]]) -> Iterator[Event]:
    items: queue.Queue[Event | Exception | None] = queue.Queue(16)

    def pump(feed: Iterator[Event]) -> None:
        try:
            for event in feed:
                items.put(event)
        except Exception as error:
            items.put(error)
        items.put(None)

    for feed in feeds:
        threading.Thread(target=pump, args=(feed,), daemon=True).start()
    for _ in feeds:
        while (item := items.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
