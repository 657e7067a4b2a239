"""Everything that one client has open. Parts load on first use, so that listing jobs pays for no transport."""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import msgspec

from farcast.fleet import is_for_rent, rental_of
from farcast.model.errors import InputError
from farcast.model.events import Listener, Notice
from farcast.store.home import Home
from farcast.store.store import Store

if TYPE_CHECKING:
    from farcast.data.snapshots import Snapshots
    from farcast.fleet.context import Fleet
    from farcast.model.launch import Launch, Target
    from farcast.model.mandate import Posting
    from farcast.schedulers.base import Scheduler, SchedulerContext
    from farcast.store.secrets import Secrets
    from farcast.transport.agent import AgentClient
    from farcast.transport.channel import Route
    from farcast.transport.session import Sessions

SCHEDULERS = "farcast.schedulers"


class HomeContext(Protocol):
    """The part of a context that reads the user's configuration and secrets."""

    home: Home
    posting: "Posting | None"

    @property
    def secrets(self) -> "Secrets": ...

    def warn(self, message: str) -> None: ...


class NodeContext(Protocol):
    """The part of a context that reaches a launch's nodes, and keeps copies of what they hold."""

    @property
    def sessions(self) -> "Sessions": ...

    def agent(self, route: "Route", *, may_prompt: bool = True, timeout: float | None = None) -> "AgentClient": ...

    def route(self, launch: "Launch", rank: int) -> "Route": ...

    def ranks_by_route(self, launch: "Launch") -> "dict[Route, list[int]]": ...

    def scheduler(self, target: "Target") -> "Scheduler": ...

    def has_files(self, launch: "Launch") -> bool: ...

    def job_file(self, job: str, name: str) -> str: ...


class Context(Store):
    """All parts together. A module that needs only one takes a `Store`, `Fleet`, `HomeContext` or `NodeContext`."""

    def __init__(self, home: str | None, listener: Listener, posting: "Posting | None" = None) -> None:
        super().__init__(home)
        self.posting = posting
        self.listener = listener
        self.given_secrets: dict[str, Mapping[str, str]] = {}
        """The secrets that each job's file or overrides spelled out. Only this client has them."""
        self.places: dict[str, Mapping[str, str]] = {}
        """By a job file's folder, the lines on which the file that was last read there names its dependencies."""
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self._scheduler_context: SchedulerContext | None = None
        self._fleet: Fleet | None = None
        self._schedulers: dict[bytes, Scheduler] = {}

    @property
    def fleet(self) -> "Fleet":
        from farcast.fleet.context import Fleet

        with self._lock:
            if self._fleet is None:
                self._fleet = Fleet(self.home, self.clusters, self.listener, lambda: self.sessions, self._awaits)
                if self.posting:
                    self._fleet.key, self._fleet.client_key = self.posting.key, self.posting.mandate.client_key
            return self._fleet

    @property
    def sessions(self) -> "Sessions":
        return self._for_schedulers().sessions

    @property
    def snapshots(self) -> "Snapshots":
        return self._for_schedulers().snapshots

    def agent(self, route: "Route", *, may_prompt: bool = True, timeout: float | None = None) -> "AgentClient":
        return self._for_schedulers().agent(route, may_prompt=may_prompt, timeout=timeout)

    def route(self, launch: "Launch", rank: int) -> "Route":
        return self.kept_route if launch.kept else self.scheduler(launch.target).route(launch.placements[rank].host)

    def ranks_by_route(self, launch: "Launch") -> "dict[Route, list[int]]":
        if launch.kept:
            return {self.kept_route: list(range(len(launch.placements)))}
        return self.scheduler(launch.target).ranks_by_route(launch)

    @property
    def kept_route(self) -> "Route":
        """The route to the job folders that a controller has copied from nodes that it gave back."""
        return self._for_schedulers().local_route(os.path.realpath(self.home.folder("kept")), "this machine")

    def identity(self) -> str:
        return self._for_schedulers().identity()

    def scheduler(self, target: "Target") -> "Scheduler":
        key = msgspec.json.encode(target)
        with self._lock:
            if key not in self._schedulers and is_for_rent(target):
                from farcast.lifecycle.rented import CloudScheduler

                self._schedulers[key] = CloudScheduler(target, self._for_schedulers(), self.fleet, self)
            elif key not in self._schedulers:
                self._schedulers[key] = scheduler_class(target)(target, self._for_schedulers())
            return self._schedulers[key]

    def has_files(self, launch: "Launch") -> bool:
        """Returns False once the launch's folders have gone with its nodes. A rental's record may be gone too."""
        return not launch.released or launch.kept or self.keeps_files(launch)

    def keeps_files(self, launch: "Launch") -> bool:
        """Returns whether the launch's folders outlast its nodes."""
        return not rental_of(launch.target) and self.scheduler(launch.target).keeps_files

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.warn(message)

    def warn(self, message: str) -> None:
        self.listener(Notice(message, warning=True))

    def close(self) -> None:
        if self._scheduler_context is not None:
            self._scheduler_context.sessions.close()
        self.database.close()

    def _awaits(self, rental: str) -> bool:
        """Returns whether a job is recorded for the rental, and its command died before handing it over."""
        launches = (self.jobs.launches(job.id)[-1] for job in self.jobs.open() if job.active)
        return any(not launch.submitted and rental_of(launch.target) == rental for launch in launches)

    def _for_schedulers(self) -> "SchedulerContext":
        with self._lock:
            if self._scheduler_context is None:
                from farcast.data.snapshots import Snapshots
                from farcast.schedulers.base import SchedulerContext
                from farcast.transport.session import Sessions

                snapshots = Snapshots(os.path.join(self.home.folder(), "snapshots"), self.listener)
                home = (self.posting and self.posting.mandate.client_home) or self.home.path
                detours = self.posting.detours if self.posting else None
                self._scheduler_context = SchedulerContext(home, Sessions(), snapshots, self.listener, detours)
            return self._scheduler_context


def scheduler_class(target: "Target") -> "type[Scheduler]":
    from farcast import plugins

    try:
        found: type[Scheduler] = plugins.load(SCHEDULERS, target.type)
    except KeyError:
        raise InputError(f"no installed plugin runs targets of type `{target.type}`. Install it.") from None
    return found
