"""Applies `key=value` arguments to a parsed file, before its reader sees it."""

from collections.abc import Iterable

from farcast.formats.document import MAX_DEPTH, parse
from farcast.formats.tree import Node, Report


def apply_overrides(root: Node, overrides: Iterable[str], report: Report) -> Node:
    """Returns a changed copy of `root`. Dots join keys, `\\.` is a dot inside a key, and a number indexes a list."""
    for override in overrides:
        key, equals, text = override.partition("=")
        path = key_path(key)
        if not equals or not all(path) or len(path) > MAX_DEPTH:
            report.error(None, key, f"`{key}` is not an override. Write `key=value`, such as `env.LR=0.1`.")
        elif not _is_text(override):
            report.error(None, None, "an override is not UTF-8 text. Check your terminal's encoding.")
        else:
            root = with_value(root, path, override_value(text), report)
    return root


def key_path(key: str) -> list[str]:
    return [part.replace("\0", ".") for part in key.replace("\\.", "\0").split(".")]


def override_value(text: str) -> Node:
    """Keeps the text as it was typed. Only text that starts with `[` or `{` is parsed."""
    if text[:1] in ("[", "{"):
        attempt = Report()
        node = parse(text, attempt)
        if node is not None and not attempt.errors:
            _forget_places(node)
            node.typed = text
            return node
    return Node(text, plain=True)


def with_value(node: Node, path: list[str], value: Node, report: Report) -> Node:
    """Sets the value at `path` in a copy, so that other uses of an anchored value stay as they are."""
    if not path:
        return value
    step, rest = path[0], path[1:]
    if isinstance(node.value, list) and step.isascii() and step.isdigit():
        if len(step) > 9 or int(step) >= len(node.value):
            report.error(node, step, f"an override names item {step}, but this list has {len(node.value)}, from 0.")
            return node
        items = list(node.value)
        items[int(step)] = with_value(items[int(step)], rest, value, report)
        return node.beside(items)
    values = dict(node.value) if isinstance(node.value, dict) else {}
    values[step] = with_value(values.get(step) or Node("", plain=True), rest, value, report)
    changed = node.beside(values)
    changed.keys = node.keys
    changed.base = node.base if isinstance(node.value, dict) or node.is_null else node
    return changed


def _forget_places(node: Node) -> None:
    node.line = node.column = node.keys = None
    for child in node.children():
        _forget_places(child)


def _is_text(override: str) -> bool:
    try:
        override.encode()
    except UnicodeEncodeError:
        return False
    return "\0" not in override
