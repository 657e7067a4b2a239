"""Finds out again what runs on a host, after its queue, the folders of its jobs or their runners have gone."""

from __future__ import annotations

import os
import sys

from farcast.runner.resources.processes import MARKER, Family, read_each

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from farcast.runner.protocol.machine import Ticket
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder, Root


def end_orphans(root: Root) -> None:
    """Kills the processes of jobs whose folders are gone, before their own supervisors have noticed."""
    for name in _folders_with_processes(f"FARCAST_OUTPUT_DIR={root.path}/jobs/"):
        if root.job(name).is_gone():
            Family(name, adopting=False).end(0)


def end_earlier_attempts(folder: JobFolder) -> None:
    """Kills what any rank of this job has left on this host. It is called before the new attempt starts a script."""
    for name in _folders_with_processes(f"{MARKER}={folder.name.rsplit('-', 2)[0]}-"):
        Family(name, adopting=False).end(0)


def _folders_with_processes(text: str) -> set[str]:
    """Returns the job folders that the processes with this text among their variables belong to."""
    environments = read_each("environ").values() if sys.platform == "linux" else ()
    wanted, marker = os.fsencode(text), f"{MARKER}=".encode()
    variables = (one for environment in environments if wanted in environment for one in environment.split(b"\0"))
    return {os.fsdecode(one[len(marker) :]) for one in variables if one.startswith(marker)}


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
