"""Exponential back-off, for everything that polls or retries."""

import itertools
import math
from collections.abc import Iterator

from msgspec import Struct


class Backoff(Struct, frozen=True):
    """Pauses in seconds that start at `first` and grow by the factor `growth`, up to `longest`."""

    first: float
    longest: float
    growth: float = 1.5

    def pause(self, earlier: int) -> float:
        """The pause that follows `earlier` pauses in a row. A caller that stores a due time keeps only that count."""
        try:
            return min(self.longest, self.first * math.pow(self.growth, earlier))
        except OverflowError:
            return self.longest

    def pauses(self) -> Iterator[float]:
        """Every pause in turn, without end."""
        return map(self.pause, itertools.count())
