"""Sweeps, suites and pipelines."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query
from starlette.requests import Request
from starlette.responses import Response

from farcast.console.backend import Shared
from farcast.console.pages import charts, graphs
from farcast.console.rendering import render
from farcast.model.groups import Trial, best_of, is_number

router = APIRouter()

_GROUPS_SHOWN, _TRIALS_SHOWN, _MOST_DOTS, _MOST_METRICS = 50, 100, 1000, 12
Page = Annotated[int, Query(ge=0, le=10**6)]


@router.get("/groups")
def groups_page(request: Request, backend: Shared, page: Page = 0) -> Response:
    found = backend.client.groups((page + 1) * _GROUPS_SHOWN + 1)[page * _GROUPS_SHOWN :]
    rows = [group.status(refresh=False) for group in found[:_GROUPS_SHOWN]]
    return render(request, "groups.html", rows=rows, page=page, has_more=len(found) > _GROUPS_SHOWN)


@router.get("/groups/{reference}")
def group_page(
    request: Request, backend: Shared, reference: str, metric: str = "", sort: str = "number", page: Page = 0
) -> Response:
    handle = backend.group(reference)
    group, trials = handle.group, handle.trials(refresh=False)
    parameters = list(dict.fromkeys(name for trial in trials for name in trial.parameters))
    metrics = list(
        dict.fromkeys(name for trial in trials for name, value in trial.metrics.items() if _is_plottable(value))
    )
    metric = next((name for name in (metric, group.metric, *metrics) if name in metrics), "")
    best = best_of(trials, group.metric, maximize=group.maximize)
    scored = [trial for trial in trials if _is_plottable(trial.metrics.get(metric))]
    return render(
        request,
        "group.html",
        group=group,
        job=handle.status(refresh=False),
        counts=Counter(trial.state for trial in trials),
        parameters=parameters,
        metrics=metrics,
        columns=[name for name in metrics if name == metric or name in metrics[:_MOST_METRICS]],
        metric=metric,
        best=best,
        plots=_plots(scored, parameters, metric, best),
        graph=graphs.graph(trials) if group.kind == "pipeline" else None,
        box=(graphs.WIDTH, graphs.HEIGHT),
        sort=sort,
        trials=_sorted(trials, sort)[page * _TRIALS_SHOWN :][:_TRIALS_SHOWN],
        page=page,
        pages=math.ceil(len(trials) / _TRIALS_SHOWN),
    )


def _is_plottable(value: object) -> bool:
    return is_number(value) and isinstance(value, int | float) and abs(value) < 1e300


def _plots(
    scored: Sequence[Trial], parameters: Sequence[str], metric: str, best: Trial | None
) -> list[tuple[str, charts.Chart]]:
    """Plots the metric against each parameter, or for a suite against the tests.

    A large sweep shows its best trial and an even sample of the others.
    """
    share = _MOST_DOTS / max(1, len(scored))
    # Multiples of the golden ratio spread evenly, and never fall into step with the sweep's grid.
    shown = [trial for index, trial in enumerate(scored) if trial is best or index * 0.6180339887 % 1 < share]
    plots = []
    for name in parameters or ["test"]:
        points = [
            (trial.parameters.get(name, trial.name), trial.metrics[metric], _title(trial, metric), trial is best)
            for trial in shown
            if name in trial.parameters or trial.name
        ]
        if points:
            plots.append((name, charts.scatter(points)))
    return plots


def _title(trial: Trial, metric: str) -> str:
    settings = [f"{name}={value}" for name, value in trial.parameters.items()]
    return "\n".join([trial.name or f"Trial {trial.number}", *settings, f"{metric}: {trial.metrics[metric]:.6g}"])


def _sorted(trials: Sequence[Trial], sort: str) -> list[Trial]:
    """`sort` is a column, with `-` in front for descending. Trials without a value come last either way."""
    kind, _, name = sort.removeprefix("-").partition(":")

    def key(trial: Trial) -> tuple[float, str] | None:
        took = trial.ended - trial.started if trial.started and trial.ended else None
        value: Any = {
            "name": trial.name,
            "state": trial.state,
            "took": took,
            "p": trial.parameters.get(name),
            "m": trial.metrics.get(name),
        }.get(kind, trial.number)
        try:
            return None if value is None or math.isnan(float(value)) else (float(value), "")
        except (TypeError, ValueError, OverflowError):
            return float("inf"), str(value)

    keyed = [(key(trial), trial) for trial in trials]
    known = sorted(((at, trial) for at, trial in keyed if at), key=lambda pair: pair[0], reverse=sort.startswith("-"))
    return [trial for _, trial in known] + [trial for at, trial in keyed if at is None]
