"""Everything that one client has open. Parts load on first use, so that listing jobs pays for no transport."""

import contextlib
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import msgspec

from farcast.fleet import is_for_rent, rental_of
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InputError
from farcast.model.events import Listener
from farcast.store.home import Home

if TYPE_CHECKING:
    from farcast.fleet.context import Fleet
    from farcast.model.launch import Target
    from farcast.model.mandate import Posting
    from farcast.schedulers.base import Scheduler, SchedulerContext
    from farcast.store.secrets import Secrets

SCHEDULERS = "farcast.schedulers"


class HomeContext(Protocol):
    """The part of a context that reads the user's configuration and secrets."""

    home: Home
    posting: "Posting | None"

    @property
    def secrets(self) -> "Secrets": ...

    def warn(self, message: str) -> None: ...


class CommandContext(NodeContext):
    """It adds what this process was given and no record has, which a job's files and credentials are made from."""

    def __init__(self, home: str | None, listener: Listener, posting: "Posting | None") -> None:
        super().__init__(home, listener)
        self.posting = posting
        """Only a controller has one."""
        self.given_secrets: dict[str, Mapping[str, str]] = {}
        """The secrets that each job's file or overrides spelled out."""
        self.places: dict[str, Mapping[str, str]] = {}
        """By a job file's folder, the lines on which the file that was last read there names its dependencies."""


class Context(CommandContext):
    """All parts together, for what may launch a job or rent a machine. Other code takes a part, or the `Fleet`."""

    def __init__(self, home: str | None, listener: Listener, posting: "Posting | None" = None) -> None:
        super().__init__(home, listener, posting)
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
    def scheduler_context(self) -> "SchedulerContext":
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

    def scheduler(self, target: "Target") -> "Scheduler":
        key = msgspec.json.encode(target)
        with self._lock:
            if key not in self._schedulers and is_for_rent(target):
                from farcast.lifecycle.rented import CloudScheduler

                self._schedulers[key] = CloudScheduler(target, self.scheduler_context, self.fleet, self)
            elif key not in self._schedulers:
                self._schedulers[key] = scheduler_class(target)(target, self.scheduler_context)
            return self._schedulers[key]

    def connect_ahead(self, name: str | None) -> None:
        """Lets an agent start where the last job on that target went, or the last job of all, while files are read.

        The target comes from the record, because reading `config.yaml` is part of the work that this overlaps.
        """
        with contextlib.suppress(FarcastError):  # If it matters, the launch reports it.
            if (target := self.jobs.last_target(name)) is None or is_for_rent(target):
                return
            if route := scheduler_class(target).only_route(target, self.scheduler_context):
                self.sessions.open_ahead(route)

    def close(self) -> None:
        if self._scheduler_context is not None:
            self._scheduler_context.sessions.close()
        self.database.close()

    def _awaits(self, rental: str) -> bool:
        """Returns whether a job is recorded for the rental, and its command died before handing it over."""
        launches = (self.jobs.latest_launch(job.id) for job in self.jobs.open() if job.active)
        return any(not launch.submitted and rental_of(launch.target) == rental for launch in launches)


def scheduler_class(target: "Target") -> "type[Scheduler]":
    from farcast import plugins

    try:
        found: type[Scheduler] = plugins.load(SCHEDULERS, target.type)
    except KeyError:
        raise InputError(f"no installed plugin runs targets of type `{target.type}`. Install it.") from None
    return found
