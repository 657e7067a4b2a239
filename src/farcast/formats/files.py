"""Finds a job file, parses it and hands it to its format's reader."""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from farcast import plugins
from farcast.formats import native
from farcast.formats.detect import BATCH_SCRIPT, GROUP, NATIVE, WISP_SECRET, declared_format, detect, is_batch_script
from farcast.formats.document import only_document, parse_all, warn_of_folded_script
from farcast.formats.environments import places_in
from farcast.formats.overrides import apply_overrides, with_value
from farcast.formats.text import read_text
from farcast.formats.tree import Node, Report, in_file_order, tree_of
from farcast.model.errors import suggest
from farcast.model.reading import Diagnostic, Reading

NATIVE_NAMES = ("farcast.yaml", "farcast.yml")
_OTHER_NAMES = ("wisp.yaml", "wisp.yml", ".dstack.yml", ".dstack.yaml", "sky.yaml")
_TASKS = "---"
"""The key under which the documents of a SkyPilot file are passed on."""
_MAY_BE_WISP = r"(?m)^(project: *(#.*)?$|project: *\{|io:| +script:)"
_RAY_TEMPLATE = r"(?m)^(base_image|cloud_id|cloud|post_build_cmds):(?s:.*)\{\{ *env[\[.]"


def find_job_file(folder: str) -> str | None:
    return _first_file(folder, NATIVE_NAMES)


def read_job_file(
    path: str,
    overrides: Sequence[str] = (),
    *,
    format: str | None = None,
    script: str | None = None,
    launching: bool = False,
    smoke: bool = False,
) -> Reading:
    """Reads a job file of any format, or the one in a folder. Problems are returned, never raised.

    `script` replaces the job's `run`, and with it a folder needs no job file. With `launching`, a path that is missing
    on this machine is an error instead of a warning. With `smoke`, each test of a suite is its smoke test.
    """
    report = Report(launching=launching)
    if format and format not in plugins.own_names(GROUP) and format not in (names := plugins.names(GROUP)):
        advice = suggest(format, names) or f" The formats are {', '.join(names)}."
        report.error(None, None, f"there is no format called `{format}`.{advice}")
        return _reading(path, None, [], "", report)
    file: str | None = path
    if os.path.isdir(path):
        file = find_job_file(path) or (_first_file(path, _OTHER_NAMES) if script is None else None)
    if file is None and script is None:
        report.error(None, None, "no farcast.yaml in this folder. Write one with `farcast init`, or give `-- COMMAND`.")
        return _reading(path, None, [], "", report)
    if file is None:
        return _reading(path, NATIVE, _native_trees(Node({}), overrides, script, report), os.path.abspath(path), report)
    root, format = _parse(file, format, report)
    folder = os.path.dirname(os.path.abspath(file))
    if root is None or format is None:
        trees = []
    elif format == NATIVE:
        trees = _native_trees(root, overrides, script, report)
    elif format == BATCH_SCRIPT:  # It has no keys of its own, so its overrides are native ones.
        (tree,) = _translate(format, root, folder, overrides, script, report)
        named = tree if tree.get("name") else with_value(tree, ["name"], Node(os.path.basename(file)), report)
        trees = _native_trees(named, overrides, None, report)
    elif tasks := root.get(_TASKS):
        trees = _chain_trees(root, tasks, folder, overrides, script, report)
    else:
        trees = _translate(format, root, folder, overrides, script, report)
    return _reading(file, format, trees, folder, report, smoke=smoke)


def read_job_data(
    data: object, folder: str, overrides: Sequence[str] = (), *, launching: bool = False, is_step: bool = False
) -> Reading:
    """Reads a native job, or a list of them, from plain data as a program builds it."""
    report = Report(launching=launching)
    trees = _native_trees(tree_of(data), overrides, None, report)
    return _reading("job", NATIVE, trees, folder, report, is_step=is_step)


def _first_file(folder: str, names: Sequence[str]) -> str | None:
    paths = (os.path.normpath(os.path.join(folder, name)) for name in names)
    return next((path for path in paths if os.path.isfile(path)), None)


