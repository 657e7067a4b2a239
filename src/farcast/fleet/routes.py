"""The way to a rented node. When SSH fails, the cloud is asked whether the machine is gone or only stopped."""

import contextlib

from farcast.fleet.machines import Machines
from farcast.model.clouds import Rental
from farcast.model.errors import GoneError, UnreachableError
from farcast.providers.base import CloudError
from farcast.providers.boot import ROOT
from farcast.transport.channel import Link


class RentedRoute:
    root = ROOT

    def __init__(self, machines: Machines, rank: int, name: str) -> None:
        self.name = name
        self._machines = machines
        self._rank = rank
        self._ssh = machines.route(name)

    def is_gone(self, rental: Rental) -> bool:
        return rental.state in ("deleting", "ended") or self._rank in (-1, *rental.lost)

    def is_stopped(self) -> bool:
        return self._machines.can_stop and self._machines.has_stopped(self._rank)

    def open(self, program: str, *, may_prompt: bool) -> Link:
        """A command that waits for a job starts a machine that stopped with that job's results."""
        rental = self._machines.record
        if rental.state == "running" and not self.is_gone(rental):
            try:
                return self._ssh.open(program, may_prompt=False)
            except UnreachableError:
                with contextlib.suppress(CloudError):
                    rental = self._machines.refresh()
                if not (self.is_gone(rental) or self._machines.has_stopped(self._rank)):
                    raise
        if self.is_gone(rental):
            raise GoneError(f"{self.name} is gone")
        if not (may_prompt and rental.launches):
            job = rental.launches[0].partition("-")[0] if rental.launches else None
            advice = f"`farcast wait {job}` fetches its results" if job else f"Run `farcast start {rental.cluster}`"
            raise UnreachableError(f"{rental.cluster} is stopped. {advice}")
        self._machines.start()
        return self._ssh.open(program, may_prompt=False)

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        return self._ssh.shell(script, terminal=terminal)

    def hang_up(self) -> None:
        self._ssh.hang_up()
