"""Hides secret values in a stream of output, wherever the reads happen to cut it."""

from __future__ import annotations

import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

MASK = b"***"
_ECHOED = 3
_BRACKETS = re.compile(rb"[][{}(),]{1,3}|---")
"""Such a line is the syntax of a file in JSON or YAML. It reveals nothing, and occurs all over a log."""


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        values = set()
        for secret in map(os.fsencode, secrets):
            values |= {secret.strip() or secret}
            # A key of many lines is often printed indented, or a line at a time. A shell may squeeze its spaces.
            lines = [line for line in secret.splitlines() if not _BRACKETS.fullmatch(line.strip())]
            values |= {form for line in lines for form in (line.strip(), b" ".join(line.split()))}
        self._values = sorted(filter(None, values), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._values))) if self._values else None
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """The output that is safe so far. Only an end that could be the start of a secret is held back."""
        if self._pattern is None:
            return data
        data = self._held + data
        cut = self._undecided(data, 0)
        parts, done = [], 0
        if any(value in data for value in self._values):
            for match in self._pattern.finditer(data):
                if match.start() >= cut:
                    break
                parts += [data[done : match.start()], MASK]
                done = match.end()
                if done > cut:
                    cut = self._undecided(data, done)
        self._held = data[cut:]
        return b"".join([*parts, data[done:cut]])

    def mask(self, whole: bytes) -> bytes:
        """Masks a text that is complete."""
        return self.feed(whole) + self.finish()

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held) if self._pattern else held

    def _undecided(self, data: bytes, start: int) -> int:
        """The first position from `start` on whose rest is the beginning of a secret."""
        first = len(data)
        for value in self._values:
            at = data.find(value[:1], max(start, len(data) - len(value) + 1), first)
            while at >= 0 and not value.startswith(data[at:]):
                at = data.find(value[:1], at + 1, first)
            if at >= 0:
                first = at
        return first


class EchoingMasker(Masker):
    """For a terminal, where a key must show although a secret starts with it. It holds back from the fourth on."""

    _early = b""
    """The start of what is held, which has been shown already."""

    def feed(self, data: bytes) -> bytes:
        safe, early = super().feed(data), self._early
        self._early = self._held[:_ECHOED]
        shown = safe + self._early
        return shown[len(early) :] if shown.startswith(early) else shown

    def finish(self) -> bytes:
        early, self._early, rest = self._early, b"", super().finish()
        return rest[len(early) :] if rest.startswith(early) else rest
