"""Brings the store and the nodes together. Every step may be repeated, and any command may take it."""

import contextlib
import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from farcast.lifecycle.actions import notifying, pausing
from farcast.lifecycle.context import Context
from farcast.lifecycle.state.assess import Assessment, assess
from farcast.model.errors import FarcastError, InputError
from farcast.model.launch import Launch, NodeReport
from farcast.model.status import JobStatus
from farcast.schedulers.base import Scheduler
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.transport.parallel import try_each

GLANCE = 4.0
"""Seconds that a command which only lists things waits for nodes."""
_ASK_AGAIN = 600
"""Seconds between asking the silent nodes of a job that has ended, which may never answer again."""
_ASK_ALWAYS = 3600
"""Seconds after its end in which every command asks, if they are nodes that have yet to be given back."""
_RELAUNCHED = {"node_failure": "node_failure", "lost": "node_failure", "preemption": "preemption"}
"""The causes that leave no gang to retry by itself, with their name in `retry.when`."""


def catch_up(context: Context, jobs: Sequence[JobStatus]) -> None:
    """For listings: it looks at the nodes without a prompt or a long wait, and takes the steps that are due."""
    reconcile(
        context, [job.id for job in jobs if job.active or not job.unreachable or _is_due(context, job)], glance=True
    )


def reconcile(context: Context, jobs: Sequence[str], *, glance: bool = False) -> None:
    by_scheduler: dict[Scheduler, list[Launch]] = {}
    for job in filter(context.jobs.is_open, jobs):
        launch = context.jobs.launches(job)[-1]
        try:
            by_scheduler.setdefault(context.scheduler(launch.target), []).append(launch)
        except FarcastError as error:
            context.jobs.update(job, unreachable=str(error))

    def settle(scheduler: Scheduler) -> None:
        launches = by_scheduler[scheduler]
        observed = scheduler.observe(launches, seconds=GLANCE if glance else None, may_prompt=not glance)
        running = [
            one for one, (first, *_) in zip(launches, observed, strict=True) if first.has_started and not first.ending
        ]
        _hear_trials(context, running)
        for launch, reports in zip(launches, observed, strict=True):
            if reports[0].wants_workers:
                from farcast.lifecycle.ray.workers import tend

                tend(context, launch, reports[0])
            advance(context, launch, reports)

    for problem in try_each(settle, by_scheduler).values():
        if problem:
            context.warn(str(problem))


def advance(context: Context, launch: Launch, reports: Sequence[NodeReport]) -> None:
    """Takes the step that these reports call for, if any, and records them."""
    cancelled = context.jobs.cancel_requested(launch.job)
    reachable = [report for report in reports if report.unreachable is None]
    if not launch.submitted:
        _finish_submitting(context, launch, reports, cancelled=cancelled)
        return
    if cancelled and any(report.events is not None and not report.ending for report in reachable):
        _cancel_quietly(context, launch)
    if (assessment := assess(launch, reports)) and assessment.cause:  # A node that is gone cannot say how far it got.
        assessment = replace(assessment, attempt=max(assessment.attempt, context.jobs.get(launch.job).attempts))
    if assessment and assessment.cause and reports[0].has_started and (problem := _hear_trials(context, [launch])):
        context.jobs.update(launch.job, unreachable=str(problem))
    elif assessment is None:
        context.jobs.update(launch.job, unreachable=reports[0].unreachable)
        if launch.ended:  # All that they had may be safe already.
            _release(context, launch, all_answer=False)
    elif assessment.cause and not cancelled and _deserves_relaunch(context, launch, assessment):
        from farcast.lifecycle.actions.relaunching import relaunch

        relaunch(context, launch, assessment)
    else:
        if cancelled and assessment.cause and assessment.started is None:  # Its scheduler just says that it is gone.
            assessment = replace(assessment, state="cancelled", reason=None, exit_code=None)
        record(context, launch, assessment)
        if assessment.cause:
            _release(context, launch, all_answer=assessment.unreachable is None)


def record(context: Context, launch: Launch, assessment: Assessment) -> None:
    """An ending, once recorded, stands: a node that comes back later only adds its outputs."""
    with context.database.transaction():
        status, known = context.jobs.get(launch.job), context.jobs.launches(launch.job)[-1]
        if known.attempt != launch.attempt or not context.jobs.is_open(launch.job):
            return
        silent = tuple(rank for rank in assessment.silent if rank in known.silent or not known.ended)
        changes: dict[str, object] = {"unreachable": assessment.unreachable}
        if assessment.unreachable is None:
            changes["last_contact"] = time.time()
        if status.active:
            changes |= {
                "state": assessment.state,
                "reason": assessment.reason,
                "exit_code": assessment.exit_code,
                "attempts": assessment.attempt,
                "started": status.started or assessment.started,
                "ended": assessment.cause and (assessment.ended or time.time()),
            }
        if assessment.cause and not silent and not isinstance(context.scheduler(launch.target), WithTransientNodes):
            changes["open"] = False
        if assessment.cause and (not known.ended or silent != known.silent):
            context.jobs.save_launch(replace(known, ended=True, silent=silent))
        is_news = status.active or known.silent or status.outputs == "none"
        if assessment.cause and assessment.files and is_news and context.has_files(known):
            changes["outputs"] = "waiting"
        elif assessment.uploaded and status.outputs == "none":
            changes["outputs"] = "delivered"
        if assessment.paused and status.active and changes.get("outputs") == "waiting":
            changes["paused"] = assessment.paused
        context.jobs.update(launch.job, **changes)
    if assessment.cause and status.active:
        notifying.tell(context, launch.job)
        pausing.review(context, launch.job)


