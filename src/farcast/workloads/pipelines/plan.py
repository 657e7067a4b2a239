"""A pipeline's stored plan, and the pure function that says what is due. Its progress is its rows among the trials."""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from farcast.model.clouds import CapacityWait
from farcast.model.groups import Group, Trial
from farcast.model.launch import Snapshot
from farcast.model.names import job_id
from farcast.model.record import JobRecord
from farcast.model.status import ACTIVE, State
from farcast.model.submission import AwaitedLaunch, Need, Submission
from farcast.model.units import abridged

FORMAT = 1


class PlannedStep(Struct, frozen=True, kw_only=True):
    name: str
    needs: tuple[int, ...]
    works: tuple[tuple[Submission, int], ...]
    """Its job. For a sweep, the first worker of each trial queue with the number of its trials."""
    sweep: Group | None = None
    on: str
    cluster: str | None = None
    budget: tuple[float, ...] | None = None
    """If it rents machines: the most that the user has agreed to in each question, in dollars an hour."""
    fingerprint: str | None = None
    """With `reuse`: a digest of all that decides its result, apart from the results of its needs."""
    has_own_target: bool = False


class PipelinePlan(Struct, frozen=True, kw_only=True):
    """Everything that a later command needs to run the pipeline, except secrets. It never changes."""

    format: int = FORMAT
    steps: tuple[PlannedStep, ...]
    snapshots: tuple[Snapshot, ...]
    """The steps' frozen files, which `gc` keeps."""
    sources: tuple[str, ...] = ()
    """The jobs and sweeps outside the pipeline that its steps need, which `gc` keeps too."""
    after: tuple[str, ...] = ()
    """Those of them that have to succeed before the first steps start."""
    token: str


