"""Stops a job. The request is stored first, so a node that cannot be reached now hears of it from a later command."""

import contextlib
from collections.abc import Sequence

from farcast.lifecycle.context import Context
from farcast.lifecycle.reconcile import reconcile
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.observations import CancelRequested, Withdrawn
from farcast.model.errors import FarcastError, UnreachableError


def cancel(context: Context, job: str, *, force: bool = False) -> None:
    """Returns once the nodes have been told. With `force`, the job counts as cancelled even if they could not be."""
    record = writer.apply(context.jobs, job, CancelRequested()).record
    if not record.active:
        return
    launch = record.launch
    if record.controller:
        context.controllers.add_cancel(record.controller, job)
        with contextlib.suppress(FarcastError):  # The controller tells the nodes too.
            context.scheduler(launch.target).cancel(launch)
        return
    try:
        context.scheduler(launch.target).cancel(launch)
    except FarcastError as error:
        # One node that hears of it stops the others.
        reconcile(context, [job], quick=True)
        if not context.jobs.get(job).active:
            return
        if not force:
            raise UnreachableError(
                f"{error}. Job {job} will be cancelled by the first command that reaches it. "
                f"If the machine is gone for good, run `farcast cancel --force {job}`."
            ) from None
        writer.apply(context.jobs, job, Withdrawn("given_up", f"given up, because {error}"))


def cancel_all(context: Context, jobs: Sequence[str], *, force: bool = False) -> None:
    """Cancels queued jobs first, or ending one would let the next start. Tries all, and raises the first error."""
    active = [status for status in map(context.jobs.get, jobs) if status.active]
    with context.database.transaction():
        for status in active:
            writer.apply(context.jobs, status.id, CancelRequested())
    problems = []
    for status in sorted(active, key=lambda status: (status.state != "queued", -status.created)):
        try:
            cancel(context, status.id, force=force)
        except FarcastError as error:
            problems.append(error)
    if problems:
        raise problems[0]
