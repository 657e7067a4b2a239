"""Has a client send a job's files again, when a purge has taken them between its submission and its start."""

from __future__ import annotations

import time

from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.gang.watch import Watch
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.record import Record
    from farcast.runner.storage.root import JobFolder, Purged

_TIMEOUT = 600
"""Seconds. The job holds its resources while it waits."""


def await_files(folder: JobFolder, spec: Spec, loss: Purged, watch: Watch, record: Record) -> None:
    """Returns once the files are back. Raises Stopped if the attempt has to end first."""
    from farcast.runner.job import job_inputs

    def are_back() -> bool:
        has_parts = not spec.get("job_inputs") or job_inputs.are_here(folder, spec)
        return has_parts and all(root.objects.has_manifest(one) or root.objects.is_borrowed(one) for one in wanted)

    root = folder.root
    wanted = [one for one in (spec["snapshot"], *(given["snapshot"] for given in spec["inputs"])) if one]
    root.objects.notice_losses(is_known=True)
    record.event("notice", message=f"{loss}. Any command that looks at the job sends it again", lacks_files=True)
    deadline = time.monotonic() + _TIMEOUT
    with watch.own_limit("the wait for its files", 2 * _TIMEOUT):
        watch.pause(0.1)
        while not (are_back() or watch.outside_reason() or watch.gang.verdict()):
            if time.monotonic() > deadline:
                raise NodeError(f"{loss}, and no command has sent it again. Run `farcast rerun {spec['job']}`")
            watch.pause(0.2)
    if reason := watch.outside_reason() or watch.gang.verdict():
        raise watch.stop(reason)
    record.event("notice", message="its files have been sent again", lacks_files=False)
