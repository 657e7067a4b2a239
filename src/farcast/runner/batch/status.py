"""Asks the scheduler about many launches at once, and closes those that it has ended."""

from __future__ import annotations

import contextlib
import os
import time

from farcast.runner.batch import dependencies, endings
from farcast.runner.batch.allocation import Allocation, request_of
from farcast.runner.batch.dispatch import dispatch
from farcast.runner.batch.system import JobStatus, Missing, NoAnswer, Rejected
from farcast.runner.batch.systems import system_named
from farcast.runner.job.finalize import finalize
from farcast.runner.protocol.outcomes import is_retried, outcome
from farcast.runner.shared.files import private_folder
from farcast.runner.storage.faults import UnlessReadOnly
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.batch.system import System
    from farcast.runner.protocol.events import Event
    from farcast.runner.protocol.spec import Outcome
    from farcast.runner.storage.root import JobFolder, Root

_FRESH = 2.0
"""Seconds for which all of a user's commands share one answer."""
_LONGEST_BACKOFF = 60
_CANCEL_TIMEOUT = 30
"""Seconds beyond its grace after which a runner that ignores a cancellation is left to the scheduler."""


class OpenLaunch:
    """A launch that has been handed over and has not ended on every node."""

    def __init__(self, folders: list[JobFolder], allocation: Allocation) -> None:
        self.folders = folders
        self.allocation = allocation
        self.handle = allocation.handle()
        self.request = request_of(folders[0]) or allocation.request()

    def close(self, reason: Outcome) -> None:
        if self.folders[0].has("cancel"):
            reason = outcome("cancelled")
        for folder in self.folders:
            finalize(folder, reason)


def update(root: Root, launches: list[OpenLaunch], seconds: float | None) -> dict[str, str]:
    """Returns what each waiting launch waits for, by its first folder."""
    waiting: dict[str, str | None] = {}
    for name in {launch.request["system"] for launch in launches}:
        system, own = system_named(name), [launch for launch in launches if launch.request["system"] == name]
        system.timeout = seconds * 0.7 if seconds else system.timeout
        try:
            job_statuses = _ask_scheduler(root, system, sorted({launch.handle for launch in own if launch.handle}))
        except (NoAnswer, Missing) as error:
            waiting.update((launch.folders[0].name, str(error)) for launch in own if not launch.folders[0].events())
            continue
        system = system_named(name)
        for launch in own:
            with contextlib.suppress(NoAnswer), UnlessReadOnly():
                waiting[launch.folders[0].name] = _review(system, launch, job_statuses)
    return {name: words for name, words in waiting.items() if words}


def _ask_scheduler(root: Root, system: System, handles: list[str]) -> dict[str, JobStatus]:
    """Asks the scheduler about these jobs.

    A cached answer only ever says that a job is alive. After a failure, the scheduler is left alone for a while.
    """
    if not handles:
        return {}
    path = os.path.join(root.path, "allocations", f".{system.submitter}.json")
    kept = read_json(path) or {"time": 0, "rest": 0, "jobs": {}}
    age = abs(time.time() - kept["time"])
    if age < kept["rest"]:
        raise NoAnswer(kept["problem"])
    if age < _FRESH and all(handle in kept["jobs"] for handle in handles):
        return {handle: JobStatus(*kept["jobs"][handle]) for handle in handles}
    try:
        found = system.look(handles)
    except NoAnswer as error:
        if system.timeout > _LONGEST_BACKOFF:  # A listing's short wait proves nothing.
            rest = min(_LONGEST_BACKOFF, 2 * kept["rest"] or _FRESH)
            _cache(path, {"time": time.time(), "rest": rest, "problem": str(error), "jobs": {}})
        raise
    alive = {handle: [one.phase, one.detail] for handle, one in found.items() if one.phase != "over"}
    _cache(path, {"time": time.time(), "rest": 0, "jobs": alive})
    return found


def _cache(path: str, answer: object) -> None:
    with contextlib.suppress(OSError):  # A disk that is full or read-only only costs more questions.
        private_folder(os.path.dirname(path))
        write_json(path, answer)


