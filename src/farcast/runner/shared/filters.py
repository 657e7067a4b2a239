"""Filters in rsync's syntax."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


class Filters:
    """`+ PATTERN` and `- PATTERN`. The first match decides, for each folder on the way and then for the file."""

    def __init__(self, rules: Sequence[str], *, skipped: int = 0) -> None:
        """The rules do not see a path's first `skipped` folders."""
        self._skipped = skipped
        self._rules = [(rule[0] == "+", _filter_pattern(rule[2:])) for rule in rules]

    def keep(self, path: str) -> bool:
        path = path.split("/", self._skipped)[-1]
        steps = [path[: slash.end()] for slash in re.finditer("/", path)] if self._rules else []
        return all(
            next((kept for kept, pattern in self._rules if pattern.search(step)), True) for step in [*steps, path]
        )


def _filter_pattern(pattern: str) -> re.Pattern[str]:
    """Matches a path, which for a folder ends in `/`."""
    start = "^" if pattern.startswith("/") else "(^|/)"
    end = "/.*" if pattern.endswith("/***") else "/" if pattern.endswith("/") else "(?<!/)/?"
    wildcards = {"**": ".*", "*": "[^/]*", "?": "[^/]"}
    stem = pattern[:-4] if pattern.endswith("/***") else pattern
    tokens = re.findall(r"\*\*|\[[!^]?[\w.-]+\]|\\?.", stem.strip("/"), re.DOTALL)
    body = "".join(
        wildcards.get(token) or (token.replace("[!", "[^") if len(token) > 2 else re.escape(token[-1]))
        for token in tokens
    )
    return re.compile(f"{start}{body}{end}\\Z", re.DOTALL)
