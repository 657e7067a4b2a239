"""Hands a recorded launch to its scheduler, or takes it back. Each function makes one try, and records how it went."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from farcast.lifecycle import validation
from farcast.lifecycle.context import CommandContext
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.observations import HandedOver, HandOverBlocked, Unreachable, Withdrawn
from farcast.model.errors import FarcastError, InputError, NotYetError, UnreachableError
from farcast.model.events import Notice
from farcast.model.launch import Launch
from farcast.model.submission import Submission
from farcast.runner.shared.files import Lock
from farcast.store.store import Store
from farcast.transport.agent import AgentSession
from farcast.transport.parallel import Task, do_each

_WITHDRAW_TIMEOUT = 5

_Worker = tuple[Launch, Submission]


def lock_for(store: Store, launch: Launch) -> Lock:
    """Returns the lock of the command that hands this launch over. A sweep's workers first start under one lock."""
    return store.job_lock(_sweep_of(store, launch) or launch.job)


def hand_over(context: NodeContext, launch: Launch, submission: Submission, secrets: dict[str, str]) -> None:
    """The caller holds the lock. If the nodes cannot take the job yet, it stays to be handed over by a later call.

    Any other error ends the job, and is raised.
    """
    scheduler = context.scheduler(launch.target)
    try:
        started = scheduler.start(launch, _for_nodes(context, launch, submission), secrets)
    except (OSError, FarcastError) as error:
        _record_failure(context, [launch], error)
    else:
        writer.apply(context.jobs, launch.job, HandedOver(started))


def hand_over_sweep(context: CommandContext, sweep: str) -> None:
    """Does `hand_over` for each trial worker that has yet to start."""
    queues: dict[str, list[_Worker]] = {}
    for record in reversed(context.jobs.records(groups=[sweep])):
        if record.active and not record.cancel and not record.launch.submitted and _sweep_of(context, record.launch):
            submission = context.jobs.submission(record.id)
            assert submission.trial_worker is not None
            queues.setdefault(submission.trial_worker.queue, []).append((record.launch, submission))
    for workers in queues.values():
        _start_workers(context, workers, validation.secrets_again(context, workers[0][0].job))


def resume(context: CommandContext, launch: Launch) -> None:
    """Goes on with a hand-over that an earlier try left unfinished. The caller holds the lock."""
    try:
        secrets = validation.secrets_again(context, launch.job)
    except InputError as error:  # A command from another shell may have them.
        blocked = HandOverBlocked(launch.attempt, "missing_secret", f"not yet submitted: {error}")
        writer.apply(context.jobs, launch.job, blocked)
        return
    if sweep := _sweep_of(context, launch):
        hand_over_sweep(context, sweep)
    else:
        hand_over(context, launch, context.jobs.submission(launch.job), secrets)


def withdraw(context: NodeContext, launch: Launch, error: BaseException, *, is_at_fault: bool = False) -> None:
    """Ends a job that may have reached some of its nodes. Those that do not hear of it now do at a later command."""
    reason = str(error) or "interrupted while it was being submitted"
    if not context.jobs.launches(launch.job):  # The interrupt came before it was recorded.
        return
    if writer.apply(
        context.jobs, launch.job, Withdrawn("not_submitted" if is_at_fault else "cancelled", reason)
    ).changed:
        cancelling = Task(lambda: context.scheduler(launch.target).cancel(launch, may_prompt=False))
        cancelling.outcome(time.monotonic() + _WITHDRAW_TIMEOUT)


def resend(context: NodeContext, launch: Launch, ranks: Sequence[int]) -> None:
    """Sends the job's files to the ranks that lack them, as after a purge. The next look tries again if that fails."""
    from farcast.data.meter import Meter
    from farcast.lifecycle import job_inputs
    from farcast.schedulers.handover import send_snapshots

    scheduler, submission = context.scheduler(launch.target), context.jobs.submission(launch.job)
    if (lock := context.job_lock(launch.job, "resend")).acquire(wait=False):
        with lock, Meter("Uploading", context.listener) as meter:
            for route in {context.route(launch, rank) for rank in ranks}:
                try:
                    if submission.sources:
                        own = [rank for rank in ranks if context.route(launch, rank) == route]
                        submission = job_inputs.for_resending(context, launch, own)
                    send_snapshots(scheduler.scheduler_context, route, submission.snapshots, None, meter)
                    with context.sessions.borrow(route) as session:
                        AgentSession(session).flush()
                except FarcastError as error:
                    context.warn_once(f"job {launch.job} waits for its files: {error}")


def _for_nodes(context: NodeContext, launch: Launch, submission: Submission) -> Submission:
    scheduler = context.scheduler(launch.target)
    if launch.earlier and (step := submission.step) and context.jobs.get(launch.job).started:
        submission = replace(submission, step=replace(step, needs=()))  # They have succeeded, and may be far away.
    if submission.sources:
        from farcast.lifecycle import job_inputs

        submission = job_inputs.for_nodes(context, launch, submission)
    return replace(submission, job=scheduler.fitted(submission.job), home=scheduler.scheduler_context.identity())


def _start_workers(context: NodeContext, workers: list[_Worker], secrets: dict[str, str]) -> None:
    """Starts the workers of one trial queue, as one array if the scheduler has those."""
    launches = [launch for launch, _ in workers]
    scheduler = context.scheduler(launches[0].target)
    submissions = [_for_nodes(context, launch, submission) for launch, submission in workers]
    try:
        started = scheduler.start_together(launches, submissions, secrets)
    except FarcastError as error:
        _record_failure(context, launches, error)
        return
    if started is not None:
        with context.database.transaction():
            for launch in started:
                writer.apply(context.jobs, launch.job, HandedOver(launch))
        return
    scheduler.share_files(launches, submissions[0])
    by_host: dict[str, list[_Worker]] = {}
    for worker in workers:
        by_host.setdefault(worker[0].placements[0].host, []).append(worker)

    def start(host: str) -> None:
        """The workers of one host start one after another, so that its files travel once."""
        for launch, submission in by_host[host]:
            if not context.jobs.record(launch.job).cancel:
                hand_over(context, launch, submission, secrets)

    do_each(start, by_host)


def _record_failure(context: NodeContext, launches: list[Launch], error: OSError | FarcastError) -> None:
    for launch in launches:
        if isinstance(error, NotYetError):
            reason = f"{error}; `farcast wait {launch.job}` sends its files once it can"
            blocked = HandOverBlocked(launch.attempt, "nodes_pending", reason)
            if writer.apply(context.jobs, launch.job, blocked).changed and error.reason:
                context.listener(Notice(f"Queued: {error.reason}"))
        elif isinstance(error, OSError):
            why = f"{error.filename or 'a file here'} could not be used: {error.strerror}"
            writer.apply(context.jobs, launch.job, Unreachable(why))
        elif isinstance(error, UnreachableError):
            writer.apply(context.jobs, launch.job, Unreachable(str(error)))
        else:
            withdraw(context, launch, error, is_at_fault=True)
    if not isinstance(error, OSError | UnreachableError):
        raise error


def _sweep_of(store: Store, launch: Launch) -> str | None:
    submission = store.jobs.submission(launch.job)
    return submission.group if submission.trial_worker and launch.earlier is None else None
