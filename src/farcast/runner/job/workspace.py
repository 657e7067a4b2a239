"""Workspaces: stable folders per cluster and project, each held by one job at a time."""

from __future__ import annotations

import itertools
import os

from farcast.runner.job.finalize import finalize
from farcast.runner.job.setup import SetupRecord
from farcast.runner.shared.files import Lock, read_file, replace_file
from farcast.runner.storage.outputs import holds_workspace
from farcast.runner.storage.root import host_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder, Root

SHARED = "all-nodes"
"""In place of a host's name, for the workspaces of a batch system."""


class Workspace:
    def __init__(self, root: Root, slot: str) -> None:
        self.path = os.path.join(slot, "work")
        self.ledger = os.path.join(slot, "ledger")
        self.lock = Lock(os.path.join(slot, "lock"))
        self._root = root
        self._slot = slot
        self._editable = slot.rpartition("-")[0] + ".editable"

    @classmethod
    def take(cls, folder: JobFolder, spec: Spec) -> Workspace:
        """Takes the first free workspace, so that a lone job always finds the same one warm."""
        for number in itertools.count():
            slot = folder.root.folder("workspaces", spec["cluster"], spec["project"], f"{host_name()}-{number}")
            workspace = cls(folder.root, slot)
            if workspace.claim():
                break
        replace_file(os.path.join(slot, "owner"), folder.name.encode())
        os.makedirs(workspace.path, exist_ok=True)
        return workspace

    def claim(self) -> bool:
        """Locks the workspace, unless a job is in it or still has outputs in it."""
        if not self.lock.acquire(wait=False):
            return False
        if previous := self.owner():
            finalize(previous)
            if holds_workspace(previous) or (previous.has("scheduled") and previous.ending() is None):
                self.lock.release()
                return False
        return True

    def owner(self) -> JobFolder | None:
        name = read_file(os.path.join(self._slot, "owner"))
        return self._root.job(name.decode()) if name else None

    @property
    def setup(self) -> SetupRecord:
        return SetupRecord(self.path, self._slot, self._editable)
