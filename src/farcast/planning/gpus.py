"""The accelerators that the clouds rent, with their lowest prices. Pure."""

from collections.abc import Sequence

from farcast.model.clouds import GpuPrice
from farcast.model.resources import Machine
from farcast.planning import needs
from farcast.planning.areas import is_within
from farcast.planning.ranking import Markets

_ANY_IMAGE = Machine(image_id="any")
"""A GPU that needs an image of the user's own is still for rent."""


def listing(markets: Markets, name: str | None, count: int | None, regions: Sequence[str]) -> list[GpuPrice]:
    """Sorted by name, count and price. Without `name`, it has only each cloud's smallest machine for each GPU."""
    groups: dict[tuple[str, int, str], list[tuple[float | None, float | None, str, str]]] = {}
    for cloud, market in markets.items():
        for shape in market.shapes:
            if shape.gpu and (not name or needs.is_called(shape.gpu, name)) and count in (None, shape.gpus):
                on_demand, as_spot = (
                    not needs.restriction(shape, _ANY_IMAGE, 1, market.traits, spot=spot) for spot in (False, True)
                )
                as_spot = as_spot and market.traits.spot
                groups.setdefault((shape.gpu, shape.gpus, cloud), []).extend(
                    (price if on_demand else None, spot if as_spot else None, shape.instance_type, region)
                    for region, _, price, spot in shape.places
                    if (on_demand or as_spot) and is_within(region, regions)
                )
    found: dict[object, GpuPrice] = {}
    for (gpu, gpus, cloud), places in sorted(groups.items()):
        if places:
            price, _, instance_type, region = min(places, key=lambda place: place[0] or float("inf"))
            row = GpuPrice(
                gpu=gpu,
                gpus_per_node=gpus,
                vram=needs.facts(gpu).memory or None,
                compute_capability=needs.facts(gpu).compute_capability,
                target=cloud,
                instance_type=instance_type,
                region=region,
                price_per_hour=price and round(price, 6),
                spot_price_per_hour=min((round(place[1], 6) for place in places if place[1]), default=None),
                set_up=markets[cloud].set_up,
            )
            found.setdefault((gpu, cloud, name and gpus), row)
    return sorted(found.values(), key=lambda row: (row.gpu, row.gpus_per_node, row.price_per_hour or float("inf")))
