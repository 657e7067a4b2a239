"""Chooses a job's nodes among those of a Ray cluster, by the resources that they announce. Pure."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.launch import Launch, RankPlacement
from farcast.model.resources import Machine
from farcast.model.status import State
from farcast.model.usage import Claim, HostRoom
from farcast.schedulers import fitting

Node = Mapping[str, Any]
"""A node, as Ray's state API lists it."""
Usage = Mapping[str, Mapping[str, Sequence[float]]]

_MODEL = "accelerator_type:"


def choose(
    job: Job,
    nodes: Mapping[str, Node],
    usage: Usage,
    warm: Sequence[str],
    avoid: Collection[str],
    *,
    pinned: bool,
    taken: Mapping[str, int] = {},
) -> tuple[RankPlacement, ...] | None:
    """Prefers the nodes that have room. With `pinned`, the `warm` nodes come before even those."""

    def cost(placement: RankPlacement) -> tuple[object, ...]:
        total = nodes[placement.host]["resources_total"]
        used = _used(placement.host, nodes, usage)
        waits = any(used.get(name, [0])[0] + need > total.get(name, 0) for name, need in demand(placement).items())
        is_cold = placement.host not in warm
        # A head that announces no CPU is not meant to do work.
        return (
            placement.host in avoid,
            pinned and is_cold,
            waits,
            not total.get("CPU"),
            taken.get(placement.host, 0),
            total.get("GPU", 0),
            is_cold,
        )

    for count, machine in fitting.shapes(job, len(nodes)):
        placements = [_placement(host, machine) for host, node in sorted(nodes.items()) if _suits(node, machine)]
        if len(placements) >= count:
            return tuple(sorted(sorted(placements, key=cost)[:count], key=placements.index))
    return None


def spread(job: Job, nodes: Mapping[str, Node], usage: Usage, count: int) -> list[tuple[RankPlacement, ...]]:
    """Places the trial workers of a sweep. Each goes where there is room, or else where there are the fewest."""
    used = {host: {name: list(pair) for name, pair in _used(host, nodes, usage).items()} for host in nodes}
    workers: list[tuple[RankPlacement, ...]] = []
    taken = Counter[str]()
    while len(workers) < count and (placements := choose(job, nodes, used, (), (), pinned=False, taken=taken)):
        workers.append(placements)
        for placement in placements:
            taken[placement.host] += 1
            for name, need in demand(placement).items():
                used[placement.host].setdefault(name, [0])[0] += need
    return workers


def _used(host: str, nodes: Mapping[str, Node], usage: Usage) -> Mapping[str, Sequence[float]]:
    return usage.get(host) or usage.get(nodes[host]["node_id"]) or {}


def demand(placement: RankPlacement) -> dict[str, float]:
    wanted = {"CPU": placement.cpus, "GPU": placement.gpus, "memory": int(placement.memory * 2**30)}
    return {name: amount for name, amount in wanted.items() if amount}


def room(host: str, nodes: Mapping[str, Node], usage: Usage) -> HostRoom:
    total, used = nodes[host]["resources_total"], _used(host, nodes, usage)
    free = {name: total.get(name, 0) - used.get(name, [0])[0] for name in ("CPU", "GPU", "memory")}
    return HostRoom(
        host=host,
        cpus=total.get("CPU", 0),
        free_cpus=free["CPU"],
        memory=total.get("memory", 0) / 2**30,
        free_memory=free["memory"] / 2**30,
        gpus=int(total.get("GPU", 0)),
        free_gpus=int(free["GPU"]),
        gpu_name=_model(nodes[host]) or None,
        note=None if used else "Ray does not say what is in use",
    )


def metadata(launch: Launch, name: str) -> dict[str, str]:
    """Labels a launch's Ray job. Ray does not list what a job has asked for, so the labels say it."""
    held = {key: str(sum(getattr(one, key) for one in launch.placements)) for key in ("gpus", "cpus", "memory")}
    return {"farcast-job": launch.job, "name": name, "hosts": ",".join(one.host for one in launch.placements), **held}


def claim(job: Mapping[str, Any]) -> Claim | None:
    """Returns None for a Ray job that only carries a channel of Farcast's."""
    labels, name = job.get("metadata") or {}, str(job.get("submission_id") or job.get("job_id"))
    state: State = "queued" if job["status"] == "PENDING" else "running"
    if "farcast-job" not in labels:
        return None if name.startswith("farcast-") else Claim(job=name, name=job["entrypoint"][:40], state=state)
    sizes = {key: float(labels.get(key, 0)) for key in ("gpus", "cpus", "memory")}
    hosts = tuple(filter(None, labels.get("hosts", "").split(",")))
    return Claim(
        job=labels["farcast-job"],
        name=labels["name"],
        state=state,
        hosts=hosts,
        gpus=int(sizes["gpus"]),
        cpus=sizes["cpus"],
        memory=sizes["memory"],
    )


def refusal(target: str, job: Job, nodes: Mapping[str, Node]) -> InputError:
    needs = fitting.describe_shapes(job, len(nodes))
    problem = f"this job does not fit {target}. It needs {needs}, and the nodes that are up have:"
    has = [f"  {host}: {describe(node)}" for host, node in sorted(nodes.items())[:20]]
    remedy = "Ask for less, or raise the cluster's `min_workers`: Farcast does not make its autoscaler add nodes."
    return InputError("\n".join([problem, *has, remedy]))


def describe(node: Node) -> str:
    total = node["resources_total"]
    gpus = f"{total['GPU']:g} x {_model(node) or 'GPU'}" if total.get("GPU") else "no GPU"
    return f"{gpus}, {total.get('CPU', 0):g} CPUs, {total.get('memory', 0) / 2**30:.0f} GB of memory"


def _placement(host: str, machine: Machine) -> RankPlacement:
    gpus = (machine.gpus.count or 0) if machine.gpus else 0
    return RankPlacement(host=host, addresses=(host,), gpus=gpus, cpus=machine.cpus or 0, memory=machine.memory or 0)


def _suits(node: Node, machine: Machine) -> bool:
    if any(node["resources_total"].get(name, 0) < need for name, need in demand(_placement("", machine)).items()):
        return False
    return not (machine.gpus and machine.gpus.names) or any(_has_model(node, name) for name in machine.gpus.names)


def _has_model(node: Node, name: str) -> bool:
    """Ray finds the model by itself. It knows the size only from a label such as `A100-40G`, which an admin has set."""
    labels = " ".join(key.removeprefix(_MODEL).upper() for key in node["resources_total"] if key.startswith(_MODEL))
    wanted, announced = (re.findall(r"-(\d+)GB?\b", text) for text in (name.upper(), labels))
    is_other_size = wanted and announced and wanted[0] not in announced
    return name.upper().partition("-")[0] in re.findall(r"[A-Z0-9]+", labels) and not is_other_size


def _model(node: Node) -> str:
    return next((name.removeprefix(_MODEL) for name in node["resources_total"] if name.startswith(_MODEL)), "")
