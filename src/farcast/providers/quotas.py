"""An account's quotas: whether an offer fits in them, and how `doctor` shows them. Pure."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from farcast.model.clouds import Obstacle, Offer
from farcast.model.status import Finding


class Quota(Struct, frozen=True, kw_only=True):
    name: str
    """As the cloud calls the family."""
    region: str | None
    """None if it is for all regions together."""
    limit: float
    used: float = 0
    unit: str
    request: str
    """The command or the page that asks for more. `{}` stands for the new limit."""


def blocked(offer: Offer, obstacle: Obstacle, note: str) -> Offer:
    return replace(offer, obstacle=obstacle, note=note.rstrip("."))


def checked(offer: Offer, needed: float, *quotas: Quota | None) -> Offer:
    """Marks the offer if one of the quotas that are known has less left than it needs."""
    for quota in quotas:
        if quota and needed > quota.limit - quota.used:
            used = f", of which {quota.used:g} are in use" if quota.used else ""
            request = quota.request.format(f"{quota.used + needed:g}")
            note = f"it counts {needed:g} against the {quota.limit:g} {quota.unit} of `{quota.name}`{used}"
            return blocked(offer, "no quota", f"{note}. Ask for more: {request}")
    return offer


def findings(cloud: str, quotas: Iterable[Quota]) -> list[Finding]:
    """One line for each family that the account has, and one for all that it has nowhere."""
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
