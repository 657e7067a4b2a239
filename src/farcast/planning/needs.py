"""What a job needs of a rented machine, and whether one kind of machine has it. Pure."""

import math
import re

from msgspec.structs import replace

from farcast.model.accelerators import ACCELERATORS, Accelerator, satisfies
from farcast.model.clouds import Restriction, Traits
from farcast.model.resources import Gpus, Machine
from farcast.planning.shapes import Shape

LEAST_MEMORY = 8
"""Gigabytes, for a job that does not set `memory`. With less, installing PyTorch may fail."""
_VARIANTS = {
    "A100-80GB-SXM": "A100-80GB",
    "H100-SXM": "H100",
    "H100-MEGA": "H100",
    "H100-NVL": "H100",
    "H200-SXM": "H200",
    "V100-32GB": "V100",
}
"""A job that asks for the value accepts the key."""
_SAME = {"A6000": "RTXA6000", "A5000": "RTXA5000", "A4000": "RTXA4000", "H100-80GB": "H100", "A100-40GB": "A100"}


def is_called(gpu: str, name: str) -> bool:
    gpu, name = (_SAME.get(one, one).replace("tpu-v5e-", "tpu-v5litepod-") for one in (gpu, name))
    return name in (gpu, _VARIANTS.get(gpu))


def facts(gpu: str) -> Accelerator:
    unknown = Accelerator(gpu, 0, vendor="google" if gpu.startswith("tpu") else "nvidia")
    return ACCELERATORS.get(_SAME.get(gpu, gpu), unknown)


def tpu_hosts(gpu: str | None) -> int | None:
    """The number of machines in a TPU of this name. None for anything but a TPU."""
    if not (match := re.fullmatch(r"tpu-(v\w+)-(\d+)", gpu or "")):
        return None
    size = int(match[2])
    return 1 if size <= 8 else size // (4 if match[1] in ("v5litepod", "v6e") else 8)


def nodes_of(shape: Shape, machine: Machine, nodes: int, traits: Traits) -> int | None:
    """How many of these machines the job needs, or None if they will not do."""
    gpus = None if machine.gpus and machine.gpus.count == 0 else machine.gpus
    if machine.instance_types and shape.instance_type not in machine.instance_types:
        return None
    if gpus:
        if not (shape.gpu and suits(shape.gpu, shape.gpus, gpus)):
            return None
        if hosts := tpu_hosts(shape.gpu):  # A TPU's size fixes the number of nodes.
            return hosts if nodes in (1, hosts) and not machine.persistent_disk else None
        if gpus.total and nodes == 1:
            nodes = math.ceil(gpus.total / shape.gpus)
        if shape.gpus < gpus_per_node(gpus, nodes):
            return None
    elif shape.gpu and not machine.instance_types:
        return None
    exact = machine.instance_types or (gpus and gpus.names)
    fits = (
        shape.cpus >= (machine.cpus or 0)
        and shape.memory >= (machine.memory or (0 if machine.instance_types else LEAST_MEMORY))
        and (machine.arch or (shape.arch if exact else "x86")) == shape.arch
        and (nodes == 1 or (traits.several_nodes and not machine.persistent_disk))
        and (not machine.fast_network or re.match(traits.fast_types or "$^", shape.instance_type))
    )
    return nodes if fits else None


def restriction(shape: Shape, machine: Machine, nodes: int, traits: Traits, *, spot: bool) -> Restriction | None:
    """The rule that keeps the job from renting these machines, though the catalog lists them."""
    for rule in traits.restrictions:
        if re.fullmatch(rule.types, shape.instance_type) and re.fullmatch(rule.gpus, shape.gpu or ""):
            holds = {
                "spot": spot,
                "on demand": not spot,
                "reservation": machine.reservation,
                "own image": machine.image_id or machine.image_ids,
                "named": shape.instance_type in machine.instance_types,
                "one node": nodes == 1,
            }
            if not any(holds[condition] for condition in rule.unless):
                return rule
    return None


def gpus_per_node(gpus: Gpus, nodes: int) -> int:
    if gpus.total:
        return math.ceil(gpus.total / nodes)
    return 1 if gpus.count is None else gpus.count


def suits(gpu: str, count: int, wanted: Gpus) -> bool:
    known = facts(gpu)
    if wanted.names and not any(is_called(gpu, name) for name in wanted.names):
        return False
    # Code that asks for any GPU expects CUDA.
    if not (wanted.names or wanted.vendor) and (known.vendor != "nvidia" or not known.memory):
        return False
    return satisfies(known, replace(wanted, count=count))
