"""Notices that something which was built has since lost files, as it does when a site purges old ones.

An inventory holds each folder's modification time and the names in it. Removing a file moves that time, so a check is
one `stat` for each folder, and only a folder that has changed is listed again.
"""

from __future__ import annotations

import contextlib
import os
import time

from farcast.runner.protocol import FORMAT
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Dict, Set

    Listing = Dict[str, Set[str]]
    """The names in each folder, by the folder's path under the top."""

_UNSETTLED = 2 * 10**9
"""A folder that changed within this many nanoseconds may change again without its time moving."""


def scan(top: str, without: Collection[str] = ()) -> Listing:
    """Lists a tree, apart from byte code, the paths in `without`, and other file systems such as a mounted bucket."""
    listing: Listing = {}
    device, pending = os.stat(top).st_dev, [""]
    while pending:
        folder = pending.pop()
        with contextlib.suppress(OSError), os.scandir(top + folder) as entries:
            listing[folder] = names = set()
            for entry in entries:
                if entry.name != "__pycache__" and entry.path not in without:
                    if entry.is_dir(follow_symlinks=False):
                        if entry.stat(follow_symlinks=False).st_dev != device:
                            continue
                        pending.append(f"{folder}/{entry.name}")
                    names.add(entry.name)
    return listing


def save(path: str, listing: Listing) -> None:
    folders = {folder: [0, "/".join(names)] for folder, names in listing.items() if names}
    write_json(path, {"format": FORMAT, "folders": folders})


def load(path: str) -> Listing:
    stored = read_json(path) or {"folders": {}}
    return {folder: set(names.split("/")) for folder, (_, names) in stored["folders"].items()}


def first_missing(path: str, top: str) -> str | None:
    """Returns something that the inventory at `path` lists and `top` lacks, or `top` if there is no inventory."""
    stored = read_json(path)
    if not stored or stored["format"] != FORMAT:
        return top
    settled, has_changed = time.time_ns() - _UNSETTLED, False
    for folder, noted in stored["folders"].items():
        try:
            modified = os.stat(top + folder).st_mtime_ns
            if modified == noted[0]:
                continue
            if missing := set(noted[1].split("/")).difference(os.listdir(top + folder)):
                return f"{top}{folder}/{min(missing)}"
        except PermissionError:
            continue
        except OSError:
            return f"{top}{folder}"
        if modified < settled:
            noted[0], has_changed = modified, True
    if has_changed:
        with contextlib.suppress(OSError):
            write_json(path, stored)
    return None
