"""The workloads whose jobs are created bit by bit from a stored plan."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from farcast.lifecycle.context import Context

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


def load(context: Context, group: str) -> Planned:
    found = context.groups.get(group)
    if found and found.kind == "pipeline":
        from farcast.workloads.pipelines.steps import Pipeline

        return Pipeline(context, group)
    from farcast.workloads.suites.steps import Suite

    return Suite(context, group)
