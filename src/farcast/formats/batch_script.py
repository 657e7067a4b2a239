"""Reads a script for `sbatch` or `qsub`.

Directives that mean something on every target become the job's own keys, so that overrides can change them. The rest
stay directives, and reach their own scheduler as they were typed.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

from farcast.formats.source import Draft, Source
from farcast.formats.tree import Node
from farcast.model import directives
from farcast.model.errors import InputError
from farcast.model.reading import Array

_PREFIXES = {"slurm": "#SBATCH", "pbs": "#PBS"}
_INDEX = {"slurm": "SLURM_ARRAY_TASK_ID", "pbs": "PBS_ARRAY_INDEX"}
_GPU_OPTIONS = ("gpus-per-node", "gpus", "gpus-per-task", "gpus-per-socket")
_GPU_MODEL = r"(?<![a-z0-9])(a10|a40|[abhv][12]00|l4|l40s?|t4|mi\d{3}x?)(?![a-z0-9])"
_REQUEUED = {"attempts": 10, "when": ["preemption", "node_failure"]}
"""Both schedulers run a script again after these, unless it says otherwise."""
_MOST_ELEMENTS = 100_000


class _Directive(NamedTuple):
    value: str
    text: str
    place: Node


class _Header:
    """A script's directives by name. Of two with one name the last counts. Those not taken stay directives."""

    def __init__(self, source: Source, system: str) -> None:
        self.source = source
        self.given: dict[str, _Directive] = {}
        self._passed: list[tuple[str, _Directive]] = []
        for place, words in _directives(source, system):
            for name, value in directives.options_of(system, words).items():
                is_resource = system == "pbs" and words[0].startswith("-l")
                text = shlex.join(["-l", f"{name}={value}"] if is_resource else words)
                self.given[name] = directive = _Directive(value, text, place.named(words[0].partition("=")[0]))
                self._passed.append((name, directive))

    def take(self, name: str) -> Node | None:
        self._passed = [(other, directive) for other, directive in self._passed if other != name]
        return self.peek(name)

    def peek(self, name: str) -> Node | None:
        directive = self.given.get(name)
        return directive.place.beside(directive.value) if directive else None

    def number(self, node: Node | None, pattern: str = r"(\d+)") -> int | None:
        if node and not (found := re.fullmatch(pattern, str(node.value))):
            self.source.error(
                node, f"is {node.value!r}. Give a number: a scheduler expands no variable in a directive."
            )
            return None
        return int(found[1]) if node and found else None

    def rest(self, system: str) -> list[Node]:
        for _, directive in self._passed:
            try:
                directives.read(system, [directive.text])
            except InputError as error:
                self.source.report.error(
                    directive.place, None, str(error).replace(f"`{system}.directives`", "a script")
                )
        return [directive.place.beside(directive.text) for _, directive in self._passed]


def translate(source: Source) -> list[Draft]:
    """The root of `source` is the script's text, and its command holds the script's arguments."""
    text = str(source.root.value)
    system = "pbs" if re.search(r"(?m)^#PBS\s", text) and not re.search(r"(?m)^#SBATCH\s", text) else "slurm"
    header = _Header(source, system)
    job: Draft = {"batch_script": system, "run": source.root, "env": {}, "name": header.take("job-name")}
    (_add_slurm if system == "slurm" else _add_pbs)(header, job)
    _add_array(header, job, system)
    first = text.partition("\n")[0]
    interpreter = first[2:].split(None, 1) if first.startswith("#!") else [source.text(header.take("shell")) or "bash"]
    start = f'exec {shlex.join(part.strip() for part in interpreter)} "$0" {source.script or ""}'.rstrip()
    folder = source.text(header.take("chdir"))
    # dash would drop the functions that a site exports, such as `module`.
    job["shell"] = ["bash", "-c", f"cd {shlex.quote(folder)} && {start}" if folder else start]
    job[system]["directives"] = header.rest(system)
    # A script's paths start from the folder that it is submitted in.
    here = os.getcwd()
    is_below = os.path.commonpath([here, source.folder]) == here and here not in ("/", os.path.expanduser("~"))
    job["workdir"] = {"path": here if is_below else source.folder}
    return [job]


