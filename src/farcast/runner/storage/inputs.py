"""Puts a job's code and inputs where its scripts expect them."""

from __future__ import annotations

import functools
import os
import time

from farcast.runner.protocol import FORMAT
from farcast.runner.protocol.manifest import ITSELF, decode, difference, digest_of, encode, patched
from farcast.runner.shared.blocks import Blocks
from farcast.runner.shared.files import Lock, remove_file
from farcast.runner.storage.disks import ledgers
from farcast.runner.storage.root import NodeError, Purged, read_json, write_json
from farcast.runner.storage.sync import Syncer
from farcast.runner.storage.trees import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from farcast.runner.gang.watch import Watch
    from farcast.runner.job.workspace import Workspace
    from farcast.runner.protocol.manifest import Manifest
    from farcast.runner.protocol.spec import InputSpec, Spec
    from farcast.runner.storage.root import JobFolder, Root
    from farcast.runner.storage.survey import Survey

_EDITS = ".edits"
_TIMEOUT = 600
"""Seconds to wait for another job's path. The two jobs could deadlock, since each holds its nodes meanwhile."""


def outside_path(path: str) -> str | None:
    """The absolute form of a path on the node, or None if it is relative to the workspace."""
    return os.path.normpath(os.path.expanduser(path)) if path.startswith(("/", "~")) else None


def claims(spec: Spec) -> dict[str, str]:
    """The places outside its workspace that the job fills, which other jobs must leave alone while it runs."""
    contents = {given["path"]: given["snapshot"] for given in spec["inputs"]}
    for part in spec.get("job_inputs", ()):
        contents[part["path"]] = part["snapshot"] or f"{part['job']}/{part['part']}"
    # A mount ends with its job, and a bucket may have changed since another job copied it.
    contents.update((given["path"], spec["job"]) for given in spec["remote_inputs"])
    # Two jobs that wrote to one folder at a time would get each other's files.
    contents.update((path, spec["job"]) for path in spec["outputs"])
    return {path: content for given, content in contents.items() if (path := outside_path(given))}


def place_outside(folder: JobFolder, spec: Spec, watch: Watch, warn: Callable[[str], None]) -> None:
    """Puts the inputs that lie outside the workspace in place."""
    with folder.root.objects.lock(shared=True):
        for target, given in _outside(spec):
            _place_outside(folder, given, target, watch, warn)


def restore_outside(folder: JobFolder, spec: Spec, check: Callable[[], None], warn: Callable[[str], None]) -> None:
    """Puts back what a trial has deleted of them. What it has changed there is no longer ours to overwrite."""
    root = folder.root
    for target, given in _outside(spec):
        with root.objects.lock(shared=True), Lock((ledger := _ledger(root, target)) + ".lock"):
            syncer = Syncer(root.objects, target, ledger, check, own=False)
            changed = syncer.place(_manifest(root, given["snapshot"]), keep_theirs=True)
        if changed and given["existing"] != "keep":
            warn(
                f"a trial has changed {changed[0]}, and later trials get it so. Put `{given['path']}` in the workspace"
            )


def place_code(root: Root, spec: Spec, workspace: Workspace, check: Callable[[], None], *, keeps_edits: bool) -> bool:
    """Brings the workspace to the job's files. Returns False if that has undone an edit which `setup` had made.

    With `keeps_edits`, the files that this job's `setup` has edited earlier stay as it left them.
    """
    noted = read_json(workspace.ledger + _EDITS) or {"key": None, "paths": []}
    edited = set(map(os.fsencode, noted["paths"]))
    with root.objects.lock(shared=True):
        files, only = _due(root, spec, workspace.take_survey(), edited)
        syncer = Syncer(root.objects, workspace.path, workspace.ledger, check, own=True, only=only)
        if edited and not (keeps_edits and noted["key"] == spec["setup_key"]):
            syncer.distrust(edited)
            remove_file(workspace.ledger + _EDITS)
        syncer.place(files)
    return edited.isdisjoint(syncer.written)


def has_edits(workspace: Workspace) -> bool:
    return os.path.exists(workspace.ledger + _EDITS)


def adopt_edits(root: Root, spec: Spec, workspace: Workspace) -> None:
    """Notes which of the job's files `setup` has changed. Later jobs skip that `setup`, and so need its changes."""
    syncer = Syncer(root.objects, workspace.path, workspace.ledger, lambda: None, own=True)
    if edited := syncer.changed(_code(root, spec)):
        noted = {"format": FORMAT, "key": spec["setup_key"], "paths": list(map(os.fsdecode, edited))}
        write_json(workspace.ledger + _EDITS, noted)
        syncer.adopt(edited)


