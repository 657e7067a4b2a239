"""Finds the jobs of any client in a namespace, for `jobs --on` and `adopt`."""

import datetime
import json
from collections.abc import Iterator

from farcast.runner.protocol.answers import FolderSummary
from farcast.schedulers.kubernetes import manifests, states
from farcast.schedulers.kubernetes.manifests import Object
from farcast.schedulers.kubernetes.namespace import Namespace, PodStatus
from farcast.transport.kubernetes.api import ApiError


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
            workers = _workers(workload)
            claims = {
                one["name"]: one.get("persistentVolumeClaim") for one in workers["template"]["spec"].get("volumes", ())
            }
            settings = {
                "kind": kind,
                "owner": manifests.label_value(workload["metadata"]["labels"][manifests.OWNER]),
                "volume": (claims.get("farcast-volume") or {}).get("claimName"),
            }
            for rank in range(workload["spec"].get("completions") or workers["replicas"]):
                yield settings, f"{workload['metadata']['name']}-{rank}"


def labelled_folder(status: PodStatus, workload: str, rank: int) -> list[FolderSummary]:
    """Summarises a job from its labels, for a pod that cannot be asked."""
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
            "named": manifests.is_named_cluster(metadata["labels"]),
            "project": "",
            "sweep": None,
            "arrived": datetime.datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
            "here": True,
            "delivered": False,
            "events": [],
        }
    ]


def _workers(workload: Object) -> Object:
    """The part of either kind of workload that has the `template`."""
    return workload["spec"].get("pytorchReplicaSpecs", {}).get("Worker") or workload["spec"]  # type: ignore[no-any-return]
