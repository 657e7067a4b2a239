"""Gives a job a new launch when its runners cannot retry it themselves. Any command may do that, and only one does."""

import contextlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from farcast.lifecycle import observing, validation
from farcast.lifecycle.actions import placing, start, submit
from farcast.lifecycle.actions.release import vacate
from farcast.lifecycle.context import CommandContext
from farcast.lifecycle.journals import trials
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.assess import Assessment
from farcast.lifecycle.state.decide import Decision, Relaunch, loses_results, wants_retry
from farcast.lifecycle.state.observations import Relaunched, RetryBlocked
from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.model.launch import Cluster, Launch, RankPlacement
from farcast.model.record import JobRecord, WaitCode
from farcast.model.submission import Submission
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.schedulers.pool import is_mixed


def relaunch(context: CommandContext, record: JobRecord, action: Relaunch) -> Decision | None:
    """Returns the decision that follows, or None if another command is at it or has done it."""
    launch = record.launch
    if loses_results(record, action.ended, action.rules) and (decision := _ask_silent_nodes(context, launch, action)):
        return decision
    if not (lock := context.job_lock(record.id)).acquire(wait=False):
        return None
    with lock:
        record = context.jobs.record(record.id)
        return _relaunch(context, record.launch, action) if wants_retry(record, launch.attempt) else None


def _ask_silent_nodes(context: NodeContext, launch: Launch, action: Relaunch) -> Decision | None:
    """Gives the silent nodes a last chance before they are deleted. Returns None if they are to be given up."""
    scheduler, silent = context.scheduler(launch.target), action.ended.silent
    waiting = f"waiting for the results on {launch.node_name(silent[0])}"
    if any(scheduler.is_stopped(launch, rank) for rank in silent):
        why = f"{waiting}, which is stopped. `farcast wait {launch.job}` starts it"
        return _blocked(context, launch, action, "stopped_node", why)
    reports = context.observe(launch, may_prompt=False)
    if any(reports[rank].ending for rank in silent):
        return observing.report(context, launch, reports)
    if any(not reports[rank].unreachable for rank in silent):
        return _blocked(context, launch, action, "silent_node", waiting)
    return None


def _relaunch(context: CommandContext, launch: Launch, action: Relaunch) -> Decision:
    ended, submission = action.ended, context.jobs.submission(launch.job)
    try:
        if action.rules.holds_nodes:
            vacate(context, launch, ended)
        try:
            secrets = validation.secrets_again(context, launch.job)
        except InputError as error:  # A command from another shell may have them.
            return _blocked(context, launch, action, "missing_secret", str(error))
        placement = _place(context, launch, ended, submission)
    except FarcastError as error:
        return _blocked(
            context, launch, action, "no_nodes" if isinstance(error, UnreachableError) else None, str(error)
        )
    if submission.trial_worker:
        submission = trials.carried_on(context, launch.job, submission, outputs_survive=bool(ended.files))
    following = submit.new_launch(launch.job, ended.attempt + 1, placement, launch.priority, launch.attempt)
    with context.database.transaction():
        decision = writer.apply(context.jobs, launch.job, Relaunched(following, ended, action.rules))
        if decision.changed:
            context.jobs.save_submission(launch.job, submission)
            context.clusters.use(placement[0], [one.host for one in following.placements], time.time())
    if not decision.changed:  # Finding nodes may have taken minutes, and the job was cancelled meanwhile.
        context.scheduler(following.target).abort_placement()
        return decision
    with contextlib.suppress(FarcastError):  # The error is in the job's record.
        start.hand_over(context, following, submission, secrets)
    return decision


def _blocked(context: NodeContext, launch: Launch, action: Relaunch, code: WaitCode | None, why: str) -> Decision:
    return writer.apply(context.jobs, launch.job, RetryBlocked(launch.attempt, action.ended, action.rules, code, why))


def _place(context: NodeContext, launch: Launch, ended: Assessment, submission: Submission) -> placing.Placement:
    known = context.clusters.get(launch.cluster) or Cluster(name=launch.cluster, target=launch.target, implicit=True)
    # A trial queue lies on its workers' first host. Elsewhere, a worker would run the trials that the others go on
    # taking from its share there. So it leaves that host only if the host is lost.
    is_tied = submission.trial_worker and not isinstance(context.scheduler(launch.target), WithTransientNodes)
    if is_tied and not ended.silent:
        return replace(known, target=launch.target), launch.placements
    avoid = [] if ended.blamed is None else [launch.placements[ended.blamed].host]
    if known.implicit:  # Later jobs may have moved it to other hosts.
        known = replace(known, hosts=tuple(placement.host for placement in launch.placements))
    cluster, placements = placing.place(
        context, submission.job, [known], placing.known_snapshots(context, submission), avoid
    )
    if not is_mixed(submission.job):
        placements = _in_earlier_ranks(placements, launch.placements)
    if is_tied and 0 not in ended.silent and placements[0].host != (first := launch.placements[0]).host:
        placements = (first, *(placements[0] if one.host == first.host else one for one in placements[1:]))
    return cluster, placements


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
