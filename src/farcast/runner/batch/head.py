"""The process that a batch script becomes. It runs each launch of the allocation as a step, and then exits."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from farcast.runner.batch import dependencies, endings
from farcast.runner.batch.allocation import request_of
from farcast.runner.batch.step import Step
from farcast.runner.batch.system import JobStatus, Missing, NoAnswer, Rejected
from farcast.runner.batch.systems import system_named
from farcast.runner.job import needs
from farcast.runner.job.finalize import finalize
from farcast.runner.job.relaying import WARNINGS
from farcast.runner.protocol.outcomes import exit_status, is_retried
from farcast.runner.shared.files import read_file, remove_file
from farcast.runner.storage.root import write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.batch.allocation import Allocation
    from farcast.runner.storage.root import JobFolder

_ASK_AFTER = 3
"""Seconds after which the scheduler is asked for the real time limit. Shorter jobs never trouble it."""
_ASK_AGAIN = 60
_SHORTEST_STEP = 20
_SHELL_PAUSE = 3
"""Seconds within which an open shell shows a sign of life."""


class Head:
    def __init__(self, allocation: Allocation, launcher: list[str]) -> None:
        self._allocation = allocation
        self._launcher = launcher
        self._request = allocation.request()
        self._system = system_named(self._request["system"])
        self._system.timeout = 20
        self._handle = self._system.own_handle()
        self._ends: float | None = None
        self._ask_at = time.monotonic() + _ASK_AFTER
        self._asked = time.monotonic()
        self._signalled = False
        self._warned_of: str | None = None
        self._step: Step | None = None
        self._hosts: list[str] = []

    def run(self) -> int:
        """Returns the batch script's exit status."""
        allocation = self._allocation
        if not self._handle:
            return _fail(f"this script only works when it is given to {self._system.submitter}")
        if (known := allocation.handle()) is None:
            allocation.set_handle(self._handle)
        elif known.partition(".")[0] != self._handle.partition(".")[0]:
            return _fail(f"this script belongs to job {known}, so nothing runs twice")
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._interrupt)
        for number in WARNINGS:
            signal.signal(number, self._warn)
        self._hosts = self._system.hosts()
        self._note_end(self._request["seconds"])
        write_json(allocation.file("hosts.json"), self._hosts)
        if self._request["cluster"]:
            self._hold()
            return 0
        first = allocation.root.job(self._request["folders"][0])
        if (order := dependencies.order_of(first)) and dependencies.has_moved(self._system, allocation, order):
            return self._requeue(lambda: dependencies.submit(self._system, allocation, ()))
        if self._run_step(first) and self._has_retry_left(first) and (self._warned_of or not self._signalled):
            return self._requeue(lambda: self._system.requeue(self._handle, allocation.path))
        ending = first.ending()
        return exit_status(ending) if ending else 1

    def _hold(self) -> None:
        """Runs a cluster's launches until it is idle or out of time. Those that remain go to a new allocation."""
        allocation = self._allocation
        with contextlib.suppress(ImportError):
            import ctypes  # noqa: F401  # Once, for every runner that is forked from here.
        while first := self._await_launch():
            if self._run_step(first):
                break
            allocation.finished(first)
        with contextlib.suppress(FileNotFoundError), allocation.lock():
            allocation.mark("closed")
        if self._signalled:
            return
        for first in map(allocation.root.job, allocation.inbox()):
            request = request_of(first)
            if request and not first.ending() and (not first.has("owner.json") or self._has_retry_left(first)):
                from farcast.runner.batch.dispatch import dispatch

                # The next client tries, and can say why not.
                with contextlib.suppress(NoAnswer, Missing, Rejected, ModuleNotFoundError):
                    dispatch(self._system, first, request, anew=True)

    def _await_launch(self) -> JobFolder | None:
        allocation, idle = self._allocation, self._request["idle"]
        used, shell = time.monotonic(), self._shell_heartbeat()
        while not self._signalled and ((left := self._seconds_left()) is None or left > _SHORTEST_STEP):
            if not allocation.is_whole():
                return None
            if waiting := allocation.inbox():
                return allocation.root.job(waiting[0])
            quiet = time.monotonic() - used
            if quiet > 1 and (latest := self._shell_heartbeat()) != shell:
                used, shell = time.monotonic(), latest
            elif (idle is not None and quiet >= idle) or (quiet > _SHELL_PAUSE and allocation.has("replaced")):
                with allocation.lock():
                    if not allocation.inbox():
                        allocation.mark("closed")
                        return None
            time.sleep(min(0.5, 0.01 + quiet / 200))
        return None

    def _run_step(self, first: JobFolder) -> bool:
        """Runs one launch. Returns True if the launch had to give the nodes up before it was over."""
        request, spec = request_of(first), first.spec()
        if request is None or spec is None or first.ending():
            return False
        step = Step(self._system, self._allocation, request, spec, self._request["seconds"])
        events = [folder.events() for folder in step.folders]
        made, after = max(map(endings.attempts_made, events)), None
        if not made and (order := dependencies.order_of(first)):
            verdict = needs.verdict(first.root, order) or needs.skipped(order["needs"][0])
            if verdict["cause"] == "skipped":
                for folder in step.folders:
                    finalize(folder, verdict)
                return False
        if made:
            after = endings.explain(self._system, self._handle, JobStatus("waiting"), self._allocation.log(), events)
            if first.has("cancel") or _has_lost_a_rank(first) or not is_retried(spec["retry"], after, made):
                for folder in step.folders:
                    finalize(folder, after)
                return False
            # Another node's clock has timed the last event, and may be ahead of this one.
            waited = max(0, time.time() - events[0][-1]["time"]) if events[0] else float("inf")
            resume = time.monotonic() + spec["retry"]["delay"] - waited
            while time.monotonic() < resume and not self._signalled and not first.has("cancel"):
                time.sleep(0.2)
        os.write(2, f"{endings.BEGINNING}\n".encode())
        remove_file(self._allocation.file("launcher.log"))
        if self._signalled:
            return True
        self._step = step
        step.start(self._launcher, self._hosts, made + 1 if made else spec["attempt"], after)
        if self._signalled:
            step.interrupt()
        step.wait(self._seconds_left)
        if (said := endings.interruption(first.events())) and said["cause"] == endings.SIGNALLED:
            self._ask_for_cause()
        return first.ending() is None

    def _ask_for_cause(self) -> None:
        script = os.fsdecode(read_file(self._allocation.file("job.sh")) or b"")
        with contextlib.suppress(NoAnswer, Missing):
            self._warned_of = self._system.early_stop(self._handle, script)
        if self._warned_of:
            os.write(2, f"{endings.WARNED.format(self._warned_of)}\n".encode())

    def _has_retry_left(self, first: JobFolder) -> bool:
        if _has_lost_a_rank(first):
            return False
        spec, said = first.spec(), endings.interruption(first.events())
        if said and self._warned_of:
            said = {**said, "cause": self._warned_of}
        return bool(spec and said and not first.has("cancel") and is_retried(spec["retry"], said, said["attempt"]))

    def _requeue(self, submit: Callable[[], str]) -> int:
        try:
            self._allocation.set_handle(submit())
        except (NoAnswer, Missing, Rejected) as error:
            return _fail(f"could not requeue the job: {error}")
        return 0

    def _warn(self, number: int, _: object) -> None:
        if self._step:
            self._step.warn(number)

    def _interrupt(self, *_: object) -> None:
        self._signalled = True
        if self._request["cluster"]:
            with contextlib.suppress(OSError):
                self._allocation.mark("closed")
        if self._step:
            self._step.interrupt()

    def _seconds_left(self, notice: float = 0) -> float | None:
        """Within `notice` of the end, the scheduler is asked again, since it may have moved the end."""
        now = time.monotonic()
        is_near = (
            self._ends is not None and self._asked < self._ends - notice - _ASK_AFTER and self._ends - notice <= now
        )
        if (now >= self._ask_at or is_near) and not self._signalled:
            self._asked, self._ask_at = now, now + _ASK_AGAIN
            with contextlib.suppress(NoAnswer, Missing):
                self._note_end(self._system.seconds_left(self._handle))
                self._ask_at = float("inf")
        return self._ends and self._ends - time.monotonic()

    def _note_end(self, seconds: float | None) -> None:
        self._ends = seconds and time.monotonic() + seconds
        with contextlib.suppress(OSError):  # A full disk is no reason to give the nodes up.
            write_json(self._allocation.file("ends.json"), seconds and time.time() + seconds)

    def _shell_heartbeat(self) -> int:
        """Returns a number that changes while `farcast ssh` has a shell on one of the nodes."""
        try:
            with open(self._allocation.file("in-use"), "rb") as file:
                return os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return 0


def _has_lost_a_rank(first: JobFolder) -> bool:
    """A rank whose folder is closed would not come back, so only a new launch can go on."""
    request = request_of(first)
    return request is not None and any(first.root.job(name).ending() for name in request["folders"])


def _fail(message: str) -> int:
    os.write(2, f"farcast: {message}\n".encode(errors="replace"))
    return 1