def _directives(source: Source, system: str) -> Iterator[tuple[Node, list[str]]]:
    """Yields each option with its place, and warns of directives that the scheduler would not read."""
    prefix, first_command = _PREFIXES[system], 0
    for number, line in enumerate(str(source.root.value).split("\n"), 1):
        place = Node("", number, 1)
        if not re.match(rf"{prefix}\s+[^#\s]", line):
            if not first_command and line.strip()[:1] not in ("", "#"):
                first_command = number
        elif first_command:
            why = f"it comes after the first command, on line {first_command}"
            source.report.warn(place, None, f"this directive has no effect, because {why}. Move it up.")
        elif line.split()[1] in ("hetjob", "packjob"):
            source.report.error(place, None, "Farcast runs no heterogeneous job. Give each part a script of its own.")
        else:
            try:
                for words in directives.groups_of(system, line[len(prefix) :].expandtabs().strip()):
                    yield place, words
            except InputError:
                source.report.error(
                    place, None, f"this is no valid directive. Write options after `{prefix}`, and close quotes."
                )


def _add_slurm(header: _Header, job: Draft) -> None:
    source, values = header.source, {name: directive.value for name, directive in header.given.items()}
    # With `--ntasks`, Slurm may use several nodes unless `--nodes=1` is there, so that stays a directive.
    stays_directive = values.get("nodes") == "1" and "ntasks" in values and not _is_overridden(source, "nodes")
    place = header.peek("nodes") if stays_directive else header.take("nodes")
    nodes = header.number(place, r"(\d+)(-\d+)?")
    if place and "-" in str(place.value):
        source.warn(place, f"is a range, and the job gets {nodes} nodes. To change that, give `nodes=N`.")
    total, per_node = header.number(header.peek("ntasks")), header.number(header.peek("ntasks-per-node"))
    nodes = nodes or (math.ceil(total / per_node) if total and per_node else 1)
    tasks, cpus = directives.tasks_per_node(values, nodes), header.number(header.take("cpus-per-task"))
    memory = header.take("mem") if values.get("mem", "0").rstrip("KMGTBkmgtb") != "0" else None
    job["nodes"] = place.beside(str(nodes)) if place else nodes
    job["timeout"] = _time_limit(header, "time", directives.slurm_seconds)
    job["resources"] = {
        "cpus": cpus and cpus * tasks,
        "memory": memory and _gigabytes(source, memory, "m"),
        "gpus": _slurm_gpus(header, nodes, tasks),
    }
    job["slurm"] = {name: header.take(name) for name in ("partition", "account", "qos", "constraint", "reservation")}
    job["retry"] = None if "no-requeue" in values else _REQUEUED
    if "cpus-per-gpu" in values and _is_overridden(source, "resources.cpus"):
        header.take("cpus-per-gpu")
    if _is_overridden(source, "resources.memory"):
        for name in ("mem", "mem-per-cpu", "mem-per-gpu"):
            header.take(name)


def _slurm_gpus(header: _Header, nodes: int, tasks: int) -> Draft | None:
    in_gres = directives.gpus_in(str((header.peek("gres") or Node("")).value))
    if _is_overridden(header.source, "resources.gpus"):
        for name in _GPU_OPTIONS:
            header.take(name)
        if in_gres is not None:
            header.take("gres")
        return None
    name = next((name for name in _GPU_OPTIONS if name in header.given), "" if in_gres is None else "gres")
    if (place := header.peek(name)) is None:
        return None
    typed = (in_gres or "") if name == "gres" else str(place.value)
    has_count = name != "gres" or re.search(r":[\d$]\w*$", typed)
    count = header.number(place.beside(typed), r"(?:.*:)?(\d+)") if has_count else 1
    count = math.ceil((count or 0) * {"gpus": 1 / nodes, "gpus-per-task": tasks}.get(name, 1))
    model = re.search(_GPU_MODEL, typed.lower().rpartition(":")[0] or typed.lower())
    return {"count": count, "names": [model[1].upper()] if model else []} if count else None


