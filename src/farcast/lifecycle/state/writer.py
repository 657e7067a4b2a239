"""The only module that writes a job's record. Several commands may do so at once, so it compares and sets."""

import time

from msgspec.structs import replace

from farcast.lifecycle.state.decide import Decision, decide
from farcast.lifecycle.state.observations import Observation
from farcast.model.launch import Launch
from farcast.model.record import TRANSITIONS, Now
from farcast.model.status import JobStatus
from farcast.model.submission import Submission
from farcast.store.jobs import Jobs


def now() -> Now:
    return Now(time.time(), time.monotonic())


def create(
    jobs: Jobs, launch: Launch, submission: Submission, parent: str | None = None, *, created: float | None = None
) -> JobStatus:
    """Records a new job, before any node hears of it. Only an adopted one has been `created` earlier."""
    status = JobStatus(
        id=launch.job,
        name=submission.job.name or launch.job,
        state="queued",
        exit_code=None,
        reason=None,
        target=launch.target.name,
        cluster=launch.cluster,
        attempts=1,
        project=submission.project,
        nodes=len(launch.placements),
        created=created or time.time(),
        last_contact=time.time(),
        commit=submission.commit,
        dirty=submission.dirty,
        group=submission.group,
    )
    jobs.add(status, submission, launch, parent)
    return status


def apply(jobs: Jobs, job: str, observation: Observation) -> Decision:
    """Decides on the record as it is, and decides again if another command has changed it meanwhile."""
    while True:
        before = jobs.record(job)
        decision = decide(before, observation, now())
        after = decision.record
        if after == before:
            return decision
        assert after.state == before.state or after.state in TRANSITIONS[before.state], (before.state, after.state)
        if jobs.compare_and_set(before, after):
            return replace(decision, changed=True)
