"""Tells a file's format from its keys, without importing any reader."""

import os
import re

from farcast import plugins
from farcast.formats.shapes import fields_of
from farcast.formats.tree import Node, Report
from farcast.model.job import Job

GROUP = "farcast.formats"
NATIVE = "farcast"
BATCH_SCRIPT = "batch-script"
WISP_SECRET = re.compile(r"\{\{ *secrets\.([A-Za-z_]\w*) *\}\}")

_DECLARED = re.compile(r"^# *format: *([a-z][a-z0-9-]*) *$", re.MULTILINE)
_HYDRA_RAY = {"sync_up", "sync_down", "env_setup", "stop_cluster", "create_update_cluster", "teardown_cluster"}
_RAY_CLUSTER = {"cluster_name", "provider", "available_node_types", "head_node", "head_start_ray_commands"}
_HYPERPOD = {"training_cfg", "base_results_dir", "container_mounts", "recipes", "defaults"}
_WISP = {"io", "run.script", "setup.script", "project.type", "project.project_id", "project.name", "project.env"}
_OUMI = {"working_dir", "storage_mounts", "user", "resources.image_id_map", "resources.config_overrides"}
_OUMI_CLOUDS = {"polaris", "frontier", "perlmutter", "local", "sky-slurm", "modal"}
_OUMI_OR_SKYPILOT = {"envs", "num_nodes", "file_mounts"} | {
    f"resources.{key}" for key in ("cloud", "region", "zone", "accelerators", "instance_type", "use_spot", "disk_size")
}
_SKYPILOT = {"service", "pool", "config", "experimental", "event_callback", "managed_secrets", "workdir.url"} | {
    f"resources.{key}"
    for key in ("infra", "ports", "labels", "autostop", "job_recovery", "accelerator_args", "network_tier")
}
_NATIVE_OR_SKYPILOT = {"name", "workdir", "resources", "setup", "run", "secrets", "volumes"}
_NATIVE = (fields_of(Job).keys() - _NATIVE_OR_SKYPILOT) | {"workdir.path", "workdir.git"}
_NATIVE |= {f"resources.{key}" for key in ("clouds", "regions", "zones", "disk", "spot", "instance_types", "max_price")}


def declared_format(text: str) -> str | None:
    """The format that a `# format: NAME` line near the top names, if there is one of that name."""
    match = _DECLARED.search(text, 0, 2000)
    return match[1] if match and match[1] in plugins.own_names(GROUP) else None


def is_batch_script(file: str, text: str) -> bool:
    if file.endswith((".sbatch", ".slurm", ".pbs", ".qsub")):
        return True
    has_directive = any(f"\n{prefix}{space}" in f"\n{text}" for prefix in ("#SBATCH", "#PBS") for space in " \t")
    return has_directive and not file.endswith((".yaml", ".yml", ".json"))


def detect(root: Node, file: str, report: Report) -> str | None:
    """Returns the format's name, or None after reporting that this is no job file. An ambiguous file gets a warning."""
    if isinstance(root.value, list):
        keys = {key for item in root.value for key in _keys(item)}
        suite = keys & {"run.script", "run.timeout"} or any(key.startswith("cluster.") for key in keys)
        return "ray-suite" if suite else NATIVE
    keys = _keys(root)
    if found := _by_structure(root, keys):
        return found
    name = os.path.basename(file).lower()
    foreign = keys & (_OUMI | _OUMI_OR_SKYPILOT | _SKYPILOT) | _skypilot_forms(root)
    # In a file that is named as a native one, one foreign key is more likely a slip than another format.
    if len(foreign) > len(keys & _NATIVE - foreign) + (1 if NATIVE in name else 0):
        return _oumi_or_skypilot(root, keys, report)
    top = {key for key in keys if "." not in key}
    if top - fields_of(Job).keys():
        return _by_plugins(root) or (NATIVE if NATIVE in name else _native_or_nothing(root, top, report))
    if keys & _NATIVE or NATIVE in name or not top:
        return NATIVE
    return _native_or_skypilot(root, name, report)


def _keys(node: Node) -> set[str]:
    """The mapping's keys, and those one level down as `parent.key`."""
    if not isinstance(node.value, dict):
        return set()
    nested = ((key, child.value) for key, child in node.value.items() if isinstance(child.value, dict))
    return set(node.value) | {f"{key}.{inner}" for key, values in nested for inner in values}


