"""Stays with a job that this command launches: shows it, handles Ctrl-C, and sums it up."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from farcast.api.handle import JobHandle
from farcast.cli.screen import Screen
from farcast.model.errors import Detached, FarcastError
from farcast.model.status import JobStatus
from farcast.model.units import counted, format_duration

if TYPE_CHECKING:
    from farcast.api.group import GroupHandle

_CANCELLED = 130
_LOGS = "farcast logs {id}"
_SAME_INTERRUPT = 1.0
"""Seconds. `timeout` and CI systems signal a process and then its group."""


def launch(screen: Screen, submit: Callable[[], JobHandle], *, detach: bool, on_success: str = _LOGS) -> int:
    """Returns the exit status. `on_success` is the command to suggest then."""
    interrupts = _Interrupts(screen)
    job = interrupts.job = submit()
    status = job.status(refresh=False)
    if detach or job.by_hand:
        print(job.id)
        done = "Wrote" if job.by_hand else "Submitted"
        following = "attach" if job.has_terminal else "logs -f"
        screen.say(f"{done} {status.name} to {status.target}. Next: farcast {following} {job.id}", "note")
        return 0
    return _stay(screen, job, interrupts, on_success)


def again(screen: Screen, job: JobHandle) -> int:
    """Stays with a job that another command has launched. Without a terminal to ask on, an interrupt only detaches."""
    interrupts = _Interrupts(screen, unasked="d")
    interrupts.job = job
    return _stay(screen, job, interrupts, _LOGS)


def _stay(screen: Screen, job: JobHandle, interrupts: "_Interrupts", on_success: str) -> int:
    status = job.status(refresh=False)
    screen.say(f"Job {job.id} ({status.name}) on {status.target}", "note")
    screen.prefixed, screen.may_be_raw = status.nodes > 1, job.has_terminal
    leave = job.attend()
    try:
        with contextlib.closing(job.attach()) as events:
            for event in events:
                screen.show(event)
        screen.flush()
        interrupts.job = None
    except Detached:
        leave()
        screen.flush()
        if not interrupts.cancelling:
            screen.say(f"Detached; the job goes on. Next: farcast attach {job.id}, or farcast cancel {job.id}")
        return _CANCELLED if interrupts.cancelling else 0
    return finish(screen, job, on_success)


def launch_group(screen: Screen, submit: "Callable[[], GroupHandle]", *, detach: bool) -> int:
    """Shows each trial or step as it ends, and then the table. Returns the exit status."""
    from farcast.cli import trials

    interrupts = _Interrupts(screen)
    handle = interrupts.job = submit()
    group, is_pipeline = handle.group, handle.group.kind == "pipeline"
    size = counted(group.size, "step" if is_pipeline else "trial")
    if detach or any(job.by_hand for job in handle.jobs()[:1]):
        print(group.id)
        screen.say(f"Submitted {size} to {group.target}. Next: farcast trials {group.id}", "note")
        return 0
    screen.say(f"{group.kind.capitalize()} {group.id} ({group.name}): {size} on {group.target}", "note")
    screen.prefixed = is_pipeline and (group.size > 1 or handle.status(refresh=False).nodes > 1)
    try:
        for count, trial in enumerate(handle.watch(logs=is_pipeline), 1):
            line = trials.step_line(trial) if is_pipeline else trials.line(trial)
            screen.say(f"[{count}/{group.size}] {line}", "" if trial.state == "succeeded" else "bad")
        screen.flush()
        interrupts.job = None
    except Detached:
        if not interrupts.cancelling:
            advice = f"farcast trials {group.id}, or farcast cancel {group.id}"
            screen.say(f"Detached; the {group.kind} goes on. Next: {advice}")
        return _CANCELLED if interrupts.cancelling else 0
    if not is_pipeline:
        trials.show(screen, handle, handle.trials(refresh=False))
    status = handle.wait()
    sum_up(screen, status)
    again = "" if status.state == "succeeded" else f", or farcast rerun {group.id} --failed"
    screen.say(f"Next: farcast logs {group.id} --trial NUMBER{again}", "note")
    return status.exit_status


def finish(screen: Screen, job: JobHandle, on_success: str = _LOGS) -> int:
    """Fetches an ended job's outputs, and says how it went. Returns its exit status."""
    status = job.status(refresh=False)
    sum_up(screen, status)
    was_paused, status = status.state == "paused", job.wait()
    if was_paused:
        sum_up(screen, status)
    explain(screen, job, was_shown=True)
    advice = {"succeeded": on_success, "failed": "farcast ssh {id} to look around, or farcast rerun {id}"}
    screen.say(
        "Next: " + advice.get(status.state, "farcast rerun {id}").format(id=job.id, cluster=status.cluster), "note"
    )
    return status.exit_status


