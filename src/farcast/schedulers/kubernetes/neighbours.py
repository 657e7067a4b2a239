"""What a namespace holds besides this client's own jobs: other clients' workloads, and what all pods take."""

import contextlib
import datetime
import json
import re
from collections.abc import Iterator

from msgspec.structs import replace

from farcast.model.usage import Claim, HostRoom, TargetUsage
from farcast.runner.protocol.answers import FolderSummary
from farcast.schedulers import occupancy
from farcast.schedulers.kubernetes import manifests, states
from farcast.schedulers.kubernetes.manifests import Object
from farcast.schedulers.kubernetes.namespace import Namespace, PodStatus
from farcast.transport.kubernetes.api import ApiError

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_GPUS = ("nvidia.com/gpu", "amd.com/gpu")
_FACTORS = {"": 1, "m": 1e-3} | {
    letter + binary: (1024 if binary else 1000) ** power
    for power, letter in enumerate("KMGTPE", 1)
    for binary in ("", "i")
}


def pods_of_jobs(namespace: Namespace) -> Iterator[tuple[dict[str, object], str]]:
    """Yields the host of each rank of any client's workloads, with the settings that reach it."""
    for kind in manifests.RANK_KEYS:
        try:
            workloads = namespace.api.items(namespace.path(kind), labelSelector=f"{manifests.OWNER},{manifests.JOB}")[0]
        except ApiError as error:
            if kind == namespace.kind or error.status not in (403, 404):
                raise
            continue
        for workload in workloads:
            claims = {one["name"]: one.get("persistentVolumeClaim") for one in _template(workload).get("volumes", ())}
            settings = {
                "kind": kind,
                "owner": manifests.label_value(workload["metadata"]["labels"][manifests.OWNER]),
                "volume": (claims.get("farcast-volume") or {}).get("claimName"),
            }
            for rank in range(workload["spec"].get("completions") or _workers(workload)["replicas"]):
                yield settings, f"{workload['metadata']['name']}-{rank}"


def labelled_folder(status: PodStatus, workload: str, rank: int) -> list[FolderSummary]:
    """What the labels say of a job whose pod cannot be asked."""
    if (thing := status.pod or status.workload) is None or status.termination == states.FETCHED:
        return []
    metadata = thing["metadata"]
    job, _, attempt = metadata["labels"][manifests.JOB].partition("-")
    shape = (thing if status.pod else _workers(thing)["template"])["metadata"]["annotations"][manifests.SHAPE]
    return [
        {
            "job": job,
            "attempt": int(attempt),
            "rank": rank,
            "name": workload.rpartition("-")[0],
            "hosts": [f"{workload}-{one}" for one in range(json.loads(shape)["nodes"])],
            "cluster": metadata["labels"][manifests.CLUSTER],
            "named": _is_cluster(metadata["labels"]),
            "project": "",
            "sweep": None,
            "arrived": datetime.datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
            "here": True,
            "delivered": False,
            "events": [],
        }
    ]


def usage(target: str, namespace: Namespace) -> TargetUsage:
    """The nodes are shown only to a user who may list them, and the pods of all namespaces."""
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
    is_job = manifests.JOB in labels and not _is_cluster(labels)
    requests = [_amounts(one.get("resources", {}).get("requests", {})) for one in pod["spec"]["containers"]]
    cpus, memory, gpus = map(sum, zip(*requests, strict=True))
    return Claim(
        job=labels[manifests.JOB].partition("-")[0] if is_job else owner,
        name=f"the cluster {labels[manifests.CLUSTER]}" if _is_cluster(labels) else owner.rpartition("-")[0] * is_job,
        state="running" if node else "queued",
        hosts=(node,) if node else (),
        gpus=int(gpus),
        cpus=cpus,
        memory=memory,
        reason=states.wait_of(pod),
    )


def _room(node: Object, held: Claim | None) -> HostRoom:
    cpus, memory, gpus = _amounts(node["status"].get("allocatable", {}))
    is_ready = states.condition(node, "Ready").get("status") == "True"
    is_open = is_ready and not node["spec"].get("unschedulable")
    held = held or Claim(job="", name="", state="running")
    return HostRoom(
        host=node["metadata"]["name"],
        cpus=cpus,
        free_cpus=is_open * max(0, round(cpus - held.cpus, 3)),
        memory=memory,
        free_memory=is_open * max(0, memory - held.memory),
        gpus=int(gpus),
        free_gpus=is_open * max(0, int(gpus) - held.gpus),
        gpu_name=node["metadata"].get("labels", {}).get("nvidia.com/gpu.product"),
        note=None if is_open else "cordoned" if is_ready else "not ready",
    )


def _amounts(resources: dict[str, str]) -> tuple[float, float, float]:
    """Returns CPUs, gigabytes and GPUs."""

    def number(name: str) -> float:
        found = re.fullmatch(r"([\d.]+(?:e\d+)?)(\D*)", resources.get(name, "0"))
        return float(found[1]) * _FACTORS.get(found[2].replace("k", "K"), 0) if found else 0

    return number("cpu"), number("memory") / 2**30, sum(map(number, _GPUS))


def _is_cluster(labels: dict[str, str]) -> bool:
    """Whether these are the pods of a named cluster, which outlast the job that they came with."""
    name = labels.get(manifests.CLUSTER)
    return name is not None and labels.get(manifests.WORKLOAD) == manifests.cluster_name(
        name, labels.get(manifests.OWNER, "")
    )


def _workers(workload: Object) -> Object:
    """The part of either kind of workload that has the `template`."""
    return workload["spec"].get("pytorchReplicaSpecs", {}).get("Worker") or workload["spec"]  # type: ignore[no-any-return]


def _template(workload: Object) -> Object:
    return _workers(workload)["template"]["spec"]  # type: ignore[no-any-return]
