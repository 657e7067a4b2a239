"""The inputs that are parts of other jobs' sealed outputs. They are looked for when the job starts.

A node that has the other job's folders copies from there. Any other gets the part as a snapshot from a client.
"""

from __future__ import annotations

import contextlib
import os
import re

from farcast.runner.protocol import JOB_INPUTS
from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.manifest import ITSELF
from farcast.runner.protocol.wire import CHUNK
from farcast.runner.shared import parts
from farcast.runner.shared.entries import DIGEST, MTIME
from farcast.runner.shared.files import list_folder, remove_file
from farcast.runner.shared.objects import in_packs
from farcast.runner.storage import baseline, outputs, trees
from farcast.runner.storage.root import NodeError, Purged, read_json
from farcast.runner.storage.sync import Syncer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from farcast.runner.protocol.manifest import Manifest
    from farcast.runner.protocol.spec import InputSpec, JobInput, Spec
    from farcast.runner.storage.root import JobFolder, Root


def as_inputs(folder: JobFolder, spec: Spec) -> list[InputSpec]:
    """Raises Purged if a client has to send one of them."""
    found: list[InputSpec] = []
    for given in spec["job_inputs"]:
        snapshot, path = _snapshot(folder, given), given["path"]
        if given["part"] is None:
            continue
        if path.endswith("/") and ITSELF in (folder.root.objects.manifest(snapshot) or ()):
            path += os.path.basename(parts.plain(given["part"]))
        found.append({"path": path, "snapshot": snapshot, "existing": given["existing"]})
    return found


def are_here(folder: JobFolder, spec: Spec) -> bool:
    try:
        as_inputs(folder, spec)
    except Purged:
        return False
    return True


def carry_over(folder: JobFolder, spec: Spec, check: Callable[[], None], warn: Callable[[str], None]) -> None:
    """Puts the outputs of the job that this one continues where that job wrote them. They count as this one's too."""
    given, noted = next((one for one in spec["job_inputs"] if one["part"] is None), None), baseline.read(folder)
    if given is None or noted is None or (spec["earlier"] and outputs.listing(folder.root.job(spec["earlier"]))):
        return
    places = [outputs.output_dir(folder), *(output.path for output in noted.paths)]
    with folder.root.objects.lock(shared=True):
        whole = folder.root.objects.manifest(_snapshot(folder, given)) or {}
        for number, manifest in _by_output(whole, spec["rank"]).items():
            if (own := given["numbers"][number]) is None or (place := places[own]) == folder.file("nothing"):
                continue
            is_own = not own or trees.within(os.path.realpath(place), noted.workspace)
            remove_file(ledger := folder.file("carried"))
            syncer = Syncer(folder.root.objects, place, ledger, check, own=is_own)
            if theirs := syncer.place(manifest, keep_theirs=True):
                warn(f"kept {theirs[0]}, which has changed since job {given['job']} left it")
            for name in manifest.keys() - syncer.written:  # It was there already, and is an output all the same.
                path = os.path.normpath(os.path.join(place, os.fsdecode(name)))
                if path not in theirs:
                    with contextlib.suppress(OSError):
                        os.utime(path, follow_symlinks=False)


def take_sealed(root: Root, job: str, digests: Iterable[str]) -> None:
    """Copies into the store those of these contents that the job's folders on this node have."""
    held = _contents(folder for ranks in _launches(root, job).values() for folder in ranks.values())
    for contents in in_packs([(one, b"", os.path.getsize(held[one])) for one in digests if one in held]):
        with root.objects.new_pack() as pack:
            for digest, _, size in contents:
                pack.expect(digest, size)
                with open(held[digest], "rb", buffering=0) as file:
                    for _ in range(0, size, CHUNK):
                        pack.write(file.read(CHUNK))


def _by_output(whole: Manifest, rank: int) -> dict[int, Manifest]:
    """A rank gets its own files, and the other ranks' where it had none of that name."""
    found: dict[int, Manifest] = {}

    def own_rank_first(path: bytes) -> tuple[bool, int]:
        writer = int(path.partition(b"/")[0])
        return writer != rank, writer

    for path in sorted(whole, key=own_rank_first):
        _, number, *name = path.split(b"/", 2)
        found.setdefault(int(number), {}).setdefault(name[0] if name else ITSELF, whole[path])
    return found