class Progress(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    cancel: bool = False
    capacity: dict[str, CapacityWait] = {}
    """The steps that the clouds have had no machines for, by name."""
    plan: PipelinePlan | None = None
    """It moves here once the pipeline has finished, for `rerun`."""


class Work(Struct, frozen=True, kw_only=True):
    """The job or sweep that a step has been submitted as, or one that the pipeline runs after."""

    id: str
    name: str
    state: State
    reason: str | None
    exit_code: int | None = None
    jobs: tuple[JobRecord, ...]
    trials: int | None = None
    needs: tuple[Need, ...] = ()
    """What its nodes were told to wait for."""

    @property
    def started(self) -> float | None:
        return min((job.started for job in self.jobs if job.started), default=None)

    @property
    def launches(self) -> tuple[AwaitedLaunch, ...]:
        return tuple(
            AwaitedLaunch(job.id, job.launch.attempt, tuple(placement.host for placement in job.launch.placements))
            for job in sorted(self.jobs, key=lambda job: job.id)
        )

    @property
    def is_void(self) -> bool:
        """It was submitted ahead of its needs, and has ended without getting its turn."""
        is_dropped = any(job.code in ("skipped", "not_submitted") for job in self.jobs)
        return bool(self.needs) and is_dropped and not self.started


class Action(NamedTuple):
    kind: Literal["submit", "check", "cancel", "finish"]
    batch: str = ""
    """Actions of one kind in different batches may be taken at the same time."""
    subjects: tuple[int | str, ...] = ()
    """The numbers of steps, or for `cancel` the ids of jobs."""
    pending: frozenset[str | None] = frozenset()
    """The needs of those steps that have yet to end. Once one has, the action differs, and so is tried again."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.batch


CanWait = Callable[[int, Work | int], bool]
"""Whether a step's target can hold it back for some work, or for a step that is about to be submitted."""


def next_id(earlier: str) -> str:
    """Returns the id under which a step is submitted anew. Every command arrives at the same one."""
    pipeline, dash, own = earlier.rpartition("-")
    return pipeline + dash + job_id(b"".join(zlib.crc32(word.encode()).to_bytes(4) for word in (own, own[::-1])))


def review(plan: PipelinePlan, rows: Sequence[Trial], works: Mapping[str, Work], *, cancel: bool) -> list[Trial]:
    """Returns each step's row, brought up to date. `works` has the jobs and sweeps that are on record, by their ids."""
    found = list(rows)
    for number, row in enumerate(rows):
        if not row.active:
            continue
        assert row.job is not None
        work, needs = works.get(row.job), needs_of(plan, number, found, works)
        failed = next((need for need in needs if not need.active and need.state != "succeeded"), None)
        if work and (work.started or not (work.state in ACTIVE or work.is_void)):
            row = _as(row, work)
        elif cancel:
            row = replace(row, state="cancelled", reason="never started", job=work and work.id)
        elif failed:
            how = "was skipped" if failed.state == "skipped" else "did not succeed"
            row = replace(row, state="skipped", reason=f"it needs {failed.name}, which {how}", job=work and work.id)
        elif work and _is_outdated(work, needs, works):
            row = replace(row, state="queued", reason=None, job=next_id(work.id))
        elif names := [need.name for need in needs if need.active]:
            row = replace(row, state="queued", reason=f"waiting for {abridged(names, 3)}")
        elif work:
            row = _as(row, work)
        found[number] = row
    return found


def due(
    plan: PipelinePlan, rows: Sequence[Trial], works: Mapping[str, Work], can_wait: CanWait, later: Collection[str] = ()
) -> list[Action]:
    """Returns the actions that follow from rows that have been through `review`. The steps in `later` are not due."""
    batches: dict[str, Action] = {}
    submitting, unheard = set[int](), []
    for number, (step, row) in enumerate(zip(plan.steps, rows, strict=True)):
        if not row.active or row.name in later:
            continue
        pending = waiting(plan, number, rows, works) or ()
        if work := works.get(row.job or ""):
            if work.needs and not (pending or work.started):
                unheard.append(number)
        elif all(
            can_wait(number, need.number) if need.number in submitting else is_awaitable(number, need, works, can_wait)
            for need in pending
        ):
            submitting.add(number)
            name = step.on if step.budget is None else f"step {number}"
            batch = batches.get(name, Action("submit", name))
            batches[name] = batch._replace(
                subjects=(*batch.subjects, number), pending=batch.pending | {need.job for need in pending}
            )

    wanted = {row.job for row in rows if row.active or row.started} | {*plan.sources}
    active = [(work.id, job) for work in works.values() for job in work.jobs if job.active]
    unwanted = tuple(job.id for owner, job in active if owner not in wanted)
    actions = list(batches.values())
    actions += [Action("check", subjects=tuple(unheard))] if unheard else []
    actions += [Action("cancel", subjects=unwanted)] if unwanted else []
    return actions or ([] if any(row.active for row in rows) else [Action("finish")])


def without_job(rows: Sequence[Trial], works: Mapping[str, Work]) -> list[Trial]:
    """Returns the steps that have not ended, and that no node is running or holding back."""
    return [row for row in rows if row.active and ((work := works.get(row.job or "")) is None or work.is_void)]


def unsubmitted(plan: PipelinePlan, rows: Sequence[Trial], works: Mapping[str, Work]) -> list[Trial]:
    """Returns the steps that some command has yet to submit.

    Jobs are looked at one by one, so a step may be known to have been skipped by its nodes before its need is known to
    have failed. No command has to submit that step, or those that come after it.
    """
    skipped: set[int] = set()
    for step, row in zip(plan.steps, rows, strict=True):
        work = works.get(row.job or "")
        if skipped.intersection(step.needs) or (work and any(job.code == "skipped" for job in work.jobs)):
            skipped.add(row.number)
    return [row for row in without_job(rows, works) if row.number not in skipped]


def waiting(plan: PipelinePlan, number: int, rows: Sequence[Trial], works: Mapping[str, Work]) -> list[Trial] | None:
    """Returns the step's needs that have not ended, or None if one of the others has not succeeded."""
    needs = needs_of(plan, number, rows, works)
    return [need for need in needs if need.active] if all(n.active or n.state == "succeeded" for n in needs) else None


def needs_of(plan: PipelinePlan, number: int, rows: Sequence[Trial], works: Mapping[str, Work]) -> list[Trial]:
    """What the pipeline runs after counts as a need of its first steps, with the number -1."""
    if own := plan.steps[number].needs:
        return [rows[need] for need in own]
    return [Trial(number=-1, name=works[one].name, state=works[one].state, job=one) for one in plan.after]


def is_awaitable(number: int, need: Trial, works: Mapping[str, Work], can_wait: CanWait) -> bool:
    """A need that is between two launches has no folder yet whose end the nodes could wait for."""
    if (work := works.get(need.job or "")) is None or work.is_void or not work.jobs:
        return False
    launches = [job.launch for job in work.jobs if job.active or work.trials is None]
    if not all(launch.submitted and not (launch.ended or launch.silent) for launch in launches):
        return False
    if any(job.code for job in work.jobs if job.active) or (
        work.trials and any(one.launch.earlier for one in work.jobs)
    ):
        return False
    return can_wait(number, work)


def _is_outdated(work: Work, needs: Sequence[Trial], works: Mapping[str, Work]) -> bool:
    """Returns whether work that has not started waits in vain, so that its step has to be submitted anew."""
    current = {need.job: works.get(need.job or "") for need in needs}
    if any((now := current.get(need.id)) is None or now.launches != need.launches for need in work.needs):
        return True
    return work.is_void and not any(need.active for need in needs)


def _as(row: Trial, work: Work) -> Trial:
    return replace(
        row,
        state=work.state,
        reason=work.reason,
        exit_code=work.exit_code,
        attempts=max((job.attempts for job in work.jobs), default=1),
        started=work.started,
        ended=None if work.state in ACTIVE else max((job.ended for job in work.jobs if job.ended), default=None),
    )
