"""Explains why no offer fits a job: which single constraint to relax, and what that would cost. Pure."""

from collections.abc import Iterator

from msgspec.structs import replace

from farcast.model.clouds import Offer
from farcast.model.errors import suggest
from farcast.model.resources import Gpus, Machine, Resources, choices
from farcast.planning import needs
from farcast.planning.ranking import Markets, shortlist

_KEYS = ("max_price", "zones", "regions", "clouds", "instance_types", "spot", "cpus", "memory", "arch", "fast_network")
_GPU_KEYS = ("names", "vram", "node_vram", "compute_capability", "vendor", "count")


def describe(offer: Offer) -> str:
    gpus = f" ({offer.gpu}:{offer.gpus_per_node})" if offer.gpu else ""
    machines = f"{offer.nodes} x {'spot ' if offer.spot else ''}{offer.instance_type}{gpus}"
    return f"{machines} at {offer.place} for ${offer.hourly:.2f} an hour"


def refusal(markets: Markets, resources: Resources, nodes: int) -> str:
    found: dict[str, Offer] = {}
    sold = {shape.gpu for market in markets.values() for shape in market.shapes if shape.gpu}
    lines = ["no cloud offers what this job asks for."]
    lines += _restrictions(markets, resources, nodes)
    for machine in choices(resources):
        for name in machine.gpus.names if machine.gpus else ():
            if not any(needs.is_called(gpu, name) for gpu in sold):
                lines.append(f"None has a `{name}`.{suggest(name, sold)} `farcast gpus` lists what they have.")
        for change, relaxed, count in _relaxations(machine, nodes):
            whole = Resources(**{name: getattr(relaxed, name) for name in Machine.__struct_fields__})
            if offers := shortlist(markets, whole, count, 1):
                found.setdefault(change, offers[0])
    ranked = sorted(found.items(), key=lambda pair: pair[1].hourly)
    lines += [f"  {change}: {describe(offer)}" for change, offer in ranked]
    if len(lines) == 1:
        lines.append("Relaxing one constraint is not enough. Start from fewer.")
    return "\n".join(lines)


def _restrictions(markets: Markets, resources: Resources, nodes: int) -> list[str]:
    """Says why machines that the catalog lists for the job were not offered."""
    said: dict[str, str] = {}
    for machine in choices(resources):
        for cloud, market in markets.items():
            if machine.clouds and cloud not in machine.clouds:
                continue
            if machine.spot and not market.traits.spot:
                said[cloud] = f"{cloud} sells no spot machines. Drop `resources.spot`, or set `spot_fallback`."
                continue
            for shape in market.shapes:
                count = needs.nodes_of(shape, machine, nodes, market.traits)
                rule = needs.restriction(shape, machine, count, market.traits, spot=machine.spot) if count else None
                if rule and (shape.gpu or machine.instance_types):
                    said.setdefault(rule.why, f"{shape.instance_type} at {cloud} {rule.why}.")
    return list(said.values())


def _relaxations(machine: Machine, nodes: int) -> Iterator[tuple[str, Machine, int]]:
    for key in _KEYS:
        if getattr(machine, key) != (default := getattr(Machine(), key)):
            yield f"Without `resources.{key}`", replace(machine, **{key: default}), nodes
    for key in _GPU_KEYS:
        if machine.gpus and getattr(machine.gpus, key) != (default := getattr(Gpus(), key)):
            gpus = replace(machine.gpus, **{key: default})
            yield f"Without `resources.gpus.{key}`", replace(machine, gpus=gpus), nodes
    if machine.gpus and machine.gpus.count and nodes == 1:
        spread = replace(machine.gpus, count=None, total=machine.gpus.count)
        yield "With `resources.gpus.total` in place of `count`", replace(machine, gpus=spread), nodes
    if nodes > 1:
        yield "With `nodes=1`", machine, 1
