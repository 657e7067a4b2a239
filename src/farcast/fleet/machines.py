"""One rental's machines: what the cloud says of them, and making, stopping, starting and deleting them."""

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING

from farcast.fleet import access, launches
from farcast.fleet.context import Fleet
from farcast.model.backoff import Backoff
from farcast.model.clouds import Rental, Stray
from farcast.model.errors import FarcastError, GoneError, InputError, UnreachableError
from farcast.model.events import Notice
from farcast.model.units import format_duration
from farcast.providers.base import CloudError, Expiring, Node, State, Stopping, until
from farcast.providers.boot import ROOT
from farcast.runner.shared.files import Lock
from farcast.transport.agent import AgentClient
from farcast.transport.parallel import do_each

if TYPE_CHECKING:
    from farcast.transport.ssh import SshRoute

_TAKEN_AWAY = "a machine was taken away while it started"
_LOOK_AGAIN = 15
"""Seconds after which the cloud is asked whether a machine that does not answer is still there."""
_LISTED_WITHIN = 60
"""Seconds that a cloud may take to list a machine that it has just accepted."""


class Machines:
    def __init__(self, fleet: Fleet, rental: str) -> None:
        self.id = rental
        self._fleet = fleet
        self._rentals = fleet.rentals
        self.provider = fleet.provider(self.record.offer.target)

    @property
    def record(self) -> Rental:
        if (rental := self._rentals.get(self.id)) is None:
            raise GoneError(f"there is no record of the machines {self.id}. `farcast gc` looks for them")
        return rental

    @property
    def can_stop(self) -> bool:
        rental = self.record
        able = self.provider.traits.can_stop(rental.offer, rental.machine.persistent_disk)
        return able and isinstance(self.provider, Stopping)

    def note(self, **changes: object) -> Rental:
        return self._rentals.change(self.id, lambda _: changes)

    def lock(self) -> Lock:
        """Held while its power or its launches change."""
        return Lock(self._fleet.home.file("locks", self.id))

    def route(self, host: str) -> "SshRoute":
        from farcast.transport.ssh import SshRoute

        return SshRoute(host, ROOT, access.config(self._fleet, self.id), None, alone=False)

    def routes(self) -> "list[SshRoute]":
        rental = self.record
        return [self.route(host) for rank, host in enumerate(rental.hosts) if rank not in rental.lost]

    def find_addresses(self) -> None:
        """Makes the machines reachable that a controller has rented. It changes nothing at the cloud."""
        if not os.path.exists(access.config(self._fleet, self.id)):
            nodes = self.provider.nodes(rental := self.record)
            if nodes and all(node.address for node in nodes):
                access.write_config(self._fleet, rental, self.provider.login, nodes)

    def create(self) -> None:
        """Returns once every node can be logged in to."""
        rental = self.note(account=self.provider.account())
        if rental.disk_name:
            disk, is_new = self.provider.provide_disk(rental)
            rental = self.note(disk=disk, disk_is_new=is_new)
        boot = access.prepare(self._fleet, rental, self.provider, can_stop=self.can_stop)
        began = time.time()
        self.note(unlisted=True)
        try:
            self.provider.create(rental, boot)
        except (CloudError, InputError) as error:
            self.note(unlisted=isinstance(error, CloudError) and not error.is_definite)
            raise
        self.note(periods=((began, None),))
        self._await_logins()
        if isinstance(self.provider, Expiring):
            self.provider.lift_boot_expiry(rental)

    def refresh(self) -> Rental:
        """Brings the record up to what the cloud says, and deletes what is left of machines that are gone."""
        with self.lock():
            rental = self.record
            if not rental.exists:
                return rental
            listed = self.provider.nodes(rental)
            # Some clouds show a preempted machine as stopped.
            nodes = [node for node in listed if node.state != "stopped" or self.can_stop]
            if not nodes:
                return self._delete(by_itself=True)
            account, lost = rental.account, set(range(rental.offer.nodes)) - {node.rank for node in nodes}
            with contextlib.suppress(FarcastError):
                account = self.provider.account()  # A new key of the same account has another name.
            self.note(account=account, lost=tuple(sorted(lost)))
            if all(node.state in ("stopped", "stopping") for node in nodes):
                if rental.state == "running" and isinstance(self.provider, Stopping):
                    self.provider.stop(rental)  # Switched off is not yet free of charge everywhere.
                return self._rest("stopped", by_itself=True)
            if all(node.state == "running" for node in nodes):
                access.write_config(self._fleet, rental, self.provider.login, nodes)
                self._resume()
            return self.record

    def has_stopped(self, rank: int) -> bool:
        return any(node.rank == rank and node.state.startswith("stop") for node in self.provider.nodes(self.record))

    def await_own_end(self, timeout: float) -> State | None:
        """Only watches. Returns None once the cloud lists no machine, and otherwise the state that one stays in."""
        rental, began, stopped, pauses = self.record, time.monotonic(), None, Backoff(0.5, 5).pauses()
        while nodes := self.provider.nodes(rental):
            now, state = time.monotonic(), nodes[0].state
            stopped = (stopped or now) if state == "stopped" else None  # Some pass through that state on their way out.
            if now - began > timeout or now - (stopped or now) > _LISTED_WITHIN:
                return state
            time.sleep(next(pauses))
        return None

    def stop(self) -> None:
        with self.lock():
            rental = self.record
            if not (self.can_stop and isinstance(self.provider, Stopping)):
                raise InputError(
                    f"{rental.offer.target} cannot stop the {'spot ' * rental.offer.spot}machines of {rental.cluster}. "
                    f"`farcast down {rental.cluster}` deletes them."
                )
            self._require_account(rental)
            self.provider.stop(rental)
            self._rest("stopped")
            self._hang_up()

    def start(self) -> None:
        with self.lock():
            rental = self.record
            until(lambda: all(node.state != "stopping" for node in self.provider.nodes(rental)), "them to stop")
            if not (nodes := self.provider.nodes(rental)):  # A preempted machine stops on its way out.
                self._delete(by_itself=True)
                raise GoneError(f"the machines of {rental.cluster} are gone")
            stopped = any(node.state == "stopped" for node in nodes)
            if stopped and isinstance(self.provider, Stopping):
                self._fleet.listener(Notice(f"Starting the machines of {rental.cluster}"))
                self._hang_up()
                self.provider.start(rental)
            self._resume()
            self.note(idle_since=time.time())
            self._await_logins()

    def claim_teardown(self) -> bool:
        """Returns True, once, if these machines go with their last use and so have yet to run its `teardown`."""
        with self.lock():
            rental = self.record
            is_due = rental.state == "running" and not (rental.named or rental.torn_down or rental.lost)
            return is_due and self.note(torn_down=True).torn_down

    def delete(self) -> Rental:
        with self.lock():
            return self._delete()

    def _delete(self, *, by_itself: bool = False) -> Rental:
        """The intent is stored first, so a later command finishes it."""
        if (rental := self.record).state == "ended":
            return rental
        if by_itself:  # Then there is no intent to store, unless it is true that they are gone.
            self._require_account(rental)
        self.note(state="deleting")
        if not by_itself:
            self._require_account(rental)
        self._hang_up()
        done = self.provider.delete(rental)
        rental = self._rest("deleting", by_itself=by_itself)
        ended = rental.ended or (rental.periods[-1][1] if by_itself and rental.periods else None) or time.time()
        self.note(ended=ended)
        if rental.unlisted and 0 <= time.time() - ended < _LISTED_WITHIN:
            done = False  # A machine that the cloud does not list yet is left for a later command to find.
        access.forget(self._fleet, self.id)
        if done and rental.disk and rental.disk_is_new and not rental.used:  # It never held anything.
            offer = rental.offer
            self.provider.delete_disk(Stray(cloud=offer.target, id=rental.disk, region=offer.region, zone=offer.zone))
            self.note(disk=None)
        return self.note(state="ended") if done else self.record

    def _require_account(self, rental: Rental) -> None:
        """Any other would say that the machines are gone, or that it has deleted them. A new key still sees them."""
        if rental.account and rental.account != self.provider.account() and not self.provider.nodes(rental):
            record = self._fleet.home.file("rentals", f"{rental.id}.json")
            raise CloudError(
                f"{rental.cluster} was rented with {rental.account}, but the credentials are now for "
                f"{self.provider.account()}. Switch back, or if its machines are gone, delete {record}",
                "cloud",
            )

    def _rest(self, state: str, *, by_itself: bool = False) -> Rental:
        def closed(rental: Rental) -> dict[str, object]:
            end = time.time()
            if by_itself and rental.idle_since and not rental.launches and rental.on_idle != "keep":
                end = min(end, rental.idle_since + rental.idle_timeout)
            return {"state": state, "periods": tuple((a, b or max(a, end)) for a, b in rental.periods)}

        return self._rentals.change(self.id, closed)

    def _resume(self) -> None:
        if (rental := self.record).state == "stopped":
            self.note(state="running", periods=(*rental.periods, (time.time(), None)))

    def _hang_up(self) -> None:
        if os.path.exists(access.config(self._fleet, self.id)):
            do_each(lambda host: self.route(host).hang_up(), self.record.hosts)

    def _await_logins(self) -> None:
        rental, began, most = self.record, time.monotonic(), 0
        expected, timeout = rental.offer.nodes - len(rental.lost), self.provider.traits.boot_timeout

        def running() -> list[Node] | None:
            nonlocal most
            launches.require_wanted(self._fleet, rental.cluster)
            nodes = self.provider.nodes(rental)
            most = max(most, len(nodes))
            if len(nodes) < (expected if time.monotonic() - began > _LISTED_WITHIN else most):
                raise CloudError(_TAKEN_AWAY, "zone")
            if len(nodes) >= expected and self.record.unlisted:
                self.note(unlisted=False)
            if rental.state == "creating" and any(node.state == "stopped" for node in nodes):
                raise CloudError("a machine failed to start. Check its image", "zone")
            if time.monotonic() - began > timeout and any(node.state != "running" for node in nodes):
                raise CloudError(f"a machine was still starting after {format_duration(timeout)}", "zone")
            ready = len(nodes) >= expected and all(node.state == "running" and node.address for node in nodes)
            return sorted(nodes, key=lambda node: node.rank) if ready else None

        nodes, complaint = until(running, "the machines to start", timeout + _LOOK_AGAIN), ""
        looking, looked = threading.Lock(), time.monotonic()
        access.write_config(self._fleet, rental, self.provider.login, nodes)
        self.note(addresses=tuple(node.private_address or node.address for node in nodes))

        def answers(host: str) -> bool:
            nonlocal complaint, looked
            launches.require_wanted(self._fleet, rental.cluster)
            try:
                AgentClient(self._fleet.sessions(), self.route(host), may_prompt=False).ping()
            except UnreachableError as error:
                complaint = str(error)
                with looking, contextlib.suppress(UnreachableError):
                    if time.monotonic() - looked > _LOOK_AGAIN:
                        if running() is None:
                            raise CloudError(_TAKEN_AWAY, "zone") from None
                        looked = time.monotonic()
                return False
            return True

        try:
            hosts = [rental.hosts[node.rank] for node in nodes]
            do_each(lambda host: until(lambda: answers(host), "SSH", 600, longest_pause=0.5), hosts)
        except UnreachableError as error:
            raise CloudError(f"{error}: {complaint}", "region") from None
