"""Gives back nodes that exist for one launch, after copying what would go with them."""

from farcast.lifecycle.actions import teardown
from farcast.lifecycle.context import CommandContext, Context
from farcast.lifecycle.journals import history
from farcast.lifecycle.journals.feeds import has_logs, save_logs
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.assess import Assessment
from farcast.lifecycle.state.observations import Released, Vacating
from farcast.model.errors import FarcastError, UnreachableError
from farcast.model.launch import Launch


def release(context: Context, launch: Launch, *, all_answer: bool) -> None:
    """Until this succeeds the job stays open, so the next command tries again."""
    with context.job_lock(launch.job, "release"):
        scheduler = context.scheduler(launch.target)
        if context.jobs.record(launch.job).launch.released:
            return
        if not (scheduler.keeps_files or all_answer or has_logs(context, launch)):
            return
        try:
            _copy_journals(context, launch)
            teardown.submit_if_last(context, launch)
            scheduler.release_launch(launch)
        except FarcastError as error:
            context.warn(
                f"the nodes of {launch.job} could not be given back, and the next command tries again: {error}"
            )
        else:
            writer.apply(context.jobs, launch.job, Released(launch.attempt))


def vacate(context: CommandContext, launch: Launch, ended: Assessment) -> None:
    """Releases a launch that another is to replace. The caller holds the job's lock."""
    if launch.released:
        return
    scheduler = context.scheduler(launch.target)
    launch = writer.apply(context.jobs, launch.job, Vacating(launch.attempt, ended.silent)).record.launch
    if ended.files and not scheduler.keeps_files:
        from farcast.lifecycle.actions.collect import rescue

        rescue(context, launch.job)
    _copy_journals(context, launch)
    scheduler.release_launch(launch)
    writer.apply(context.jobs, launch.job, Released(launch.attempt))


def _copy_journals(context: NodeContext, launch: Launch) -> None:
    if not context.scheduler(launch.target).keeps_files:
        if not save_logs(context, launch):
            raise UnreachableError("its log could not be fetched, or not be written here")
        history.keep(context, launch)
