"""Turns a call of `srun` or `ssh` into the tasks to start on the job's nodes. Pure."""

from __future__ import annotations

import getopt
import shlex

from farcast.runner.shared import srun
from farcast.runner.shared.srun import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_SSH_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:p:Q:R:S:W:w:"
_NOT_A_COMMAND = "DfGJLMNOQRsVWw"
"""With these options `ssh` does more than run a command, so the real one is called."""
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", "HOSTNAME", "FARCAST_RUNNER")


class Task:
    def __init__(self, node: int, text: str, env: dict[str, str | None]) -> None:
        """`env` is laid over the job's variables on that node, and None removes one."""
        self.node = node
        self.text = text
        self.env = env
        self.gpus: list[int] | None = None
        """The slice of its node's GPUs that it sees, if not all."""


class Plan:
    def __init__(self, tasks: list[Task], *, reads_input: bool = True) -> None:
        self.tasks = tasks
        self.reads_input = reads_input
        self.is_step = False
        """As in Slurm, what a task of a step leaves running ends with it."""
        self.is_labelled = False
        self.stops_at_failure = False
        self.files: dict[int, str] = {}
        """The patterns of the files that take the place of standard output and standard error."""


def of_ssh(words: list[str], names: list[list[str]], folder: str | None = None) -> Plan | None:
    """Returns None for a call that is not for one of the job's nodes. `names` are those of each node.

    The command starts in `folder` if that node has it, and otherwise at home.
    """
    try:
        before, rest = getopt.getopt(words, _SSH_OPTIONS)
        after, command = getopt.getopt(rest[1:], _SSH_OPTIONS)
    except getopt.GetoptError:
        return None
    letters = {option[1] for option, _ in [*before, *after]}
    node = _node_named(rest[0].rpartition("@")[2], names) if rest else None
    if node is None or not command or letters & set(_NOT_A_COMMAND):
        return None
    start = f"cd {shlex.quote(folder)} 2>/dev/null || " if folder else ""
    return Plan([Task(node, f"{start}cd 2>/dev/null; {' '.join(command)}", {})], reads_input="n" not in letters)


def of_srun(
    words: list[str], env: Mapping[str, str], own: Mapping[str, str], folder: str, names: list[list[str]], step: int
) -> Plan:
    """`env` and `folder` are the caller's, and `own` are the variables that the job started with on its node."""
    options, command = srun.read(words)
    if not command:
        raise Refused("`srun` was given no command")
    nodes = _nodes(options, names)
    counts = _spread(options, env, nodes)
    nodes, total = nodes[: len(counts)], sum(counts)
    changed: dict[str, str | None] = {name: None for name in own if name not in env and name.isidentifier()}
    changed.update({name: value for name, value in env.items() if own.get(name) != value})
    changed.update(item.partition("=")[::2] for item in options.get("export", "").split(",") if "=" in item)
    shared = {name: value for name, value in changed.items() if name not in _OF_THE_SHELL}
    listed, per_node = ",".join(names[node][0] for node in nodes), ",".join(map(str, counts))
    of_step = {"STEP_ID": step, "STEPID": step, "NTASKS": total, "NPROCS": total, "STEP_NUM_TASKS": total}
    of_step.update(NNODES=len(nodes), STEP_NUM_NODES=len(nodes))
    shared.update({f"SLURM_{name}": str(value) for name, value in of_step.items()})
    shared.update(SLURM_STEP_NODELIST=listed, SLURM_STEP_TASKS_PER_NODE=per_node, SLURM_TASKS_PER_NODE=per_node)
    shared["SLURM_LAUNCH_NODE_IPADDR"] = names[0][0]
    for option in ("ntasks-per-node", "cpus-per-task"):
        if option in options:
            shared[f"SLURM_{option.upper().replace('-', '_')}"] = options[option]
    gpus = _number("gpus-per-task", options.get("gpus-per-task") or env.get("SLURM_GPUS_PER_TASK") or "0", least=0)
    text = f"cd {shlex.quote(folder)} && cd {shlex.quote(options.get('chdir', '.'))} && exec {shlex.join(command)}"
    plan = Plan([])
    for place, (node, count) in enumerate(zip(nodes, counts)):
        for local in range(count):
            ranks = {"SLURM_PROCID": str(len(plan.tasks)), "SLURM_LOCALID": str(local), "SLURM_NODEID": str(place)}
            task = Task(node, text, {**shared, **ranks, "SLURMD_NODENAME": names[node][0]})
            task.gpus = [local * gpus, (local + 1) * gpus] if gpus else None
            plan.tasks.append(task)
    plan.is_step, plan.is_labelled = True, "label" in options
    plan.stops_at_failure = options.get("kill-on-bad-exit", "0") != "0"
    files = {1: options.get("output"), 2: options.get("error") or options.get("output")}
    plan.files = {stream: pattern for stream, pattern in files.items() if pattern}
    return plan


def _node_named(name: str, names: list[list[str]]) -> int | None:
    return next((node for node, known in enumerate(names) if name in known), None)


def _nodes(options: Mapping[str, str], names: list[list[str]]) -> list[int]:
    def named(option: str) -> list[int]:
        found = {name: _node_named(name, names) for name in srun.host_names(options.get(option, ""))}
        if unknown := [name for name, node in found.items() if node is None]:
            raise Refused(f"`srun --{option}` names {unknown[0]}, which is none of the job's nodes")
        return sorted({node for node in found.values() if node is not None})

    wanted, others = named("nodelist"), range(_number("relative", options.get("relative", "0"), least=0), len(names))
    usable = [*wanted, *(node for node in others if node not in [*wanted, *named("exclude")])]
    count = _number("nodes", options["nodes"].partition("-")[0]) if "nodes" in options else len(wanted or usable)
    if not 0 < count <= len(usable):
        raise Refused(f"`srun` asks for {count or 1} nodes, and {len(usable)} are there. Raise the job's `nodes`")
    return sorted(usable[:count])


def _spread(options: Mapping[str, str], env: Mapping[str, str], nodes: list[int]) -> list[int]:
    """Returns the number of tasks on each node, in blocks."""
    per_node = options.get("ntasks-per-node") or ("ntasks" not in options and env.get("SLURM_NTASKS_PER_NODE"))
    most = _number("ntasks-per-node", per_node) if per_node else 0
    typed = options.get("ntasks") or (not most and env.get("SLURM_NTASKS"))
    total = _number("ntasks", typed) if typed else (most or 1) * len(nodes)
    if most and total > most * len(nodes):
        raise Refused(f"`srun` cannot place {total} tasks at {most} on each of {len(nodes)} nodes")
    used = min(len(nodes), -(-total // most) if most and "nodes" not in options else total)
    return [total // used + (place < total % used) for place in range(used)]


def _number(option: str, text: str, least: int = 1) -> int:
    if not (digits := text.rpartition(":")[2]).isdecimal() or int(digits) < least:
        raise Refused(f"`srun --{option}` is {text!r}. Give a number")
    return int(digits)
