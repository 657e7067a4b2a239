"""Reads the header lines of Slurm and PBS, from a job's `directives` or from a batch script. Pure."""

import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from farcast.model.errors import InputError
from farcast.model.job import Job

_SLURM_LETTERS = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "W": "wait",
}
_SLURM_NAMES = (
    "account array chdir clusters constraint cpus-per-gpu cpus-per-task error exclude exclusive gpus gpus-per-node "
    "gpus-per-task gres gres-flags job-name mem mem-per-cpu mem-per-gpu no-requeue nodelist nodes ntasks "
    "ntasks-per-core ntasks-per-gpu ntasks-per-node output partition qos requeue reservation signal time time-min "
    "wait wait-all-nodes"
)
"""Slurm takes any beginning of a name that only one option has."""
_PBS_LETTERS = {
    "A": "account",
    "e": "error",
    "I": "interactive",
    "J": "array",
    "j": "join",
    "k": "keep",
    "N": "job-name",
    "o": "output",
    "q": "queue",
    "r": "rerun",
    "S": "shell",
    "v": "variables",
}
_OURS = frozenset({"output", "error", "join", "keep", "chdir", "open-mode"})
_REFUSED = {
    "array": "`farcast sweep` makes an array",
    "clusters": "a target is one cluster. Give that cluster a target of its own",
    "interactive": "use `farcast up -c NAME` and `farcast ssh NAME`",
    "test-only": "use `farcast render`",
    "wait": "use `farcast wait`",
    "wrap": "put the command in `run`",
}


class Directives(Struct, frozen=True):
    lines: tuple[str, ...]
    options: Mapping[str, str]
    """The options' values by long name. Each resource of PBS's `-l` is an option of its own."""
    dropped: tuple[str, ...]
    """The options that would move the batch script's log or folder, which Farcast needs to find."""

    def set_any(self, names: Collection[str]) -> bool:
        return any(name in self.options for name in names)


def read(system: str, given: Sequence[str]) -> Directives:
    lines: list[str] = []
    dropped: list[str] = []
    options: dict[str, str] = {}
    for typed in given:
        line = re.sub(r"^#(SBATCH|PBS)\s+", "", typed.strip())
        kept = []
        groups = list(groups_of(system, line))
        for words in groups:
            found = options_of(system, words)
            options |= found
            if refused := next((name for name in found if name in _REFUSED), None):
                raise InputError(f"`{system}.directives` cannot have `{line}`: {_REFUSED[refused]}.")
            if _OURS & found.keys():
                dropped.append(" ".join(words))
            else:
                kept.append(words)
        if kept:
            lines.append(line if kept == groups else shlex.join(word for words in kept for word in words))
    return Directives(tuple(lines), options, tuple(dropped))


def of_job(job: Job) -> Directives:
    """Returns the directives of a job that is a batch script."""
    return read(job.batch_script or "slurm", job.pbs.directives if job.batch_script == "pbs" else job.slurm.directives)


def options_of(system: str, words: list[str]) -> dict[str, str]:
    return _slurm_option(words) if system == "slurm" else _pbs_options(words)


def gpus_in(gres: str) -> str | None:
    """Returns what follows `gpu` in a `--gres` list, such as `:a100:2`, or None if the list has no GPUs."""
    found = re.search(r"(?:^|,)(?:gres[:/])?gpu(:[^,]*)?(?=,|$)", gres)
    return (found[1] or "") if found else None


def tasks_per_node(options: Mapping[str, str], nodes: int, select: str | None = None) -> int:
    """Returns how many tasks a batch script expects on each node. `select` has PBS's resources of a chunk."""
    if found := re.search(r"mpiprocs=(\d+)", select or options.get("select", "")):
        return int(found[1]) or 1
    per_node, total = options.get("ntasks-per-node", ""), options.get("ntasks", "")
    return (int(per_node) if per_node.isdecimal() else math.ceil(int(total) / nodes) if total.isdecimal() else 1) or 1


def slurm_seconds(text: str | None) -> float | None:
    """Reads minutes, `m:s`, `h:m:s`, `d-h`, `d-h:m` or `d-h:m:s`. Anything else is left to Slurm."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text or "")
    if not match:
        return None
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:
        return days * 86400 + first * 3600 + second * 60 + third or None
    return first * 60 + second or None


def pbs_seconds(text: str) -> float | None:
    """Reads `[[hours:]minutes:]seconds`. Anything else is left to PBS."""
    if not re.fullmatch(r"\d+(:\d+){0,2}", text):
        return None
    return float(sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":")))))


def plain(key: str, value: str, also: str = "") -> str:
    """Returns `value` if it can only be read as one value. No way of quoting works in all versions of either system."""
    if value.startswith("-") or not re.fullmatch(rf"[\w.@/+{re.escape(also)}-]+", value):
        allowed = " ".join(f"._-@/+{also}")
        raise InputError(f"`{key}` is {value!r}, which a batch header cannot hold. Use letters, digits and {allowed}")
    return value


def groups_of(system: str, line: str) -> Iterator[list[str]]:
    """Each option with the words that follow it."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError:
        words = []
    if not words or not line.isprintable() or not words[0].startswith("-"):
        example = "--mail-type=END" if system == "slurm" else "-m abe"
        raise InputError(f"`{system}.directives` has {line!r}. Write options on one line, such as `{example}`.")
    starts = [index for index, word in enumerate(words) if re.match(r"--?[A-Za-z]", word) or not index]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
        yield words[start:end]


def _slurm_option(words: list[str]) -> dict[str, str]:
    first, following = words[0], "".join(words[1:2])
    if first.startswith("--"):
        name, _, value = first[2:].partition("=")
        if name.startswith("tasks-per-node"):
            name = f"n{name}"
        begun = [one for one in _SLURM_NAMES.split() if one.startswith(name)]
        return {begun[0] if len(begun) == 1 and len(name) > 2 else name: value or following}
    return {_SLURM_LETTERS.get(first[1:2], first[:2]): first[2:] or following}


def _pbs_options(words: list[str]) -> dict[str, str]:
    letter, value = words[0][1:2], words[0][2:] or "".join(words[1:2])
    if letter != "l":
        return {_PBS_LETTERS.get(letter, words[0][:2]): value}
    return {name: amount for name, _, amount in (item.partition("=") for item in value.split(","))}
