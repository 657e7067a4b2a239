"""What was under a job's output paths before it ran. Its outputs are what it has created or changed there since."""

from __future__ import annotations

import os
import stat

from farcast.runner.storage import trees
from farcast.runner.storage.root import BASELINE, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder


def output_paths(spec: Spec, workspace: str) -> list[str]:
    """Where the job's scripts write each of its `outputs`."""
    return [os.path.normpath(os.path.join(workspace, os.path.expanduser(path))) for path in spec["outputs"]]


def note(folder: JobFolder, moment: str, workspace: str, spec: Spec, trial: str = "") -> None:
    """Notes the change times at the `start`, and again when `setup` is `done`.

    A `trial` has a folder of that name in each output.
    """
    noted = read_json(folder.file(BASELINE)) or {}
    kept: dict[str, dict[str, int]] = {}
    if noted and noted["workspace"] != workspace:  # A requeued job has lost its workspace, but not the paths outside.
        kept = dict(zip(noted["sources"], noted["start"]))
        noted.pop("done", None)
    elif moment in noted:
        return
    sources = output_paths(spec, workspace)
    avoided = _avoided(folder, spec, workspace)
    states = [
        kept[source]
        if source in kept
        else {name: found.st_ctime_ns for name, found in trees.walk(os.path.realpath(source), avoided)}
        for source in sources
    ]
    now = trees.clock_after(folder.file("clock"), max((max(state.values(), default=0) for state in states), default=0))
    known = {"under": trial, "began": now, **noted, "workspace": workspace, "sources": sources, moment: states}
    write_json(folder.file(BASELINE), known)


def note_links_replaced(folder: JobFolder) -> None:
    write_json(folder.file(BASELINE), {**read_json(folder.file(BASELINE)), "links_replaced": True})


def trial_of(folder: JobFolder) -> str:
    """Returns the trial whose outputs have not been sealed yet."""
    return str((read_json(folder.file(BASELINE)) or {}).get("under", ""))


def read(folder: JobFolder) -> Baseline | None:
    noted = read_json(folder.file(BASELINE))
    return None if noted is None else Baseline(folder, noted)


def keeps(spec: Spec | None, number: int) -> Callable[[str], bool]:
    """Returns the test of an output's filters, for names without a trial's folder."""
    rules = spec.get("output_rules", []) if spec else []
    if not (0 < number <= len(rules) and rules[number - 1]["filters"]):
        return lambda name: True
    from farcast.runner.shared.filters import Filters

    return Filters(rules[number - 1]["filters"]).keep


def shown(spec: Spec | None, number: int, name: str) -> str:
    """Returns a file's path as the job's script knows it."""
    rules = spec.get("output_rules", []) if spec else []
    top = rules[number - 1]["path"] if 0 < number <= len(rules) else f"output {number}"
    path = os.path.normpath(f"{top if number else '$FARCAST_OUTPUT_DIR'}/{name}")
    return os.fsencode(top if name == os.path.basename(top) else path).decode(errors="replace")


class Baseline:
    def __init__(self, folder: JobFolder, noted: dict[str, Any]) -> None:
        self.spec = folder.spec()
        self.trial: str = noted["under"]
        self.began: int = noted.get("began", 0)
        self.has_links_replaced = "links_replaced" in noted
        """Sealing had got that far when it was killed."""
        self.workspace: str = noted["workspace"]
        self.avoided = _avoided(folder, self.spec, self.workspace)
        done = noted.get("done", noted["start"])
        self.paths = [
            OutputPath(index + 1, path, noted["start"][index], done[index], keeps(self.spec, index + 1))
            for index, path in enumerate(noted["sources"])
        ]


class OutputPath:
    def __init__(
        self, number: int, path: str, start: dict[str, int], done: dict[str, int], keep: Callable[[str], bool]
    ) -> None:
        """`start` and `done` hold change times, by the name under the path."""
        self.number = number
        self.path = path
        self.real = os.path.realpath(path)
        self.start = start
        self.done = done
        self.keep = keep

    def is_new(self, name: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            return name not in self.start
        return self.start.get(name) != status.st_ctime_ns

    def source(self, name: str) -> str:
        return f"{self.real}/{name}" if name else self.real

    def kept_as(self, name: str) -> str:
        """An output that is one file keeps the name that the job file gives it."""
        return name or os.path.basename(self.path)


def _avoided(folder: JobFolder, spec: Spec | None, workspace: str) -> set[str]:
    """Returns Farcast's own folder and the mounted buckets, which may lie under an output path."""
    mounts = [given["path"] for given in spec["remote_inputs"] if given["mode"] == "stream"] if spec else []
    return {folder.root.path, *(os.path.realpath(os.path.join(workspace, os.path.expanduser(one))) for one in mounts)}
