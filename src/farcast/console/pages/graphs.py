"""Lays a pipeline out from left to right, each step in the column after its needs."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from farcast.model.groups import Trial

WIDTH, HEIGHT = 156, 44
_COLUMN, _ROW, _MARGIN = WIDTH + 52, HEIGHT + 14, 16


class Graph(Struct, frozen=True):
    width: int
    height: int
    boxes: list[tuple[Trial, int, int]]
    """Each step with its top left corner."""
    edges: list[str]
    """SVG paths."""


def graph(steps: Sequence[Trial]) -> Graph:
    """Within a column, the steps are sorted by the rows of their needs, so that few edges cross."""
    depths: list[int] = []
    columns: dict[int, list[Trial]] = {}
    for step in steps:
        depths.append(max((depths[need] + 1 for need in step.needs), default=0))
        columns.setdefault(depths[-1], []).append(step)
    places: dict[int, tuple[int, int]] = {}
    for depth, column in sorted(columns.items()):
        column.sort(key=lambda step: fmean(places[need][1] for need in step.needs) if step.needs else 0)
        places |= {step.number: (_MARGIN + depth * _COLUMN, _MARGIN + row * _ROW) for row, step in enumerate(column)}
    return Graph(
        max(x for x, _ in places.values()) + WIDTH + _MARGIN,
        max(y for _, y in places.values()) + HEIGHT + _MARGIN,
        [(step, *places[step.number]) for step in steps],
        [_edge(places[need], places[step.number]) for step in steps for need in step.needs],
    )


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    """An edge that skips columns runs through the gap below its first box, so that it passes behind no other."""
    (x, y), (end_x, end_y) = (start[0] + WIDTH, start[1] + HEIGHT // 2), (end[0], end[1] + HEIGHT // 2)
    gap = _COLUMN - WIDTH
    path = f"M{x} {y}"
    if end_x - x > gap:
        path += f"c{gap // 2} 0 {gap // 2} {_ROW // 2} {gap} {_ROW // 2}H{end_x - gap}"
        y += _ROW // 2
    return f"{path}C{end_x - gap // 2} {y} {end_x - gap // 2} {end_y} {end_x} {end_y}"
