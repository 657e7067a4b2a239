"""Runs jobs on a rental as on any SSH hosts, and gives the machines back when their results are safe."""

import contextlib
import time
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from farcast.fleet import launches, rental_of, renting, spending
from farcast.fleet.context import Fleet
from farcast.fleet.fitting import demands
from farcast.fleet.machines import Machines
from farcast.fleet.routes import RentedRoute
from farcast.model import layout
from farcast.model.clouds import Rental
from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.model.job import Job, is_url
from farcast.model.launch import Cluster, Launch, NodeReport, RankPlacement, Target
from farcast.model.resources import Machine
from farcast.model.submission import Submission
from farcast.providers.base import Guarding
from farcast.runner.protocol.events import Ended
from farcast.schedulers.base import SchedulerContext, TrialWorkerRequest
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.schedulers.hosts import SshScheduler
from farcast.store.store import Store
from farcast.transport.channel import Route

_SURELY_WATCHED = 180
"""Seconds. A follower notes its contact only now and then, and takes a while to find a machine gone."""
_NOT_EVERYWHERE = {"disk_tier", "reservation", "tpu_runtime", "cloud_options", "shared_memory"}
_HONOURED = frozenset(
    {"priority", "setup_as_root", "idle_timeout", "on_idle", "max_cost", "resources.any_of", "resources.ordered"}
    | {f"resources.{name}" for name in Machine.__struct_fields__ if name not in _NOT_EVERYWHERE}
)


