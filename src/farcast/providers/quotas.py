"""Whether an offer fits in an account's quotas and the cloud's stock, and how `doctor` shows the quotas. Pure."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from farcast.model.clouds import Obstacle, Offer
from farcast.model.status import Finding
from farcast.providers.base import CloudError

STOCK_AGE = 5
"""Seconds for which one reading of a cloud's stock serves a launch's quotes."""
_SOLD_OUT = "none is free there now"


class Quota(Struct, frozen=True, kw_only=True):
    name: str
    """The cloud's name for the family of machines."""
    region: str | None
    """None if it is for all regions together."""
    limit: float
    used: float = 0
    unit: str
    request: str
    """The command or the page that asks for more. `{}` stands for the new limit."""


def blocked(offer: Offer, obstacle: Obstacle, note: str) -> Offer:
    return replace(offer, obstacle=obstacle, note=note.rstrip("."))


def sold_out(offer: Offer) -> Offer:
    return blocked(offer, "no stock", _SOLD_OUT)


def sold_out_error() -> CloudError:
    return CloudError(_SOLD_OUT, "zone", obstacle="no stock")


def checked(offer: Offer, needed: float, *quotas: Quota | None) -> Offer:
    """Marks the offer as blocked if one of the known quotas has less left than it needs."""
    for quota in quotas:
        if quota and needed > quota.limit - quota.used:
            used = f", of which {quota.used:g} are in use" if quota.used else ""
            request = quota.request.format(f"{quota.used + needed:g}")
            note = f"it counts {needed:g} against the {quota.limit:g} {quota.unit} of `{quota.name}`{used}"
            return blocked(offer, "no quota", f"{note}. Ask for more: {request}")
    return offer


def findings(cloud: str, quotas: Iterable[Quota]) -> list[Finding]:
    """One line for each family that the account has a quota for, and one for all the others."""
    families: dict[str, list[Quota]] = {}
    for quota in quotas:
        families.setdefault(quota.name, []).append(quota)
    found, lacking = [], []
    for name, each in families.items():
        regions: dict[float, list[str]] = {}
        for quota in sorted(each, key=lambda quota: (-quota.limit, quota.region or "")):
            if quota.limit:
                regions.setdefault(quota.limit, []).append(quota.region or "all regions together")
        if listed := "; ".join(f"{limit:g} in {', '.join(names)}" for limit, names in regions.items()):
            found.append(Finding(cloud, "ok", f"{each[0].unit} of `{name}`: {listed}"))
        else:
            lacking.append(each[0])
    if lacking:
        names, request = ", ".join(f"`{quota.name}`" for quota in lacking), lacking[0].request.format("N")
        has_some = bool(found) and all(quota.region for quota in lacking)
        found.append(Finding(cloud, "ok" if has_some else "warning", f"no quota for {names}. Ask for some: {request}"))
    return found
