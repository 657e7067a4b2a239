"""Reads a SkyPilot task."""

import os
import re

from farcast.formats.skypilot.mounts import add_file_mounts, add_volumes
from farcast.formats.skypilot.resources import add_config, add_resources
from farcast.formats.skypilot.runtime import add_runtime, local_workdir
from farcast.formats.skypilot.service import add_service
from farcast.formats.source import NOTHING_TO_RUN, Draft, Section, Source
from farcast.formats.tree import Node

_REFERENCE = re.compile(r"\$\{?\b([A-Za-z_]\w*)\b\}?")


def translate(source: Source) -> list[Draft]:
    root = source.overridden()
    if node := root.get("pool"):
        message = "this is a SkyPilot pool, and Farcast runs only tasks and services. Remove `pool` to run it once."
        source.report.error(root.key_node("pool") or node, "pool", message)
        return []
    task = source.section(root)
    task.accept("pool", "api_server_access", "_metadata")
    job: Draft = {
        "name": task.node("name"),
        "nodes": task.node("num_nodes"),
        "setup": task.node("setup"),
        "run": source.script or task.node("run"),
        "env": _variables(task),
        "inputs": {},
        "volumes": {},
        "resources": {},
    }
    task.accept("run")
    if job["run"] is None or (not source.script and not str(job["run"].value).strip()):
        source.warn(root, "has no `run`, so the job ends after `setup`. Give `-- COMMAND` to run something.")
        job["run"] = NOTHING_TO_RUN
    add_resources(job, task.node("resources"), source)
    add_service(job, task.section("service"))
    _add_registry_login(job, source)
    overrides = task.section("experimental").node("config_overrides")
    add_config(job, source.section(task.node("config") or overrides))
    job["workdir"] = _workdir(_expand_variables(task.node("workdir"), job, source), source)
    add_file_mounts(job, source.entries(_expand_variables(task.node("file_mounts"), job, source)), source)
    add_volumes(job, source.entries(_expand_variables(task.node("volumes"), job, source)), source)
    add_runtime(job, source)
    task.drop(
        {
            "event_callback": "it runs on SkyPilot's jobs controller, and Farcast has none",
            **dict.fromkeys(("inputs", "outputs"), "it only feeds SkyPilot's estimate of transfer costs"),
            **dict.fromkeys(("volume_mounts", "file_mounts_mapping"), "SkyPilot writes it for its own server"),
        }
    )
    return [job]


def _variables(task: Section) -> dict[str, Node]:
    """Reads `envs` and the secrets. A variable without a value becomes a secret, since the user has to give it."""
    source = task.source
    env = task.entries("envs")
    for name in [name for name, node in env.items() if node.is_null]:
        source.secret(name, env.pop(name))
    for key in ("secrets", "managed_secrets"):
        node = task.node(key)
        for item in source.items(node):
            given = source.entries(item) if isinstance(item.value, dict) else {source.text(item) or "": None}
            for reference, value in given.items():
                name = reference.removeprefix("secrets:").rpartition(".")[2]
                if value and isinstance(value.value, dict) and not value.typed:
                    source.warn(value, "has no effect: a secret is a variable, never a file.")
                    value = None
                source.secret(name, value or item, source.text(value))
                env.pop(name, None)
    return env


def _add_registry_login(job: Draft, source: Source) -> None:
    env, password = job["env"], "SKYPILOT_DOCKER_PASSWORD"
    if password in env and (value := source.text(node := env.pop(password))):
        source.secret(password, node, value)
    if "image" not in job:
        return
    for key, name in (("username", "SKYPILOT_DOCKER_USERNAME"), ("registry", "SKYPILOT_DOCKER_SERVER")):
        if name in env and env[name].value:
            job["image"][key] = env[name]
    for key, name in (("username_secret", "SKYPILOT_DOCKER_USERNAME"), ("password_secret", password)):
        if name in source.secrets:
            job["image"][key] = name


def _expand_variables(node: Node | None, job: Draft, source: Source) -> Node | None:
    """Replaces `$NAME` and `${NAME}` in paths with the task's own variables."""

    def fill(place: Node, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            name = match[1]
            if name in job["env"]:
                return str(job["env"][name].value)
            if name in source.secrets and (source.secrets[name].origin or "").startswith("envs."):
                if name in os.environ:
                    return os.environ[name]
                message = f"a path needs `{name}`, which has no value. Give one with `envs.{name}=VALUE`."
                source.report.missing_here(place, f"envs.{name}", message)
            elif name in source.secrets:
                source.error(place.named(key), f"uses the secret `{name}`, which would show it. Make it one of `envs`.")
            return match[0]

        return _REFERENCE.sub(value, text)

    if node is None:
        return None
    key = node.origin or ""
    node = node.with_scalars(lambda place, text: place.beside(fill(place, text)) if "$" in text else place)
    if isinstance(node.value, dict):
        return node.holding({fill(child, path): child for path, child in node.value.items()})
    return node


def _workdir(node: Node | None, source: Source) -> Draft | None:
    if node is None or not isinstance(node.value, dict):
        return local_workdir(node, source)
    repository = source.section(node)
    url, ref = repository.required("url"), repository.node("ref")
    return {"git": url, "ref": ref} if url else None
