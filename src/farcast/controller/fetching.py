"""Which ended jobs a run of the loop finalizes, and how."""

from collections.abc import Sequence

from farcast.controller.scope import Scope
from farcast.lifecycle.actions import attend
from farcast.lifecycle.context import Context
from farcast.lifecycle.finalize import finalize
from farcast.lifecycle.state.decide import was_abandoned
from farcast.model.errors import FarcastError
from farcast.model.events import Delivery
from farcast.model.job import Job, is_url
from farcast.model.record import JobRecord
from farcast.store.store import Store


def is_due(store: Store, scope: Scope, record: JobRecord) -> bool:
    """A delivery that has failed waits for the user. To repeat it could start a stopped machine again and again."""
    if record.active:
        return False
    if scope.saves_logs and scope.names(record):
        return True
    if record.outputs != "waiting":
        return False
    if scope.lifetime == "forever":
        return not attend.is_attended(store, record) and (not record.pause_code or was_abandoned(record))
    is_claimed = scope.lifetime == "once" and (record.attended or record.fetching)
    return not record.pause_code and (is_claimed or record.parent is not None)


def fetch(context: Context, scope: Scope, records: Sequence[JobRecord]) -> list[Delivery]:
    """Takes the jobs one after another, since they may share a destination. Returns what is yet to be announced."""
    deliveries = []
    for record in records:
        if scope.saves_logs and scope.names(record):
            try:
                deliveries += finalize(context, record.id, fetch=scope.fetches, quiet=True)
            except FarcastError:  # The job is paused, and whoever waits tries again at the end.
                continue
        elif record.parent or scope.lifetime == "forever":
            try:
                finalize(context, record.id)
            except FarcastError as error:
                context.warn(str(error))
        else:
            attend.check_fetchers(context, record)
    return deliveries


def live_outputs(job: Job) -> dict[float, list[int]]:
    """Returns the numbers of the outputs that are fetched while the job runs, by the seconds between two fetches."""
    found: dict[float, list[int]] = {}
    for number, output in enumerate(job.outputs.values(), 1):
        if output.every and not is_url(output.to):
            found.setdefault(output.every, []).append(number)
    return found