def _parse(file: str, format: str | None, report: Report) -> tuple[Node | None, str | None]:
    """Returns the file's tree and its format. Either is None if an error has been reported in its place."""
    text = read_text(file, report)
    if text is None:
        return None, format
    format = format or declared_format(text)
    if format == BATCH_SCRIPT or (not format and is_batch_script(file, text)):
        return Node(text, 1, 1), BATCH_SCRIPT
    if not format and "{{" in text and re.search(_RAY_TEMPLATE, text[:20_000]):
        report.error(None, None, "this is a template that a Ray suite names. Give the suite, which is a list of tests.")
        return None, "ray-suite"
    wisp = format == "wisp" or (not format and "{{" in text and re.search(_MAY_BE_WISP, text))
    documents = parse_all(text, report, as_text=WISP_SECRET if wisp else None)
    if documents is None:
        return None, format
    if len(documents) > 1 and isinstance(heading := documents[0].value, dict):
        # SkyPilot names a chain of tasks in a document of its own.
        named = heading.keys() <= {"name", "execution"} and format in (None, "skypilot")
        tasks = documents[1:] if named else documents
        if named and len(tasks) == 1:
            return documents[0].without("execution").merged(tasks[0]), "skypilot"
        if named or (format or detect(tasks[1], file, Report())) == "skypilot":
            return (documents[0] if named else Node({})).merged(Node({_TASKS: Node(tasks)})), "skypilot"
    if (root := only_document(documents, report)) is None:
        return None, format
    for key in ("setup", "run"):
        warn_of_folded_script(root, key, text, report)
    return root, format or detect(root, file, report)


def _native_trees(root: Node, overrides: Sequence[str], script: str | None, report: Report) -> list[Node]:
    """Returns a tree for each job of a native file, with the overrides and the command applied."""
    trees = []
    for tree in root.value if isinstance(root.value, list) and root.value else [root]:
        if isinstance(tree.value, dict):
            tree = apply_overrides(tree, overrides, report)
            assert isinstance(tree.value, dict)
            if "steps" in tree.value and tree.value["steps"].is_removal:
                tree = tree.without("steps")
            if script is not None and tree.get("steps"):
                report.error(None, "steps", "a pipeline has no one `run` to replace. Give `steps.NAME.run=COMMAND`.")
            elif script is not None:
                tree = with_value(tree, ["run"], Node(script), report)
        trees.append(tree)
    return trees


def _chain_trees(
    heading: Node, tasks: Node, folder: str, overrides: Sequence[str], script: str | None, report: Report
) -> list[Node]:
    """Reads a SkyPilot file with several tasks. Overrides apply to each of them."""
    from farcast.formats import pipelines

    assert isinstance(tasks.value, list)
    if (execution := heading.get("execution")) and execution.value != "serial":
        message = "this is a SkyPilot job group, whose tasks reach each other by name. Farcast runs only `serial` ones."
        report.error(execution, "execution", message)
        return []
    jobs = [job for task in tasks.value for job in _translate("skypilot", task, folder, overrides, None, report)]
    return _native_trees(pipelines.chain(heading.get("name"), jobs), (), script, report) if jobs else []


def _translate(
    format: str, root: Node, folder: str, overrides: Sequence[str], script: str | None, report: Report
) -> list[Node]:
    """Has the format's reader turn the file into native trees."""
    from farcast.formats.source import Source

    source = Source(root, folder, overrides, script, report)
    drafts = plugins.load(GROUP, format).translate(source)
    source.warn_of_unknown_keys()
    for draft in drafts:
        draft["secrets"] = list(source.secrets.values())
        if draft.get("run") is None:
            # Its reader has said so in the file's own words.
            assert report.errors
            draft["run"] = "false"
    return [tree_of(draft) for draft in drafts]


def _reading(
    file: str,
    format: str | None,
    trees: list[Node],
    folder: str,
    report: Report,
    *,
    smoke: bool = False,
    is_step: bool = False,
) -> Reading:
    name, pipeline = "".join(filter(str.isprintable, os.path.basename(folder)))[:200] or "job", None
    if len(trees) == 1 and isinstance(trees[0].value, dict) and "steps" in trees[0].value:
        from farcast.formats import pipelines

        pipeline = pipelines.read(trees[0], file, folder, name, report)
        jobs = [step.job for step in pipeline.steps] if pipeline else []
    else:
        jobs = [job for tree in trees for job in native.read(tree, folder, report, smoke=smoke, is_step=is_step)]
    return Reading(
        file=file,
        format=format,
        jobs=() if report.errors else tuple(job if job.name else replace(job, name=name) for job in jobs),
        errors=_safe_to_show(report.errors, report),
        warnings=_safe_to_show(report.warnings, report),
        secret_values=report.secret_values,
        array=report.array,
        pipeline=pipeline,
        places=places_in(trees[0], os.path.basename(file)) if len(trees) == 1 else {},  # A suite has none.
    )


def _safe_to_show(diagnostics: list[Diagnostic], report: Report) -> tuple[Diagnostic, ...]:
    """Masks secrets and escapes control characters in the messages, which quote the file."""
    shown = []
    for diagnostic in diagnostics:
        message = diagnostic.message
        for value in report.secret_values.values():
            message = message.replace(value, "***") if len(value) > 3 else message
        if not message.isprintable():
            message = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message)
        shown.append(replace(diagnostic, message=message))
    return in_file_order(shown)
