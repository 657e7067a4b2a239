"""From a job to its runners. The intent is stored first, so that any later command can finish what this one began."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.lifecycle import targets, validation
from farcast.lifecycle.context import Context
from farcast.model.errors import FarcastError, InputError, NotYetError, UnreachableError
from farcast.model.events import Notice
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch, RankPlacement
from farcast.model.status import JobStatus
from farcast.model.submission import Submission
from farcast.model.transfers import remote_transfers
from farcast.transport.parallel import Task

if TYPE_CHECKING:
    from farcast.model.clouds import Consent

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz"
_TRIES = 3
_WITHDRAW_TIMEOUT = 5

Placement = tuple[Cluster, tuple[RankPlacement, ...]]


def submit(
    context: Context,
    job: Job,
    origin: str,
    *,
    on: str | None = None,
    cluster: str | None = None,
    force_setup: bool = False,
    given_secrets: Mapping[str, str] | None = None,
    yes: "Consent" = False,
    group: str | None = None,
) -> str:
    """Returns the job's id. Raises InputError only if nothing was launched."""
    from farcast.lifecycle import packing

    job = validation.completed(job, on)
    origin = os.path.realpath(origin)
    project = targets.project_of(job, origin)
    clusters = targets.destinations(context, job, project, on, cluster or job.cluster)
    known = [snapshot for source in packing.sources(job) for snapshot in context.snapshots.history(source)]
    return _submit(
        context,
        job,
        clusters,
        known,
        given_secrets or {},
        lambda: replace(
            packing.pack(context, job, project, origin, force_setup=force_setup, given_secrets=given_secrets),
            group=group,
        ),
        yes,
    )


def submit_again(
    context: Context,
    submission: Submission,
    clusters: Sequence[Cluster],
    yes: "Consent" = False,
    *,
    identifier: str | None = None,
    given_secrets: Mapping[str, str] | None = None,
) -> str:
    """A new job from files that are frozen already."""
    return _submit(
        context,
        submission.job,
        clusters,
        known_snapshots(context, submission),
        given_secrets or {},
        lambda: submission,
        yes,
        identifier,
    )


def rerun(
    context: Context, job: str, *, on: str | None, cluster: str | None, force_setup: bool, yes: "Consent" = False
) -> str:
    submission, launch = context.jobs.submission(job), context.jobs.launches(job)[-1]
    if submission.trial_worker:
        raise InputError(f"job {job} runs trials of a sweep. Use `farcast rerun {submission.group}`.")
    if submission.joins:
        raise InputError(f"job {job} is one Ray worker of another. Run `farcast rerun {submission.joins.job}`.")
    if on is None and cluster is None:
        earlier = context.clusters.get(launch.cluster)
        on, cluster = launch.target.name, launch.cluster if earlier and not earlier.implicit else None
    clusters = targets.destinations(context, submission.job, submission.project, on, cluster)
    return submit_again(context, replace(submission, force_setup=force_setup, group=None), clusters, yes)


def known_snapshots(context: Context, submission: Submission) -> list[str]:
    return [known for one in submission.snapshots for known in (one.id, *context.snapshots.history(one.source))]


def hand_over(
    context: Context, launch: Launch, submission: Submission, secrets: dict[str, str], *, waits: bool = True
) -> None:
    """The caller holds the job's lock. After an UnreachableError it may be repeated; any other error ends the job.

    Unless it `waits`, a job whose files cannot be sent before its nodes start is left to a later call.
    """
    scheduler = context.scheduler(launch.target)
    submission = replace(submission, job=scheduler.fitted(submission.job))
    tries_left, said = _TRIES, None
    while True:
        try:
            context.jobs.save_launch(scheduler.start(launch, submission, secrets))
            return
        except NotYetError as waiting:
            if not waits:
                reason = f"{waiting}; `farcast wait {launch.job}` sends its files once it can"
                context.jobs.update(launch.job, reason=reason, unreachable=None)
                return
            if waiting.reason not in (None, said):
                context.listener(Notice(f"Queued: {(said := waiting.reason)}"))
            waiting.pause(2)
        except UnreachableError as error:
            if not (tries_left := tries_left - 1):
                context.jobs.update(launch.job, unreachable=str(error))
                raise
            time.sleep(0.2)
        except OSError as error:
            raise UnreachableError(f"{error.filename or 'a file here'} could not be used: {error.strerror}") from None
        except FarcastError as error:
            withdraw(context, launch, state="failed", reason=str(error))
            raise
        if context.jobs.cancel_requested(launch.job):  # Another try would ask for its nodes again.
            return


def withdraw(context: Context, launch: Launch, *, state: str, reason: str | None) -> None:
    """Ends a job that may have reached some of its nodes. Those that do not hear of it now will at a later command."""
    context.jobs.update(launch.job, state=state, reason=reason, ended=time.time(), cancel=True)
    cancelling = Task(lambda: context.scheduler(launch.target).cancel(launch, may_prompt=False))
    cancelling.outcome(time.monotonic() + _WITHDRAW_TIMEOUT)


