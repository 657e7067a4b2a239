"""Whether a cluster and its pods suit a job, and what to tell the user when they do not."""

import json
from collections.abc import Iterator

from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.launch import Launch
from farcast.model.status import Finding
from farcast.model.units import counted, format_bytes
from farcast.schedulers.kubernetes import hardware, manifests
from farcast.schedulers.kubernetes.manifests import Object, Workload
from farcast.schedulers.kubernetes.namespace import NO_PYTORCHJOB, Namespace, PodStatus
from farcast.schedulers.kubernetes.settings import KubernetesSettings, results_place
from farcast.transport.kubernetes.api import ApiError

_RIGHTS = {
    ("batch", "jobs"): ("create", "get", "list", "patch", "delete"),
    ("", "pods"): ("list", "watch"),
    ("", "pods/exec"): ("create", "get"),
    ("", "secrets"): ("create", "delete"),
    ("", "services"): ("create", "delete"),
    ("", "events"): ("list",),
}


def was_made_for(launch: Launch, status: PodStatus) -> bool:
    """Whether the workload was made for this launch, and not for an earlier job of a named cluster."""
    thing = status.pod or status.workload
    return thing is not None and thing["metadata"]["labels"].get(manifests.JOB) == f"{launch.job}-{launch.attempt}"


def require_suitable(cluster: str, wanted: Workload, pod: Object) -> int:
    """Raises InputError unless the job can run in a named cluster's pods. Returns how many GPUs each has."""
    job, main = wanted.job, pod["spec"]["containers"][0]
    have, need = json.loads(pod["metadata"]["annotations"][manifests.SHAPE]), json.loads(manifests.shape_of(job))
    limits = main.get("resources", {}).get("limits", {})
    problems = [f"differ in `{key}`" for key in sorted(need.keys() - {"nodes"}) if need[key] != have.get(key)]
    problems += [f"number {have['nodes']}"] * (need["nodes"] > have["nodes"])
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


def require_pytorchjob(namespace: Namespace) -> None:
    if not _serves(namespace, "kubeflow.org/v1", "pytorchjobs"):
        raise InputError(NO_PYTORCHJOB)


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


def findings(target: str, namespace: Namespace, settings: KubernetesSettings) -> list[Finding]:
    api = namespace.api
    version = api.request("GET", "/version")["gitVersion"]
    extras = {"PyTorchJob": _serves(namespace, "kubeflow.org/v1", "pytorchjobs")}
    extras["Kueue"] = any(_serves(namespace, f"kueue.x-k8s.io/{one}", "workloads") for one in ("v1beta2", "v1beta1"))
    summary = f"Kubernetes {version} at {api.access.server}, namespace {namespace.name}"
    found = [Finding(target, "ok", "; ".join([summary, *(f"has {name}" for name, there in extras.items() if there)]))]
    lacking = [
        f"{verb} {resource}"
        for (group, resource), verbs in _RIGHTS.items()
        for verb in verbs
        if not _may(namespace, group, resource, verb)
    ]
    if lacking:
        message = f"you lack {counted(len(lacking), 'right')} in {namespace.name}: {', '.join(lacking)}. Ask for them."
        found.append(Finding(target, "warning" if lacking == ["list events"] else "error", message))
    if settings.queue and not extras["Kueue"]:
        found.append(
            Finding(target, "error", "it has a `queue`, but no Kueue, so jobs would wait for ever. Remove it.")
        )
    return found


def _serves(namespace: Namespace, group: str, resource: str) -> bool:
    try:
        return any(one["name"] == resource for one in namespace.api.request("GET", f"/apis/{group}")["resources"])
    except ApiError as error:
        if error.status == 404:
            return False
        raise


def _may(namespace: Namespace, group: str, resource: str, verb: str) -> bool:
    resource, _, part = resource.partition("/")
    question = {"namespace": namespace.name, "group": group, "resource": resource, "subresource": part, "verb": verb}
    review = {"spec": {"resourceAttributes": question}}
    return bool(
        namespace.api.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)["status"][
            "allowed"
        ]
    )
