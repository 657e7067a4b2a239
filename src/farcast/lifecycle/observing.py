"""Turns what a launch's nodes say into an observation for the state machine."""

from collections.abc import Sequence

from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.assess import assess
from farcast.lifecycle.state.decide import Decision
from farcast.lifecycle.state.observations import Reports, Rules, Unreachable
from farcast.model.launch import Launch, NodeReport
from farcast.schedulers.capabilities import WithTransientNodes


def report(context: NodeContext, launch: Launch, reports: Sequence[NodeReport]) -> Decision:
    """Records the reports. A trial worker counts as ended only once its last trials are in the store."""
    submission, scheduler = context.jobs.submission(launch.job), context.scheduler(launch.target)
    if submission.trial_worker and reports[0].has_started and (found := assess(launch, reports)) and found.cause:
        from farcast.lifecycle.journals import trials

        if problem := trials.fetch(context, [launch]):
            return writer.apply(context.jobs, launch.job, Unreachable(str(problem)))
    workers = context.jobs.open_children(launch.job) if submission.job.ray else ()
    rules = Rules(
        retry=submission.job.retry,
        is_trial_worker=submission.trial_worker is not None,
        holds_nodes=isinstance(scheduler, WithTransientNodes),
        keeps_files=scheduler.keeps_files,
        has_workers=any(not worker.unreachable for worker in workers),
    )
    return writer.apply(context.jobs, launch.job, Reports(launch, reports, rules))
