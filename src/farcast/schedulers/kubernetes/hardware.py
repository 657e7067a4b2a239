"""Translates `resources` into a pod's requests, and the node labels of GKE, EKS and NVIDIA's feature discovery."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from farcast.model.accelerators import ACCELERATORS, satisfies
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.resources import Gpus, Machine, choices, combined

Expression = dict[str, Any]

_DEVICES = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "google": "google.com/tpu",
    "aws": "aws.amazon.com/neurondevice",
    "intel": "habana.ai/gaudi",
}
EFA = "vpc.amazonaws.com/efa"


class _Labels(NamedTuple):
    gke: str = ""
    eks: str = ""
    products: str = ""
    """The driver's names, as feature discovery writes them. Each is separated by a space."""


_LABELS = {
    "K80": _Labels("nvidia-tesla-k80", "k80", "Tesla-K80"),
    "M60": _Labels("", "m60", "Tesla-M60"),
    "P4": _Labels("nvidia-tesla-p4", "", "Tesla-P4"),
    "P100": _Labels("nvidia-tesla-p100", "", "Tesla-P100-PCIE-16GB Tesla-P100-SXM2-16GB"),
    "V100": _Labels("nvidia-tesla-v100", "v100", "Tesla-V100-SXM2-16GB Tesla-V100-PCIE-16GB"),
    "V100-32GB": _Labels("", "v100", "Tesla-V100-SXM2-32GB Tesla-V100-PCIE-32GB Tesla-V100S-PCIE-32GB"),
    "T4": _Labels("nvidia-tesla-t4", "t4", "Tesla-T4"),
    "T4g": _Labels("", "t4g", "NVIDIA-T4G"),
    "A10": _Labels("", "", "NVIDIA-A10"),
    "A10G": _Labels("", "a10g", "NVIDIA-A10G"),
    "A40": _Labels("", "", "NVIDIA-A40"),
    "A100": _Labels("nvidia-tesla-a100", "a100", "NVIDIA-A100-SXM4-40GB NVIDIA-A100-PCIE-40GB A100-SXM4-40GB"),
    "A100-80GB": _Labels("nvidia-a100-80gb", "a100", "NVIDIA-A100-SXM4-80GB NVIDIA-A100-80GB-PCIe"),
    "L4": _Labels("nvidia-l4", "l4", "NVIDIA-L4"),
    "L40": _Labels("", "", "NVIDIA-L40"),
    "L40S": _Labels("", "l40s", "NVIDIA-L40S"),
    "H100": _Labels("nvidia-h100-80gb", "h100", "NVIDIA-H100-80GB-HBM3 NVIDIA-H100-PCIe"),
    "H100-MEGA": _Labels("nvidia-h100-mega-80gb"),
    "H100-NVL": _Labels("", "", "NVIDIA-H100-NVL"),
    "H200": _Labels("nvidia-h200-141gb", "h200", "NVIDIA-H200 NVIDIA-H200-NVL"),
    "GH200": _Labels("", "", "NVIDIA-GH200-480GB"),
    "B200": _Labels("nvidia-b200", "b200", "NVIDIA-B200"),
    "RTX3090": _Labels("", "", "NVIDIA-GeForce-RTX-3090"),
    "RTX4090": _Labels("", "", "NVIDIA-GeForce-RTX-4090"),
    "RTX5090": _Labels("", "", "NVIDIA-GeForce-RTX-5090"),
    "RTXA6000": _Labels("", "", "NVIDIA-RTX-A6000"),
    "RTX6000-Ada": _Labels("", "", "NVIDIA-RTX-6000-Ada-Generation"),
}
_SAME = {"H100-SXM": "H100", "H200-SXM": "H200", "A100-80GB-SXM": "A100-80GB", "A100-40GB": "A100", "H100-80GB": "H100"}
_EKS_PREFIXES = ("eks.amazonaws.com", "karpenter.k8s.aws")