def explain(screen: Screen, job: JobHandle, *, was_shown: bool) -> None:
    """Shows a failed job's error, unless it is the end of the log that `was_shown`, and the likely remedy."""
    if job.status(refresh=False).state != "failed" or (failure := job.failure()) is None:
        return
    if failure.lines and (failure.is_buried or not was_shown):
        title = f"Node {failure.node} failed first:" if job.status(refresh=False).nodes > 1 else "Its error:"
        screen.say("\n".join([title, *(f"  {line.expandtabs()}" for line in failure.lines)]))
    if failure.remedy:
        screen.say(failure.remedy, "warning")


def sum_up(screen: Screen, status: JobStatus) -> None:
    screen.say(summary(status), "good" if status.state == "succeeded" else "bad")


def summary(status: JobStatus) -> str:
    took = f" after {format_duration(status.ended - status.started)}" if status.started and status.ended else ""
    attempts = f" on attempt {status.attempts}" if status.attempts > 1 else ""
    state = {"lost": "was lost", "paused": "is paused", "skipped": "was skipped", "cancelled": "was cancelled"}.get(
        status.state, status.state.replace("_", " ")
    )
    return f"{status.kind.capitalize()} {status.id} {state}{took}{attempts}" + (
        f": {status.reason}" if status.reason else ""
    )


class _Interrupts:
    """Decides inside the signal handler, so that following can go on exactly where it was."""

    def __init__(self, screen: Screen, unasked: str = "c") -> None:
        self.job: JobHandle | GroupHandle | None = None
        """Until there is one, an interrupt unwinds the submission, which withdraws what it has sent."""
        self.cancelling: threading.Thread | None = None
        self._screen = screen
        self._last = -_SAME_INTERRUPT
        self._asking = False
        self._unasked = unasked
        self._on_terminal = os.isatty(0) and os.isatty(2)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._received)

    def _received(self, number: int, _: object) -> None:
        last, self._last = self._last, time.monotonic()
        if self._last - last < _SAME_INTERRUPT and not self._on_terminal:
            return
        if self.job is None:
            raise KeyboardInterrupt
        if self.cancelling:
            self.cancelling.join(2)
            raise Detached
        if self._asking or (self._on_terminal and number == signal.SIGTERM):
            raise Detached
        answer = self._ask() if self._on_terminal else self._unasked
        if answer == "d":
            raise Detached
        if answer == "c":
            self._screen.say(f"Cancelling {self.job.id}", "note")
            self.cancelling = threading.Thread(target=self._cancel, args=(self.job,), daemon=True)
            self.cancelling.start()

    def _ask(self) -> str:
        self._asking = True
        try:
            while True:
                os.write(2, b"\n[c]ancel the job, [d]etach and leave it running, or [k]eep watching? ")
                line = os.read(0, 1024).decode(errors="replace")
                if (answer := line.strip().lower()[:1] if line else "d") in ("c", "d", "k"):
                    return answer
        finally:
            self._asking = False

    def _cancel(self, job: "JobHandle | GroupHandle") -> None:
        try:
            job.cancel(wait=False)
        except FarcastError as error:
            self._screen.say(f"error: {error}", "bad")
            self._last = -_SAME_INTERRUPT
            os.kill(os.getpid(), signal.SIGTERM)  # There is nothing left to wait for.
