"""Deletes what a node no longer needs, and never what is running or has not been delivered."""

from __future__ import annotations

import contextlib
import os
import time

from farcast.runner.containers import stored
from farcast.runner.environments.cache import Cache
from farcast.runner.job.finalize import finalize
from farcast.runner.job.workspace import SHARED, Workspace
from farcast.runner.protocol import JOB_INPUTS
from farcast.runner.shared.files import Lock, list_folder, remove_tree, tree_size
from farcast.runner.storage.outputs import undelivered
from farcast.runner.storage.root import ENVIRONMENTS, NodeError, read_json
from farcast.runner.trials import queue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from farcast.runner.protocol.answers import Garbage
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder, Root

_OLD_RUNNER = 30 * 86400
_TIMEOUT = 5
"""Seconds. A client that has probed this host holds its snapshots, until it exits if the job went elsewhere."""


def remove_workspaces(
    root: Root, cluster: str, home: str | None = None, projects: Collection[str] | None = None
) -> int:
    """Removes this host's workspaces of a cluster, and those that it shares. Returns the bytes freed.

    With `home`, those that another client uses stay. One that names no client goes if it is of one of `projects`.
    """
    top, paths, is_shared = os.path.join(root.path, "workspaces", cluster), [], False
    for project in list_folder(top):
        found = [
            os.path.join(top, project, name)
            for name in list_folder(os.path.join(top, project))
            if name.rpartition("-")[0] == root.host or name == root.host + ".editable" or name.startswith(SHARED)
        ]
        slots = [path for path in found if os.path.isdir(path)]
        own = [slot for slot in slots if _leave(root, slot, home, is_own_project=not projects or project in projects)]
        paths += found if own == slots else own
        is_shared = is_shared or own != slots
    for path in filter(os.path.isdir, paths):
        if not Workspace(root, path).claim():
            raise NodeError(f"a job is still running in {path}, or has outputs there. Wait for it, or pull them.")
    freed = sum(map(tree_size, paths))
    for path in paths:
        if os.path.exists(os.path.join(path, "engine.json")):
            from farcast.runner.containers.leftovers import remove_setup_image

            remove_setup_image(os.path.join(path, "work"))
        remove_tree(path)
    for folder in [*{os.path.dirname(path) for path in paths}, top]:
        with contextlib.suppress(OSError):  # It has other hosts' workspaces, or one of those has just removed it.
            os.rmdir(folder)
    mirrors = os.path.join(root.path, "mirrors", cluster)
    if os.path.isdir(mirrors) and not (is_shared or _has_open_job(root, cluster, home)):
        with Lock(os.path.join(root.path, "mirrors", ".lock")):  # Hosts that share the folder are all asked at once.
            freed += tree_size(mirrors)
            remove_tree(mirrors)
    return freed


def _leave(root: Root, slot: str, home: str | None, *, is_own_project: bool) -> bool:
    """Returns whether the workspace is this client's alone. From one that others use too, its note is removed."""
    homes = Workspace(root, slot).homes()
    if home is None or homes == {home}:
        return True
    remove_tree(os.path.join(slot, "homes", home))
    return not homes and is_own_project


def _has_open_job(root: Root, cluster: str, home: str | None) -> bool:
    """Whether another client has a job in a cluster of this name, which may have yet to take a workspace."""
    specs = (folder.spec() for folder in root.jobs() if folder.ending() is None)
    return any(spec and spec["cluster"] == cluster and spec.get("home") != home for spec in specs)


def collect_garbage(
    root: Root, names: list[str], adopted: Collection[str] = (), *, force: bool, dry_run: bool
) -> Garbage:
    """Removes these job folders where that is safe, then every snapshot and stored image that no remaining job uses."""
    removed, freed = [], 0
    for folder in map(root.job, names):
        finalize(folder)
        if not folder.exists() or (folder.ending() and (force or not undelivered(folder))):
            removed.append(folder.name)
            freed += tree_size(folder.path)
            if not dry_run:
                _remove(folder, keeps_events=folder.name in adopted)
    lock = root.objects.lock(shared=False)
    if lock.acquire_within(_TIMEOUT):
        with lock:
            freed += _remove_unused(root, set(removed), dry_run=dry_run)
    if not dry_run and all(folder.ending() for folder in root.jobs()):
        _remove_old_runners(root)
    return {"removed": removed, "freed": freed}


def _remove(folder: JobFolder, *, keeps_events: bool) -> None:
    if keeps_events:
        for name in set(list_folder(folder.path)) - {"events.jsonl"}:
            remove_tree(folder.file(name))
    else:
        remove_tree(folder.path)


def _remove_unused(root: Root, gone: set[str], *, dry_run: bool) -> int:
    folders = [folder for folder in root.jobs() if folder.name not in gone]
    specs = [spec for folder in folders if (spec := folder.spec())]
    freed = root.objects.keep_only(_used_snapshots(folders, specs), dry_run=dry_run)
    freed += stored.keep_only(root, [spec["image"]["name"] for spec in specs if spec["image"]], dry_run=dry_run)
    built = {one for folder in folders for one in (read_json(folder.file(ENVIRONMENTS)) or {}).get("folders", ())}
    built.update(asked["built"] for spec in specs if (asked := spec.get("environment")) and asked["built"])
    freed += Cache(root).keep_only(built, dry_run=dry_run)
    unended = (folder.spec() for folder in folders if not folder.ending())
    are_needed = any(spec and (order := spec.get("order")) and order["remote"] for spec in unended)
    if not are_needed:
        for copy in map(root.copy_of, list_folder(root.copy_of("").path)):
            freed += tree_size(copy.path)
            if not dry_run:
                remove_tree(copy.path)
    if not dry_run:
        queue.keep_only(root, {spec["lane"]["pool"] for spec in specs if spec["lane"]})
    return freed


def _used_snapshots(folders: list[JobFolder], specs: list[Spec]) -> set[str]:
    used: list[str | None] = []
    for spec in specs:
        used += [spec["snapshot"], *(spec.get("carried") or ())]
        used += [given["snapshot"] for given in spec["inputs"]]
        used += [part["snapshot"] for part in spec.get("job_inputs", ())]
    for folder in folders:
        sent_later = read_json(folder.file(JOB_INPUTS)) or {"inputs": {}}
        used += [part.get("snapshot") for part in sent_later["inputs"].values()]
    return set(filter(None, used))


def _remove_old_runners(root: Root) -> None:
    for name in list_folder(os.path.join(root.path, "runners")):
        path = os.path.join(root.path, "runners", name)
        if not os.path.realpath(__file__).startswith(path + "/") and time.time() - os.stat(path).st_mtime > _OLD_RUNNER:
            remove_tree(path)
