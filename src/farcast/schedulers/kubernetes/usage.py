"""What a cluster's nodes have free, and which pods hold the rest, for `farcast top`."""

import contextlib
import re

from msgspec.structs import replace

from farcast.model.usage import Claim, HostRoom, TargetUsage
from farcast.schedulers import occupancy
from farcast.schedulers.kubernetes import manifests, states
from farcast.schedulers.kubernetes.manifests import Object
from farcast.schedulers.kubernetes.namespace import Namespace
from farcast.transport.kubernetes.api import ApiError

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_GPUS = ("nvidia.com/gpu", "amd.com/gpu")
_FACTORS = {"": 1, "m": 1e-3} | {
    letter + binary: (1024 if binary else 1000) ** power
    for power, letter in enumerate("KMGTPE", 1)
    for binary in ("", "i")
}


def usage(target: str, namespace: Namespace) -> TargetUsage:
    """Lists the namespace's pods. It shows the nodes only if the user may list them and every namespace's pods."""
    pods = namespace.api.items(namespace.path("Pod"), fieldSelector=_UNFINISHED)[0]
    hosts = [HostRoom(host=namespace.name, note="to see the nodes, you need to list them and every namespace's pods")]
    with contextlib.suppress(ApiError):
        nodes = namespace.api.items("/api/v1/nodes")[0]
        everywhere = occupancy.by_job(
            replace(_claim(pod), job=pod["spec"].get("nodeName", ""))
            for pod in namespace.api.items("/api/v1/pods", fieldSelector=_UNFINISHED)[0]
        )
        held = {claim.job: claim for claim in everywhere}
        hosts = [_room(node, held.get(node["metadata"]["name"])) for node in nodes]
    return TargetUsage(target=target, hosts=hosts, claims=occupancy.by_job(map(_claim, pods)))


def _claim(pod: Object) -> Claim:
    metadata, node = pod["metadata"], pod["spec"].get("nodeName")
    labels, owner = metadata.get("labels", {}), (metadata.get("ownerReferences") or [metadata])[0]["name"]
    requests = [_amounts(one.get("resources", {}).get("requests", {})) for one in pod["spec"]["containers"]]
    cpus, memory, gpus = map(sum, zip(*requests, strict=True))
    job, name = owner, ""
    if manifests.is_named_cluster(labels):
        name = f"the cluster {labels[manifests.CLUSTER]}"
    elif manifests.JOB in labels:
        job, name = labels[manifests.JOB].partition("-")[0], owner.rpartition("-")[0]
    return Claim(
        job=job,
        name=name,
        state="running" if node else "queued",
        hosts=(node,) if node else (),
        gpus=int(gpus),
        cpus=cpus,
        memory=memory,
        reason=states.waiting_reason(pod),
    )


def _room(node: Object, held: Claim | None) -> HostRoom:
    cpus, memory, gpus = _amounts(node["status"].get("allocatable", {}))
    is_ready = states.condition(node, "Ready").get("status") == "True"
    is_open = is_ready and not node["spec"].get("unschedulable")
    held = held or Claim(job="", name="", state="running")
    return HostRoom(
        host=node["metadata"]["name"],
        cpus=cpus,
        free_cpus=max(0, round(cpus - held.cpus, 3)) if is_open else 0,
        memory=memory,
        free_memory=max(0, memory - held.memory) if is_open else 0,
        gpus=int(gpus),
        free_gpus=max(0, int(gpus) - held.gpus) if is_open else 0,
        gpu_name=node["metadata"].get("labels", {}).get("nvidia.com/gpu.product"),
        note=None if is_open else "cordoned" if is_ready else "not ready",
    )


def _amounts(resources: dict[str, str]) -> tuple[float, float, float]:
    """Returns CPUs, gigabytes and GPUs."""

    def number(name: str) -> float:
        found = re.fullmatch(r"([\d.]+(?:e\d+)?)(\D*)", resources.get(name, "0"))
        return float(found[1]) * _FACTORS.get(found[2].replace("k", "K"), 0) if found else 0

    return number("cpu"), number("memory") / 2**30, sum(map(number, _GPUS))
