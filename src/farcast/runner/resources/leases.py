"""A host's queue: which jobs hold its GPUs, CPUs and memory, and which wait for them.

Tickets are ordered by a priority that is the same on every host. A job may go when it fits into what is left after
every earlier ticket has had its share, so a small job never delays a large one, and the oldest job is first everywhere.
"""

from __future__ import annotations

import contextlib
import os

from farcast.runner.protocol import FORMAT
from farcast.runner.resources import recovery
from farcast.runner.resources.machine import capacity
from farcast.runner.shared.files import Lock, private_folder
from farcast.runner.storage.root import NodeError, read_json, refuse_newer, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.machine import Ticket
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import Root


_ROUNDING = 1e-6
_MOST_NAMED = 4


def plan(tickets: list[Ticket], room: dict[str, float]) -> dict[str, list[int] | str]:
    """For each waiting ticket: the GPUs that it could take now, or what it waits for."""
    room = dict(room)
    taken: set[int] = set()
    claims: dict[str, set[str]] = {}
    answers: dict[str, list[int] | str] = {}
    for ticket in sorted(tickets, key=_order):
        share = ticket["held"]
        if share is None:
            share = [index for index in ticket["eligible"] if index not in taken][: ticket["gpus"]]
            answers[ticket["folder"]] = _obstacle(ticket, share, room, claims) or share
        taken.update(share)
        room["cpus"] -= ticket["cpus"]
        room["memory"] -= ticket["memory"]
        for path, snapshot in ticket["claims"].items():
            claims.setdefault(path, set()).add(snapshot)
    return answers


def _obstacle(ticket: Ticket, share: list[int], room: dict[str, float], claims: dict[str, set[str]]) -> str | None:
    if len(share) < ticket["gpus"]:
        return f"waiting for {ticket['gpus']} GPU{'s' if ticket['gpus'] > 1 else ''}"
    if ticket["cpus"] and ticket["cpus"] > room["cpus"] + _ROUNDING:
        return f"waiting for {ticket['cpus']:g} CPUs"
    if ticket["memory"] and ticket["memory"] > room["memory"] + _ROUNDING:
        return f"waiting for {ticket['memory']:.3g} GB of memory"
    for path, snapshot in ticket["claims"].items():
        if claims.get(path, set()) - {snapshot}:
            return f"waiting for another job that has a different input or its output at {path}"
    return None


def _behind(tickets: list[Ticket], folder: str, obstacle: str) -> str:
    """Names the jobs that hold what this one lacks, and then those that get it first."""
    own = next(ticket for ticket in tickets if ticket["folder"] == folder)

    def is_rival(other: Ticket) -> bool:
        if "another job" in obstacle:
            return any(other["claims"].get(path, content) != content for path, content in own["claims"].items())
        if "GPU" in obstacle:
            return bool(other["gpus"]) and not set(other["held"] or other["eligible"]).isdisjoint(own["eligible"])
        return bool(other["cpus" if "CPU" in obstacle else "memory"])

    ordered = sorted(tickets, key=_order)
    rivals = [other["folder"].partition("-")[0] for other in ordered[: ordered.index(own)] if is_rival(other)]
    jobs = [job for job in dict.fromkeys(rivals) if job != folder.partition("-")[0]]
    more = " and others" if len(jobs) > _MOST_NAMED else ""
    return f"behind job{'s' if len(jobs) > 1 else ''} {', '.join(jobs[:_MOST_NAMED])}{more}, " if jobs else ""


def _order(ticket: Ticket) -> tuple[bool, int, str]:
    return ticket["held"] is None, ticket["priority"], ticket["folder"]


