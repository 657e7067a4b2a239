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

    def waits(placement: RankPlacement) -> bool:
        return fitting.would_wait(placement, probes[placement.host]["facts"], probes[placement.host]["tickets"])

    def cost(placement: RankPlacement) -> tuple[int, ...]:
        host = placement.host
        coldness = warm.index(host) if host in warm else len(warm)
        return host in avoid, waits(placement), len(probes[host]["tickets"]), coldness

    best = None
    for nodes, machine in fitting.shapes(job, len(probes)):
        found = (fitting.placement_on(host, probes[host]["facts"], machine) for host in order if host in probes)
        candidates = list(filter(None, found))
        if len(candidates) >= nodes:
            chosen = {placement.host for placement in sorted(candidates, key=cost)[:nodes]}
            placements = tuple(placement for placement in candidates if placement.host in chosen)
            if not any(map(waits, placements)):
                return placements
            best = best or placements
    return best


def is_mixed(job: Job) -> bool:
    if job.ray is None:
        return False
    from farcast.model import layout

    return layout.is_mixed(job)


def is_idle(placements: Sequence[RankPlacement] | None, probes: Mapping[str, Probe], avoid: Collection[str]) -> bool:
    """Whether all chosen hosts are idle and none is to be avoided, so that no other choice could be better."""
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
    problem = f"this job can never run on {target}. It needs {needs}, and {target} has:"
    remedy = "Ask for less, such as with `resources.gpus=0` or `nodes=1`, or choose another target with `--on`."
    return InputError("\n".join([problem, *has, remedy]))
