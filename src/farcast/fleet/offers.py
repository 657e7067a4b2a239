"""Where a job could run and at what price, with what the user should know before paying."""

from collections.abc import Sequence

from msgspec.structs import replace

from farcast.fleet import CLOUD, accounts
from farcast.fleet.context import Fleet
from farcast.model.clouds import GpuPrice, Offer, Plan
from farcast.model.errors import FarcastError, InputError
from farcast.model.job import Job, is_url
from farcast.planning import needs, ranking
from farcast.planning.catalog import Catalog


def rentable(
    fleet: Fleet,
    job: Job,
    on: str | None,
    clouds: Sequence[str],
    *,
    most: int | None = ranking.SHOWN,
    refresh: bool = False,
) -> tuple[Plan, list[Offer]]:
    """The plan to show, and its offers in every zone. Raises InputError, with advice, if nothing fits."""
    resources, notes = job.resources, []
    if on and on != CLOUD:
        clouds, resources = [on], replace(resources, clouds=())
    machines = needs.choices(resources)
    for cloud in list(clouds):
        traits, why = fleet.provider(cloud).traits, None
        if job.image and not traits.containers:
            why = "its machines are containers, and cannot run an `image`. Name it in `resources.image_id` instead"
        elif job.on_idle == "stop" and not all(
            traits.can_stop(Offer(target=cloud, spot=one.spot), one.persistent_disk) for one in machines
        ):
            why = "it cannot stop such machines, as `on_idle: stop` asks"
        if why:
            clouds = [other for other in clouds if other != cloud]
            if any(cloud in (one.clouds or [cloud]) for one in machines):
                notes.append(f"{cloud} is left out: {why}.")
    named = [cloud for cloud in clouds if any(cloud in (one.clouds or [cloud]) for one in machines)]
    markets, fetched = _markets(fleet, named, refresh=refresh)
    offers = ranking.shortlist(markets, resources, job.nodes, most)
    if not offers:
        from farcast.planning.advice import refusal

        markets |= _markets(fleet, [cloud for cloud in clouds if cloud not in named], optional=True)[0]
        raise InputError("\n".join([refusal(markets, resources, job.nodes), *notes]))
    shown = ranking.by_region(offers)
    notes += [note for offer in shown for note in _caveats(fleet, job, offer, machines[offer.choice].persistent_disk)]
    return Plan(offers=shown, warnings=tuple(dict.fromkeys(notes)), prices_from=fetched), offers


def gpus(
    fleet: Fleet, name: str | None, clouds: Sequence[str], regions: Sequence[str], *, refresh: bool
) -> tuple[list[GpuPrice], dict[str, float]]:
    from farcast.model.errors import suggest
    from farcast.model.names import cloud_name, gpu_name
    from farcast.planning.gpus import listing

    model, _, count = (name or "").partition(":")
    if count and not (count.isascii() and count.isdigit()):
        raise InputError(f"`{name}` names no GPUs. Write `H100` or `H100:8`.")
    markets, fetched = _markets(fleet, list(map(cloud_name, clouds)) or accounts.names(), refresh=refresh)
    found = listing(markets, gpu_name(model) if model else None, int(count) if count else None, regions)
    if name and not found:
        sold = {row.gpu for row in listing(markets, None, None, regions)} - {gpu_name(model)}
        raise InputError(f"no cloud has `{name}` there.{suggest(model, sold)} `farcast gpus` lists what they have.")
    return found, fetched


def _markets(
    fleet: Fleet, clouds: Sequence[str], *, refresh: bool = False, optional: bool = False
) -> tuple[dict[str, ranking.Market], dict[str, float]]:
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
    return markets, {cloud: found.fetched for cloud, found in prices.items()}


def _caveats(fleet: Fleet, job: Job, offer: Offer, disk: float | None) -> list[str]:
    traits = fleet.provider(offer.target).traits
    notes = list(traits.caveats)
    if not traits.can_stop(offer, disk):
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