def _add_pbs(header: _Header, job: Draft) -> None:
    source = header.source
    place = header.peek("select") or header.take("nodes")
    chunks = str(place.value).split("+") if place else []
    counts = [int(first) if (first := chunk.partition(":")[0]).isdecimal() else 1 for chunk in chunks]
    chunk = dict(part.partition("=")[::2] for part in (chunks or [""])[0].split(":") if "=" in part)
    if place and "$" in str(place.value):
        header.number(place)
    if len(chunks) < 2:
        header.take("select")
    if per_node := chunk.pop("ppn", None):
        chunk |= {"ncpus": per_node, "mpiprocs": per_node}
    for name in ("ncpus", "ngpus", "mem"):
        if alone := header.take(name):
            chunk[name] = str(alone.value)
    place = place or Node("")
    gpus, memory = chunk.pop("ngpus", None) or chunk.pop("gpus", None), chunk.pop("mem", None)
    job["nodes"], job["timeout"] = sum(counts) or 1, _time_limit(header, "walltime", directives.pbs_seconds)
    job["resources"] = {
        "cpus": place.beside(chunk.pop("ncpus")) if "ncpus" in chunk else None,
        "gpus": place.beside(gpus) if gpus else None,
        "memory": memory and _gigabytes(source, place.beside(memory), "b"),
    }
    job["pbs"] = {name: header.take(name) for name in ("queue", "account", "place")}
    job["pbs"]["select"] = None if len(chunks) > 1 else ":".join(map("=".join, chunk.items())) or None
    job["retry"] = None if source.text(header.take("rerun")) == "n" else _REQUEUED
    for item in filter(None, (source.text(header.take("variables")) or "").split(",")):
        name, equals, value = item.strip().partition("=")
        job["env"][name] = value if equals else os.environ.get(name, "")


def _add_array(header: _Header, job: Draft, system: str) -> None:
    if (place := header.take("array")) is None:
        return
    spans, _, most = str(place.value).partition("%")
    found = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d*))?)?", span) for span in spans.split(",")]
    ranges = [range(int(one[1]), int(one[2] or one[1]) + 1, int(one[3] or 1)) for one in found if one]
    if not all(found) or not all(ranges) or sum(map(len, ranges)) > _MOST_ELEMENTS or not (most or "1").isdecimal():
        header.source.error(place, f"is {place.value!r}. Write up to {_MOST_ELEMENTS:,} indexes as in `0-15:4,20%2`.")
        return
    indexes = sorted({index for one in ranges for index in one})
    job["env"][_INDEX[system]] = indexes[0]
    if system == "slurm":
        of_array = {"COUNT": len(indexes), "MIN": indexes[0], "MAX": indexes[-1], "STEP": ranges[0].step}
        job["env"] |= {f"SLURM_ARRAY_TASK_{name}": value for name, value in of_array.items()}
    if len(indexes) > 1 and not _is_overridden(header.source, f"env.{_INDEX[system]}"):
        sweep = f"env.{_INDEX[system]}={','.join(map(str, indexes))}"
        header.source.report.array = Array(sweep, int(most or 0) or None)


def _time_limit(header: _Header, name: str, read: Callable[[str], float | None]) -> Node | None:
    place = header.peek(name)
    seconds = read(str(place.value)) if place else None
    if place and (seconds or _is_overridden(header.source, "timeout")):
        header.take(name)
    elif place and not re.fullmatch(r"[0:-]+|-1|infinite|unlimited", str(place.value), re.IGNORECASE):
        header.source.error(place, f"is {place.value!r}. Write a time such as `01:30:00`.")
    return place.beside(f"{seconds:.0f}s") if place and seconds else None


def _gigabytes(source: Source, place: Node, default_unit: str) -> Node | None:
    found = re.fullmatch(r"(\d+)([kmgt]?)(b?)", str(place.value).lower())
    if found is None:
        source.error(place, f"is {place.value!r}. Write a size such as `64G`.")
        return None
    return place.beside(f"{int(found[1]) * 1024.0 ** ('bkmgt'.index(found[2] or found[3] or default_unit) - 3):.10f}")


def _is_overridden(source: Source, key: str) -> bool:
    return any(re.match(rf"[+~]*{re.escape(key)}[.=]", override) for override in source.overrides)
