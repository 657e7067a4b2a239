"""Ranks what the clouds offer for a job. Pure."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from farcast.model.clouds import Offer, Traits
from farcast.model.resources import Machine, Resources, choices
from farcast.planning import extras, needs
from farcast.planning.areas import is_within
from farcast.planning.shapes import Shape

SHOWN = 10


class Market(Struct, frozen=True):
    """What one cloud rents."""

    shapes: Sequence[Shape]
    traits: Traits
    set_up: bool = True


Markets = Mapping[str, Market]


def shortlist(markets: Markets, resources: Resources, nodes: int, most: int | None = SHOWN) -> list[Offer]:
    """The best offers by the catalog alone."""
    return best(candidates(markets, resources, nodes, most), resources, nodes, most)


def candidates(markets: Markets, resources: Resources, nodes: int, most: int | None) -> list[Offer]:
    """For each cloud, choice and way to pay, every zone of the cheapest `most` pairs of machine and region."""
    return [
        offer
        for choice, machine in enumerate(choices(resources))
        for cloud, market in markets.items()
        if not machine.clouds or cloud in machine.clouds
        for spot in (True, False)
        if _may_pay(machine, market, spot=spot)
        for zones in itertools.islice(_by_price(cloud, market, machine, choice, nodes, spot), most)
        for offer in zones
    ]


def in_region(offer: Offer) -> tuple[object, ...]:
    return offer.region, *anywhere(offer)


def anywhere(offer: Offer) -> tuple[object, ...]:
    return offer.target, offer.instance_type, offer.gpu, offer.gpus_per_node, offer.spot


Row = Callable[[Offer], tuple[object, ...]]
"""Offers with the same key are one row of the plan."""


def best(
    offers: Iterable[Offer], resources: Resources, nodes: int, most: int | None, row: Row = in_region
) -> list[Offer]:
    """Returns the best `most` rows, and the best row of every other cloud, choice and way to pay.

    Each row comes with its other zones, if they cost no more than the dearest row.
    """
    machines = choices(resources)

    def rank(offer: Offer) -> tuple[object, ...]:
        machine = machines[offer.choice]
        split = bool(machine.gpus and machine.gpus.total) and offer.nodes > nodes
        order = offer.choice if resources.ordered else 0
        return order, machine.spot != offer.spot, split, offer.hourly, not offer.set_up, offer.gpus_per_node

    ranked = sorted(offers, key=rank)
    rows: dict[object, Offer] = {}
    streams: dict[object, Offer] = {}
    for offer in ranked:
        rows.setdefault((offer.choice, row(offer)), offer)
        streams.setdefault((offer.choice, offer.target, offer.spot), offer)
    firsts = [*itertools.islice(rows.values(), most), *streams.values()]
    chosen = {(offer.choice, row(offer)) for offer in firsts}
    ceiling = max((offer.hourly for offer in firsts), default=0)
    return [offer for offer in ranked if offer.hourly <= ceiling and (offer.choice, row(offer)) in chosen]


def first_of_each(offers: Iterable[Offer], row: Row = in_region) -> tuple[Offer, ...]:
    first: dict[object, Offer] = {}
    for offer in offers:
        first.setdefault(row(offer), offer)
    return tuple(first.values())


def _may_pay(machine: Machine, market: Market, *, spot: bool) -> bool:
    if spot:
        return machine.spot and market.traits.spot
    return machine.spot_fallback or not machine.spot


def _by_price(
    cloud: str, market: Market, machine: Machine, choice: int, nodes: int, spot: bool
) -> Iterator[list[Offer]]:
    """Yields one region's zones at a time, cheapest first.

    A shape's places are decoded only when its lowest price is the next best.
    """
    total = bool(machine.gpus and machine.gpus.total)

    @functools.cache
    def extras_for(count: int, tpu: bool) -> extras.Extras:
        return extras.of(market.traits, machine, count, tpu=tpu)

    def whole(price: float, count: int, shape: Shape) -> float:
        disks, addresses, _ = extras_for(count, bool(needs.tpu_hosts(shape.gpu)))
        return price * count + disks + addresses

    heap: list[tuple[bool, float, int, int, str, Shape, int, list[tuple[float, str]] | None]] = []
    for number, shape in enumerate(market.shapes):
        lowest = shape.lowest_spot if spot else shape.lowest
        if lowest and (count := needs.nodes_of(shape, machine, nodes, market.traits)):
            price = whole(lowest / (needs.tpu_hosts(shape.gpu) or 1), count, shape)
            heap.append((total and count > nodes, price, 0, number, "", shape, count, None))
    heapq.heapify(heap)
    while heap:
        split, _, _, number, region, shape, count, zones = heapq.heappop(heap)
        if zones is not None:
            disks, addresses, stopped = extras_for(count, bool(needs.tpu_hosts(shape.gpu)))
            yield [
                Offer(
                    target=cloud,
                    region=region,
                    zone=zone or None,
                    instance_type=shape.instance_type,
                    nodes=count,
                    gpu=shape.gpu,
                    gpus_per_node=shape.gpus,
                    spot=spot,
                    price_per_hour=round(price * count, 6),
                    disk_price_per_hour=disks,
                    address_price_per_hour=addresses,
                    stopped_price_per_hour=stopped,
                    cpus=shape.cpus or None,
                    memory=shape.memory or None,
                    arch=shape.arch,
                    set_up=market.set_up,
                    choice=choice,
                )
                for price, zone in zones
            ]
        elif not needs.restriction(shape, machine, count, market.traits, spot=spot):
            for region, found in _zones(shape, machine, spot=spot).items():
                price = whole(min(found)[0], count, shape)
                heapq.heappush(heap, (split, price, 1, number, region, shape, count, sorted(found)))


def _zones(shape: Shape, machine: Machine, *, spot: bool) -> dict[str, list[tuple[float, str]]]:
    """Returns the zones that the job may use by region, each with the price of one machine."""
    regions: dict[str, list[tuple[float, str]]] = {}
    wanted = {zone.lower() for zone in machine.zones}
    share = needs.tpu_hosts(shape.gpu) or 1  # A TPU is priced as a whole.
    for region, zone, on_demand, spot_price in shape.places:
        if (
            (price := spot_price if spot else on_demand)
            and (machine.max_price is None or price / share <= machine.max_price)
            and is_within(region, machine.regions)
            and (not wanted or (zone or "").lower() in wanted)
        ):
            regions.setdefault(region, []).append((price / share, zone or ""))
    return regions
