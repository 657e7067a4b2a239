"""Orders the steps of pipelines on a host. A step that waits is only a staged folder, and has no process.

Whoever finds that a job has ended reviews the steps that wait for it. Every function can be repeated after a crash.
"""

from __future__ import annotations

import os

from farcast.runner.job import needs
from farcast.runner.job.finalize import close_if_new
from farcast.runner.shared.files import (
    Lock,
    create_file,
    is_held,
    list_folder,
    private_folder,
    remove_file,
    remove_tree,
)
from farcast.runner.storage.record import Record
from farcast.runner.storage.root import ORDERED, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from farcast.runner.protocol.spec import Order, Recipient
    from farcast.runner.storage.root import JobFolder, Root

_LEAST_AT_ONCE = 16
"""So many steps of one pipeline may be started on a host, or one for each CPU. They still queue for what they lease."""


class Steps:
    """Under the host's folder, `followers/FOLDER` lists who waits for that folder.

    `pipelines/ID` lists the steps that are `ready`, those that are `running`, and those that are `expecting` a report
    from another host.
    """

    def __init__(self, root: Root) -> None:
        self._root = root
        self._top = os.path.join(root.path, "hosts", root.host, "steps")
        self.to_report: list[tuple[JobFolder, Recipient]] = []
        """The ended folders that other hosts have yet to hear of."""

    def lock(self) -> Lock:
        return Lock(os.path.join(private_folder(self._top), "lock"))

    def file(self, pipeline: str, name: str) -> str:
        return os.path.join(private_folder(os.path.join(self._top, "pipelines", pipeline)), name)

    def add(self, folder: JobFolder, order: Order) -> None:
        """Takes a staged step in."""
        if order["needs"] and not folder.events():
            with Record(folder) as record:
                record.event("queued", message="waiting for " + _listed([need["name"] for need in order["needs"]]))
        folder.mark(ORDERED)
        if order["remote"]:
            _add_name(self.file(order["pipeline"], "expecting"), folder.name)
        for name in (name for need in order["needs"] for name in need["folders"]):
            _add_name(os.path.join(self._top, "followers", name), folder.name)
            if (source := self._root.job(name)).exists() and name not in order["remote"]:
                source.mark(ORDERED)
        self.pass_on(self._review(folder.name))

    def add_recipient(self, folder: JobFolder, recipient: Recipient) -> None:
        """Notes that a step on another host waits for this folder."""
        followers = private_folder(os.path.join(self._top, "followers", folder.name))
        path = os.path.join(followers, f"@{recipient['pipeline']}-{recipient['host']}")
        known = read_json(path)
        write_json(path, known if known and known["with_outputs"] else recipient)
        if folder.exists():
            folder.mark(ORDERED)
        self.pass_on([folder])

    def pass_on(self, folders: Iterable[JobFolder]) -> None:
        """Reviews the steps that wait for those of these folders that have ended."""
        pending = list(folders)
        while pending:
            if (folder := pending.pop()).ending() is None:
                continue
            followers = os.path.join(self._top, "followers", folder.name)
            for name in list_folder(followers):
                if not name.startswith("@"):
                    pending += self._review(name)
                elif recipient := read_json(os.path.join(followers, name)):
                    self.to_report.append((folder, recipient))
            remove_tree(followers)
            remove_file(folder.file(ORDERED))

    def due(self) -> list[JobFolder]:
        """Returns the steps to start now. The caller starts them before it releases the lock."""
        found = []
        for pipeline in list_folder(top := os.path.join(self._top, "pipelines")):
            ready, running = (os.path.join(top, pipeline, name) for name in ("ready", "running"))
            started = [name for name in list_folder(running) if self._keeps_running(running, name)]
            for entry in sorted(list_folder(ready)):
                folder, is_limited = self._root.job(entry.rpartition("_")[2]), entry.startswith("1")
                if folder.is_gone() or not folder.is_new():
                    remove_file(os.path.join(ready, entry))
                elif is_limited and len(started) >= max(_LEAST_AT_ONCE, os.cpu_count() or 1):
                    break
                else:
                    found.append(folder)
                    if is_limited and folder.name not in started:
                        _add_name(running, folder.name)
                        started.append(folder.name)
            if not (started or list_folder(ready) or self.is_expecting(pipeline) or self.is_listening(pipeline)):
                remove_tree(os.path.join(top, pipeline))
        return found

    def is_expecting(self, pipeline: str) -> bool:
        """Returns whether a step still waits for a report from another host."""
        for name in list_folder(expecting := os.path.join(self._top, "pipelines", pipeline, "expecting")):
            if (folder := self._root.job(name)).is_new() and not folder.is_gone():
                return True
            remove_file(os.path.join(expecting, name))
        return False

    def is_listening(self, pipeline: str) -> bool:
        return is_held(os.path.join(self._top, "pipelines", pipeline, "listening"))

    def is_stranded(self, folder: JobFolder) -> bool:
        """Returns whether the step still lacks a report from another host, and none is arriving."""
        order = spec.get("order") if (spec := folder.spec()) else None
        if order is None or not folder.is_new() or needs.verdict(self._root, order):
            return False
        lock = Lock(self.file(order["pipeline"], "receiving"))
        is_idle = lock.acquire(wait=False)
        lock.release()
        return is_idle

    def _review(self, name: str) -> list[JobFolder]:
        """Makes the step ready or skips it, if that is due. Returns its folder if it has been skipped."""
        spec = (folder := self._root.job(name)).spec()
        order = spec.get("order") if spec else None
        if spec is None or order is None or not folder.is_new() or not (found := needs.verdict(self._root, order)):
            return []
        remove_file(os.path.join(self.file(order["pipeline"], "expecting"), name))
        if found["cause"] != "succeeded":
            with folder.guard():
                close_if_new(folder, found)
            return [folder]
        # A step of several nodes has to start on all of them, and a sweep limits itself.
        is_limited = len(spec["hosts"]) == 1 and not spec["lane"]
        # Sorted by name, the unlimited steps come first, and then each kind by priority.
        _add_name(self.file(order["pipeline"], "ready"), f"{is_limited:d}_{spec['priority'] + 2**127:040d}_{name}")
        return []

    def _keeps_running(self, running: str, name: str) -> bool:
        if (folder := self._root.job(name)).is_gone() or folder.ending():
            remove_file(os.path.join(running, name))
            return False
        return not folder.is_new()


def _add_name(folder: str, name: str) -> None:
    create_file(os.path.join(private_folder(folder), name))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