def _hear_trials(context: Context, launches: Sequence[Launch]) -> FarcastError | None:
    grouped = context.jobs.open_in_groups() if launches else ()
    lanes = [one for one in launches if one.job in grouped and context.jobs.submission(one.job).trial_worker]
    if not lanes:
        return None
    from farcast.lifecycle.journals import trials

    return trials.hear(context, lanes)


def _release(context: Context, launch: Launch, *, all_answer: bool) -> None:
    if isinstance(context.scheduler(launch.target), WithTransientNodes):
        from farcast.lifecycle.actions.releasing import release

        release(context, launch.job, all_answer=all_answer)


def _is_due(context: Context, job: JobStatus) -> bool:
    launch = context.jobs.launches(job.id)[-1]
    with contextlib.suppress(FarcastError):
        costs_money = not launch.released and isinstance(context.scheduler(launch.target), WithTransientNodes)
        if costs_money and abs(time.time() - (job.ended or 0)) < _ASK_ALWAYS:
            return True
    marker = context.job_file(job.id, "asked")
    if os.path.exists(marker) and abs(time.time() - os.stat(marker).st_mtime) < _ASK_AGAIN:
        return False
    with open(marker, "w"):
        return True


def _cancel_quietly(context: Context, launch: Launch) -> bool:
    try:
        context.scheduler(launch.target).cancel(launch, may_prompt=False)
    except FarcastError:
        return False
    return True


def _finish_submitting(context: Context, launch: Launch, reports: Sequence[NodeReport], *, cancelled: bool) -> None:
    """The command that began it has died, unless it still holds the lock."""
    from farcast.lifecycle import validation
    from farcast.lifecycle.actions import submit

    submission = context.jobs.submission(launch.job)
    sweep = submission.group if submission.trial_worker and launch.earlier is None else None
    lock = context.job_lock(sweep or launch.job)
    if not lock.acquire(wait=False):
        return
    try:
        if context.jobs.launches(launch.job)[-1] != launch:
            return
        if silent := next((report.unreachable for report in reports if report.unreachable), None):
            context.jobs.update(launch.job, unreachable=silent)
            return
        if cancelled:
            if not (all(report.ending for report in reports) or _cancel_quietly(context, launch)):
                return
            context.jobs.save_launch(replace(launch, submitted=True))
        elif all(report.events for report in reports) and launch.handle is None:
            context.jobs.save_launch(replace(launch, submitted=True))
        else:
            try:
                secrets = validation.secrets_again(context, launch.job)
            except InputError as error:
                context.jobs.update(launch.job, reason=f"not yet submitted: {error}")
                return
            with contextlib.suppress(FarcastError):  # It is recorded with the job.
                if sweep:
                    from farcast.lifecycle.sweeps import launching

                    launching.hand_over(context, sweep, waits=False)
                else:
                    submit.hand_over(context, launch, submission, secrets, waits=False)
    finally:
        lock.release()
    if (launch := context.jobs.launches(launch.job)[-1]).submitted:
        advance(
            context, launch, context.scheduler(launch.target).observe([launch], seconds=GLANCE, may_prompt=False)[0]
        )


def _deserves_relaunch(context: Context, launch: Launch, assessment: Assessment) -> bool:
    # A runner retries a script that ran out of memory, unless the kernel took the runner too.
    reason = "out_of_memory" if assessment.cause == "out_of_memory" else _RELAUNCHED.get(assessment.cause or "")
    # Nor can runners retry a script's own failure if they lose one of their number while they stop.
    is_own = assessment.cause in ("failure", "timeout") and len(launch.placements) > 1
    if not (reason or is_own) or not context.jobs.get(launch.job).active:
        return False
    submission = context.jobs.submission(launch.job)
    retry = submission.job.retry
    if is_own:
        wanted = not submission.trial_worker and (
            assessment.cause in retry.when or assessment.exit_code in retry.exit_codes
        )
    else:
        wanted = reason in retry.when
    return wanted and assessment.attempt < retry.attempts
