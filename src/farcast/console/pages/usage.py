"""The charts of what a job has used."""

from collections.abc import Callable, Mapping, Sequence

from farcast.console.pages import charts
from farcast.model.history import Sample
from farcast.model.units import format_bytes

Series = dict[str, list[tuple[float, float, float]]]


def usage_charts(usage: Mapping[int, Sequence[Sample]]) -> list[tuple[str, str, charts.Chart]]:
    """Returns each chart with its title and headline figure.

    A job of several nodes has a line per node, not per GPU.
    """
    ranks = sorted((rank for rank in usage if usage[rank]), key=lambda rank: _load(usage[rank]))
    del ranks[charts.COLOURS // 2 : -charts.COLOURS // 2]  # Keeps the least and the most busy nodes.
    nodes = {f"node {rank}": usage[rank] for rank in sorted(ranks)}

    def by_node(value: Callable[[Sample], float], *, of_gpus: bool = False) -> Series:
        found = {
            name: [(one.time - one.seconds, one.time, value(one)) for one in samples if one.gpus or not of_gpus]
            for name, samples in nodes.items()
        }
        return {name: points for name, points in found.items() if points}

    def by_gpu(column: int) -> Series:
        if len(nodes) > 1:
            return by_node(lambda one: sum(gpu[column] for gpu in one.gpus.values()) / len(one.gpus), of_gpus=True)
        found: Series = {}
        for one in next(iter(nodes.values()), ()):
            for index, gpu in one.gpus.items():
                found.setdefault(f"GPU {index}", []).append((one.time - one.seconds, one.time, gpu[column]))
        return found

    drawn = []
    if cpus := by_node(lambda one: one.cpus):
        chart = charts.lines(cpus, "{:.3g}".format, max(1, charts.ceiling(_peak(cpus))))
        drawn += [("CPU cores", f"mean {_mean(cpus):.2f}", chart), _memory("Memory", by_node(lambda one: one.memory))]
    if busy := by_gpu(0):
        chart = charts.lines(busy, "{:.0f}%".format, 100)
        drawn += [("GPU use", f"mean {_mean(busy):.0f}%", chart), _memory("GPU memory", by_gpu(1))]
    return drawn


def _load(samples: Sequence[Sample]) -> tuple[float, float]:
    recent = samples[-10:]
    return sum(busy for one in recent for busy, _ in one.gpus.values()), sum(one.cpus for one in recent)


def _memory(title: str, series: Series) -> tuple[str, str, charts.Chart]:
    unit = 2**30 if _peak(series) > 800 * 2**20 else 2**20
    chart = charts.lines(series, format_bytes, charts.ceiling(_peak(series) / unit) * unit)
    return title, f"peak {format_bytes(_peak(series))}", chart


def _peak(series: Series) -> float:
    return max(value for points in series.values() for *_, value in points)


def _mean(series: Series) -> float:
    weighted = [(value, ended - began) for points in series.values() for began, ended, value in points]
    return sum(value * seconds for value, seconds in weighted) / (sum(seconds for _, seconds in weighted) or 1)
