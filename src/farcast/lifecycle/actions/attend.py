"""A command that means to deliver a job's outputs says so in the record, and holds a lock for as long as it lives.

A claim in the record without its lock means that the command died. The job is then paused.
"""

import threading

from farcast.lifecycle.actions.notify import notify, tell_attendance
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.observations import Abandoned, Attended
from farcast.model.record import JobRecord
from farcast.runner.shared.files import is_held
from farcast.store.store import Store


def is_attended(store: Store, record: JobRecord) -> bool:
    """Returns whether a living command is fetching the job's outputs, or means to."""
    claims = {"attended": record.attended, "fetching": record.fetching}
    return any(is_held(store.job_file(record.id, lock)) for lock, is_claimed in claims.items() if is_claimed)


def check_fetchers(context: NodeContext, record: JobRecord) -> None:
    """Pauses an ended job if the commands that were to fetch its outputs have died."""
    if not is_attended(context, record) and writer.apply(context.jobs, record.id, Abandoned()).actions:
        notify(context, record.id)


class Attendant:
    """This process expects the job's outputs, until it has them or calls `leave`."""

    def __init__(self, context: NodeContext, job: str) -> None:
        self._context = context
        self._job = job
        self._lock = context.job_lock(job, "attended")
        self._lock.acquire(wait=False)
        writer.apply(context.jobs, job, Attended(present=True))
        self._left = threading.Event()
        self._messenger = None
        if context.home.mentions_notify():
            self._messenger = threading.Thread(target=self._tell_node, daemon=True)
            self._messenger.start()

    def leave(self) -> None:
        """The outputs then wait for a later command, as those of a detached job do."""
        self._left.set()
        writer.apply(self._context.jobs, self._job, Attended(present=False))
        self._lock.release()
        if self._messenger:
            self._messenger.join(5)
            tell_attendance(self._context, self._job, present=False)

    def _tell_node(self) -> None:
        """A node that a batch system or a cloud has yet to provide does not answer at first."""
        while not tell_attendance(self._context, self._job, present=True):
            if self._left.wait(10):
                return
