"""A native file with `steps`. Its other keys are defaults for every step."""

import graphlib
import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from farcast.formats import native
from farcast.formats.decode import INVALID, Decoder
from farcast.formats.environments import places_in
from farcast.formats.shapes import fields_of
from farcast.formats.sweeps import split_sweep, sweep_overrides
from farcast.formats.tree import Node, Report
from farcast.model.errors import InputError, suggest
from farcast.model.fields import Label
from farcast.model.job import Job
from farcast.model.pipeline import MOST_STEPS, Pipeline, PipelineStep, StepKeys, step_part

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,63}")
_OWN_KEYS = tuple(fields_of(StepKeys))

Edges = dict[str, Node]
"""The steps that one step needs, each with the place that says so."""


def read(root: Node, file: str, folder: str, default_name: str, report: Report) -> Pipeline | None:
    """Returns the pipeline, or None after reporting what is wrong."""
    if (given := _steps_of(root, report)) is None:
        return None
    name = Decoder(report).value(root.get("name") or Node(default_name), Label, "name")
    defaults, steps, edges = root.without("steps", "name"), {}, {}
    for key, node in given.items():
        if step := _step(key, node, defaults, name, folder, report):
            steps[key] = replace(step, places=places_in(defaults.merged(node), os.path.basename(file)))
        edges[key] = _existing_needs(key, dict(_edges(defaults.merged(node))), given, report)
    # A mistake in the defaults has been reported once for each step.
    report.errors[:], report.warnings[:] = dict.fromkeys(report.errors), dict.fromkeys(report.warnings)
    order = _topological_order(edges, report)
    if report.errors:
        return None
    return Pipeline(name=name, file=file, steps=tuple(replace(steps[key], needs=tuple(edges[key])) for key in order))


def chain(name: Node | None, tasks: list[Node]) -> Node:
    """Returns the native file for jobs that run one after another."""
    steps: dict[str, Node] = {}
    for number, task in enumerate(tasks, 1):
        key = re.sub(r"[^A-Za-z0-9_.-]+", "-", str((task.get("name") or Node("")).value)).strip(".-")[:50]
        key = key if key and key not in steps else f"{key or 'task'}-{number}"
        needs = Node([Node(earlier) for earlier in list(steps)[-1:]])
        steps[key] = task.without("name").merged(Node({"needs": needs}))
    return Node({"steps": Node(steps)} | ({"name": name} if name else {}))


def _steps_of(root: Node, report: Report) -> dict[str, Node] | None:
    node = root.get("steps")
    if node is None or not isinstance(node.value, dict) or node.base or not node.value:
        message = "`steps` must be a mapping from each step's name to its keys, such as `train: {run: python fit.py}`."
        report.error(node or root.key_node("steps"), "steps", message)
        return None
    if len(node.value) > MOST_STEPS:
        message = f"this pipeline has {len(node.value):,} steps, and the most is {MOST_STEPS:,}. Use a `sweep` in one."
        report.error(node, "steps", message)
        return None
    steps = {}
    for key, step in node.value.items():
        if step.is_removal:
            continue
        if not _NAME.fullmatch(key):
            message = f"`{key[:70]}` cannot name a step. Use up to 64 letters, digits, `.`, `_` and `-`."
            report.error(node.key_node(key), "steps", message)
        steps[key] = step if isinstance(step.value, dict) else step.beside({} if step.is_null else {"run": step})
    return steps


def _step(name: str, node: Node, defaults: Node, pipeline: str, folder: str, report: Report) -> PipelineStep | None:
    tree, prefix = defaults.merged(node), f"steps.{name}"
    assert isinstance(tree.value, dict)
    tree.line, tree.column, tree.via = node.line, node.column, node.via
    own = {key: child for key, child in tree.value.items() if key in _OWN_KEYS}
    if (reuse := tree.get("reuse")) and reuse.plain and isinstance(switch := reuse.to_data(), bool):
        own["reuse"] = reuse.beside([reuse.beside(".")]) if switch else Node("", plain=True)
    keys = Decoder(report).value(tree.holding(own), StepKeys, prefix)
    for key in tree.value.keys() - fields_of(Job).keys() - own.keys():
        if advice := suggest(key, _OWN_KEYS):
            report.error(tree.key_node(key), f"{prefix}.{key}", f"unknown key `{key}`.{advice}")
            tree = tree.without(key)
    jobs = native.read(tree.without(*own), folder, report, is_step=True)
    if keys is INVALID or not jobs:
        return None
    try:
        if keys.sweep and not split_sweep(sweep_overrides(keys.sweep))[1]:
            raise InputError("nothing is swept. Give a key several values, as in `env.LR: [1e-3, 1e-4]`.")
    except InputError as error:
        report.error(tree.get("sweep"), f"{prefix}.sweep", str(error))
    if keys.parallel and not keys.sweep and node.get("parallel"):
        report.warn(node.get("parallel"), f"{prefix}.parallel", "`parallel` has no effect in a step without `sweep`.")
    return PipelineStep(
        name=name,
        job=replace(jobs[0], name=jobs[0].name or f"{pipeline}.{name}"[-200:]),
        reuse=keys.reuse,
        sweep=keys.sweep,
        parallel=keys.parallel,
        has_own_target=node.get("target") is not None,
        line=node.line,
    )


def _edges(step: Node) -> Iterator[tuple[str, Node]]:
    needs, inputs = step.get("needs") or Node([]), step.get("inputs") or Node({})
    for need in needs.as_list():
        if isinstance(need.value, str):
            yield need.value, need
    for given in inputs.value.values() if isinstance(inputs.value, dict) else ():
        source = given.get("from") or given.base or given
        if isinstance(source.value, str) and (part := step_part(source.value)) and part[0]:
            yield part[0], source


def _existing_needs(name: str, edges: Edges, steps: dict[str, Node], report: Report) -> Edges:
    for need in edges.keys() - steps.keys():
        advice = (not report.crowded and suggest(need, steps)) or f" The steps are {', '.join(list(steps)[:20])}."
        report.error(edges[need], f"steps.{name}", f"the step `{name}` needs `{need[:70]}`, which is no step.{advice}")
    return {need: place for need, place in edges.items() if need in steps}


def _topological_order(edges: dict[str, Edges], report: Report) -> list[str]:
    """Keeps the file's own order if that has each step after its needs."""
    position = {name: index for index, name in enumerate(edges)}
    if all(position[need] < position[name] for name, needs in edges.items() for need in needs):
        return list(edges)
    try:
        return list(graphlib.TopologicalSorter(edges).static_order())
    except graphlib.CycleError as error:
        circle: list[str] = error.args[1][::-1]
        shown = " needs ".join(f"`{name}`" for name in circle[:12]) + (" and so on" if len(circle) > 12 else "")
        message = f"the steps wait for each other in a circle: {shown}. Remove one of these needs."
        report.error(edges[circle[0]][circle[1]], f"steps.{circle[0]}", message)
        return []
