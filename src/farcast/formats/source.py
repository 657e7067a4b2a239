"""What the reader of another tool's file works with.

A reader is a module with `translate(source) -> list[Draft]`. A draft is a native job as plain data, in which any value
may be a node of the file. The native reader then checks it, and its messages name the file's own lines and keys.
"""

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from farcast.formats.decode import INVALID, Decoder
from farcast.formats.document import parse
from farcast.formats.overrides import apply_overrides
from farcast.formats.paths import client_path
from farcast.formats.text import read_text
from farcast.formats.tree import Node, Report
from farcast.model.errors import suggest

Draft = dict[str, Any]

NOTHING_TO_RUN = "true"
"""The script of a file that describes only machines and their setup."""
ONE_REPLICA = "Farcast runs one replica of a service"


class Source:
    def __init__(self, root: Node, folder: str, overrides: Sequence[str], script: str | None, report: Report) -> None:
        self.root = root
        self.folder = folder
        """The file's folder."""
        self.overrides = overrides
        self.script = script
        """The command that replaces the file's own."""
        self.report = report
        self.secrets: dict[str, Node] = {}
        self._decoder = Decoder(report, strict=False)
        self._sections: list[Section] = []

    def overridden(self) -> Node:
        return apply_overrides(self.root, self.overrides, self.report) if self.is_mapping(self.root) else Node({})

    def section(self, node: Node | None) -> "Section":
        """Wraps a mapping. Each key that the reader never asks for gets a warning at the end."""
        self._sections.append(section := Section(node if node and self.is_mapping(node) else None, self))
        return section

    def warn_of_unknown_keys(self) -> None:
        for section in self._sections:
            section.warn_of_unknown_keys()

    def read(self, node: Node | None, annotation: Any) -> Any:
        """Decodes a value. Returns None if there is none, or after reporting what is wrong with it."""
        value = INVALID if node is None or node.is_null else self._decoder.value(node, annotation)
        return None if value is INVALID else value

    def text(self, node: Node | None) -> str | None:
        text: str | None = self.read(node, str)
        return text

    def is_mapping(self, node: Node) -> bool:
        if isinstance(node.value, dict) and not node.base:
            return True
        self.error(
            node.base.named(node.origin or "") if node.base else node, "must be a mapping of `key: value` lines."
        )
        return False

    def entries(self, node: Node | None) -> dict[str, Node]:
        """A mapping's values by key, null ones included. No key gets a warning."""
        if node is None or not self.is_mapping(node):
            return {}
        assert isinstance(node.value, dict)
        return {key: child.named(dotted(node, key)) for key, child in node.value.items()}

    def entries_or_value(self, node: Node | None) -> dict[str, Node]:
        """As `entries`, but a value that is no mapping is returned under the empty key."""
        return {"": node} if node and not isinstance(node.value, dict) else self.entries(node)

    def items(self, node: Node | None) -> list[Node]:
        """A list's items that are not null. A lone value is one item, and so are the keys that overrides added."""
        if node and node.base:
            return [*self.items(node.base.named(node.origin or "")), node.beside(node.value)]
        if node is None or not isinstance(node.value, list):
            return [node] if node else []
        return [item.named(dotted(node, str(index))) for index, item in enumerate(node.value) if not item.is_null]

    def from_here(self, node: Node | None) -> Node | None:
        """Resolves a path that the other tool takes from the current folder, not from the file's."""
        path = self.text(node)
        return node.beside(client_path(path, os.getcwd())) if node and path else None

    def words(self, node: Node) -> list[Node]:
        """Splits command-line options that the other tool would paste into a shell line."""
        try:
            return [node.beside(word) for word in shlex.split(self.text(node) or "")]
        except ValueError:
            self.error(node, "has a quote that is never closed. Close it.")
            return []

    def minutes(self, node: Node | None) -> Node | None:
        """Reads a duration in which a bare number means minutes."""
        text = self.text(node)
        return node.beside(f"{text}m" if re.fullmatch(r"[0-9.]+", text) else text) if node and text else None

    def secret(self, name: str, place: Node, value: str | None = None) -> str:
        """Makes `name` a secret of the job. A value from the file is kept out of the job."""
        self.secrets.setdefault(name, place.beside(name))
        if value is not None:
            self.report.secret_values[name] = value
        return name

    def companion_text(self, path: str, referrer: Node) -> str | None:
        """The text of a file that `referrer` names, or None after reporting why there is none."""
        if not os.path.isfile(path):
            message = f"`{referrer.origin}` names {path}, which is not a file here. Create it or fix the path."
            self.report.missing_here(referrer, referrer.origin, message)
            return None
        own = Report()
        text = read_text(path, own)
        self._relay(own, path, referrer)
        return text

    def companion_tree(self, text: str, path: str, referrer: Node, *, allow_duplicates: bool = False) -> Node | None:
        if all(line.strip()[:1] in ("", "#") for line in text.split("\n")):
            return referrer.beside({})
        own = Report()
        root = parse(text, own)
        if allow_duplicates:
            own.allow_duplicates()
        self._relay(own, path, referrer)
        if root is None or own.errors:
            return None
        _set_via(root, (os.path.basename(path), referrer))
        return root

    def _relay(self, own: Report, path: str, referrer: Node) -> None:
        """Moves a companion file's problems into the job file's report, at the line that names that file."""
        for problems, add in ((own.errors, self.report.error), (own.warnings, self.report.warn)):
            for problem in problems:
                place = Node("", problem.line, problem.column)
                place.via = (os.path.basename(path), referrer)
                add(place, referrer.origin, problem.message)

    def error(self, node: Node, message: str) -> None:
        """Reports an error. `message` is the rest of a sentence that starts with the node's key: "must be a list"."""
        self.report.error(node, node.origin, f"{_subject(node)} {message}")

    def warn(self, node: Node, message: str) -> None:
        self.report.warn(node, node.origin, f"{_subject(node)} {message}")


