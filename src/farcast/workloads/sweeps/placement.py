"""Places the trial workers of a sweep: on the user's own targets if they can run a trial, else on rented machines."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.lifecycle import validation
from farcast.lifecycle.actions import placing
from farcast.lifecycle.context import Context
from farcast.model import layout
from farcast.model.errors import FarcastError, InputError
from farcast.model.job import Job
from farcast.model.launch import Cluster
from farcast.model.submission import Submission
from farcast.schedulers.base import TrialWorkerRequest
from farcast.transport.parallel import try_each

if TYPE_CHECKING:
    from farcast.model.clouds import Consent

_MOST_WORKERS = 1000
"""Slurm's default limit on an array."""


def place_trial_workers(
    context: Context,
    first: Submission,
    clusters: Sequence[Cluster],
    wanted: int | None,
    size: int,
    part: float,
    yes: "Consent",
) -> tuple[Job, list[placing.Placement]]:
    """Returns the job as it is to run, and a place for each worker. Its `size` trials are this `part` of the sweep."""
    job, known, most = first.job, placing.known_snapshots(context, first), min(size, _MOST_WORKERS)
    if isinstance(own := placing.place_without_renting(context, job, clusters, known), tuple):
        placed = [own]
    else:
        from farcast.fleet import renting

        first = replace(first, job=(job := layout.alike(job)))
        count = min(wanted or 1, most) if clusters[-1].implicit else 1
        placed, job = _rent(context, first, clusters[-1], count, yes, own), renting.adapted(job)
    cluster, placements = placed[0]
    scheduler = context.scheduler(cluster.target)
    for warning in validation.unhonoured(job, scheduler):
        context.warn(warning)
    if not is_for_rent(cluster.target) or not clusters[-1].implicit:
        request = TrialWorkerRequest(seats=placements, snapshots=known, wanted=wanted, most=most)
        placed = [(cluster, one) for one in scheduler.place_trial_workers(scheduler.fitted(job), cluster, request)]
    return replace(job, max_cost=job.max_cost and job.max_cost * part / len(placed)), placed


def _rent(
    context: Context, first: Submission, cluster: Cluster, count: int, yes: "Consent", refusal: InputError | None
) -> list[placing.Placement]:
    """Rents machines for `count` workers, after one question. It goes on with fewer if not all are to be had."""
    from farcast.fleet import renting

    consent = renting.SharedConsent(yes, count)

    def rent(_: int) -> placing.Placement:
        rented = renting.arrange(
            context.fleet, first.job, first.project, cluster, consent, refusal, waits=not first.is_planned
        )
        return rented, context.scheduler(rented.target).place(first.job, rented, (), ())

    found = list(try_each(rent, range(count)).values())
    if consent.interruption:
        raise consent.interruption
    problems = [one for one in found if isinstance(one, FarcastError)]
    if len(problems) == count:
        raise problems[0]
    if problems:
        context.warn(f"{count - len(problems)} trials run at once, not {count}: {problems[0]}")
    return [one for one in found if not isinstance(one, FarcastError)]
