"""The files that Farcast has put on the client, so that they are neither uploaded again nor taken for the user's."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from farcast.store.database import Database

if TYPE_CHECKING:
    from farcast.model.delivered import Delivered

_UNDER = "FROM delivered WHERE path > ? AND path < ?"


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, files: "Mapping[str, Delivered]") -> None:
        """`files` are by their real paths."""
        rows = [(os.fsencode(path), *file) for path, file in files.items()]
        self._database.run_many("INSERT OR REPLACE INTO delivered VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def remove(self, paths: Iterable[str]) -> None:
        self._database.run_many("DELETE FROM delivered WHERE path = ?", [(os.fsencode(path),) for path in paths])

    def under(self, folder: bytes) -> dict[bytes, tuple[int, int, str]]:
        """Size, time and job, by path relative to the real path `folder`."""
        prefix = folder.rstrip(b"/") + b"/"
        rows = self._database.query(f"SELECT path, size, mtime, job {_UNDER}", (prefix, prefix[:-1] + b"0"))
        return {path[len(prefix) :]: (size, mtime, job) for path, size, mtime, job in rows}

    def records(self, folder: str) -> "dict[str, Delivered]":
        """All that is known of each file under the real path `folder`, by its name there."""
        from farcast.model.delivered import Delivered

        prefix = os.fsencode(folder).rstrip(b"/") + b"/"
        rows = self._database.query(f"SELECT * {_UNDER}", (prefix, prefix[:-1] + b"0"))
        return {os.fsdecode(path[len(prefix) :]): Delivered(*rest) for path, *rest in rows}
