"""Clusters, cost and GPU prices."""

import datetime
from collections import Counter
from collections.abc import Sequence

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from farcast.console.backend import Shared
from farcast.console.endpoints.machines import Days, find_gpus
from farcast.console.pages import charts
from farcast.console.rendering import is_update, render
from farcast.model.clouds import DailySpend
from farcast.model.errors import FarcastError
from farcast.model.units import format_dollars

router = APIRouter()


@router.get("/clusters")
def clusters_page(request: Request, backend: Shared) -> Response:
    held = Counter(job.cluster for job in backend.client.undelivered())
    return render(request, "clusters.html", clusters=backend.client.clusters(refresh=False), held=held)


@router.get("/cost")
def cost_page(request: Request, backend: Shared, days: Days = 30) -> Response:
    spends, today = backend.client.daily_cost(days), datetime.date.today()
    dates = [today - datetime.timedelta(back) for back in reversed(range(days))]
    return render(
        request,
        "cost.html",
        days=days,
        total=sum(spend.dollars for spend in spends),
        today=sum(spend.dollars for spend in spends if spend.day == today.isoformat()),
        hourly=sum(spend.price_per_hour for spend in backend.client.cost(refresh=False)),
        views=[(by, *_spent(spends, by, dates)) for by in ("project", "cloud")],
    )


@router.get("/gpus")
async def gpus_page(request: Request, backend: Shared, name: str = "", cloud: str = "", region: str = "") -> Response:
    found, problem = None, None
    if is_update(request):
        try:
            found = await backend.run_slow(lambda: find_gpus(backend, name, cloud, region))
        except FarcastError as error:
            problem = str(error)
    prices = found.prices if found else []
    if name.strip():  # Whoever names a GPU wants to know where it is cheapest.
        prices.sort(key=lambda row: (row.price_per_hour or float("inf")) / max(1, row.gpus_per_node))
    return render(request, "gpus.html", found=found, problem=problem)


def _spent(
    spends: Sequence[DailySpend], by: str, dates: Sequence[datetime.date]
) -> tuple[charts.Chart, list[tuple[str, float]]]:
    """Returns the chart and the totals by project or cloud, dearest first.

    Those beyond the last colour are added up.
    """
    totals: dict[str, float] = {}
    for spend in spends:
        totals[getattr(spend, by)] = totals.get(getattr(spend, by), 0) + spend.dollars
    names = sorted(totals, key=lambda name: -totals[name])
    if len(names) > charts.COLOURS:
        names[charts.COLOURS - 1 :] = ["all others"]
    series = {name: dict.fromkeys((date.isoformat() for date in dates), 0.0) for name in names}
    for spend in spends:
        row = series.get(getattr(spend, by), series[names[-1]])
        row[spend.day if spend.day in row else dates[-1].isoformat()] += spend.dollars
    values = {name: list(row.values()) for name, row in series.items()}
    chart = charts.bars(
        [f"{date:%b} {date.day}" for date in dates], values, lambda amount: format_dollars(amount).removesuffix(".00")
    )
    return chart, [(name, sum(row)) for name, row in values.items()]
