"""Has the batch system hold a pipeline's step back until the jobs that it needs have ended.

The folders have the last word. The batch system does not know whether a sweep's trials have succeeded, and on PBS a job
that is requeued ends well and goes on under another id.
"""

from __future__ import annotations

from farcast.runner.batch.allocation import Allocation
from farcast.runner.job import needs
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from farcast.runner.batch.system import JobStatus, System
    from farcast.runner.protocol.spec import Need, Order, Outcome
    from farcast.runner.storage.root import JobFolder, Root

_FILE = "after.json"
"""In an allocation's folder: the ids of the jobs that it was submitted to wait for."""


def submit(system: System, allocation: Allocation, hidden: Collection[str], lock: int | None = None) -> str:
    """A held allocation runs its launches in the order of their arrival, and so needs no dependencies."""
    request, root = allocation.request(), allocation.root
    if request["cluster"] or (order := order_of(root.job(request["folders"][0]))) is None:
        return system.submit(allocation.path, hidden, lock)
    awaited = _awaited(system, root, order)
    write_json(allocation.file(_FILE), awaited)
    return system.submit(allocation.path, hidden, lock, system.dependency_options(awaited) if awaited else ())


def order_of(folder: JobFolder) -> Order | None:
    order = spec.get("order") if (spec := folder.spec()) else None
    return order if order and order["needs"] else None


def has_moved(system: System, allocation: Allocation, order: Order) -> bool:
    """Returns whether a job that is needed goes on under an id that this allocation has not waited for."""
    known = read_json(allocation.file(_FILE))
    return known is not None and any(one not in known for one in _awaited(system, allocation.root, order))


def why_never_started(folder: JobFolder, job_statuses: dict[str, JobStatus]) -> Outcome | None:
    """Explains a step that the batch system has removed from its queue, if a job that it needs is the cause."""
    if (order := order_of(folder)) is None:
        return None
    if found := needs.verdict(folder.root, order):
        return found if found["cause"] == "skipped" else None
    for need in order["needs"]:
        statuses = [job_statuses.get(handle) for handle in _handles(folder.root, need)]
        if any(status is None or status.phase == "over" for status in statuses):
            return needs.skipped(need)
    return None


def _awaited(system: System, root: Root, order: Order) -> list[str]:
    """Both systems write a dependency as `afterok:ID`. A sweep's idle workers are cancelled, which is no failure."""
    found = (
        f"afterok:{handle}" if need["trials"] is None else f"afterany:{system.array_of(handle)}"
        for need in order["needs"]
        for handle in _handles(root, need)
    )
    return list(dict.fromkeys(found))


def _handles(root: Root, need: Need) -> list[str]:
    """Leaves out the jobs that have ended, since the batch system may have forgotten them."""
    allocations = (Allocation.of(folder) for folder in map(root.job, need["folders"]) if folder.ending() is None)
    return [handle for allocation in allocations if allocation and (handle := allocation.handle())]
