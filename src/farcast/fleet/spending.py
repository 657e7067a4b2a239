"""Estimates of what was spent, from list prices and the times that machines ran, and the budget of a job."""

import datetime
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise

from msgspec.structs import replace

from farcast.fleet.context import Fleet
from farcast.model.clouds import DailySpend, Rental, Spend
from farcast.model.errors import InfrastructureError
from farcast.model.events import Notice
from farcast.model.job import Job
from farcast.model.units import format_duration

_MARGIN = 10
"""Seconds for a node to notice that the budget has ended."""


def report(fleet: Fleet, by: str, since: float = 0) -> list[Spend]:
    """By `job`, `cluster` or `project`, dearest first. A job on a named cluster is charged only for its own time."""
    return _totals(fleet.rentals.all(), by, since)


def of_job(fleet: Fleet, job: str, rentals: Iterable[str]) -> Spend | None:
    found = filter(None, map(fleet.rentals.get, set(rentals)))
    return next((spend for spend in _totals(found, "job", 0) if spend.name == job), None)


def _totals(rentals: Iterable[Rental], by: str, since: float) -> list[Spend]:
    totals: dict[str, Spend] = {}
    for rental in rentals:
        if rental.periods and (rental.ended or time.time()) >= since:
            for part in _by_job(rental) if by == "job" else [_whole(rental, getattr(rental, by))]:
                known = totals.get(part.name) or Spend(name=part.name, hours=0, dollars=0)
                sums = {key: getattr(known, key) + getattr(part, key) for key in ("hours", "dollars", "price_per_hour")}
                totals[part.name] = replace(known, **sums)
    return sorted(totals.values(), key=lambda spend: -spend.dollars)


def daily(fleet: Fleet, days: int) -> list[DailySpend]:
    now, today = time.time(), datetime.date.today()
    dates = [today + datetime.timedelta(offset) for offset in range(1 - days, 2)]
    midnights = [time.mktime(date.timetuple()) for date in dates]
    totals: dict[tuple[str, str, str], float] = {}
    for rental in fleet.rentals.all():
        offer = rental.offer
        charges = [(start, end, offer.hourly - offer.hourly_stopped) for start, end in rental.periods]
        charges += [(start, rental.ended, offer.hourly_stopped) for start, _ in rental.periods[:1]]
        for start, end, price in charges:
            for date, (dawn, dusk) in zip(dates, pairwise(midnights), strict=False):
                if price and (seconds := min(end or now, dusk) - max(start, dawn)) > 0:
                    key = (date.isoformat(), rental.project, offer.target)
                    totals[key] = totals.get(key, 0) + seconds / 3600 * price
    return [
        DailySpend(day=day, project=project, cloud=cloud, dollars=dollars)
        for (day, project, cloud), dollars in sorted(totals.items())
    ]


def seconds_left(fleet: Fleet, job: Job, identifier: str, rental: Rental) -> float | None:
    """For the job to run, on these machines. Raises if there are none."""
    if job.max_cost is None:
        return None
    spent = sum(spend.dollars for spend in report(fleet, "job") if spend.name == identifier)
    left = (job.max_cost - spent) / rental.offer.hourly * 3600 - job.grace - _MARGIN
    if left < 1:
        raise InfrastructureError(f"its `max_cost` of ${job.max_cost:g} leaves no time to run")
    return left


def within_budget(fleet: Fleet, job: Job, identifier: str, rental: Rental) -> Job:
    """An attempt times out with the budget. The variable lets the machine's timer end later attempts too."""
    if (left := seconds_left(fleet, job, identifier, rental)) is None:
        return job
    fleet.listener(Notice(f"`max_cost` leaves it {format_duration(left)}"))
    ends = {"FARCAST_BUDGET_ENDS": f"{time.time() + left + _MARGIN / 2:.0f}"}
    return replace(job, timeout=min(job.timeout or left, max(1, int(left))), env=job.env | ends)


def corrections(rental: Rental, user: str, ended: float | None) -> dict[str, object]:
    """Once a job's end is known, so is when its machines stopped by themselves, long before anyone looked."""
    end = ended or time.time()
    uses = {job: (a, b or end) if job == user else (a, b) for job, (a, b) in rental.uses.items()}
    if len(rental.launches) > 1 or rental.on_idle == "keep":
        return {"uses": uses}
    rest = end + rental.idle_timeout
    return {"uses": uses, "periods": tuple((a, min(b, rest) if b and a <= end else b) for a, b in rental.periods)}


def _whole(rental: Rental, name: str) -> Spend:
    now, offer = time.time(), rental.offer
    hours = sum((end or now) - start for start, end in rental.periods) / 3600
    stopped = max(0, ((rental.ended or now) - rental.periods[0][0]) / 3600 - hours)
    dollars = hours * offer.hourly + stopped * offer.hourly_stopped
    rate = {"running": offer.hourly, "creating": offer.hourly, "stopped": offer.hourly_stopped}
    return Spend(name=name, hours=hours, dollars=dollars, price_per_hour=rate.get(rental.state, 0))


def _by_job(rental: Rental) -> Iterator[Spend]:
    if rental.uses and not rental.named:
        yield _whole(rental, min(rental.uses, key=lambda job: rental.uses[job][0]))
        return
    for job, (start, end) in rental.uses.items():
        hours = max(0, (end or rental.ended or time.time()) - start) / 3600
        rate = rental.offer.hourly if end is None and rental.state == "running" else 0
        yield Spend(name=job, hours=hours, dollars=hours * rental.offer.hourly, price_per_hour=rate)
