"""Stops one trial of a sweep, or one test of a suite. The others go on."""

import time

from msgspec.structs import replace

from farcast.lifecycle import summaries
from farcast.lifecycle.cancel import cancel_all
from farcast.lifecycle.context import Context
from farcast.lifecycle.journals import trials
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import InputError, NotYetError, UnreachableError
from farcast.model.groups import Group, Trial
from farcast.runner.protocol.trials import CANCEL
from farcast.transport.parallel import do_each


def cancel_trial(context: Context, group: Group, number: int) -> None:
    """Returns once the nodes have been told. Any trial worker may be about to take a trial that has not started."""
    if not (trial := find(context, group, number)).active:
        return
    if group.kind != "sweep":
        if not (jobs := context.jobs.of_work(trial.job) if trial.job else ()):
            raise InputError(f"number {number} of {group.id} has not started. Cancel it once it has.")
        cancel_all(context, [job.id for job in jobs if not job.parent])
        return
    workers = [context.jobs.latest_launch(job.id) for job in context.jobs.of_group(group.id) if job.active]
    workers = [launch for launch in workers if trial.job in (None, launch.job)]

    def tell(index: int) -> None:
        agent = context.agent(context.route(workers[index], 0))
        agent.write_job_file(folder=workers[index].folder(0), name=f"{CANCEL}{number}", text="")

    try:
        do_each(tell, range(len(workers)))
    except NotYetError:
        raise InputError(f"some nodes of {group.id} have yet to start, and cannot be told. Try again then.") from None
    trials.fetch(context, workers)
    with context.database.transaction():
        if context.groups.trial(group.id, number) is None:
            dropped = replace(trial, state="cancelled", reason="never started", ended=time.time())
            context.groups.save_trials(group.id, [dropped])


def withdraw_trial(context: Context, group: Group, number: int) -> bool:
    """Takes a trial off its queue, unless a worker has taken it. The sweep must have all the trials of one table."""
    workers = {job.id: context.jobs.submission(job.id).trial_worker for job in context.jobs.of_group(group.id)}
    job, worker = next((job, one) for job, one in workers.items() if one and one.index == number % one.count)
    try:
        agent = context.agent(context.route(context.jobs.latest_launch(job), 0), may_prompt=False)
        if context.groups.trial(group.id, number) or not agent.take_trial(queue=worker.queue, number=number):
            return False
    except UnreachableError:
        return False
    dropped = Trial(number=number, state="cancelled", reason="never started", ended=time.time())
    context.groups.save_trials(group.id, [dropped])
    if sum(count for state, _, _, count in context.groups.tally(group.id) if state == "cancelled") == group.size:
        cancel_all(context, list(workers))  # They may be in a queue, only to find nothing to do.
    return True


def find(context: NodeContext, group: Group, number: int) -> Trial:
    trial = next((trial for trial in summaries.trials_of(context, group) if trial.number == number), None)
    if trial is None:
        raise InputError(f"{group.kind} {group.id} has no trial {number}. `farcast trials {group.id}` lists them.")
    return trial