_NEURON_DEVICES = {
    "trn1.2xlarge": 1,
    "trn1.32xlarge": 16,
    "trn1n.32xlarge": 16,
    "trn2.48xlarge": 16,
    "inf2.xlarge": 1,
    "inf2.8xlarge": 1,
    "inf2.24xlarge": 6,
    "inf2.48xlarge": 12,
}
_GPUS_AND_INTERFACES = {
    **dict.fromkeys(
        ("g4dn.8xlarge", "g4dn.16xlarge", "g5.8xlarge", "g5.16xlarge", "g6.8xlarge", "g6.16xlarge"), (1, 1)
    ),
    **dict.fromkeys(("g6e.8xlarge", "g6e.16xlarge"), (1, 1)),
    **dict.fromkeys(
        ("g4dn.12xlarge", "g5.12xlarge", "g5.24xlarge", "g6.12xlarge", "g6.24xlarge", "g6e.12xlarge"), (4, 1)
    ),
    **dict.fromkeys(("g5.48xlarge", "g6.48xlarge", "p3dn.24xlarge"), (8, 1)),
    **dict.fromkeys(("p4d.24xlarge", "p4de.24xlarge", "g6e.48xlarge"), (8, 4)),
    **dict.fromkeys(("p5.48xlarge", "p5e.48xlarge"), (8, 32)),
    "g6e.24xlarge": (4, 2),
    "p5en.48xlarge": (8, 16),
    "trn1.32xlarge": (0, 8),
    "trn1n.32xlarge": (0, 16),
    "trn2.48xlarge": (0, 16),
}
"""AWS's instance types that have EFA: their GPUs, and their EFA interfaces."""


def gpus_of(job: Job) -> Gpus | None:
    """The job's GPUs, with `count` set. An instance type stands for all of its GPUs, unless the job says how many."""
    gpus = job.resources.gpus or next((other.gpus for other in job.resources.any_of if other.gpus), None)
    if gpus is None:
        count = _GPUS_AND_INTERFACES.get(_instance_type(job), (0, 0))[0]
        return Gpus(count=count) if count else None
    count = gpus.count if gpus.count is not None else math.ceil((gpus.total or job.nodes) / job.nodes)
    return replace(gpus, count=count) if count else None


def vendor_of(gpus: Gpus) -> str:
    name = gpus.names[0] if gpus.names else ""
    known = ACCELERATORS.get(name)
    guess = "google" if name.startswith("tpu") else "amd" if name.startswith("MI") else "nvidia"
    return gpus.vendor or (known.vendor if known else guess)


def devices(job: Job) -> dict[str, str]:
    """The extended resources of one pod."""
    found: dict[str, int | None] = {}
    if gpus := gpus_of(job):
        if (vendor := vendor_of(gpus)) not in _DEVICES:
            raise InputError(
                f"Farcast knows no Kubernetes resource for {vendor}. Request it in `kubernetes.pod_patch`."
            )
        found[_DEVICES[vendor]] = gpus.count
    kind = _instance_type(job)
    if kind in _NEURON_DEVICES:
        found.setdefault(_DEVICES["aws"], _NEURON_DEVICES[kind])
    # Only where it is of use: a cluster without EFA's device plugin would never schedule the pod.
    if kind in _GPUS_AND_INTERFACES and (job.nodes > 1 or job.resources.fast_network):
        found[EFA] = _GPUS_AND_INTERFACES[kind][1]
    return {name: str(count) for name, count in found.items()}


def resources(job: Job) -> dict[str, dict[str, str]]:
    """The job's numbers are minimums, so they are requests. Only devices need a limit."""
    first = choices(job.resources)[0]
    amounts = {"cpu": f"{first.cpus:g}" if first.cpus else "", "memory": size(first.memory)}
    amounts["ephemeral-storage"] = size(first.disk)
    limits = devices(job)
    requests = {name: amount for name, amount in amounts.items() if amount} | limits
    return {name: part for name, part in {"requests": requests, "limits": limits}.items() if part}


