"""The lines of a trial worker's `trials.jsonl`. The runner imports this module only for the type checker."""

from __future__ import annotations

from typing import Any, TypedDict

from farcast.runner.protocol.events import Outcome


class TrialProgress(TypedDict, total=False):
    """What is known of a trial once an attempt of it is over."""

    last: Outcome
    """Why the last attempt failed, while the trial waits for another."""
    exit_code: int | None
    message: str
    ended: float
    metrics: dict[str, Any]
    held: bool
    """It has outputs that are only on the nodes."""


class TrialRecord(TrialProgress):
    """A trial's latest record replaces its earlier ones."""

    number: int
    attempts: int
    started: float
    cause: str | None
    """None until the trial has ended."""


class LatestMetrics(TypedDict):
    number: int
    attempt: int
    metrics: dict[str, Any]


class TrialPage(TypedDict):
    records: list[TrialRecord]
    offset: int
    """Where the next page begins."""
    latest: LatestMetrics | None
    full: bool
    """There may be more records already."""


class TrialPages(TypedDict):
    """The agent's answer to `trials`."""

    pages: dict[str, TrialPage]
    """By job folder."""
