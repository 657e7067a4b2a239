"""Takes the actions of a pipeline. Any command may take any of them, and each may be repeated."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from farcast.lifecycle import clusters, targets, validation
from farcast.lifecycle.actions.submit import submit_again
from farcast.lifecycle.cancel import cancel_all
from farcast.lifecycle.context import Context
from farcast.lifecycle.finalize import finalize
from farcast.lifecycle.state import writer
from farcast.model.clouds import Budget, wait_after_refusal
from farcast.model.errors import FarcastError, InputError, NoCapacityError, StoreError, UnreachableError
from farcast.model.groups import Trial
from farcast.model.job import JOB_SCHEME
from farcast.model.launch import Cluster
from farcast.model.pipeline import step_part
from farcast.model.submission import Need, StepOf, Submission
from farcast.runner.protocol.manifest import digest_of
from farcast.schedulers.capabilities import WithOrdering
from farcast.store.store import Store
from farcast.workloads.pipelines import plan as planning
from farcast.workloads.pipelines.plan import FORMAT, Action, PipelinePlan, Progress, Work
from farcast.workloads.pipelines.reuse import key_of
from farcast.workloads.pipelines.works import Works
from farcast.workloads.sweeps import launching

_WORD_TAKES = 5
"""Seconds within which a host begins to tell the others that a step has ended."""


def finished_plan(store: Store, pipeline: str) -> PipelinePlan | None:
    return msgspec.convert(store.groups.progress(pipeline), Progress).plan


class Pipeline:
    def __init__(self, context: Context, group: str) -> None:
        self.id = group
        self._context = context
        stored = context.groups.plan(group) or context.groups.progress(group)["plan"]  # It may have just finished.
        if stored["format"] > FORMAT:
            raise InputError(f"the plan of pipeline {group} was written by a newer Farcast. Upgrade this one.")
        self._plan = msgspec.convert(stored, PipelinePlan)
        self._works = Works(context)
        self._cannot_go_ahead: set[int] = set()
        """The steps whose target has refused them before their needs had ended."""
        self._depths: list[int] = []
        for step in self._plan.steps:
            self._depths.append(max((self._depths[need] + 1 for need in step.needs), default=0))

    @property
    def awaited(self) -> Sequence[str]:
        """The jobs and groups outside it that it runs after."""
        return self._plan.after

    def cancel(self) -> None:
        """No further step starts."""
        with self._context.database.transaction():
            if self.id in self._context.groups.unfinished():
                self._context.groups.save_progress(self.id, Progress(cancel=True))

    def due(self) -> list[Action]:
        groups = self._context.groups
        with self._context.database.transaction():
            if self.id not in groups.unfinished():
                return []
            before, works = groups.trials(self.id), self._works.of(self._plan.after, self.id)
            progress = self._progress()
            rows = planning.review(self._plan, before, works, cancel=progress.cancel)
            if changed := [row for row, old in zip(rows, before, strict=True) if row != old]:
                groups.save_trials(self.id, changed)
        later = {name for name, wait in progress.capacity.items() if time.time() < wait.due}
        return planning.due(self._plan, rows, works, self._can_wait, later)

    def unsubmitted(self) -> list[str]:
        """Returns the names of the steps that some command has yet to submit."""
        rows, works = self._context.groups.trials(self.id), self._works.of((), self.id)
        return [row.name for row in planning.unsubmitted(self._plan, rows, works)]

    @property
    def sources(self) -> Sequence[str]:
        return self._plan.sources

    def job_ids(self) -> list[str]:
        ids = [row.job for row in self._context.groups.trials(self.id) if row.job]
        return [*ids, *map(planning.next_id, ids)]

    def to_come(self) -> list[tuple[Submission, str]]:
        """A step that waits on its nodes is submitted again if one of its needs is retried."""
        steps = (self._plan.steps[row.number] for row in self._context.groups.trials(self.id) if row.active)
        return [(first, step.on) for step in steps for first, _ in step.works]

    def halt(self, why: str) -> None:
        for row in planning.without_job(self._context.groups.trials(self.id), self._works.of((), self.id)):
            self._change(row, state="failed", reason=why, job=None)

    def is_left_to_client(self) -> bool:
        return False

    def take(self, action: Action) -> clusters.Steps:
        """Takes the action, unless another command is at it."""
        lock = self._context.job_lock(self.id, f"{action.kind}-{digest_of(action.batch.encode())[:12]}")
        if lock.acquire(wait=False):
            with lock:
                if action.kind == "submit":
                    self._submit_all([int(number) for number in action.subjects])
                elif action.kind == "cancel":  # They have not started, and so need not be waited for.
                    cancel_all(self._context, [str(job) for job in action.subjects], force=True)
                elif action.kind == "check":
                    self._replace_stranded([int(number) for number in action.subjects])
                else:
                    self._finish()
        yield from ()

    def _can_wait(self, number: int, need: Work | int) -> bool:
        step = self._plan.steps[number]
        if step.budget is not None or number in self._cannot_go_ahead:
            return False
        if isinstance(need, int):
            return self._plan.steps[need].on == step.on and self._plan.steps[need].budget is None
        if any(job.target != step.on for job in need.jobs):
            return False
        scheduler, first = self._context.scheduler(need.jobs[0].launch.target), step.works[0][0]
        cluster = Cluster(name=step.cluster or "", target=scheduler.target, implicit=step.cluster is None)
        return isinstance(scheduler, WithOrdering) and scheduler.can_wait_for(need.jobs[0].launch, first.job, cluster)

    def _submit_all(self, numbers: Sequence[int]) -> None:
        """A step whose need has not got as far as expected waits for a later look."""
        context, works = self._context, self._works.of(self._plan.after, self.id)
        rows, hosts = context.groups.trials(self.id), dict[int, Counter[str]]()
        for row in rows:
            hosts.setdefault(self._depths[row.number], Counter()).update(_hosts(works.get(row.job or "")))
        for number in numbers:
            row, waiting = rows[number], planning.waiting(self._plan, number, rows, works)
            if self._progress().cancel:
                return
            if not (row.active and row.job and row.job not in works) or waiting is None:
                continue
            if all(planning.is_awaitable(number, need, works, self._can_wait) for need in waiting):
                used = hosts[self._depths[number]]
                self._try(row, rows, works, waiting, [host for host in used if used[host] == max(used.values())])
                works |= self._works.of([row.job])
                used.update(_hosts(works.get(row.job)))

    def _try(
        self, row: Trial, rows: Sequence[Trial], works: Mapping[str, Work], waiting: Sequence[Trial], avoid: list[str]
    ) -> None:
        context, step = self._context, self._plan.steps[row.number]
        firsts = [(self._bound(first, row, rows, works, waiting), size) for first, size in step.works]
        secrets = context.given_secrets.get(self.id, {})
        for first, _ in firsts:  # If one is missing, the step waits for a command that has it.
            validation.secret_values(context, first.job, secrets)
        try:
            self._secure_inputs(firsts[0][0], [need.job for need in waiting])
            near = [host for need in step.needs for host in _hosts(works.get(rows[need].job or ""))]
            lost = [host for need in step.needs for host in self._lost_hosts(works.get(rows[need].job or ""))]
            self._submit(row, firsts, [str(need.job) for need in waiting], near, [*avoid, *lost])
        except StoreError:
            raise
        except FarcastError as error:
            if self._works.of([str(row.job)]):  # Its job has the error.
                return
            if waiting:
                self._cannot_go_ahead.add(row.number)
            elif isinstance(error, NoCapacityError) and self._waits_on(row.name, firsts[0][0]):
                self._change(row, reason=f"waiting for capacity: {error}")
            elif isinstance(error, UnreachableError) and step.budget is None:
                self._change(row, reason=str(error))
            else:
                self._change(row, state="failed", reason=f"never started: {error}", job=None)

    def _waits_on(self, name: str, first: Submission) -> bool:
        """Stores when to ask the clouds again for a step. Returns False once it has waited for as long as it may."""
        with self._context.database.transaction():
            progress, longest = self._progress(), first.job.retry.wait_for_capacity
            if wait := wait_after_refusal(progress.capacity.get(name), longest, time.time()):
                self._context.groups.save_progress(
                    self.id, replace(progress, capacity=progress.capacity | {name: wait})
                )
        return wait is not None

    def _progress(self) -> Progress:
        return msgspec.convert(self._context.groups.progress(self.id), Progress)

    def _lost_hosts(self, work: Work | None) -> set[str]:
        """Returns the hosts that its retries have left behind. They may be down, and slow to say so."""
        retried = (job.id for job in (work.jobs if work else ()) if job.launch.earlier)
        launches = (launch for job in retried for launch in self._context.jobs.launches(job))
        return {placement.host for launch in launches for placement in launch.placements} - set(_hosts(work))

    def _submit(
        self,
        row: Trial,
        firsts: list[launching.Work],
        awaited: Collection[str],
        near: Sequence[str],
        avoid: Collection[str],
    ) -> None:
        """Prefers the hosts of its needs, unless steps that may run at the same time have the most of those."""
        context, step, first = self._context, self._plan.steps[row.number], firsts[0][0]
        secrets, budget = context.given_secrets.get(self.id, {}), Budget(step.budget or ())
        if step.sweep:
            sweep = replace(step.sweep, id=str(row.job), origin=first.origin, project=first.project)
            launching.start(context, sweep, lambda: firsts, step.on, step.cluster, secrets, budget, awaited)
            return
        places = targets.destinations(context, first.job, first.project, step.on, step.cluster)
        places = [replace(one, hosts=tuple(dict.fromkeys(near))) if near and one.implicit else one for one in places]
        submit_again(
            context, first, places, budget, identifier=row.job, given_secrets=secrets, awaited=awaited, avoid=avoid
        )

    def _bound(
        self, first: Submission, row: Trial, rows: Sequence[Trial], works: Mapping[str, Work], waiting: Sequence[Trial]
    ) -> Submission:
        """Makes a frozen job the step's, with the ids of the jobs that it needs."""
        step, inputs = self._plan.steps[row.number], dict(first.job.inputs)
        ids = {rows[need].name: rows[need].job for need in step.needs}
        for path, given in inputs.items():
            if part := step_part(given.source):
                inputs[path] = replace(given, source=f"{JOB_SCHEME}{ids[part[0]]}/{part[1]}".rstrip("/"))
        needs = tuple(
            Need(id=work.id, name=need.name, launches=work.launches, trials=work.trials)
            for need, work in ((need, works[str(need.job)]) for need in waiting)
        )
        key = key_of(step.fingerprint, list(ids.values()))
        of = StepOf(pipeline=self.id, name=step.name, token=self._plan.token, needs=needs, key=key)
        return replace(first, job=replace(first.job, inputs=inputs), group=self.id, step=of)

    def _secure_inputs(self, first: Submission, awaited: Collection[str | None]) -> None:
        """Fetches the outputs that would go with their nodes, or that lie in several launches of a trial worker."""
        sources = [source for source, _ in first.sources.values() if source not in awaited]
        for job in self._context.jobs.records(sources, sources) if sources else ():
            if job.outputs == "waiting" and (job.launch.earlier or not self._context.keeps_files(job.launch)):
                finalize(self._context, job.id, quiet=True)

    def _replace_stranded(self, numbers: Sequence[int]) -> None:
        """Word of a need's end may never reach another host, as when that has restarted or a firewall is between."""
        context, rows = self._context, self._context.groups.trials(self.id)
        works = self._works.of(self._plan.after, self.id)
        for row, work in ((rows[number], works.get(rows[number].job or "")) for number in numbers):
            if work and self._has_waited_for_word(work, works) and any(map(self._is_stranded, _active(work))):
                self._change(row, job=planning.next_id(work.id))
                context.warn(f"the hosts could not pass on what the step `{row.name}` needs, so this command does.")

    def _has_waited_for_word(self, work: Work, works: Mapping[str, Work]) -> bool:
        ends = [job.noticed for need in work.needs if need.id in works for job in works[need.id].jobs]
        return all(end and writer.now().since(end) > _WORD_TAKES for end in ends)

    def _is_stranded(self, job: str) -> bool:
        launch = self._context.jobs.latest_launch(job)
        scheduler = self._context.scheduler(launch.target)
        try:
            return isinstance(scheduler, WithOrdering) and scheduler.is_stranded(
                launch, self._context.jobs.submission(job)
            )
        except UnreachableError:
            return False

    def _change(self, row: Trial, **changes: object) -> None:
        """Does nothing if another command has moved the step on meanwhile."""
        groups = self._context.groups
        with self._context.database.transaction():
            now = groups.trial(self.id, row.number)
            if now and now.active and now.job == row.job and not now.started:
                groups.save_trials(self.id, [replace(now, **changes)])

    def _finish(self) -> None:
        with self._context.database.transaction():
            self._context.groups.save_progress(self.id, Progress(plan=self._plan))
            self._context.groups.finish(self.id)


def _hosts(work: Work | None) -> list[str]:
    return [host for launch in (work.launches if work else ()) for host in launch.hosts]


def _active(work: Work) -> Iterator[str]:
    return (job.id for job in work.jobs if job.active)
