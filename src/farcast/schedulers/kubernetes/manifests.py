"""The objects that a job becomes. Pure. Of the user's text, only names, labels and paths appear in them."""

import re
import shlex
from typing import Any

import msgspec
from msgspec import Struct

from farcast.model.errors import InputError
from farcast.model.job import Job, Volume
from farcast.model.kubernetes import Kubernetes
from farcast.model.launch import Launch
from farcast.runner.protocol.manifest import digest_of
from farcast.schedulers.kubernetes import hardware
from farcast.schedulers.kubernetes.settings import KubernetesSettings
from farcast.transport import bootstrap

Object = dict[str, Any]

OWNER, WORKLOAD, CLUSTER, JOB = "farcast/owner", "farcast/workload", "farcast/cluster", "farcast/job"
SHAPE, FETCHED = "farcast/shape", "farcast/fetched"
QUEUE = "kueue.x-k8s.io/queue-name"
RANK_KEYS = {"Job": "batch.kubernetes.io/job-completion-index", "PyTorchJob": "training.kubeflow.org/replica-index"}
STANDBY = "standby"
NO_PYTHON = 97

SCRATCH, BUNDLE, SECRETS, VOLUME = "/farcast/scratch", "/farcast/parcel", "/farcast/secrets", "/farcast/volume"
DONE, USED, INJECTED_PYTHON = f"{SCRATCH}/done", f"{SCRATCH}/used", f"{SCRATCH}/python/run"

_ISTIO = "sidecar.istio.io/inject"
_NOBODY = 65534
_TIME_TO_COLLECT = 30
"""Seconds that an evicted pod stays beyond the job's grace, in which an attached client fetches its outputs."""
_PULL_POLICIES = {"missing": "IfNotPresent", "always": "Always", "never": "Never"}
_NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
"""CUDA images set this variable to `all`, which shows a container GPUs that it has not asked for."""
_SMALL = {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}


class Workload(Struct, frozen=True, kw_only=True):
    """One set of pods. `settings` are pinned to the job."""

    name: str
    settings: KubernetesSettings
    job: Job
    labels: dict[str, str]
    parts: int = 1
    """How many Secrets the bundle takes."""
    has_secrets: bool = False
    has_registry_login: bool = False
    edition: str = ""
    """Goes into the Secrets' names, because a kubelet may give new pods the old content of a replaced Secret."""

    def secret_name(self, part: str) -> str:
        return f"{self.name}-{self.edition}{part}"

    @property
    def kind(self) -> str:
        return self.settings.kind or "Job"

    @property
    def queue(self) -> str | None:
        return self.job.kubernetes.queue or self.job.labels.get(QUEUE) or self.settings.queue

    @property
    def leader(self) -> str:
        """The first pod's name in the cluster's DNS."""
        return f"{self.name}-0.{self.name}" if self.kind == "Job" else f"{self.name}-worker-0"


def valid_name(text: str, unique: str) -> str:
    """A name that is short enough for a Service, with the suffixes of pods and replicas."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:30].strip("-")
    plain = plain if plain[:1].isalpha() else f"job-{plain}".strip("-")
    return f"{plain}-{digest_of(unique.encode(errors='replace'))[:8]}"


def cluster_name(cluster: str, owner: str) -> str:
    """The name of the workload of a named cluster."""
    return valid_name(cluster, f"{owner} {cluster}")


def is_named_cluster(labels: dict[str, str]) -> bool:
    """Whether these labels are of a named cluster's pods, which outlast the job that they were made for."""
    name = labels.get(CLUSTER)
    return name is not None and labels.get(WORKLOAD) == cluster_name(name, labels.get(OWNER, ""))


def job_label(launch: Launch) -> str:
    return f"{launch.job}-{launch.attempt}"


def edition(launch: Launch) -> str:
    """The part of a Secret's name that tells launches apart. Only a named cluster's workloads share their name."""
    return f"{job_label(launch)}-" if launch.named else ""


def label_value(text: str) -> str:
    valid = re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", text, re.ASCII)
    return text if valid else valid_name(text, text)


