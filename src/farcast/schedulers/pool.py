"""Chooses a job's hosts among those of a pool that have answered."""

from collections.abc import Collection, Mapping, Sequence

from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.model.job import Job
from farcast.model.launch import RankPlacement
from farcast.model.units import counted
from farcast.schedulers import fitting
from farcast.schedulers.handover import Probe


def choose(
    job: Job, probes: Mapping[str, Probe], order: Sequence[str], warm: Sequence[str], avoid: Collection[str]
) -> tuple[RankPlacement, ...] | None:
    """Prefers hosts where the job need not wait, then idle ones, then `warm` ones. Ranks follow the pool's `order`."""
    if is_mixed(job):
        from farcast.schedulers import mixed

        return mixed.choose(job, probes, order, warm, avoid)
    best = None
    for nodes, machine in fitting.shapes(job, len(probes)):
        candidates = [
            (
                host in avoid,
                fitting.would_wait(placement, probe["facts"], probe["tickets"]),
                len(probe["tickets"]),
                warm.index(host) if host in warm else len(warm),
                position,
                placement,
            )
            for position, host in enumerate(order)
            if (probe := probes.get(host)) and (placement := fitting.placement_on(host, probe["facts"], machine))
        ]
        if len(candidates) >= nodes:
            chosen = sorted(sorted(candidates, key=lambda found: found[:5])[:nodes], key=lambda found: found[4])
            placements = tuple(found[5] for found in chosen)
            if not any(found[1] for found in chosen):
                return placements
            best = best or placements
    return best


def is_mixed(job: Job) -> bool:
    if job.ray is None:
        return False
    from farcast.model import layout

    return layout.is_mixed(job)


def is_idle(placements: Sequence[RankPlacement] | None, probes: Mapping[str, Probe], avoid: Collection[str]) -> bool:
    """Whether no other choice could be better."""
    return placements is not None and not any(
        probes[placement.host]["tickets"] or placement.host in avoid for placement in placements
    )


def refusal(
    target: str, job: Job, probes: Mapping[str, Probe], failures: Mapping[str, FarcastError], size: int
) -> FarcastError:
    """Why `choose` found nothing. It is an InputError unless the hosts that did not answer could have helped."""
    for nodes, machine in fitting.shapes(job, size):
        fit = sum(fitting.placement_on(host, probe["facts"], machine) is not None for host, probe in probes.items())
        if failures and fit + len(failures) >= nodes:
            problems = list(failures.values())
            if all(isinstance(problem, InputError) for problem in problems):
                return problems[0]
            why = "; ".join(str(problem).rstrip(".") for problem in problems[:4])
            more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
            return UnreachableError(
                f"{target} needs {counted(nodes, 'node')}, but {why}{more}. Try `farcast doctor {target}`."
            )
    needs = fitting.describe_shapes(job, size)
    if is_mixed(job):
        from farcast.schedulers import mixed

        needs = mixed.describe_need(job)
    has = [f"  {host}: {fitting.describe_machine(probe['facts'])}" for host, probe in probes.items()]
    has += [f"  {problem}" for problem in failures.values()]
    return InputError(
        "\n".join(
            [
                f"this job can never run on {target}. It needs {needs}, and {target} has:",
                *has,
                "Ask for less, such as with `resources.gpus=0` or `nodes=1`, or choose another target with `--on`.",
            ]
        )
    )
