"""Reads an Oumi job (`JobConfig`)."""

import os
import re
import shlex
from typing import Literal

from farcast.formats.hydra.missing import report_missing
from farcast.formats.skypilot.mounts import add_file_mounts, bucket_url
from farcast.formats.skypilot.resources import add_config, machines_of, resources_of
from farcast.formats.skypilot.runtime import add_runtime, local_workdir, node_path
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node
from farcast.model import directives
from farcast.model.errors import InputError
from farcast.model.job import is_url

_Store = Literal["s3", "gcs", "r2"]
_BATCH_SYSTEMS = {"polaris": "pbs", "frontier": "slurm", "perlmutter": "slurm", "slurm": "slurm"}
_DIRECTIVES = {"pbs": re.compile(r"^#PBS[ \t]+(.+)", re.M), "slurm": re.compile(r"^#SBATCH[ \t]+(.+)", re.M)}
_BATCH_VARIABLES = {
    "pbs": {"PBS_O_WORKDIR": "{FARCAST_WORKSPACE}", "PBS_NODEFILE": "{FARCAST_HOSTFILE}"},
    "slurm": {"SLURM_SUBMIT_DIR": "{FARCAST_WORKSPACE}"},
}
_FAST_DOWNLOADS = ("huggingface_hub[cli]", "hf_transfer")
_SITE_ENVIRONMENTS: dict[str, tuple[str, tuple[str, ...], dict[str, str]]] = {
    "polaris": ("3.11", (), {}),
    "frontier": ("3.10", _FAST_DOWNLOADS, {"UV_TORCH_BACKEND": "rocm6.2"}),
    "perlmutter": ("3.11", _FAST_DOWNLOADS, {}),
}
"""Each site's Python, the packages beside Oumi, and the variables that choose their builds."""
_ACTIVATES_OUMI = r'^( *)(conda|source) activate (.*[ /"])?oumi"? *$'
"""The pattern is valid in both `re` and `sed -E`."""
_ACTIVATE = '. "$FARCAST_ENVIRONMENT/bin/activate"'
_SOURCES_INIT = re.compile(r"(?m)^( *(?:source|\.) +)(\S+_init\.sh\"?)(?= *$)")


def translate(source: Source) -> list[Draft]:
    # Oumi turns interpolation off by escaping each `${`, so one that the file escapes itself loses its backslash.
    root = source.overridden().with_scalars(_unescaped)
    if report_missing(root.without("run") if source.script else root, source):
        return []
    config = source.section(root)
    config.accept("run")
    job: Draft = {
        "name": config.node("name"),
        "login": config.node("user"),
        "nodes": config.node("num_nodes"),
        "workdir": local_workdir(config.node("working_dir"), source),
        "env": config.entries("envs"),
        "setup": config.node("setup"),
        "run": source.script or config.required("run"),
        "inputs": {},
        "volumes": {},
    }
    resources = config.section("resources")
    job["resources"] = resources_of(machines_of(resources, job), source)
    add_config(job, resources.section("config_overrides"))
    files = config.entries("file_mounts")
    add_file_mounts(job, files, source)
    _add_storage_mounts(job, config.entries("storage_mounts"), {node_path(path) for path in files}, source)
    add_runtime(job, source)
    _add_site(job, config, (resources.text("cloud") or "").strip().lower())
    return [job]


def _unescaped(node: Node, text: str) -> Node:
    return node.holding(text.replace("\\${", "${")) if node.line and "\\${" in text else node


def _add_storage_mounts(job: Draft, mounts: dict[str, Node], taken: set[str], source: Source) -> None:
    for path, node in mounts.items():
        if node.is_removal:
            continue
        mount = source.section(node)
        if node_path(path) in taken:
            source.error(node, "is in both `file_mounts` and `storage_mounts`. Keep one of them.")
        store = mount.read("store", _Store) or "s3"
        if mount.place and (origin := mount.required("source")) and (location := source.text(origin)):
            url = location if is_url(location) else bucket_url(store, location)
            job["inputs"][node_path(path)] = {"from": origin.beside(url), "mode": "stream", "writable": True}


