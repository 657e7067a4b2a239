"""Sets a job's outputs aside in its own folder, where no later job can touch them, and lists them for the client.

An output is what the job created or changed under one of its output paths. Number 0 is `FARCAST_OUTPUT_DIR`, and the
job's own follow in order. What cannot be set aside stays where it is and is served from there.
"""

from __future__ import annotations

import contextlib
import os
import stat

from farcast.runner.shared.files import remove_file
from farcast.runner.storage.copying import copy_range
from farcast.runner.storage.root import MOUNTS, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from farcast.runner.protocol.answers import OutputEntry
    from farcast.runner.storage.root import JobFolder


UPLOADED = "uploaded.json"
"""By number, the outputs that are in their bucket."""


def output_dir(folder: JobFolder) -> str:
    return folder.file("outputs", "0")


def note_state(folder: JobFolder, moment: str, workspace: str, paths: list[str], under: str = "") -> None:
    """Notes what is under the output paths at the `start`, and again when `setup` is `done`.

    `under` is a folder within each output, for what changes from here on.
    """
    if not paths:
        return
    noted = read_json(folder.file("baseline.json")) or {}
    if moment not in noted:
        sources = [os.path.join(workspace, os.path.expanduser(path)) for path in paths]
        states = [
            {name: found.st_ctime_ns for name, found in walk(os.path.realpath(source), folder.root.path)}
            for source in sources
        ]
        write_json(
            folder.file("baseline.json"),
            {"under": under, **noted, "workspace": workspace, "sources": sources, moment: states},
        )


def noted_for(folder: JobFolder) -> str:
    """The `under` of the outputs that have not been set aside yet."""
    return str((read_json(folder.file("baseline.json")) or {}).get("under", ""))


def set_aside(folder: JobFolder) -> None:
    """Moves or copies the outputs into the job's folder. It is safe to repeat after being killed halfway."""
    noted = read_json(folder.file("baseline.json"))
    if noted is None:
        return
    sources = [os.path.realpath(source) for source in noted["sources"]]
    under, left = noted["under"], []
    for index in sorted(range(len(sources)), key=lambda index: -len(sources[index])):  # Inner folders first.
        source, target = sources[index], os.path.normpath(folder.file("outputs", str(index + 1), under))
        inside = (source + "/").startswith(noted["workspace"] + "/")
        earlier, lasting = noted["start"][index], noted.get("done", noted["start"])[index]
        if inside and not lasting and os.path.isdir(source):
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.rename(source, target)
                continue
        found = list(walk(source, folder.root.path))
        if os.path.isfile(source):
            with contextlib.suppress(OSError):
                folder.mark(f"one-file-{index + 1}")
        for name, status in found:
            if not stat.S_ISDIR(status.st_mode) and earlier.get(name) != status.st_ctime_ns:
                path, kept_as = (os.path.join(source, name), name) if name else (source, os.path.basename(source))
                # Later jobs need what `setup` built, and nothing outside the workspace is ours to remove.
                if not _keep(path, status, os.path.join(target, kept_as), move=inside and name not in lasting):
                    left.append((index + 1, os.path.join(under, kept_as), path))
        for name, status in reversed(found):
            if inside and stat.S_ISDIR(status.st_mode) and name not in lasting:
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(source, name))
    if left:
        earlier_trials = [one for one in read_json(folder.file("in-place.json")) or () if tuple(one) not in left]
        write_json(folder.file("in-place.json"), [*earlier_trials, *left])
    remove_file(folder.file("baseline.json"))


def bring_back(earlier: JobFolder, folder: JobFolder) -> None:
    """Copies what an earlier launch of the job set aside to where it was, so that a retry finds its checkpoint."""
    noted = read_json(folder.file("baseline.json")) or {}
    places = [output_dir(folder), *noted.get("sources", ())]
    single = {number for number in range(len(places)) if earlier.has(f"one-file-{number}")}
    workspace = os.path.realpath(noted.get("workspace", "")) + "/"
    for path, (number, name, *_) in listing(earlier):
        if number < len(places):
            target = places[number] if number in single else os.path.join(places[number], name)
            # A file in the workspace can only be the older checkpoint that the job was submitted with.
            is_older = number and os.path.realpath(target).startswith(workspace)
            if not os.path.lexists(target) or (is_older and os.path.isfile(target) and path != target):
                _keep(path, os.lstat(path), target, move=False)


def listing(folder: JobFolder) -> list[tuple[str, OutputEntry]]:
    """For each file and link, its path here and what the client is told about it."""
    files = [
        (int(number), name, folder.file("outputs", number, name), status)
        for number in sorted(os.listdir(folder.file("outputs")) if folder.has("outputs") else ())
        for name, status in walk(folder.file("outputs", number), None)
        if name
    ]
    for number, name, path in read_json(folder.file("in-place.json")) or ():
        with contextlib.suppress(OSError):
            files.append((number, name, path, os.lstat(path)))
    return [
        (path, (number, name, status.st_mode & 0o777, 0 if link else status.st_size, status.st_mtime_ns, link))
        for number, name, path, status in files
        if not stat.S_ISDIR(status.st_mode)
        for link in [os.readlink(path) if stat.S_ISLNK(status.st_mode) else None]
    ]


def undelivered(folder: JobFolder) -> bool:
    ending = folder.ending()
    return bool(ending and ending["files"]) and not folder.has("delivered")


def holds_workspace(folder: JobFolder) -> bool:
    """Whether outputs of this job are still in its workspace."""
    if folder.has("baseline.json") or folder.has(MOUNTS):
        return True
    return folder.has("in-place.json") and (folder.ending() is None or undelivered(folder))


def walk(top: str, avoid: str | None) -> Iterator[tuple[str, os.stat_result]]:
    """Folders, files and links, parents first, by their name under `top`, whose own is empty."""
    pending = [""]
    while pending:
        name = pending.pop()
        path = f"{top}/{name}" if name else top
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode) and path != avoid:
                pending += [f"{name}/{child}" if name else child for child in sorted(os.listdir(path), reverse=True)]
        except OSError:
            continue
        if stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
            yield name, status


def _keep(path: str, status: os.stat_result, target: str, *, move: bool) -> bool:
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if move:
            with contextlib.suppress(OSError):
                os.rename(path, target)
                return True
        remove_file(target)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), target)
            return True
        with open(path, "rb", buffering=0) as original, open(target, "wb", buffering=0) as copy:
            copy_range(original.fileno(), 0, status.st_size, copy.fileno())
        os.chmod(target, status.st_mode & 0o777 | 0o400)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    except OSError:
        remove_file(target)
        return False
    return True
