"""Sweeps, suites and pipelines: many trials that count as one job. Stored, so a new field needs a default."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from farcast.model.status import ACTIVE, Outputs, State

if TYPE_CHECKING:
    from farcast.model.job import Job

Kind = Literal["sweep", "suite", "pipeline"]


class Axis(Struct, frozen=True):
    """Keys that vary together, and their values at each step."""

    keys: tuple[str, ...]
    steps: tuple[tuple[str, ...], ...]


class TrialBatch(Struct, frozen=True, kw_only=True):
    """Trials that can follow each other in one workspace."""

    job: "Job"
    trials: list[tuple[int, dict[str, str], str | None]]
    """Each one's number, its own variables, and its `run` if that differs."""
    resident: bool = False
    """The script goes on to the next trial by itself."""


Sheet = TrialBatch
"""The released name."""


class Group(Struct, frozen=True, kw_only=True):
    id: str
    kind: Kind
    name: str
    project: str
    target: str
    created: float
    size: int
    """How many trials it has."""
    origin: str = ""
    """The folder of its file."""
    axes: tuple[Axis, ...] = ()
    """A sweep's trials are the product of these, numbered from 0 with the last changing fastest."""
    only: tuple[int, ...] | None = None
    """The numbers of its trials, if it does not have all of the product."""
    metric: str | None = None
    """The one that says which trial is best."""
    maximize: bool = False
    parallel: int | None = None

    @property
    def numbers(self) -> Iterable[int]:
        return range(self.size) if self.only is None else self.only

    def parameters(self, number: int) -> dict[str, str]:
        found: list[tuple[str, str]] = []
        for axis in reversed(self.axes):
            number, step = divmod(number, len(axis.steps))
            found[:0] = zip(axis.keys, axis.steps[step], strict=True)
        return dict(found)


class Trial(Struct, frozen=True, kw_only=True):
    """A sweep's point, a suite's test or a pipeline's step. The fields are the keys of `farcast trials --json`."""

    number: int
    name: str = ""
    parameters: dict[str, str] = {}
    state: State = "queued"
    exit_code: int | None = None
    reason: str | None = None
    metrics: dict[str, Any] = {}
    job: str | None = None
    """The job that runs or ran it, and has its log."""
    attempts: int = 0
    started: float | None = None
    ended: float | None = None
    outputs: Outputs = "none"
    needs: tuple[int, ...] = ()
    """The numbers of the steps that this step waits for."""

    @property
    def active(self) -> bool:
        return self.state in ACTIVE


def ranked(trials: Iterable[Trial], metric: str | None, *, maximize: bool) -> list[Trial]:
    """The best first. Those that have no score follow, and equals keep their order."""
    sign = -1 if maximize else 1
    return sorted(trials, key=lambda trial: ((score := _score(trial, metric)) is None, sign * (score or 0)))


def best_of(trials: Iterable[Trial], metric: str | None, *, maximize: bool) -> Trial | None:
    scored = (trial for trial in trials if _score(trial, metric) is not None)
    return next(iter(ranked(scored, metric, maximize=maximize)), None)


def _score(trial: Trial, metric: str | None) -> float | None:
    value = trial.metrics.get(metric or "")
    return value if trial.state == "succeeded" and is_number(value) else None


def is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
