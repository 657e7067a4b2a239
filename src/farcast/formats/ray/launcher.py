"""Reads the settings of Hydra's Ray launcher (`ray`, `ray_aws`), or a bare Ray cluster file, as a cluster."""

import os
import shlex
from typing import Literal

from farcast.formats.hydra.compose import compose
from farcast.formats.hydra.interpolate import interpolate
from farcast.formats.hydra.missing import report_missing
from farcast.formats.ray.cluster import add_cluster_file
from farcast.formats.source import NOTHING_TO_RUN, Draft, Section, Source
from farcast.formats.tree import Node, tree_of

_LAUNCHERS = ("ray", "ray_aws", "farcast_ray", "farcast_ray_aws")
_AWS_KEYS = ("env_setup", "stop_cluster", "sync_up", "sync_down")
_CALLS = ("logging", "create_update_cluster", "teardown_cluster")
_AWS_DEFAULTS = {
    "max_workers": 1,
    "idle_timeout_minutes": 5,
    "provider": {"type": "aws", "region": "us-west-2"},
    "head_node": {"InstanceType": "m5.large"},
    "worker_nodes": {"InstanceType": "m5.large"},
}
_RunEnv = Literal["auto", "host", "docker"]
_SWEEP_FOLDER = "multirun"


def translate(source: Source) -> list[Draft]:
    job: Draft = {
        "run": source.script or NOTHING_TO_RUN,
        "run_on": "first",
        "shell": ["bash", "-e"],
        "workdir": None,
        "inputs": {},
        "ray": {},
    }
    if any(source.root.get(key) for key in ("cluster_name", "provider", "available_node_types", "head_node")):
        source.report.allow_duplicates()
        add_cluster_file(job, source.section(source.overridden()), [])
    elif not _add_launcher(job, source):
        return []
    if not source.script:
        source.warn(
            source.root, "describes a cluster and no command. Start it with `farcast up`, or give `-- COMMAND`."
        )
    return [job]


def _add_launcher(job: Draft, source: Source) -> bool:
    root, chosen = compose(source, _LAUNCHERS)
    hydra = root.get("hydra")
    inside = hydra and hydra.get("launcher")
    if inside or (chosen and "hydra/launcher" in str(source.root.to_data())):
        # An application's own file: the rest of it is only there to be referred to.
        node = interpolate(root, source, ("hydra", "launcher")).named("hydra.launcher") if inside else Node({})
    else:
        node = interpolate(root, source)
    if report_missing(node, source, node.origin or ""):
        return False
    launcher = source.section(node)
    launcher.accept("hydra")
    target = launcher.text("_target_") or ""
    if target and "ray" not in target.lower():
        source.error(launcher.node("_target_") or node, "is not Hydra's Ray launcher, the only one that Farcast reads.")
        launcher.rest()
        return False
    ray = launcher.section("ray")
    job["ray"] = {
        "init": {name: value for name, value in ray.entries("init").items() if not value.is_null},
        "remote": ray.node("remote"),
        "launcher": {call: options for call in _CALLS if (options := launcher.node(call))},
    }
    cluster, run_env = ray.node("cluster"), ray.read("run_env", _RunEnv)
    launcher.accept(*_AWS_KEYS)
    on_aws = any(map(launcher.node, _AWS_KEYS)) or "aws" in (target + " ".join(chosen)).lower()
    if not (on_aws or cluster):
        job |= {"target": "local", "workdir": os.getcwd()}
        return True
    file = tree_of(_AWS_DEFAULTS).named(f"{ray.place.origin if ray.place else 'ray'}.cluster")
    add_cluster_file(job, source.section(file.merged(cluster or Node({}))), _setup(launcher.section("env_setup")))
    if run_env == "host":
        job.pop("image", None)
    if launcher.read("stop_cluster", bool) is False:
        job["on_idle"] = "keep"
    _add_transfers(job, launcher.section("sync_up"), launcher.section("sync_down"))
    return True


def _setup(env_setup: Section) -> list[str]:
    source = env_setup.source
    versions = {name: source.text(node) for name, node in env_setup.entries("pip_packages").items()}
    packages = [name if version == "*" else f"{name}=={version}" for name, version in versions.items() if version]
    return env_setup.texts("commands") + ([f"pip install {shlex.join(packages)}"] if packages else [])


def _add_transfers(job: Draft, up: Section, down: Section) -> None:
    source = up.source
    code, there, filters = source.from_here(up.node("source_dir")), up.text("target_dir"), _filters(up)
    if code and there:
        job["inputs"][there] = {"from": code, "filters": filters}
    elif code:
        job["workdir"] = {"path": code, "use_gitignore": False, "filters": filters}
    results, here, filters = down.text("source_dir"), source.from_here(down.node("target_dir")), _filters(down)
    if results or here or filters:
        job["outputs"] = {results or _SWEEP_FOLDER: {"to": here or os.path.abspath(_SWEEP_FOLDER), "filters": filters}}


def _filters(sync: Section) -> list[str]:
    return [f"+ {rule}" for rule in sync.texts("include")] + [f"- {rule}" for rule in sync.texts("exclude")]
