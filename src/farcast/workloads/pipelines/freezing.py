"""Begins a pipeline: checks its steps, freezes their files, agrees on what they may cost, and stores the plan."""

import os
import time
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from farcast.lifecycle import packing, summaries, targets, validation
from farcast.lifecycle.actions import submit
from farcast.lifecycle.context import CommandContext, Context
from farcast.lifecycle.nodes import NodeContext
from farcast.model.clouds import Consent
from farcast.model.errors import InputError
from farcast.model.groups import Group, Trial, TrialBatch
from farcast.model.job import Job, job_part
from farcast.model.pipeline import Pipeline, PipelineStep, step_part
from farcast.model.submission import Submission
from farcast.workloads import budgets
from farcast.workloads.pipelines import reuse
from farcast.workloads.pipelines.plan import PipelinePlan, PlannedStep, Progress
from farcast.workloads.pipelines.steps import finished_plan
from farcast.workloads.pipelines.works import Works
from farcast.workloads.sweeps import launching

Sweep = tuple[Group, Sequence[TrialBatch]]


class Options(Struct, frozen=True, kw_only=True):
    on: str | None
    cluster: str | None
    force_setup: bool
    yes: Consent
    secrets: Mapping[str, str] = {}
    after: Sequence[str] = ()


def begin(context: Context, pipeline: Pipeline, sweeps: Mapping[str, Sweep], origin: str, options: Options) -> Group:
    """Raises InputError if any step can never run, and then nothing has been launched."""
    origin, numbers = os.path.realpath(origin), {step.name: number for number, step in enumerate(pipeline.steps)}
    after = _running(context, options.after)
    with context.snapshots.lock(shared=True):
        freezer, steps = _Freezer(context, origin, options, after), []
        for step in pipeline.steps:
            place = f"{pipeline.file}:{step.line}" if step.line else pipeline.file
            works = freezer.freeze(step, sweeps.get(step.name), place)
            planned = PlannedStep(
                name=step.name,
                needs=tuple(numbers[need] for need in step.needs),
                works=tuple(works),
                sweep=sweeps[step.name][0] if step.name in sweeps else None,
                on="",
                fingerprint=reuse.fingerprint(context, step, [submission for submission, _ in works], place),
                has_own_target=step.has_own_target,
            )
            steps.append(planned)
        return _store(context, pipeline.name, origin, steps, {}, replace(options, after=after))


def rerun(context: Context, group: Group, options: Options, *, failed: bool) -> Group:
    """Starts a new pipeline from the same files. With `failed`, the steps that have succeeded keep their results."""
    if (plan := finished_plan(context, group.id)) is None:
        raise InputError(f"pipeline {group.id} has not ended. Wait for it, or cancel it first.")
    rows = summaries.trials_of(context, group)
    kept = {row.number: row.job for row in rows if failed and row.job and row.state == "succeeded"}
    if len(kept) == len(rows):
        raise InputError(f"every step of {group.id} has succeeded. Without `--failed`, all run again.")
    steps = []
    for step in plan.steps:
        works = tuple((replace(first, force_setup=options.force_setup), size) for first, size in step.works)
        is_moved = (options.on or options.cluster) and not step.has_own_target
        steps.append(replace(step, works=works, on="", cluster=None) if is_moved else replace(step, works=works))
    with context.snapshots.lock(shared=True):
        return _store(context, group.name, group.origin, steps, kept, options)


def _running(context: NodeContext, after: Sequence[str]) -> tuple[str, ...]:
    """Returns those of these jobs and groups that have yet to end. The others must have succeeded."""
    works = Works(context).of(after)
    for work in (works[one] for one in after):
        if work.state not in ("queued", "starting", "running", "succeeded"):
            raise InputError(f"{work.name} has ended as `{work.state}`, so nothing can run after it. Rerun it first.")
    return tuple(one for one in dict.fromkeys(after) if works[one].state != "succeeded")


class _Freezer:
    """Reads each workdir once, so that all steps run the same files."""

    def __init__(self, context: CommandContext, origin: str, options: Options, after: Collection[str]) -> None:
        self._context = context
        self._origin = origin
        self._options = options
        self._after = after
        self._earlier: dict[bytes, Submission] = {}
        self._checked: set[bytes] = set()

    def freeze(self, step: PipelineStep, sweep: Sweep | None, place: str) -> list[launching.Work]:
        context, options, workdir = self._context, self._options, msgspec.json.encode(step.job.workdir)
        on = None if step.has_own_target else options.on
        context.places[self._origin] = step.places
        try:
            if sweep:
                works = launching.freeze(
                    context,
                    sweep[1],
                    self._origin,
                    on=on,
                    force_setup=options.force_setup,
                    given_secrets=options.secrets,
                    earlier=self._earlier.get(workdir),
                )
            else:
                works = [(self._pack(validation.completed(step.job, on), self._earlier.get(workdir)), 1)]
            self._earlier[workdir] = works[0][0]
            return [(self._checked_out(first), size) for first, size in works]
        except InputError as error:
            raise InputError(f"{place}: the step `{step.name}`: {error}" if step.line else str(error)) from None

    def _pack(self, job: Job, earlier: Submission | None) -> Submission:
        options, project = self._options, targets.project_of(job, self._origin)
        return packing.pack(
            self._context,
            job,
            project,
            self._origin,
            force_setup=options.force_setup,
            given_secrets=options.secrets,
            earlier=earlier,
        )

    def _checked_out(self, submission: Submission) -> Submission:
        """Tests its secrets and buckets, and binds its inputs from jobs outside the pipeline."""
        job = submission.job
        own = {path: given for path, given in job.inputs.items() if not step_part(given.source)}
        if (kind := msgspec.json.encode([own, job.outputs, job.secrets, job.image, job.notify])) not in self._checked:
            self._checked.add(kind)
            secrets = validation.secret_values(self._context, replace(job, inputs=own), self._options.secrets)
            if not submission.templates:
                submit.test_buckets(self._context, replace(job, inputs=own), secrets)
        return submit.with_parts(self._context, submission, self._after)


