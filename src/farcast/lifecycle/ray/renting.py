"""Rents a Ray cluster: the head with the workers that are like it, and later one machine for each other worker."""

from collections.abc import Sequence

from msgspec.structs import replace

from farcast.fleet import offers, rental_of, renting
from farcast.fleet.context import Fleet
from farcast.model import layout
from farcast.model.clouds import Consent, Offer, Plan, Rental
from farcast.model.errors import FarcastError, InputError
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch
from farcast.model.submission import Submission
from farcast.model.units import counted
from farcast.planning import ranking

_Place = tuple[str, str | None]
_WORKER_IDLE = 60
"""Seconds. No other job will come to a worker's machine."""


def arrange(
    fleet: Fleet,
    submission: Submission,
    cluster: Cluster,
    yes: Consent,
    refusal: FarcastError | None,
    *,
    dry_run: bool = False,
) -> tuple[Cluster, Submission]:
    """The user agrees to the most that the workers can cost before anything is rented."""
    job, first = submission.job, layout.first_rental(submission.job)
    extra = layout.rented_singly(job)
    groups = [
        group for group, count in enumerate(extra) if count or (layout.is_elastic(job) and group in layout.workers(job))
    ]
    options = {"waits": not submission.is_planned, "dry_run": dry_run}
    if not groups:
        return renting.arrange(fleet, first, submission.project, cluster, yes, refusal, **options), submission
    clouds = renting.usable(fleet, first, cluster, refusal)
    kinds = {group: layout.worker_job(job, group) for group in groups}
    found = {
        group: _cheapest(offers.rentable(fleet, kind, cluster.target.name, clouds, most=None)[1])
        for group, kind in {layout.HEAD: first, **kinds}.items()
    }
    places = _shared_places(found, _existing(fleet, cluster))
    agreed = {group: tuple(offer for place in places for offer in found[group][place]) for group in groups}
    for group in filter(lambda group: extra[group], groups):
        count, name = extra[group], layout.groups(job)[group].name
        shown = tuple(_times(found[group][place][0], count) for place in places)
        note = f"this is for up to {counted(count, 'Ray worker')}" + (f" of `{name}`" if name else "") + " alone."
        renting.agree(Plan(offers=shown, warnings=(note,)), yes)
    where = {"clouds": (places[0][0],), "regions": tuple(region for _, region in places if region)}
    first = replace(first, resources=replace(first.resources, **where))
    rented = renting.arrange(fleet, first, submission.project, cluster, yes, refusal, joinable=True, **options)
    return rented, replace(submission, worker_offers=tuple(agreed.get(group, ()) for group in range(len(extra))))


def rent_worker(fleet: Fleet, head: Launch, job: Job, agreed: Sequence[Offer], number: int) -> Cluster:
    first = fleet.rentals.get(rental_of(head.target) or "")
    assert first is not None
    near = [offer for offer in agreed if (offer.target, offer.region) == (first.offer.target, first.offer.region)]
    if not near:
        raise InputError(f"no such machine was agreed to at {first.offer.place}")
    near.sort(key=lambda offer: offer.zone != first.offer.zone)
    name = f"{first.cluster[:100]}-{head.job}-{number}"
    own = {key: getattr(first, key) for key in ("owner", "project", "labels")}
    request = Rental(
        id="", offer=near[0], confirmed=tuple(near), cluster=name, joins=first.id, idle_timeout=_WORKER_IDLE, **own
    )
    return renting.rent(fleet, job, request)


def _cheapest(found: Sequence[Offer]) -> dict[_Place, list[Offer]]:
    """Returns each region's best kind of machine, in every zone where it costs no more. The best come first."""
    best: dict[_Place, list[Offer]] = {}
    for offer in found:
        alike = best.setdefault((offer.target, offer.region), [])
        if not alike or (offer.instance_type == alike[0].instance_type and offer.hourly <= alike[0].hourly):
            alike.append(offer)
    return best


def _existing(fleet: Fleet, cluster: Cluster) -> Rental | None:
    rental = fleet.rentals.get(rental_of(cluster.target) or "")
    if rental is None or not rental.exists:
        return None
    if not rental.joinable and rental.offer.nodes == 1:
        raise InputError(f"{cluster.name} was made without a network for further Ray workers. Choose another name.")
    return rental


def _shared_places(found: dict[int, dict[_Place, list[Offer]]], existing: Rental | None) -> list[_Place]:
    """Returns the regions of one cloud that have every kind of machine, cheapest first."""
    heads = [(existing.offer.target, existing.offer.region)] if existing else list(found[layout.HEAD])
    places = [place for place in heads if all(place in each for each in found.values())]
    if not places:
        raise InputError("no region has the machines of both Ray's head and its workers. Allow more regions or types.")
    places.sort(key=lambda place: sum(each[place][0].hourly for each in found.values()))
    return [place for place in places if place[0] == places[0][0]][: ranking.SHOWN]


def _times(offer: Offer, count: int) -> Offer:
    names = ("price_per_hour", "disk_price_per_hour", "address_price_per_hour")
    prices = {name: getattr(offer, name) * count for name in names}
    return replace(offer, nodes=count, stopped_price_per_hour=offer.hourly_stopped * count, **prices)
