"""Decodes a tree into the types that annotations name, and reports every mismatch with its place."""

import functools
import re
from collections.abc import Callable
from typing import Any, Literal

from farcast.formats.shapes import Shape, fields_of, is_struct, shape_of
from farcast.formats.tree import Node, Report
from farcast.model.errors import suggest
from farcast.model.names import WELL_KNOWN_CLOUDS, cloud_name, gpu_name
from farcast.model.units import parse_duration, parse_size

INVALID: Any = object()
"""Stands for a value whose problem has been reported."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FOREIGN_KEYS = {
    "accelerators": "gpus",
    "command": "run",
    "commands": "run",
    "container": "image",
    "disk_size": "disk",
    "environment": "env",
    "file_mounts": "inputs",
    "ram": "memory",
    "script": "run",
    "time_limit": "timeout",
    "use_spot": "spot",
}
"""Other launchers' keys with Farcast's, for suggestions that no similar spelling would give."""


class Decoder:
    def __init__(self, report: Report, *, strict: bool = True) -> None:
        """Without `strict`, an unknown key is only a warning, as suits another tool's file."""
        self._report = report
        self._unknown = report.error if strict else report.warn

    def value(self, node: Node, annotation: Any, key: str = "") -> Any:
        """Returns `node` as the annotated type, or INVALID. `key` is its dotted name in messages."""
        shape, key = shape_of(annotation), node.origin or key
        if shape.optional and node.is_null:
            return None
        if shape.kind is Any:
            return node.to_data()
        if is_struct(shape.kind):
            return self._struct(node, shape.kind, key)
        if shape.kind is tuple:
            return self._list(node, shape.arguments[0], key)
        if shape.kind is dict:
            return self._mapping(node, shape, key)
        return self._scalar(node, shape, key)

    def _struct(self, node: Node, struct: Any, key: str) -> Any:
        given = self._long_form(node, struct, key)
        if given is None:
            return INVALID
        fields = fields_of(struct)
        values = {}
        for name, child in given.items():
            field = fields.get(name)
            if field is None:
                place = node.key_node(name) if isinstance(node.value, dict) and name in node.value else node
                advice = "" if self._report.crowded else _advice(name, struct)
                self._unknown(place, _join(key, name), f"unknown key `{_join(key, name)}`.{advice}")
            elif not child.is_null or (field.required and child.value):
                values[field.attribute] = self.value(child, field.annotation, _join(key, name))
        for name, field in fields.items():
            if field.required and field.attribute not in values:
                self._report.error(node, _join(key, name), f"`{_join(key, name)}` is missing. Add it.")
                values[field.attribute] = INVALID
        return self.build(struct, values)

    def build(self, struct: Any, values: dict[str, Any]) -> Any:
        return INVALID if any(value is INVALID for value in values.values()) else struct(**values)

    def _long_form(self, node: Node, struct: Any, key: str) -> dict[str, Node] | None:
        """Returns a struct's keys with any short form expanded, or None after reporting a mismatch."""
        if isinstance(node.value, dict):
            base = self._long_form(node.base, struct, key) if node.base else {}
            return None if base is None else base | node.value
        short_form = getattr(struct, "short_form", None)
        if short_form == "gpus":
            return _gpus_long_form(node)
        if short_form and isinstance(node.value, str):
            return {short_form: node}
        self._mismatch(node, key, f"a mapping with keys such as `{'`, `'.join(list(fields_of(struct))[:3])}`")
        return None

    def _list(self, node: Node, item: Any, key: str) -> Any:
        kind = shape_of(item).kind
        if isinstance(node.value, dict) and not (is_struct(kind) or kind is dict):
            return self._mismatch(node, key, "a list")
        if isinstance(node.value, list):
            items = tuple(self.value(child, item, f"{key}.{index}") for index, child in enumerate(node.value))
        else:
            items = (self.value(node, item, key),)
        return INVALID if any(value is INVALID for value in items) else items

    def _mapping(self, node: Node, shape: Shape, key: str) -> Any:
        if not isinstance(node.value, dict) or node.base:
            return self._mismatch(node.base or node, key, "a mapping, with one `name: value` on each line")
        name_type, value_type = shape.arguments
        pairs = [
            (
                self.value(node.key_node(name).beside(name), name_type, _join(key, name)),
                self.value(child, value_type, _join(key, name)),
            )
            for name, child in node.value.items()
            if not (child.is_removal and is_struct(shape_of(value_type).kind))
        ]
        return INVALID if any(part is INVALID for pair in pairs for part in pair) else dict(pairs)

    def _scalar(self, node: Node, shape: Shape, key: str) -> Any:
        text = node.value if node.typed is None else node.typed
        if not isinstance(text, str):
            hint = " (put it in quotes if it is text)" if shape.kind is str else ""
            return self._mismatch(node, key, "a single value" + hint)
        if "\0" in text:
            self._report.error(node, key, "a value cannot hold a NUL character. Remove the `\\0`.")
            return INVALID
        try:
            value = _check_rules(_converter(shape)(text), shape.rules)
        except ValueError as expected:
            advice = suggest(text, map(str, shape.arguments)) if shape.kind is Literal else ""
            return self._mismatch(node.beside(text), key, str(expected), advice)
        unusual = shape.rules.get("spelling") == "cloud" and value not in WELL_KNOWN_CLOUDS
        if unusual and not self._report.crowded and (advice := suggest(value, WELL_KNOWN_CLOUDS)):
            self._report.warn(node, key, f"`{key}` names the unknown cloud `{value}`.{advice}")
        return value

    def _mismatch(self, node: Node, key: str, expected: str, advice: str = "") -> Any:
        if isinstance(node.value, str):
            shown = node.value if len(node.value) <= 60 else node.value[:57] + "..."
            found = f"`{shown if shown.isprintable() else repr(shown)[1:-1]}`" if shown else "nothing"
        else:
            found = "a list" if isinstance(node.value, list) else "a mapping"
        subject = f"`{key}`" if key else "this file"
        self._report.error(node, key, f"{subject} must be {expected}, not {found}.{advice}")
        return INVALID


