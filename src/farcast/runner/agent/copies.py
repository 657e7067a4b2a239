"""Sends any file or folder of a job, wherever it is by now: where the job wrote it, or among its sealed outputs."""

from __future__ import annotations

import os
import stat

from farcast.runner.agent.transfers import Stream
from farcast.runner.job.workspace import Workspace
from farcast.runner.protocol.manifest import EMPTY_FOLDER
from farcast.runner.shared import programs
from farcast.runner.shared.entries import DIGEST, MTIME, SIZE, TARGET
from farcast.runner.shared.files import remove_tree, temporary_name
from farcast.runner.storage import baseline, container_paths, outputs, trees
from farcast.runner.storage.root import CONTAINER, read_json
from farcast.runner.storage.trees import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.answers import CopyListing, OutputEntry
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.protocol.wire import Wire
    from farcast.runner.storage.root import JobFolder

_OUTPUT_DIR = "$FARCAST_OUTPUT_DIR"


def send(wire: Wire, folder: JobFolder, path: str) -> list[str | None]:
    """Sends a listing, and then its files back to back. Returns None for each that has changed meanwhile."""
    spec, workspace, scratch = folder.spec(), folder.workspace(), temporary_name(folder.file("copy"))
    listing: CopyListing = {"files": [], "started": workspace is not None, "warnings": []}
    try:
        found = _find(folder, spec, workspace, path, scratch, listing["warnings"]) if spec and workspace else {}
        files = [(source, entry) for name, source in sorted(found.items()) if (entry := _entry(name, source, listing))]
        listing["files"] = [entry for _, entry in files]
        wire.send(listing)
        stream = Stream(wire, lambda: None)
        states = [
            _send_file(stream, source, entry) for source, entry in files if entry[TARGET] is None and not entry[DIGEST]
        ]
        stream.flush()
        return states
    finally:
        remove_tree(scratch)


def _find(
    folder: JobFolder, spec: Spec, workspace: str, path: str, scratch: str, warnings: list[str]
) -> dict[str, str]:
    """Returns the path of each file by its name in the copy. The name of the top itself is empty."""
    own, image = outputs.output_dir(folder), spec["image"]
    if within(path, _OUTPUT_DIR):
        return _walk(os.path.normpath(own + path[len(_OUTPUT_DIR) :]), warnings)
    if image and path.startswith(("/", "~")) and not within(path, folder.root.path):
        if outside := container_paths.on_node(container_paths.mounted(image, workspace), path):
            path = outside
        elif container := read_json(folder.file(CONTAINER)):
            programs.run([container["program"], "cp", f"{container['name']}:{path}", scratch])
            return _walk(scratch, warnings)
        else:
            warnings.append(f"this is the node's {path}, since the job's container cannot be read")
    top = os.path.normpath(os.path.join(workspace, os.path.expanduser(path)))
    places = baseline.output_paths(spec, workspace)
    single, sealed = outputs.single_files(folder), {}
    for source, (number, name, *_) in outputs.listing(folder):
        if 0 < number <= len(places):
            place = places[number - 1] if number in single and not spec["lane"] else f"{places[number - 1]}/{name}"
            if within(place, top):
                sealed[place[len(top) :].lstrip("/")] = source
    if sealed and folder.ending() and any(within(top, place) for place in places):
        return sealed
    if not (sealed or os.path.lexists(top) or path.startswith(("/", "~"))):
        return _walk(os.path.normpath(os.path.join(own, path)), warnings)
    owner = Workspace(folder.root, os.path.dirname(workspace)).owner() if within(top, workspace) else None
    if owner and (later := owner.name.partition("-")[0]) != spec["job"]:
        warnings.append(f"job {later} has used the workspace since, so these files may be its own")
    return {**_walk(top, warnings), **sealed}


def _walk(top: str, warnings: list[str]) -> dict[str, str]:
    def fail(name: str, error: OSError) -> None:
        warnings.append(f"{name or top} was left out: {error.strerror}")

    top = os.path.realpath(top)
    return {name: f"{top}/{name}" if name else top for name, _ in trees.walk(top, fail=fail)}


def _entry(name: str, path: str, listing: CopyListing) -> OutputEntry | None:
    try:
        status = os.lstat(path)
        link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
    except OSError:  # The job has just deleted it.
        return None
    is_file, is_folder = stat.S_ISREG(status.st_mode), stat.S_ISDIR(status.st_mode)
    if not (link or is_folder or (is_file and (os.access(path, os.R_OK) or status.st_uid == os.getuid()))):
        listing["warnings"].append(f"{name or path} was left out: it is no file that can be read")
        return None
    size, kind = status.st_size if is_file else 0, EMPTY_FOLDER if is_folder else None
    return 0, name, status.st_mode & 0o777, size, status.st_mtime_ns, link, kind


def _send_file(stream: Stream, path: str, entry: OutputEntry) -> str | None:
    end, is_same = stream.sent + entry[SIZE], False
    try:
        with open(trees.open_file(path), "rb", buffering=0) as file:
            stream.send(file.fileno(), 0, entry[SIZE])
            is_same = os.fstat(file.fileno()).st_mtime_ns == entry[MTIME] and stream.sent == end
    except OSError:
        pass
    stream.pad(end)
    return "" if is_same else None
