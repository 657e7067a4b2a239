"""Rules that leave files out: ignore files in git's syntax."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_TOKEN = rb"(?s)(?<![^/])\*{2,}/|\*+|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+\]|\\.|."
_MEMBER = rb"(?s)\[:(\w+):\]|\\?+(.)(?:-\\?+(.))?"
_CLASSES = {
    b"alnum": rb"[A-Za-z0-9]",
    b"alpha": rb"[A-Za-z]",
    b"blank": rb"[ \t]",
    b"cntrl": rb"[\0-\x1f\x7f]",
    b"digit": rb"[0-9]",
    b"graph": rb"[!-~]",
    b"lower": rb"[a-z]",
    b"print": rb"[ -~]",
    b"punct": rb"[!-/:-@\[-`{-~]",
    b"space": rb"[ \t\n\r]",
    b"upper": rb"[A-Z]",
    b"xdigit": rb"[0-9A-Fa-f]",
}


class _Rule(NamedTuple):
    pattern: re.Pattern[bytes]
    """It matches the whole path, and says nothing of what is inside a folder that it matches."""
    ignores: bool
    only_folders: bool


class IgnoreFiles:
    """The ignore files of these names anywhere under a folder. Deeper ones win, as in git, and then later names."""

    def __init__(self, top: bytes, names: Sequence[str]) -> None:
        self._top = top
        self._names = [os.fsencode(name) for name in names]
        self._rules: dict[bytes, list[_Rule]] = {}
        self._lines: dict[bytes, list[bytes]] = {}
        self._ignored: dict[bytes, bool] = {b"": False}

    def ignores(self, path: bytes, *, is_folder: bool = False) -> bool:
        """Nothing inside an ignored folder can be brought back."""
        return self.ignores_folder_of(path) or bool(self.verdict(path, is_folder=is_folder))

    def ignores_folder_of(self, path: bytes) -> bool:
        folder = path.rpartition(b"/")[0]
        if folder not in self._ignored:
            self._ignored[folder] = self.ignores(folder, is_folder=True)
        return self._ignored[folder]

    def verdict(self, path: bytes, *, is_folder: bool = False) -> bool | None:
        """Whether the last line that matches this very path ignores it. None if no line matches."""
        for rule in self._rules_in(path.rpartition(b"/")[0]):
            if (is_folder or not rule.only_folders) and rule.pattern.fullmatch(path):
                return rule.ignores
        return None

    def has_exceptions(self, folder: bytes) -> bool:
        """Whether a line that starts with `!` applies in this folder."""
        return not all(rule.ignores for rule in self._rules_in(folder))

    def lines_for(self, paths: Iterable[bytes]) -> list[tuple[bytes, list[bytes]]]:
        """Returns all that decides about these paths: each folder above them that has rules, with its lines."""
        for folder in {path.rpartition(b"/")[0] for path in paths}:
            self._rules_in(folder)
        return sorted(self._lines.items())

    def _rules_in(self, folder: bytes) -> list[_Rule]:
        """The strongest comes first."""
        if folder not in self._rules:
            lines = [line for name in self._names for line in _lines(os.path.join(self._top, folder, name))]
            if lines:
                self._lines[folder] = lines
            own = [rule for line in reversed(lines) if (rule := _rule(folder, line))]
            self._rules[folder] = own + (self._rules_in(folder.rpartition(b"/")[0]) if folder else [])
        return self._rules[folder]


def _lines(path: bytes) -> list[bytes]:
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        lines = re.split(rb"\r?\n", file.read().removeprefix(b"\xef\xbb\xbf") + b"\n")
    return [re.sub(rb"(\\.)| +\Z", rb"\1", line) for line in lines if not line.startswith(b"#")]


def _rule(folder: bytes, line: bytes) -> _Rule | None:
    """Returns None for an empty line, and for a pattern that git cannot read and passes over."""
    text = line.removeprefix(b"!").removesuffix(b"/")
    spelled_out = re.sub(rb"/\*{2,}\Z", b"/**/*", text).removeprefix(b"/")
    parts = [_translated(token) for token in re.findall(_TOKEN, spelled_out)]
    if not parts or None in parts:
        return None
    start = (re.escape(folder) + b"/" if folder else b"") + (b"" if b"/" in text else b"(?:.*/)?")
    pattern = re.compile(start + b"".join(filter(None, parts)), re.DOTALL)
    return _Rule(pattern, not line.startswith(b"!"), line.endswith(b"/"))


def _translated(token: bytes) -> bytes | None:
    if token in (b"[", b"\\"):
        return None
    if token.startswith(b"*"):
        return b"(?:.*/)?" if token.endswith(b"/") else b"[^/]*"
    if token.startswith(b"["):
        return _one_of(token[1:-1])
    return b"[^/]" if token == b"?" else re.escape(token[-1:])


def _one_of(inside: bytes) -> bytes | None:
    is_negated = inside.startswith((b"!", b"^"))
    members: set[int] = set()
    for name, first, last in re.findall(_MEMBER, inside[is_negated:]):
        if name and name not in _CLASSES:
            return None
        if name:
            members.update(b"".join(re.findall(_CLASSES[name], bytes(range(128)))))
        else:
            members.update(first, range(first[0], (last or first)[0] + 1))
    chosen = bytes(sorted((set(range(256)) - members if is_negated else members) - {ord("/")}))
    return b"[" + re.escape(chosen) + b"]" if chosen else None