def _review(system: System, launch: OpenLaunch, job_statuses: dict[str, JobStatus]) -> str | None:
    if launch.handle is None and launch.request["by_hand"]:
        return f"not submitted; `cd {launch.allocation.path} && {system.submitter} job.sh` does that"
    if launch.handle is None and launch.folders[0].is_at_work():  # Its allocation's folder has been purged.
        return None
    if launch.handle is None:  # An allocation that ran out may have failed to submit its successor.
        return _move(system, launch) if launch.request["cluster"] and not launch.folders[0].has("cancel") else None
    if launch.handle != launch.allocation.handle():  # It has just been submitted anew.
        return None
    job_status, first = job_statuses.get(launch.handle), launch.folders[0]
    is_over = job_status is None or job_status.phase == "over"
    is_dropped = is_over and not (launch.request["cluster"] or first.events())
    if is_dropped and (why := dependencies.why_never_started(first, job_statuses)):
        launch.close(why)
        return None
    return _follow_up(system, launch, launch.handle, job_status)


def _follow_up(system: System, launch: OpenLaunch, handle: str, job_status: JobStatus | None) -> str | None:
    first, allocation, job = launch.folders[0], launch.allocation, f"{system.title} job {handle}"
    events = [folder.events() for folder in launch.folders]
    if job_status is None or job_status.phase == "over":
        reason = endings.explain(system, handle, job_status, allocation.log(), events)
        if launch.request["cluster"]:
            allocation.mark("closed")
            if _needs_new_allocation(launch, reason, events[0]):
                return _move(system, launch)
        launch.close(reason)
        return None
    spec = first.spec()
    since_cancel = time.time() - os.stat(first.file("cancel")).st_mtime if first.has("cancel") else 0
    is_overdue = spec is not None and since_cancel > spec["grace"] + _CANCEL_TIMEOUT
    if is_overdue and not allocation.has("deleted") and not _is_ending(events[0]):
        system.cancel(handle)
        allocation.mark("deleted")
    said = endings.interruption(events[0])
    if job_status.phase == "waiting" and (said or not events[0] or _has_left(system, handle)):
        if spec and events[0]:
            reason = endings.explain(system, handle, job_status, allocation.log(), events)
            if not is_retried(spec["retry"], reason, endings.attempts_made(events[0])):
                system.cancel(handle)
                launch.close(reason)
                return None
            return f"{job} {job_status.detail}; retrying after: {reason['message']}"
        return f"{job} {job_status.detail}"
    ahead = allocation.inbox()[:1]
    if ahead and ahead != [first.name] and not events[0]:
        return f"waiting for job {ahead[0].partition('-')[0]}, which has the nodes of {job}"
    return f"{job} {job_status.detail}" if job_status.phase == "running" and job_status.detail else None


def _is_ending(events: list[Event]) -> bool:
    """Whether the runner is setting its outputs aside, which may take long and must not be cut short."""
    return any(event["event"] in ("decided", "stopping") for event in events[-3:])


def _has_left(system: System, handle: str) -> bool:
    """Whether the job is back in the queue, though its runner began and reported no interruption.

    Either its node has failed, or the earlier answer is older than the runner's start.
    """
    job_status = system.look([handle]).get(handle)
    return job_status is not None and job_status.phase == "waiting"


def _needs_new_allocation(launch: OpenLaunch, reason: Outcome, events: list[Event]) -> bool:
    """Whether the launch moves to a new allocation. Jobs do not fail because a held allocation has run out."""
    first, spec = launch.folders[0], launch.folders[0].spec()
    if spec is None or first.has("cancel") or first.ending() or not launch.allocation.has("hosts.json"):
        return False
    if events:
        return is_retried(spec["retry"], reason, endings.attempts_made(events))
    return reason["cause"] != "cancelled" and launch.allocation.request()["folders"] != launch.request["folders"]


def _move(system: System, launch: OpenLaunch) -> str | None:
    try:
        handle = dispatch(system, launch.folders[0], launch.request, anew=True).handle()
    except (Rejected, Missing) as error:
        launch.close(outcome("infrastructure", f"{system.title} refused a new allocation for it: {error}"))
        return None
    return f"{system.title} job {handle} is pending"
