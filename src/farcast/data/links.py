"""Decides what becomes of each symbolic link in an upload: it stays, is replaced by its content, or is named."""

import os
import stat
from collections.abc import Callable, Iterator
from typing import Literal

from farcast.data.selection import Files, Selection

Kind = Literal["workdir", "input", "checkout"]

_MOST_NAMED = 3
_REMEDIES = {
    "workdir": "To send what a link points to, name that under `inputs`. A .farcastignore file leaves a link out.",
    "input": "The input's `filters` leave a link out.",
    "checkout": "To send what a link points to, name that under `inputs`.",
}


class Links:
    """Changes `files` in place. `list_folder` lists a folder outside the upload that a link leads to.

    In a workdir, an absolute link to the outside stays, since it may mean the node's own data or scratch folder. A
    checkout's links are never followed, since its author is not entitled to this machine's files.
    """

    def __init__(self, top: bytes, files: Selection, kind: Kind, list_folder: Callable[[bytes], Files]) -> None:
        self.followed: set[bytes] = set()
        """The paths whose content comes from the far side of a link."""
        self._inside = top.rstrip(b"/") + b"/"
        self._files = files
        self._kind = kind
        self._list_folder = list_folder
        self._left: dict[bytes, str] = {}
        folders = set(map(os.path.dirname, files.examined))
        self._folders = {b".", *(above for folder in folders for above in _upwards(folder))}
        self._links = set(links_in(files.examined))
        pending = sorted(self._links)
        while pending:
            pending += self._settle(pending.pop())

    def warning(self) -> str | None:
        """Names those of the files that may dangle on a node."""
        named = [f"{os.fsdecode(path)} ({why})" for path, why in sorted(self._left.items()) if path in self._files]
        if not named:
            return None
        more = f", and {len(named) - _MOST_NAMED:,} more" if len(named) > _MOST_NAMED else ""
        return (
            f"these links in {os.fsdecode(self._inside)} are sent without what they point to, and work only on a node "
            f"that has it: {', '.join(named[:_MOST_NAMED])}{more}. {_REMEDIES[self._kind]}"
        )

    def _settle(self, path: bytes) -> list[bytes]:
        """Returns the links that following this one has added."""
        target, real = os.readlink(self._inside + path), os.path.realpath(self._inside + path)
        there = os.path.normpath(os.path.join(os.path.dirname(path), target))
        is_inner = not (there + b"/").startswith((b"/", b"../")) and os.path.realpath(self._inside + there) == real
        if is_inner and (self._is_sent(there) or not os.path.exists(real)):
            return []
        if why := self._reason_to_stay(path, target, real):
            self._left[path] = f"to {os.fsdecode(target)}, {why}"
            return []
        del self._files.examined[path]
        if not os.path.isdir(real):
            found = {path: os.stat(real)}
        else:
            found = {path + b"/" + name: status for name, status in self._list(real).items()} or {path: os.stat(real)}
        self._files.examined.update(found)
        self._folders.update(above for name in found for above in _upwards(os.path.dirname(name)))
        self.followed.update(found)
        self._links.update(added := links_in(found))
        return added

    def _is_sent(self, path: bytes) -> bool:
        is_folder = path in self._folders or bool(self._files.unchanged[self._files.under(path)])
        return path in self._files or is_folder or not self._links.isdisjoint(_upwards(path))

    def _reason_to_stay(self, path: bytes, target: bytes, real: bytes) -> str | None:
        if self._kind == "checkout":
            return "which is not among the files"
        if not (os.path.isfile(real) or os.path.isdir(real)):
            return "which is no file or folder here"
        around = (os.path.realpath(self._inside + folder) + b"/" for folder in (*_upwards(os.path.dirname(path)), b""))
        if any(folder.startswith(real.rstrip(b"/") + b"/") for folder in around):
            return "which contains the link"
        if self._kind == "workdir" and real.startswith(self._inside):
            return None if self._is_sent(real[len(self._inside) :]) else "which is ignored"
        if self._kind == "workdir" and target.startswith(b"/") and path not in self.followed:
            return "an absolute path"
        return None

    def _list(self, real: bytes) -> Files:
        if self._kind == "input" or not real.startswith(self._inside):
            return self._list_folder(real)
        files, prefix = self._files, real[len(self._inside) :] + b"/"
        known = {path: os.lstat(self._inside + path) for path in files.unchanged[files.under(prefix[:-1])]}
        known |= {path: found for path, found in files.examined.items() if path.startswith(prefix)}
        return {path[len(prefix) :]: found for path, found in known.items()}


def links_in(files: Files) -> list[bytes]:
    return [path for path, found in files.items() if stat.S_ISLNK(found.st_mode)]


def _upwards(path: bytes) -> Iterator[bytes]:
    while path:
        yield path
        path = path.rpartition(b"/")[0]