def _add_site(job: Draft, config: Section, cloud: str) -> None:
    """Follows Oumi's own clients for supercomputers and this machine, which join `setup` and `run` into one script."""
    if cloud == "sky-slurm":
        job["resources"]["clouds"] = ["slurm"]
    if cloud != "local" and cloud not in _BATCH_SYSTEMS:
        return
    job["resources"]["clouds"] = []
    job.update(target=cloud, setup_mode="inline", run_on="first")
    job["dependencies"] = None  # On this machine and on a plain Slurm cluster, Oumi brings no environment.
    if (system := _BATCH_SYSTEMS.get(cloud)) is None:
        return
    if cloud in _SITE_ENVIRONMENTS:
        _add_site_environment(job, cloud)
    job["shell"] = ["bash"]
    job["node_env"] |= {name: value for name, value in _BATCH_VARIABLES[system].items() if name not in job["env"]}
    scripts = [script for key in ("setup", "run") if (script := config.node(key))]
    if not any("SKYPILOT_" in str(text) for text in (config.source.script, *(script.value for script in scripts))):
        # Oumi's trainer believes this before MPI's or Slurm's rank, and mpiexec would hand the 0 to every node.
        job["node_env"].pop("SKYPILOT_NODE_RANK", None)
    # Oumi has no key for the account or the queue, so an override may give them in Farcast's words.
    own = config.entries(system)
    header = job.setdefault(system, {}).setdefault("directives", [])
    header += config.source.items(own.pop("directives", None))
    job[system] |= own
    for script in scripts:
        for line in _DIRECTIVES[system].findall(config.source.text(script) or ""):
            directive = " ".join(re.sub(r"\s#.*", "", line).split())
            header.append(script.beside(directive))
            job["timeout"] = _time_limit(directive, system) or job.get("timeout")
    for node in job["env"].values():
        if "$" in str(node.value):
            config.source.warn(node, "stays text, where Oumi lets the shell expand it. Export it in `setup` for that.")


def _add_site_environment(job: Draft, site: str) -> None:
    """Has Farcast build the conda environment `oumi`, which Oumi's launcher would install on the login node."""
    python, packages, variables = _SITE_ENVIRONMENTS[site]
    folder = job["workdir"] and os.path.expanduser(str(job["workdir"]["path"].value))
    is_checkout = folder and os.path.isfile(os.path.join(folder, "pyproject.toml"))
    if not (is_checkout or any("oumi" in str(getattr(job[key], "value", job[key])) for key in ("setup", "run"))):
        return
    job.update(python=python, dependencies=["-e .[gpu]" if is_checkout else "oumi[gpu]", *packages])
    job["env"] = {name: Node(value) for name, value in variables.items()} | job["env"]
    for key in ("setup", "run"):
        if isinstance(node := job[key], Node) and isinstance(node.value, str):
            job[key] = node.holding(_with_our_environment(node.value))


def _with_our_environment(script: str) -> str:
    """Makes the script, and the site's `*_init.sh` that it sources, activate Farcast's environment for Oumi's."""
    edit = shlex.quote(rf"s#{_ACTIVATES_OUMI}#\1{_ACTIVATE}#")
    script = re.sub(f"(?m){_ACTIVATES_OUMI}", rf"\1{_ACTIVATE}", script)
    return _SOURCES_INIT.sub(lambda found: f"{found[1]}<(sed -E {edit} {found[2]})", script)


def _time_limit(directive: str, system: str) -> float | None:
    """The seconds that a directive asks for, so that the limit also holds on a target that reads no directives."""
    try:
        options = directives.read(system, [directive]).options
    except InputError:  # The batch scheduler reports it, and other targets ignore it.
        return None
    if system == "pbs":
        return directives.pbs_seconds(options.get("walltime", ""))
    return directives.slurm_seconds(options.get("time"))