def share_outputs(folder: JobFolder, spec: Spec, warn: Callable[[str], None]) -> None:
    """Warns if another job writes to an output path outside the workspace. A host's queue keeps only its own apart."""
    for given in spec["outputs"]:
        if (target := outside_path(given)) is None or within(target, folder.path):
            continue
        with Lock((ledger := _ledger(folder.root, target)) + ".lock"):
            writers = read_json(ledger + ".writers") or {}
            writers = {name: job for name, job in writers.items() if folder.root.job(name).uses_its_files()}
            write_json(ledger + ".writers", {**writers, folder.name: spec["job"]})
        if rival := next((job for job in writers.values() if job != spec["job"]), None):
            warn(
                f"job {rival} is writing to {given} too, so the outputs of both are mixed. Use a path in the workspace"
            )


def _outside(spec: Spec) -> list[tuple[str, InputSpec]]:
    """Jobs that wait for each other's paths must take them in one order."""
    return sorted({target: given for given in spec["inputs"] if (target := outside_path(given["path"]))}.items())


def _ledger(root: Root, target: str) -> str:
    return os.path.join(ledgers(root, target), digest_of(os.fsencode(target)))


def _due(
    root: Root, spec: Spec, survey: Survey | None, edited: set[bytes]
) -> tuple[Manifest, tuple[Blocks, Collection[bytes]] | None]:
    """Returns the files of the workspace to look at. A survey narrows them, and gives the Syncer its `only`."""
    if survey and spec["snapshot"]:
        wanted = _encoded(root, spec["snapshot"])
        if inner := _inner(root, spec):
            code, hidden = Blocks(wanted), {}
            for at, _ in inner:  # These are all the rows that an input can displace.
                hidden.update(code.starting_with(at + b"/"))
                hidden.update(code.part(at.rsplit(b"/", depth)[0] for depth in range(at.count(b"/") + 1)))
            wanted = b"".join(code.patched(difference(hidden, _with_inputs(hidden, inner))))
        if (due := survey.due(wanted, edited)) is not None:
            return patched({}, due), (survey.ledger, due)
    return _code(root, spec), None


def _code(root: Root, spec: Spec) -> Manifest:
    """Returns the files of the workspace: the code, with the inputs that lie in it."""
    return _with_inputs(_manifest(root, spec["snapshot"]) if spec["snapshot"] else {}, _inner(root, spec))


def _inner(root: Root, spec: Spec) -> list[tuple[bytes, Manifest]]:
    """Returns the inputs that lie in the workspace, each with its path there."""
    inner = (given for given in spec["inputs"] if not outside_path(given["path"]))
    return [(os.fsencode(os.path.normpath(given["path"])), _manifest(root, given["snapshot"])) for given in inner]


def _with_inputs(files: Manifest, inner: list[tuple[bytes, Manifest]]) -> Manifest:
    for at, extra in inner:
        files = _overlaid(files, at, extra)
    return files


@functools.lru_cache(maxsize=None)
def _encoded(root: Root, snapshot: str) -> bytes:
    """A trial worker needs it for as long as it runs, whatever is purged meanwhile."""
    if encoded := root.objects.encoded_manifest(snapshot):
        return encoded
    if (borrowed := root.objects.manifest(snapshot)) is None:
        raise Purged("the list of its files is gone from the node")
    return encode(borrowed)


@functools.lru_cache(maxsize=None)
def _manifest(root: Root, snapshot: str) -> Manifest:
    """Do not change the result."""
    return decode(_encoded(root, snapshot))


def _overlaid(files: Manifest, at: bytes, extra: Manifest) -> Manifest:
    if at == ITSELF:
        return {**files, **{path: entry for path, entry in extra.items() if path != ITSELF}}
    if ITSELF in extra:
        files = {path: entry for path, entry in files.items() if not path.startswith(at + b"/")}
    else:
        files = dict(files)
    parent = at
    while parent:
        files.pop(parent, None)
        parent = os.path.dirname(parent)
    files.update((at if path == ITSELF else at + b"/" + path, entry) for path, entry in extra.items())
    return files


def _place_outside(folder: JobFolder, given: InputSpec, target: str, watch: Watch, warn: Callable[[str], None]) -> None:
    """Places one input under a lock. A host's queue keeps its own jobs apart, but not those of other hosts."""
    root, keep, said = folder.root, given["existing"] == "keep", None
    ledger = _ledger(root, target)
    deadline = time.monotonic() + _TIMEOUT
    while True:
        with Lock(ledger + ".lock"):
            users = read_json(ledger + ".users") or {}
            users = {name: content for name, content in users.items() if root.job(name).uses_its_files()}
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
