"""Reads the configuration of a SageMaker HyperPod custom script, for Kubernetes or Slurm."""

import os
import re
import shlex
from typing import Literal

from farcast.formats.hydra.compose import compose
from farcast.formats.hydra.interpolate import interpolate
from farcast.formats.hydra.missing import MISSING, report_missing
from farcast.formats.native import GIT_TOKEN
from farcast.formats.paths import client_path
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node
from farcast.model.fields import Count
from farcast.model.job import is_url

_ClusterType = Literal["k8s", "slurm", "bcm", "sm_jobs"]
_PullPolicy = Literal["Always", "IfNotPresent", "Never"]
_PULL = {"Always": "always", "IfNotPresent": "missing", "Never": "never"}
_TORCHRUN = (
    'torchrun --nnodes "$FARCAST_NUM_NODES" --node_rank "$FARCAST_NODE_RANK" '
    '--master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT"'
)
_SEVERAL_NODES = {
    "NCCL_SOCKET_IFNAME": "^lo,docker0,veth_def_agent",
    "NCCL_IGNORE_DISABLED_P2P": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_DIST_INIT_BARRIER": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
}
"""The variables that HyperPod sets for a job of several nodes."""
_WITH_EFA = re.compile(r"(p[4-9][\w-]*|p3dn|trn[\w]+)\.[2-9]\dxlarge|(g4dn|g[5-9]e?)\.(8|[1-9]\d)xlarge")


def translate(source: Source) -> list[Draft]:
    if not source.root.get("training_cfg") and re.search("'recipes'", str(source.root.to_data())):
        source.error(source.root, "is a HyperPod recipe. Farcast runs custom scripts, which have a `training_cfg`.")
        return []
    root = _without_unused_entry(compose(source)[0], source)
    if not root.get("training_cfg") and not source.report.errors:
        source.error(source.root, "has no `training_cfg`. Of Hydra's files, give a HyperPod script or a Ray launcher.")
    if source.report.errors or report_missing(root.without("hydra"), source):
        return []
    file = source.section(interpolate(root, source))
    file.accept("hydra")
    training, cluster = source.section(file.node("training_cfg")), file.section("cluster")
    run = training.section("run")
    job: Draft = {
        "name": run.node("name"),
        "nodes": run.node("nodes"),
        "timeout": source.minutes(run.node("time_limit")),
        "shell": ["bash", "-e"],
        "env": {name: node for name, node in file.entries("env_vars").items() if not node.is_null},
        "results_dir": file.node("base_results_dir"),
    }
    run.drop(dict.fromkeys(("results_dir", "dependency", "model_type"), "HyperPod sets it only for its own recipes"))
    processes = run.read("ntasks_per_node", Count)
    instance_type = cluster.node("instance_type") or file.node("instance_type")
    has_gpus = re.match(r"(ml\.)?[pg]\d", (source.text(instance_type) or "").lower())
    job["resources"] = {"instance_types": instance_type, "gpus": (processes or 1) if has_gpus else None}
    image = _image(file, cluster)
    _add_cluster(job, cluster, image)
    if container := file.node("container"):
        job["image"] = image | {"name": container}
        if job["resources"]["clouds"] == ["slurm"]:
            job["image"]["prefer"] = "docker"  # HyperPod uses no other, and `docker_args` are for it.
    elif any(value for key, value in image.items() if key != "pull"):
        source.report.warn(source.root, "container", "mounts and Docker options have no effect without a `container`.")
    job["workdir"] = _workdir(file.section("git"), training, job)
    if (source.text(run.node("nodes")) or "1") != "1":
        has_efa = _WITH_EFA.fullmatch((source.text(instance_type) or "").lower().removeprefix("ml."))
        job["env"] = _SEVERAL_NODES | ({"FI_PROVIDER": "efa"} if has_efa else {}) | job["env"]
    command = _command(training, processes)
    job["run"] = source.script or command
    return [job]


def _without_unused_entry(root: Node, source: Source) -> Node:
    """Clears an `entry_script` or `entry_module` that is still `???`, if the other one or a command is given."""
    training = root.get("training_cfg")
    if training is None:
        return root
    entries = {key: node.value for key in ("entry_script", "entry_module") if (node := training.get(key))}
    if not source.script and all(value == MISSING for value in entries.values()):
        return root
    unfilled = {key: Node("", plain=True) for key, value in entries.items() if value == MISSING}
    return root.merged(Node({"training_cfg": Node(unfilled)})) if unfilled else root


def _command(training: Section, processes: int | None) -> str | None:
    source = training.source
    script, module = training.node("entry_script"), training.node("entry_module")
    arguments = [line for item in training.items("script_args") for line in _arguments(item, source)]
    if script and module:
        source.warn(script, "has no effect: `training_cfg.entry_module` wins.")
    if (entry := source.text(module or script)) is None:
        if not source.script:
            key = "training_cfg.entry_script"
            message = f"`{key}` is required. Fill it in, or give `{key}=PATH` or `training_cfg.entry_module=NAME`."
            place = source.entries(training.place).get("entry_script")
            source.report.error(place or training.place or source.root, key, message)
        return None
    start = f"-m {shlex.quote(entry)}" if module else _path_word(entry)
    return " \\\n  ".join([_TORCHRUN, f"--nproc_per_node {processes or 1} {start}", *arguments]) + "\n"


