"""What differs between two jobs. The fields are the keys of `farcast diff --json`."""

from typing import Literal

from msgspec import Struct


class Change(Struct, frozen=True):
    """A value is None where that job has none."""

    name: str
    before: str | None
    after: str | None


class FileChange(Struct, frozen=True):
    path: str
    change: Literal["added", "removed", "changed"]
    patch: str | None = None
    """A unified diff, without its header."""
    note: str | None = None
    """Why there is no patch."""


class Difference(Struct, frozen=True, kw_only=True):
    before: str
    after: str
    settings: list[Change]
    """The keys of the native file, and `commit`."""
    packages: list[Change]
    files: list[FileChange]
    """Of the code and the inputs, as they were submitted."""
    problems: list[str] = []
    """Why it may be incomplete."""
