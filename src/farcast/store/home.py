"""`FARCAST_HOME` and what lives where in it."""

import os

from farcast.model.errors import InputError


class Home:
    def __init__(self, path: str | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("FARCAST_HOME") or "~/.farcast"))
        self.config = os.path.join(self.path, "config.yaml")

    def folder(self, *parts: str) -> str:
        """A folder that only this user can enter, made if need be."""
        path = os.path.join(self.path, *parts)
        if not os.path.isdir(path):
            if parts:
                self.folder(*parts[:-1])
            try:
                os.makedirs(path, 0o700, exist_ok=True)
            except OSError as error:
                raise InputError(
                    f"cannot make {path}: {error.strerror}. Set FARCAST_HOME to a folder of yours."
                ) from None
        return path

    def mentions_notify(self) -> bool:
        return self.mentions("notify")

    def mentions(self, section: str) -> bool:
        """Returns whether the configuration may have this section, without the cost of parsing it."""
        from farcast.runner.shared.files import read_file

        return section.encode() in (read_file(self.config) or b"").replace(b"\0", b"")  # The file may be UTF-16.

    def file(self, *parts: str) -> str:
        return os.path.join(self.folder(*parts[:-1]), parts[-1])
