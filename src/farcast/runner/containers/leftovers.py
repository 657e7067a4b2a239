"""Removes a job's container and gives its files to the user. It works from a record, so it needs no supervisor."""

from __future__ import annotations

import os
import stat
import time

from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared import programs
from farcast.runner.shared.files import remove_file, remove_tree
from farcast.runner.storage.root import CONTAINER, REGISTRY_LOGIN, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from farcast.runner.storage.root import JobFolder

_TIMEOUT = 120
_RETRY_FOR = 30
_PATHS_AT_ONCE = 500


def clear(folder: JobFolder, warn: Callable[[str], None], *, stopped: bool) -> None:
    remove_tree(folder.file(REGISTRY_LOGIN))
    record = read_json(folder.file(CONTAINER))
    if record and folder.is_here():
        if not stopped:
            remove_container(record)
        if problem := reclaim(record, record["written"], folder.root.path):
            warn(f"some files that the container wrote still belong to its user: {problem}")
    remove_file(folder.file(CONTAINER))


def remove_container(record: dict[str, Any]) -> None:
    """Removes the container, and tries again if need be. An engine can do nothing while its disk is full."""
    deadline = time.monotonic() + _RETRY_FOR
    while True:
        done = programs.run([record["program"], "stop", "-t", "0", record["name"]], seconds=_TIMEOUT)
        if done.ok or "no such" not in done.complaint.lower():
            done = programs.run([record["program"], "rm", "--force", "--volumes", record["name"]], seconds=_TIMEOUT)
        if done.ok or "no such" in done.complaint.lower() or time.monotonic() > deadline:
            return
        time.sleep(1)


def reclaim(record: dict[str, Any], tops: list[str], root: str) -> str | None:
    """Gives files back to the node's user, and returns what went wrong, if anything.

    Outside `root`, only the files that the job wrote as root change owner.
    """
    if not record["written"]:  # The container writes as the node's user.
        return None
    for top in tops:
        ours = top.startswith(root + "/")
        foreign = [
            path
            for path, status in walk(top, enter_foreign=not ours)
            if status.st_uid != os.getuid()
            and (ours or (stat.S_ISREG(status.st_mode) and not status.st_uid and status.st_ctime >= record["began"]))
        ]
        options = ["--rm", "--user=0", "--network=host", "--security-opt=label=disable", f"--volume={top}:{top}"]
        for start in range(0, len(foreign), _PATHS_AT_ONCE):
            chown = ["--entrypoint=chown", record["image"], "-hR", record["owner"]]
            done = programs.run([record["program"], "run", *options, *chown, *foreign[start : start + _PATHS_AT_ONCE]])
            if not done.ok:
                return done.complaint
    return None


def walk(top: str, *, enter_foreign: bool = True) -> Iterator[tuple[str, os.stat_result]]:
    """Everything under `top` on its file system, which leaves out mounted buckets."""
    pending, device = [top], None
    while pending:
        try:
            status = os.lstat(path := pending.pop())
            device = status.st_dev if device is None else device
            if status.st_dev == device:
                yield path, status
                if stat.S_ISDIR(status.st_mode) and (enter_foreign or status.st_uid == os.getuid()):
                    pending += [f"{path}/{name}" for name in os.listdir(path)]
        except OSError:
            continue


def setup_image(workspace: str) -> str:
    return f"localhost/farcast-setup:{digest_of(os.fsencode(workspace))[:16]}"


def setup_record(workspace: str) -> str:
    return os.path.join(os.path.dirname(workspace), "engine.json")


def remove_setup_image(workspace: str) -> None:
    record = read_json(setup_record(workspace))
    if record and os.path.exists(record["program"]):
        programs.run([record["program"], "rmi", "--no-prune", setup_image(workspace)], seconds=_TIMEOUT)