def _by_structure(root: Node, keys: set[str]) -> str | None:
    """Recognises the formats that have keys which no other format has."""
    if keys & _WISP:
        return "wisp"
    if _has_steps(root) and not keys & (_HYPERPOD | {"type", "commands"}):
        return NATIVE
    if "training_cfg" in keys:
        return "hyperpod"
    runs = root.get("run") is not None
    if "type" in keys and (not runs or "commands" in keys) and "resources.infra" not in keys:
        return "dstack"
    if runs:
        return None
    defaults = str((root.get("defaults") or Node("")).to_data())
    if keys & (_HYDRA_RAY | _RAY_CLUSTER | {"_target_", "hydra.launcher", "ray.cluster", "ray.init", "ray.remote"}):
        return "hydra-ray"
    if re.search(r"'(farcast_)?ray(_aws)?'|hydra/launcher': '[^']*(?<![a-z])ray", defaults):
        return "hydra-ray"
    if keys & {"base_image", "post_build_cmds", "head_node_type", "worker_node_types"}:
        return "ray-suite"
    if "commands" in keys:
        return "dstack"
    return "hyperpod" if keys & _HYPERPOD else None


def _has_steps(root: Node) -> bool:
    """Other tools have a number or a list under `steps`."""
    return isinstance((root.get("steps") or Node("")).value, dict)


def _skypilot_forms(root: Node) -> set[str]:
    """Returns the keys that other formats have too, but that are written in a way that only SkyPilot has."""
    resources = root.get("resources") or Node({})
    forms = {"secrets"} if _keys(root.get("secrets") or Node("")) and not root.get("env") else set()
    if isinstance((resources.get("ordered") or resources).value, list):
        forms.add("resources.ordered")
    if str((resources.get("image_id") or resources).value).startswith(("docker:", "skypilot:")):
        forms.add("resources.image_id")
    for key in ("inputs", "outputs"):
        sizes = (root.get(key) or Node("")).to_data()
        if sizes and isinstance(sizes, dict) and all(type(size) in (int, float) for size in sizes.values()):
            forms.add(key)
    choices = (resources.get("any_of") or resources).value
    keys = {f"resources.{key}" for choice in choices for key in _keys(choice)} if isinstance(choices, list) else set()
    return forms | keys & (_OUMI_OR_SKYPILOT | _SKYPILOT)


def _oumi_or_skypilot(root: Node, keys: set[str], report: Report) -> str:
    cloud = (root.get("resources") or root).get("cloud")
    cloud_name = str(cloud.value).lower() if cloud else None
    oumi = sorted(keys & _OUMI) + (["resources.cloud"] if cloud_name in _OUMI_CLOUDS else [])
    skypilot = sorted(keys & (_SKYPILOT | {"workdir", "secrets", "resources.any_of", "resources.ordered"}))
    if oumi and skypilot:
        chosen = "oumi" if len(oumi) >= len(skypilot) else "skypilot"
        why = f"`{oumi[0]}` is a key of Oumi and `{skypilot[0]}` one of SkyPilot"
        _warn_of_ambiguity(root, why, chosen, "skypilot" if chosen == "oumi" else "oumi", report)
        return chosen
    if cloud and cloud_name == "slurm" and not oumi and not skypilot:
        why = "with `cloud: slurm`, Oumi runs the script on the first node and SkyPilot on all of them"
        _warn_of_ambiguity(cloud, why, "oumi", "skypilot", report)
        return "oumi"
    return "oumi" if oumi else "skypilot"


def _native_or_nothing(root: Node, top: set[str], report: Report) -> str | None:
    """Rejects a file that is not meant as a job with one error, in place of one for each of its keys."""
    if {"apiVersion", "kind"} <= top:
        kind = "a Kubernetes manifest"
    elif {"model", "training"} <= top or {"model", "tasks"} <= top or {"model", "generation"} <= top:
        kind = "a model's configuration"
    elif {"channels", "dependencies"} <= top and "run" not in top:
        kind = "a conda environment"
    elif "run" not in top and len(top - fields_of(Job).keys()) > max(2, len(top) / 2):
        kind = "some other kind of file"
    else:
        return NATIVE
    formats = ", ".join(plugins.own_names(GROUP))
    report.error(root, None, f"this is {kind}, not a job file. Give a file in one of the formats {formats}.")
    return None


def _native_or_skypilot(root: Node, name: str, report: Report) -> str:
    chosen, other = ("skypilot", NATIVE) if "sky" in name else (NATIVE, "skypilot")
    scripts = [str(node.value).strip().replace("\\\n", "") for key in ("setup", "run") if (node := root.get(key))]
    if any("SKYPILOT_" in script for script in scripts):
        return "skypilot"
    if any("\n" in script and not re.match(r"set -\w*e", script) for script in scripts):
        why = "a Farcast script stops at the first command that fails, and a SkyPilot script goes on"
        _warn_of_ambiguity(root, why, chosen, other, report)
    return chosen


def _warn_of_ambiguity(place: Node, why: str, chosen: str, other: str, report: Report) -> None:
    report.warn(
        place,
        None,
        f"this file is ambiguous: {why}. It is read as `{chosen}`. To settle it, start the file with "
        f"`# format: {chosen}` or `# format: {other}`, or give `--format`.",
    )


def _by_plugins(root: Node) -> str | None:
    for name in plugins.names(GROUP):
        if name not in plugins.own_names(GROUP) and plugins.load(GROUP, name).recognises(root):
            return name
    return None
