"""The supervisor's one way to wait, which also notices every reason to stop."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time

from farcast.runner.gang.barriers import Gang
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.storage.root import HEARTBEAT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from farcast.runner.protocol.spec import Outcome, Spec
    from farcast.runner.storage.root import JobFolder

_POLL_INTERVAL = 1.0


class Stopped(Exception):
    """The attempt is over. The gang's verdict says why."""


class Watch:
    def __init__(self, folder: JobFolder, spec: Spec) -> None:
        self.gang = Gang(spec["rank"], len(spec["hosts"]), spec["attempt"], self.wake)
        self.limit: tuple[float, str] | None = None
        """When the attempt times out, by the monotonic clock, and what to say then."""
        self.on_wake: Callable[[], None] | None = None
        """Work that the supervisor's thread does whenever it is woken."""
        self.polls: list[Callable[[], None]] = []
        """What the supervisor's thread calls while it waits: when it is woken, and else once a second."""
        self._folder = folder
        self._signal: str | None = None
        self._heartbeat = time.monotonic()
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGURG):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._signalled)

    def outside_reason(self) -> Outcome | None:
        """A reason to stop that no further attempt could overcome."""
        if self._folder.has("cancel"):
            return outcome("cancelled")
        if self._folder.is_gone():
            return outcome("lost", "the job's folder is gone", self.gang.rank)
        if self._signal:
            return outcome("node_failure", f"its runner was sent {self._signal}, as at a shutdown", self.gang.rank)
        return None

    def has_time_for(self, longest: float) -> bool:
        """Whether another trial may begin, given the seconds that the longest trial so far took."""
        return True

    def after_script(self) -> None:
        """Raises Stopped if a script that has exited with 0 is not done."""

    def check(self) -> None:
        """Raises Stopped if the attempt has to end."""
        self.beat()
        if reason := self.outside_reason():
            self.gang.fail(reason)
        elif self.limit and time.monotonic() >= self.limit[0]:
            self.gang.fail(outcome("timeout", self.limit[1]))
        if self.gang.verdict():
            raise Stopped

    def stop(self, reason: Outcome) -> Stopped:
        self.gang.fail(reason)
        return Stopped()

    @contextlib.contextmanager
    def own_limit(self, what: str, seconds: float | None) -> Iterator[None]:
        """With `seconds`, the time inside does not count against the attempt's limit."""
        limit, began = self.limit, time.monotonic()
        if seconds:
            self.limit = (began + seconds, f"{what} reached its timeout of {seconds:g}s")
        yield
        if seconds:
            self.limit = limit and (limit[0] + time.monotonic() - began, limit[1])

    def beat(self) -> None:
        """Shows a sign of life during long work that nothing may stop."""
        if time.monotonic() - self._heartbeat > HEARTBEAT:
            self._heartbeat = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._folder.file("alive"))

    def pause(self, seconds: float) -> bool:
        """Sleeps until something happens or the time is up. Returns True if something happened."""
        self.beat()
        if not select.select([self._wakeup_reader], [], [], max(0, seconds))[0]:
            return False
        os.read(self._wakeup_reader, 4096)
        if self.on_wake:
            self.on_wake()
        return True

    def until(self, condition: Callable[[], object], seconds: float = float("inf")) -> None:
        """Waits for `condition`, at most `seconds`. Raises Stopped if the attempt has to end first."""
        end = time.monotonic() + seconds
        while not condition():
            for poll in self.polls:
                poll()
            self.check()
            now = time.monotonic()
            if now >= end:
                return
            self.pause(min(now + _POLL_INTERVAL, end, self.limit[0] if self.limit else end) - now)

    def exchange(self, barrier: str, value: object = None) -> list[Any]:
        """Waits for every node to get here, and returns each one's value by rank."""
        self.gang.arrive(barrier, value)
        self.until(lambda: self.gang.passed(barrier))
        result = self.gang.passed(barrier)
        assert result is not None
        if result["verdict"] or not result["whole"]:
            raise Stopped
        return list(result["values"])

    def conclude(self) -> tuple[Outcome, bool]:
        """Waits until every remaining node has cleaned up. Returns their outcome, and whether all could go on."""
        result = self._meet("concluded", self.outside_reason() is None)
        return result["verdict"] or outcome("succeeded", exit_code=0), result["whole"] and all(result["values"])

    def gather(self, barrier: str, value: object) -> list[Any] | None:
        """Collects each node's value by rank after an attempt. Returns None if one of the nodes is gone."""
        result = self._meet(barrier, value)
        return list(result["values"]) if result["whole"] else None

    def _meet(self, barrier: str, value: object) -> dict[str, Any]:
        """Waits at a barrier, even if there is a reason to stop."""
        self.gang.arrive(barrier, value)
        while (result := self.gang.passed(barrier)) is None:
            self.pause(_POLL_INTERVAL)
        return result

    def _signalled(self, number: int, _: object) -> None:
        self._signal = signal.Signals(number).name

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup_writer, b"\0")
