"""Gives a job a new launch when its runners cannot retry it themselves. Any command may do it, and only one does."""

import contextlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from farcast.lifecycle import reconcile, validation
from farcast.lifecycle.actions import submit
from farcast.lifecycle.actions.releasing import vacate
from farcast.lifecycle.context import Context
from farcast.lifecycle.state.assess import Assessment
from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.model.launch import Cluster, Launch, RankPlacement
from farcast.model.submission import Submission
from farcast.runner.shared.files import read_file, replace_file
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.schedulers.pool import is_mixed

_WAIT_FOR_NODES = 600
_WAIT_FOR_RESULTS = 120
"""Seconds that a retry waits for a silent node which it would delete, as that may only be restarting."""


def relaunch(context: Context, launch: Launch, ended: Assessment) -> None:
    """If it is too early for that, the job stays queued, and a later call tries again."""
    scheduler = context.scheduler(launch.target)
    if ended.silent and not scheduler.keeps_files and not launch.released:  # Their results would go with them.
        waiting = f"waiting for the results on {launch.node_name(ended.silent[0])}"
        if _since_noticed(context, launch) < _WAIT_FOR_RESULTS:
            _stay_queued(context, launch, ended, waiting)
            return
        if any(scheduler.is_stopped(launch, rank) for rank in ended.silent):
            _stay_queued(context, launch, ended, f"{waiting}, which is stopped. `farcast wait {launch.job}` starts it")
            return
        reports = scheduler.observe([launch], seconds=None, may_prompt=False)[0]
        if any(reports[rank].ending for rank in ended.silent):
            reconcile.advance(context, launch, reports)
            return
        if any(not reports[rank].unreachable for rank in ended.silent):
            _stay_queued(context, launch, ended, waiting)
            return
    if (lock := context.job_lock(launch.job)).acquire(wait=False):
        with lock:
            if _is_wanted(context, launch):
                _relaunch(context, launch, ended)


def _relaunch(context: Context, launch: Launch, ended: Assessment) -> None:
    submission = context.jobs.submission(launch.job)
    retry, waited = submission.job.retry, _since_noticed(context, launch)
    if max(waited, time.time() - (ended.ended or time.time())) < retry.delay:
        _stay_queued(context, launch, ended)
        return
    try:
        if isinstance(context.scheduler(launch.target), WithTransientNodes):
            vacate(context, replace(launch, silent=ended.silent), has_outputs=bool(ended.files))
        try:
            secrets = validation.secrets_again(context, launch.job)
        except InputError as error:  # A command from another shell may have them.
            _stay_queued(context, launch, ended, error)
            return
        placement = _place(context, launch, ended, submission)
    except FarcastError as error:
        patience = retry.delay + (retry.wait_for_capacity or _WAIT_FOR_NODES)
        if isinstance(error, UnreachableError) and waited < patience:
            _stay_queued(context, launch, ended, error)
        else:
            reconcile.record(context, launch, replace(ended, reason=f"{ended.reason}. No retry, because {error}"))
        return
    if submission.trial_worker:
        from farcast.lifecycle.journals import trials

        submission = trials.carried_on(context, launch.job, submission, outputs_survive=bool(ended.files))
    following = submit.new_launch(launch.job, ended.attempt + 1, placement, launch.priority, launch.attempt)
    with context.database.transaction():
        if is_wanted := _is_wanted(context, launch):  # Finding nodes may have taken minutes.
            _stay_queued(context, launch, ended)
            if ended.files and context.has_files(context.jobs.launches(launch.job)[-1]):
                context.jobs.update(launch.job, outputs="waiting")
            context.jobs.save_launch(following)
            context.jobs.save_submission(launch.job, submission)
            context.clusters.use(placement[0], [placement.host for placement in following.placements], time.time())
            context.jobs.update(launch.job, attempts=following.attempt, unreachable=None)
    if not is_wanted:
        context.scheduler(following.target).abort_placement()
        return
    with contextlib.suppress(FarcastError):  # It is recorded with the job.
        submit.hand_over(context, following, submission, secrets, waits=False)


def _is_wanted(context: Context, launch: Launch) -> bool:
    """Whether no other command has replaced the launch, or ended or cancelled the job."""
    jobs, job = context.jobs, launch.job
    return jobs.launches(job)[-1].attempt == launch.attempt and jobs.get(job).active and not jobs.cancel_requested(job)


def _stay_queued(context: Context, launch: Launch, ended: Assessment, why: object = None) -> None:
    reason = f"retrying after: {ended.reason}" + (f"; {why}" if why else "")
    with context.database.transaction():
        if _is_wanted(context, launch):
            context.jobs.update(launch.job, state="queued", reason=reason)


def _place(context: Context, launch: Launch, ended: Assessment, submission: Submission) -> submit.Placement:
    known = context.clusters.get(launch.cluster) or Cluster(name=launch.cluster, target=launch.target, implicit=True)
    if submission.trial_worker and not (
        ended.silent or isinstance(context.scheduler(launch.target), WithTransientNodes)
    ):
        # Elsewhere, it would run the trials that other lanes go on taking from its share here.
        return replace(known, target=launch.target), launch.placements
    avoid = [] if ended.blamed is None else [launch.placements[ended.blamed].host]
    if known.implicit:  # Later jobs may have moved it to other hosts.
        known = replace(known, hosts=tuple(placement.host for placement in launch.placements))
    cluster, placements = submit.place(
        context, submission.job, [known], submit.known_snapshots(context, submission), avoid
    )
    return cluster, placements if is_mixed(submission.job) else _in_earlier_ranks(placements, launch.placements)


def _in_earlier_ranks(
    placements: Sequence[RankPlacement], earlier: Sequence[RankPlacement]
) -> tuple[RankPlacement, ...]:
    """A host that stays keeps its rank, because that is the one whose checkpoints it has."""
    by_host = {placement.host: placement for placement in placements}
    if not len(by_host) == len(placements) == len(earlier):
        return tuple(placements)
    kept = [by_host.pop(placement.host, None) for placement in earlier]
    newcomers = iter(by_host.values())
    return tuple(placement or next(newcomers) for placement in kept)


def _since_noticed(context: Context, launch: Launch) -> float:
    """Seconds since a command first saw that the launch has ended. The nodes' own clocks may be far off."""
    path, clocks = context.job_file(launch.job, f"noticed-{launch.attempt}"), (time.time(), time.monotonic())
    if noticed := read_file(path):  # One clock can be set, and the other starts anew with the machine.
        return min(abs(now - float(then)) for now, then in zip(clocks, noticed.split(), strict=True))
    replace_file(path, b"%f %f" % clocks)
    return 0
