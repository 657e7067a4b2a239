"""A node that runs Ray's worker for as long as the head wants it."""

from __future__ import annotations

import os
import time

from farcast.runner.gang import links
from farcast.runner.protocol import ray as protocol
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.ray.node import RayNode
from farcast.runner.shared.files import private_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.protocol.spec import Spec
    from farcast.runner.ray.node import NodeContext
    from farcast.runner.storage.root import JobFolder

_WAIT_FOR_HEAD = 3
"""How long to wait for the head, as a multiple of the peers' timeout."""
_MOST_DEATHS, _STEADY = 5, 60
"""Ray is not started again after this many deaths in a row, each within this many seconds of its start."""


class Worker(RayNode):
    """A Ray worker. To `links` it is one rank of the head's membership."""

    def __init__(self, folder: JobFolder, spec: Spec, attempt: int, context: NodeContext) -> None:
        super().__init__(folder, spec, attempt, context)
        joins = self._ray["joins"]
        self.rank = joins["worker"] if joins else spec["rank"]
        self.address = context.watch.gang.address
        self._send: Callable[[dict[str, Any]], None] | None = None
        self._greeting: dict[str, Any] | None = None
        self._dismissed = False
        if joins:  # Now, so that the end of the head's job also ends a `setup` here.
            self._link()

    def work(self, env: dict[str, str]) -> None:
        watch, deaths = self._watch, 0
        watch.limit = None  # The head keeps the time.
        if not self._send:
            self._link()
        watch.until(lambda: self._greeting or self._dismissed)
        while self._greeting and self._send and not self._dismissed:
            head = (self._greeting["address"], self._greeting["port"])
            self._mirror(self._greeting, env["FARCAST_WORKSPACE"])
            self._start(self._variables(env, head), self.address, [f"--address={protocol.address(*head)}"], {})
            self._send({"up": self.address})
            if self._ray["joins"]:
                self._context.record.event("phase", phase="run")
            began = time.monotonic()
            watch.until(lambda: self._dismissed or not self._is_up())
            if self._dismissed:
                return
            self._send({"down": True})
            if not self._ray["elastic"]:
                watch.until(lambda: self._dismissed)
                return
            deaths = deaths + 1 if time.monotonic() - began < _STEADY else 1
            if deaths >= _MOST_DEATHS:
                raise watch.stop(outcome("node_failure", "Ray keeps stopping there", self._spec["rank"]))
            self._context.record.notice("Ray stopped there, and is started again")
            self._clear_for_restart()

    def absent(self) -> list[int]:
        return [] if self._send else [0]

    def linked(self, rank: int, send: Callable[[dict[str, Any]], None]) -> bool:
        self._send = send
        self._watch.wake()
        return True

    def received(self, rank: int, message: dict[str, Any]) -> None:
        if "end" in message:
            self._dismiss()
        else:
            self._greeting = message
            self._watch.wake()

    def lost(self, rank: int, how: str) -> None:
        self._dismiss()

    def _mirror(self, head: dict[str, Any], workspace: str) -> None:
        """Ray looks for a script's modules on every node under the path that they have on the head."""
        if not os.path.exists(head["temporary"]):  # An older Ray takes the head's folder everywhere.
            self._note_temporary(head["temporary"])
        slot = os.path.dirname(head["workspace"])
        if slot.startswith(self._folder.root.path + os.sep) and not os.path.lexists(slot):
            os.symlink(workspace, os.path.join(private_folder(self._note_temporary(slot)), "work"))

    def _link(self) -> None:
        peers = self._membership_peers()
        links.connect(self, peers)
        self._watch.until(lambda: self._send, _WAIT_FOR_HEAD * peers["timeout"])
        if not self._send:
            problem = f"Ray's head at {peers['leader'][0]} did not answer"
            raise self._watch.stop(outcome("infrastructure", problem, self._spec["rank"]))

    def _dismiss(self) -> None:
        self._dismissed = True
        if self._ray["joins"]:
            self._watch.gang.fail(outcome("succeeded", exit_code=0))
        self._watch.wake()

    def leave(self) -> None:
        verdict, watch = self._watch.gang.verdict(), self._watch
        if not self._send or self._dismissed or not verdict:
            return
        if self._ray["joins"] or verdict["node"] == self.rank:
            self._send({"left": verdict["message"] or "its job was cancelled"})
            return
        deadline = time.monotonic() + self._spec["grace"] + 1
        while not self._dismissed and time.monotonic() < deadline:
            watch.pause(0.1)
