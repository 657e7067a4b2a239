"""Rules that leave files out: ignore files in git's syntax."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


class IgnoreFiles:
    """The ignore files of these names anywhere under a folder. Deeper ones win, as in git."""

    def __init__(self, top: bytes, names: Sequence[str]) -> None:
        self._top = top
        self._names = [os.fsencode(name) for name in names]
        self._rules: dict[bytes, list[tuple[int, GitIgnoreSpec]] | None] = {}

    def ignores(self, path: bytes, *, is_folder: bool = False) -> bool:
        rules = self._rules_in(path.rpartition(b"/")[0])
        if rules is None:
            return True
        for skip, spec in rules:
            verdict = spec.check_file(os.fsdecode(path[skip:] + b"/" * is_folder)).include
            if verdict is not None:
                return verdict
        return False

    def _rules_in(self, folder: bytes) -> "list[tuple[int, GitIgnoreSpec]] | None":
        """The rules that apply in a folder. None if the folder is ignored, which nothing inside it can undo."""
        if folder not in self._rules:
            if folder and self.ignores(folder, is_folder=True):
                self._rules[folder] = None
            else:
                inherited = self._rules_in(folder.rpartition(b"/")[0]) if folder else []
                specs = (_read(os.path.join(self._top, folder, name)) for name in reversed(self._names))
                own = [(len(folder) + bool(folder), spec) for spec in specs if spec is not None]
                self._rules[folder] = own + (inherited or [])
        return self._rules[folder]


def _read(path: bytes) -> "GitIgnoreSpec | None":
    if not os.path.isfile(path):
        return None
    from pathspec import GitIgnoreSpec

    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = file.read().split("\n")
    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error):  # Git passes over a pattern that it cannot read.
        return GitIgnoreSpec.from_lines(filter(_is_valid, lines))


def _is_valid(line: str) -> bool:
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
