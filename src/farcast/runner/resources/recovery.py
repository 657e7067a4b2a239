"""Finds out again what runs on a host, after its queue or the folders of its jobs have been deleted."""

from __future__ import annotations

import os
import sys

from farcast.runner.resources.processes import MARKER, Family, read_each

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from farcast.runner.protocol.machine import Ticket
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import Root


def end_orphans(root: Root) -> None:
    """Kills the processes of jobs whose folders are gone, before their own supervisors have noticed."""
    if sys.platform != "linux":
        return
    names: set[bytes] = set()
    marker = f"{MARKER}=".encode()
    for environment in read_each("environ").values():
        if b"FARCAST_OUTPUT_DIR=" + os.fsencode(root.path) + b"/jobs/" in environment:
            names.update(one[len(marker) :] for one in environment.split(b"\0") if one.startswith(marker))
    for name in map(os.fsdecode, names):
        if root.job(name).is_gone():
            Family(name, adopting=False).end(0)


def tickets(root: Root) -> Iterator[Ticket]:
    """Makes this host's tickets from the folders of its jobs."""

    for folder in root.jobs():
        if not folder.has("owner.json") or folder.has("scheduled") or folder.ending() or not folder.is_here():
            continue
        if spec := folder.spec():
            started = [event["gpus"] for event in folder.events() if event["event"] == "started"]
            yield {**ticket_of(folder.name, spec), "held": started[-1] if started else None}


def ticket_of(folder: str, spec: Spec) -> Ticket:
    """The ticket of a job that holds nothing yet."""
    from farcast.runner.storage.inputs import claims

    demand = spec["demand"] or {"gpus": 0, "eligible": [], "cpus": 0, "memory": 0}
    return {"folder": folder, "priority": spec["priority"], "claims": claims(spec), "held": None, "ports": [], **demand}
