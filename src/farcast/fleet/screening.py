"""Asks the clouds which offers the account can have now, and at what price, before the plan is cut."""

import time
from collections.abc import Mapping, Sequence

from farcast.fleet.context import Fleet
from farcast.model.clouds import Offer
from farcast.model.errors import FarcastError
from farcast.model.resources import Machine
from farcast.providers.base import Screening
from farcast.transport.parallel import try_each

_TIMEOUT = 30
_FRESH_FOR = 10
"""Seconds for which an answer serves again. Each worker of a sweep asks the same."""
_SHOWN = 8


def screen(
    fleet: Fleet, offers: Mapping[str, list[Offer]], machines: Sequence[Machine]
) -> tuple[list[Offer], list[str], list[str]]:
    """Asks all clouds at once. Returns the offers, the clouds that have answered, and a warning for each other one."""

    def ask(cloud: str) -> list[Offer]:
        provider, question = fleet.provider(cloud), (offers[cloud], machines)
        assert isinstance(provider, Screening)
        with fleet.screening_lock(cloud):
            when, asked, answer = fleet.screened.get(cloud, (0, None, []))
            if asked != question or time.monotonic() - when > _FRESH_FOR:
                answer = provider.screen(*question)
                fleet.screened[cloud] = time.monotonic(), question, answer
        return answer

    found, answered, warnings = [], [], []
    for cloud, answer in try_each(ask, [cloud for cloud in offers if offers[cloud]], _TIMEOUT).items():
        if isinstance(answer, FarcastError):
            warnings.append(f"{cloud} could not be asked for its stock and quota: {str(answer).rstrip('.')}.")
            found += offers[cloud]
        else:
            answered.append(cloud)
            found += [offer for offer in answer if _is_affordable(offer, machines[offer.choice])]
    return found, answered, warnings


def obstacles(blocked: Sequence[Offer]) -> list[str]:
    """One sentence for each cloud and kind of obstacle, about the first offer that has it."""
    groups: dict[object, list[Offer]] = {}
    for offer in blocked:
        groups.setdefault((offer.target, offer.obstacle), []).append(offer)
    lines = []
    for first, *others in groups.values():
        more = f" (and {len(others):,} more)" if others else ""
        lines.append(f"{first.instance_type} at {first.place}{more}: {first.obstacle}: {first.note}.")
    return lines


def nothing_to_be_had(problems: Sequence[str]) -> str:
    more = [f"And {len(problems) - _SHOWN} more."] if len(problems) > _SHOWN else []
    return "\n  ".join(["no machine was to be had.", *problems[:_SHOWN], *more])


def _is_affordable(offer: Offer, machine: Machine) -> bool:
    """The cloud's own price may be above the catalog's."""
    return machine.max_price is None or round(offer.price_per_hour / offer.nodes, 6) <= machine.max_price
