"""Finishes what commands that died have left, and finds by its tags what the record has lost."""

from collections.abc import Collection

from farcast.fleet import accounts, launches
from farcast.fleet.context import Fleet
from farcast.fleet.machines import Machines
from farcast.model.clouds import Offer, Rental, Stray
from farcast.model.errors import FarcastError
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

    active = [rental.id for rental in fleet.rentals.active()]
    for name, problem in try_each(check, active, _TIMEOUT).items():
        if problem:
            fleet.warn(f"the machines {name} could not be checked on: {problem}")


def strays(fleet: Fleet, *, force: bool, disks: bool) -> tuple[list[Stray], dict[str, str]]:
    """What of this user's no cluster accounts for: those to delete, and the others with the reason to keep each."""
    if not (clouds := accounts.set_up(fleet)):
        return [], {}
    reap(fleet)
    owner, rentals = accounts.owner(fleet), fleet.rentals
    doomed, kept = [], {}
    for cloud, found in try_each(lambda cloud: fleet.provider(cloud).survey(owner), clouds).items():
        if isinstance(found, FarcastError):
            fleet.warn(f"{cloud} could not be searched: {found}")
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
    return doomed, kept


def remove(fleet: Fleet, doomed: Collection[Stray]) -> None:
    rentals = fleet.rentals
    for stray in doomed:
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
    return bool(fleet.provider(stray.cloud).nodes(_outline(fleet, stray)))


def _outline(fleet: Fleet, stray: Stray) -> Rental:
    offer = Offer(target=stray.cloud, region=stray.region, zone=stray.zone, gpu="tpu" if stray.kind == "tpu" else None)
    return Rental(id=stray.id, owner=accounts.owner(fleet), offer=offer)
