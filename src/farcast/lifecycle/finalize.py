"""The last steps for a job that has ended: save its logs, collect its outputs, and give its nodes back."""

from farcast.lifecycle.context import Context
from farcast.lifecycle.journals.feeds import save_logs
from farcast.lifecycle.reconcile import reconcile
from farcast.model.errors import FarcastError, OutputsLostError
from farcast.model.events import Delivery


def finalize(context: Context, job: str, *, fetch: bool = True, quiet: bool = False) -> list[Delivery]:
    """Saves the logs, and with `fetch` delivers any outputs that wait."""
    record = context.jobs.record(job)
    if record.controller:
        return []
    try:
        save_logs(context, record.launch)
    except FarcastError as error:
        context.warn(str(error))
    if not (fetch and record.outputs == "waiting"):
        return []
    try:
        return pull(context, job, insist=False, quiet=quiet)
    except OutputsLostError:  # The record says so, and gives the job a failing exit status.
        return []


def pull(
    context: Context, job: str, directory: str | None = None, *, insist: bool = True, quiet: bool = False
) -> list[Delivery]:
    """Collects the outputs, also if they have been delivered before. The arguments are those of `collect`."""
    from farcast.lifecycle.actions.collect import collect

    try:
        return collect(context, job, directory, insist=insist, quiet=quiet)
    finally:
        if context.jobs.get(job).outputs != "waiting" or context.posting:
            reconcile(context, [job])  # A node that was silent has answered now, or the nodes can be given back.
