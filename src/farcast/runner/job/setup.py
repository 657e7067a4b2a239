"""What a workspace remembers of its `setup`, from which it follows whether the next job has to run it again."""

from __future__ import annotations

import os
import re

from farcast.runner.shared.files import is_held, list_folder, read_file, remove_file, replace_file
from farcast.runner.storage import inventory


class SetupRecord:
    def __init__(self, workspace: str, slot: str, editable: str) -> None:
        """`editable` is the file in which a project's workspaces note who made the last editable install outside."""
        self._workspace = workspace
        self._slot = slot
        self._editable = editable
        self._key, self._made, self._serves = (os.path.join(slot, f"setup{end}") for end in ("", ".made", ".serves"))
        self._before: inventory.Listing = {}
        self._ignored = [os.path.join(workspace, ".git")]  # Git reorganises its own files.

    def is_done(self, key: str | None) -> bool:
        done, *notes = (read_file(self._key) or b"").decode().split("\n")
        # The key's further lines name the notes that belong with it, which a purge may have taken.
        if key != done or not all(os.path.exists(f"{self._key}.{note}") for note in notes) or self.first_missing():
            return False
        return read_file(self._editable) in (None, os.fsencode(self._slot))

    def first_missing(self) -> str | None:
        """Returns a file that `setup` made in the workspace, and that a job or a purge has removed since."""
        missing = os.path.exists(self._made) and inventory.first_missing(self._made, self._workspace)
        return os.path.relpath(missing, self._workspace) if missing else None

    @property
    def leaves_processes(self) -> bool:
        """It started something in the background. That ends with each job, so each job has to start it again."""
        return os.path.exists(self._serves)

    def forget(self) -> None:
        remove_file(self._key)

    def begin(self, key: str | None) -> None:
        self.forget()
        self._before = inventory.scan(self._workspace, self._ignored) if key else {}

    def end(self, key: str | None, script: str, *, leaves_processes: bool) -> str | None:
        """Returns a warning if this setup has pulled the code from under a job that is running."""
        if key is not None:
            earlier, after = inventory.load(self._made), inventory.scan(self._workspace, self._ignored)
            others = {folder: names - earlier.get(folder, set()) for folder, names in self._before.items()}
            inventory.save(self._made, {folder: names - others.get(folder, set()) for folder, names in after.items()})
            remove_file(self._serves)
            if leaves_processes:
                replace_file(self._serves, b"")
            replace_file(self._key, (f"{key}\nmade" + ("\nserves" if leaves_processes else "")).encode())
        if not self._installs_outside(script):
            remove_file(self._editable)
            return None
        # The shared environment now points at this workspace, so a job in any other has to install again.
        previous = read_file(self._editable)
        replace_file(self._editable, os.fsencode(self._slot))
        if previous and previous != os.fsencode(self._slot) and is_held(os.fsdecode(previous) + "/lock"):
            return (
                "`setup` made an editable install into an environment that a running job of this project also uses, "
                "and both now import this job's code. Give the job `dependencies: pyproject.toml` to keep them apart"
            )
        return None

    def _installs_outside(self, script: str) -> bool:
        if not re.search(r"\bpip3?\s+install\b.*\s(-e|--editable)\b", script):
            return False
        marks = (
            os.path.join(name, mark) for name in list_folder(self._workspace) for mark in ("pyvenv.cfg", "conda-meta")
        )
        return not any(os.path.exists(os.path.join(self._workspace, mark)) for mark in marks)
