"""What a run of the loop brings home: the outputs of jobs that have ended, and what running ones deliver as they go."""

import time
from collections.abc import Sequence
from functools import partial

from farcast.controller import pacing
from farcast.controller.scope import Scope
from farcast.controller.tasks import Tasks
from farcast.lifecycle.actions import attend
from farcast.lifecycle.context import Context
from farcast.lifecycle.finalize import finalize
from farcast.lifecycle.state.decide import was_abandoned
from farcast.model.errors import FarcastError
from farcast.model.events import Delivery
from farcast.model.job import Job, is_url
from farcast.model.record import JobRecord

_AT_ONCE = 4


class Fetcher:
    def __init__(self, context: Context, scope: Scope, tasks: Tasks) -> None:
        self.deliveries: list[Delivery] = []
        """What it has fetched for the scope's groups, and not announced."""
        self._context = context
        self._scope = scope
        self._tasks = tasks
        self._began = time.monotonic()
        self._fetched: dict[str, float] = {}
        self._live: dict[str, dict[float, list[int]]] = {}

    def start_due(self, records: Sequence[JobRecord]) -> None:
        self._start_ended(records)
        if self._context.posting:  # A controller keeps outputs, and delivers none.
            return
        if self._scope.fetches:
            self._start_trials(records)
        if self._scope.fetches or (self._scope.following and self._scope.following.drives):
            self._start_live(records)

    def forget(self) -> None:
        """Drops what is no longer needed. A delivery that was passed over is then considered again."""
        self.deliveries.clear()
        self._fetched = {job: at for job, at in self._fetched.items() if time.monotonic() - at < pacing.SETTLED}

    def _start_ended(self, records: Sequence[JobRecord]) -> None:
        due: dict[str, list[JobRecord]] = {}
        for record in sorted(records, key=lambda record: record.ended or 0):
            if record.id not in self._fetched and self._is_due(record):
                due.setdefault(record.project, []).append(record)
        for project, batch in due.items():
            if len(self._tasks.running("fetch")) < _AT_ONCE and self._tasks.start(
                ("fetch", project), partial(self._fetch, batch), then=lambda done: self.deliveries.extend(done or ())
            ):
                self._fetched |= {record.id: time.monotonic() for record in batch}

    def _is_due(self, record: JobRecord) -> bool:
        """A delivery that has failed waits for the user. To repeat it could start a stopped machine again and again."""
        scope = self._scope
        if record.active:
            return False
        if scope.saves_logs and scope.names(record):
            return True
        if record.outputs != "waiting":
            return False
        if scope.lifetime == "forever":
            return not attend.is_attended(self._context, record) and (not record.pause_code or was_abandoned(record))
        is_claimed = scope.lifetime == "once" and (record.attended or record.fetching)
        return not record.pause_code and (is_claimed or record.parent is not None)

    def _fetch(self, records: Sequence[JobRecord]) -> list[Delivery]:
        """Takes the jobs one after another, since they may share a destination. Returns what is yet to be announced."""
        context, scope, deliveries = self._context, self._scope, []
        for record in records:
            if scope.saves_logs and scope.names(record):
                try:
                    deliveries += finalize(context, record.id, fetch=scope.fetches, quiet=True)
                except FarcastError:  # The job is paused, and whoever waits tries again at the end.
                    continue
            elif record.parent or scope.lifetime == "forever":
                try:
                    finalize(context, record.id)
                except FarcastError as error:
                    context.warn(str(error))
            else:
                attend.check_fetchers(context, record)
        return deliveries

    def _start_trials(self, records: Sequence[JobRecord]) -> None:
        """A command that waits leaves the trials of a short sweep to its end."""
        every = 60 if self._scope.lifetime == "forever" else 30
        if self._scope.lifetime == "forever" or time.monotonic() - self._began > every:
            from farcast.workloads.sweeps.fetching import fetch_early

            for group in {record.group for record in records if record.group and record.active}:
                self._tasks.start(("trials", group), partial(fetch_early, self._context, group), every=every)

    def _start_live(self, records: Sequence[JobRecord]) -> None:
        for job in (record.id for record in records if record.state == "running" and self._scope.names(record)):
            if job not in self._live:
                self._live[job] = _live_outputs(self._context.jobs.submission(job).job)
            for every, numbers in self._live[job].items():
                from farcast.lifecycle.actions.collect import collect_live

                self._tasks.start(("live", job, every), partial(collect_live, self._context, job, numbers), every=every)


def _live_outputs(job: Job) -> dict[float, list[int]]:
    """Returns the numbers of the outputs that are fetched while the job runs, by the seconds between two fetches."""
    found: dict[float, list[int]] = {}
    for number, output in enumerate(job.outputs.values(), 1):
        if output.every and not is_url(output.to):
            found.setdefault(output.every, []).append(number)
    return found
