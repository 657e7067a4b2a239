"""Keeps one command's requests within a cloud's rate limit, however many machines it rents at once."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from farcast.model.backoff import Backoff
from farcast.model.errors import InputError

Value = TypeVar("Value")

THROTTLED = Backoff(0.25, 8)
"""The pauses after a cloud has said to slow down without saying for how long."""
THROTTLED_FOR = 300
"""Seconds after which such a cloud counts as unreachable."""
_MARGIN = 1.03
"""Two requests may arrive closer together than they were sent."""


class Pace:
    """Spaces requests out. Entering it waits until the next may be sent, and the interval counts from leaving it."""

    def __init__(self, cloud: str, seconds: float, burst: int = 1) -> None:
        self._cloud = cloud
        self._usual = seconds
        self._burst = burst
        self._due = 0.0
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        name = f"FARCAST_{self._cloud.upper()}_RATE"
        try:
            factor = float(text := os.environ.get(name) or "1")
        except ValueError:
            factor = 0
        if not 0 < factor < math.inf:
            raise InputError(f"{name} is `{text}`. Make it a number above 0, such as 2 for twice the usual rate limit.")
        return self._usual * _MARGIN / factor

    def wait(self) -> None:
        with self:
            pass

    def __enter__(self) -> None:
        allowance = (self._burst - 1) * self.seconds
        self._lock.acquire()
        try:
            time.sleep(max(0, self._due - allowance - time.monotonic()))
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._due = max(self._due, time.monotonic()) + self.seconds
        self._lock.release()


class Shared(Generic[Value]):
    """A request whose answer many threads want. One request serves all who asked before it was sent."""

    def __init__(self, read: Callable[[], Value], pace: Pace | None = None) -> None:
        self._read = read
        self._pace = pace
        self._last: tuple[float, Value] | None = None
        self._lock = threading.Lock()

    def __call__(self, age: float = 0) -> Value:
        """`age` is how many seconds old the answer may be."""
        oldest = time.monotonic() - age
        with self._lock:
            if self._last is None or self._last[0] < oldest:
                if self._pace:
                    self._pace.wait()
                self._last = time.monotonic(), self._read()
            return self._last[1]
