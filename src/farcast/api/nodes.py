"""The part of the client that asks a target's nodes what they have and use, whoever has sent it."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farcast.controller import commands
from farcast.lifecycle.context import Context

if TYPE_CHECKING:
    from farcast.model.status import JobStatus
    from farcast.model.usage import NodeUsage, TargetUsage


class Nodes:
    _context: Context

    def jobs_on(self, target: str) -> "list[JobStatus]":
        """The jobs that the target's nodes have for this login, newest first. A sweep is one row."""
        from farcast.lifecycle import inventory

        return inventory.statuses(self._context, target)

    def usage(self, target: str) -> "TargetUsage":
        """What each host of the target has free, which jobs hold the rest, and which wait."""
        from farcast.lifecycle import usage

        return usage.of_target(self._context, target)

    def node_usage(self, group: str | None = None) -> "list[NodeUsage]":
        """What each node uses, of all this client's jobs that have started or of those of one sweep or suite."""
        from farcast.lifecycle import usage

        commands.catch_up(self._context, rentals=False)
        running = [job for job in self._context.jobs.open() if job.state in ("starting", "running")]
        return usage.of_jobs(self._context, [job.id for job in reversed(running) if group in (None, job.group)])

    def _adopt(self, jobs: Sequence[str], on: str, folder: str | os.PathLike[str]) -> list[str]:
        from farcast.lifecycle import adoption

        adopted = adoption.adopt(self._context, [jobs] if isinstance(jobs, str) else jobs, on, os.fspath(folder))
        for identifier in adopted:
            commands.catch_up_job(self._context, identifier)
            commands.catch_up_group(self._context, identifier)
        return adopted
