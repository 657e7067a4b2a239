"""Reads the manifest of a job's sealed outputs. Number 0 is `FARCAST_OUTPUT_DIR`, and the job's own follow in order.

The manifest has one line of JSON for each part that was sealed: the job as a whole, or one trial. A later line for
the same part replaces the earlier one. The content is in the job's folder, or where `IN_PLACE` says.
"""

from __future__ import annotations

import os
import stat

from farcast.runner.protocol import FORMAT
from farcast.runner.protocol.manifest import EMPTY_FOLDER
from farcast.runner.shared.entries import DIGEST, NAME, NUMBER, SIZE, TARGET
from farcast.runner.shared.files import list_folder, read_file
from farcast.runner.storage.root import (
    BASELINE,
    IN_PLACE,
    MOUNTS,
    append_json_line,
    read_json,
    refuse_newer,
    whole_lines,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import TypedDict

    from farcast.runner.protocol.answers import OutputEntry
    from farcast.runner.storage.root import JobFolder

    class Part(TypedDict):
        files: list[OutputEntry]
        unreadable: list[str]
        """The files that exist and could not be read, each with the reason."""
        omitted: list[str]
        """A sentence about each thing that has no content to deliver, such as a socket or a dangling link."""


MANIFEST = "outputs.jsonl"
UPLOADED = "uploaded.json"
"""By number, the outputs that are in their bucket."""


def output_dir(folder: JobFolder) -> str:
    return folder.file("outputs", "0")


def add_part(folder: JobFolder, name: str, part: Part) -> None:
    append_json_line(folder.file(MANIFEST), {"format": FORMAT, "part": name, **part})


def sealed(folder: JobFolder) -> Part:
    """Returns all parts as one."""
    if (text := read_file(folder.file(MANIFEST))) is None:
        return _without_manifest(folder)
    parts = {line["part"]: line for line in whole_lines(text.splitlines())}
    for part in parts.values():
        refuse_newer(part, folder.file(MANIFEST))
    return joined(parts.values())


def joined(parts: Iterable[Part]) -> Part:
    whole: Part = {"files": [], "unreadable": [], "omitted": []}
    for part in parts:
        whole["files"] += part["files"]
        whole["unreadable"] += part["unreadable"]
        whole["omitted"] += part["omitted"]
    return whole


def _without_manifest(folder: JobFolder) -> Part:
    """Version 0.1 wrote no manifest, and a full disk may have had no room for one."""
    spec = folder.spec()
    may_yet_seal = not folder.is_decided() and (folder.is_alive() or not folder.has("owner.json"))
    if spec and "output_rules" in spec and may_yet_seal:
        return joined(())
    from farcast.runner.storage.digesting import describe_all

    return describe_all(folder)


def locate(folder: JobFolder, entries: Iterable[OutputEntry]) -> list[tuple[str, OutputEntry]]:
    """Gives each entry the path of its content."""
    in_place = {(number, name): path for number, name, path in read_json(folder.file(IN_PLACE)) or ()}
    top = folder.file("outputs")
    return [(in_place.get((one[NUMBER], one[NAME])) or f"{top}/{one[NUMBER]}/{one[NAME]}", one) for one in entries]


def is_intact(path: str, entry: OutputEntry) -> bool:
    """Whether the content is still there. Only a fetch compares its digest."""
    if entry[TARGET] is not None or entry[DIGEST] == EMPTY_FOLDER:  # The entry is all that there is to these.
        return True
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISREG(found.st_mode) and found.st_size == entry[SIZE]


def listing(folder: JobFolder) -> list[tuple[str, OutputEntry]]:
    """Returns the sealed files and links that are still there, each with its path."""
    found = locate(folder, sealed(folder)["files"])
    return [(path, entry) for path, entry in found if entry[DIGEST] != EMPTY_FOLDER and is_intact(path, entry)]


def single_files(folder: JobFolder) -> list[int]:
    """Returns the numbers of the outputs that were one file."""
    return [int(name.rpartition("-")[2]) for name in list_folder(folder.path) if name.startswith("one-file-")]


def undelivered(folder: JobFolder) -> bool:
    ending = folder.ending()
    return bool(ending and ending["files"]) and not folder.has("delivered")


def holds_workspace(folder: JobFolder) -> bool:
    """Whether outputs of this job are still in its workspace."""
    if folder.has(BASELINE) or folder.has(MOUNTS):
        return True
    return folder.has(IN_PLACE) and (folder.ending() is None or undelivered(folder))
