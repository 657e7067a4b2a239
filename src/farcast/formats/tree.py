"""A parsed file as a tree of values that know their line and column, and the report of its problems."""

import os
from collections.abc import Callable
from typing import Any

from farcast.model.reading import Array, Diagnostic

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


class Node:
    """A scalar (its text), a list or a mapping. No scalar is converted until its reader says what it expects."""

    __slots__ = ("base", "column", "keys", "line", "origin", "plain", "typed", "value", "via")

    def __init__(
        self,
        value: "str | list[Node] | dict[str, Node]",
        line: int | None = None,
        column: int | None = None,
        *,
        plain: bool = False,
    ) -> None:
        self.value = value
        self.line = line
        self.column = column
        self.plain = plain
        """A scalar written without quotes."""
        self.keys: dict[str, Node] | None = None
        """For a mapping, the places of its keys."""
        self.typed: str | None = None
        """The text of an override that was parsed as a list or mapping. It is used if the key takes a string."""
        self.base: Node | None = None
        """The short form that an override has added keys to, as `H100:8` is for `resources.gpus.vram=80`."""
        self.origin: str | None = None
        """The dotted key that another tool's file has this value under, for messages."""
        self.via: tuple[str, Node] | None = None
        """For a value from a companion file: that file's name, and where the job file names it."""

    @property
    def is_null(self) -> bool:
        return self.plain and isinstance(self.value, str) and self.value in _NULLS

    @property
    def is_removal(self) -> bool:
        """Whether this is a `null` from an override, which takes an entry out of a mapping."""
        return self.is_null and self.line is None and self.value != ""

    def get(self, key: str) -> "Node | None":
        """The value under `key`, unless this is no mapping or the value is missing or null."""
        found = self.value.get(key) if isinstance(self.value, dict) else None
        return None if found is None or found.is_null else found

    def children(self) -> "list[Node]":
        """The items of a list or the values of a mapping. A scalar has none."""
        if isinstance(self.value, str):
            return []
        return list(self.value.values()) if isinstance(self.value, dict) else self.value

    def as_list(self) -> "list[Node]":
        """The items of a list. Any other value counts as a list of itself."""
        return self.value if isinstance(self.value, list) else [self]

    def size(self) -> int:
        """The number of values in it, itself included."""
        return 1 + sum(child.size() for child in self.children())

    def key_node(self, key: str) -> "Node":
        """Where `key` of this mapping is written."""
        assert isinstance(self.value, dict)
        return (self.keys or {}).get(key) or self.value[key]

    def beside(self, value: "str | list[Node] | dict[str, Node]") -> "Node":
        """A new node with this one's place in the file, so that errors about `value` point there."""
        node = Node(value, self.line, self.column)
        node.origin, node.via = self.origin, self.via
        return node

    def holding(self, value: "str | list[Node] | dict[str, Node]") -> "Node":
        """A copy with another value. Unlike `beside`, it keeps the quoting, the keys' places and the short form."""
        node = self.beside(value)
        node.plain, node.keys, node.base = self.plain, self.keys, self.base
        return node

    def named(self, origin: str) -> "Node":
        """A copy whose messages call it by the dotted key `origin`."""
        node = self.holding(self.value)
        node.origin, node.typed = origin, self.typed
        return node

    def with_scalars(self, change: "Callable[[Node, str], Node]") -> "Node":
        """A copy in which each scalar is replaced by `change(node, text)`."""
        if isinstance(self.value, str):
            return change(self, self.value)
        if isinstance(self.value, list):
            changed = self.holding([item.with_scalars(change) for item in self.value])
        else:
            changed = self.holding({key: item.with_scalars(change) for key, item in self.value.items()})
        changed.typed = self.typed
        return changed

    def merged(self, other: "Node") -> "Node":
        """A copy with `other` merged in. Mappings are merged key by key, and any other value is replaced."""
        if not isinstance(self.value, dict) or not isinstance(other.value, dict):
            return other
        over = {key: self.value[key].merged(node) if key in self.value else node for key, node in other.value.items()}
        node = self.holding(self.value | over)
        node.keys = (self.keys or {}) | (other.keys or {})
        return node

    def without(self, *keys: str) -> "Node":
        if not isinstance(self.value, dict):
            return self
        return self.holding({key: node for key, node in self.value.items() if key not in keys})

    def to_data(self) -> Any:
        """Converts to plain data. Unquoted nulls, booleans and numbers get their type, and the rest stays text."""
        if isinstance(self.value, dict):
            return {key: node.to_data() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.to_data() for node in self.value]
        if not self.plain:
            return self.value
        if self.is_null:
            return None
        if self.value.lower() in ("true", "false"):
            return self.value.lower() == "true"
        for number in (int, float):
            try:
                if str(number(self.value)) == self.value.replace(".0e", "e") and self.value[-1].isdigit():
                    return number(self.value)
            except ValueError:
                continue
        return self.value


class Report:
    """Collects every problem of one file, so that the user sees them all at once."""

    def __init__(self, *, launching: bool = False) -> None:
        self.launching = launching
        """The job is about to run here, so what it needs from this machine has to exist."""
        self.errors: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []
        self.secret_values: dict[str, str] = {}
        self.array: Array | None = None
        self._duplicates: dict[Diagnostic, Diagnostic] = {}

    @property
    def crowded(self) -> bool:
        """Whether there are over 100 messages, after which a search for suggestions is not worth its time."""
        return len(self.errors) + len(self.warnings) > 100

    def error(self, node: Node | None, key: str | None, message: str) -> None:
        self.errors.append(_diagnostic(node, key, message))

    def warn(self, node: Node | None, key: str | None, message: str) -> None:
        self.warnings.append(_diagnostic(node, key, message))

    def duplicate(self, key: Node, earlier: Node) -> None:
        """Reports a repeated key as an error. `allow_duplicates` can later turn it into a warning."""
        name = str(key.value)
        self.error(key, name, f"duplicate key `{name}`, first given on line {earlier.line}. Keep one of them.")
        message = f"`{name}` is on line {earlier.line} and again on line {key.line}, which counts. Keep one of them."
        self._duplicates[self.errors[-1]] = _diagnostic(key, name, message)

    def allow_duplicates(self) -> None:
        """Turns repeated keys into warnings, for a format whose own tool takes the last of them."""
        self.errors = [error for error in self.errors if error not in self._duplicates]
        self.warnings += self._duplicates.values()
        self._duplicates = {}

    def missing_here(self, node: Node | None, key: str | None, message: str) -> None:
        """Reports something that this machine lacks and another may have. It is an error only at launch."""
        (self.error if self.launching else self.warn)(node, key, message)


def tree_of(data: object) -> Node:
    """A tree from plain data. Nodes in the data stay as they are, and so keep their places."""
    if isinstance(data, Node):
        return data
    if isinstance(data, dict):
        return Node({str(key): tree_of(value) for key, value in data.items()})
    if isinstance(data, list | tuple):
        return Node([tree_of(item) for item in data])
    if isinstance(data, str | os.PathLike):
        return Node(os.fsdecode(data))
    return Node("" if data is None else str(data), plain=True)


def in_file_order(diagnostics: list[Diagnostic]) -> tuple[Diagnostic, ...]:
    return tuple(sorted(dict.fromkeys(diagnostics), key=lambda found: (found.line or 0, found.column or 0)))


def _diagnostic(node: Node | None, key: str | None, message: str) -> Diagnostic:
    while node and node.via:
        file, referrer = node.via
        node, message = referrer, f"in {file}{f', line {node.line}' if node.line else ''}: {message}"
    return Diagnostic(node.line if node else None, node.column if node else None, key or None, message)
