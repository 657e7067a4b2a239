"""Whether a machine has what a job asks for. `facts` are what the runner's agent says about it."""

import collections
import math
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from farcast.model.job import Job
from farcast.model.launch import RankPlacement
from farcast.model.resources import Gpus, Machine, choices
from farcast.model.units import counted
from farcast.runner.protocol.machine import Demand, Facts, Gpu

_SLACK = 0.92
"""A machine or GPU sold with 80 GB reports a little less."""
_QUALITIES = ("vram", "node_vram", "compute_capability", "vendor")
_ARM = ("aarch64", "arm64")


def shapes(job: Job, most_nodes: int) -> Iterator[tuple[int, Machine]]:
    """Each number of nodes and kind of machine that would satisfy the job, best first. `gpus.count` is always set."""
    for choice in choices(job.resources):
        machine = Machine(**{name: getattr(choice, name) for name in ("gpus", "cpus", "memory", "disk", "arch")})
        gpus = machine.gpus
        if gpus is None or gpus.count == 0:
            yield job.nodes, replace(machine, gpus=None)
        elif gpus.total is None:
            yield job.nodes, replace(machine, gpus=replace(gpus, count=gpus.count or 1))
        else:
            for nodes in [job.nodes] if job.nodes > 1 else range(1, min(most_nodes, gpus.total) + 1):
                if job.nodes > 1 or gpus.total % nodes == 0:
                    yield nodes, replace(machine, gpus=replace(gpus, count=math.ceil(gpus.total / nodes)))


def placement_on(host: str, facts: Facts, machine: Machine, runners: int = 1) -> RankPlacement | None:
    """Places a rank on a machine, or returns None if it could never run there.

    `runners` ranks share the machine, each with GPUs of its own.
    """
    eligible = [gpu for gpu in facts["gpus"] if machine.gpus and _suits(gpu, machine.gpus)]
    count = _count(machine.gpus, eligible)
    fits = (
        len(eligible) >= count * runners
        and (machine.cpus or 0) <= facts["cpus"]
        and (machine.memory or 0) * _SLACK <= facts["memory"]
        and (machine.disk or 0) * _SLACK <= facts["disk"]
        and machine.arch in (None, _arch(facts))
    )
    if not fits:
        return None
    return RankPlacement(
        host=host,
        addresses=tuple(facts["addresses"]),
        gpus=count,
        eligible=tuple(gpu["index"] for gpu in eligible),
        cpus=machine.cpus or 0,
        memory=min(machine.memory or 0, facts["memory"]),
    )


def would_wait(placement: RankPlacement, facts: Facts, tickets: Sequence[Demand]) -> bool:
    """Guesses whether the rank would wait, for choosing among hosts. The host's own queue decides."""
    resources = (
        (placement.gpus, sum(ticket["gpus"] for ticket in tickets), len(facts["gpus"])),
        (placement.cpus, sum(ticket["cpus"] for ticket in tickets), facts["cpus"]),
        (placement.memory, sum(ticket["memory"] for ticket in tickets), facts["memory"]),
    )
    return any(wanted and wanted + taken > room for wanted, taken, room in resources)


def unsupported_gpu_warnings(scheduler: str, gpus: Gpus | None) -> list[str]:
    """Warns of GPU properties that cannot be asked of a scheduler which knows GPUs only by model."""
    keys = [f"`resources.gpus.{key}`" for key in _QUALITIES if getattr(gpus, key, None)]
    return [f"{scheduler} cannot be asked for {', '.join(keys)}. Name the GPU's model."] if keys else []


def word_runs(name: str) -> set[str]:
    """Each word, and each run of words joined up, so that `rtx4090` is found in `GeForce RTX 4090`."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return {"".join(words[start:end]) for start in range(len(words)) for end in range(start + 1, len(words) + 1)}


def describe_shapes(job: Job, most_nodes: int) -> str:
    return ", or ".join(
        counted(nodes, "node") + (f" with {need}" if (need := describe_need(machine)) else "")
        for nodes, machine in shapes(job, most_nodes)
    )


def describe_need(machine: Machine) -> str:
    parts = []
    if gpus := machine.gpus:
        kind = " or ".join(gpus.names) or gpus.vendor
        limits = [
            f"{gpus.vram:g} GB each" if gpus.vram else "",
            f"{gpus.node_vram:g} GB together" if gpus.node_vram else "",
            f"compute capability {gpus.compute_capability:g}" if gpus.compute_capability else "",
        ]
        detail = ", ".join(filter(None, limits))
        parts.append(counted(gpus.count or 1, f"{kind} GPU" if kind else "GPU") + (f" ({detail})" if detail else ""))
    parts += [f"{machine.cpus:g} CPUs"] if machine.cpus else []
    parts += [f"{machine.memory:g} GB of memory"] if machine.memory else []
    parts += [f"{machine.disk:g} GB of disk"] if machine.disk else []
    parts += [f"the {machine.arch} architecture"] if machine.arch else []
    return ", ".join(parts)


def describe_machine(facts: Facts) -> str:
    models = collections.Counter((gpu["name"], gpu["vram"]) for gpu in facts["gpus"])
    gpus = [f"{count} x {name}" + (f" ({vram:.0f} GB)" if vram else "") for (name, vram), count in models.items()]
    none = f"no GPU ({facts['gpu_problem']})" if facts["gpu_problem"] else "no GPU"
    return (
        f"{', '.join(gpus) or none}, {counted(facts['cpus'], f'{_arch(facts)} CPU')}, "
        f"{facts['memory']:.0f} GB of memory, {facts['disk']:.0f} GB of disk"
    )


def _arch(facts: Facts) -> str:
    return "arm" if facts["system"].endswith(_ARM) else "x86"


def _count(wanted: Gpus | None, eligible: list[Gpu]) -> int:
    if wanted is None:
        return 0
    each = min((gpu["vram"] or 0 for gpu in eligible), default=0)
    enough = math.ceil(wanted.node_vram * _SLACK / each) if wanted.node_vram and each else 0
    return max(wanted.count or 1, enough)


def _suits(gpu: Gpu, wanted: Gpus) -> bool:
    return (
        (not wanted.names or any(_is_named(gpu, name) for name in wanted.names))
        and _has_memory(gpu, wanted.vram)
        and (gpu["compute_capability"] or 0) >= (wanted.compute_capability or 0)
        and wanted.vendor in (None, "nvidia" if gpu["uuid"] else "amd")
    )


def _has_memory(gpu: Gpu, gigabytes: float | None) -> bool:
    # One that shares the machine's memory reports none.
    return not gigabytes or gpu["vram"] is None or bool(gpu["vram"] >= gigabytes * _SLACK)


def _is_named(gpu: Gpu, name: str) -> bool:
    """Whether the GPU has this name, by whole words. An A10 is no A100, and an L4 no L40."""
    runs = word_runs(gpu["name"])
    if any(run.startswith(("sxm", "hbm3")) for run in runs):
        runs.add("sxm")
    parts = re.findall(r"[a-z0-9]+", name.lower())
    return all(_has_memory(gpu, int(part[:-2])) if re.fullmatch(r"\d+gb", part) else part in runs for part in parts)
