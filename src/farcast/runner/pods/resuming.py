"""Lets a job on a volume go on in a later pod. Kueue suspends a Job by deleting its pods, and resumes the same Job.

A pod that is told to go seals the outputs and leaves the folder open. Either the rank's next pod begins the next
attempt in it, or a client closes it with the reason that Kubernetes gives.
"""

from __future__ import annotations

import os
import time

from farcast.runner.job import starting
from farcast.runner.job.finalize import clear_leftovers, close_abandoned, finalize
from farcast.runner.job.supervisor import Supervisor
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.resources.leases import Queue
from farcast.runner.shared.files import remove_file, remove_tree
from farcast.runner.storage import outputs, restoring, sealing
from farcast.runner.storage.root import IN_PLACE, NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from farcast.runner.job.workspace import Workspace
    from farcast.runner.protocol.spec import Outcome, Spec
    from farcast.runner.resources.processes import Family
    from farcast.runner.storage.root import JobFolder


def is_interrupted(folder: JobFolder) -> bool:
    return folder.has("scheduled") and folder.ending() is None


def start(folders: Sequence[JobFolder], spec: Spec, secrets: dict[str, str]) -> None:
    """Starts a rank for the first time, or once more. `folders` are those of all ranks."""
    folder = folders[spec["rank"]]
    if is_interrupted(folder) and (ending := next(filter(None, (one.ending() for one in folders)), None)):
        finalize(folder, outcome(ending["cause"], ending["message"], ending["node"], ending["exit_code"]))
        return
    # Every rank comes to the same number, also one whose earlier pod never ran.
    made = [event["attempt"] for one in folders for event in one.events() if event["event"] == "interrupted"]
    spec["attempt"] = max([spec["attempt"], *(attempt + 1 for attempt in made)])
    if is_interrupted(folder):
        spec["force_setup"] = True
        spec["earlier"] = None if folder.has(outputs.MANIFEST) else spec["earlier"]
        for name in ("owner.json", "confirmed", "pid"):
            remove_file(folder.file(name))
    starting.start(folder, spec, secrets, _monitor)
    remove_file(folder.file("scheduled"))


def _monitor(folder: JobFolder, spec: Spec, secrets: dict[str, str]) -> None:
    def abandoned(reason: Outcome, family: Family) -> None:
        if not (is_interrupted(folder) and folder.events()[-1]["event"] == "interrupted"):
            close_abandoned(folder, reason, family)

    starting.monitor(folder, spec, lambda: _ResumableSupervisor(folder, spec, secrets).run(), abandoned)


class _ResumableSupervisor(Supervisor):
    def _stage_in(self, workspace: Workspace, *, is_back: bool) -> None:
        super()._stage_in(workspace, is_back=is_back)
        folder = self._folder
        if not folder.has(outputs.MANIFEST):
            return
        if not restoring.bring_back(folder, folder):
            raise NodeError("the outputs of its last attempt could not be put back. Make room on the volume")
        for name in (outputs.MANIFEST, outputs.UPLOADED, IN_PLACE):
            remove_file(folder.file(name))
        for number in range(1, len(self._spec["outputs"]) + 1):
            remove_tree(folder.file("outputs", str(number)))

    def _close(self, result: Outcome, attempt: int) -> None:
        if result["cause"] != "node_failure" or not self._is_told_to_go():
            super()._close(result, attempt)
            return
        folder = self._folder
        self._record.event("stopping")
        clear_leftovers(folder, self._record, supervised=True)
        sealing.seal_last(folder, self._watch.beat)
        if self._buckets:
            self._buckets.deliver()
        if self._workspace and not outputs.holds_workspace(folder):
            remove_tree(os.path.dirname(self._workspace.path))
        folder.mark("scheduled")
        # A pod that goes before the job has begun has used no attempt.
        self._record.event("interrupted", **result, attempt=attempt if self._placement else attempt - 1)
        Queue(folder.root).leave(folder.name)

    def _is_told_to_go(self) -> bool:
        """Another rank's pod may hear of a suspension sooner than this one."""
        deadline = time.monotonic() + self._spec["peers"]["timeout"]
        while not (reason := self._watch.outside_reason()) and time.monotonic() < deadline:
            self._watch.pause(min(1, deadline - time.monotonic()))
        return reason is not None and reason["cause"] == "node_failure"
