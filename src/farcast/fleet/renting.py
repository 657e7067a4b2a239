"""Gets machines for a job that goes to a cloud. Nothing starts before the user has agreed to its price."""

import os
import threading
import time
import zlib

from msgspec.structs import replace

from farcast.fleet import accounts, rental_of
from farcast.fleet.context import Fleet
from farcast.model.clouds import Budget, Consent, Plan, Rental, wait_after_refusal
from farcast.model.errors import FarcastError, InputError, NoCapacityError, UnreachableError
from farcast.model.events import Notice
from farcast.model.job import Job, Retry
from farcast.model.launch import Cluster

_IDLE_TIMEOUT = 600
_SPOT_RETRY = Retry(attempts=5, when=("preemption",))


class SharedConsent:
    """Asks once for `times` rentals that are arranged side by side, each from its own reading of stock and prices."""

    def __init__(self, yes: Consent, times: int) -> None:
        self.interruption: BaseException | None = None
        """What the question raised."""
        self.ceiling = yes.ceiling / times if isinstance(yes, Budget) else None
        self._yes = yes
        self._times = times
        self._agreed: float | None = None
        self._asking = threading.Lock()

    def __call__(self, plan: Plan) -> bool:
        with self._asking:
            if self._agreed is None:
                self._agreed = -1
                try:
                    if self._yes(replace(plan, times=self._times)) if callable(self._yes) else self._yes:
                        self._agreed = plan.most_hourly
                except BaseException as error:
                    self.interruption = error
            if 0 <= self._agreed < plan.most_hourly:
                raise UnreachableError("the machines that were agreed to are gone, and the others cost more")
            return self._agreed >= 0


def adapted(job: Job) -> Job:
    """A spot job that does not say how to retry is retried after a preemption."""
    roles = (job.ray.head, *job.ray.workers) if job.ray else ()
    spot = any(machine.spot for machine in (job.resources, *job.resources.any_of, *(one.resources for one in roles)))
    if spot and job.retry == Retry(wait_for_capacity=job.retry.wait_for_capacity):
        return replace(job, retry=replace(_SPOT_RETRY, wait_for_capacity=job.retry.wait_for_capacity))
    return job


def arrange(
    fleet: Fleet,
    job: Job,
    project: str,
    cluster: Cluster,
    yes: Consent,
    refusal: FarcastError | None,
    *,
    joinable: bool = False,
    runs_once: bool = False,
    waits: bool = True,
    dry_run: bool = False,
) -> Cluster:
    """Returns the cluster with running machines. `refusal` is why the user's own targets will not do.

    With `runs_once`, the job's `timeout` limits the machines' lifetime. In a sweep or a suite it limits only a part.
    Without `waits`, it raises NoCapacityError where it would wait for capacity.
    With `dry_run`, it asks for consent and rents nothing.
    """
    clouds = usable(fleet, job, cluster, refusal)
    from farcast.fleet import failover, launches, offers, reaping

    reaping.reap(fleet)
    name = f"{cluster.name[:100]}-{os.urandom(3).hex()[:5]}" if cluster.implicit else cluster.name
    with launches.renting_for(fleet, name):
        if (known := fleet.clusters.get(name)) and rental_of(known.target):  # Another launch may have come first.
            cluster = replace(cluster, target=known.target)
        if (rental := rental_of(cluster.target)) and _reuse(fleet, job, rental, yes, dry_run=dry_run):
            return cluster
        disk = _disk_name(fleet, job, project, cluster)
        try:
            plan, found = offers.rentable(fleet, _beside_disk(fleet, job, disk), cluster.target.name, clouds)
        except InputError as error:
            raise InputError(f"{refusal}\n{error}") if refusal else error from None
        asks_later = bool(job.retry.wait_for_capacity) and not waits
        if (most := getattr(yes, "ceiling", None)) and (affordable := [one for one in found if one.hourly <= most]):
            plan, found = replace(plan, offers=tuple(affordable)), affordable
        elif most and asks_later:
            raise NoCapacityError("only machines that cost more than was agreed to are to be had.")
        agree(plan, yes)
        if dry_run:
            return cluster
        request = Rental(
            id="",
            owner=accounts.owner(fleet),
            offer=found[0],
            cluster=name,
            project=project,
            named=not cluster.implicit or job.on_idle != "down",
            labels=job.labels,
            idle_timeout=_IDLE_TIMEOUT if job.idle_timeout is None else job.idle_timeout,
            on_idle=job.on_idle,
            confirmed=tuple(found),
            disk_name=disk,
            joinable=joinable,
            lifetime=_longest(job) if runs_once else None,
        )
        wait = None
        while True:
            try:
                return failover.rent(fleet, job, request)
            except UnreachableError as error:
                if asks_later:
                    raise NoCapacityError(str(error)) from None
                if (wait := wait_after_refusal(wait, job.retry.wait_for_capacity, now := time.time())) is None:
                    raise UnreachableError(f"{error}\nAllow more places, or set `retry.wait_for_capacity`.") from None
                fleet.listener(Notice(f"{error}\nAsking again in {wait.due - now:.0f}s"))
                launches.pause(fleet, name, wait.due - now)