def _store(
    context: Context, name: str, origin: str, steps: Sequence[PlannedStep], kept: Mapping[int, str], options: Options
) -> Group:
    identifier, rows = submit.new_id(), list[Trial]()
    for number, step in enumerate(steps):
        rows.append(_first_row(context, identifier, number, step, rows, kept.get(number), after=options.after))
    due = {number: step for number, step in enumerate(steps) if rows[number].active}
    placed = _placed(context, due, options)
    steps = [_quieted(context, placed.get(number, step), number, steps) for number, step in enumerate(steps)]
    firsts = [first for step in steps for first, _ in step.works]
    sources = [part[0] for first in firsts for one in first.job.inputs.values() if (part := job_part(one.source))]
    plan = PipelinePlan(
        steps=tuple(steps),
        snapshots=tuple(dict.fromkeys(snapshot for first in firsts for snapshot in first.snapshots)),
        sources=tuple(dict.fromkeys([*options.after, *sources, *(str(row.job) for row in rows if not row.active)])),
        after=tuple(options.after),
        token=os.urandom(16).hex(),
    )
    group = Group(
        id=identifier,
        kind="pipeline",
        name=name,
        project=firsts[0].project,
        target=", ".join(dict.fromkeys(step.on for step in placed.values())) or options.on or "any",
        created=time.time(),
        size=len(steps),
        origin=origin,
    )
    context.given_secrets[identifier] = options.secrets
    with context.database.transaction():
        context.groups.add(group, plan, Progress())
        context.groups.save_trials(identifier, rows)
    return group


def _first_row(
    context: Context,
    pipeline: str,
    number: int,
    step: PlannedStep,
    rows: Sequence[Trial],
    kept: str | None,
    *,
    after: Sequence[str],
) -> Trial:
    """The id of its job is chosen now, so that no two commands can both run it."""
    row = Trial(number=number, name=step.name, needs=step.needs)
    if not (any(rows[need].active for need in step.needs) or after):
        key = reuse.key_of(step.fingerprint, [rows[need].job for need in step.needs])
        result = kept if kept and reuse.is_usable(context, kept) else None
        if kept and not result:
            context.warn(f"the step `{step.name}` runs again, because its outputs can no longer be had.")
        if result := result or (key and reuse.earlier_result(context, str(step.works[0][0].job.name), key)):
            return replace(row, state="succeeded", exit_code=0, job=result, reason=f"reused the result of {result}")
    return replace(row, job=f"{pipeline}-{submit.new_id()}" if step.sweep else submit.new_id())


def _placed(context: Context, steps: Mapping[int, PlannedStep], options: Options) -> dict[int, PlannedStep]:
    """Chooses each step's target now, so that one that can run nowhere stops the pipeline before it starts."""
    alike: dict[bytes, list[int]] = {}
    for number, step in steps.items():
        needs = [budgets.shape_of(first.job) for first, _ in step.works]
        parallel = step.sweep and min(step.sweep.parallel or 1, step.sweep.size)
        alike.setdefault(msgspec.json.encode([step.on, step.cluster, step.has_own_target, parallel, needs]), []).append(
            number
        )
    placed: dict[int, PlannedStep] = {}
    for numbers in alike.values():
        step, names = steps[numbers[0]], [steps[number].name for number in numbers]
        first = step.works[0][0]
        on = step.on or (None if step.has_own_target else options.on)
        cluster = step.cluster or (None if step.has_own_target or step.on else options.cluster) or first.job.cluster
        machines = min(step.sweep.parallel or 1, step.sweep.size) if step.sweep else 1
        try:
            quotes = [
                budgets.quote(context, one, on, cluster, options.yes, options.secrets, "step", names, times=machines)
                for one, _ in step.works
            ]
        except InputError as error:
            raise InputError(f"the step `{step.name}`: {error}" if len(steps) > 1 else str(error)) from None
        target, budget = max(quotes, key=lambda quote: quote.budget or ())
        placed |= {number: replace(steps[number], on=target, cluster=cluster, budget=budget) for number in numbers}
    return placed


def _quieted(context: NodeContext, step: PlannedStep, number: int, steps: Sequence[PlannedStep]) -> PlannedStep:
    """Any step reports its failure, but only the last reports success."""
    if not context.home.mentions_notify() or number == len(steps) - 1:
        return step
    from farcast.lifecycle.credentials import notify_of

    works = []
    for first, size in step.works:
        job, worker = first.job, first.trial_worker
        wanted = notify_of(context.home, context.secrets.get, replace(job, notify=worker.notify) if worker else job)
        when = tuple(event for event in (wanted["when"] if wanted else ()) if event != "finished")
        quiet = replace(first, lane=replace(worker, notify=when)) if worker else None
        works.append((quiet or replace(first, job=replace(job, notify=when)), size))
    return replace(step, works=tuple(works))
