"""When to look at a job again."""

import math
import time
from collections.abc import Collection

from msgspec import Struct

from farcast.controller.scope import Lifetime
from farcast.model.backoff import Backoff
from farcast.model.record import JobRecord

SETTLED = 600
"""Seconds between tries at what has failed before, and between asking nodes that may never answer again."""
PER_JOB = 0.001
"""The least seconds between two looks at a target's active jobs, for each of them."""
_COSTLY = 3600
"""Seconds after a job's end in which every listing asks its silent nodes, if they have yet to be given back."""
_WINDING_DOWN = 0.2
_WORKERS = 5
_UNSUBMITTED = Backoff(0.2, 2)
_BLOCKED = Backoff(0.1, 5)
_AWAITED = Backoff(0.02, 1, 1.05)
_AWAITED_IN_QUEUE = Backoff(0.5, 15, 1.05)
"""A batch system is shared, so it is asked more rarely."""


class _Looks(Struct, frozen=True):
    """The looks at one job since its situation last changed."""

    situation: object
    number: int
    last: float
    due: float | None


class Pacer:
    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._looks: dict[str, _Looks] = {}

    def note(self, job: str, due: float | None) -> None:
        """Notes a look, with the seconds after which the state machine wants another."""
        known = self._looks.get(job) or _Looks(None, 0, 0, None)
        self._looks[job] = _Looks(known.situation, known.number + 1, time.monotonic(), due)

    def keep_only(self, jobs: Collection[str]) -> None:
        self._looks = {job: looks for job, looks in self._looks.items() if job in jobs}

    def wanted_in(self, job: str) -> float | None:
        return looks.due if (looks := self._looks.get(job)) else None

    def looks_in_vain(self, record: JobRecord) -> int:
        """Returns how many looks in a row have found the job in the situation that it is in."""
        if (looks := self._looks.get(record.id)) is None:
            return 0
        situation = (record.launch.attempt, record.launch.submitted, record.code, bool(record.unreachable))
        if looks.situation != situation:
            looks = self._looks[record.id] = _Looks(situation, 1, looks.last, looks.due)
        return looks.number

    def due(self, record: JobRecord, *, is_winding_down: bool, has_queue: bool) -> float:
        """Returns the monotonic time of the next look."""
        if (looks := self._looks.get(record.id)) is None:
            return -math.inf
        if is_winding_down:
            return looks.last + _WINDING_DOWN
        if self._lifetime == "once":
            return math.inf
        pause = _unattended(record, has_queue) if self._lifetime == "forever" else self._awaited(record, has_queue)
        return looks.last + min(pause, looks.due or pause)

    def _awaited(self, record: JobRecord, has_queue: bool) -> float:
        if not record.launch.submitted:
            backoff = _UNSUBMITTED
        elif record.parent:
            return _WORKERS
        else:
            backoff = _BLOCKED if record.code else _AWAITED_IN_QUEUE if has_queue else _AWAITED
        return backoff.pause(self.looks_in_vain(record) - 1)


def is_worth_asking(record: JobRecord, *, holds_nodes: bool) -> bool:
    """Returns whether to ask an ended job's silent nodes. They may never answer, and each try holds a listing up."""
    costs_money = holds_nodes and not record.launch.released and abs(time.time() - (record.ended or 0)) < _COSTLY
    return costs_money or abs(time.time() - (record.asked or 0)) >= SETTLED


def _unattended(record: JobRecord, has_queue: bool) -> float:
    if not record.active:
        return SETTLED if record.outputs == "waiting" else 60
    if record.unreachable:
        return 30
    return min(30, max(2, (time.time() - record.created) / 4)) if has_queue else 2
