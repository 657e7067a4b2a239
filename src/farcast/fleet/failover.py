"""Rents the first of the confirmed offers that a cloud will give, whole or not at all."""

import os
import time

from msgspec.structs import replace

from farcast.fleet import CLOUD, launches, screening
from farcast.fleet.context import Fleet
from farcast.fleet.machines import Machines
from farcast.model import layout
from farcast.model.clouds import Offer, Rental
from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.model.events import Notice
from farcast.model.job import Job
from farcast.model.launch import Cluster, Target
from farcast.model.resources import choices
from farcast.planning.advice import describe
from farcast.providers.base import CloudError, Quoting, Scope

_CENT = 0.005
_SLACK = 2 * 3600
"""Seconds of a rental's lifetime for booting, for `teardown` and for fetching the outputs."""


def rent(fleet: Fleet, job: Job, request: Rental) -> Cluster:
    """Returns the cluster with running machines, or raises UnreachableError if none are to be had.

    `request` lacks only the id and what depends on the offer. The caller is inside `launches.renting_for`.
    """
    job = layout.first_rental(job)
    waiting, problems, quoted = list(request.confirmed), [], set()
    ceiling = max(offer.hourly for offer in waiting)
    refusals: list[FarcastError] = []
    while waiting:
        launches.require_wanted(fleet, request.cluster)
        offer = waiting.pop(0)
        machine, provider = choices(job.resources)[offer.choice], fleet.provider(offer.target)
        try:
            if isinstance(provider, Quoting) and offer not in quoted:
                price = provider.quote(offer)
                dearer, offer = price > offer.price_per_hour + _CENT, replace(offer, price_per_hour=price)
                if offer.hourly > ceiling + _CENT or price > (machine.max_price or price) * offer.nodes + _CENT:
                    message = f"it costs ${offer.hourly:.2f} an hour now, which is more than was confirmed"
                    raise CloudError(message, "quota")
                if dearer and any(other.hourly < offer.hourly for other in waiting):
                    quoted.add(offer)
                    waiting.insert(max(n for n, one in enumerate(waiting, 1) if one.hourly < offer.hourly), offer)
                    continue
            rental = replace(request, offer=offer, machine=machine, containers=bool(job.image), created=time.time())
            name = f"fc-{request.owner}-{os.urandom(4).hex()}"
            return _make(fleet, replace(rental, id=name, lifetime=_lifetime(job, rental)))
        except launches.AbortedError:
            raise
        except _NotUndone as error:
            raise UnreachableError(str(error)) from None
        except FarcastError as error:
            scope = error.rules_out if isinstance(error, CloudError) else "cloud"
            waiting = [other for other in waiting if not _is_ruled_out(other, offer, scope)]
            problems.append(f"{offer.instance_type} at {offer.place}: {str(error).rstrip('.')}.")
            if isinstance(error, InputError):
                refusals.append(error)
            if waiting:
                fleet.warn(problems[-1])
    if len(refusals) == len(problems):
        raise refusals[0]
    raise UnreachableError(screening.nothing_to_be_had(problems))


def _lifetime(job: Job, rental: Rental) -> float | None:
    """A named cluster has none, because any job may come to it. A request's own is that of its job's timeouts."""
    affordable = job.max_cost / rental.offer.hourly * 3600 if job.max_cost else None
    limits = [limit for limit in (rental.lifetime, affordable) if limit]
    return min(limits) + rental.idle_timeout + _SLACK if limits and not rental.named else None


class _NotUndone(FarcastError):
    pass


def _make(fleet: Fleet, rental: Rental) -> Cluster:
    """The rental and its cluster are both on record before the cloud is asked for anything."""
    target = Target(rental.offer.target, CLOUD, {"rental": rental.id})
    cluster = Cluster(name=rental.cluster, target=target, implicit=not rental.named)
    lock = launches.making_lock(fleet, rental.id)
    lock.acquire()
    fleet.rentals.save(rental)
    machines = Machines(fleet, rental.id)
    try:
        fleet.clusters.use(cluster, [], rental.created)
        fleet.listener(Notice(f"Renting {describe(rental.offer)}"))
        machines.create()
        machines.note(state="running")
        fleet.unclaimed[rental.id] = lock
        return cluster
    except BaseException as error:
        try:
            machines.delete()
        except FarcastError as problem:
            refused = isinstance(error, InputError) or (
                isinstance(error, CloudError)
                and (error.rules_out in ("region", "cloud") or error.obstacle == "not allowed")
            )
            if machines.record.periods:
                message = f"{error}. Its machines could not be deleted ({problem}); `farcast gc` tries again."
                raise _NotUndone(message) from None
            if refused and not isinstance(problem, UnreachableError):  # It was never let in to make anything.
                machines.note(state="ended", ended=time.time())
        finally:
            lock.release()
        raise


def _is_ruled_out(other: Offer, failed: Offer, scope: Scope) -> bool:
    region = (other.target, other.region) == (failed.target, failed.region)
    kind = (other.instance_type, other.gpu, other.spot) == (failed.instance_type, failed.gpu, failed.spot)
    return {
        "cloud": other.target == failed.target,
        "region": region,
        "quota": region and kind,
        "zone": region and kind and other.zone == failed.zone,
    }[scope]
