"""Reads calls of `srun` and other launchers. The client warns of what the runner's own `srun` would refuse. Pure."""

from __future__ import annotations

import re

_LETTERS = {
    "A": "account", "c": "cpus-per-task", "C": "constraint", "D": "chdir", "G": "gpus", "J": "job-name",
    "K": "kill-on-bad-exit", "l": "label", "m": "distribution", "n": "ntasks", "N": "nodes", "O": "overcommit",
    "p": "partition", "q": "qos", "Q": "quiet", "r": "relative", "t": "time", "u": "unbuffered", "v": "verbose",
    "w": "nodelist", "W": "wait", "x": "exclude", "o": "output", "e": "error",
}  # fmt: skip
_WITH_VALUE = (
    "account chdir constraint cpu-bind cpus-per-gpu cpus-per-task distribution error exclude export gpu-bind gpus "
    "gpus-per-node gpus-per-task gres hint job-name jobid mem mem-bind mem-per-cpu mem-per-gpu mpi nodelist nodes "
    "ntasks ntasks-per-core ntasks-per-node output partition qos relative threads-per-core time wait"
)
_FLAGS = "auto-resume exact exclusive kill-on-bad-exit label overcommit overlap quiet unbuffered verbose"
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cpu_bind": "cpu-bind", "mem_bind": "mem-bind"}
_BEFORE_COMMAND = r"(?:^|[;&|(`{]|\b(?:then|do|else|time|exec|nohup)\s)\s*(?:\w+=\S*\s+)*(?:timeout\s+\S+\s+)?"


class Refused(Exception):
    """The message says why a launcher cannot do this outside its own scheduler."""


def calls(script: str, *programs: str) -> bool:
    """Returns whether the script runs one of these programs as a command."""
    if not any(program in script for program in programs):
        return False
    code = re.sub(r"(?m)(^|\s)#.*", "", script)
    return re.search(rf"(?m){_BEFORE_COMMAND}(?:{'|'.join(programs)})(?=\s)", code) is not None


def read(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the options by their long names, and the command. Those that only tune placement have no effect."""
    options: dict[str, str] = {}
    rest, with_value = list(words), _WITH_VALUE.split()
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            typed, equals, value = word[2:].partition("=")
            name, has_value = _long_name(typed), bool(equals)
        else:
            name, value, has_value = _LETTERS.get(word[1:2], ""), word[2:], bool(word[2:])
            if name in _FLAGS.split() and value[:1].isalpha():
                rest.insert(0, f"-{value}")
        if not name:
            advice = "Name the container in the job's `image`" if "container" in word else "Leave it out"
            raise Refused(f"`srun {word.partition('=')[0]}` works only on Slurm itself. {advice}")
        if name in with_value and not has_value:
            value = rest.pop(0) if rest else ""
        options[name] = value
    return options, rest


def _long_name(typed: str) -> str:
    known = f"{_WITH_VALUE} {_FLAGS}".split()
    name = _ALIASES.get(typed, typed)
    begun = [name] if name in known else [one for one in known if one.startswith(name)]
    return begun[0] if len(begun) == 1 else ""


def host_names(listed: str) -> list[str]:
    """Expands one of Slurm's lists, such as `gpu[01-03,7],login`."""
    names = []
    for part in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", listed):
        found = re.fullmatch(r"(.*?)\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\](.*)", part)
        if not found:
            names.append(part)
            continue
        for span in found[2].split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                names += host_names(f"{found[1]}{number:0{len(first)}}{found[3]}")
    return names
