"""Checks a job against a target and a named cluster's pods, and says what does not suit it."""

import json
from collections.abc import Iterator

from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.launch import Launch
from farcast.model.units import format_bytes
from farcast.schedulers.kubernetes import hardware, manifests
from farcast.schedulers.kubernetes.manifests import Object, Workload
from farcast.schedulers.kubernetes.namespace import PodStatus
from farcast.schedulers.kubernetes.settings import KubernetesSettings, results_place


def was_made_for(launch: Launch, status: PodStatus) -> bool:
    """Whether the workload was made for this launch, and not for an earlier job of a named cluster."""
    thing = status.pod or status.workload
    return thing is not None and thing["metadata"]["labels"].get(manifests.JOB) == manifests.job_label(launch)


def require_suitable(cluster: str, wanted: Workload, pod: Object) -> int:
    """Raises InputError unless the job can run in a named cluster's pods. Returns how many GPUs each has."""
    job, main = wanted.job, pod["spec"]["containers"][0]
    have, need = json.loads(pod["metadata"]["annotations"][manifests.SHAPE]), json.loads(manifests.shape_of(job))
    limits = main.get("resources", {}).get("limits", {})
    problems = [f"differ in `{key}`" for key in sorted(need.keys() - {"nodes"}) if need[key] != have.get(key)]
    if need["nodes"] > have["nodes"]:
        problems.append(f"number {have['nodes']}")
    problems += [
        f"have {limits.get(name, 0)} of {name}"
        for name, count in hardware.devices(job).items()
        if int(count) > int(limits.get(name, 0))
    ]
    if problems:
        raise InputError(
            f"the pods of the cluster {cluster} {', and '.join(problems)}, which does not suit this job. "
            f"Choose another name, or run `farcast down {cluster}` first."
        )
    return int(limits.get("nvidia.com/gpu") or limits.get("amd.com/gpu") or 0)


def too_large(workload: Workload, most: int) -> str:
    """The notice for a job whose files cannot be staged. Raises InputError if it may wait in a queue for long."""
    problem = f"the job's files exceed the {format_bytes(most)} that Farcast stages in the API server"
    remedy = "Give the target a `volume`, leave files out with .farcastignore, or take large inputs from a bucket."
    if workload.queue:
        raise InputError(f"{problem}, so it could not start from the queue {workload.queue} with no client. {remedy}")
    return f"`run` or `wait` has to stay until the pods run, because {problem}. {remedy}"


def warnings(job: Job, settings: KubernetesSettings, *, named: bool) -> Iterator[str]:
    own = job.kubernetes
    if not named and (job.idle_timeout is not None or job.on_idle != "down"):
        yield "`idle_timeout` and `on_idle` have no effect without `-c NAME`, which keeps the pods."
    if named and job.on_idle == "stop":
        yield "pods cannot be stopped, so `on_idle: stop` deletes them."
    if job.results_dir and not results_place(job):
        yield "`results_dir` has no effect: it is on none of the job's claims. Logs and outputs come to this machine."
    if own.restart_policy not in (None, "Never") and job.retry.attempts == 1:
        yield "the restart policy restarts a container that dies, not a script that fails. `retry` does that."
    if own.kind == "PyTorchJob" and settings.kind == "Job":
        yield "this runs as a plain Job and not a PyTorchJob, because of the target's `kind`."
    if own.clean_pod_policy and settings.kind == "Job":
        yield "`clean_pod_policy` has no effect on a plain Job."
    elif own.clean_pod_policy in ("All", "Running") and not settings.volume:
        yield "with this `clean_pod_policy`, a failed pod takes the others' results along. Give the target a `volume`."
    if job.image and (job.image.options or job.image.post_launch):
        yield "`image.options` and `post_launch` have no effect on Kubernetes. Use `kubernetes.pod_patch` and `setup`."
    if any(volume.name and (volume.size or volume.optional) for volume in job.volumes.values()):
        yield "`size` and `optional` have no effect on a claim: it has to exist."
    if job.resources.fast_network and hardware.EFA not in hardware.devices(job):
        yield "`resources.fast_network` has an effect only with an AWS instance type that has EFA."