def rent(fleet: Fleet, job: Job, request: Rental) -> Cluster:
    """Rents one of the offers in `request.confirmed`, to which the user has agreed before."""
    from farcast.fleet import failover, launches

    with launches.renting_for(fleet, request.cluster):
        return failover.rent(fleet, job, request)


def replacement(rental: Rental) -> Rental:
    """Returns the request for machines in place of a rental's own, after a preemption."""
    # Where a spot machine has just been taken away, the next will be too, so that offer comes last.
    offers = sorted(rental.confirmed, key=lambda offer: offer.spot and offer == rental.offer)
    if rental.disk:
        offers = [offer for offer in offers if offer.place == rental.offer.place]
    kept = ("owner", "offer", "cluster", "project", "named", "labels", "idle_timeout", "on_idle", "disk_name")
    same = {key: getattr(rental, key) for key in (*kept, "joinable", "lifetime")}
    return Rental(id="", confirmed=tuple(offers), **same)


def usable(fleet: Fleet, job: Job, cluster: Cluster, refusal: FarcastError | None) -> list[str]:
    wanted = accounts.meant_by(cluster.target.name, job.resources.clouds)
    if ready := [cloud for cloud in accounts.set_up(fleet) if cloud in wanted]:
        return ready
    if refusal:
        raise refusal
    lines = [f"{cloud} is not set up. {accounts.remedy(fleet, cloud)}" for cloud in wanted]
    raise InputError("\n".join([*lines, "Or choose a target of your own with `--on`."]))


def _reuse(fleet: Fleet, job: Job, name: str, yes: Consent, *, dry_run: bool) -> bool:
    """Gets an existing rental ready for the job. Returns False if its machines are gone."""
    from farcast.fleet.fitting import demands
    from farcast.fleet.machines import Machines

    machines = Machines(fleet, name)
    rental = machines.record
    if not rental.exists:
        return False
    demands(job, rental)
    if job.idle_timeout not in (None, rental.idle_timeout) or job.on_idle not in ("down", rental.on_idle):
        fleet.warn(f"`idle_timeout` and `on_idle` have no effect: {rental.cluster} keeps those that it was made with.")
    if rental.state == "stopped":
        agree(Plan(offers=(rental.offer,), restarts=rental.cluster), yes)
        if not dry_run:
            machines.start()
    return True


def agree(plan: Plan, yes: Consent) -> None:
    if not (yes(plan) if callable(yes) else yes):
        from farcast.planning.advice import describe

        raise InputError(f"this would rent {describe(plan.offers[0])}. Pass `yes=True` to agree to that.")


def _longest(job: Job) -> float | None:
    """The seconds that all attempts can take."""
    return job.retry.attempts * (job.timeout + job.grace + job.retry.delay) if job.timeout else None


def _disk_name(fleet: Fleet, job: Job, project: str, cluster: Cluster) -> str | None:
    if not any(machine.persistent_disk for machine in (job.resources, *job.resources.any_of)):
        return None
    whose = project if cluster.implicit else cluster.name
    return f"fc-{accounts.owner(fleet)}-disk-{zlib.crc32(whose.encode()):08x}"


def _beside_disk(fleet: Fleet, job: Job, disk: str | None) -> Job:
    """A disk that exists decides where the machine is."""
    earlier = [one for one in fleet.rentals.all() if one.disk and one.disk_name == disk] if disk else []
    if not earlier:
        return job
    offer = earlier[-1].offer
    fleet.listener(Notice(f"The persistent disk is at {offer.place}, so the machine has to be there."))
    place = {"clouds": (offer.target,), "regions": (offer.region,), "zones": (offer.zone,) if offer.zone else ()}
    others = tuple(replace(machine, **place) for machine in job.resources.any_of)
    return replace(job, resources=replace(job.resources, any_of=others, **place))
