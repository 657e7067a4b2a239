"""Explains why a launch is over when its runners could not say."""

from __future__ import annotations

import re

from farcast.runner.protocol.outcomes import outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.batch.system import JobStatus, System
    from farcast.runner.protocol.events import AttemptOver, Event
    from farcast.runner.protocol.spec import Outcome

BEGINNING = "farcast: the batch script has started"
"""This line marks each start in the batch log, which a requeued job appends to."""
WARNED = "farcast: the scheduler has stopped the job early, for {}"
"""The batch script writes this line with the cause, because the scheduler may then count the job as completed."""
SIGNALLED = "signalled"
"""The cause of an interruption that only the scheduler can explain."""

_MESSAGES = {
    "timeout": "{job} reached its time limit",
    "out_of_memory": "{job} ran out of memory. Ask for more with `resources.memory`",
    "node_failure": "a node of {job} failed",
    "preemption": "{job} was preempted",
    "cancelled": "{job} was cancelled outside Farcast",
}
_LAST_LINES = 5


def interruption(events: list[Event]) -> AttemptOver | None:
    """What a runner said as it gave its node back, unless it has come back since."""
    last = next((event for event in reversed(events) if event["event"] in ("interrupted", "arrived")), None)
    return last if last and last["event"] == "interrupted" else None


def attempts_made(events: list[Event]) -> int:
    return max((event["attempt"] for event in events if event["event"] in ("arrived", "started")), default=0)


def explain(system: System, handle: str, job_status: JobStatus | None, log: str, events: list[list[Event]]) -> Outcome:
    """`job_status` is None if the scheduler has forgotten the job. `events` are each rank's."""
    job, log = f"{system.title} job {handle}", log.rpartition(BEGINNING)[2]
    if job_status and job_status.runs > max(sum(event["event"] == "arrived" for event in one) for one in events):
        events = []  # Its last run did not get as far as the runners, so what they said is about an earlier one.
    logged = _logged_cause(system, log)
    own = next((said for said in map(interruption, events) if said and said["cause"] != SIGNALLED), None)
    detail = f" ({job_status.detail})" if job_status and job_status.detail and job_status.phase == "over" else ""
    cause = job_status.cause if job_status and job_status.cause and logged != "out_of_memory" else logged
    # A runner that vanishes looks like a failed node to the others, whatever has killed it.
    is_preempted = job_status is not None and job_status.cause == "preemption"
    knows_better = is_preempted or cause in ("out_of_memory", "timeout", "cancelled")
    if own and not (own["cause"] == "node_failure" and knows_better):
        return outcome(own["cause"], own["message"], own["node"], own["exit_code"])
    if cause:
        return outcome(cause, _MESSAGES[cause].format(job=job) + detail)
    if job_status and job_status.phase == "waiting":
        return outcome("preemption" if any(map(interruption, events)) else "node_failure", f"{job} was requeued")
    if any(map(interruption, events)):
        return outcome("cancelled", f"{job} was stopped from outside Farcast{detail}")
    if job_status is None and (any(events) or not log.strip()):
        return outcome("lost", f"{job} is gone, and {system.title} no longer knows why")
    said = _log_tail(log) or ". Check that `root` is a folder that all nodes share"
    return outcome(
        "infrastructure", f"{job} ended{detail} before its runner {'did' if any(events) else 'started'}{said}"
    )


def of_failed_launch(system: System, log: str) -> Outcome:
    """Explains a failed launcher, which also fails while the controller restarts or the job is being taken away."""
    log = log.rpartition(BEGINNING)[2]
    words = _log_tail(log)
    cause = "node_failure" if "Unable to contact slurm controller" in words else "infrastructure"
    return outcome(_logged_cause(system, log) or cause, "not every node's runner ran" + words)


def _logged_cause(system: System, log: str) -> str | None:
    signs = [*((WARNED.format(cause), cause) for cause in ("preemption", "timeout")), *system.log_signs]
    return next((cause for pattern, cause in signs if re.search(pattern, log)), None)


def _log_tail(log: str) -> str:
    """The last lines of the log, worded as the end of a message."""
    lines = [line for line in log.splitlines() if line.strip()][-_LAST_LINES:]
    return "\n".join([". Its log ends:", *lines]) if lines else ""
