"""Where a job could run and at what price, with what the user should know before paying."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from farcast.fleet import CLOUD, accounts
from farcast.fleet.context import Fleet
from farcast.model.clouds import GpuPrice, Offer, Plan, Traits
from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.model.job import Job, is_url
from farcast.model.resources import Machine, Resources, choices
from farcast.planning import ranking
from farcast.planning.catalog import Catalog, Prices
from farcast.providers.base import Quoting, Screening

_SCREENED_WITHOUT_GPUS = 200
"""A catalog has thousands of such rows. Where the cheapest are not to be had, neither are larger ones."""
_UNBOOTED = "if a machine fails to boot and this command is killed too, it can bill until your next `farcast jobs`."


class _Found(NamedTuple):
    resources: Resources
    free: list[Offer]
    """The best offers that have no obstacle."""
    blocked: list[Offer]
    """Every other one, best first."""
    notes: list[str]
    prices: dict[str, Prices]


def ranked(
    fleet: Fleet, job: Job, on: str | None, clouds: Sequence[str], *, most: int | None, refresh: bool = False
) -> Plan:
    """What `farcast plan` shows. Offers with an obstacle are in it if there are no others, or if all are asked for."""
    found = _find(fleet, job, on, clouds, most, refresh=refresh)
    marked = ranking.best(found.blocked, found.resources, job.nodes, most) if most is None or not found.free else []
    return _plan(fleet, job, found, ranking.first_of_each([*found.free, *marked]))


def rentable(
    fleet: Fleet, job: Job, on: str | None, clouds: Sequence[str], *, most: int | None = ranking.SHOWN
) -> tuple[Plan, list[Offer]]:
    """The plan to agree to, and its offers in every zone.

    Raises InputError, with advice, if nothing fits, and UnreachableError if the account can have none that does.
    """
    found = _find(fleet, job, on, clouds, most, refresh=False)
    offers, shown = found.free, ranking.first_of_each(found.free)
    if not offers and job.retry.wait_for_capacity:  # Nobody knows which region will have one first.
        awaited = [offer for offer in found.blocked if offer.obstacle != "not allowed"]
        offers = ranking.best(awaited, found.resources, job.nodes, most, ranking.anywhere)
        shown = ranking.first_of_each(offers, ranking.anywhere)
    if not offers:
        from farcast.fleet import screening

        problems = screening.nothing_to_be_had([*screening.obstacles(found.blocked), *found.notes])
        if any(offer.obstacle == "no stock" for offer in found.blocked):
            problems += "\nAllow more places, or set `retry.wait_for_capacity`."
        raise UnreachableError(problems)
    plan = _plan(fleet, job, found, shown)
    plan = replace(plan, warnings=(*plan.warnings, _UNBOOTED))
    return plan, [replace(offer, obstacle=None, note=None) for offer in offers]


def gpus(
    fleet: Fleet, name: str | None, clouds: Sequence[str], regions: Sequence[str], *, refresh: bool
) -> tuple[list[GpuPrice], dict[str, float]]:
    from farcast.model.errors import suggest
    from farcast.model.names import cloud_name, gpu_name
    from farcast.planning.gpus import listing

    model, _, count = (name or "").partition(":")
    if count and not (count.isascii() and count.isdigit()):
        raise InputError(f"`{name}` names no GPUs. Write `H100` or `H100:8`.")
    markets, prices = _markets(fleet, list(map(cloud_name, clouds)) or accounts.names(), refresh=refresh)
    found = listing(markets, gpu_name(model) if model else None, int(count) if count else None, regions)
    if name and not found:
        sold = {row.gpu for row in listing(markets, None, None, regions)} - {gpu_name(model)}
        raise InputError(f"no cloud has `{name}` there.{suggest(model, sold)} `farcast gpus` lists what they have.")
    return found, {cloud: one.fetched for cloud, one in prices.items()}


def _find(fleet: Fleet, job: Job, on: str | None, clouds: Sequence[str], most: int | None, *, refresh: bool) -> _Found:
    resources, notes = job.resources, []
    if on and on != CLOUD:
        clouds, resources = [on], replace(resources, clouds=())
    machines = choices(resources)
    unsuited = {cloud: why for cloud in clouds if (why := _unsuited(job, machines, fleet.provider(cloud).traits))}
    wanted = [cloud for cloud in clouds if any(cloud in (one.clouds or [cloud]) for one in machines)]
    notes += [f"{cloud} is left out: {unsuited[cloud]}." for cloud in wanted if cloud in unsuited]
    if wanted and len(notes) == len(wanted):
        raise InputError("\n".join(notes))
    markets, prices = _markets(fleet, [cloud for cloud in wanted if cloud not in unsuited], refresh=refresh)
    asked = [cloud for cloud in markets if markets[cloud].set_up and isinstance(fleet.provider(cloud), Screening)]
    offers = ranking.candidates({c: markets[c] for c in markets if c not in asked}, resources, job.nodes, most)
    if asked:
        from farcast.fleet.screening import screen

        cut = None if most is None or any(one.gpus for one in machines) else _SCREENED_WITHOUT_GPUS
        uncut = {cloud: ranking.candidates({cloud: markets[cloud]}, resources, job.nodes, cut) for cloud in asked}
        screened, answered, warnings = screen(fleet, uncut, machines)
        offers, notes = offers + screened, notes + warnings
        for cloud in answered:
            if isinstance(fleet.provider(cloud), Quoting):
                prices[cloud] = replace(prices[cloud], fetched=time.time())
        if not offers and any(uncut.values()):
            raise InputError("at today's prices, no machine is within `resources.max_price`. Raise it.")
    if not offers:
        from farcast.planning.advice import refusal

        others = [cloud for cloud in clouds if cloud not in wanted and cloud not in unsuited]
        markets |= _markets(fleet, others, optional=True)[0]
        raise InputError("\n".join([refusal(markets, resources, job.nodes), *notes]))
    free = ranking.best([offer for offer in offers if not offer.obstacle], resources, job.nodes, most)
    blocked = sorted((offer for offer in offers if offer.obstacle), key=lambda offer: offer.hourly)
    return _Found(resources, free, blocked, notes, prices)


def _plan(fleet: Fleet, job: Job, found: _Found, shown: tuple[Offer, ...]) -> Plan:
    machines, notes = choices(found.resources), list(found.notes)
    if found.blocked:
        from farcast.fleet.screening import obstacles

        open_clouds = {offer.target for offer in found.free}
        missed = [one for one in found.blocked if one.target not in open_clouds or one.hourly < found.free[0].hourly]
        notes += obstacles(missed)
    for offer in shown:
        notes += _caveats(fleet, job, offer, machines[offer.choice])
    bounded = [one for one in shown if not one.spot and (one.gpu, one.region) in found.prices[one.target].raised]
    if places := dict.fromkeys(f"{offer.target} {offer.region}" for offer in bounded):
        notes.append(f"the catalog's GPU price is too low to be right at {', '.join(places)}. The dearest is shown.")
    ages = {cloud: prices.fetched for cloud, prices in found.prices.items()}
    return Plan(offers=shown, warnings=tuple(dict.fromkeys(notes)), prices_from=ages)


def _unsuited(job: Job, machines: Sequence[Machine], traits: Traits) -> str | None:
    """Why none of a cloud's machines will do."""
    if job.image and not traits.containers:
        return "its machines are containers, and cannot run an `image`. Name it in `resources.image_id` instead"
    if job.on_idle == "stop" and not all(
        traits.can_stop(Offer(target="", spot=one.spot), one.persistent_disk) for one in machines
    ):
        return "it cannot stop such machines, as `on_idle: stop` asks"
    if rule := traits.labels:
        for key, value in job.labels.items():
            if not (re.fullmatch(rule.keys, key) and re.fullmatch(rule.values, value, re.DOTALL)):
                return f"it would refuse the label `{key}: {value}`. {rule.in_words}"
    return None


