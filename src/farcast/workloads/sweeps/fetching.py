"""Fetches the outputs of a group's trials, also from jobs that are still at work on others."""

import contextlib
import os

from msgspec.structs import replace

from farcast.lifecycle import finalize
from farcast.lifecycle.actions.collect import collect_trials
from farcast.lifecycle.context import CommandContext, Context
from farcast.model.errors import FarcastError, OutputsLostError
from farcast.model.events import Delivery, Listener
from farcast.model.groups import Group


def pull(context: Context, group: Group, directory: str | None) -> list[Delivery]:
    """A sweep's outputs are in a folder for each trial already. Under `directory`, each test or step gets one."""
    deliveries = _fetch_finished(context, group, directory)
    losses = []
    for job in context.jobs.of_group(group.id):
        if not job.active:
            step = context.jobs.submission(job.id).step if group.kind == "pipeline" else None
            own = (
                os.path.join(directory, step.name if step else job.id)
                if directory and group.kind != "sweep"
                else directory
            )
            try:
                deliveries += finalize.pull(context, job.id, own, quiet=True)
            except OutputsLostError as error:
                losses.append(str(error))
    sums = announce(context.listener, deliveries)
    if losses:
        raise OutputsLostError("\n".join(losses))
    return sums


def announce(listener: Listener, deliveries: list[Delivery]) -> list[Delivery]:
    """Tells the listener of the sum for each destination, and returns those sums."""
    sums = []
    for place in dict.fromkeys(delivery.destination for delivery in deliveries):
        there = [delivery for delivery in deliveries if delivery.destination == place]
        sums.append(Delivery(place, sum(one.files for one in there), sum(one.bytes for one in there)))
        listener(sums[-1])
    return sums


def fetch_early(context: CommandContext, group: str) -> None:
    """Fetches what a running sweep has finished so far. What fails now is tried again when its job ends."""
    with contextlib.suppress(FarcastError):
        if found := context.groups.get(group):
            _fetch_finished(context, found)


def _fetch_finished(context: CommandContext, group: Group, directory: str | None = None) -> list[Delivery]:
    """Fetches the outputs of ended trials whose workers are still running."""
    ended = [t for t in context.groups.trials(group.id) if not t.active and (directory or t.outputs == "waiting")]
    deliveries = []
    for job in context.jobs.of_group(group.id) if group.kind == "sweep" else ():
        if job.active and (own := [trial for trial in ended if trial.job == job.id]):
            arrived, is_whole = collect_trials(context, job.id, {str(trial.number) for trial in own}, directory)
            if is_whole and not directory:
                context.groups.save_trials(group.id, [replace(trial, outputs="delivered") for trial in own])
            deliveries += arrived
    return deliveries
