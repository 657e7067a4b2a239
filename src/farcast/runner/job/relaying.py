"""Passes the signals that sites send as warnings, SIGUSR1 and SIGUSR2, on to a job's script exactly once.

A scheduler signals either every process of a job or only the first, which is the monitor. The monitor always passes a
warning on to the supervisor. So a supervisor that gets it twice knows that the script has had it already.
"""

from __future__ import annotations

import os
import signal
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_APART = 0.2
"""Seconds that the monitor waits, because two signals that arrive together count as one."""


def disregard() -> None:
    """Lets this process survive a warning. Unlike ignoring it, this is not handed down to the scripts."""
    for number in WARNINGS:
        signal.signal(number, lambda *_: None)


def to_supervisor(supervisor: int) -> None:
    def relay(number: int, _: object) -> None:
        time.sleep(_APART)
        os.kill(supervisor, number)

    for number in WARNINGS:
        signal.signal(number, relay)


def to_script(deliver: Callable[[int], None]) -> None:
    counts: dict[int, int] = {}

    def decide(number: int) -> None:
        if counts.pop(number) == 1:
            deliver(number)

    def count(number: int, _: object) -> None:
        counts[number] = counts.get(number, 0) + 1
        if counts[number] == 1:
            threading.Timer(3 * _APART, decide, [number]).start()

    for number in WARNINGS:
        signal.signal(number, count)
