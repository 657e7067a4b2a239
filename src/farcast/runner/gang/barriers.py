"""What the runners of one job agree on: barriers, and the first thing that went wrong. Rank 0 has the last word."""

from __future__ import annotations

import threading
import time

from farcast.runner.protocol.outcomes import outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.protocol.spec import Outcome


class Gang:
    """The state of a gang. `links` carries its messages, and a job of one node is a gang without links."""

    def __init__(self, rank: int, size: int, attempt: int, wake: Callable[[], None]) -> None:
        self.rank = rank
        self.size = size
        self.address = "127.0.0.1"
        """This node's address, as the others reach it."""
        self.tolerates_lost_nodes = False
        """On rank 0, this lets the attempt go on when another node is lost."""
        self.on_task: Callable[[dict[str, Any]], None] | None = None
        """Takes the messages about the tasks that the first node's script starts. It must not block."""
        self.last_active = time.monotonic()
        """On rank 0: when any node last called `note_activity`."""
        self._attempt = attempt
        self._wake = wake
        self._lock = threading.RLock()
        self._links: dict[int, Callable[[dict[str, Any]], None]] = {}
        self._gone: dict[int, Outcome] = {}
        self._verdicts: dict[int, Outcome] = {}
        self._arrivals: dict[str, dict[int, Any]] = {}
        self._passed: dict[str, dict[str, Any]] = {}

    def absent(self) -> list[int]:
        """The ranks that this node should have a link to and has not had one."""
        return [rank for rank in ([0] if self.rank else range(1, self.size)) if rank not in self._links]

    def begin(self, attempt: int) -> None:
        with self._lock:
            self._attempt, self.tolerates_lost_nodes = attempt, False
            for failure in self._gone.values():
                self.fail(failure)

    def verdict(self) -> Outcome | None:
        """Why the current attempt has to stop, if it has to."""
        return self._verdicts.get(self._attempt)

    def fail(self, failure: Outcome) -> None:
        with self._lock:
            self._failed(self._attempt, failure)

    def note_activity(self) -> None:
        """Tells rank 0 that the job is at work on this node."""
        with self._lock:
            self.last_active = time.monotonic()
            if self.rank:
                self._send({"stirred": True})

    def arrive(self, barrier: str, value: object) -> None:
        with self._lock:
            message = {"arrived": barrier, "attempt": self._attempt, "value": value}
            if self.rank:
                self._send(message)
            else:
                self.received(0, message)

    def passed(self, barrier: str) -> dict[str, Any] | None:
        """Once every node has arrived: their `values`, the `verdict` at that moment, and if the gang is `whole`."""
        with self._lock:
            result = self._passed.get(f"{self._attempt} {barrier}")
            if result is None and self.rank and (self._gone or self.absent()):
                return {"values": [], "verdict": self.verdict(), "whole": False}
            return result

    def linked(self, rank: int, send: Callable[[dict[str, Any]], None]) -> bool:
        with self._lock:
            if rank not in self.absent():
                return False
            self._links[rank] = send
            if verdict := self.verdict():
                send({"failed": verdict, "attempt": self._attempt})
        self._wake()
        return True

    def lost(self, rank: int, how: str) -> None:
        with self._lock:
            self._gone[rank] = outcome("node_failure", how, rank)
            self.fail(self._gone[rank])
            self._release()
        self._wake()

    def send_about_task(self, rank: int, message: dict[str, Any]) -> None:
        """Sends a message about a task, between rank 0 and another rank or itself."""
        if rank == self.rank:
            self.received(rank, message)
        elif rank not in self._gone:
            self._links[rank](message)

    def received(self, rank: int, message: dict[str, Any]) -> None:
        if "task" in message:
            if on_task := self.on_task:
                on_task(message)
            self._wake()
            return
        with self._lock:
            if "failed" in message and self.rank:
                self._verdicts[message["attempt"]] = message["failed"]
            elif "failed" in message:
                self._failed(message["attempt"], message["failed"])
            elif "stirred" in message:
                self.last_active = time.monotonic()
            elif "arrived" in message:
                self._arrivals.setdefault(f"{message['attempt']} {message['arrived']}", {})[rank] = message["value"]
                self._release()
            else:
                self._passed[message["passed"]] = message
        self._wake()

    def _failed(self, attempt: int, failure: Outcome) -> None:
        is_tolerated = self.tolerates_lost_nodes and failure["cause"] == "node_failure" and failure["node"]
        if attempt not in self._verdicts and not is_tolerated:
            self._verdicts[attempt] = failure
            self._send({"failed": failure, "attempt": attempt})

    def _release(self) -> None:
        present = {0, *self._links} - set(self._gone)
        for barrier, arrivals in list(self._arrivals.items()):
            if present <= set(arrivals):
                del self._arrivals[barrier]
                self._passed[barrier] = {
                    "passed": barrier,
                    "values": [arrivals.get(rank) for rank in range(self.size)],
                    "verdict": self._verdicts.get(int(barrier.split()[0])),
                    "whole": len(present) == self.size,
                }
                self._send(self._passed[barrier])

    def _send(self, message: dict[str, Any]) -> None:
        for rank, send in self._links.items():
            if rank not in self._gone:
                send(message)
