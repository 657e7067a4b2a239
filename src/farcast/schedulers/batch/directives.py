"""Reads the header lines that a user gave, as far as it takes to let them win over Farcast's own. Pure."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from farcast.model.errors import InputError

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
        groups = list(_groups(system, line))
        for words in groups:
            found = _slurm_option(words) if system == "slurm" else _pbs_options(words)
            if refused := next((name for name in found if name in _REFUSED), None):
                raise InputError(f"`{system}.directives` cannot have `{line}`: {_REFUSED[refused]}.")
            if _OURS & found.keys():
                dropped.append(" ".join(words))
            else:
                kept.append(words)
                options |= found
        if kept:
            lines.append(line if kept == groups else shlex.join(word for words in kept for word in words))
    return Directives(tuple(lines), options, tuple(dropped))


def plain(key: str, value: str, also: str = "") -> str:
    """Returns `value` if it can only be read as one value. No way of quoting works in all versions of either system."""
    if value.startswith("-") or not re.fullmatch(rf"[\w.@/+{re.escape(also)}-]+", value):
        allowed = " ".join(f"._-@/+{also}")
        raise InputError(f"`{key}` is {value!r}, which a batch header cannot hold. Use letters, digits and {allowed}")
    return value


def _groups(system: str, line: str) -> Iterator[list[str]]:
    """Each option with the words that follow it."""
    try:
        words = shlex.split(re.sub(r"\s#[^'\"]*$", "", line))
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
        return {name: value or following}
    return {_SLURM_LETTERS.get(first[1:2], first[:2]): first[2:] or following}


def _pbs_options(words: list[str]) -> dict[str, str]:
    letter, value = words[0][1:2], words[0][2:] or "".join(words[1:2])
    if letter != "l":
        return {_PBS_LETTERS.get(letter, words[0][:2]): value}
    return {name: amount for name, _, amount in (item.partition("=") for item in value.split(","))}
