"""What an Azure subscription can launch: its quotas of vCPUs, and the rights of whoever is logged in."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from farcast.model.clouds import Offer
from farcast.model.errors import FarcastError
from farcast.model.status import Finding
from farcast.providers import quotas
from farcast.providers.azure_api import AUTHORIZATION, COMPUTE, QUOTAS_PAGE, SUBSCRIPTIONS, AzureApi, subscription
from farcast.providers.base import RIGHTS, CloudError, ask_each

_GPU_FAMILIES = {
    r"NC\d+as_T4_v3": "NCASv3T4",
    r"NC\d+ads_A100_v4": "NCADSA100v4",
    r"NC\d+adi?s_H100_v5": "NCadsH100v5",
    r"ND40rs_v2": "NDSv2",
    r"ND96asr_v4": "NDASv4A100",
    r"ND96amsr_A100_v4": "NDAMSv4A100",
    r"ND96isr_H100_v5": "NDSH100v5",
    r"ND96isr_H200_v5": "NDISRH200v5",
}
"""Each size's family, without the spaces and underscores that Azure writes in some."""
_FAMILIES = _GPU_FAMILIES | {r"D\d+as_v5": "DASv5", r"E\d+as_v5": "EASv5", r"F\d+s_v2": "FSv2"}
_ALL, _SPOT = "cores", "lowprioritycores"
_NEEDED = (
    "Microsoft.Resources/subscriptions/resourceGroups/write",
    "Microsoft.Compute/virtualMachines/write",
    "Microsoft.Authorization/roleAssignments/write",
)
_UNREGISTERED = "azure tells no quotas until Microsoft.Compute is registered, which the first launch does"

_Usages = dict[str, quotas.Quota]


class AzureAccount:
    def __init__(self, api: AzureApi) -> None:
        self._api = api

    def screen(self, offers: Sequence[Offer]) -> list[Offer]:
        lacking, usages = self._read(offer.region or "" for offer in offers)

        def screened(offer: Offer) -> Offer:
            if lacking:
                return quotas.blocked(offer, "not allowed", lacking)
            if isinstance(known := usages[offer.region or ""], FarcastError):
                why = known.code if isinstance(known, CloudError) else known
                return replace(offer, note=f"azure did not tell all its quotas ({why})")
            if not known:
                return replace(offer, note=_UNREGISTERED)
            size = (offer.instance_type or "").removeprefix("Standard_")
            family = next((name for pattern, name in _FAMILIES.items() if re.fullmatch(pattern, size)), "")
            counted = [_SPOT] if offer.spot else [family.lower(), _ALL]
            return quotas.checked(offer, (offer.cpus or 0) * offer.nodes, *map(known.get, counted))

        return list(map(screened, offers))

    def diagnose(self) -> list[Finding]:
        places = self._api.all(f"/subscriptions/{subscription()}/locations{SUBSCRIPTIONS}")
        regions = [one["name"] for one in places if one.get("metadata", {}).get("regionType") == "Physical"]
        lacking, usages = self._read(regions)
        # A region that the subscription has not been let into answers with an error, and has no quota to show.
        read = [known for known in usages.values() if not isinstance(known, FarcastError)]
        shown = [known[key] for name in _GPU_FAMILIES.values() for known in read if (key := name.lower()) in known]
        found = quotas.findings("azure", shown) if any(read) else [Finding("azure", "warning", _UNREGISTERED)]
        found += quotas.findings("azure", [known[_SPOT] for known in read if _SPOT in known])
        return [*found, Finding("azure", "error", lacking)] if lacking else found

    def _read(self, regions: Iterable[str]) -> tuple[str | None, dict[str, _Usages | FarcastError]]:
        """Returns a sentence about a right that is missing, and each region's quotas."""
        answers = ask_each(lambda region: self._usages(region) if region else self._missing_right(), [None, *regions])
        lacking = answers.pop(None)
        usages = {str(region): known for region, known in answers.items() if isinstance(known, dict | FarcastError)}
        if isinstance(lacking, FarcastError) and all(isinstance(known, FarcastError) for known in usages.values()):
            raise lacking
        return lacking if isinstance(lacking, str) else None, usages

    def _usages(self, region: str) -> _Usages:
        path = f"/subscriptions/{subscription()}/providers/Microsoft.Compute/locations/{region}/usages{COMPUTE}"
        return {
            re.sub(r"^standard|family$|[ _]", "", one["name"]["value"].lower()): quotas.Quota(
                name=one["name"]["localizedValue"].removesuffix(" vCPUs"),
                region=region,
                limit=float(one["limit"]),
                used=float(one["currentValue"]),
                unit="vCPUs",
                request=QUOTAS_PAGE,
            )
            for one in self._api.all(path)
        }

    def _missing_right(self) -> str | None:
        scope = f"/subscriptions/{subscription()}"
        roles = self._api.all(f"{scope}/providers/Microsoft.Authorization/permissions{AUTHORIZATION}")

        def covers(patterns: list[str], action: str) -> bool:
            return any(fnmatch.fnmatchcase(action.lower(), pattern.lower()) for pattern in patterns)

        for action in _NEEDED if roles else ():
            if not any(covers(one["actions"], action) and not covers(one["notActions"], action) for one in roles):
                grant = f"`az role assignment create --assignee YOU --role Owner --scope {scope}`"
                return f"your roles in the subscription lack {action}. An owner can run {grant}, or {RIGHTS}"
        return None
