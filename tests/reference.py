"""Writes the manual's reference from the code: the commands, and the job file's keys. `scripts/reference` runs this."""

import inspect
import re
from typing import Any, Literal

import click

from farcast.cli.main import COMMANDS, farcast
from farcast.formats.shapes import fields_of, is_struct, shape_of
from farcast.formats.writer import tidy
from farcast.model.job import Job
from farcast.model.pipeline import StepKeys
from lab import CHECKOUT

_GENERATED = re.compile(r"(?ms)^(<!-- scripts/reference: (.+?) -->\n).*?^(?=<!-- end -->$)")
_ALIKE = {"resources.any_of.N", "ray.head.resources", "ray.workers.N.resources"}
"""Sections that the manual describes in words, as having the keys of another."""
_KINDS = {str: "text", int: "integer", float: "number", bool: "boolean", tuple: "list", dict: "mapping", Any: "any"}
PAGES = ("docs/commands.md", "docs/job-file.md")


def regenerated(text):
    """The page, with what stands between its markers written anew. A marker names `commands`, or top-level keys."""
    return _GENERATED.sub(lambda found: f"{found[1]}\n{_section(found[2])}\n\n", text)


def keys_of(struct, prefix=""):
    for key, field in fields_of(struct).items():
        yield prefix + key, field
        shape, path = shape_of(field.annotation), prefix + key
        if shape.kind in (dict, tuple):
            inner = shape.arguments[shape.kind is dict]
            shape, path = shape_of(inner), path + (".PATH" if shape.kind is dict else ".N")
        if is_struct(shape.kind) and path not in _ALIKE:
            yield from keys_of(shape.kind, path + ".")


def _section(subject):
    return _commands() if subject == "commands" else _keys(subject.split())


def _keys(tops):
    keys = [*keys_of(Job), *keys_of(StepKeys)]
    rows = [
        (f"`{key}`", _value(shape := shape_of(field.annotation)), _default(field), shape.rules["description"])
        for top in tops
        for key, field in keys
        if key.partition(".")[0] == top
    ]
    return _table(("Key", "Value", "Default", "Meaning"), rows)


def _value(shape):
    if shape.kind is Literal:
        return ", ".join(f"`{word}`" for word in shape.arguments)
    if is_struct(shape.kind):
        if (short := getattr(shape.kind, "short_form", None)) is None:
            return "mapping"
        return (
            "text" if short == "gpus" else _value(shape_of(fields_of(shape.kind)[short].annotation))
        ) + " or mapping"
    if shape.kind is tuple and (item := shape_of(shape.arguments[0])).kind is Literal:
        return f"list of {_value(item)}"
    return unit if (unit := shape.rules.get("unit")) in ("size", "duration") else _KINDS[shape.kind]


def _default(field):
    if field.required:
        return "required"
    value = tidy(field.default, field.annotation)
    if value is None or value in ([], {}):
        return ""
    if isinstance(value, list):
        return f"`[{', '.join(value)}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _commands():
    top = click.Context(farcast, info_name="farcast")
    rows = [(title, ", ".join(f"[`{name}`](#{name})" for name in names)) for title, names in COMMANDS.items()]
    parts = [_table(("For", "Commands"), rows)]
    for title, names in COMMANDS.items():
        parts.append(f"## {title}")
        for name in names:
            parts += [f"### {name}", *_command(farcast.get_command(top, name), name, top)]
    return "\n\n".join(parts)


def _command(command, name, parent):
    context = click.Context(command, info_name=name, parent=parent)
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f"```text\n{usage}\n```"
    yield inspect.cleandoc(command.help).replace("\b\n", "")
    options = [one for one in command.params if isinstance(one, click.Option) and not one.hidden]
    if rows := [(f"`{option.get_help_record(context)[0]}`", _meaning(option)) for option in options]:
        yield _table(("Option", "Meaning"), rows)
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from _command(inner, inner_name, context)


def _meaning(option):
    notes = [option.help, "Required." if option.required else None]
    return " ".join(filter(None, [*notes, f"Default: `{option.default}`." if option.show_default else None]))


def _table(titles, rows):
    escaped = ([cell.replace("|", "\\|") for cell in row] for row in (titles, *rows))
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in escaped]
    return "\n".join([lines[0], "|" + "---|" * len(titles), *lines[1:]])


if __name__ == "__main__":
    for page in PAGES:
        (CHECKOUT / page).write_text(regenerated((CHECKOUT / page).read_text()))
