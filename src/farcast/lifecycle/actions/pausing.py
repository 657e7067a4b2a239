"""A job is paused while outputs that should have been delivered are not.

A command that means to deliver them holds a lock on a file. If the file is found without its lock, that command died.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from farcast.lifecycle.actions import notifying
from farcast.lifecycle.context import Context
from farcast.model.status import JobStatus
from farcast.runner.shared.files import Lock, is_held, remove_file

_ATTENDED, _FETCHING = "attended", "fetching"
_GONE = {
    _FETCHING: "the command that was fetching them was stopped",
    _ATTENDED: "the command that was following it has gone away",
}


def pause(context: Context, job: str, reason: str, *, link_failed: bool = False) -> bool:
    """False if the nodes hold nothing that is not safe elsewhere."""
    if context.jobs.get(job).outputs != "waiting":
        return False
    context.jobs.update(job, paused=reason.rstrip("."))
    notifying.tell(context, job, node_will=link_failed and os.path.exists(context.job_file(job, _ATTENDED)))
    return True


def unpause(context: Context, job: str) -> None:
    remove_file(context.job_file(job, _ATTENDED))
    if context.jobs.get(job).state == "paused":
        context.jobs.update(job, paused=None)
        notifying.tell(context, job)


def review(context: Context, job: str) -> None:
    """For an ended job whose outputs wait: pauses it if whoever was to fetch them has died."""
    if (marks := _marks(context, job)) and not is_attended(context, job) and context.jobs.get(job).state != "paused":
        pause(context, job, _GONE[marks[0]])


def is_attended(context: Context, job: str) -> bool:
    """Whether a living command is fetching its outputs, or means to."""
    return any(is_held(context.job_file(job, name)) for name in _marks(context, job))


def was_abandoned(status: JobStatus) -> bool:
    """Whether it is paused only because a command died."""
    return status.state == "paused" and (status.reason or "").endswith(tuple(_GONE.values()))


def _marks(context: Context, job: str) -> list[str]:
    return [name for name in _GONE if os.path.exists(os.path.join(context.home.path, "jobs", job, name))]


@contextlib.contextmanager
def fetching(context: Context, job: str) -> Iterator[None]:
    """The caller holds the job's lock."""
    with Lock(path := context.job_file(job, _FETCHING)):
        began = time.time()
        yield
        remove_file(path)
        with contextlib.suppress(OSError), open(context.job_file(job, "fetched"), "x") as first:  # For its timeline.
            first.write(f"{began} {time.time()}")


class Expectation:
    """From now on the job's outputs are expected by this process, until it has them or calls `leave`."""

    def __init__(self, context: Context, job: str) -> None:
        self._context = context
        self._job = job
        self._lock = Lock(context.job_file(job, _ATTENDED))
        self._lock.acquire(wait=False)
        self._left = threading.Event()
        self._messenger = None
        if context.home.mentions_notify():
            self._messenger = threading.Thread(target=self._tell_node, daemon=True)
            self._messenger.start()

    def leave(self) -> None:
        """The outputs then wait for a later command, as those of a detached job do."""
        self._left.set()
        remove_file(self._context.job_file(self._job, _ATTENDED))
        self._lock.release()
        if self._messenger:
            self._messenger.join(5)
            notifying.ask_first_node(self._context, self._job, "attend", present=False)

    def _tell_node(self) -> None:
        """A node that a batch system or a cloud has yet to provide does not answer at first."""
        while not (notifying.ask_first_node(self._context, self._job, "attend", present=True) or {}).get("known"):
            if self._left.wait(10):
                return
