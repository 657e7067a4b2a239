"""Gets large snapshots to many nodes with one upload: each node that has them serves others, so they spread as a tree.

It is only ever a shortcut. A node that it leaves out, or fails for, gets its files from the client as any other does.
"""

import collections
import os
import threading
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from farcast.data.meter import Meter
from farcast.model.events import Notice
from farcast.model.launch import Snapshot
from farcast.runner.protocol.machine import Probe
from farcast.schedulers.base import ANSWER_TIMEOUT, SchedulerContext
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route
from farcast.transport.parallel import try_each

_AT_ONCE = 2
"""How many nodes one serves at a time."""
_MOST_FAILURES = 3
"""With this many more failures than successes, the nodes are taken not to reach each other."""


class Node(Struct, frozen=True):
    route: Route
    probe: Probe
    addresses: Sequence[str]
    lacks: int
    """The most bytes that the node lacks."""


class _Source(Struct, frozen=True):
    node: Node
    port: int


def broadcast(
    context: SchedulerContext,
    nodes: Mapping[str, Node],
    snapshots: Sequence[Snapshot],
    ports: Sequence[int],
    upload: Callable[[Node, Meter], None],
) -> dict[str, Probe]:
    """Spreads the snapshots. `upload` sends them from the client to one node.

    Returns each node's probe as it would be now. A node whose link failed is left out, and has to be probed again.
    """
    sessions, token, ids = context.sessions, os.urandom(16).hex(), [snapshot.id for snapshot in snapshots]
    lacking = sum(bool(node.lacks) for node in nodes.values())
    tree = _Tree(lacking, len(nodes) - lacking)

    def obtain(node: Node) -> bool:
        source = tree.take()
        if source is not None:
            problem = context.agent(node.route).fetch_snapshots(
                addresses=source.node.addresses, port=source.port, token=token, snapshots=ids
            )
            if problem is None:
                tree.succeeded(source)
                return True
            if tree.failed():
                text = f"{node.route.name} cannot get the files from {source.node.route.name} ({problem})"
                context.listener(Notice(f"{text}, so they are uploaded to it."))
        if tree.abandoned:
            return False
        upload(node, uploading)
        return True

    def take_part(host: str) -> Probe:
        node, may_offer = nodes[host], True
        try:
            try:
                if node.lacks and not obtain(node):
                    return node.probe
            finally:
                tree.report(lacking=bool(node.lacks))
            if tree.is_wanted():
                with sessions.borrow(node.route) as session:
                    agent = AgentSession(session, timeout=ANSWER_TIMEOUT)
                    port = agent.serve_snapshots(token=token, ports=ports, snapshots=ids)
                    may_offer = False
                    tree.offer(_Source(node, port) if port else None)
                    tree.await_end()
                    agent.stop_serving()
            return node.probe | {"snapshots": [*node.probe["snapshots"], *ids], "empty": False}
        finally:
            if may_offer:
                tree.offer(None)

    with Meter("Uploading", context.listener) as uploading:
        return {host: probe for host, probe in try_each(take_part, nodes).items() if isinstance(probe, dict)}


class _Tree:
    """Pairs the nodes that lack the files with those that have them. Each node calls `report`, then `offer`, once."""

    def __init__(self, lacking: int, holders: int) -> None:
        self.abandoned = False
        self._changed = threading.Condition()
        self._ended = threading.Event()
        self._free: collections.deque[_Source] = collections.deque()
        self._waiting = self._unreported = lacking
        self._coming = holders
        self._failures = self._successes = 0

    def take(self) -> _Source | None:
        """Waits for a source.

        Returns None if no node has the files or is getting them, so the client has to send them.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._free or self.abandoned or not self._coming)
            self._waiting -= 1
            self._coming += 1
            return self._free.popleft() if self._free and not self.abandoned else None

    def succeeded(self, source: _Source) -> None:
        with self._changed:
            self._successes += 1
            self._free.append(source)
            self._changed.notify()

    def failed(self) -> bool:
        """Counts a failure, and returns whether it is the first. The source's slot is not given to another node."""
        with self._changed:
            self._failures += 1
            if self._failures - self._successes >= _MOST_FAILURES:
                self.abandoned = True
                self._changed.notify_all()
            return self._failures == 1

    def report(self, *, lacking: bool) -> None:
        with self._changed:
            self._unreported -= lacking
            if not self._unreported:
                self._ended.set()

    def is_wanted(self) -> bool:
        with self._changed:
            return self._waiting > len(self._free) and not self.abandoned

    def offer(self, source: _Source | None) -> None:
        with self._changed:
            self._coming -= 1
            self._free.extend([source] * _AT_ONCE if source else [])
            self.abandoned |= not self._coming and not self._free  # Not even the node that was sent them can serve.
            self._changed.notify(self._waiting if self.abandoned else _AT_ONCE)

    def await_end(self) -> None:
        self._ended.wait()
