"""Tells the user how a job ended, from its first node. Marks in the job's folder keep the client from repeating it."""

from __future__ import annotations

import os
import time

from farcast.runner.shared import messages
from farcast.runner.shared.files import Lock
from farcast.runner.storage.outputs import undelivered

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.spec import Notify, Spec
    from farcast.runner.storage.root import JobFolder

_STATES = {"succeeded": "succeeded", "failure": "failed", "timeout": "timed_out"}
_STATES.update(out_of_memory="failed", infrastructure="failed", stall="failed")
"""The state to report for each cause. After any other, the client may yet retry elsewhere, or the user knows."""


def lock(folder: JobFolder) -> Lock:
    """The supervisor holds this lock from before the job is seen to have ended, so the node has the first try."""
    return Lock(folder.file("telling"))


def notify_ending(folder: JobFolder, spec: Spec, notify: Notify) -> None:
    ending = folder.ending()
    if ending and ending["cause"] not in ("lost", "node_failure", "preemption") and (why := ending.get("paused")):
        _notify(folder, spec, notify, "paused", why)
    elif ending and ending["cause"] in _STATES:
        _notify(folder, spec, notify, _STATES[ending["cause"]], ending["message"])


def await_client(folder: JobFolder, spec: Spec, notify: Notify, pause: Callable[[float], object]) -> None:
    """If a command was following the job and does not come for the outputs, the user has to hear it from here."""
    deadline, seen = time.monotonic() + notify["after"], _last_heartbeat(folder)
    while "paused" in notify["when"] and folder.has("attended") and undelivered(folder):
        if all(folder.has(f"told-paused-{channel}") for channel in messages.channels(notify)):
            return
        if seen != _last_heartbeat(folder):
            deadline, seen = time.monotonic() + notify["after"], _last_heartbeat(folder)
        elif time.monotonic() >= deadline:
            with lock(folder):
                _notify(folder, spec, notify, "paused", "the command that was following it has gone away")
            return
        pause(0.2)


def claim(folder: JobFolder, event: str, channels: list[str]) -> list[str]:
    """Claims an event. Returns the channels on which the caller, and nobody else, is to send it."""
    with lock(folder):
        due = [channel for channel in channels if not folder.has(f"told-{event}-{channel}")]
        for channel in due:
            folder.mark(f"told-{event}-{channel}")
    return due


def _last_heartbeat(folder: JobFolder) -> int:
    try:
        return os.stat(folder.file("attended")).st_mtime_ns
    except FileNotFoundError:
        return 0


def _notify(folder: JobFolder, spec: Spec, notify: Notify, state: str, reason: str) -> None:
    event = messages.event_of(state)
    if event not in notify["when"]:
        return
    subject, text = messages.compose(spec["job"], spec["name"], state, reason, notify["console"])
    for channel in messages.channels(notify):
        if not folder.has(f"told-{event}-{channel}"):
            try:
                messages.send(notify, channel, subject, text)
                folder.mark(f"told-{event}-{channel}")
            except (messages.MessageError, OSError):
                continue  # The client tries when it hears of the end, and can say what went wrong.
