"""Puts a job's code and inputs where its scripts expect them."""

from __future__ import annotations

import os
import time

from farcast.runner.protocol.manifest import ITSELF, digest_of
from farcast.runner.shared.files import Lock
from farcast.runner.storage.disks import ledgers
from farcast.runner.storage.root import NodeError, read_json, write_json
from farcast.runner.storage.sync import Syncer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.gang.watch import Watch
    from farcast.runner.job.workspace import Workspace
    from farcast.runner.protocol.manifest import Manifest
    from farcast.runner.protocol.spec import InputSpec, Spec
    from farcast.runner.storage.root import JobFolder, Root

_TIMEOUT = 600
"""Seconds to wait for another job's path. The two jobs could deadlock, since each holds its nodes meanwhile."""


def outside_path(path: str) -> str | None:
    """The absolute form of a path on the node, or None if it is relative to the workspace."""
    return os.path.normpath(os.path.expanduser(path)) if path.startswith(("/", "~")) else None


def claims(spec: Spec) -> dict[str, str]:
    """The places outside its workspace that the job fills, which other jobs must leave alone while it runs."""
    contents = {given["path"]: given["snapshot"] for given in spec["inputs"]}
    # A mount ends with its job, and a bucket may have changed since another job copied it.
    contents.update((given["path"], spec["job"]) for given in spec["remote_inputs"])
    return {path: content for given, content in contents.items() if (path := outside_path(given))}


def place_files(
    folder: JobFolder, spec: Spec, workspace: Workspace | None, watch: Watch, warn: Callable[[str], None]
) -> None:
    """Puts the code and the inputs in place. Without `workspace`, it places only the inputs that lie outside it."""
    root = folder.root
    with root.objects.lock(shared=True):
        outside = {target: given for given in spec["inputs"] if (target := outside_path(given["path"]))}
        for target in sorted(outside):  # Jobs that wait for each other must go in one order.
            _place_outside(folder, outside[target], target, watch, warn)
        if workspace:
            files = _manifest(root, spec["snapshot"]) if spec["snapshot"] else {}
            for given in spec["inputs"]:
                if not outside_path(given["path"]):
                    at = os.fsencode(os.path.normpath(given["path"]))
                    files = _overlaid(files, at, _manifest(root, given["snapshot"]))
            Syncer(root.objects, workspace.path, workspace.ledger, watch.check, own=True).place(files)


def _manifest(root: Root, snapshot: str) -> Manifest:
    manifest = root.objects.manifest(snapshot)
    if manifest is None:
        raise NodeError(f"snapshot {snapshot} is missing from {root.path}. Run the job again.")
    return manifest


def _overlaid(files: Manifest, at: bytes, extra: Manifest) -> Manifest:
    if at == ITSELF:
        return {**files, **{path: entry for path, entry in extra.items() if path != ITSELF}}
    if ITSELF in extra:
        files = {path: entry for path, entry in files.items() if not path.startswith(at + b"/")}
    parent = at
    while parent:
        files.pop(parent, None)
        parent = os.path.dirname(parent)
    files.update((at if path == ITSELF else at + b"/" + path, entry) for path, entry in extra.items())
    return files


def _place_outside(folder: JobFolder, given: InputSpec, target: str, watch: Watch, warn: Callable[[str], None]) -> None:
    """Places one input under a lock. A host's queue keeps its own jobs apart, but not those of other hosts."""
    root, keep, said = folder.root, given["existing"] == "keep", None
    ledger = os.path.join(ledgers(root, target), digest_of(os.fsencode(target)))
    deadline = time.monotonic() + _TIMEOUT
    while True:
        with Lock(ledger + ".lock"):
            users = read_json(ledger + ".users") or {}
            users = {name: content for name, content in users.items() if _may_read(root.job(name))}
            rival = next((name for name, content in users.items() if content != given["snapshot"]), None)
            if rival is None:
                write_json(ledger + ".users", {**users, folder.name: given["snapshot"]})
                syncer = Syncer(root.objects, target, ledger, watch.check, own=False)
                theirs = syncer.place(_manifest(root, given["snapshot"]), keep_theirs=keep)
                break
        whose = f"job {rival.partition('-')[0]}, which has other files at {given['path']}"
        if time.monotonic() > deadline:
            raise NodeError(f"gave up waiting for {whose}. Let that end, or put the input inside the workspace")
        if rival != said:
            said = rival
            warn(f"waiting for {whose}")
        with watch.own_limit("that wait", _TIMEOUT):
            watch.until(lambda: False, 0.5)
    report_theirs(given["path"], theirs, keep=keep, warn=warn)


def _may_read(folder: JobFolder) -> bool:
    return folder.is_at_work() and not any(event["event"] == "decided" for event in folder.events())


def report_theirs(path: str, theirs: list[str], *, keep: bool, warn: Callable[[str], None]) -> None:
    """Warns or fails about `theirs`: the user's own files that stand where the input at `path` has other files."""
    if theirs:
        names = theirs[0] + (f" and {len(theirs) - 1} more" if len(theirs) > 1 else "")
        if not keep:
            raise NodeError(
                f"the input `{path}` would overwrite {names}, which Farcast did not put there. "
                "Move it, choose another path, or give the input `existing: keep`"
            )
        warn(f"kept the node's own {names}, which differs from the input `{path}`")
