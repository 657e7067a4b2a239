"""Chooses hosts for a job whose nodes differ, as Ray's head and workers may."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from farcast.model import layout
from farcast.model.job import Job
from farcast.model.launch import RankPlacement
from farcast.model.units import counted
from farcast.schedulers import fitting
from farcast.schedulers.handover import Probe


def placement_for(node: Job, host: str, probe: Probe) -> RankPlacement | None:
    placements = (fitting.placement_on(host, probe["facts"], machine) for _, machine in fitting.shapes(node, 1))
    return next(filter(None, placements), None)


def choose(
    job: Job, probes: Mapping[str, Probe], order: Sequence[str], warm: Sequence[str], avoid: Collection[str]
) -> tuple[RankPlacement, ...] | None:
    """Finds a host for each rank if that is possible. A rank gives its host up to a rank that fits no other."""

    def cost(placement: RankPlacement) -> tuple[object, ...]:
        facts, tickets = probes[placement.host]["facts"], probes[placement.host]["tickets"]
        waits = fitting.would_wait(placement, facts, tickets)
        return (
            placement.host in avoid,
            waits,
            len(facts["gpus"]) - placement.gpus,
            len(tickets),
            placement.host not in warm,
        )

    options = [
        sorted(filter(None, (placement_for(node, host, probes[host]) for host in order if host in probes)), key=cost)
        for node in layout.by_rank(job)
    ]
    taken: dict[str, tuple[int, RankPlacement]] = {}

    def assign(rank: int, tried: set[str]) -> bool:
        for placement in sorted(options[rank], key=lambda placement: placement.host in taken):
            if placement.host not in tried:
                tried.add(placement.host)
                if placement.host not in taken or assign(taken[placement.host][0], tried):
                    taken[placement.host] = rank, placement
                    return True
        return False

    if not all(assign(rank, set()) for rank in range(len(options))):
        return None
    return tuple(placement for _, placement in sorted(taken.values(), key=lambda pair: pair[0]))


def on_one_host(job: Job, host: str, probe: Probe) -> tuple[RankPlacement, ...] | None:
    """Places all ranks on one host, for debugging. They share its CPUs and memory, and have GPUs of their own."""
    placements = [placement_for(node, host, probe) for node in layout.by_rank(job)]
    found = [replace(placement, cpus=0, memory=0, addresses=("127.0.0.1",)) for placement in placements if placement]
    fits = len(found) == len(placements) and sum(placement.gpus for placement in found) <= len(probe["facts"]["gpus"])
    return tuple(found) if fits else None


def describe_need(job: Job) -> str:
    def one(group: int) -> str:
        node = Job(run=job.run, resources=layout.resources(job, group))
        need = " or ".join(fitting.describe_need(machine) for _, machine in fitting.shapes(node, 1))
        return f" with {need}" if need else ""

    counts = {group: layout.workers(job).count(group) for group in layout.workers(job)}
    return " and ".join([f"a head{one(layout.HEAD)}", *(f"{counted(n, 'worker')}{one(g)}" for g, n in counts.items())])
