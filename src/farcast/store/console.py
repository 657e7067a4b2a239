"""The console's token, and the address that it last had."""

import os
from typing import Annotated

import msgspec

from farcast.runner.shared.files import Lock, replace_file
from farcast.store.documents import read_document
from farcast.store.home import Home

FORMAT = 1


class ConsoleRecord(msgspec.Struct, frozen=True):
    token: Annotated[str, msgspec.Meta(min_length=32)]
    url: str
    format: int = FORMAT


class ConsoleFile:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = os.path.join(home.path, "console.json")

    def read(self) -> ConsoleRecord | None:
        return read_document(self._path, ConsoleRecord, FORMAT, "Remove it, and `farcast console` makes a new token.")

    def write(self, record: ConsoleRecord) -> None:
        self._home.folder()
        replace_file(self._path, msgspec.json.encode(record))

    def lock(self) -> Lock:
        """Held by the console that is running."""
        return Lock(self._home.file("locks", "console"))