def _markets(
    fleet: Fleet, clouds: Sequence[str], *, refresh: bool = False, optional: bool = False
) -> tuple[dict[str, ranking.Market], dict[str, Prices]]:
    providers = {cloud: fleet.provider(cloud) for cloud in clouds}
    try:
        prices = Catalog(fleet.home.folder("catalog"), fleet.warn).load(clouds, refresh=refresh)
    except FarcastError:
        if not optional:
            raise
        prices = {}
    markets = {
        cloud: ranking.Market(found.shapes, providers[cloud].traits, accounts.is_set_up(fleet, cloud))
        for cloud, found in prices.items()
    }
    return markets, prices


def _caveats(fleet: Fleet, job: Job, offer: Offer, machine: Machine) -> list[str]:
    provider = fleet.provider(offer.target)
    notes = [*provider.traits.caveats, *provider.caveats(offer, machine)]
    if offer.note and not offer.obstacle:
        notes.append(f"{offer.note}.")
    if not provider.traits.can_stop(offer, machine.persistent_disk):
        kind = f"a {'spot ' * offer.spot}machine at {offer.target} cannot be stopped"
        if job.outputs and all(is_url(output.to) for output in job.outputs.values()):
            notes.append(f"{kind}: once idle it is deleted, with any log that was not fetched.")
        else:
            notes.append(f"{kind}: it stays up, and bills, until its outputs are fetched. Send them to a bucket.")
        if offer.spot:
            notes.append(
                f"once unwatched, a finished spot job at {offer.target} looks like a preempted one. It is launched "
                "again only if an output has `restore` or comes to this machine."
            )
    if job.on_idle == "keep":
        notes.append("with `on_idle: keep` the machines bill until `farcast down`.")
    return notes