class Queue:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._path = root.host_file("queue.json")
        self._lock = Lock(root.host_file("queue.lock"))

    def tickets(self) -> list[Ticket]:
        if (stored := read_json(self._path)) is None:
            return self._recovered()
        refuse_newer(stored, self._path)
        return list(stored["tickets"])

    def join(self, folder: str, spec: Spec) -> None:
        room, ticket = capacity(), recovery.ticket_of(folder, spec)
        # However the machine has shrunk since the client looked, a ticket must be able to reach the front.
        ticket["cpus"], ticket["memory"] = min(ticket["cpus"], room["cpus"]), min(ticket["memory"], room["memory"])
        with self._lock:
            self._save([*(other for other in self.tickets() if other["folder"] != folder), ticket])

    def obstacle(self, folder: str) -> str | None:
        """What the job waits for and who has that, or None if it could go now."""
        answer = plan(tickets := self.tickets(), capacity()).get(folder)
        return _behind(tickets, folder, answer) + answer if isinstance(answer, str) else None

    def take(self, folder: str) -> list[int] | None:
        """Leases the job's share if nothing ahead of it in the queue needs that, and returns its GPUs."""
        with self._lock:
            tickets = self.tickets()
            answers = plan(tickets, capacity())
            ticket = next((ticket for ticket in tickets if ticket["folder"] == folder), None)
            if ticket is None:
                raise NodeError(f"this job is no longer in {self._path}. Was the file deleted?")
            share = answers[folder]
            if isinstance(share, str):
                return None
            held = ticket["held"] = share if len(answers) > 1 else _best_share(ticket, tickets)
            self._save(tickets)
            return held

    def give_back(self, folder: str) -> None:
        self._change(lambda tickets: [{**t, "held": None} if t["folder"] == folder else t for t in tickets])

    def leave(self, folder: str) -> None:
        self._change(lambda tickets: [ticket for ticket in tickets if ticket["folder"] != folder])

    def reserve_ports(self, folder: str, count: int, lowest: int, highest: int) -> list[int]:
        """Reserves ports that nothing listens on, and that no job on this host was given."""
        with self._lock:
            tickets = self.tickets()
            given, ports = {port for ticket in tickets for port in ticket["ports"]}, []
            for _ in range(count):
                ports.append(_free_port(lowest, highest, given))
                given.add(ports[-1])
            self._save([{**t, "ports": t["ports"] + ports} if t["folder"] == folder else t for t in tickets])
        return ports

    def release_ports(self, folder: str, ports: list[int]) -> None:
        with self._lock:
            kept: list[Ticket] = [
                {**t, "ports": [p for p in t["ports"] if t["folder"] != folder or p not in ports]}
                for t in self.tickets()
            ]
            self._save(kept)

    def _recovered(self) -> list[Ticket]:
        """The queue is new, or has been purged under its jobs."""
        if self._lock.descriptor < 0:
            with contextlib.suppress(OSError):
                private_folder(os.path.dirname(self._path))
                with self._lock:
                    return self.tickets()
        recovery.end_orphans(self._root)
        tickets = list(recovery.tickets(self._root))
        if self._lock.descriptor >= 0:
            with contextlib.suppress(OSError):  # A disk that is full or read-only can still be read.
                self._save(tickets)
        return tickets

    def _change(self, change: Callable[[list[Ticket]], list[Ticket]]) -> None:
        with self._lock:
            tickets = change(self.tickets())
            self._save(tickets)
        for folder, answer in plan(tickets, capacity()).items():
            if not isinstance(answer, str):
                self._root.job(folder).nudge()

    def _save(self, tickets: list[Ticket]) -> None:
        write_json(self._path, {"format": FORMAT, "tickets": tickets})


def _best_share(ticket: Ticket, tickets: list[Ticket]) -> list[int]:
    held = {index for other in tickets for index in other["held"] or ()}
    free = [index for index in ticket["eligible"] if index not in held]
    if 0 < ticket["gpus"] < len(free):
        from farcast.runner.resources.gpus import least_used_first

        free = least_used_first(free)
    return sorted(free[: ticket["gpus"]])


def _free_port(lowest: int, highest: int, reserved: set[int]) -> int:
    import _socket  # `socket` would add a tenth to the runner's start-up.

    count = highest - lowest + 1
    start = int.from_bytes(os.urandom(4), "big")
    for step in range(count):
        port = lowest + (start + step) % count
        if port not in reserved:
            probe = _socket.socket()
            try:
                probe.bind(("", port))
            except OSError:
                continue
            finally:
                probe.close()
            return port
    raise NodeError(f"no port from {lowest} to {highest} is free. Widen the target's `ports`.")