class CloudScheduler(WithTransientNodes, SshScheduler):
    keeps_files = cluster_is_free = has_host_pool = False

    def __init__(self, target: Target, context: SchedulerContext, fleet: Fleet, store: Store) -> None:
        if (name := rental_of(target)) is None:
            raise InputError(f"Farcast starts jobs at {target.name} itself. `farcast plan` shows where.")
        self.machines = Machines(fleet, name)
        self.honours = _HONOURED | self.machines.provider.honours  # type: ignore[misc]
        rental = self.machines.record
        private = rental.addresses if len(rental.addresses) == len(rental.hosts) else [None] * len(rental.hosts)
        hosts = [{"host": host, "address": address} for host, address in zip(rental.hosts, private, strict=True)]
        super().__init__(replace(target, settings={"hosts": hosts}), context)
        self.target = target
        self._fleet = fleet
        self._store = store
        self._routes = {host: RentedRoute(self.machines, rank, host) for rank, host in enumerate(rental.hosts)}

    def route(self, host: str) -> Route:
        return self._routes.get(host) or RentedRoute(self.machines, -1, host)

    def pin(self, job: Job) -> Target:
        """After a preemption: other machines, from among those that the user confirmed."""
        rental = self.machines.record
        if rental.exists and not (rental.lost and not rental.launches):
            return self.target
        self.machines.delete()
        if rental.uses:
            spending.seconds_left(self._fleet, job, list(rental.uses)[-1], rental)
        return renting.rent(self._fleet, job, renting.replacement(rental)).target

    def place(
        self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]
    ) -> tuple[RankPlacement, ...]:
        try:
            return super().place(demands(job, self.machines.record), replace(cluster, hosts=()), snapshots, avoid)
        except BaseException:
            self.abort_placement()
            raise

    def place_trial_workers(
        self, job: Job, cluster: Cluster, request: TrialWorkerRequest
    ) -> list[tuple[RankPlacement, ...]]:
        return super().place_trial_workers(demands(job, self.machines.record), replace(cluster, hosts=()), request)

    def start(self, launch: Launch, submission: Submission, secrets: dict[str, str]) -> Launch:
        try:
            with self.machines.lock():
                rental = self.machines.record
                rental = self.machines.note(
                    used=True,
                    launches=tuple({*rental.launches, launch.folder(0)}),
                    uses={launch.job: (time.time(), None)} | rental.uses,
                )
                self._guard(rental)
            job = spending.within_budget(self._fleet, _own_share(submission, rental), launch.job, rental)
            launch = super().start(launch, replace(submission, job=job), secrets)
        except BaseException as error:
            if not isinstance(error, UnreachableError | OSError):  # After those, a later command goes on.
                self.abort_placement()
            raise
        launches.claim(self._fleet, self.machines.id)
        if not self.machines.can_stop:  # Its node then says so if nobody comes for the outputs.
            route = self.route(launch.placements[0].host)
            self.scheduler_context.agent(route).attend(folder=launch.folder(0), present=True)
        return launch

    def observe(self, launches: Sequence[Launch], *, seconds: float | None, may_prompt: bool) -> list[list[NodeReport]]:
        observed = super().observe(launches, seconds=seconds, may_prompt=may_prompt)
        rental = self.machines.record
        silent = any(report.unreachable for reports in observed for report in reports)
        if silent and seconds is not None and rental.state == "running":  # SSH takes longer than that to give up.
            with contextlib.suppress(FarcastError):
                rental = self.machines.refresh()
            if rental.state == "stopped":
                observed = super().observe(launches, seconds=seconds, may_prompt=False)
        return [
            self._with_the_gone(launch, reports, rental, is_quick=seconds is not None)
            for launch, reports in zip(launches, observed, strict=True)
        ]

    def is_stopped(self, launch: Launch, rank: int) -> bool:
        return self._routes[launch.placements[rank].host].is_stopped()

    def abort_placement(self) -> None:
        """Machines that this command has just rented go again if their first job does not reach them."""
        if self.machines.id in self._fleet.unclaimed:
            try:
                if len(self.machines.record.uses) <= 1:  # Otherwise another launch has come to the same cluster.
                    launches.forget_unused(self._fleet, self.machines.delete())
            except FarcastError as error:
                self._fleet.warn(f"the machines could not be deleted, and the next command tries again: {error}")
            launches.claim(self._fleet, self.machines.id)

    def release_launch(self, launch: Launch) -> None:
        rental = self.machines.record
        status = self._store.jobs.get(launch.job)
        for route, ranks in self.ranks_by_route(launch).items() if rental.named else ():
            if not self._routes[route.name].is_gone(rental) and rental.state == "running":
                for rank in ranks:
                    self.scheduler_context.agent(route, may_prompt=False).delivered(folder=launch.folder(rank))
        with self.machines.lock():
            rental = self.machines.record
            rental = self.machines.note(
                launches=tuple(folder for folder in rental.launches if folder != launch.folder(0)),
                idle_since=time.time(),
                **spending.corrections(rental, status.id, status.ended),
            )
            if rental.named and rental.exists:
                self._guard(rental)
        if not (rental.named or rental.launches):
            self.machines.delete()
            if not status.active:
                self._store.clusters.remove(launch.cluster)

    def shell(self, launch: Launch, rank: int, script: str, *, terminal: bool) -> list[str]:
        if self._routes[launch.placements[rank].host].is_gone(self.machines.record):
            raise InputError(f"the machines of {launch.job} are gone. With `-c NAME`, a job's machines stay after it.")
        return super().shell(launch, rank, script, terminal=terminal)

    def delete_cluster(self, cluster: Cluster) -> None:
        self.machines.delete()

    def _with_the_gone(
        self, launch: Launch, reports: list[NodeReport], rental: Rental, *, is_quick: bool
    ) -> list[NodeReport]:
        """A machine also goes when its part is done, so one that is slow to answer may know of a better end."""
        gone = [
            bool(one.unreachable) and self._routes[placement.host].is_gone(rental)
            for one, placement in zip(reports, launch.placements, strict=True)
        ]
        if is_quick and not all(gone) and all(report.unreachable for report in reports):
            return [reports[gone.index(False)]] * len(reports)
        return [
            NodeReport([self._ending(launch, rental, rank)]) if gone[rank] else report
            for rank, report in enumerate(reports)
        ]

    def _ending(self, launch: Launch, rental: Rental, rank: int) -> Ended:
        """Returns the ending of a rank whose machine is gone."""
        cause, message = "lost", "it was deleted"
        if rental.offer.spot and self._may_have_finished(launch, rental):
            message = "its spot machine is gone, and the job may have finished before. `farcast rerun` runs it again"
            cause = "infrastructure"  # Nothing retries this.
        elif rental.offer.spot:
            cause, message = "preemption", f"{rental.offer.target} took the spot machine back"
        when = rental.ended or time.time()
        return Ended(event="ended", cause=cause, message=message, exit_code=None, node=rank, files=0, time=when)

    def _may_have_finished(self, launch: Launch, rental: Rental) -> bool:
        """An idle machine that cannot stop deletes itself unless it holds outputs, and then looks preempted."""
        if self.machines.can_stop or rental.on_idle == "keep" or launch.released:  # The last: judged before.
            return False
        outputs = self._store.jobs.submission(launch.job).job.outputs.values()
        if any(output.restore or not is_url(output.to) for output in outputs):
            return False  # It goes on from its checkpoint, or has results that are lost either way.
        unwatched = time.time() - (self._store.jobs.get(launch.job).last_contact or 0)
        return unwatched > max(rental.idle_timeout, _SURELY_WATCHED)

    def _guard(self, rental: Rental) -> None:
        if isinstance(provider := self.machines.provider, Guarding):
            provider.guard(rental, keep=bool(rental.launches) or rental.on_idle != "down")


def _own_share(submission: Submission, rental: Rental) -> Job:
    """Returns the job with the budget that is left for its own machines if Ray has the most workers all the time."""
    job = submission.job
    if job.max_cost is None or not submission.worker_offers:
        return job
    dearest = [max((offer.hourly for offer in offers), default=0) for offers in submission.worker_offers]
    others = sum(count * price for count, price in zip(layout.rented_singly(job), dearest, strict=True))
    return replace(job, max_cost=job.max_cost * rental.offer.hourly / (rental.offer.hourly + others))
