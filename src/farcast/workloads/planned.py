"""The workloads whose jobs are created bit by bit from a stored plan."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from farcast.lifecycle.cancel import cancel_all
from farcast.lifecycle.context import Context
from farcast.model.submission import Submission

if TYPE_CHECKING:
    from farcast.lifecycle.clusters import Steps


class Due(Protocol):
    @property
    def key(self) -> Hashable:
        """Of two actions with the same key, the second waits for the first."""


class Planned(Protocol):
    id: str

    @property
    def awaited(self) -> Sequence[str]:
        """The jobs and groups outside it whose end it waits for."""

    def due(self) -> Sequence[Due]:
        """Brings its progress up to date, and returns the actions to take."""

    def take(self, action: Any, /) -> "Steps":
        """Takes one of those. It yields any job that it waits for."""

    def cancel(self) -> None: ...

    @property
    def sources(self) -> Sequence[str]:
        """The jobs and groups outside it that it needs."""

    def job_ids(self) -> list[str]:
        """Returns the ids that its jobs have or will have."""

    def to_come(self) -> list[tuple[Submission, str]]:
        """Returns the jobs that may yet be submitted, each with the name of its target."""

    def unsubmitted(self) -> list[str]:
        """Returns the names of the steps or tests that some command has yet to submit."""

    def halt(self, why: str) -> None:
        """Fails what has no job yet, and lets the rest run on."""

    def is_left_to_client(self) -> bool:
        """Returns whether this is a controller, and it has done its part."""


def cancel(context: Context, work: str, *, force: bool = False) -> None:
    """Cancels a job, or a group with all its jobs. If a controller drives it, the next look at that passes it on."""
    if controller := context.controllers.of(work):
        context.controllers.add_cancel(controller, work)
    elif plan := unfinished(context, work):
        plan.cancel()
    is_job = bool(context.jobs.launches(work))
    cancel_all(context, [work] if is_job else [job.id for job in context.jobs.of_group(work)], force=force)


def unfinished(context: Context, work: str) -> Planned | None:
    """Returns None for a job, a sweep, and a suite or pipeline that has finished."""
    return load(context, work) if work in context.groups.unfinished() else None


def load(context: Context, group: str) -> Planned:
    found = context.groups.get(group)
    if found and found.kind == "pipeline":
        from farcast.workloads.pipelines.steps import Pipeline

        return Pipeline(context, group)
    from farcast.workloads.suites.steps import Suite

    return Suite(context, group)
