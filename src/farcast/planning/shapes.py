"""The index of a catalog: each kind of machine once, with the places that rent it left undecoded until needed."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

Place = tuple[str, str | None, float | None, float | None]
"""Region, zone, price and spot price."""

_places = msgspec.msgpack.Decoder(list[Place])


class Kind(NamedTuple):
    instance_type: str
    gpu: str | None
    gpus: int
    cpus: float
    memory: float
    arch: str


Row = tuple[Kind, Place]


class Shape(msgspec.Struct, frozen=True, array_like=True, gc=False):
    instance_type: str
    gpu: str | None
    gpus: int
    cpus: float
    memory: float
    arch: str
    lowest: float | None
    lowest_spot: float | None
    packed: bytes

    @property
    def places(self) -> list[Place]:
        return _places.decode(self.packed)


def indexed(rows: Iterable[Row]) -> list[Shape]:
    grouped: dict[Kind, dict[tuple[str, str | None], Place]] = {}
    for kind, place in rows:
        if place[2] or place[3]:
            grouped.setdefault(kind, {}).setdefault(place[:2], place)
    return [
        Shape(
            *kind,
            min((place[2] for place in places.values() if place[2]), default=None),
            min((place[3] for place in places.values() if place[3]), default=None),
            msgspec.msgpack.encode(list(places.values())),
        )
        for kind, places in grouped.items()
    ]
