"""Finishes what commands that died have left, and finds by its tags what the record has lost."""

from collections.abc import Collection

from farcast.fleet import accounts, launches
from farcast.fleet.context import Fleet
from farcast.fleet.machines import Machines
from farcast.model.clouds import CloudSearch, Offer, Rental, Stray
from farcast.model.errors import FarcastError, InfrastructureError
from farcast.providers.base import PartlySurveyed, until
from farcast.transport.parallel import try_each

_TIMEOUT = 60


def reap(fleet: Fleet) -> None:
    def check(name: str) -> None:
        lock = launches.making_lock(fleet, name)
        if not lock.acquire(wait=False):
            return
        with lock:
            machines = Machines(fleet, name)
            rental = machines.record
            is_needed = (rental.used and (rental.named or rental.launches)) or fleet.is_awaited(name)
            if rental.state == "deleting" or not is_needed:
                machines.delete()
                launches.forget_unused(fleet, rental)
            else:
                machines.refresh()

    active = [rental.id for rental in fleet.rentals.active() if not rental.controller]
    for name, problem in try_each(check, active, _TIMEOUT).items():
        if problem:
            fleet.warn(f"the machines {name} could not be checked on: {problem}")


def search(fleet: Fleet, *, force: bool, disks: bool, only: Collection[str] | None = None) -> CloudSearch:
    """Searches all clouds, or `only` these. It goes on past a cloud or a region that cannot be read."""
    if not (clouds := [cloud for cloud in accounts.set_up(fleet) if only is None or cloud in only]):
        return CloudSearch()
    reap(fleet)
    owner, rentals = accounts.owner(fleet), fleet.rentals
    doomed, kept, unread, closed = [], {}, dict[str, str](), list[str]()
    for cloud, found in try_each(lambda cloud: fleet.provider(cloud).survey(owner), clouds).items():
        if isinstance(found, PartlySurveyed):
            unread |= {f"{cloud} {place}": why for place, why in found.unread.items()}
            closed += [f"{cloud} {place}" for place in found.closed]
            found = found.strays
        elif isinstance(found, FarcastError):
            unread[cloud] = str(found)
            continue
        for stray in found:
            known = None if stray.kind == "disk" else rentals.get(stray.id)
            if stray.kind == "disk":
                if disks and not any(rental.disk == stray.id for rental in rentals.active()):
                    doomed.append(stray)
                else:
                    kept[str(stray)] = "it is a persistent disk. `--disks` deletes those that no cluster has"
            elif known and known.state != "ended" and (not known.used or fleet.clusters.get(known.cluster)):
                continue
            elif force or not _may_hold_results(fleet, stray, known):
                doomed.append(stray)
            else:
                kept[str(stray)] = "they may run a job or hold its outputs. `--force` deletes them"
    return CloudSearch(doomed=tuple(doomed), kept=kept, unread=unread, closed=tuple(closed))


def remove(fleet: Fleet, doomed: Collection[Stray]) -> None:
    """Tries them all, and then raises for those that are still there."""
    problems = []
    for stray in sorted(doomed, key=lambda stray: stray.kind == "disk"):  # A disk may be attached to one of the others.
        try:
            _remove(fleet, stray)
        except FarcastError as error:
            problems.append(f"{stray} could not be deleted: {str(error).rstrip('.')}.")
    if problems:
        raise InfrastructureError("\n".join(problems))


def await_gone(fleet: Fleet, cloud: str, rentals: Collection[str]) -> None:
    """Returns once a search of the cloud finds nothing of these rentals, which have been deleted."""
    regions = {rental.offer.region for rental in fleet.rentals.all() if rental.id in rentals and rental.periods}

    def is_gone() -> bool:
        reap(fleet)
        try:
            found = fleet.provider(cloud).survey(accounts.owner(fleet))
        except PartlySurveyed as partly:
            if regions & partly.unread.keys():
                raise
            found = partly.strays
        return not any(stray.id in rentals for stray in found)

    until(is_gone, f"{cloud} to delete {', '.join(rentals)}")


def _remove(fleet: Fleet, stray: Stray) -> None:
    rentals = fleet.rentals
    provider, known = fleet.provider(stray.cloud), rentals.get(stray.id)
    if stray.kind == "disk":
        provider.delete_disk(stray)
        for rental in rentals.all():
            if rental.disk == stray.id:
                rentals.change(rental.id, lambda _: {"disk": None})
    elif known and known.state != "ended":
        Machines(fleet, stray.id).delete()
    else:
        provider.delete(_outline(fleet, stray))


def _may_hold_results(fleet: Fleet, stray: Stray, known: Rental | None) -> bool:
    if known:
        return bool(known.launches)
    try:
        return bool(fleet.provider(stray.cloud).nodes(_outline(fleet, stray)))
    except FarcastError:
        return True


def _outline(fleet: Fleet, stray: Stray) -> Rental:
    offer = Offer(target=stray.cloud, region=stray.region, zone=stray.zone, gpu="tpu" if stray.kind == "tpu" else None)
    return Rental(id=stray.id, owner=accounts.owner(fleet), offer=offer)
