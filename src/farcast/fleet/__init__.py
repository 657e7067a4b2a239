"""Rented machines: choosing them, keeping track of them, and giving them back. It knows no job's record."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from farcast.model.launch import Target

CLOUD = "cloud"
"""The type of a target whose machines are rented, and the name of the target that stands for every cloud."""
PROVIDERS = "farcast.providers"


def is_for_rent(target: "Target") -> bool:
    """Returns whether the fleet provides the target's machines, and no scheduler plugin does."""
    return target.type == CLOUD


def rental_of(target: "Target") -> str | None:
    """Returns the id of the rental that the target stands for, if it has been rented."""
    return target.settings.get("rental") if is_for_rent(target) else None


def has_rentals(home: str) -> bool:
    """Returns whether any rental has yet to end, without loading the fleet."""
    folder = os.path.join(home, "rentals")
    return os.path.isdir(folder) and any(name.endswith(".json") for name in os.listdir(folder))
