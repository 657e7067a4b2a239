"""What an AWS account can launch: its regions, default subnets, quotas and reservations, and today's spot prices."""

import datetime
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from farcast.model.clouds import Offer
from farcast.model.errors import FarcastError
from farcast.model.resources import Machine
from farcast.model.status import Finding
from farcast.providers import quotas
from farcast.providers.aws_api import AwsApi, filters
from farcast.providers.base import CloudError, ask_each

_ACCELERATED = (
    ("G and VT", r"g|vt", "L-DB2E81BA", "L-3819A6DF"),
    ("P", r"p", "L-417A185B", "L-7212CCBC"),
    ("Trn", r"trn", "L-2C3B7624", "L-6B0D517C"),
    ("Inf", r"inf", "L-1945791B", "L-B5D1601B"),
)
"""For each family: its name, how its types begin, and the codes of its on-demand and spot quotas."""
_FAMILIES = (*_ACCELERATED, ("Standard", r"(?!dl|hpc)[acdhimrtz]", "L-1216C47A", "L-34B43A08"))

_Question = tuple[Any, ...]
"""A method of `AwsAccount`, its region, and its other arguments."""


class AwsAccount:
    def __init__(self, api: AwsApi) -> None:
        self._api = api

    def screen(self, offers: Sequence[Offer], machines: Sequence[Machine]) -> list[Offer]:
        spot_types: dict[str | None, set[str | None]] = {}
        for offer in offers:
            if offer.spot:
                spot_types.setdefault(offer.region, set()).add(offer.instance_type)

        @functools.cache
        def spot_question(region: str | None) -> _Question:
            return self._spot_prices, region, frozenset(spot_types[region])

        def questions(offer: Offer) -> dict[str, _Question]:
            asked: dict[str, _Question] = {"subnets": (self.subnets, offer.region)}
            if reservation := machines[offer.choice].reservation:
                asked["reservation"] = self.reservation, offer.region, reservation
            elif family := _family(offer.instance_type or "", offer.spot):
                asked["quota"] = self._quota, offer.region, *family
            if offer.spot:
                asked["prices"] = spot_question(offer.region)
            return asked

        asked = list(map(questions, offers))
        answers = ask_each(_answer, (question for each in asked for question in each.values()))
        failures = [one for one in answers.values() if isinstance(one, FarcastError)]
        if len(failures) == len(answers) and not any(getattr(one, "obstacle", None) for one in failures):
            raise failures[0]
        return [
            _screened(offer, {topic: answers[question] for topic, question in each.items()})
            for offer, each in zip(offers, asked, strict=True)
        ]

    def diagnose(self) -> list[Finding]:
        regions = self._api.regions()
        families = [_quota_name_and_code(family, spot) for family in _ACCELERATED for spot in (False, True)]
        questions: list[_Question] = [(self.subnets, region) for region in regions]
        questions += [(self._quota, region, *family) for region in regions for family in families]
        answers = ask_each(_answer, questions)
        found, usable = [], []
        for region in regions:
            subnets = answers[self.subnets, region]
            if isinstance(subnets, FarcastError) or not subnets:
                found.append(Finding("aws", "warning", f"{region}: {subnets or no_subnet(region)}"))
            else:
                usable.append(region)
        read = [answers[self._quota, region, *family] for region in usable for family in families]
        if problem := next((one for one in read if isinstance(one, FarcastError)), None):
            found.append(Finding("aws", "warning", f"some quotas could not be read: {problem}"))
        return [*quotas.findings("aws", [one for one in read if isinstance(one, quotas.Quota)]), *found]

    def subnets(self, region: str | None) -> list[Any]:
        """Returns the default subnet of each zone."""
        return self._api.all(region, "describe_subnets", "Subnets", **filters({"default-for-az": "true"}))

    def reservation(self, region: str | None, name: str) -> Any:
        """Returns the capacity reservation, or None if this region does not have it."""
        absent = ("InvalidCapacityReservationId.NotFound", "InvalidCapacityReservationId.Malformed")
        found = self._api(region, "describe_capacity_reservations", *absent, CapacityReservationIds=[name])
        return next(iter(found["CapacityReservations"]), None) if found else None

    def _quota(self, region: str, name: str, code: str) -> quotas.Quota | None:
        which = {"service": "service-quotas", "ServiceCode": "ec2", "QuotaCode": code}
        if not (found := self._api(region, "get_service_quota", "NoSuchResourceException", **which)):
            return None
        command = f"request-service-quota-increase --region {region} --service-code ec2 --quota-code {code}"
        request = f"`aws service-quotas {command} --desired-value {{}}`"
        return quotas.Quota(name=name, region=region, limit=found["Quota"]["Value"], unit="vCPUs", request=request)

    def _spot_prices(self, region: str, types: frozenset[str]) -> dict[tuple[str, str | None], float]:
        """Returns the current prices by instance type and zone id."""
        now = datetime.datetime.now(datetime.UTC)
        wanted = {"InstanceTypes": sorted(types), "ProductDescriptions": ["Linux/UNIX"], "StartTime": now}
        history = self._api.all(region, "describe_spot_price_history", "SpotPriceHistory", **wanted)
        return {
            (one["InstanceType"], one.get("AvailabilityZoneId")): float(one["SpotPrice"])
            for one in sorted(history, key=lambda one: one["Timestamp"])
        }


