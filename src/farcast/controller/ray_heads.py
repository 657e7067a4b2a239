"""What a run of the loop does for the Ray heads among its jobs: it gets their workers, and runs their scripts."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from farcast.controller.scope import Scope
from farcast.controller.tasks import Tasks
from farcast.lifecycle.context import Context
from farcast.lifecycle.reconcile import Look
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.decide import WAIT_FOR_WORKERS
from farcast.model.launch import NodeReport
from farcast.model.record import JobRecord

if TYPE_CHECKING:
    from farcast.runner.protocol.events import Phase

_SERVE_EVERY = 5


class RayHeads:
    def __init__(self, context: Context, scope: Scope, tasks: Tasks) -> None:
        self.looks: dict[str, Look] = {}
        """The latest look at each job. Only that shows whether it is a head that asks for something."""
        self._context = context
        self._scope = scope
        self._tasks = tasks
        self._began = writer.now()
        self._without_workers: set[str] = set()

    def serve(self, records: Sequence[JobRecord]) -> None:
        workers: dict[str | None, list[object]] = {}
        for record in records:
            workers.setdefault(record.parent, []).append((record.id, record.state))
        for record in records:
            look = self.looks.get(record.id)
            if look is None or look.launch.attempt != record.launch.attempt:
                continue
            head = look.first
            if (following := self._scope.following) and following.drives and (call := _driver_call(head)):
                from farcast.lifecycle.actions.drive import drive

                work = partial(drive, self._context, look.launch, call)
                self._tasks.start(("driver", record.id, call["attempt"]), work, every=math.inf)
            if head.wants_workers:
                from farcast.workloads import ray

                news = (len(head.events or ()), record.cancel, workers.get(record.id))
                every = self._scope.interval(_SERVE_EVERY) if record.active else math.inf
                work = partial(ray.serve, self._context, look.launch, head)
                self._tasks.start(("workers", record.id), work, every=every, news=news)

    def lacks_first_workers(self, record: JobRecord) -> bool:
        """The workers of the minimum are submitted with their head, so that the job needs no client afterwards."""
        if record.id in self._without_workers or writer.now().since(self._began) > WAIT_FOR_WORKERS:
            return False
        if not (submission := self._context.jobs.submission(record.id)).worker_offers:
            self._without_workers.add(record.id)
            return False
        from farcast.workloads import ray

        look = self.looks.get(record.id)
        return look is None or not ray.has_asked_for_minimum(submission.job, look.first)


def _driver_call(head: NodeReport) -> "Phase | None":
    """Returns the event with which a Ray head asks a client to run its script, while that request stands."""
    last = next((e for e in reversed(head.events or []) if e["event"] in ("phase", "retrying", "decided")), None)
    return last if last and last["event"] == "phase" and last["phase"] == "driver" else None
