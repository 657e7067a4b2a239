"""Talks to many nodes at once. Daemon threads, unlike a pool's, never keep an interrupted command from exiting."""

import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from farcast.model.errors import FarcastError, UnreachableError

Item = TypeVar("Item")
Result = TypeVar("Result")

prompting = threading.Lock()
"""Held while the user is being asked for a password. One prompt shows at a time, and no time limit cuts it short."""
_AFTER_PROMPT = 10


class Task(Generic[Result]):
    """Runs a function in a thread, which starts at once."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._result: list[Result] = []
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def result(self) -> Result:
        self._thread.join()
        if self._error:
            raise self._error
        return self._result[0]

    def outcome(self, deadline: float | None = None, name: str = "the node") -> Result | FarcastError:
        """The result, or the error that the work is expected to raise. `deadline` is by the monotonic clock."""
        self._thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        while prompting.locked() and not self.done:
            self._thread.join(0.1)
            if not prompting.locked():
                self._thread.join(_AFTER_PROMPT)
        if self._result:
            return self._result[0]
        if self._error is None:
            return UnreachableError(f"{name} is unreachable (no answer in time)")
        if isinstance(self._error, FarcastError):
            return self._error
        raise self._error

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._result.append(work())
        except BaseException as error:
            self._error = error


def try_each(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    seconds: float | None = None,
    name: Callable[[Item], str] = str,
) -> dict[Item, Result | FarcastError]:
    if len(items := list(items)) == 1 and seconds is None:  # A thread would only add its own start and end.
        try:
            return {items[0]: work(items[0])}
        except FarcastError as error:
            return {items[0]: error}
    deadline = None if seconds is None else time.monotonic() + seconds
    tasks = {item: Task(functools.partial(work, item)) for item in items}
    return {item: task.outcome(deadline, name(item)) for item, task in tasks.items()}


def do_each(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    seconds: float | None = None,
    name: Callable[[Item], str] = str,
) -> dict[Item, Result]:
    """Lets all finish, then raises the first error."""
    results = {}
    for item, result in try_each(work, items, seconds, name).items():
        if isinstance(result, FarcastError):
            raise result
        results[item] = result
    return results
