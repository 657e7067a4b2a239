"""The power of a cluster's rented machines: showing it, and starting them again."""

from collections.abc import Sequence

from msgspec.structs import replace

from farcast.fleet import rental_of
from farcast.fleet.context import Fleet
from farcast.fleet.machines import Machines
from farcast.fleet.renting import agree
from farcast.model.clouds import Consent, Plan
from farcast.model.errors import InputError
from farcast.model.status import ClusterStatus


def machines_of(fleet: Fleet, cluster: str) -> Machines:
    """Raises InputError unless the cluster has rented machines."""
    target = fleet.clusters.require(cluster).target
    if (rental := rental_of(target)) is None:
        raise InputError(f"{cluster} is on {target.name}, whose machines Farcast does not rent, stop or start.")
    machines = Machines(fleet, rental)
    if machines.record.state == "creating":
        raise InputError(f"a launch is getting machines for {cluster}. Wait for it.")
    if not machines.refresh().exists:
        raise InputError(f"the machines of {cluster} are gone. `farcast up -c {cluster}` rents others.")
    return machines


def start(fleet: Fleet, cluster: str, yes: Consent) -> None:
    machines = machines_of(fleet, cluster)
    if machines.record.state == "stopped":
        agree(Plan(offers=(machines.record.offer,), restarts=cluster), yes)
    machines.start()


def with_state(fleet: Fleet, status: ClusterStatus, used_until: Sequence[float]) -> ClusterStatus:
    """`used_until` holds the ends of uses of the cluster that the rental's record does not have yet."""
    cluster = fleet.clusters.get(status.name)
    if cluster is None or (name := rental_of(cluster.target)) is None:
        return status
    rental = fleet.rentals.get(name)
    if rental is None or rental.state in ("deleting", "ended"):
        return replace(status, state="gone", hosts=())
    is_counting = rental.state == "running" and rental.on_idle != "keep" and not status.active_jobs
    since = max([rental.idle_since or rental.created, *used_until])
    return replace(
        status,
        state=rental.state,
        hosts=tuple(rental.hosts),
        price_per_hour=rental.offer.hourly_stopped if rental.state == "stopped" else rental.offer.hourly,
        on_idle=rental.on_idle,
        idle_at=since + rental.idle_timeout if is_counting else None,
    )