def shape_of(job: Job) -> str:
    """The number of pods, and digests of the settings that a later job must match or leave out to run in them."""
    chosen = {"volumes": job.volumes, "kubernetes": job.kubernetes, "image": job.image}
    default = {"volumes": {}, "kubernetes": Kubernetes(), "image": None}
    digests = {key: digest_of(msgspec.json.encode(value))[:8] for key, value in chosen.items() if value != default[key]}
    return msgspec.json.encode({"nodes": job.nodes, **digests}).decode()


def main_container(kind: str) -> str:
    return "pytorch" if kind == "PyTorchJob" else "main"  # Kubeflow insists on its name.


def workload_object(workload: Workload, *, suspended: bool) -> Object:
    job, own = workload.job, workload.job.kubernetes
    labels = job.labels | workload.labels | ({QUEUE: workload.queue} if workload.queue else {})
    metadata = _metadata(workload, workload.name) | {"labels": labels}
    metadata |= _non_empty(annotations=own.annotations)
    template, restart = _pod_template(workload), own.restart_policy or "Never"
    if workload.kind == "PyTorchJob":
        worker = {"replicas": job.nodes, "restartPolicy": restart, "template": template}
        policy = {"suspend": suspended, **_non_empty(cleanPodPolicy=own.clean_pod_policy)}
        spec: Object = {"runPolicy": policy, "pytorchReplicaSpecs": {"Worker": worker}}
        return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": metadata, "spec": spec}
    template["spec"] = {
        "restartPolicy": "Never" if restart == "Never" else "OnFailure",
        "subdomain": workload.name,
    } | template["spec"]
    spec = {"suspend": suspended, "completionMode": "Indexed", "completions": job.nodes, "parallelism": job.nodes}
    # A limit for the whole Job would take the other pods away, and their outputs with them, when one fails.
    if restart == "Never":
        spec["backoffLimitPerIndex"] = 0
    # A pod that resumes a job goes on in the folder of the one before it, which must have ended by then.
    if workload.settings.volume:
        spec["podReplacementPolicy"] = "Failed"
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"template": template}}


def services(workload: Workload) -> list[Object]:
    """The headless Service that gives the pods their DNS names. For a PyTorchJob, Kubeflow's operator makes it."""
    if workload.kind != "Job":
        return []
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {WORKLOAD: workload.name}}
    return [{"apiVersion": "v1", "kind": "Service", "metadata": _metadata(workload, workload.name), "spec": spec}]


def secret(workload: Workload, suffix: str, files: dict[str, bytes], kind: str = "Opaque") -> Object:
    import base64

    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    metadata = _metadata(workload, workload.secret_name(suffix))
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "immutable": True, "data": data}


def owned(dependent: Object, owner: Object) -> Object:
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {
        key: owner["metadata"][key] for key in ("name", "uid")
    }
    return dependent | {"metadata": dependent["metadata"] | {"ownerReferences": [reference]}}


