"""One look at some jobs: ask their nodes, decide, and take the actions. Any command may do that at any time."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from farcast.lifecycle import observing
from farcast.lifecycle.actions import attend, start
from farcast.lifecycle.actions.notify import notify
from farcast.lifecycle.context import Context
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.decide import Cancel, CheckFetchers, Decision, Notify, Relaunch, Release, Resend, Submit
from farcast.lifecycle.state.observations import HandedOver, Unreachable
from farcast.model.errors import FarcastError, StoreError
from farcast.model.launch import Launch, NodeReport
from farcast.model.record import JobRecord
from farcast.schedulers.base import Scheduler
from farcast.transport.parallel import try_each

QUICK_TIMEOUT = 4.0
_CANCEL_AGAIN = 1.0


class Look(Struct, frozen=True):
    """What came of one look at a job."""

    launch: Launch
    first: NodeReport
    """The report of the launch's first node."""
    due: float | None = None
    """Seconds after which the job needs another look, even if its nodes have no news."""


def reconcile(context: Context, jobs: Iterable[str], *, quick: bool = False) -> list[Look]:
    """Looks at those of the jobs that are open. A `quick` look shows no prompt and waits 4 seconds for a node."""
    by_scheduler: dict[Scheduler, list[JobRecord]] = {}
    for record in map(context.jobs.record, filter(context.jobs.is_open, jobs)):
        if record.controller:
            continue
        try:
            by_scheduler.setdefault(context.scheduler(record.launch.target), []).append(record)
        except FarcastError as error:
            writer.apply(context.jobs, record.id, Unreachable(str(error)))
    looks: list[Look] = []

    def look(scheduler: Scheduler) -> None:
        records = by_scheduler[scheduler]
        launches = [record.launch for record in records]
        observed = scheduler.observe(launches, seconds=QUICK_TIMEOUT if quick else None, may_prompt=not quick)
        _fetch_trials(context, records, [reports[0] for reports in observed])
        looks.extend(_advance_all(context, list(zip(launches, observed, strict=True))))

    for problem in filter(None, try_each(look, by_scheduler).values()):
        if isinstance(problem, StoreError):
            raise problem
        context.warn(str(problem))
    return looks


def advance(context: Context, launch: Launch, reports: Sequence[NodeReport]) -> Look:
    """Records the reports, and takes the actions that they call for."""
    if launch.submitted:
        return Look(launch, reports[0], _act(context, observing.report(context, launch, reports)))
    if (lock := start.lock_for(context, launch)).acquire(wait=False):  # Otherwise a command is handing it over now.
        with lock:
            _act(context, observing.report(context, launch, reports))
        if (launch := context.jobs.record(launch.job).launch).submitted:
            return advance(context, launch, context.observe(launch, seconds=QUICK_TIMEOUT, may_prompt=False))
    return Look(launch, reports[0])


def _advance_all(context: Context, observed: Sequence[tuple[Launch, Sequence[NodeReport]]]) -> Iterator[Look]:
    """Records in one transaction the reports that need no other I/O, since a commit costs more than a small job."""
    decided = {}
    if observed[1:]:
        with context.database.transaction():
            for launch, reports in observed:
                if launch.submitted and not context.jobs.submission(launch.job).trial_worker:
                    decided[launch.job] = observing.report(context, launch, reports)
    for launch, reports in observed:
        decision = decided.get(launch.job)
        yield Look(launch, reports[0], _act(context, decision)) if decision else advance(context, launch, reports)


def _act(context: Context, decision: Decision) -> float | None:
    """Takes the decision's actions in order, and returns when the job is due again."""
    record, launch, due = decision.record, decision.record.launch, decision.due
    for action in decision.actions:
        match action:
            case Submit():
                with contextlib.suppress(FarcastError):  # The error is in the job's record.
                    start.resume(context, launch)
            case Cancel():
                due = due if _cancel(context, launch) else _CANCEL_AGAIN
            case Resend(ranks):
                start.resend(context, launch, ranks)
            case Relaunch():
                from farcast.lifecycle.actions.relaunch import relaunch

                if following := relaunch(context, record, action):
                    due = _act(context, following)
            case Release(all_answer):
                from farcast.lifecycle.actions.release import release

                release(context, launch, all_answer=all_answer)
            case Notify(node_will):
                notify(context, record.id, node_will=node_will)
            case CheckFetchers():
                attend.check_fetchers(context, record)
            case _:
                assert_never(action)
    return due


def _cancel(context: NodeContext, launch: Launch) -> bool:
    """A node that has been told to cancel never starts the job, so that also ends an unfinished hand-over."""
    try:
        context.scheduler(launch.target).cancel(launch, may_prompt=False)
    except FarcastError:
        return False
    writer.apply(context.jobs, launch.job, HandedOver(replace(launch, submitted=True)))
    return True


def _fetch_trials(context: NodeContext, records: Sequence[JobRecord], firsts: Sequence[NodeReport]) -> None:
    """Reads the news of all running trial workers together."""
    workers = [
        record.launch
        for record, first in zip(records, firsts, strict=True)
        if record.group and first.has_started and not first.ending and context.jobs.submission(record.id).trial_worker
    ]
    if workers:
        from farcast.lifecycle.journals import trials

        trials.fetch(context, workers)
