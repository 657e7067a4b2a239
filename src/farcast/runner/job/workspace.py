"""Workspaces: stable folders per cluster and project, each held by one job at a time."""

from __future__ import annotations

import itertools
import os
import time

from farcast.runner.job.finalize import finalize
from farcast.runner.job.setup import SetupRecord
from farcast.runner.protocol import manifest as manifests
from farcast.runner.shared.files import Lock, list_folder, private_folder, read_file, remove_tree, replace_file
from farcast.runner.storage.outputs import holds_workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder, Root
    from farcast.runner.storage.survey import Survey

SHARED = "all-nodes"
"""In place of a host's name, for the workspaces of a batch system."""
_SURVEY_HOLDS = 3
"""Seconds."""

_surveys: dict[str, tuple[str, Survey, float]] = {}
"""By slot: the job that had been there last, what it had left, and when that was found."""


class Workspace:
    def __init__(self, root: Root, slot: str) -> None:
        self.path = os.path.join(slot, "work")
        self.ledger = os.path.join(slot, "ledger")
        self.lock = Lock(os.path.join(slot, "lock"))
        self._survey: tuple[Survey | None, float] = (None, 0)
        self._root = root
        self._slot = slot
        self._editable = slot.rpartition("-")[0] + ".editable"

    @classmethod
    def take(cls, folder: JobFolder, spec: Spec) -> Workspace:
        """Takes the first free workspace, so that a lone job always finds the same one warm."""
        for number in itertools.count():
            slot = folder.root.folder("workspaces", spec["cluster"], spec["project"], f"{folder.root.host}-{number}")
            workspace = cls(folder.root, slot)
            if workspace.is_open_to(spec) and workspace.claim():
                break
        replace_file(os.path.join(slot, "owner"), folder.name.encode())
        workspace.prepare(spec)
        return workspace

    def note_survey(self, owner: JobFolder, survey: Survey) -> None:
        """Keeps a survey from after `owner` ended, for a process that is forked from this one."""
        _surveys[self._slot] = (owner.name, survey, time.monotonic())

    def take_survey(self) -> Survey | None:
        """Returns the survey once, if it was made just before this job took the workspace."""
        (survey, found), self._survey = self._survey, (None, 0)
        return survey if time.monotonic() - found < _SURVEY_HOLDS else None

    def homes(self) -> set[str]:
        """The ids of the clients whose jobs have run here. Version 0.1 noted none, and a purge may take the notes."""
        return set(list_folder(os.path.join(self._slot, "homes")))

    def is_open_to(self, spec: Spec) -> bool:
        """Several clients may share a login. Each has its own workspaces in a cluster that it has named."""
        return not spec.get("named") or self.homes() <= {spec["home"]}

    def prepare(self, spec: Spec) -> None:
        """Readies the workspace for the job that has just taken it."""
        homes = self.homes()
        if (home := spec.get("home")) and home not in homes:
            private_folder(os.path.join(self._slot, "homes", home))
        if not os.path.exists(self.ledger):
            # Without the ledger, nothing tells the code that has since been deleted from what belongs here.
            # Version 0.1, which noted no homes, wrote none for a job without files.
            if list_folder(self.path) and spec["snapshot"] and (homes or self._root.objects.manifest(spec["snapshot"])):
                self.setup.forget()
                remove_tree(self.path)
            replace_file(self.ledger, manifests.encode({}))
        os.makedirs(self.path, exist_ok=True)

    def claim(self) -> bool:
        """Locks the workspace, unless a job is in it or still has outputs in it."""
        if not self.lock.acquire(wait=False):
            return False
        if previous := self.owner():
            finalize(previous)
            is_due_back = previous.has("scheduled") and previous.ending() is None
            # The lock's file may have been purged under a running job.
            if holds_workspace(previous) or is_due_back or previous.uses_its_files():
                self.lock.release()
                return False
            if (survey := _surveys.pop(self._slot, None)) and survey[0] == previous.name:
                self._survey = survey[1:]
        return True

    def owner(self) -> JobFolder | None:
        if name := read_file(os.path.join(self._slot, "owner")):
            return self._root.job(name.decode())
        # The note has been purged, but the jobs' folders say where they ran. A shared workspace is its first rank's.
        rank = "-0" if os.path.basename(self._slot).startswith(f"{SHARED}-") else ""
        starts = {
            folder.name: event["time"]
            for folder in (self._root.jobs() if os.path.isdir(self.path) else ())
            for event in (folder.events() if folder.name.endswith(rank) else ())
            if event["event"] == "started" and event["workspace"] == self.path
        }
        return self._root.job(max(starts, key=starts.__getitem__)) if starts else None

    @property
    def setup(self) -> SetupRecord:
        return SetupRecord(self.path, self._slot, self._editable)