def size(gigabytes: float | None) -> str:
    mebibytes = math.ceil((gigabytes or 0) * 1024)
    if not mebibytes:
        return ""
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"


def affinity(job: Job) -> dict[str, Any]:
    """The pod's node affinity. A node has to match every expression of one term."""
    own = [_one_of(label, values) for label, values in job.kubernetes.required_labels.items()]
    gpus = gpus_of(job)
    terms = [
        [*own, *_location(job.resources), *_location(other), *models]
        for other in job.resources.any_of or (Machine(),)
        for models in _gpu_terms(gpus and replace(combined(gpus, other.gpus) or gpus, count=gpus.count))
    ]
    preferred = [
        {"weight": one.weight, "preference": {"matchExpressions": [_one_of(one.label, one.values)]}}
        for one in job.kubernetes.preferred_labels
    ]
    found: dict[str, Any] = {"preferredDuringSchedulingIgnoredDuringExecution": preferred} if preferred else {}
    if all(terms):
        required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
        found["requiredDuringSchedulingIgnoredDuringExecution"] = required
    return {"nodeAffinity": found} if found else {}


def _instance_type(job: Job) -> str:
    kinds = job.resources.instance_types
    return kinds[0].lower().removeprefix("ml.") if len(kinds) == 1 else ""


def _location(machine: Machine) -> list[Expression]:
    # HyperPod's nodes have `ml.` in front of their type, and other nodes of the same cluster do not.
    plain = [kind.removeprefix("ml.") for kind in machine.instance_types]
    wanted = {
        "node.kubernetes.io/instance-type": [*plain, *(f"ml.{kind}" for kind in plain if "." in kind)],
        "topology.kubernetes.io/zone": machine.zones,
        "kubernetes.io/arch": [{"x86": "amd64", "arm": "arm64"}[machine.arch]] if machine.arch else [],
    }
    return [_one_of(label, values) for label, values in wanted.items() if values]


def _gpu_terms(gpus: Gpus | None) -> list[list[Expression]]:
    is_specific = gpus and (gpus.names or gpus.vram or gpus.node_vram or gpus.compute_capability)
    if not (gpus and is_specific and vendor_of(gpus) == "nvidia"):
        return [[]]
    names = [_SAME.get(name, name) for name in gpus.names]
    # As on SSH hosts, a name without a size takes any size.
    models = [model for model in _LABELS if not names or model in names or model.partition("-")[0] in names]
    models = [model for model in models if satisfies(ACCELERATORS[model], gpus)]
    unknown = [f"{prefix}{name}" for name in names if name not in _LABELS for prefix in ("", "NVIDIA-")]
    if not models and not unknown:
        raise InputError("no GPU that Farcast knows meets `resources.gpus`. Relax its `vram` or `compute_capability`.")
    products = [product for model in models for product in _LABELS[model].products.split()]
    terms = [
        [_one_of("nvidia.com/gpu.product", [*products, *unknown])],
        [_one_of("cloud.google.com/gke-accelerator", [_LABELS[model].gke for model in models])],
    ]
    # EKS has one name for both sizes of a model, and gives the size apart.
    larger = [model for model in models if "GB" in model and model.partition("-")[0] not in models]
    for prefix in _EKS_PREFIXES:
        label = f"{prefix}/instance-gpu-name"
        terms.append([_one_of(label, [_LABELS[model].eks for model in models if model not in larger])])
        for model in larger:
            least = [str(int(ACCELERATORS[model].memory * 1024 * 0.9))]
            enough = {"key": f"{prefix}/instance-gpu-memory", "operator": "Gt", "values": least}
            terms.append([_one_of(label, [_LABELS[model].eks]), enough])
    return [term for term in terms if term[0]["values"]]


def _one_of(label: str, values: Iterable[str]) -> Expression:
    return {"key": label, "operator": "In", "values": [value for value in dict.fromkeys(values) if value]}
