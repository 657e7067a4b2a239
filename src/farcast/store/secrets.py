"""Secrets: one private file each, so that setting one can never damage another."""

import os
import re

from farcast.model.errors import InputError, suggest
from farcast.runner.shared.files import list_folder, read_file, replace_file
from farcast.store.home import Home

_HEADER = b"farcast-secret 1\n"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")
_LARGEST = 100_000
"""Linux refuses a variable of more than 128 KB."""


class Secrets:
    def __init__(self, home: Home) -> None:
        self._home = home

    def set(self, name: str, value: str) -> None:
        data = os.fsencode(value)
        if not data or b"\0" in data or len(data) > _LARGEST:
            raise InputError("a secret must be text of at most 100 KB that is not empty. Encode other data as base64.")
        replace_file(self._path(name), _HEADER + data, durable=True)

    def get(self, name: str) -> str | None:
        data = read_file(self._path(name))
        if data is not None and not data.startswith(_HEADER):
            raise InputError(
                f"{self._path(name)} is not a secret that this Farcast can read. Upgrade, or set it again."
            )
        return None if data is None else os.fsdecode(data[len(_HEADER) :])

    def remove(self, name: str) -> None:
        try:
            os.unlink(self._path(name))
        except FileNotFoundError:
            raise InputError(f"there is no secret `{name}`.{suggest(name, self.names())}") from None

    def names(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, list_folder(os.path.join(self._home.path, "secrets"))))

    def changed(self, name: str) -> float:
        return os.stat(self._path(name)).st_mtime

    def _path(self, name: str) -> str:
        if not _NAME.fullmatch(name):
            # Not echoed: `secrets set NAME=value` is the usual slip.
            raise InputError(
                "a secret's name has only letters, digits and `_`. Give its value at the prompt or on stdin."
            )
        return self._home.file("secrets", name)
