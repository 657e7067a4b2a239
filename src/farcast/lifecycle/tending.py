"""Does for every job what an attached command does for one: notices its end, retries it, and fetches its outputs."""

import functools
import os
import time
from collections.abc import Callable

from farcast.lifecycle import reconcile
from farcast.lifecycle.actions import pausing
from farcast.lifecycle.actions.collect import collect
from farcast.lifecycle.context import Context
from farcast.lifecycle.journals.feeds import save_logs
from farcast.lifecycle.sweeps.fetching import fetch_finished
from farcast.model.errors import FarcastError
from farcast.model.job import is_url
from farcast.model.status import JobStatus
from farcast.schedulers.capabilities import WithQueue
from farcast.transport.parallel import Task

_HOSTS, _QUEUES, _AWAY, _SLOWLY, _SETTLED = 2, 30, 30, 60, 600
"""Seconds between looks: at jobs, batch queues, silent nodes, rentals and sweeps, and what has failed."""
_FETCHES_AT_ONCE = 4


class Tender:
    """Each piece of work has a thread, so that a slow cloud or a long download holds up nothing else."""

    def __init__(self, context: Context, reap: Callable[[], None]) -> None:
        self._context = context
        self._reap = reap
        self._tasks: dict[tuple[str, str], Task[None]] = {}
        self._began: dict[tuple[str, str], float] = {}

    def tend(self) -> None:
        """Starts what is due, and returns at once. Call it every second or so."""
        context = self._context
        for key in [key for key, task in self._tasks.items() if task.done]:
            if problem := self._tasks.pop(key).outcome():
                context.warn(str(problem))
        now = time.monotonic()
        self._began = {key: began for key, began in self._began.items() if now - began < _SETTLED}
        self._start(("reap", ""), _SLOWLY, self._reap)
        by_cluster: dict[str, list[JobStatus]] = {}
        for job in context.jobs.open():
            if pausing.is_attended(context, job.id):
                continue
            if job.active:
                by_cluster.setdefault(job.cluster, []).append(job)
            elif self._tasks.keys().isdisjoint([("watch", job.cluster), ("fetch", job.id)]):
                every = _SETTLED if job.outputs == "waiting" else _SLOWLY
                self._start(("close", job.id), every, functools.partial(reconcile.catch_up, context, [job]))
        for name, jobs in by_cluster.items():
            self._start(("watch", name), self._pace(jobs), functools.partial(reconcile.catch_up, context, jobs))
        for group in {job.group for jobs in by_cluster.values() for job in jobs if job.group}:
            self._start(("harvest", group), _SLOWLY, functools.partial(self._harvest, group))
        waiting = sorted(context.jobs.undelivered(), key=lambda job: job.ended or 0)
        fetching = {job.project for job in waiting if ("fetch", job.id) in self._tasks}
        for job in waiting:  # One of a project at a time, since they may share a destination.
            if job.project not in fetching and len(fetching) < _FETCHES_AT_ONCE and self._is_ours_to_fetch(job):
                self._start(("fetch", job.id), _SETTLED, functools.partial(self._fetch, job))
                fetching.add(job.project)

    def _start(self, key: tuple[str, str], every: float, work: Callable[[], None]) -> None:
        if key not in self._tasks and time.monotonic() - self._began.get(key, -every) >= every:
            self._began[key], self._tasks[key] = time.monotonic(), Task(work)

    def _pace(self, jobs: list[JobStatus]) -> float:
        """For one cluster's, newest first. A batch system is shared, so it is asked ever more rarely."""
        if all(job.unreachable for job in jobs):
            return _AWAY
        if isinstance(self._context.scheduler(self._context.jobs.launches(jobs[0].id)[-1].target), WithQueue):
            return min(_QUEUES, max(_HOSTS, (time.time() - jobs[0].created) / 4))
        return _HOSTS

    def _is_ours_to_fetch(self, job: JobStatus) -> bool:
        """A delivery that has failed waits for the user. To repeat it could start a stopped machine again and again."""
        if ("fetch", job.id) in self._began or pausing.is_attended(self._context, job.id):
            return False
        return job.state != "paused" or pausing.was_abandoned(job)

    def _harvest(self, group: str) -> None:
        if found := self._context.groups.get(group):
            fetch_finished(self._context, found)

    def _fetch(self, job: JobStatus) -> None:
        if self._would_undo_a_later_job(job):
            pausing.review(self._context, job.id)
            return
        try:
            save_logs(self._context, job.id)
        except FarcastError as error:
            self._context.warn(str(error))
        collect(self._context, job.id)

    def _would_undo_a_later_job(self, job: JobStatus) -> bool:
        context = self._context
        folders = [out.to for out in context.jobs.submission(job.id).job.outputs.values() if not is_url(out.to)]
        owners = {
            owner
            for folder in folders
            for _, _, owner in context.deliveries.under(
                os.fsencode(os.path.realpath(os.path.expanduser(folder)))
            ).values()
        }
        return any(context.jobs.supersedes(owner, job) for owner in owners)
