"""The record of rented machines: a file each, which outlives the database. Ended ones stay, for their cost."""

import os
from collections.abc import Callable

import msgspec

from farcast.model.clouds import Rental
from farcast.runner.shared.files import Lock, list_folder, replace_file
from farcast.store.documents import read_document
from farcast.store.home import Home

FORMAT = 1


class Rentals:
    def __init__(self, home: Home) -> None:
        self._home = home

    def get(self, name: str) -> Rental | None:
        return self._read("rentals", name) or self._read("rentals/ended", name)

    def active(self) -> list[Rental]:
        return self._all("rentals")

    def all(self) -> list[Rental]:
        """Oldest first."""
        found = {rental.id: rental for rental in self.active() + self._all("rentals/ended")}
        return sorted(found.values(), key=lambda rental: rental.created)

    def save(self, rental: Rental) -> Rental:
        """It is on the disk when this returns."""
        path = self._home.file("rentals", f"{rental.id}.json")
        replace_file(path, msgspec.json.encode(rental), durable=True)
        if rental.state == "ended":
            os.replace(path, self._home.file("rentals", "ended", f"{rental.id}.json"))
        return rental

    def change(self, name: str, changes: Callable[[Rental], dict[str, object]]) -> Rental:
        with Lock(self._home.file("locks", "rentals")):
            rental = self.get(name)
            assert rental is not None
            changed = msgspec.structs.replace(rental, **changes(rental))
            return rental if changed == rental else self.save(changed)

    def _all(self, folder: str) -> list[Rental]:
        names = sorted(list_folder(os.path.join(self._home.path, folder)))
        return [found for name in names if name.endswith(".json") and (found := self._read(folder, name[:-5]))]

    def _read(self, folder: str, name: str) -> Rental | None:
        path = os.path.join(self._home.path, folder, f"{name}.json")
        return read_document(path, Rental, FORMAT, "Remove it: `farcast gc` finds its machines.")
