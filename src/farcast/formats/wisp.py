"""Reads a Wisp project."""

import os
import re
from typing import Literal

from farcast.formats.detect import WISP_SECRET
from farcast.formats.document import parse
from farcast.formats.source import Draft, Section, Source
from farcast.formats.text import read_text
from farcast.formats.tree import Node, Report
from farcast.model.job import is_url

_Type = Literal["local", "git", "docker"]
_Strategy = Literal["stream", "copy"]
_SEPARATOR = re.compile(r":(?!//)")


def translate(source: Source) -> list[Draft]:
    file = source.section(_with_none_as_null(source.overridden()))
    job: Draft = {"shell": ["bash"], "dependencies": [], "env": {}, "node_env": {}, "inputs": {}, "outputs": {}}
    _add_project(job, file.section("project"))
    job["setup"], job["run"], job["teardown"] = (_script(file, key) for key in ("setup", "run", "teardown"))
    job["setup_as_root"] = job["setup"] is not None
    job["run"] = source.script or job["run"]
    if job["run"] is None:
        message = "`run.script` is missing. Add it, or give `-- COMMAND`."
        source.report.error(file.node("run") or source.root, "run.script", message)
    job["resources"] = _resources(file.section("resources"))
    io = file.section("io")
    for direction in ("inputs", "outputs"):
        for group in map(source.section, io.items(direction)):
            for kind in ("bucket", "folder"):
                for node in group.items(kind):
                    _add_transfer(job, node, source, incoming=direction == "inputs")
    return [job]


def _with_none_as_null(root: Node) -> Node:
    """Reads the word `None` as null, as Wisp does everywhere but in a variable's value."""

    def null(node: Node, text: str) -> Node:
        return Node("", node.line, node.column, plain=True) if text in ("None", "none") else node

    env = (root.get("project") or Node({})).get("env")
    kept = {"project": Node({"env": env})} if env and isinstance(env.value, dict) else {}
    return root.with_scalars(null).merged(Node(kept))


def _add_project(job: Draft, project: Section) -> None:
    source = project.source
    job["name"] = project.node("name")
    job["project"] = _locked_id(source.folder) or project.node("project_id")
    project.accept("project_id")
    url = project.node("url", "repo", "repository", "git")
    ref, image = project.node("ref", "commit", "tag", "branch"), project.node("image", "docker")
    kind = project.read("type", _Type) or "local"
    if kind == "git" and url:
        job["workdir"] = {"git": url, "ref": ref}
    elif kind == "docker" and image:
        job["workdir"], job["image"] = None, image
    elif kind != "local":
        key = "url" if kind == "git" else "image"
        message = f"a `{kind}` project needs `project.{key}`. Add it, or give `project.{key}=VALUE`."
        source.report.error(project.node("type"), f"project.{key}", message)
    for node, needs in ((url, "git"), (ref, "git"), (image, "docker")):
        if node and kind != needs:
            source.warn(node, f"has no effect: it needs `project.type: {needs}`.")
    for name, node in project.entries("env").items():
        text = node.typed or str(node.value)
        if not (used := WISP_SECRET.findall(text)):
            job["env"][name] = node
        for secret in used:
            source.secret(secret, node)
        if used and (value := WISP_SECRET.sub(r"{\1}", text)) != f"{{{name}}}":
            job["node_env"][name] = node.beside(value)


def _locked_id(folder: str) -> str | None:
    """Reads the project's id from `.wisp.lock`, which is either the id alone or a mapping that holds it."""
    path = os.path.join(folder, ".wisp.lock")
    text = read_text(path, Report()) if os.path.isfile(path) else None
    root = parse(text, Report()) if text else None
    if root is None:
        return None
    holder = root.get("project") or root
    found = holder.get("project_id") or holder.get("id") or holder.get("uid") or holder
    usable = isinstance(found.value, str) and found.value.isprintable() and 0 < len(found.value) <= 200
    return str(found.value) if usable else None


def _script(file: Section, key: str) -> Node | None:
    source = file.source
    node = file.node(key)
    if node and isinstance(node.value, dict):
        node = source.section(node).node("script")
    if node is None or (text := source.text(node)) is None:
        return None
    return node.beside(WISP_SECRET.sub(lambda match: f"${{{source.secret(match[1], node)}}}", text))


def _resources(resources: Section) -> Draft:
    accelerators = resources.section("accelerators")
    total = accelerators.node("n_accelerators")
    gpus = {
        "names": accelerators.items("name"),
        "vram": accelerators.node("vram"),
        "compute_capability": accelerators.node("compute_capability"),
        "total": total,
    }
    wanted = any(gpus.values()) and not (total and total.value == "0")
    disk = resources.node("persistent_disk")
    return {
        "clouds": resources.items("clouds"),
        "regions": resources.items("regions"),
        "gpus": gpus if wanted else None,
        "cpus": resources.node("vcpus"),
        "memory": resources.node("memory"),
        "disk": resources.node("storage"),
        "persistent_disk": disk if disk and disk.to_data() else None,
    }


def _add_transfer(job: Draft, node: Node, source: Source, *, incoming: bool) -> None:
    pair: Node | None = node
    strategy = None
    if isinstance(node.value, dict):
        transfer = source.section(node)
        pair = transfer.required("name")
        if (given := transfer.node("strategy")) and given.value != "":
            strategy = source.read(given, _Strategy)
        if given and strategy == "stream" and not incoming:
            source.warn(given, "has no effect: outputs are copied after `run`.")
    if pair is None or (text := source.text(pair)) is None:
        return
    origin, destination = _split_transfer(text, incoming=incoming)
    if not origin or not destination:
        example = "s3://bucket:data" if incoming else "~/checkpoints:./results"
        source.error(pair, f"must be `source:destination`, such as `{example}`.")
    elif not incoming:
        job["outputs"][origin] = pair.beside(destination)
    else:
        if strategy == "stream" and not is_url(origin):
            source.warn(pair, "is on this machine, so it is copied and not streamed.")
            strategy = None
        # Wisp mounts a bucket below the user's home folder.
        in_home = is_url(origin) and not destination.startswith(("/", "~"))
        job["inputs"][f"~/{destination}" if in_home else destination] = {"from": pair.beside(origin), "mode": strategy}


def _split_transfer(text: str, *, incoming: bool) -> tuple[str, str]:
    """Splits at the colon that is no part of a URL. An output's bucket may be on either side."""
    colons = [match.start() for match in _SEPARATOR.finditer(text)]
    if not colons:
        return "", ""
    at = colons[-1] if is_url(text) else colons[0]
    left, right = text[:at].strip(), text[at + 1 :].strip()
    return (right, left) if is_url(left) and not incoming else (left, right)
