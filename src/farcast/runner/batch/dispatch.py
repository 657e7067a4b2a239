"""Gets a staged launch into an allocation, exactly once however often it is tried."""

from __future__ import annotations

import contextlib
import os
import time

from farcast.runner.batch import dependencies
from farcast.runner.batch.allocation import Allocation
from farcast.runner.batch.system import Missing, NoAnswer, Rejected
from farcast.runner.shared.files import Lock, private_folder, remove_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.batch.system import System
    from farcast.runner.protocol.batch import Request
    from farcast.runner.storage.root import JobFolder

_IN_FLIGHT = 5
"""Seconds that a submission without an answer is given to show up in the queue."""
_LEAST_LEFT = 300


def dispatch(system: System, folder: JobFolder, request: Request, *, anew: bool = False) -> Allocation:
    """Sends the launch to an allocation. `anew` says that its earlier allocation ended before the launch could run."""
    cluster = request["cluster"]
    place = os.path.join(folder.root.folder("allocations", cluster), "lock") if cluster else folder.file("dispatching")
    with Lock(place) as lock:
        allocation = Allocation.of(folder)
        if allocation is None or (anew and (allocation.has("closed") or not allocation.is_whole())):
            allocation = _held(system, folder, request, cluster) if cluster else _own(folder, request)
        elif not allocation.has("closed") and folder.ending() is None:
            allocation.send(folder)
        if not (allocation.handle() or request["by_hand"] or allocation.has("closed")):
            _submit(system, allocation, request, lock)
            if allocation.has("deleted") or (folder.has("cancel") and not cluster):  # While it was on its way.
                system.cancel(str(allocation.handle()))
    return allocation


def dispatch_array(system: System, folders: list[JobFolder], requests: list[Request], script: str) -> Allocation:
    """One array whose jobs are these launches. Its folder has a link to each one's allocation, named by its index."""
    with Lock(folders[0].file("dispatching")) as lock:
        array = Allocation(folders[0].root, folders[0].file("array"))
        members = [Allocation.of(folder) or _own(folder, request) for folder, request in zip(folders, requests)]
        if not array.has("request.json"):
            private_folder(array.path)
            for index, member in enumerate(members):
                with contextlib.suppress(FileExistsError):
                    os.symlink(member.path, array.file(str(index)))
            array.create({**requests[0], "script": script})
        if not (array.handle() or requests[0]["by_hand"]):
            _submit(system, array, requests[0], lock)
        for index, (folder, member) in enumerate(zip(folders, members)):
            if (handle := array.handle()) and member.handle() is None:
                member.set_handle(system.element(handle, index))
                if folder.has("cancel"):  # While it was on its way.
                    system.cancel(system.element(handle, index))
    return array


def _own(folder: JobFolder, request: Request) -> Allocation:
    allocation = Allocation(folder.root, folder.file("batch"))
    allocation.create(request)
    allocation.send(folder)
    return allocation


def _held(system: System, folder: JobFolder, request: Request, cluster: str) -> Allocation:
    """Returns the cluster's allocation, or a new one if that cannot run the job.

    The old one ends after its last job.
    """
    earlier = Allocation.of_cluster(folder.root, cluster)
    # A folder without a request is what a purge, or anyone's allocation as it ended, has left behind.
    for allocation in [one for one in earlier if one.has("request.json") and one.is_of(request.get("home"))][-1:]:
        if (handle := allocation.handle()) and not allocation.has("hosts.json") and not allocation.has("closed"):
            status = system.look([handle]).get(handle)  # One that has started says by itself when it ends.
            if status is None or status.phase == "over":
                allocation.mark("closed")
        with allocation.lock():
            if allocation.is_whole() and not allocation.has("closed") and _serves(allocation, request):
                allocation.send(folder)
                return allocation
            allocation.mark("replaced")
    number = int(os.path.basename(earlier[-1].path)) + 1 if earlier else 1
    allocation = Allocation(folder.root, folder.root.folder("allocations", cluster, str(number)))
    allocation.create(request)
    allocation.send(folder)
    return allocation


def _serves(allocation: Allocation, request: Request) -> bool:
    held = allocation.request()
    for name, wanted in request["shape"].items():
        has = held["shape"].get(name)
        if wanted and not (wanted == has if isinstance(wanted, str) else wanted <= float(has or 0)):
            return False
    length, left = held["seconds"], allocation.seconds_left()
    if length and (request["timeout"] or 0) > length:
        return False
    # A job may ask for all of the allocation's time, and would then never find enough of it left.
    return left is None or left >= min(request["timeout"] or _LEAST_LEFT, (length or _LEAST_LEFT) / 2)


def _submit(system: System, allocation: Allocation, request: Request, lock: Lock) -> None:
    handle = _recover(system, allocation) if allocation.has("asked") else None
    if handle is None:
        allocation.mark("asked")
        try:
            # The command inherits the lock, so a later try waits for it even if this process has been killed.
            handle = dependencies.submit(system, allocation, request["secrets"], lock.descriptor)
        except (Rejected, Missing):
            remove_file(allocation.file("asked"))
            allocation.mark("closed")
            raise
        except NoAnswer:
            allocation.mark("asked")
            if (handle := _recover(system, allocation)) is None:
                raise
    if allocation.handle() is None:
        allocation.set_handle(handle)


def _recover(system: System, allocation: Allocation) -> str | None:
    """Finds the id of a submission that got no answer.

    A job that has started has written its own id down. If two are ever queued, only the one named there runs.
    """
    if handle := allocation.handle() or system.find(allocation.path):
        return handle
    if (age := time.time() - os.stat(allocation.file("asked")).st_mtime) >= _IN_FLIGHT:
        return None
    time.sleep(min(_IN_FLIGHT, _IN_FLIGHT - age))
    return allocation.handle() or system.find(allocation.path)
