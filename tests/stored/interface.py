"""Prints, as JSON, the public interface of whichever Farcast is imported: a list of lines, each one promise.

An interface is compatible with an earlier one if it has all of that one's lines.
"""

import importlib
import inspect
import json
import re
import sys

import click
import msgspec

import farcast
from farcast.cli.main import COMMANDS
from farcast.cli.main import farcast as farcast_command

PLUGIN_MODULES = (
    *(f"formats.{name}" for name in ("source", "tree")),
    *(f"providers.{name}" for name in ("base", "boot", "rest")),
    *(f"schedulers.{name}" for name in ("base", "handover", "specs", "provisions", "settings", "checkup", "hosts")),
    *(f"transport.{name}" for name in ("channel", "local", "ssh", "session", "parallel")),
    *(f"model.{name}" for name in ("clouds", "errors", "events", "job", "launch", "resources", "submission")),
    *(f"runner.protocol.{name}" for name in ("files", "manifest")),
)
"""What the manual sends the author of a plugin to, and the types in those modules' signatures."""
ELSEWHERE = ("runner.errands.prefetch", "runner.outputs.undelivered", "model.status.Finding")


def of_function(name, function):
    """Each parameter by name, by position where it has one, and with its default. None may become required."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception that has no `__init__` of its own.
        return
    for position, one in enumerate(parameters):
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes an argument at {position}"
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY) and one.name != "self":
            yield f"{name} takes {one.name}="
        if one.kind is one.POSITIONAL_OR_KEYWORD and one.name != "self" and not name.startswith("schedulers."):
            yield f"{name} takes {one.name} at {position}"
        if isinstance(one.default, bool | int | float | str | None):
            yield f"{name} has the default {one.name}={one.default!r}"
    wrapper = function.__init__ if inspect.isclass(function) else function
    renamed = getattr(wrapper, "__globals__", {}).get("RELEASED_KEYWORDS", {})
    yield from (f"{name} takes {old}=" for old, new in renamed.items() if new in [one.name for one in parameters])
    required = [one for one in parameters if one.default is one.empty and "VAR" not in one.kind.name]
    yield from (f"{name} can be called with {count} arguments" for count in range(len(required), 12))


def of_class(name, kind, *, is_constructed):
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, BaseException))
    if is_constructed:
        yield from of_function(name, kind)
    if issubclass(kind, msgspec.Struct):
        yield from (f"{name} has the key {key}" for key in kind.__struct_encode_fields__)
    for attribute in dir(kind):
        if not attribute.startswith("_") or attribute in ("__enter__", "__exit__"):
            yield f"{name}.{attribute}"
            if inspect.isfunction(member := inspect.getattr_static(kind, attribute)):
                yield from of_function(f"{name}.{attribute}", member)
    abstract = getattr(kind, "__abstractmethods__", ())
    yield from (f"{name} has at most {count} abstract methods" for count in range(len(abstract), 12))


def of_object(name, thing):
    yield name
    if inspect.isclass(thing):
        yield from of_class(name, thing, is_constructed=not name.endswith("Handle"))
    elif inspect.isfunction(thing):
        yield from of_function(name, thing)


def of_command(name, command):
    yield name
    for position, one in enumerate(one for one in command.params if isinstance(one, click.Argument)):
        counts = (-1, 1) if one.nargs == -1 else (one.nargs,)  # What takes any number takes one.
        yield from (f"{name} takes {count} arguments at {position}" for count in counts)
        if not one.required:
            yield f"{name} needs no argument at {position}"
    for one in command.params:
        if isinstance(one, click.Option):
            yield from (f"{name} {flag}{'' if one.is_flag else ' VALUE'}" for flag in (*one.opts, *one.secondary_opts))
            yield from (f"{name} {one.opts[-1]} {choice}" for choice in getattr(one.type, "choices", ()))
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {inner_name}", inner)


def of_schema(name, schema, document, seen=()):
    """The keys and the values of enumerations that a JSON Schema has, whatever its types are called."""
    if reference := schema.get("$ref"):
        target = document
        for part in reference.split("/")[1:]:
            target = target[part]
        if reference not in seen:
            yield from of_schema(name, target, document, (*seen, reference))
    yield from (f"{name} may be {value!r}" for value in schema.get("enum", ()))
    for key, inner in schema.get("properties", {}).items():
        yield f"{name}.{key}"
        yield from of_schema(f"{name}.{key}", inner, document, seen)
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from of_schema(name, inner, document, seen)


def of_routes(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}")
            yield from (
                f"{route} takes {one['name']}" for one in operation.get("parameters", ()) if one["in"] != "path"
            )
            for part, described in (("body", operation.get("requestBody", {})), *operation["responses"].items()):
                for content in described.get("content", {}).values():
                    yield from of_schema(f"{route} {part}", content.get("schema", {}), document)


def of_api():
    for name in farcast.__all__:
        yield from of_object(name, getattr(farcast, name))
    with farcast.Client() as client:
        yield from of_function("Client.tender().tend", client.tender().tend)
    for name in (name for section in COMMANDS.values() for name in section):
        yield from of_command(f"farcast {name}", farcast_command.get_command(click.Context(farcast_command), name))
    yield from of_schema("job file", farcast.schema(), farcast.schema())


def of_plugin_interface(wanted):
    """`wanted` are the names to describe. Without them, they are those that the modules define."""
    if wanted is None:
        wanted = list(ELSEWHERE)
        for path in PLUGIN_MODULES:
            module = importlib.import_module(f"farcast.{path}")
            source = inspect.getsource(module)
            wanted += [
                f"{path}.{name}" for name in re.findall(r"(?m)^(?:def |class |)([A-Za-z]\w*)(?:\(|:| =)", source)
            ]
    for name in wanted:
        path, _, attribute = name.rpartition(".")
        if (thing := getattr(importlib.import_module(f"farcast.{path}"), attribute, None)) is not None:
            yield f"plugins import {name}"
            if getattr(thing, "__module__", "").startswith("farcast"):
                yield from of_object(name, thing)


if __name__ == "__main__":
    print(json.dumps([*of_api(), *of_plugin_interface(json.load(sys.stdin))]))
