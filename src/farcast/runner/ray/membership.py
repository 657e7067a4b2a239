"""The membership of a Ray job: the workers of the head's own launch, and those that come as jobs of their own.

The head cannot get a machine itself. It writes a request for one into the job's events, and a client submits a worker's
job.
"""

from __future__ import annotations

import threading
import time

from farcast.runner.protocol.outcomes import outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.gang.watch import Watch
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.record import Record

_MOST_FAILURES = 3
"""After this many workers in a row have never come up, no more are requested. Each may have cost money."""
_PAUSE_AFTER_FAILURE = 30


class Member:
    """One worker's entry in the membership."""

    def __init__(self, group: int, *, scaled: bool = False) -> None:
        self.group = group
        self.scaled = scaled
        """The autoscaler asked for this worker. It is not one of the minimum."""
        self.address = ""
        self.up = False
        self.was_up = False
        self.send: Callable[[dict[str, Any]], None] | None = None


class Membership:
    """The list of workers. To `links` it is rank 0, and a worker's number is its rank."""

    rank = 0

    def __init__(self, spec: Spec, attempt: int, address: str, watch: Watch, record: Record) -> None:
        assert spec["ray"] is not None
        self.address = address
        self.ready = False
        """The scripts have begun."""
        self._ray = spec["ray"]
        self._peers = spec["peers"]
        self._hosts = spec["hosts"]
        self._attempt = attempt
        self._watch = watch
        self._record = record
        self._lock = threading.RLock()
        self._members = {rank: Member(group) for rank, group in enumerate(self._ray["members"], 1)}
        self._last = len(self._members)
        self._greeting: dict[str, Any] | None = None
        self._replacements: list[tuple[float, int]] = []
        self._failures = 0
        self._closed = False

    def members(self) -> dict[int, Member]:
        with self._lock:
            return dict(self._members)

    def count_up(self) -> int:
        return sum(member.up for member in self.members().values())

    def request_worker(self, group: int, *, scaled: bool = False, replaces: int | None = None) -> None:
        with self._lock:
            if self._failures < _MOST_FAILURES:
                self._last += 1
                self._members[self._last] = Member(group, scaled=scaled)
                head = {"leader": self.address, "ports": self._peers["ports"], "timeout": self._peers["timeout"]}
                self._note("wanted", self._last, group=group, replaces=replaces, **head)

    def open(self, greeting: dict[str, Any]) -> None:
        """Tells the workers that Ray's head is up. `greeting` says where."""
        with self._lock:
            self._greeting = greeting
            self._send_all(greeting)

    def release(self, number: int) -> None:
        with self._lock:
            if member := self._members.pop(number, None):
                self._note("released", number)
                if member.send:
                    member.send({"end": True})

    def close(self) -> None:
        with self._lock:
            self._send_all({"end": True})
            self._closed = True

    def request_replacements(self) -> None:
        """Requests replacements for workers that never came up, once their pause is over."""
        with self._lock:
            while self._replacements and self._replacements[0][0] <= time.monotonic():
                self.request_worker(self._replacements.pop(0)[1])

    def absent(self) -> list[int]:
        return [] if self._closed else [self._last + 1]

    def linked(self, rank: int, send: Callable[[dict[str, Any]], None]) -> bool:
        with self._lock:
            member = None if self._closed else self._members.get(rank)
            if member is None or member.send:
                return False
            member.send = send
            if self._greeting:
                send(self._greeting)
        return True

    def received(self, rank: int, message: dict[str, Any]) -> None:
        with self._lock:
            if self._closed or (member := self._members.get(rank)) is None:
                return
            if "up" in message:
                member.address, member.up, member.was_up, self._failures = message["up"], True, True, 0
                self._note("joined", rank)
            elif "down" in message:
                member.up = False
                if not self._ray["elastic"]:
                    self._fail(rank, "node_failure", "Ray stopped there")
            else:
                self.lost(rank, message["left"])
        self._watch.wake()

    def lost(self, rank: int, how: str) -> None:
        with self._lock:
            if self._closed or (member := self._members.pop(rank, None)) is None:
                return
            self._note("lost", rank)
            if not (self._ray["elastic"] and self.ready):
                if rank >= len(self._hosts):  # The gang reports on its own ranks, in more detail.
                    self._fail(rank, "node_failure" if member.was_up else "infrastructure", how)
                return
            if not member.was_up:
                self._failures += 1
            if self._failures >= _MOST_FAILURES:
                how += f". After {_MOST_FAILURES} such in a row, no more are asked for"
            name = self._hosts[rank] if rank < len(self._hosts) else member.address or rank
            self._record.notice(f"lost the Ray worker {name}: {how}")
            if member.was_up and not member.scaled:
                self.request_worker(member.group, replaces=rank)
            elif not member.scaled:
                self._replacements.append((time.monotonic() + _PAUSE_AFTER_FAILURE, member.group))

    def _fail(self, number: int, cause: str, how: str) -> None:
        is_member = number < len(self._hosts)
        self._watch.gang.fail(
            outcome(cause, how, number) if is_member else outcome(cause, f"Ray worker {number}: {how}")
        )
        self._watch.wake()

    def _note(self, what: str, number: int, **details: object) -> None:
        if not self._closed:
            self._record.event("ray", what=what, worker=number, attempt=self._attempt, **details)

    def _send_all(self, message: dict[str, Any]) -> None:
        for member in self._members.values():
            if member.send:
                member.send(message)
