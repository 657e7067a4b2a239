"""What SkyPilot gives a task on its nodes: the folder, the shell and the variables."""

import os
import re
import shlex

from farcast.formats.source import Draft, Source
from farcast.formats.tree import Node

_VARIABLES = {
    "SKYPILOT_TASK_ID": "{FARCAST_JOB_ID}",
    "SKYPILOT_NODE_RANK": "{FARCAST_NODE_RANK}",
    "SKYPILOT_NODE_IPS": "{FARCAST_NODE_IPS}",
    "SKYPILOT_NUM_NODES": "{FARCAST_NUM_NODES}",
    "SKYPILOT_NUM_GPUS_PER_NODE": "{FARCAST_GPUS_PER_NODE}",
    "SKYPILOT_SETUP_NODE_RANK": "{FARCAST_NODE_RANK}",
    "SKYPILOT_SETUP_NODE_IPS": "{FARCAST_NODE_IPS}",
    "SKYPILOT_CLUSTER_INFO": '{"cluster_name": "{FARCAST_CLUSTER}", "cloud": null, "region": null, "zone": null}',
}
_SET_IF_USED = {
    "SKYPILOT_JOB_ID": "{FARCAST_JOB_ID}",
    "SKYPILOT_INTERNAL_JOB_ID": "{FARCAST_JOB_ID}",
    "SKYPILOT_MANAGED_JOB_ID": "{FARCAST_JOB_ID}",
    "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": "{FARCAST_GPUS_PER_NODE}",
    "SKY_NODE_RANK": "{FARCAST_NODE_RANK}",
    "SKY_NODE_IPS": "{FARCAST_NODE_IPS}",
    "SKY_NUM_GPUS_PER_NODE": "{FARCAST_GPUS_PER_NODE}",
    "SKY_WORKDIR": "{FARCAST_WORKSPACE}",
}
_WORKDIR = re.compile(r"(?:~|\$HOME|\$\{HOME\})/sky_workdir(?![\w.-])")
_CONDA_SCRIPT = re.compile(
    r"(?:(?:~|\$HOME|\$\{HOME\})/(?:miniconda3?|anaconda3|miniforge3)|/opt/conda)(?=/etc/profile\.d/conda\.sh)"
)
_NEEDS_BASHRC = re.compile(r"\.bashrc|\bconda\s|\|\s*(?:sudo\s+)?(?:ba)?sh\b")

# Most systems' ~/.bashrc returns at once unless the shell is interactive, so the script is sourced by one that is.
# Such a shell complains of a missing terminal, ignores SIGTERM and keeps a history, and this undoes each of those.
_IN_INTERACTIVE_SHELL = """
trap 'exit 143' TERM
own=${FARCAST_ENVIRONMENT:+$FARCAST_ENVIRONMENT/shell.sh}
. "${own:-/dev/null}"
. ~/.bashrc >&2
if [ -n "$own" ]; then . "$own" farcast-restore
else set -a; . "$(conda info --base)/etc/profile.d/conda.sh"; set +a; fi
unset own HISTFILE
exec 2>&3 3>&-
. "$0"
"""
_SHELL_WITH_BASHRC = ("bash", "-c", f'exec bash --norc -ic {shlex.quote(_IN_INTERACTIVE_SHELL)} "$0" 3>&2 2>/dev/null')


def add_runtime(job: Draft, source: Source) -> None:
    """Adds the shell and SkyPilot's variables. Call it after `job` has its scripts, image and `env`."""
    scripts = ""
    for key in ("setup", "run"):
        if isinstance(node := job.get(key), Node) and isinstance(node.value, str):
            text = _WORKDIR.sub("${SKY_WORKDIR}", node.value)
            if "image" not in job:  # SkyPilot's own conda is in one of these places, and Farcast's is not.
                text = _CONDA_SCRIPT.sub("$(conda info --base)", text)
            job[key] = node.holding(text)
            job[key].typed = node.typed
            scripts += text
    job["dependencies"] = []
    job["shell"] = _SHELL_WITH_BASHRC if _NEEDS_BASHRC.search(scripts) else ["bash"]
    used = {name: value for name, value in _SET_IF_USED.items() if name in scripts + (source.script or "")}
    job["node_env"] = {name: value for name, value in (_VARIABLES | used).items() if name not in job["env"]}


def local_workdir(node: Node | None, source: Source) -> Draft | None:
    """A workdir as SkyPilot uploads it: with `.git`, and with a `.skyignore` in place of git's ignore rules."""
    path = source.from_here(node)
    if path is None:
        return None
    workdir: Draft = {"path": path, "include_git": True}
    if os.path.isfile(os.path.join(os.path.expanduser(str(path.value)), ".skyignore")):
        workdir |= {"use_gitignore": False, "ignore_files": [".skyignore", ".farcastignore"]}
    return workdir


def node_path(path: str) -> str:
    """Makes a path under `~/sky_workdir` relative, because that folder stands for the workspace."""
    if match := _WORKDIR.match(path):
        path = path[match.end() :].lstrip("/") or "."
    return path.rstrip("/") or path
