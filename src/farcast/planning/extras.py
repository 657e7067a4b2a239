"""What a cloud bills beside the machines: their disks and their public addresses. Pure."""

import math
from typing import NamedTuple

from farcast.model.clouds import DEFAULT_DISK, HOURS_A_MONTH, Traits
from farcast.model.resources import Machine


class Extras(NamedTuple):
    """Dollars an hour, for all nodes."""

    disks: float
    addresses: float
    stopped: float
    """What is still billed while the machines are stopped."""


def of(traits: Traits, machine: Machine, nodes: int, *, tpu: bool) -> Extras:
    """The extras of one offer. A TPU's disk is included in its price."""
    tier = machine.disk_tier or "medium"
    price, fee = traits.disk_prices.get(tier, 0), traits.disk_fees.get(tier, 0)

    def monthly(size: float, rate: float | None) -> float:
        billed = 2 ** math.ceil(math.log2(size)) if traits.disk_sizes_double else math.ceil(size)
        return float(billed * (price if rate is None else rate) + fee)

    size, count = max(machine.disk or DEFAULT_DISK, traits.least_disk), 0 if tpu else nodes
    kept = monthly(machine.persistent_disk, traits.persistent_disk_price) if machine.persistent_disk else 0
    scratch = 0 if machine.persistent_disk else traits.scratch_disk * price  # A persistent disk takes its place.
    running = (count * (monthly(size, None) + scratch) + kept) / HOURS_A_MONTH
    stopped = (count * monthly(size, traits.stopped_disk_price) + kept) / HOURS_A_MONTH
    addresses = nodes * traits.address_price
    if traits.keeps_address:
        stopped += addresses
    return Extras(round(running, 6), round(addresses, 6), round(stopped, 6))