def new_launch(job: str, attempt: int, placement: Placement, priority: int, earlier: int | None = None) -> Launch:
    cluster, placements = placement
    return Launch(
        job=job,
        attempt=attempt,
        target=cluster.target,
        cluster=cluster.name,
        named=not cluster.implicit,
        seats=placements,
        priority=priority,
        token=os.urandom(16).hex(),
        earlier=earlier,
    )


def place(
    context: Context, job: Job, clusters: Sequence[Cluster], snapshots: Sequence[str], avoid: Collection[str] = ()
) -> Placement:
    """On the first of these clusters that can run the job."""
    refusals = []
    for cluster in clusters:
        try:
            pinned = replace(cluster, target=context.scheduler(cluster.target).pin(job))
            scheduler = context.scheduler(pinned.target)
            if job.ray:
                from farcast.lifecycle.ray.checks import refuse_on

                refuse_on(job, pinned.target)
            return pinned, scheduler.place(scheduler.fitted(job), pinned, snapshots, avoid)
        except FarcastError as error:
            refusals.append(error)
    if len(refusals) == 1:
        raise refusals[0]
    never = all(isinstance(refusal, InputError) for refusal in refusals)
    raise (InputError if never else UnreachableError)("\n".join(["no target can run this job.", *map(str, refusals)]))


def _submit(
    context: Context,
    job: Job,
    clusters: Sequence[Cluster],
    known: Sequence[str],
    given_secrets: Mapping[str, str],
    freeze: Callable[[], Submission],
    yes: "Consent",
    identifier: str | None = None,
) -> str:
    secrets = validation.secret_values(context, job, given_secrets)
    owned = [cluster for cluster in clusters if not is_for_rent(cluster.target)]
    placing = Task(lambda: place(context, job, owned, known) if owned else None)
    testing = Task(lambda: test_buckets(context, job, secrets)) if remote_transfers(job) else None
    identifier = identifier or new_id()
    context.given_secrets[identifier] = given_secrets
    with contextlib.ExitStack() as held:
        held.enter_context(context.snapshots.lock(shared=True))
        submission = freeze()
        if not placing.done:  # Time that is spent waiting anyway.
            import farcast.lifecycle.follow  # noqa: F401
        if testing:
            testing.result()
        placed = placing.outcome()
        # Money is spent only once the files are safe, and only on a job that no target of the user's can ever run.
        if len(owned) < len(clusters) and (placed is None or isinstance(placed, InputError)):
            from farcast.fleet import renting

            if job.ray:
                from farcast.lifecycle.ray.renting import arrange

                rented, submission = arrange(context.fleet, submission, clusters[-1], yes, placed)
            else:
                rented = renting.arrange(context.fleet, job, submission.project, clusters[-1], yes, placed)
            submission = submission if submission.joins else replace(submission, job=renting.adapted(submission.job))
            placed = rented, context.scheduler(rented.target).place(job, rented, known, ())
        if isinstance(placed, FarcastError):
            raise placed
        assert placed is not None
        cluster = placed[0]
        for warning in () if submission.joins else validation.unhonoured(job, context.scheduler(cluster.target)):
            context.warn(warning)
        launch = new_launch(identifier, 1, placed, time.time_ns())
        held.enter_context(context.job_lock(identifier))
        try:
            record(context, launch, cluster, submission)
            hand_over(context, launch, submission, secrets)
        except KeyboardInterrupt:
            withdraw(context, launch, state="cancelled", reason="interrupted while it was being submitted")
            raise
        except UnreachableError as error:
            raise UnreachableError(
                f"{error}. Job {identifier} is recorded: `farcast wait {identifier}` goes on submitting it, as does "
                f"`farcast jobs`, and `farcast cancel {identifier}` drops it."
            ) from None
    if submission.worker_offers:
        from farcast.lifecycle.ray.workers import bring_first

        bring_first(context, identifier)
    return identifier


def test_buckets(context: Context, job: Job, secrets: dict[str, str]) -> None:
    if remote_transfers(job):
        from farcast.lifecycle import preflight

        preflight.test_buckets(context, job, secrets)


def record(context: Context, launch: Launch, cluster: Cluster, submission: Submission) -> None:
    """A new job, before any node hears of it."""
    status = JobStatus(
        id=launch.job,
        name=submission.job.name or launch.job,
        state="queued",
        exit_code=None,
        reason=None,
        target=launch.target.name,
        cluster=launch.cluster,
        attempts=1,
        project=submission.project,
        nodes=len(launch.placements),
        created=time.time(),
        last_contact=time.time(),
        commit=submission.commit,
        dirty=submission.dirty,
        group=submission.group,
    )
    with context.database.transaction():
        context.jobs.add(status, submission)
        context.jobs.save_launch(launch)
        context.clusters.use(cluster, [placement.host for placement in launch.placements], status.created)


def new_id() -> str:
    """It starts with a letter, so that nothing takes it for a number, and has no look-alike characters."""
    first, *rest = os.urandom(8)
    alphabet = _ID_LETTERS + "23456789"
    return _ID_LETTERS[first % len(_ID_LETTERS)] + "".join(alphabet[byte % len(alphabet)] for byte in rest)
