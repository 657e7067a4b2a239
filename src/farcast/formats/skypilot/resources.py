"""SkyPilot's `resources`, which also holds the container, the ports and the rules for retries and idle machines."""

import math
import re
import shlex
from typing import Annotated, Literal

from msgspec import Meta

from farcast.formats import native
from farcast.formats.alternatives import covering
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node, tree_of
from farcast.model.fields import Amount, Minimum
from farcast.model.names import cloud_name

_VRAM = re.compile(r"[0-9.]+ ?[gmt]i?b\+?", re.IGNORECASE)
_Tier = Literal["low", "medium", "high", "ultra", "best", "none"]
_Devices = Annotated[float, Meta(ge=0, extra={"unit": "minimum"})]
_MAX_CHOICES = 200

# SkyPilot recovers a managed job from preemptions without limit.
_RECOVERIES = 100


def add_resources(job: Draft, node: Node | None, source: Source) -> None:
    resources = source.section(node)
    choices = resources.items("any_of", "ordered")
    shared = resources.place and resources.place.without("any_of", "ordered")
    resources.rest()
    machines: list[Draft] = []
    settings = []
    ordered = bool(resources.place and resources.place.get("ordered"))
    for choice in choices[:_MAX_CHOICES] or [Node({})]:
        if len(machines) > _MAX_CHOICES or not source.is_mapping(choice):
            continue
        section = source.section(shared and shared.merged(choice))
        own: Draft = {"kubernetes": {}}
        placement = _placement(section, own)
        machines += [machine | placement for machine in machines_of(section, own)]
        _add_policies(own, section)
        settings.append(own)
        ordered |= isinstance((section.node("accelerators", "gpus") or choice).value, list)
        if tree_of(own).to_data() != tree_of(settings[0]).to_data():
            source.warn(choice, "has its own container, ports, labels or policies. Those of the first choice are used.")
    if node and max(len(choices), len(machines)) > _MAX_CHOICES:
        source.error(node, f"has more than {_MAX_CHOICES} choices. Keep fewer.")
        return
    job.update(settings[0] if settings else {})
    job["resources"] = resources_of(machines, source, ordered=ordered)


def resources_of(machines: list[Draft], source: Source, *, ordered: bool = False) -> Draft:
    if len(machines) < 2:
        return machines[0] if machines else {}
    typed = [native.read_machine(tree_of(machine), source.report) for machine in machines]
    return covering([machine for machine in typed if machine], ordered=ordered)


def machines_of(resources: Section, job: Draft) -> list[Draft]:
    """Reads the keys that Oumi has too, into one machine for each accelerator. A container goes into `job`."""
    source = resources.source
    cloud, tier = resources.node("cloud"), resources.read("disk_tier", _Tier)
    machine: Draft = {
        "clouds": [cloud] if cloud and source.text(cloud) else [],
        "regions": resources.node("region"),
        "zones": resources.node("zone"),
        "instance_types": resources.node("instance_type"),
        "cpus": resources.node("cpus"),
        "memory": _memory(resources),
        "disk": resources.node("disk_size", "ephemeral_storage"),
        "disk_tier": {"ultra": "best", "none": None}.get(tier, tier),
        "spot": resources.node("use_spot"),
    }
    for region, image in source.entries_or_value(resources.node("image_id", "image_id_map")).items():
        name = source.text(image) or ""
        if name.startswith("docker:") or region == "docker":
            job["image"] = {"name": image.beside(name.removeprefix("docker:"))}
        elif name.startswith("skypilot:"):
            source.warn(image, "has no effect: it names one of SkyPilot's own images, and Farcast picks its own.")
        elif region:
            machine.setdefault("image_ids", {})[region] = image
        else:
            machine["image_id"] = image
    choices = _accelerators(resources.node("accelerators", "gpus"), source)
    return [machine | {"gpus": gpus} for gpus in choices] or [machine]


def add_config(job: Draft, config: Section) -> None:
    """Reads the settings of SkyPilot's own configuration that a task may override."""
    source = config.source
    docker, kubernetes, slurm = config.section("docker"), config.section("kubernetes"), config.section("slurm")
    for option in docker.items("run_options"):
        if "image" in job:
            job["image"].setdefault("options", []).extend(source.words(option))
        else:
            source.warn(option, "has no effect: the task names no container.")
    metadata = kubernetes.section("custom_metadata")
    job["labels"] = job.get("labels", {}) | metadata.entries("labels")
    job.setdefault("kubernetes", {}).update(
        pod_patch=kubernetes.node("pod_config"),
        annotations=metadata.node("annotations"),
        service_account=kubernetes.node("remote_identity"),
        queue=kubernetes.section("kueue").node("local_queue_name") or kubernetes.section("quota").node("queue"),
    )
    for name, value in slurm.entries("sbatch_options").items():
        if not value.is_null and value.to_data() is not False:
            setting = "" if value.to_data() is True else f"={shlex.quote(source.text(value) or '')}"
            job.setdefault("slurm", {}).setdefault("directives", []).append(value.beside(f"--{name}{setting}"))
    clouds = {cloud: node for cloud in ("aws", "azure", "gcp", "runpod", "vast") if (node := config.node(cloud))}
    job["resources"]["cloud_options"] = clouds
    for section in (docker, kubernetes, slurm, config):
        for setting_node in section.rest().values():
            source.warn(setting_node, "has no effect: it tunes SkyPilot itself.")


