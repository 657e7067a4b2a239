"""Decides whose files a folder on the client shows, and which of those that are there may be deleted."""

import functools
import os
from collections.abc import Collection

from msgspec.structs import replace

from farcast.data.destination import Destination
from farcast.lifecycle.actions import holdings
from farcast.lifecycle.nodes import NodeContext
from farcast.model.delivered import Delivered
from farcast.model.errors import FarcastError
from farcast.model.job import is_url
from farcast.schedulers.capabilities import WithTransientNodes


class Succession:
    def __init__(self, context: NodeContext, job: str) -> None:
        record, submission = context.jobs.record(job), context.jobs.submission(job)
        self.job = job
        self.owner = record.group or record.parent or job
        self.created = record.created
        self._context = context
        group = context.groups.get(record.group) if submission.trial_worker and record.group else None
        self._is_partial = bool(group and group.only is not None)
        """It repeats some trials of a sweep, whose other trials stay."""
        self._copies = functools.cache(self._copies_on_nodes)
        self._destinations = functools.cache(self._destinations_of)

    def earlier(self, place: Destination, known: dict[str, Delivered], names: Collection[str]) -> dict[str, Delivered]:
        """Returns the untouched files that other jobs have delivered to this folder, or at these names."""
        trials = {name.partition("/")[0] for name in names} if self._is_partial else None
        return {
            name: one
            for name, one in known.items()
            if one.owner != self.owner
            and (name in names or self._is_for(place.path, one))
            and (trials is None or name.partition("/")[0] in trials)
            and place.is_as_delivered(name, one)
        }

    def newer(self, earlier: dict[str, Delivered]) -> str | None:
        """Returns the one among their owners that was submitted after this job."""
        return next((one.owner for one in earlier.values() if one.created > self.created), None)

    def is_expendable(self, place: Destination, name: str, known: Delivered | None) -> bool:
        """A file may go if it is this job's own from while it ran, or if a node that will stay has just listed it."""
        if known is None or not place.is_as_delivered(name, known):
            return False
        if known.live and known.job == self.job:
            return len(self._context.jobs.launches(self.job)) == 1
        copies = self._copies(known.job)
        return name in copies and (known.digest or place.digest(name)) in copies[name]

    def _is_for(self, folder: str, one: Delivered) -> bool:
        return (
            folder in self._destinations(one.job) if one.destination is None else one.destination == os.fsencode(folder)
        )

    def _destinations_of(self, job: str) -> set[str]:
        outputs = self._context.jobs.submission(job).job.outputs.values() if self._context.jobs.launches(job) else ()
        return {os.path.realpath(os.path.expanduser(output.to)) for output in outputs if not is_url(output.to)}

    def _copies_on_nodes(self, job: str) -> dict[str, set[str | None]]:
        """Returns the digests of the job's files, by name. Several outputs may have one name."""
        context = self._context
        try:
            launches = context.jobs.launches(job)  # It has none after `gc`.
            if not launches or any(isinstance(context.scheduler(one.target), WithTransientNodes) for one in launches):
                return {}
            sources = [replace(one, doubtful=True) for one in holdings.sources_of(context, job, insist=False)]
            files = holdings.sealed(context, context.jobs.submission(job), sources, is_final=False).files
        except FarcastError:
            return {}
        found: dict[str, set[str | None]] = {}
        for file in files:
            found.setdefault(file.name, set()).add(file.digest)
        return found
