"""Fetches the outputs of a group's trials, also from jobs that are still at work on others."""

import contextlib
import os
import time

from msgspec.structs import replace

from farcast.lifecycle.actions.collect import collect, collect_trials
from farcast.lifecycle.context import Context
from farcast.lifecycle.journals.feeds import save_logs
from farcast.model.errors import FarcastError
from farcast.model.events import Delivery
from farcast.model.groups import Group
from farcast.model.status import JobStatus

_FETCH_EVERY = 30


class Harvest:
    """Fetches as jobs end, since rented machines go only then, and now and then from those that have not."""

    def __init__(self, context: Context, group: Group, *, pull: bool) -> None:
        self._context = context
        self._group = group
        self._pull = pull
        self._seen: set[str] = set()
        self._fetched = time.monotonic()
        self._deliveries: list[Delivery] = []

    def gather(self, jobs: list[JobStatus]) -> None:
        for job in jobs:
            if not job.active and job.id not in self._seen:
                self._seen.add(job.id)
                save_logs(self._context, job.id)
                if self._pull and job.outputs == "waiting":
                    with contextlib.suppress(FarcastError):  # It is paused, and whoever waits tries again at the end.
                        self._deliveries += collect(self._context, job.id, quiet=True)
        if self._pull and time.monotonic() - self._fetched > _FETCH_EVERY:
            with contextlib.suppress(FarcastError):
                fetch_finished(self._context, self._group)
            self._fetched = time.monotonic()

    def report(self) -> None:
        _report(self._context, self._deliveries)


def pull(context: Context, group: Group, directory: str | None) -> list[Delivery]:
    """A sweep's outputs are in a folder for each trial already. Under `directory`, a suite's get one for each job."""
    deliveries = fetch_finished(context, group, directory)
    for job in context.jobs.of_group(group.id):
        if not job.active:
            own = os.path.join(directory, job.id) if directory and group.kind == "suite" else directory
            deliveries += collect(context, job.id, own, insist=True, quiet=True)
    return _report(context, deliveries)


def _report(context: Context, deliveries: list[Delivery]) -> list[Delivery]:
    """One for each destination."""
    sums = []
    for place in dict.fromkeys(delivery.destination for delivery in deliveries):
        there = [delivery for delivery in deliveries if delivery.destination == place]
        sums.append(Delivery(place, sum(one.files for one in there), sum(one.bytes for one in there)))
        context.listener(sums[-1])
    return sums


def fetch_finished(context: Context, group: Group, directory: str | None = None) -> list[Delivery]:
    """The outputs of ended trials whose lanes are still at work."""
    ended = [t for t in context.groups.trials(group.id) if not t.active and (directory or t.outputs == "waiting")]
    deliveries = []
    for job in context.jobs.of_group(group.id) if group.kind == "sweep" else ():
        if job.active and (own := [trial for trial in ended if trial.job == job.id]):
            arrived, is_whole = collect_trials(context, job.id, {str(trial.number) for trial in own}, directory)
            if is_whole and not directory:
                context.groups.save_trials(group.id, [replace(trial, outputs="delivered") for trial in own])
            deliveries += arrived
    return deliveries
