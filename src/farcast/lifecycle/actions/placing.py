"""Finds nodes for a job: on the user's own targets if one of them can run it, and otherwise on rented machines."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.lifecycle.context import Context
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.model.job import Job
from farcast.model.launch import Cluster, RankPlacement
from farcast.model.submission import Submission

if TYPE_CHECKING:
    from farcast.model.clouds import Consent

Placement = tuple[Cluster, tuple[RankPlacement, ...]]


def known_snapshots(context: NodeContext, submission: Submission) -> list[str]:
    return [known for one in submission.snapshots for known in (one.id, *context.snapshots.history(one.source))]


def place(
    context: NodeContext, job: Job, clusters: Sequence[Cluster], snapshots: Sequence[str], avoid: Collection[str] = ()
) -> Placement:
    """Places the job on the first of these clusters that can run it."""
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


def place_without_renting(
    context: NodeContext, job: Job, clusters: Sequence[Cluster], snapshots: Sequence[str], avoid: Collection[str] = ()
) -> Placement | InputError | None:
    """Does `place` on those of the clusters that are the user's own.

    If none of those can ever run the job, and another may be rented, it returns why, or None if there are none.
    """
    owned = [cluster for cluster in clusters if not is_for_rent(cluster.target)]
    try:
        return place(context, job, owned, snapshots, avoid) if owned else None
    except InputError as refusal:
        if len(owned) == len(clusters):
            raise
        return refusal


def rent(
    context: Context,
    submission: Submission,
    cluster: Cluster,
    yes: "Consent",
    refusal: InputError | None,
    given_secrets: Mapping[str, str],
    *,
    dry_run: bool = False,
) -> tuple[Cluster, Submission]:
    """Returns the cluster with running machines, and the job as it runs there. `dry_run` stops after the questions."""
    from farcast.fleet import renting
    from farcast.lifecycle.environments import check_before_renting

    if not context.posting:
        check_before_renting(context, submission, given_secrets)
    if submission.job.ray:
        from farcast.lifecycle.ray.renting import arrange

        rented, submission = arrange(context.fleet, submission, cluster, yes, refusal, dry_run=dry_run)
    else:
        job, project, once = submission.job, submission.project, bool(submission.step or not submission.group)
        waits = not submission.is_planned
        rented = renting.arrange(
            context.fleet, job, project, cluster, yes, refusal, runs_once=once, waits=waits, dry_run=dry_run
        )
    return rented, submission if submission.joins else replace(submission, job=renting.adapted(submission.job))
