"""The part of a context that reaches a launch's nodes. It can neither launch a job nor rent a machine."""

import abc
import os
from typing import TYPE_CHECKING

from farcast.fleet import rental_of
from farcast.model.errors import FarcastError
from farcast.model.events import Listener, Notice
from farcast.store.store import Store

if TYPE_CHECKING:
    from farcast.data.snapshots import Snapshots
    from farcast.model.launch import Launch, NodeReport, Target
    from farcast.schedulers.base import Scheduler, SchedulerContext
    from farcast.transport.agent import AgentClient
    from farcast.transport.channel import Route
    from farcast.transport.session import Sessions


class NodeContext(Store, abc.ABC):
    def __init__(self, home: str | None, listener: Listener) -> None:
        super().__init__(home)
        self.listener = listener
        self._warned: set[str] = set()

    @abc.abstractmethod
    def scheduler(self, target: "Target") -> "Scheduler": ...

    @property
    @abc.abstractmethod
    def scheduler_context(self) -> "SchedulerContext": ...

    @property
    def sessions(self) -> "Sessions":
        return self.scheduler_context.sessions

    @property
    def snapshots(self) -> "Snapshots":
        return self.scheduler_context.snapshots

    def agent(self, route: "Route", *, may_prompt: bool = True, timeout: float | None = None) -> "AgentClient":
        return self.scheduler_context.agent(route, may_prompt=may_prompt, timeout=timeout)

    def route(self, launch: "Launch", rank: int) -> "Route":
        return self.kept_route if launch.kept else self.scheduler(launch.target).route(launch.placements[rank].host)

    def ranks_by_route(self, launch: "Launch") -> "dict[Route, list[int]]":
        if launch.kept:
            return {self.kept_route: list(range(len(launch.placements)))}
        return self.scheduler(launch.target).ranks_by_route(launch)

    @property
    def kept_route(self) -> "Route":
        """The route to the job folders that a controller has copied from nodes that it gave back."""
        return self.scheduler_context.local_route(os.path.realpath(self.home.folder("kept")), "this machine")

    def observe(self, launch: "Launch", *, may_prompt: bool, seconds: float | None = None) -> "list[NodeReport]":
        """Asks the launch's scheduler for a report on each rank."""
        return self.scheduler(launch.target).observe([launch], seconds=seconds, may_prompt=may_prompt)[0]

    def has_capability(self, target: "Target", capability: type) -> bool:
        """Returns False also if the target's scheduler cannot be loaded. Any real use of the target reports that."""
        try:
            return isinstance(self.scheduler(target), capability)
        except FarcastError:
            return False

    def has_files(self, launch: "Launch") -> bool:
        """Returns False once the launch's folders have gone with its nodes. A rental's record may be gone too."""
        return not launch.released or launch.kept or self.keeps_files(launch)

    def keeps_files(self, launch: "Launch") -> bool:
        """Returns whether the launch's folders outlast its nodes."""
        return not rental_of(launch.target) and self.scheduler(launch.target).keeps_files

    def warn(self, message: str) -> None:
        self.listener(Notice(message, warning=True))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.warn(message)
