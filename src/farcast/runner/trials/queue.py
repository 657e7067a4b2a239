"""The trial queue of the workers that see one folder. Each worker adds its share, and any may take from all."""

from __future__ import annotations

import os

from farcast.runner.protocol.trials import RECORDS
from farcast.runner.shared.files import list_folder, read_file, remove_tree, replace_file
from farcast.runner.storage.root import read_json_lines
from farcast.runner.trials import records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from farcast.runner.protocol.spec import TrialWorkerSpec
    from farcast.runner.storage.root import JobFolder, Root


def join(folder: JobFolder, worker: TrialWorkerSpec) -> None:
    """Adds a worker's share as soon as the worker has been accepted, so that its trials need not wait for it."""
    for number in worker["done"]:
        folder.root.folder("sweeps", worker["pool"], "taken", str(number))
    folder.root.folder("sweeps", worker["pool"], "taken")
    workers = folder.root.folder("sweeps", worker["pool"], "lanes")
    replace_file(os.path.join(workers, str(worker["index"])), folder.name.encode())


def take(root: Root, queue: str, number: int) -> bool:
    """Returns False if someone else has. It uses `mkdir`, which alone has one winner on every parallel file system."""
    try:
        os.mkdir(os.path.join(root.folder("sweeps", queue, "taken"), str(number)))
    except FileExistsError:
        return False
    return True


def _restore(root: Root, queue: str) -> None:
    """Makes a purged queue again from its workers' folders."""
    specs = {folder: folder.spec() for folder in root.jobs()}
    workers = {
        folder: worker
        for folder, spec in specs.items()
        if spec and not spec["rank"] and (worker := spec["lane"]) and worker["pool"] == queue
    }
    for folder in workers:
        for record in read_json_lines(folder.file(RECORDS)):
            root.folder("sweeps", queue, "taken", str(record["number"]))
    for folder, worker in workers.items():
        join(folder, worker)


def _is_idle(folder: JobFolder) -> bool:
    """Returns whether the worker has not started, and has no trial of an earlier launch to try again."""
    if not ((spec := folder.spec()) and (worker := spec["lane"])):
        return False
    has_started = any(event["event"] in ("started", "ended") for event in folder.events())
    return not (has_started or records.interrupted(folder, worker))


def keep_only(root: Root, queues: Collection[str]) -> None:
    for name in list_folder(os.path.join(root.path, "sweeps")):
        if name not in queues:
            remove_tree(os.path.join(root.path, "sweeps", name))


class TrialQueue:
    def __init__(self, root: Root, worker: TrialWorkerSpec, numbers: list[int]) -> None:
        self._root = root
        self._worker = worker
        self._numbers = numbers
        self._taken = os.path.join(root.path, "sweeps", worker["pool"], "taken")
        self._workers = os.path.join(root.path, "sweeps", worker["pool"], "lanes")
        self._present: set[str] = set()
        self._left: list[int] = []

    def has_more(self) -> bool:
        while self._left or self._add_new_shares():
            if not os.path.exists(os.path.join(self._taken, str(self._left[-1]))):
                return True
            self._left.pop()
        return False

    def take(self) -> int | None:
        """Takes the lowest number that is free."""
        self._add_new_shares()
        while self.has_more():
            if take(self._root, self._worker["pool"], number := self._left.pop()):
                return number
        return None

    def idle_workers(self) -> list[JobFolder]:
        """The workers that have nothing to start for, among those whose shares this worker has seen."""
        self._present = self._present or set(list_folder(self._workers))
        names = (read_file(os.path.join(self._workers, index)) for index in sorted(self._present))
        folders = (self._root.job(name.decode()) for name in names if name)
        return list(filter(_is_idle, folders))

    def _add_new_shares(self) -> bool:
        """Adds the shares of workers that have joined since the last call.

        Returns True if there were trials in them.
        """
        if not (os.path.isdir(self._taken) and os.path.exists(os.path.join(self._workers, str(self._worker["index"])))):
            _restore(self._root, self._worker["pool"])
        count = self._worker["count"]
        if len(self._present) == count:
            return False
        present = set(filter(str.isdigit, list_folder(self._workers)))
        new, self._present = present - self._present, present | self._present
        brought = [number for index in new for number in self._numbers[int(index) :: count]]
        if brought:
            self._left = sorted([*self._left, *brought], reverse=True)
        return bool(brought)
