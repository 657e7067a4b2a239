"""From a sweep to its trial workers. All are recorded before any starts, so a later command can start the rest."""

import contextlib
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.lifecycle import environments, packing, summaries, targets, validation
from farcast.lifecycle.actions import start as starting
from farcast.lifecycle.actions import submit
from farcast.lifecycle.context import CommandContext, Context
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InputError
from farcast.model.groups import Group, TrialBatch
from farcast.model.job import Input, Job
from farcast.model.status import outermost
from farcast.model.submission import Submission, TrialWorker
from farcast.model.transfers import remote_transfers, with_destinations
from farcast.runner.protocol import FORMAT
from farcast.runner.protocol.trials import TABLE
from farcast.workloads.sweeps.placement import place_trial_workers

if TYPE_CHECKING:
    from farcast.model.clouds import Consent

Work = tuple[Submission, int]
"""The first worker of a trial queue, and how many trials its queue has."""


def launch(
    context: Context,
    request: Group,
    batches: Sequence[TrialBatch],
    *,
    on: str | None,
    cluster: str | None,
    force_setup: bool,
    given_secrets: Mapping[str, str],
    yes: "Consent",
) -> Group:
    """`request` lacks what only the launch decides. Raises InputError only if nothing was launched."""
    origin = os.path.realpath(request.origin)
    group = replace(request, id=submit.new_id(), origin=origin, project=targets.project_of(batches[0].job, origin))
    frozen = functools.partial(
        freeze, context, batches, origin, on=on, force_setup=force_setup, given_secrets=given_secrets
    )
    return start(context, group, frozen, on, cluster, given_secrets, yes)


def freeze(
    context: CommandContext,
    batches: Sequence[TrialBatch],
    origin: str,
    *,
    on: str | None,
    force_setup: bool,
    given_secrets: Mapping[str, str],
    earlier: Submission | None = None,
) -> list[Work]:
    """The caller holds the snapshots' lock. The files of `earlier` are used again where the jobs name the same."""
    project, works = targets.project_of(batches[0].job, origin), []
    for batch in batches:
        job = validation.completed(batch.job, on, of_sweep=context)
        with tempfile.TemporaryDirectory(dir=context.home.folder()) as folder:
            with open(path := os.path.join(folder, "trials.json"), "w") as table:
                table.write(json.dumps({"format": FORMAT, "trials": batch.trials}))
            own = replace(_worker_job(context, job), inputs={**job.inputs, TABLE: Input(source=path)})
            again = force_setup or job.setup_mode == "always"
            packed = packing.pack(
                context, own, project, origin, force_setup=again, given_secrets=given_secrets, earlier=earlier
            )
        numbers = tuple(trial[0] for trial in batch.trials) if batches[1:] else None
        worker = TrialWorker(numbers=numbers, resident=batch.resident, notify=job.notify)
        works.append((replace(packed, lane=worker), len(batch.trials)))
    return works


def rerun(
    context: Context,
    group: Group,
    *,
    failed: bool,
    on: str | None,
    cluster: str | None,
    force_setup: bool,
    yes: "Consent",
) -> Group:
    """Starts a new sweep from the same files, whose trials keep their numbers."""
    if outermost(group.id) != group.id:
        raise InputError(f"sweep {group.id} is a step of a pipeline. Use `farcast rerun {outermost(group.id)}`.")
    trials = summaries.trials_of(context, group)
    if failed and any(trial.active for trial in trials):
        raise InputError(f"sweep {group.id} has not ended. Wait for it, or cancel it first.")
    numbers = [trial.number for trial in trials if not failed or trial.state != "succeeded"]
    if not numbers:
        raise InputError(f"every trial of {group.id} has succeeded. Without `--failed`, all run again.")
    jobs = [job.id for job in context.jobs.of_group(group.id)]
    submissions = {job: context.jobs.submission(job) for job in reversed(jobs)}
    if any(one.adopted for one in submissions.values()):
        raise InputError(f"sweep {group.id} was sent by another client, which has its files. Start it anew from yours.")
    firsts = {one.trial_worker.queue: job for job, one in submissions.items() if one.trial_worker}
    if on is None and cluster is None:
        last = context.jobs.launches(jobs[0])[-1]
        on, cluster = last.target.name, last.cluster if last.named else None
    works = []
    for _, job in sorted(firsts.items()):
        first = environments.with_same_versions(context, job, submissions[job])
        assert first.trial_worker is not None
        own = numbers if first.trial_worker.numbers is None else sorted({*numbers} & {*first.trial_worker.numbers})
        if own:
            worker = replace(first.trial_worker, numbers=tuple(own))
            works.append((replace(first, force_setup=force_setup or first.force_setup, lane=worker), len(own)))
    if sum(size for _, size in works) < len(numbers):
        raise InputError(f"`gc` has deleted some jobs of {group.id}. Start the sweep anew.")
    only = tuple(numbers) if failed else group.only
    request = replace(group, id=submit.new_id(), size=len(numbers), only=only)
    return start(context, request, lambda: works, on, cluster, {}, yes)