def merged(base: Any, patch: Any) -> Any:
    """Patches as kubectl does: maps merge, null removes, and list items merge by `name` or are added.

    Two shortcuts: a container without a name is the job's own, and a list of plain values is replaced.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        both = base | {key: merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in both.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list) and all(isinstance(item, dict) for item in base + patch):
        result = list(base)
        for item in patch:
            key = "mountPath" if "mountPath" in item else "name"
            same = (place for place, old in enumerate(result) if key in item and old.get(key) == item[key])
            is_container = bool(result) and "image" in result[0] and "name" not in item
            if (place := 0 if is_container else next(same, None)) is None:
                result.append(item)
            else:
                result[place] = merged(result[place], item)
        return result
    return patch


def _metadata(workload: Workload, name: str) -> Object:
    return {"name": name, **_non_empty(namespace=workload.settings.namespace), "labels": workload.labels}


def _pod_template(workload: Workload) -> Object:
    job, own, settings = workload.job, workload.job.kubernetes, workload.settings
    volumes, mounts = _own_volumes(workload)
    kept = [mount for mount in mounts if mount["mountPath"] == SCRATCH]
    for number, (path, volume) in enumerate(_job_volumes(job)):
        claim = volume.name is not None and volume.name == settings.volume  # One pod cannot name a claim twice.
        earlier = (
            known["name"] for known in volumes if known.get("persistentVolumeClaim") == {"claimName": volume.name}
        )
        name = "farcast-volume" if claim else next(earlier, f"volume-{number}")
        if all(known["name"] != name for known in volumes):
            volumes.append({"name": name, **_volume_source(volume)})
        mounts.append(
            {"name": name, "mountPath": path, **_non_empty(subPath=volume.sub_path, readOnly=volume.read_only)}
        )
    logins = list(settings.pull_secrets or ())
    if workload.has_registry_login:
        logins.append(workload.secret_name("registry"))
    taints = [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in _taints(job)]
    spec = _non_empty(
        serviceAccountName=settings.service_account,
        priorityClassName=own.priority_class or settings.priority_class,
        terminationGracePeriodSeconds=int(job.grace) + _TIME_TO_COLLECT,
        imagePullSecrets=[{"name": name} for name in logins],
        affinity=hardware.affinity(job),
        tolerations=[*settings.tolerations, *own.tolerations, *taints],
        securityContext=_user(job),
        initContainers=[_python_injector(settings.python_image, kept)] if settings.python_image else [],
        containers=[_main_spec(workload, mounts), *([] if settings.volume else [_standby(workload, kept)])],
        volumes=volumes,
    ) | {"enableServiceLinks": False}
    # Istio's sidecar would keep a finished pod and its GPUs, and stands between the runners.
    meshless = {} if _ISTIO in own.annotations else {_ISTIO: "false"}
    labels = meshless | {key: value for key, value in job.labels.items() if key != QUEUE} | workload.labels
    # An autoscaler would otherwise move a pod that it takes for idle, and the job would start again.
    staying = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    template = {
        "metadata": {"labels": labels, "annotations": staying | own.annotations | {SHAPE: shape_of(job)}},
        "spec": spec,
    }
    if settings.restricted:
        _restrict(spec)
    patched: Object = merged(merged(template, settings.pod_patch), own.pod_patch)
    if not isinstance(patched.get("spec"), dict) or patched.keys() - {"metadata", "spec"}:
        raise InputError("`pod_patch` is merged into a pod's template, so it can have only `metadata` and `spec`.")
    return patched


def _restrict(spec: Object) -> None:
    """Makes a pod meet the `restricted` Pod Security level. Most images run as root, so it needs a user."""
    user = {"runAsUser": _NOBODY, "fsGroup": _NOBODY} | spec.get("securityContext", {})
    spec["securityContext"] = user | {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec["containers"][0]["env"].append({"name": "HOME", "value": SCRATCH})


def _main_spec(workload: Workload, mounts: list[Object]) -> Object:
    job, image = workload.job, workload.job.image
    field = "annotations" if workload.kind == "Job" else "labels"
    rank = {"fieldRef": {"fieldPath": f"metadata.{field}['{RANK_KEYS[workload.kind]}']"}}
    devices = hardware.devices(job)
    security = _non_empty(
        privileged=bool(image and image.privileged),
        capabilities={"add": ["IPC_LOCK"]} if hardware.EFA in devices else None,
    )
    python = INJECTED_PYTHON if workload.settings.python_image else None
    failed = f"echo 'the image has no Python 3.8 or newer' >&2; : > {DONE}; exit {NO_PYTHON}"
    script = f"{bootstrap.become_python(bootstrap.program(), python, f'{BUNDLE}/boot')}; {failed}"
    return (
        _container(workload, main_container(workload.kind), script)
        | _non_empty(
            env=[{"name": "FARCAST_POD_RANK", "valueFrom": rank}, *([] if "nvidia.com/gpu" in devices else [_NO_GPUS])],
            resources=hardware.resources(job),
            securityContext=security,
            volumeMounts=mounts,
        )
        | {"terminationMessagePolicy": "FallbackToLogsOnError"}
    )


def _standby(workload: Workload, mounts: list[Object]) -> Object:
    """A sidecar that keeps the pod's files readable if the kernel kills the job's container for lack of memory."""
    script = f"trap 'exit 0' TERM; until [ -e {DONE} ]; do sleep 1 & wait; done"
    return _container(workload, STANDBY, script) | {"env": [_NO_GPUS], "resources": _SMALL, "volumeMounts": mounts}


def _python_injector(image: str, mounts: list[Object]) -> Object:
    command = ["python3", "-c", bootstrap.source("pods/inject_python.py").replace("$", "$$"), INJECTED_PYTHON]
    return {"name": "python", "image": image, "command": command, "resources": _SMALL, "volumeMounts": mounts}


def _container(workload: Workload, name: str, script: str) -> Object:
    image = workload.job.image
    # Kubernetes would replace `$(NAME)` in a command.
    return {
        "name": name,
        "image": workload.settings.image,
        "imagePullPolicy": _PULL_POLICIES[image.pull if image else "missing"],
        "command": ["sh", "-c", script.replace("$", "$$")],
    }


def _own_volumes(workload: Workload) -> tuple[list[Object], list[Object]]:
    parts = [{"secret": {"name": workload.secret_name(f"parcel-{part}")}} for part in range(workload.parts)]
    memory = {"medium": "Memory", **_non_empty(sizeLimit=hardware.size(workload.job.resources.shared_memory))}
    places: dict[str, tuple[str, Object]] = {
        "farcast-scratch": (SCRATCH, {"emptyDir": {}}),
        "farcast-parcel": (BUNDLE, {"projected": {"sources": parts}}),
        "farcast-shm": ("/dev/shm", {"emptyDir": memory}),
    }
    if workload.has_secrets:  # Optional, so that it can be deleted from under warm pods.
        places["farcast-secrets"] = (
            SECRETS,
            {"secret": {"secretName": workload.secret_name("secrets"), "optional": True}},
        )
    if workload.settings.volume:
        places["farcast-volume"] = (VOLUME, {"persistentVolumeClaim": {"claimName": workload.settings.volume}})
    taken = {path for path, _ in _job_volumes(workload.job)}
    places = {name: place for name, place in places.items() if place[0] not in taken}
    volumes = [{"name": name, **source} for name, (_, source) in places.items()]
    return volumes, [{"name": name, "mountPath": path} for name, (path, _) in places.items()]


def _job_volumes(job: Job) -> list[tuple[str, Volume]]:
    found = list(job.volumes.items())
    for mount in job.image.mounts if job.image else ():
        source, inside, mode = [*mount.split(":"), "", ""][:3]
        found.append((inside or source, Volume(host_path=source, read_only="ro" in mode.split(","))))
    for path, _ in found:
        if not path.startswith("/"):
            raise InputError(
                f"Kubernetes cannot mount a volume at {shlex.quote(path)}. Give it a path that starts with `/`."
            )
    return found


def _volume_source(volume: Volume) -> Object:
    if volume.name:
        return {"persistentVolumeClaim": {"claimName": volume.name}}
    if volume.host_path:
        return {
            "hostPath": {"path": volume.host_path, **_non_empty(type="DirectoryOrCreate" if volume.optional else None)}
        }
    return {"emptyDir": _non_empty(sizeLimit=hardware.size(volume.size))}


def _taints(job: Job) -> list[str]:
    """Nodes with accelerators are usually tainted with the resource's name; Neuron's has a shorter one."""
    return [name.removesuffix("device") for name in hardware.devices(job) if name != hardware.EFA]


def _user(job: Job) -> Object:
    if not job.image or not job.image.user:
        return {}
    user, _, group = re.sub(r"\broot\b", "0", job.image.user).partition(":")
    if not user.isdecimal() or not (group or "0").isdecimal():
        raise InputError(f"Kubernetes takes a user by number, not `{job.image.user}`. Set `image.user` to `UID[:GID]`.")
    return {"runAsUser": int(user)} | ({"runAsGroup": int(group)} if group else {})


def _non_empty(**fields: Any) -> Object:
    return {name: value for name, value in fields.items() if value}
