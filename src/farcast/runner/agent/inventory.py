"""Says which jobs a node has, whoever has sent them, and what they use of it."""

from __future__ import annotations

import json
import os

from farcast.runner.job.finalize import report
from farcast.runner.protocol.trials import TABLE
from farcast.runner.resources import gpus, machine, sampling
from farcast.runner.resources.leases import Queue
from farcast.runner.shared.files import read_file
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol import answers
    from farcast.runner.protocol.events import Event
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder, Root

_ENDED = b'{"event": "ended",'


def folders(root: Root, *, active: bool) -> list[answers.FolderSummary]:
    """With `active`, only those that have not ended."""
    found = []
    for folder in root.jobs():
        text = read_file(f"{folder.path}/events.jsonl") or b""
        if not (active and _ENDED in text) and (summary := _summary(folder, text)):
            found.append(summary)
    return found


def load(root: Root) -> answers.Load:
    return {"facts": machine.facts(root), "tickets": Queue(root).tickets(), "gpus": gpus.use(None)}


def latest(folder: JobFolder) -> answers.Latest:
    hosts = [event["host"] for event in folder.events() if event["event"] == "arrived"]
    return {"sample": sampling.watch(folder), "host": hosts[-1] if hosts else None}


def describe(folder: JobFolder) -> answers.Adopted:
    if (spec := folder.spec()) is None:
        raise NodeError(f"{folder.path} is gone")
    rules = [(rule["path"], rule["filters"]) for rule in spec.get("output_rules", ())]
    rules = rules or [(path, []) for path in spec["outputs"]]
    rules += [(one["path"], []) for one in spec["remote_inputs"] if one["writable"]]
    return {
        "run": spec["scripts"][-1]["text"] if spec["scripts"] else "true",
        "env": spec["env"],
        "attempts": (spec["lane"] or spec)["retry"]["attempts"],
        "interactive": bool(interactive := spec.get("interactive")),
        "terminal": bool(interactive and interactive["terminal"]),
        "outputs": rules,
        "trials": _trials(folder.root, spec) if spec["lane"] else [],
    }


def _trials(root: Root, spec: Spec) -> list[tuple[int, dict[str, str]]]:
    """Returns the numbers and variables of the trials that a trial worker was sent."""
    objects, numbers = root.objects, spec["lane"] and spec["lane"]["numbers"]
    snapshot = next((one["snapshot"] for one in spec["inputs"] if one["path"] == TABLE), "")
    objects.refresh()
    for entry in (objects.manifest(snapshot) or {}).values() if snapshot else ():
        if objects.find(digest := entry.split()[1].decode()):
            table = json.loads(b"".join(objects.read(digest)))["trials"]
            return [(number, env) for number, env, _ in table if not numbers or number in numbers]
    return []


def _summary(folder: JobFolder, text: bytes) -> answers.FolderSummary | None:
    if (spec := folder.spec()) is None:
        return None
    events = _first_and_last(text) or report(folder) or []
    return {
        "job": spec["job"],
        "attempt": spec["attempt"],
        "rank": spec["rank"],
        "name": spec["name"],
        "hosts": spec["hosts"],
        "cluster": spec["cluster"],
        "named": spec.get("named", False),
        "project": spec["project"],
        "sweep": spec["lane"]["sweep"] if spec["lane"] else None,
        "arrived": os.stat(f"{folder.path}/spec.json").st_mtime,
        "here": len(spec["hosts"]) == 1 or folder.is_here(),
        "delivered": bool(events and events[-1].get("files")) and folder.has("delivered"),
        "events": events,
    }


def _first_and_last(text: bytes) -> list[Event] | None:
    """Returns the start and the end of a job that has ended. A node may have thousands, so the rest is not parsed."""
    starts = [text.find(b'{"event": "started",'), text.find(_ENDED)]
    try:
        return [json.loads(text[at : text.index(b"\n", at)]) for at in starts if at >= 0] if starts[1] >= 0 else None
    except ValueError:
        return None
