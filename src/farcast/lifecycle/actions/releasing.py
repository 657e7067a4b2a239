"""Gives back nodes that exist for one launch, as soon as everything of theirs is safe elsewhere and never before."""

from msgspec.structs import replace

from farcast.lifecycle.context import Context
from farcast.lifecycle.journals import history
from farcast.lifecycle.journals.feeds import has_logs, save_logs
from farcast.model.errors import FarcastError, InfrastructureError, UnreachableError
from farcast.model.launch import Launch


def release(context: Context, job: str, *, all_answer: bool) -> None:
    """Until this succeeds the job stays open, so the next command tries again."""
    launch = context.jobs.launches(job)[-1]
    if not launch.ended:  # The caller's news was of an earlier one.
        return
    scheduler = context.scheduler(launch.target)
    if not launch.released:
        holds_results = launch.silent or context.jobs.get(job).outputs == "waiting"
        try:
            if not scheduler.keeps_files:
                if holds_results or not (all_answer or has_logs(context, launch)):
                    return
                if not save_logs(context, job):
                    raise InfrastructureError("its log could not be fetched, or not be written here")
                history.keep(context, launch)
            _tear_down(context, launch)
            scheduler.release_launch(launch)
        except FarcastError as error:
            context.warn(f"the nodes of {job} could not be given back, and the next command tries again: {error}")
            return
    with context.database.transaction():
        context.jobs.save_launch(replace(launch, released=True))
        if not launch.silent:
            context.jobs.update(job, open=False, unreachable=None)


def vacate(context: Context, launch: Launch, *, has_outputs: bool) -> None:
    """For a launch that another is to replace. The caller holds the job's lock."""
    if launch.released:
        return
    scheduler = context.scheduler(launch.target)
    context.jobs.save_launch(launch)
    if not scheduler.keeps_files:
        if has_outputs:
            from farcast.lifecycle.actions.collect import rescue

            rescue(context, launch.job)
        if not save_logs(context, launch.job):
            raise UnreachableError("the log of its last attempt could not be fetched")
        history.keep(context, launch)
    scheduler.release_launch(launch)
    context.jobs.save_launch(replace(launch, released=True))


def _tear_down(context: Context, launch: Launch) -> None:
    from farcast.lifecycle.clusters import tear_down
    from farcast.lifecycle.rented import CloudScheduler

    scheduler, cluster = context.scheduler(launch.target), context.clusters.get(launch.cluster)
    wanted = cluster and context.jobs.submission(launch.job).job.teardown
    if cluster and wanted and isinstance(scheduler, CloudScheduler) and scheduler.claim_teardown():
        try:
            tear_down(context, cluster, launch.job, [placement.host for placement in launch.placements])
        except FarcastError as error:
            context.warn(str(error))