def no_subnet(region: str | None) -> str:
    return f"there is no default subnet there. `aws ec2 create-default-vpc --region {region}` makes one"


def reservation_problem(reservation: Any, offer: Offer) -> str | None:
    """Why the offer cannot draw on the reservation."""
    if reservation is None:
        return "`resources.reservation` names none in this region"
    kind, zone = reservation["InstanceType"], reservation["AvailabilityZoneId"]
    if kind != offer.instance_type or offer.zone not in (None, zone) or offer.spot:
        return f"the reservation is for {kind} on demand in {zone}"
    return None if reservation["State"] == "active" else f"the reservation is {reservation['State']}, not active"


def _answer(question: _Question) -> Any:
    method: Callable[..., Any] = question[0]
    return method(*question[1:])


def _quota_name_and_code(family: tuple[str, str, str, str], spot: bool) -> tuple[str, str]:
    name, _, on_demand, as_spot = family
    return (f"{name} spot", as_spot) if spot else (f"{name} on demand", on_demand)


@functools.cache
def _family(instance_type: str, spot: bool) -> tuple[str, str] | None:
    return next(
        (_quota_name_and_code(family, spot) for family in _FAMILIES if re.match(family[1], instance_type)), None
    )


def _screened(offer: Offer, answers: dict[str, Any]) -> Offer:
    subnets, prices, quota = answers["subnets"], answers.get("prices"), answers.get("quota")
    if isinstance(subnets, CloudError) and subnets.obstacle:
        return quotas.blocked(offer, subnets.obstacle, subnets.detail)
    if isinstance(subnets, list) and not any(offer.zone in (None, one["AvailabilityZoneId"]) for one in subnets):
        return quotas.blocked(offer, "not allowed", no_subnet(offer.region))
    if isinstance(prices, dict) and (price := prices.get((offer.instance_type, offer.zone))):
        offer = replace(offer, price_per_hour=round(price * offer.nodes, 6))
    if problem := next((one for one in answers.values() if isinstance(one, FarcastError)), None):
        cause = problem.code if isinstance(problem, CloudError) and problem.code else problem
        offer = replace(offer, note=f"aws did not tell all its quotas and prices ({cause})")
    elif "reservation" in answers and (why := reservation_problem(answers["reservation"], offer)):
        return quotas.blocked(offer, "not allowed", why)
    return quotas.checked(offer, (offer.cpus or 0) * offer.nodes, quota if isinstance(quota, quotas.Quota) else None)