def _snapshot(folder: JobFolder, given: JobInput) -> str:
    objects = folder.root.objects
    sent_later = (read_json(folder.file(JOB_INPUTS)) or {}).get("inputs", {}).get(given["key"], {})
    if problem := sent_later.get("problem"):
        raise NodeError(problem)
    known: str | None = given["snapshot"] or sent_later.get("snapshot")
    if known and objects.has_manifest(known):
        return known
    if snapshot := _borrow(folder.root, given, known):
        return snapshot
    raise Purged(f"the outputs of job {given['job']} are not on this node")


def _borrow(root: Root, given: JobInput, known: str | None) -> str | None:
    """Lets the store read the part where it is sealed. Without the `known` snapshot, that job must have succeeded."""
    workers = given.get("workers")
    launches = [_whole_launches(root, job, is_worker=bool(workers)) for job in workers or [given["job"]]]
    if not all(launches):
        return None
    by_rank = list(zip(*(launch for own in launches for launch in own)))
    folders, spec = [folder for rank in by_rank for folder in rank], by_rank[0][0].spec()
    endings = [folder.ending() for folder in folders]
    if spec is None or not (known or all(one and (workers or one["cause"] == "succeeded") for one in endings)):
        return None
    single = {number for one in folders for number in outputs.single_files(one)}
    paths = [rule["path"] for rule in spec.get("output_rules", ())] or spec["outputs"]
    files = [[entry for folder in rank for entry in outputs.sealed(folder)["files"]] for rank in by_rank]
    sealed = parts.Sealed(files, paths, single, by_trial=bool(spec["lane"]))
    numbers = range(len(given["numbers"]))
    part = sealed.everything(numbers) if given["part"] is None else sealed.part(given["part"], given["filters"])
    if not known and not part and given["part"]:
        raise NodeError(f"job {given['job']} has left no `{given['part']}` for the input `{given['key']}`")
    manifest, held, links = parts.manifest_of(part), _contents(folders), parts.links_of(part)
    snapshot = manifests.digest_of(manifests.encode(manifest))
    if known not in (None, snapshot) or not manifests.contents(manifest).keys() <= {*held, *links}:
        return None
    root.objects.add_contents(links)
    root.objects.borrow(snapshot, manifest, held)
    return snapshot


def _whole_launches(root: Root, job: str, *, is_worker: bool) -> list[list[JobFolder]]:
    """Returns the folders that have the job's outputs, by launch and rank, or nothing if this node lacks some.

    Those are its last launch's. A trial worker has finished other trials in each of its launches.
    """
    launches, found = _launches(root, job), []
    attempt = max(launches, default=None)
    while attempt is not None:
        ranks = launches.get(attempt, {})
        spec = ranks[0].spec() if 0 in ranks else None
        if spec is None or len(ranks) != len(spec["hosts"]):
            return []
        found.append([ranks[rank] for rank in sorted(ranks)])
        earlier = spec["lane"]["earlier"] if is_worker and spec["lane"] else None
        attempt = int(earlier.split("-")[-2]) if earlier else None
    return found


def _launches(root: Root, job: str) -> dict[int, dict[int, JobFolder]]:
    """Returns the job's folders on this node, or their copies from other hosts, by attempt and rank."""
    found: dict[int, dict[int, JobFolder]] = {}
    for folder_of in (root.copy_of, root.job):
        for name in list_folder(folder_of("").path):
            if re.fullmatch(rf"{re.escape(job)}-\d+-\d+", name):
                attempt, rank = map(int, name.split("-")[-2:])
                found.setdefault(attempt, {})[rank] = folder_of(name)
    return found


def _contents(folders: Iterable[JobFolder]) -> dict[str, str]:
    """Returns the paths of the files that are still as they were sealed, by their digests."""
    listed = (file for folder in folders for file in outputs.listing(folder))
    return {
        entry[DIGEST]: path for path, entry in listed if entry[DIGEST] and os.lstat(path).st_mtime_ns == entry[MTIME]
    }