def _path_word(path: str) -> str:
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _arguments(item: Node, source: Source) -> list[str]:
    """One line for each option. A list is several values, and a null or empty value leaves a bare flag."""
    if not isinstance(item.value, dict):
        return [_word(item, source)]
    lines = []
    for option, value in source.entries(item).items():
        values = [] if value.value == "" or value.is_null else source.items(value)
        lines.append(" ".join([*map(shlex.quote, option.split()), *(_word(node, source) for node in values)]))
    return lines


def _word(node: Node, source: Source) -> str:
    """Quotes one argument for the shell, with a reference to the git token in place of its value."""
    text = source.text(node) or ""
    if re.search(r"[\s$`]", text):
        source.warn(node, "is passed as one argument, as typed. HyperPod lets the shell split and expand it.")
    token = source.report.secret_values.get(GIT_TOKEN)
    parts = text.split(token) if token else [text]
    return f'"${GIT_TOKEN}"'.join(shlex.quote(part) if part or len(parts) == 1 else "" for part in parts)


def _workdir(git: Section, training: Section, job: Draft) -> Draft | None:
    source = git.source
    commit, branch = git.node("commit"), git.node("branch")
    repository, token = git.node("repo_url_or_path"), git.node("token")
    git.drop({"update_adapter": "it reinstalls the adapter of HyperPod's own recipes"})
    if token and (value := source.text(token)):
        source.secret(GIT_TOKEN, token, value)
        holders = {name: node for name, node in job["env"].items() if value in str(node.value)}
        for name, node in holders.items():
            del job["env"][name]
            if name != GIT_TOKEN:
                job.setdefault("node_env", {})[name] = str(node.value).replace(value, f"{{{GIT_TOKEN}}}")
    if repository and (location := source.text(repository)):
        remote = is_url(location) or re.match(r"[\w.-]+@[\w.-]+:|codecommit::", location)
        place = repository if remote else source.from_here(repository)
        if remote or commit or branch:
            return {"git": place, "ref": commit or branch, "token": GIT_TOKEN if GIT_TOKEN in source.secrets else None}
        return {"path": place, "include_git": True}
    for node in filter(None, (commit, branch)):
        source.warn(node, "has no effect: `git.repo_url_or_path` is not set.")
    script = training.text("entry_script")
    if script and not script.startswith(("/", "~")):
        for folder in (os.getcwd(), source.folder):
            if os.path.isfile(client_path(script, folder)):
                return {"path": folder}
    return None if "image" in job else {"path": source.folder}


def _image(file: Section, cluster: Section) -> Draft:
    """Reads the container's settings. HyperPod's own examples have them either at the top or under `cluster`."""
    source = file.source
    docker = [section.section("slurm_docker_cfg") for section in (file, cluster)]
    return {
        "mounts": [mount for section in (file, cluster) for mount in section.items("container_mounts")],
        "options": [word for section in docker for item in section.items("docker_args") for word in source.words(item)],
        "post_launch": [command for section in docker for command in section.items("post_launch_commands")],
    }


def _add_cluster(job: Draft, cluster: Section, image: Draft) -> None:
    source = cluster.source
    kind = cluster.read("cluster_type", _ClusterType)
    config = cluster.section("cluster_config")
    if kind == "sm_jobs":
        source.error(
            cluster.node("cluster_type") or source.root, "names SageMaker training jobs. Use `k8s` or `slurm`."
        )
    job["resources"]["clouds"] = ["kubernetes" if kind == "k8s" else "slurm"] if kind else []
    only_write = config.read("slurm_create_submission_file_only", bool)
    job["slurm"] = {
        "exclusive": config.node("exclusive"),
        "job_name_prefix": config.node("job_name_prefix"),
        "partition": config.node("partition"),
        "account": config.node("account"),
        "srun_args": [word for item in config.items("srun_args") for word in source.words(item)],
        "submit": not only_write,
    }
    job["resources"]["memory"] = memory if (memory := config.node("mem")) and memory.value != "0" else None
    config.drop({"stderr_to_stdout": "Farcast keeps a job's two streams apart"})
    image["pull"] = _PULL.get(config.read("pullPolicy", _PullPolicy))
    job["labels"] = config.entries("custom_labels")
    selector = config.section("label_selector")
    weights = selector.items("weights")
    job["kubernetes"] = {
        "kind": "PyTorchJob" if kind == "k8s" else None,
        "namespace": config.node("namespace"),
        "annotations": config.node("annotations"),
        "service_account": config.node("service_account_name"),
        "priority_class": config.node("priority_class_name"),
        "queue": config.node("queue_name") or job["labels"].get("kueue.x-k8s.io/queue-name"),
        "required_labels": selector.node("required"),
        "preferred_labels": [
            {"label": label, "values": values, "weight": weights[index] if index < len(weights) else None}
            for index, (label, values) in enumerate(selector.entries("preferred").items())
            if not values.is_null
        ],
        "restart_policy": config.node("restartPolicy"),
        "clean_pod_policy": config.node("cleanPodPolicy"),
    }
    job["volumes"] = {}
    for key, native_key, own_key in (
        ("persistent_volume_claims", "name", "claimName"),
        ("volumes", "host_path", "hostPath"),
    ):
        for volume in map(source.section, config.items(key)):
            volume.accept("volumeName", "mountPath")
            if (origin := volume.node(own_key)) and (path := source.text(volume.required("mountPath"))):
                job["volumes"][path] = origin.beside({native_key: origin})