def _memory(resources: Section) -> Node | None:
    memory = resources.node("memory")
    ratio = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)x", str(memory.value)) if memory else None
    if not memory or not ratio:
        return memory
    if cpus := resources.read("cpus", Minimum):
        return memory.beside(str(cpus * float(ratio[1])))
    resources.source.warn(memory, "has no effect: it is a multiple of `cpus`, which is not given.")
    return None


def _accelerators(node: Node | None, source: Source) -> list[Draft]:
    if node and isinstance(node.value, dict) and not node.base:
        entries = source.entries(node).items()
        specs = [(count, name if count.is_null else f"{name}:{source.text(count) or 1}") for name, count in entries]
    else:
        specs = [(item, source.text(item) or "") for item in source.items(node)]
    return [_accelerator(place, part, source) for place, spec in specs for part in spec.split(",") if part.strip()]


def _accelerator(place: Node, spec: str, source: Source) -> Draft:
    """Reads `A100:4`, `A100`, `:8`, `80GB+`, `80GB+:2` or `nvidia:80GB:2`."""
    parts = [part.strip() for part in spec.split(":")]
    gpus: Draft = {}
    if (len(parts) > 1 and not _VRAM.fullmatch(parts[-1])) or re.fullmatch(r"[0-9.]+\+?", parts[-1]):
        count = source.read(place.beside(parts.pop()), _Devices)
        gpus["count"] = place.beside(str(math.ceil(1 if count is None else count)))
    if parts and _VRAM.fullmatch(parts[-1]):
        gpus["vram"] = place.beside(parts.pop())
        if parts:
            gpus["vendor"] = place.beside(parts.pop())
    if len(parts) > 1:
        source.error(place, "must be a name and a count, such as `A100:4`.")
    if parts and parts[0]:
        gpus["names"] = place.beside(parts[0])
    return gpus


def _placement(resources: Section, job: Draft) -> Draft:
    """Reads the keys of a machine that only SkyPilot has. An `infra` that names a target goes into `job`."""
    source = resources.source
    extra: Draft = {
        "max_price": resources.node("max_hourly_cost"),
        "fast_network": resources.read("network_tier", Literal["standard", "best"]) == "best",
    }
    arguments = resources.section("accelerator_args")
    extra["tpu_runtime"] = arguments.node("runtime_version")
    arguments.accept("tpu_vm")
    arguments.drop(dict.fromkeys(("tpu_name", "gcp_queued_resource"), "Farcast makes and names TPU VMs itself"))
    if (infra := resources.node("infra")) and (text := source.text(infra)):
        cloud, _, rest = text.strip("/").partition("/")
        cloud = cloud_name(cloud)
        if cloud == "ssh" and rest:
            job["target"] = infra.beside(rest)
        elif cloud == "kubernetes":
            job["kubernetes"]["context"] = infra.beside(rest) if rest not in ("", "*") else None
            extra["clouds"] = [cloud]
        else:
            region, _, zone = rest.partition("/")
            if cloud == "slurm":
                job["target"], job["slurm"] = region or None, {"partition": zone or None}
                region = zone = ""
            places = {"clouds": cloud, "regions": region, "zones": zone}
            extra |= {key: [infra.beside(place)] for key, place in places.items() if place not in ("", "*")}
    return extra


def _add_policies(job: Draft, resources: Section) -> None:
    source = resources.source
    ports = [(item, source.text(item) or "") for item in resources.items("ports")]
    job["ports"] = [item.beside(port.strip()) for item, text in ports for port in text.split(",")]
    job["labels"] = resources.entries("labels")
    job["priority"] = resources.node("priority")
    job["kubernetes"]["priority_class"] = resources.node("priority_class")
    resources.drop(
        {
            "local_disk": "Farcast does not choose machines by their instance storage",
            "volumes": "name volumes under the task's own `volumes`",
        }
    )
    if recovery := resources.node("job_recovery", "spot_recovery"):
        job["retry"] = _retry(recovery, source)
    if autostop := resources.node("autostop"):
        job.update(_idle(autostop, source))


def _retry(node: Node, source: Source) -> Draft | None:
    recovery = source.section(node if isinstance(node.value, dict) else node.beside({"strategy": node}))
    if (recovery.text("strategy") or "").lower() == "none":
        recovery.rest()
        return None
    restarts = recovery.read("max_restarts_on_errors", Amount)
    return {
        "attempts": restarts + 1 if restarts else _RECOVERIES,
        "when": None if restarts else ["node_failure", "preemption"],
        "exit_codes": recovery.node("recover_on_exit_codes"),
    }


def _idle(node: Node, source: Source) -> Draft:
    if isinstance(node.value, dict):
        autostop = source.section(node)
        autostop.drop(dict.fromkeys(("wait_for", "hook", "hook_timeout"), "a cluster is idle when it has no job"))
        down = autostop.read("down", bool)
        return {"idle_timeout": source.minutes(autostop.node("idle_minutes")), "on_idle": "down" if down else "stop"}
    if isinstance(enabled := node.to_data(), bool) or enabled == -1:
        return {"idle_timeout": 300, "on_idle": "stop"} if enabled is True else {"on_idle": "keep"}
    return {"idle_timeout": source.minutes(node), "on_idle": "stop"}
