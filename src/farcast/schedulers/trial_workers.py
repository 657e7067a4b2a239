"""Spreads the trial workers of a sweep over the hosts of a pool. Pure."""

from collections.abc import Mapping, Sequence

from farcast.model.job import Job
from farcast.model.launch import RankPlacement
from farcast.runner.protocol.machine import Ticket
from farcast.schedulers import fitting, pool
from farcast.schedulers.handover import Probe
from farcast.schedulers.specs import demand_of


def spread(
    job: Job, probes: Mapping[str, Probe], order: Sequence[str], wanted: int | None, most: int
) -> list[tuple[RankPlacement, ...]]:
    """Places as many workers as can run at once, and at least one.

    A host that other jobs fill gets none, unless all hosts are full. Workers that lease nothing always fit, so without
    `wanted` a host gets one for each CPU.
    """
    free = _fill(job, probes, order, wanted, most)
    used = {placement.host for placements in free for placement in placements} or probes.keys()
    # Workers may also queue for what other jobs hold on these hosts. Until they start, the others take their trials.
    emptied: dict[str, Probe] = {host: probe | {"tickets": []} for host, probe in probes.items() if host in used}
    return free if len(free) == min(wanted or most, most) else _fill(job, emptied, order, wanted, most)


def _fill(
    job: Job, probes: Mapping[str, Probe], order: Sequence[str], wanted: int | None, most: int
) -> list[tuple[RankPlacement, ...]]:
    open_ = {host: probe | {"tickets": list(probe["tickets"])} for host, probe in probes.items()}
    workers: list[tuple[RankPlacement, ...]] = []
    while len(workers) < min(wanted or most, most) and (placements := pool.choose(job, open_, order, (), ())):
        full = [one.host for one in placements if _is_full(one, open_[one.host], by_cpu=wanted is None)]
        if full:
            del open_[full[0]]
            continue
        workers.append(placements)
        for placement in placements:
            open_[placement.host]["tickets"].append(_ticket(placement))
    return workers


def _ticket(placement: RankPlacement) -> Ticket:
    """What a worker that has been placed will add to its host's queue."""
    return {**demand_of(placement), "folder": "", "priority": 0, "claims": {}, "held": None, "ports": []}


def _is_full(placement: RankPlacement, probe: Probe, *, by_cpu: bool) -> bool:
    facts, tickets = probe["facts"], probe["tickets"]
    if placement.gpus or placement.cpus or placement.memory:
        return fitting.would_wait(placement, facts, tickets)
    return by_cpu and len(tickets) >= facts["cpus"]
