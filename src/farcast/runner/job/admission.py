"""From submitted to started: meets the job's other nodes, and leases resources on all of them at once.

No node holds anything while it waits. When every node could go, each tries to take its share, and if one was just too
late they all give theirs back. With the queues' common order, that rules out deadlock.
"""

from __future__ import annotations

import itertools
import math
import time

from farcast.runner.job.finalize import finalize_dead
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.resources.leases import Queue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.gang.watch import Watch
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.record import Record
    from farcast.runner.storage.root import JobFolder

_WAIT_FOR_CLIENT = 3600
_WAIT_FOR_LINKS = 3
"""How long to wait for the other nodes, as a multiple of the peers' timeout."""
_WAIT_FOR_PODS = 9
"""The same for pods, whose DNS may go on denying the first one's name for half a minute."""
_SET_PORTS = "set the target's `ports` or the host's `address`"


class Admission:
    def __init__(self, folder: JobFolder, spec: Spec, watch: Watch, record: Record) -> None:
        self._folder = folder
        self._spec = spec
        self._watch = watch
        self._record = record
        self._queue = Queue(folder.root)
        self._said: str | None = None

    def meet(self) -> list[str]:
        """Waits for the other nodes, and returns every node's address."""
        gang, peers, watch = self._watch.gang, self._spec["peers"], self._watch
        if gang.size == 1:
            return [gang.address]
        from farcast.runner.gang import links

        links.connect(gang, peers)
        # Until the job is known to have reached every node, a missing one says nothing about the network.
        to_arrive, to_link = (
            (math.inf, _WAIT_FOR_PODS) if peers.get("are_queued") else (_WAIT_FOR_CLIENT, _WAIT_FOR_LINKS)
        )
        watch.until(lambda: not gang.absent() or self._folder.has("confirmed"), to_arrive)
        watch.until(lambda: not gang.absent(), to_link * peers["timeout"])
        if absent := gang.absent():
            lowest, highest = peers["ports"]
            advice = "check the namespace's network policies" if peers.get("are_queued") else _SET_PORTS
            message = (
                f"it could not connect to node 0 at {' or '.join(peers['leader'])}. Let the nodes reach each other on "
                f"TCP ports {lowest}-{highest}, or {advice}"
                if self._folder.has("confirmed")
                else "the job had not started on every node after an hour"
            )
            raise watch.stop(outcome("infrastructure", message, gang.rank or absent[0]))
        return watch.exchange("met", gang.address)

    def lease(self) -> list[int] | None:
        """Waits until every node can lease its share, and returns this node's GPUs. None if Farcast leases nothing."""
        if self._spec["demand"] is None:
            return None
        for step in itertools.count():
            self._await_lease()
            self._watch.exchange(f"ready {step}")
            share = self._queue.take(self._folder.name)
            if all(self._watch.exchange(f"took {step}", share is not None)):
                break
            self._queue.give_back(self._folder.name)
        return share

    def master_port(self) -> int:
        ports = self._spec["peers"]["ports"]
        chosen = None if self._spec["rank"] else self._queue.reserve_ports(self._folder.name, 1, *ports)[0]
        return int(self._watch.exchange("port", chosen)[0])

    def _await_lease(self) -> None:
        while obstacle := self._queue.obstacle(self._folder.name):
            if finalize_dead(self._folder.root):
                continue
            if obstacle != self._said:
                self._said = obstacle
                self._record.event("queued", message=obstacle)
            # A job that frees resources wakes those that then fit. Polling covers a job that died instead.
            look_again = time.monotonic() + 1 + len(self._queue.tickets()) / 10
            self._watch.check()
            while not self._watch.pause(1) and time.monotonic() < look_again:
                self._watch.check()
            self._watch.check()
