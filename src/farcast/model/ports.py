"""The ports that a job makes reachable. Pure."""

import re
from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from farcast.model.errors import InputError

_HIGHEST = 65535
MOST = 1000
"""Each takes a thread and an open file."""


class Forward(Struct, frozen=True):
    local: int
    """On this machine's loopback."""
    remote: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.local}/"


def pairs_of(ports: Iterable[str], most: int | None = MOST) -> list[tuple[int, int]]:
    """Returns each port here with its port on the node, from `6006`, `8888:8080` and `8000-8010`."""
    pairs: list[tuple[int, int]] = []
    for text in ports:
        found = re.fullmatch(r"([0-9]{1,5})(?:([-:])([0-9]{1,5}))?", text)
        first, last = (int(found[1]), int(found[3] or found[1])) if found else (0, 0)
        is_pair = bool(found and found[2] == ":")
        if not (0 < last <= _HIGHEST and first <= _HIGHEST and (is_pair or 0 < first <= last)):
            raise InputError(f"`{text}` is no port. Write one up to {_HIGHEST}, `LOCAL:NODE`, or a range `8000-8010`.")
        pairs += [(first, last)] if is_pair else [(port, port) for port in range(first, last + 1)]
    if most and len(pairs) > most:
        raise InputError(f"these are {len(pairs):,} ports, and at most {most:,} can be forwarded. Name fewer.")
    return list(dict.fromkeys(pairs))


class Forwarding(Protocol):
    """Forwards its `ports` until it is closed."""

    ports: list[Forward]

    def close(self) -> None: ...
