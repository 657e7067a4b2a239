"""Runs the loop's work in threads, so that a slow cloud or a long download holds up nothing else."""

import collections
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import Struct

Result = TypeVar("Result")
Key = tuple[object, ...]
"""Names one piece of work. Its first item is the kind."""


class _Done(Struct, frozen=True):
    at: float
    news: object


class _Result(Struct, frozen=True):
    key: Key
    news: object
    then: Callable[[Any], None] | None
    value: object = None
    error: BaseException | None = None


class Tasks:
    """Only the loop's own thread calls this. The threads are daemons, so they never keep a command from exiting."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.due = math.inf
        """The monotonic time at which the first work that was put off is due."""
        self._wake = wake
        self._running: dict[Key, threading.Thread] = {}
        self._done: dict[Key, _Done] = {}
        self._results: collections.deque[_Result] = collections.deque()

    def start(
        self,
        key: Key,
        work: Callable[[], Result],
        *,
        every: float = 0,
        news: object = None,
        then: Callable[[Result | None], None] | None = None,
    ) -> bool:
        """Starts the work, unless it is running, or ended less than `every` seconds ago and `news` is still the same.

        `then` is later called in the loop's thread, with the result, or with None if the work has raised.
        """
        if key in self._running:
            return False
        if (last := self._done.get(key)) and last.news == news and not self.is_due(last.at + every):
            return False

        def run() -> None:
            try:
                self._results.append(_Result(key, news, then, work()))
            except BaseException as error:
                self._results.append(_Result(key, news, then, error=error))
            self._wake()

        self._running[key] = threading.Thread(target=run, daemon=True)
        self._running[key].start()
        return True

    def is_due(self, moment: float) -> bool:
        """Returns whether the moment has come. If not, the loop wakes then."""
        if moment > time.monotonic():
            self.due = min(self.due, moment)
            return False
        return True

    def finish(self) -> Iterator[BaseException]:
        """Hands on the results of the work that has ended, and yields the errors that it raised."""
        self.due = math.inf
        while self._results:
            result = self._results.popleft()
            del self._running[result.key]
            self._done[result.key] = _Done(time.monotonic(), result.news)
            if result.then:
                result.then(result.value)
            if result.error:
                yield result.error

    def running(self, *kinds: str) -> list[Key]:
        """Work counts as running until `finish` has seen it, so the loop always takes a step after it."""
        return [key for key in self._running if key[0] in kinds]

    def join(self, *kinds: str) -> None:
        for key in self.running(*kinds):
            self._running[key].join()

    def forget(self, seconds: float) -> None:
        """Forgets the work that ended longer ago than this, so that a loop which never ends does not grow."""
        self._done = {key: done for key, done in self._done.items() if time.monotonic() - done.at < seconds}
