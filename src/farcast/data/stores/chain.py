"""What the vendors' modules share: the lookup of variables, and the access that results from it."""

import os
import shutil
from collections.abc import Callable

from msgspec import Struct

from farcast.model.errors import InputError
from farcast.runner.shared import programs


class Variables:
    """Looks values up in `farcast secrets`, and then in the environment."""

    def __init__(self, secret: Callable[[str], str | None]) -> None:
        self._sources: dict[str, Callable[[str], str | None]] = {
            "`farcast secrets`": secret,
            "your environment": os.environ.get,
        }

    def get(self, *names: str) -> str | None:
        return next((value for source in self._sources.values() for name in names if (value := source(name))), None)

    def together(self, *names: str, optional: str) -> tuple[list[str], str] | None:
        """Returns the values and their origin. All come from one source, so that parts of two keys are never mixed."""
        for origin, source in self._sources.items():
            if source(names[0]):
                if lacking := [name for name in names if not source(name)]:
                    raise InputError(f"{origin} has {names[0]}, but not {lacking[0]}. Set that there too.")
                return [source(name) or "" for name in (*names, optional)], origin
        return None


class Access(Struct, frozen=True, kw_only=True):
    path: str
    """The bucket, then the prefix."""
    settings: dict[str, str]
    hidden: dict[str, str] = {}
    """The settings that are secret."""
    key_file: str | None = None
    whose: str | None = None
    """Describes the credentials in words. None if there are none."""
    how_to_log_in: str
    expires: float | None = None


def ask(program: str, *arguments: str) -> str | None:
    """Returns what a vendor's own command prints, if it is installed and succeeds."""
    path = shutil.which(program)
    done = programs.run([path, *arguments], seconds=60) if path else None
    return done.output if done and done.ok else None
