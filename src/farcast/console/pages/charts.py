"""Lays out charts. Pure. Positions are percentages from the top left, so the SVG fits any width without a script."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from msgspec import Struct

from farcast.model.history import Stage

Label = Callable[[float], str]
COLOURS = 8
_HOVER_BANDS = 48


class Tick(Struct, frozen=True):
    at: float
    text: str


class Mark(Struct, frozen=True, kw_only=True):
    """A dot, or a box if it has a width."""

    x: float
    y: float = 0
    width: float = 0
    height: float = 100
    style: str = ""
    title: str = ""


class Chart(Struct, frozen=True, kw_only=True):
    across: list[Tick]
    up: list[Tick]
    lines: list[list[str]] = []
    """For each series, the SVG points of each unbroken stretch."""
    boxes: list[Mark] = []
    dots: list[Mark] = []
    legend: list[str] = []


def lines(series: Mapping[str, Sequence[tuple[float, float, float]]], label: Label, top: float | None = None) -> Chart:
    """A line chart. A point is an interval's start, its end and the value during it. No series may be empty."""
    start = min(points[0][0] for points in series.values())
    span = max(points[-1][1] for points in series.values()) - start or 1
    top = top or ceiling(max(value for points in series.values() for *_, value in points))
    drawn, bands = [], [dict[str, float]() for _ in range(_HOVER_BANDS)]
    for name, points in series.items():
        stretches, reached = list[str](), -math.inf
        for began, ended, value in points:
            left, right, y = (began - start) / span * 100, (ended - start) / span * 100, 100 - value / top * 100
            if left - reached > 2:
                stretches.append(f"{left:.2f},{y:.1f}")
            stretches[-1] += f" {right:.2f},{y:.1f}"
            reached = right
            for band in bands[max(0, int(left * _HOVER_BANDS / 100)) : math.ceil(right * _HOVER_BANDS / 100)]:
                band[name] = value
        drawn.append(stretches)
    clock = "%H:%M:%S" if span < 600 else "%H:%M" if span < 86400 else "%b %d %H:%M"

    def when(share: float) -> str:
        return time.strftime(clock, time.localtime(start + span * share))

    boxes = [
        Mark(
            x=index * 100 / _HOVER_BANDS,
            width=100 / _HOVER_BANDS,
            style="band",
            title="\n".join([when((index + 0.5) / _HOVER_BANDS), *(f"{k}: {label(v)}" for k, v in band.items())]),
        )
        for index, band in enumerate(bands)
    ]
    across = [Tick(0, when(0)), Tick(100, when(1))]
    return Chart(across=across, up=_levels(0, top, label), lines=drawn, boxes=boxes, legend=list(series))


def bars(columns: Sequence[str], series: Mapping[str, Sequence[float]], label: Label) -> Chart:
    """A stacked bar chart. Each series has a value for each column."""
    top, width = ceiling(max(map(sum, zip(*series.values(), strict=True)), default=0)), 100 / len(columns)
    boxes = []
    for index, column in enumerate(columns):
        values = [row[index] for row in series.values()]
        for colour, (name, value, reached) in enumerate(zip(series, values, accumulate(values), strict=True)):
            if value:
                place = {"x": (index + 0.15) * width, "y": 100 - reached / top * 100, "height": value / top * 100}
                title = f"{column}\n{name}: {label(value)}"
                boxes.append(Mark(**place, width=width * 0.7, style=f"c{colour % COLOURS}", title=title))
    named = range(len(columns) - 1, -1, -max(1, len(columns) // 4))
    across = [Tick((index + 0.5) * width, columns[index]) for index in named]
    return Chart(across=across, up=_levels(0, top, label), boxes=boxes, legend=list(series))


def scatter(points: Sequence[tuple[str, float, str, bool]]) -> Chart:
    """A scatter plot. A point is a parameter's text, a value, a tooltip, and whether it is highlighted."""
    places, across = _scale(list(dict.fromkeys(text for text, *_ in points)))
    low, high = min(point[1] for point in points), max(point[1] for point in points)
    step = 10.0 ** math.floor(math.log10(max((high - low) / 3 or abs(high) / 10 or 1, 1e-300)))
    first, last = math.floor(low / step), math.floor(high / step) + 1
    bottom, top = first * step, (last + (last - first) % 2) * step  # The middle is round too.
    dots = []
    for text, value, title, is_best in sorted(points, key=lambda point: point[3]):  # The best is drawn on top.
        y = 100 - (value - bottom) / (top - bottom or 1) * 100
        dots.append(Mark(x=places[text], y=y, title=title, style="best" if is_best else ""))
    return Chart(across=across, up=_levels(bottom, top, "{:.4g}".format), dots=dots)


def timeline(stages: Sequence[Stage], now: float) -> list[Mark]:
    """A bar of a job's stages, in which even the shortest is wide enough to see."""
    seconds = [max(0, (stage.end or now) - stage.start) for stage in stages]
    shares = [max(taken, sum(seconds) / 100, 1e-6) for taken in seconds]
    widths = [share / sum(shares) * 100 for share in shares]
    return [
        Mark(x=reached - width, width=width, style=stage.name, title=f"{stage.name}, attempt {stage.attempt}")
        for stage, width, reached in zip(stages, widths, accumulate(widths), strict=True)
    ]


def ceiling(value: float) -> float:
    """The next round number whose half is round too."""
    if value < 1e-300:
        return 1
    unit: float = 10.0 ** math.floor(math.log10(value))
    return unit * next((step for step in (1, 2, 3, 4, 6, 8) if unit * step >= value), 10)


def _levels(bottom: float, top: float, label: Label) -> list[Tick]:
    return [Tick(100 - share * 100, label(bottom + (top - bottom) * share)) for share in (0, 0.5, 1)]


def _scale(texts: list[str]) -> tuple[dict[str, float], list[Tick]]:
    """Places values on an axis: numbers by size, logarithmically if they span a factor of 30, and words in order."""
    try:
        values = {text: float(text) for text in texts}
        if not all(abs(value) < 1e300 for value in values.values()):
            raise ValueError
    except ValueError:
        places = {text: (index + 0.5) * 100 / len(texts) for index, text in enumerate(texts)}
    else:
        if min(values.values()) > 0 and max(values.values()) >= 30 * min(values.values()):
            values = {text: math.log(value) for text, value in values.items()}
        low, span = min(values.values()), max(values.values()) - min(values.values())
        places = {text: 8 + (value - low) / span * 84 if span else 50 for text, value in values.items()}
    ticks: list[Tick] = []
    for text, at in sorted(places.items(), key=lambda pair: pair[1]):
        short = text if len(text) <= 12 else f"{text[:11]}…"
        if not ticks or at - ticks[-1].at > (len(short) + len(ticks[-1].text)) * 1.3 + 2:
            ticks.append(Tick(at, short))
    return places, ticks
