"""Writes jobs as a tidy native file: no defaults, short forms, units and script blocks."""

from collections.abc import Sequence
from typing import Any

import yaml

from farcast.formats.shapes import fields_of, is_struct, shape_of
from farcast.formats.tree import Node
from farcast.model.job import Job
from farcast.model.pipeline import Pipeline, StepKeys
from farcast.model.resources import Gpus

_WIDTH = 100


def native_text(jobs: Sequence[Job]) -> str:
    """Writes a file that reads back as `jobs`, wherever it is saved."""
    data = [tidy_job(job) for job in jobs]
    return _dump(data[0] if len(data) == 1 else data)


def pipeline_text(pipeline: Pipeline) -> str:
    """Spells out each step's keys, so that the file needs no defaults."""
    steps = {}
    for step in pipeline.steps:
        keys = StepKeys(needs=step.needs, reuse=step.reuse, sweep=step.sweep, parallel=step.parallel)
        steps[step.name] = _non_defaults(keys) | tidy_job(step.job)
    return _dump({"name": pipeline.name, "steps": steps})


def _dump(data: object) -> str:
    return "# format: farcast\n" + yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def tidy_job(job: Job) -> dict[str, Any]:
    """Returns the smallest plain data that reads back as this job."""
    data = _non_defaults(job)
    # An absent `workdir` is the file's folder.
    return {key: data.get(key) for key in fields_of(Job) if key in data or key == "workdir"}


def tidy(value: Any, annotation: Any) -> Any:
    """Returns a value as plain data without defaults, and with short forms and units."""
    shape = shape_of(annotation)
    if value is None or shape.kind is Any:
        return value
    if is_struct(shape.kind):
        return _shortened(value, _non_defaults(value))
    if shape.kind is tuple:
        return [tidy(item, shape.arguments[0]) for item in value]
    if shape.kind is dict:
        return {key: tidy(item, shape.arguments[1]) for key, item in value.items()}
    if shape.rules.get("unit") == "size":
        return f"{_whole(value * 1024)}MB" if value < 1 else f"{_whole(value)}GB"
    if shape.rules.get("unit") == "duration":
        for unit, seconds in ("h", 3600), ("m", 60):
            if value and not value % seconds:
                return f"{_whole(value / seconds)}{unit}"
        return f"{_whole(value)}s" if value else 0
    return value


def _non_defaults(struct: Any) -> dict[str, Any]:
    kind: Any = type(struct)
    return {
        key: tidy(getattr(struct, field.attribute), field.annotation)
        for key, field in fields_of(kind).items()
        if getattr(struct, field.attribute) != field.default
    }


def _shortened(struct: Any, data: dict[str, Any]) -> Any:
    if isinstance(struct, Gpus):
        if data.keys() == {"count"}:
            return struct.count
        if data.keys() == {"names", "count"} and len(struct.names) == 1 and not struct.names[0][0].isdigit():
            return f"{struct.names[0]}:{struct.count}"
    short_form = getattr(struct, "short_form", None)
    return data[short_form] if short_form and data.keys() == {short_form} else data


def _whole(number: float) -> float:
    return int(number) if number == int(number) else number


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    style: str | None
    if not text.replace("\n", "").isprintable():
        style = '"'
    elif "\n" in text:
        style = "|"
    else:
        misread = Node(text, plain=True).to_data() != text or not text[:1].isascii()
        style = "'" if misread else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    short = all(isinstance(item, str | int) for item in items) and len(line := str(items)) < _WIDTH and "\\" not in line
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=short)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)
