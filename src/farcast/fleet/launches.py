"""Keeps a launch that rents machines and the other commands that name its cluster from working against each other."""

import contextlib
import time
from collections.abc import Iterator

from farcast.fleet import rental_of
from farcast.fleet.context import Fleet
from farcast.model.clouds import Rental
from farcast.model.errors import InfrastructureError, InputError
from farcast.providers.base import until
from farcast.runner.shared.files import Lock, is_held


class AbortedError(InfrastructureError):
    """The cluster is being deleted, so no other offer is to be tried."""


@contextlib.contextmanager
def renting_for(fleet: Fleet, cluster: str) -> Iterator[None]:
    """Lets one command at a time rent machines for the cluster. If it gets none, the cluster's record is restored."""
    with Lock(_path(fleet, cluster, "renting")):
        before = fleet.clusters.get(cluster)
        try:
            yield
        except BaseException:
            now = fleet.clusters.get(cluster)
            rental = fleet.rentals.get(rental_of(now.target) or "") if now and now != before else None
            if rental and before and rental.ended:
                fleet.clusters.use(before, [], rental.created)
            elif rental:
                forget_unused(fleet, rental)
            raise


def making_lock(fleet: Fleet, rental: str) -> Lock:
    """This lock is held from before the first call to a cloud until the rental is in use, or else it is abandoned."""
    return Lock(_path(fleet, rental, "making"))


def claim(fleet: Fleet, rental: str) -> None:
    """Ends this client's hold on a rental that it has made."""
    if lock := fleet.unclaimed.pop(rental, None):
        lock.release()


def forget_unused(fleet: Fleet, rental: Rental) -> None:
    """Removes the record of a cluster that only ever stood for this rental, once its machines are deleted."""
    cluster, now = fleet.clusters.get(rental.cluster), fleet.rentals.get(rental.id) or rental
    if cluster and not cluster.hosts and rental_of(cluster.target) == rental.id and now.ended:
        fleet.clusters.remove(cluster.name)


def require_wanted(fleet: Fleet, cluster: str) -> None:
    if is_held(_path(fleet, cluster, "aborting")):
        raise AbortedError(f"`farcast down --force {cluster}` has stopped this launch.")


def pause(fleet: Fleet, cluster: str, seconds: float) -> None:
    """Waits for capacity, and raises as soon as the cluster is being deleted."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        require_wanted(fleet, cluster)
        time.sleep(min(left, 0.5))


def abort(fleet: Fleet, cluster: str, *, force: bool) -> None:
    """Returns once no launch is renting for the cluster, or is about to use what it has rented."""

    def is_under_way() -> bool:
        known = fleet.clusters.get(cluster)
        rental = fleet.rentals.get(rental_of(known.target) or "") if known else None
        is_unclaimed = rental is not None and not rental.used and is_held(_path(fleet, rental.id, "making"))
        return is_unclaimed or is_held(_path(fleet, cluster, "renting"))

    if not is_under_way():
        return
    if not force:
        raise InputError(f"a launch is getting machines for {cluster}. Wait for it, or add `--force` to stop it.")
    with Lock(_path(fleet, cluster, "aborting")):
        until(lambda: not is_under_way(), f"the launch on {cluster} to stop", longest_pause=0.5)


def _path(fleet: Fleet, name: str, kind: str) -> str:
    return fleet.home.file("locks", f"{name}.{kind}")
