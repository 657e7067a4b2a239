"""Lets one console run for a home, and gives it the token of the last one."""

import secrets

from farcast.model.errors import InputError
from farcast.store.console import ConsoleFile, ConsoleRecord
from farcast.store.store import Store


class Presence:
    def __init__(self, store: Store) -> None:
        self._file = ConsoleFile(store.home)
        self._lock = self._file.lock()

    def claim(self) -> bool:
        """Makes this process the home's console for as long as it lives. Returns False if another one is."""
        return self._lock.acquire(wait=False)

    def announce(self, url: str, *, new_token: bool) -> str:
        """Makes messages link to `url`. Returns the token."""
        known = None if new_token else self._file.read()
        self._file.write(record := ConsoleRecord(known.token if known else secrets.token_urlsafe(32), url))
        return record.token

    def announced(self) -> tuple[str, str]:
        """Returns the latest console's address and token."""
        if (record := self._file.read()) is None:
            raise InputError("no console has started yet. Run `farcast console`.")
        return record.url, record.token