def start(
    context: Context,
    group: Group,
    frozen: Callable[[], list[Work]],
    on: str | None,
    cluster: str | None,
    given_secrets: Mapping[str, str],
    yes: "Consent",
    awaited: Collection[str] = (),
) -> Group:
    """Records the workers, and makes one try to hand them over. `awaited` is as for `submit_again`."""
    with contextlib.ExitStack() as held:
        held.enter_context(context.snapshots.lock(shared=True))
        works = [(submit.with_parts(context, first, awaited), size) for first, size in frozen()]
        works = [(replace(one, job=with_destinations(one.job, one.templates, group.id)), size) for one, size in works]
        for job in {repr(remote_transfers(first.job)): first.job for first, _ in works}.values():
            submit.test_buckets(context, job, validation.secret_values(context, job, given_secrets))
        workers = []
        for number, ((first, size), share) in enumerate(zip(works, _shares(context, group, works), strict=True)):
            assert first.trial_worker is not None
            clusters = targets.destinations(context, first.job, first.project, on, cluster or first.job.cluster)
            if all(is_for_rent(one.target) for one in clusters):
                environments.check_before_renting(context, first, given_secrets)
            job, placements = place_trial_workers(context, first, clusters, share, size, size / group.size, yes)
            for index, placement in enumerate(placements):
                worker = replace(first.trial_worker, pool=f"{group.id}-{number}", index=index, count=len(placements))
                launch = submit.new_launch(submit.new_id(), 1, placement, time.time_ns())
                workers.append((launch, placement[0], replace(first, job=job, group=group.id, lane=worker)))
        group = replace(group, target=workers[0][0].target.name, created=time.time())
        held.enter_context(context.job_lock(group.id))
        try:
            with context.database.transaction():
                context.groups.add(group)
                for launch, home, submission in workers:
                    submit.record(context, launch, home, submission)
            context.given_secrets |= {launch.job: given_secrets for launch, _, _ in workers}
            starting.hand_over_sweep(context, group.id)
        except (KeyboardInterrupt, FarcastError) as error:
            for launch, _, _ in workers:
                starting.withdraw(context, launch, error)
            raise
    return group


def _shares(context: NodeContext, group: Group, works: list[Work]) -> list[int | None]:
    """Returns how many workers each trial queue is to have."""
    if group.parallel is None:
        return [None] * len(works)
    if group.parallel < len(works):
        context.warn(
            f"up to {len(works)} trials run at once, not {group.parallel}: "
            "those that differ in more than `env` and `run` need a job each."
        )
    shares = [1] * len(works)
    for _ in range(min(group.parallel, group.size) - len(works)):
        shares[max(range(len(works)), key=lambda index: works[index][1] / shares[index])] += 1
    return list(shares)


def _worker_job(context: NodeContext, job: Job) -> Job:
    """The sweep sends one message, and its workers none."""
    if restored := [path for path, output in job.outputs.items() if output.restore]:
        context.warn(
            f"`restore` of the output `{restored[0]}` has no effect in a sweep: a retry finds what its node has."
        )
    if outside := [path for path in job.outputs if path.startswith(("/", "~")) and not job.image]:
        context.warn(
            f"the output `{outside[0]}` is outside the workspace, so a host runs one trial at a time, and each finds "
            "there what the earlier ones wrote. Use a relative path."
        )
    return replace(
        job,
        notify=(),
        setup_mode="once" if job.setup_mode == "always" else job.setup_mode,
        outputs={path: replace(output, restore=False) for path, output in job.outputs.items()},
    )
