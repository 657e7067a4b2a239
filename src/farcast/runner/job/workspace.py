"""Workspaces: stable folders per cluster and project, each held by one job at a time."""

from __future__ import annotations

import itertools
import os
import re

from farcast.runner.job.finalize import finalize
from farcast.runner.shared.files import Lock, is_held, list_folder, read_file, remove_file, replace_file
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

    def is_set_up(self, key: str | None) -> bool:
        if key is None or read_file(os.path.join(self._slot, "setup")) != key.encode():
            return False
        return read_file(self._editable) in (None, os.fsencode(self._slot))

    def begin_setup(self) -> None:
        remove_file(os.path.join(self._slot, "setup"))

    def end_setup(self, key: str | None, script: str) -> str | None:
        """Returns a warning if this setup has pulled the code from under a job that is running."""
        if key is not None:
            replace_file(os.path.join(self._slot, "setup"), key.encode())
        if not self._installs_outside(script):
            remove_file(self._editable)
            return None
        # The shared environment now points at this workspace, so a job in any other has to install again.
        previous = read_file(self._editable)
        replace_file(self._editable, os.fsencode(self._slot))
        if previous and previous != os.fsencode(self._slot) and is_held(os.fsdecode(previous) + "/lock"):
            return (
                "`setup` made an editable install into an environment that a running job of this project also uses, "
                "and both now import this job's code. Start `setup` with `python3 -m venv .venv` to keep them apart"
            )
        return None

    def _installs_outside(self, script: str) -> bool:
        if not re.search(r"\bpip3?\s+install\b.*\s(-e|--editable)\b", script):
            return False
        markers = (os.path.join(name, mark) for name in list_folder(self.path) for mark in ("pyvenv.cfg", "conda-meta"))
        return not any(os.path.exists(os.path.join(self.path, marker)) for marker in markers)