def _converter(shape: Shape) -> Callable[[str], Any]:
    if shape.kind is Literal:
        return lambda text: _choice(text, shape.arguments)
    if "spelling" in shape.rules:
        return gpu_name if shape.rules["spelling"] == "gpu" else cloud_name
    return _CONVERTERS[shape.rules.get("unit") or shape.kind]


def _check_rules(value: Any, rules: dict[str, Any]) -> Any:
    if "pattern" in rules and not _matcher(rules["pattern"])(value):
        raise ValueError(rules["expected"])
    if "gt" in rules and value <= rules["gt"]:
        raise ValueError(f"more than {rules['gt']}")
    if "ge" in rules and value < rules["ge"]:
        raise ValueError(f"at least {rules['ge']}")
    if "le" in rules and value > rules["le"]:
        raise ValueError(f"at most {rules['le']:,}")
    return value


@functools.cache
def _matcher(pattern: str) -> Callable[[str], object]:
    # JSON Schema's `$` is the very end; Python's also matches before a last newline.
    return re.compile(re.sub(r"\$$", r"\\Z", pattern)).search


def _choice(text: str, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        if str(choice).lower() == text.strip().lower():
            return choice
    raise ValueError("one of " + ", ".join(f"`{choice}`" for choice in choices))


def _integer(text: str) -> int:
    match = re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0*)?\s*", text)
    if not match:
        raise ValueError("a whole number")
    return int(match[1])


def _number(text: str) -> float:
    if not re.fullmatch(r"\s*[-+]?([0-9]{1,15}(\.[0-9]*)?|\.[0-9]+)(e-[0-9]{1,2})?\s*", text):
        raise ValueError("a number")
    return int(float(text)) if float(text).is_integer() else float(text)


def _boolean(text: str) -> bool:
    if text.strip().lower() not in _BOOLEANS:
        raise ValueError("`true` or `false`")
    return _BOOLEANS[text.strip().lower()]


_CONVERTERS: dict[object, Callable[[str], Any]] = {
    "size": lambda text: parse_size(" ".join(text.split())),
    "duration": parse_duration,
    "minimum": lambda text: _number(text.strip().removesuffix("+")),
    str: str,
    int: _integer,
    float: _number,
    bool: _boolean,
}


def _gpus_long_form(node: Node) -> dict[str, Node]:
    """Expands `8`, `H100`, `H100:8`, `8xH100`, `H100,A100:8`, or a list whose items agree on the count."""
    if isinstance(node.value, list):
        items = [_gpus_long_form(item) if isinstance(item.value, str) else {} for item in node.value]
        counts = {str(item["count"].value).strip() if "count" in item else "1" for item in items}
        if len(counts) != 1 or not all("names" in item for item in items):
            return {"names": node}
        names = [name for item in items for name in item["names"].value if isinstance(name, Node)]
        return items[0] | {"names": node.beside(names)}
    text = str(node.value).strip()
    if text.lower() in ("none", "false", "no", "off"):
        return {"count": node.beside("0")}
    if re.fullmatch(r"[-+]?[0-9.]+\+?", text) or text.lower() in _BOOLEANS:
        return {"count": node.beside(text.removesuffix("+"))}
    text = re.sub(r"^([0-9]+) ?[xX\u00d7] ?([A-Za-z].*)", r"\2:\1", text)
    text = re.sub(r"(?<=[0-9]) ?[x\u00d7] ?([0-9]+)$", r":\1", text)
    name, colon, count = text.partition(":")
    names = [node.beside(part.strip()) for part in name.split(",")]
    return {"names": node.beside(names)} | ({"count": node.beside(count.removesuffix("+"))} if colon else {})


def _advice(name: str, struct: Any) -> str:
    fields = fields_of(struct)
    if _FOREIGN_KEYS.get(name) in fields:
        return f" Did you mean `{_FOREIGN_KEYS[name]}`?"
    if near := suggest(name, fields):
        return near
    for parent, field in fields.items():
        inner = shape_of(field.annotation).kind
        if is_struct(inner) and (near := suggest(name, fields_of(inner))):
            return near.replace("`", f"`{parent}.", 1)
    if len(fields) > 25:
        return " Remove it; `farcast schema` lists the keys."
    return f" The keys here are {', '.join(fields)}."


def _join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