class Section:
    """A mapping of the file. One that is absent or is no mapping has no keys."""

    def __init__(self, place: Node | None, source: Source) -> None:
        self.place = place
        self.source = source
        self._asked: dict[str, None] = {}

    def node(self, *spellings: str) -> Node | None:
        """The value under the first of these keys that has one."""
        self.accept(*spellings)
        if self.place is None:
            return None
        found = [child.named(dotted(self.place, key)) for key in spellings if (child := self.place.get(key))]
        for other in found[1:]:
            self.source.warn(other, f"is not used, because `{found[0].origin}` says the same thing. Keep one.")
        return found[0] if found else None

    def required(self, key: str) -> Node | None:
        node = self.node(key)
        if node is None:
            name = dotted(self.place, key) if self.place else key
            self.source.report.error(self.place or self.source.root, name, f"`{name}` is missing. Add it.")
        return node

    def read(self, key: str, annotation: Any) -> Any:
        return self.source.read(self.node(key), annotation)

    def text(self, *spellings: str) -> str | None:
        return self.source.text(self.node(*spellings))

    def texts(self, key: str) -> list[str]:
        return [text for item in self.items(key) if (text := self.source.text(item))]

    def section(self, *spellings: str) -> "Section":
        return self.source.section(self.node(*spellings))

    def items(self, *spellings: str) -> list[Node]:
        return self.source.items(self.node(*spellings))

    def entries(self, *spellings: str) -> dict[str, Node]:
        return self.source.entries(self.node(*spellings))

    def accept(self, *keys: str) -> None:
        """Marks keys as known without reading them, because Farcast does what they ask for anyway."""
        self._asked.update(dict.fromkeys(keys))

    def drop(self, reasons: dict[str, str]) -> None:
        """Warns of each key that Farcast cannot honour, with its reason, unless the key is false or empty."""
        for key, reason in reasons.items():
            if (node := self.node(key)) and node.to_data() not in (False, "", [], {}):
                self.source.warn(node, f"has no effect: {reason}.")

    def rest(self) -> dict[str, Node]:
        """Returns the keys that the reader has not asked for yet, and marks them as known."""
        rest = {key: node for key, node in self.source.entries(self.place).items() if key not in self._asked}
        self.accept(*rest)
        return rest

    def warn_of_replicas(self, count: Node | None) -> None:
        """Warns if a service's `count` of replicas is not 1."""
        if count and str(count.value) != "1":
            self.source.warn(count, f"has no effect: {ONE_REPLICA}.")

    def warn_of_unknown_keys(self) -> None:
        known = list(self._asked)
        for key in self.rest():
            assert self.place is not None
            name = dotted(self.place, key)
            message = f"unknown key `{name}` has no effect.{'' if self.source.report.crowded else suggest(key, known)}"
            self.source.report.warn(self.place.key_node(key), name, message)


def dotted(parent: Node, key: str) -> str:
    return f"{parent.origin}.{key}" if parent.origin else key


def _subject(node: Node) -> str:
    return f"`{node.origin}`" if node.origin else "this file"


def _set_via(node: Node, via: tuple[str, Node]) -> None:
    node.via = via
    for child in (*node.children(), *(node.keys or {}).values()):
        _set_via(child, via)
