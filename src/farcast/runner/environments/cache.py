"""The node's cache of environments, and of the interpreters and tools that they need.

Each entry is built in a folder of its own, and a link named by its key appears once it is whole. A damaged entry is
replaced by a new folder, because a running job may still be using the old one.
"""

from __future__ import annotations

import json
import os

from farcast.runner.protocol import FORMAT
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import Lock, list_folder, remove_file, remove_tree, temporary_name
from farcast.runner.storage import inventory
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable
    from typing import Any

    from farcast.runner.protocol.environments import Usage
    from farcast.runner.storage.root import Root

SHARED = "env"
"""The kind of entry that holds a job's dependencies."""
_TOOLS = ("uv-", "pip-", "conda-", "rattler-")
_RECORD, _INVENTORY = "farcast-entry.json", "farcast-inventory.json"


def key_of(kind: str, *inputs: object) -> str:
    return f"{kind}-{digest_of(json.dumps([FORMAT, inputs], sort_keys=True).encode())[:12]}"


def tool_key(name: str, *inputs: object) -> str:
    return key_of(name, os.uname().sysname, os.uname().machine, *inputs)


class Entry:
    def __init__(self, folder: str, details: dict[str, Any]) -> None:
        self.folder = folder
        self.details = details

    @property
    def folders(self) -> list[str]:
        """Its own folder, and those of the entries that it needs."""
        return [self.folder, *self.details.get("needs", ())]


class Cache:
    def __init__(self, root: Root) -> None:
        self.path = os.path.join(root.path, "environments")
        self._built = os.path.join(self.path, "built")

    def folder(self, *parts: str) -> str:
        """Makes a folder that a container's user can read. The node's root above it keeps other users out."""
        os.makedirs(path := os.path.join(self.path, *parts), exist_ok=True)
        return path

    def find(self, key: str, refresh: str | None = None) -> Entry | None:
        """With `refresh`, which names a job or a sweep, only an entry that was built for that one counts."""
        link = os.path.join(self.path, "keys", key)
        entry = self.open(os.path.join(self._built, os.readlink(link))) if os.path.islink(link) else None
        return entry if entry and refresh in (None, entry.details.get("refresh")) else None

    def open(self, folder: str) -> Entry | None:
        """Returns the entry in this folder, unless it or one that it needs has lost a file."""
        if (record := read_json(os.path.join(folder, _RECORD))) is None:
            return None
        entry = Entry(folder, record)
        is_damaged = any(inventory.first_missing(os.path.join(one, _INVENTORY), one) for one in entry.folders)
        return None if is_damaged else entry

    def obtain(
        self,
        key: str,
        build: Callable[[str], dict[str, Any]],
        check: Callable[[], None],
        announce: Callable[[], None] = lambda: None,
        refresh: str | None = None,
    ) -> Entry:
        """Finds the entry, waits for whoever is building it, or has `build` fill a folder and give its details."""
        if entry := self.find(key, refresh):
            return entry
        announce()
        link = os.path.join(self.folder("keys"), key)
        with Lock(link + ".lock").acquire_checking(check):
            if entry := self.find(key, refresh):
                return entry
            folder = self.folder("built", f"{key}-{os.urandom(3).hex()}")
            try:
                details = {**build(folder), "format": FORMAT, "refresh": refresh}
                inventory.save(os.path.join(folder, _INVENTORY), inventory.scan(folder))
                write_json(os.path.join(folder, _RECORD), details)
                os.symlink(os.path.basename(folder), fresh := temporary_name(link))
                os.replace(fresh, link)
            except BaseException:
                remove_tree(folder)
                raise
            return Entry(folder, details)

    def keep_only(self, used: Collection[str], *, dry_run: bool) -> int:
        """Removes the other entries, and with them the downloads that they came from. Returns the bytes freed."""
        entries = [os.path.join(self._built, name) for name in list_folder(self._built)]
        kept = {one for folder in used for one in Entry(folder, read_json(f"{folder}/{_RECORD}") or {}).folders}
        if used:  # A job that is still queued has yet to say which tools it takes.
            kept.update(folder for folder in entries if os.path.basename(folder).startswith(_TOOLS))
        if not (unused := [folder for folder in entries if folder not in kept]):
            return 0
        unused += [os.path.join(self.path, name) for name in ("downloads", "notes")]
        freed = _size([*kept, *unused]) - _size(kept)
        if not dry_run:
            for folder in unused:
                remove_tree(folder)
            for name in list_folder(keys := os.path.join(self.path, "keys")):
                link = os.path.join(keys, name.partition(".")[0])
                if not (os.path.islink(link) and os.path.join(self._built, os.readlink(link)) in kept):
                    remove_file(os.path.join(keys, name))
        return freed

    def usage(self) -> Usage:
        count = sum(name.startswith(SHARED) for name in list_folder(self._built))
        return {"count": count, "bytes": _size([self.path])}


def _size(tops: Iterable[str]) -> int:
    """A file counts once, however many environments link to it."""
    sizes = {}
    for top in tops:
        for folder, _, names in os.walk(top):
            for name in names:
                try:
                    found = os.lstat(os.path.join(folder, name))
                except OSError:
                    continue
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())
