"""The two files that a release test names: its environment (`app_config`) and its machines (`compute_template`)."""

import os
import re
import shlex
from typing import Literal

from farcast.formats.ray.machines import add_cluster, machine_of
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node

_ADVANCED = (
    "aws",
    "aws_advanced_configurations",
    "aws_advanced_configurations_json",
    "advanced_configurations_json",
    "advanced_instance_config",
    "gcp_advanced_configurations_json",
)
_TEMPLATE = re.compile(r"\{[{%#]")
_VARIABLE = re.compile(r"""(?<!\{)\{\{ *env\[(["'])(\w+)\1\] *(?:\| *default\((["'])([^"'\\\n]*)\3\) *)?\}\}""")
_Market = Literal["ON_DEMAND", "SPOT", "PREFER_SPOT"]
_FOR_ANYSCALE = (
    *("cloud_id", "cloud", "cloud_resource", "flags", "min_resources", "max_resources"),
    *("auto_select_worker_config", "enable_cross_zone_scaling", "maximum_uptime_minutes"),
)
ANYSCALE_ONLY = "it is a setting of Anyscale's service"


def rendered(path: str, referrer: Node, source: Source) -> Node | None:
    """Reads a companion file, and renders it first if it is a Jinja template."""
    text = source.companion_text(path, referrer)
    if text is not None and not _TEMPLATE.search(_VARIABLE.sub(" ", text)):
        # Nearly every template holds nothing else, and Jinja takes longer to load than a suite takes to read.
        text = _VARIABLE.sub(lambda match: os.environ.get(match[2], match[4] or ""), text)
    elif text is not None:
        from farcast.formats.ray.templates import RenderError, render

        try:
            text = render(text)
        except RenderError as error:
            line = f" at line {error.line}" if error.line else ""
            source.error(referrer, f"names a template that cannot be rendered{line}: {error}. Fix {path}.")
            return None
    return None if text is None else source.companion_tree(text, path, referrer, allow_duplicates=True)


def environment_of(config: Section) -> Draft:
    python = config.section("python")
    lines = []
    if packages := config.texts("debian_packages"):
        install = f"apt-get update -y && apt-get install -y {shlex.join(packages)}"
        lines.append(f'$([ "$(id -u)" = 0 ] || echo sudo) sh -c {shlex.quote(install)}')
    if packages := python.texts("conda_packages"):
        lines.append(f"conda install -y {shlex.join(packages)}")
    lines += pip_install(python.texts("pip_packages"))
    lines += map(own_shell, config.texts("post_build_cmds"))
    return {"image": config.node("base_image", "docker_image"), "env": config.entries("env_vars"), "setup": lines}


def pip_install(requirements: list[str]) -> list[str]:
    words = (word for line in requirements for word in (line.split() if line.startswith("-") else [line]))
    return [f"pip install -U {shlex.join(words)}"] if requirements else []


def own_shell(command: str) -> str:
    """Wraps a command that needs a shell of its own, as Ray gives one to each.

    A `cd` then does not outlast the command, and a failure inside `a && b` ends the setup.
    """
    command = command.strip()
    if re.fullmatch(r"[^\n#;&]*", command) and not re.match(r"(cd|export|source|\.|exit|set)\b", command):
        return command
    return f"bash -c {shlex.quote(command)}"


def machines_of(compute: Section) -> Draft:
    source = compute.source
    region = compute.node("region")
    head_type = compute.section("head_node_type", "head_node")
    name = head_type.text("instance_type") or ""
    cloud = "aws" if "." in name else "azure" if name.startswith("Standard_") else "gcp" if "-" in name else None
    job: Draft = {
        "resources": {
            **machine_of(compute.section(*_ADVANCED), cloud or "aws"),
            "clouds": [cloud] if cloud else None,
            "regions": region,
            "zones": [zone for zone in compute.items("allowed_azs", "zones") if zone.value != "any"],
        },
        "idle_timeout": source.minutes(compute.node("idle_termination_minutes")),
    }
    head_type.accept("name")
    workers = [
        _node_type(group, cloud)
        | {
            "name": group.node("name"),
            "min_workers": group.node("min_workers", "min_nodes"),
            "max_workers": group.node("max_workers", "max_nodes"),
        }
        for group in map(source.section, compute.items("worker_node_types", "worker_nodes"))
    ]
    add_cluster(job, _node_type(head_type, cloud), workers, compute.node("max_workers"), source)
    compute.drop(dict.fromkeys(_FOR_ANYSCALE, ANYSCALE_ONLY))
    return job


def _node_type(node_type: Section, cloud: str | None) -> Draft:
    source = node_type.source
    machine = machine_of(node_type.section(*_ADVANCED), cloud or "aws")
    market = node_type.read("market_type", _Market)
    machine["instance_types"] = node_type.node("instance_type")
    machine["spot"] = node_type.read("use_spot", bool) or market in ("SPOT", "PREFER_SPOT")
    machine["spot_fallback"] = node_type.read("fallback_to_ondemand", bool) or market == "PREFER_SPOT"
    provides = node_type.entries("resources")
    custom = provides.pop("custom_resources", None)
    provides = {{"cpu": "CPU", "gpu": "GPU"}.get(name, name): node for name, node in provides.items()}
    node_type.drop(dict.fromkeys(("labels", "flags", "required_resources", "required_labels"), ANYSCALE_ONLY))
    return {"resources": machine, "provides": provides | source.entries(None if custom and custom.is_null else custom)}
