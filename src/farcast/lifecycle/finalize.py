"""The last steps for a job that has ended: save its logs, collect its outputs, and give its nodes back."""

from farcast.lifecycle.context import Context
from farcast.lifecycle.journals.feeds import save_logs
from farcast.lifecycle.reconcile import reconcile
from farcast.model.errors import FarcastError
from farcast.model.events import Delivery


def finalize(context: Context, job: str, *, fetch: bool = True, quiet: bool = False) -> list[Delivery]:
    """Saves the logs, and with `fetch` delivers any outputs that wait."""
    record = context.jobs.record(job)
    try:
        save_logs(context, record.launch)
    except FarcastError as error:
        context.warn(str(error))
    return pull(context, job, insist=False, quiet=quiet) if fetch and record.outputs == "waiting" else []


def pull(
    context: Context, job: str, directory: str | None = None, *, insist: bool = True, quiet: bool = False
) -> list[Delivery]:
    """Collects the outputs, also if they have been delivered before. The arguments are those of `collect`."""
    from farcast.lifecycle.actions.collect import collect

    deliveries = collect(context, job, directory, insist=insist, quiet=quiet)
    if context.jobs.get(job).outputs != "waiting":
        reconcile(context, [job])  # A node that was silent has answered now, or the nodes can be given back.
    return deliveries
