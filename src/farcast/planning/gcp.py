"""Builds whole machines from the catalog's rows for Google, which prices accelerators and local SSDs apart. Pure."""

import functools
import itertools
import re
from collections.abc import Iterator

from farcast.model.clouds import HOURS_A_MONTH
from farcast.planning.shapes import Kind, Row

_BUILT_IN = (
    (r"a2-(?:high|mega)gpu-(\d+)g", "A100", 0),
    (r"a2-ultragpu-(\d+)g", "A100-80GB", 1),
    (r"a3-highgpu-(\d+)g", "H100", 2),
    (r"a3-megagpu-(\d+)g", "H100-MEGA", 2),
    (r"a3-ultragpu-(\d+)g", "H200", 4),
    (r"a4-highgpu-(\d+)g", "B200", 4),
)
"""For each series: a pattern that captures the number of GPUs, their name, and the local SSDs for each GPU."""
_LOCAL_SSD = 375 * 0.08 / HOURS_A_MONTH
_L4_COUNTS = {"24": 2, "48": 4, "96": 8}
_N1_CPUS = {"T4": {1: 48, 2: 48, 4: 96}, "P4": {1: 24, 2: 48, 4: 96}, "V100": {1: 12, 2: 24, 4: 48, 8: 96}}
"""By GPU and number of GPUs, the most CPUs that the N1 machine may have."""
_UNPRICED_TPU = 700.0
"""The placeholder price that the catalog has where Google lists none."""
_IMPLAUSIBLE_GAP = 1.5
"""No region's on-demand price of a GPU is this many times that of the next cheaper region."""


def raise_implausible_prices(rows: list[Row]) -> tuple[list[Row], list[tuple[str, str]]]:
    """Replaces GPU prices that belong to another kind of contract. Returns the rows, and each such GPU and region.

    Google lists such prices beside the on-demand ones, and the catalog takes whichever comes first. They lie far below
    all others. The dearest region's price takes their place, so that neither the ranking nor a budget counts on them.
    """
    prices: dict[Kind, set[float]] = {}
    for kind, place in rows:
        if kind.gpu and place[2] and not kind.instance_type and not kind.gpu.startswith("tpu-"):
            prices.setdefault(kind, set()).add(place[2])
    floors = {
        kind: high
        for kind, found in prices.items()
        for low, high in reversed(list(itertools.pairwise(sorted(found))))
        if high > low * _IMPLAUSIBLE_GAP
    }
    mended, raised = [], set()
    for kind, (region, zone, price, spot) in rows:
        if price and price < floors.get(kind, 0):
            price = max(prices[kind])
            raised.add((str(kind.gpu), region))
        mended.append((kind, (region, zone, price, spot)))
    return mended, sorted(raised)


def with_hosts(rows: list[Row]) -> Iterator[Row]:
    cards = {(kind.gpu, kind.gpus, place[1]): place for kind, place in rows if not kind.instance_type}
    for kind, place in rows:
        if not kind.instance_type:
            if kind.gpu and kind.gpu.startswith("tpu-"):
                price, spot = (None if one == _UNPRICED_TPU else one for one in place[2:])
                yield kind._replace(instance_type=kind.gpu), (place[0], place[1], price, spot)
            continue
        fitted = [] if kind.gpu else _built_in(kind.instance_type)
        if not fitted and (kind.gpu or not re.match(r"(a\d|g\d)x?-", kind.instance_type)):
            yield kind, place
        if kind.instance_type.startswith("n1-") and not kind.gpu:
            fitted = [(gpu, n, 0) for gpu, most in _N1_CPUS.items() for n, cpus in most.items() if kind.cpus <= cpus]
        for gpu, count, ssds in fitted:
            if card := cards.get((gpu, count, place[1])):
                prices = _sum(place[2], card[2], ssds), _sum(place[3], card[3], ssds)
                yield kind._replace(gpu=gpu, gpus=count), (place[0], place[1], *prices)


@functools.cache
def _built_in(instance_type: str) -> list[tuple[str, int, int]]:
    """Returns the GPU that comes with an instance type, how many of it, and the number of local SSDs."""
    if match := re.fullmatch(r"g2-standard-(\d+)", instance_type):
        return [("L4", _L4_COUNTS.get(match[1], 1), 0)]
    return [
        (gpu, int(match[1]), ssds * int(match[1]))
        for pattern, gpu, ssds in _BUILT_IN
        if (match := re.fullmatch(pattern, instance_type))
    ]


def _sum(host: float | None, card: float | None, ssds: int) -> float | None:
    return None if host is None or card is None else host + card + ssds * _LOCAL_SSD
