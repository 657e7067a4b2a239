"""The part of the client that concerns prices and rented machines."""

import os
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal

from farcast.fleet import has_rentals
from farcast.lifecycle.context import Context
from farcast.model.status import ClusterStatus

if TYPE_CHECKING:
    from farcast.api.client import Source
    from farcast.model.clouds import CloudSearch, Consent, DailySpend, GpuPrice, Plan, Spend, Stray

_SHOWN = 10


class Clouds:
    _context: Context

    def plan(
        self,
        job: "Source" = ".",
        overrides: Sequence[str] = (),
        *,
        on: str | None = None,
        everything: bool = False,
        refresh: bool = False,
        format: str | None = None,
    ) -> "Plan":
        """Where the job could run, best first. Raises InputError, with what to relax, if there is no such place."""
        from farcast.api.sources import read
        from farcast.lifecycle.plans import plan

        found, _, _ = read(job, overrides, ["true"], format, self._context, bare_without_file=True)
        return plan(self._context, self._context.fleet, found, on, most=None if everything else _SHOWN, refresh=refresh)

    def gpus(
        self, name: str | None = None, *, clouds: Sequence[str] = (), regions: Sequence[str] = (), refresh: bool = False
    ) -> "tuple[list[GpuPrice], dict[str, float]]":
        """Each cloud's lowest price for each accelerator, and when each cloud's prices were fetched."""
        from farcast.fleet.offers import gpus

        return gpus(self._context.fleet, name, clouds, regions, refresh=refresh)

    def cost(
        self, by: Literal["job", "cluster", "project"] = "cluster", since: float | None = None, *, refresh: bool = True
    ) -> "list[Spend]":
        """Estimates, dearest first. With `since`, only of machines that existed within so many seconds."""
        from farcast.fleet.spending import report

        if refresh and has_rentals(self._context.home.path):
            from farcast.fleet.reaping import reap

            reap(self._context.fleet)
        return report(self._context.fleet, by, 0 if since is None else time.time() - since)

    def daily_cost(self, days: int = 30) -> "list[DailySpend]":
        """Estimates for today and the days before, by this machine's calendar. It asks no cloud."""
        from farcast.fleet.spending import daily

        return daily(self._context.fleet, days)

    def stop(self, cluster: str) -> None:
        """Stops its rented machines, and keeps their disks."""
        from farcast.lifecycle.clusters import stop

        stop(self._context, cluster)

    def start(self, cluster: str, *, yes: "Consent" = False) -> None:
        from farcast.fleet.power import start

        start(self._context.fleet, cluster, yes)

    def strays(self, *, force: bool = False, disks: bool = False) -> "tuple[list[Stray], dict[str, str]]":
        """What the clouds have of this user's that no cluster accounts for: what may go, and why the rest stays.

        `force` includes machines that may hold outputs, and `disks` the persistent disks.
        """
        found = self.search_clouds(force=force, disks=disks)
        for place, why in found.unread.items():
            self._context.warn(f"{place} could not be searched: {why}")
        return list(found.doomed), found.kept

    def search_clouds(self, *, force: bool = False, disks: bool = False) -> "CloudSearch":
        """As `strays`, but it also returns the clouds and regions that could not be read."""
        from farcast.fleet.reaping import search

        return search(self._context.fleet, force=force, disks=disks)

    def delete_strays(self, strays: "Collection[Stray]") -> None:
        from farcast.fleet.reaping import remove

        remove(self._context.fleet, strays)

    def _has_rented(self) -> bool:
        return os.path.isdir(os.path.join(self._context.home.path, "rentals"))

    def _with_power(self, clusters: list[ClusterStatus]) -> list[ClusterStatus]:
        from farcast.fleet.power import with_state

        jobs = self._context.jobs.open()
        return [
            with_state(self._context.fleet, cluster, [job.ended or 0 for job in jobs if job.cluster == cluster.name])
            for cluster in clusters
        ]
