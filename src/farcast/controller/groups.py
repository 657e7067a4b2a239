"""The loop for a sweep or suite: its trials as they end, its jobs' output, and a suite's report as it grows."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.controller.loop import Controller, News
from farcast.controller.scope import Following, Scope
from farcast.lifecycle import summaries
from farcast.lifecycle.context import Context
from farcast.lifecycle.journals import logs
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import InputError
from farcast.model.events import Event, LogChunk, Notice, Step
from farcast.model.groups import Group, Trial
from farcast.workloads.sweeps.fetching import announce

if TYPE_CHECKING:
    from farcast.model.reports import SuiteReport
    from farcast.workloads.suites.steps import Suite

_TESTS = Following(replays=False, drives=True)


def watch(context: Context, group: Group, *, pull: bool, deadline: float | None, logs: bool = False) -> Iterator[Trial]:
    """Yields each trial when it is heard to have ended, until the group has. Raises TimeoutError at `deadline`.

    With `logs`, the output of a pipeline's steps goes to the client's listener meanwhile.
    """
    told: set[int] = set()
    with contextlib.closing(changes(context, group, pull=pull, deadline=deadline, logs=logs)) as changed:
        for trial in (trial for trials in changed for trial in trials):
            if not trial.active and trial.number not in told:
                told.add(trial.number)
                yield trial


def changes(
    context: Context, group: Group, *, pull: bool, deadline: float | None, logs: bool = False
) -> Generator[list[Trial], None, None]:
    """Yields the trials that have changed in each step of the loop. The arguments are those of `watch`."""
    if group.kind == "suite":  # A test is finalized when it is judged.
        scope = Scope(lifetime="ended", groups=[group.id], following=replace(_TESTS, logs=False))
    else:
        steps = Following(logs=logs, replays=logs, drives=True, trial_workers=False)
        following = steps if group.kind == "pipeline" else None
        scope = Scope(lifetime="ended", groups=[group.id], following=following, saves_logs=True, fetches=pull)
    labels = _StepLabels(context, group)
    controller, cursor, said = Controller(context, scope), 0, None
    try:
        with contextlib.closing(controller.run(deadline)) as running:
            for news in running:
                if news:
                    if logs:
                        context.listener(labels.on(*news))
                    continue
                cursor, changed = context.groups.changes(group.id, cursor)
                yield [summaries.described(group, trial) for trial in changed]
                if (notice := _why_it_waits(context, group)) and notice != said:
                    context.listener(said := notice)
    except TimeoutError:
        raise TimeoutError(f"{group.kind} {group.id} has not ended yet") from None
    announce(context.listener, controller.fetcher.deliveries)


def complete(context: Context, suite: "Suite", watcher: "Callable[[SuiteReport], None] | None") -> "SuiteReport":
    """Runs a suite that this command has begun. An interrupt or a declined price cancels it, and it still reports."""
    scope = Scope(lifetime="ended", groups=[suite.id], following=_TESTS)
    steps: dict[str | None, str] = {}
    shown, problem = None, None
    while True:
        try:
            for job, event in (news or (None, None) for news in Controller(context, scope, [suite]).run()):
                if isinstance(event, Step) and event.node == 0:
                    steps[job] = event.detail or event.step
                elif isinstance(event, Notice) and job:
                    context.listener(replace(event, message=f"{context.jobs.get(job).name}: {event.message}"))
                if watcher and not isinstance(event, LogChunk) and (report := suite.report(steps)) != shown:
                    watcher(shown := report)
            break
        except BaseException as error:
            if problem:
                raise
            problem = error
            suite.cancel()
    if problem and not isinstance(problem, KeyboardInterrupt):
        raise problem
    return suite.report()


def output(context: Context, group: Group, *, live: bool, only: int | None) -> Iterator[Event]:
    """Returns the output of all trials, or of one. A chunk's `node` is its trial's number."""
    if only is not None and only not in group.numbers:
        raise InputError(f"{group.kind} {group.id} has no trial {only}. `farcast trials {group.id}` lists them.")
    if group.kind == "pipeline":
        return _of_steps(context, group, live=live, only=only)
    own = [trial.job for trial in context.groups.trials(group.id) if trial.job and trial.number == only]
    if live:
        scope = Scope(lifetime="ended", jobs=own, groups=() if own else [group.id], following=Following())
        return _by_trial(context, group, filter(None, Controller(context, scope).run()), only)
    jobs = own or [job.id for job in reversed(context.jobs.of_group(group.id))]
    stored = ((job, event) for job in jobs for event in logs.read(context, context.jobs.launches(job)))
    return _by_trial(context, group, stored, only)


def _of_steps(context: Context, group: Group, *, live: bool, only: int | None) -> Iterator[Event]:
    labels = _StepLabels(context, group)
    if live:
        scope = Scope(lifetime="ended", groups=[group.id], following=Following())
        with contextlib.closing(Controller(context, scope).run()) as running:
            for news in running:
                if news and only in (None, labels.number_of(news[0])):
                    yield labels.on(*news)
        return
    for step in (step for step in summaries.trials_of(context, group) if step.job and only in (None, step.number)):
        for job in reversed(context.jobs.of_work(str(step.job))):
            for event in logs.read(context, context.jobs.launches(job.id)) if job.started and not job.parent else ():
                yield labels.on(job.id, event)


class _StepLabels:
    """Says of each event which step it belongs to."""

    def __init__(self, context: NodeContext, pipeline: Group) -> None:
        self._context = context
        self._pipeline = pipeline
        self._steps: dict[str, tuple[int, str, int]] = {}
        self._numbers: dict[str, int] = {}
        self._trials: dict[tuple[str, int], str] = {}

    def number_of(self, job: str) -> int:
        return self._step_of(job)[0]

    def on(self, job: str, event: Event) -> Event:
        number, name, nodes = self._step_of(job)
        if isinstance(event, LogChunk):
            label = name + self._trials.get((job, event.node), "") + (f" {event.node}" if nodes > 1 else "")
            return replace(event, node=number, label=label)
        if isinstance(event, Step) and event.step == "trial":
            self._trials[job, event.node] = f"/{event.detail}"
        if isinstance(event, Notice):
            return replace(event, message=f"{name}: {event.message}")
        return replace(event, label=name) if isinstance(event, Step) else event

    def _step_of(self, job: str) -> tuple[int, str, int]:
        if job not in self._steps:
            self._numbers = self._numbers or {
                one.name: one.number for one in self._context.groups.trials(self._pipeline.id)
            }
            submission = self._context.jobs.submission(job)
            name = submission.step.name if submission.step else job
            self._steps[job] = self._numbers.get(name, -1), name, submission.job.nodes
        return self._steps[job]


def _by_trial(context: NodeContext, group: Group, news: Iterator[News], only: int | None) -> Iterator[Event]:
    """What a trial worker prints before its first trial is its setup's, and has the number -1."""
    current: dict[tuple[str, int], int] = {}
    past: set[int] = set()
    for job, event in news:
        if isinstance(event, Step) and event.step == "trial":
            if only is not None and current.get((job, event.node)) == only != int(event.detail):
                past.add(event.node)
                if len(past) == context.jobs.get(job).nodes:
                    return
            current[job, event.node] = int(event.detail)
        elif isinstance(event, LogChunk):
            if (job, event.node) not in current:
                tests = context.groups.trials(group.id) if group.kind == "suite" else ()
                current[job, event.node] = next((test.number for test in tests if test.job == job), -1)
            if only in (None, number := current[job, event.node]):
                yield replace(event, node=number)
        else:
            yield event


def _why_it_waits(context: NodeContext, group: Group) -> Notice | None:
    active = [job for job in reversed(context.jobs.of_group(group.id)) if job.active]
    if unreachable := next((job.unreachable for job in active if job.unreachable), None):
        return Notice(unreachable, warning=True)
    is_waiting = (
        active
        and group.kind != "pipeline"
        and active[0].reason
        and summaries.status_of(context, group).state != "running"
    )
    return Notice(str(active[0].reason)) if is_waiting else None
