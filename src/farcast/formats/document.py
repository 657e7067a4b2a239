"""Parses YAML (and so JSON) into a tree, within limits. No tag is ever acted on."""

import re
from typing import Any

import yaml

from farcast.formats.text import place_in
from farcast.formats.tree import Node, Report

MAX_DEPTH = 100
MAX_VALUES = 100_000
MAX_TEXT = 20 * 2**20

_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_SPACES = " \xa0\u202f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_KEY_AND_SPACE = f"(?:-[{_SPACES}]+)*(?:[-\\w./~]+:[{_SPACES}]+)?"
_BRACES, _STAND_INS = "{}", "\ue000\ue001"
_CURLY_OPENERS = "\u201c\u2018\u201e"
_CURLY = 'curly quotes do not quote in YAML. Type straight ones: "like this".'
_TOO_DEEP = f"this is nested more than {MAX_DEPTH} deep. Flatten it."
_TITLE = "this line is not `key: value`. If it is a title, start it with `#`."


class _RefusedError(Exception):
    pass


def parse(text: str, report: Report) -> Node | None:
    """Returns the file's one document, or None after reporting why it cannot be read."""
    documents = parse_all(text, report)
    return None if documents is None else only_document(documents, report)


def only_document(documents: list[Node], report: Report) -> Node | None:
    if not documents:
        report.error(Node("", 1, 1), None, "this file is empty. `farcast init` writes a job file to start from.")
        return None
    if len(documents) > 1 and isinstance(documents[0].value, str):
        report.error(documents[0], None, _TITLE)
        return None
    if len(documents) > 1:
        report.error(documents[1], None, "a second document starts here. Keep one per file, and remove the `---`.")
        return None
    return documents[0]


def parse_all(text: str, report: Report, *, as_text: re.Pattern[str] | None = None) -> list[Node] | None:
    """Every document that is not empty, or None after reporting why the text cannot be read.

    The braces in what `as_text` matches are read as text, even without quotes.
    """
    text = _with_plain_spaces(text)
    if "\\u" in text and text.lstrip()[:1] in "{[":
        text = re.sub(
            r"\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", _join_surrogates, text, flags=re.IGNORECASE
        )
    if as_text:
        hidden = as_text.sub(lambda match: match[0].translate(str.maketrans(_BRACES, _STAND_INS)), text)
        shown = str.maketrans(_STAND_INS, _BRACES)
        documents = parse_all(hidden, report)
        return documents and [
            root.with_scalars(lambda node, value: node.holding(value.translate(shown))) for root in documents
        ]
    try:
        return _Builder(text, report).documents()
    except _RefusedError:
        pass
    except yaml.MarkedYAMLError as error:
        place, message = _explain(text, error)
        report.error(place, None, message)
    except (yaml.YAMLError, UnicodeError):
        odd = re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]", text)
        name = f"the character U+{ord(odd[0]):04X}" if odd else "a character in this file"
        report.error(place_in(text, odd.start() if odd else 0), None, f"YAML does not allow {name}. Remove it.")
    return None


def warn_of_folded_script(root: Node, key: str, text: str, report: Report) -> None:
    """Warns if YAML has joined a script's lines for lack of a `|`, unless the later lines look like arguments."""
    script = root.get(key)
    if script is None or not script.plain or not script.line or not isinstance(script.value, str):
        return
    for line in text.split("\n", script.line + 50)[script.line : script.line + 50]:
        words = line.strip()
        before, found, _ = script.value.partition(f" {words}")
        if not line.startswith(" ") or not words or not found:
            return
        continued = re.search(r"(?:[&|;]| -[-\w]*)$", before[-100:]) or re.match(r"[-&|>\"'$]|\S*[=/]", words)
        if before.endswith("\\") or not continued:
            report.warn(script, key, f"YAML joins the lines of `{key}` into one. To keep them, write `{key}: |`.")
            return


def _join_surrogates(escape: re.Match[str]) -> str:
    """Joins a surrogate pair. JSON writes an emoji as two escapes, and YAML takes neither of them alone."""
    return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be") if escape[1] else escape[0]


def _with_plain_spaces(text: str) -> str:
    """Drops trailing spaces, and makes plain ones of the wide and no-break spaces that web pages put around keys.

    Nobody sees either, and a space after a `\\` breaks a script. Only in a here-document can they be meant.
    """
    if text.isascii() and " \n" not in text and "\t\n" not in text and not text.endswith((" ", "\t")):
        return text
    lines = text.split("\n")
    if text.isascii() and "<<" not in text:
        return "\n".join([line.rstrip(" \t") for line in lines])
    closer = None
    last_seen = {line.strip(): number for number, line in enumerate(lines)} if "<<" in text else {}
    for number, line in enumerate(lines):
        if not line or (closer and line.strip() != closer):
            continue
        words = line.lstrip(_SPACES)
        indent = " " * (len(line) - len(words))
        if not words.isascii() and (key := re.match(_KEY_AND_SPACE, words)):
            words = re.sub(f"[{_SPACES}]", " ", key[0]) + words[key.end() :]
        lines[number] = (indent + words).rstrip(_SPACES + "\t")
        opener = re.search(r"(?<!<)<<-? ?['\"\\]?([A-Za-z_]\w*)", line) if "<<" in line else None
        closer = opener[1] if opener and last_seen.get(opener[1], 0) > number else None
    return "\n".join(lines)


class _Builder:
    """Builds from the parser's events, because PyYAML's composer overflows the C stack on deep nesting."""

    def __init__(self, text: str, report: Report) -> None:
        self._next = _Parser(text).get_event
        self._report = report
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        """Each anchor's node, with the values, the characters and the depth that an alias of it adds."""
        self._values = 0
        self._text = 0
        self._deepest = 0

    def documents(self) -> list[Node]:
        found = []
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                found.append(self._node(self._next(), 1))
        return [document for document in found if not document.is_null]

    def _node(self, event: Any, depth: int) -> Node:
        node = Node("", event.start_mark.line + 1, event.start_mark.column + 1)
        if type(event) is yaml.AliasEvent:
            return self._alias(node, str(event.anchor), depth)
        values, text, deepest = self._values, self._text, self._deepest
        self._deepest = depth
        self._grow(node, 1, 0, depth)
        if event.tag not in _HARMLESS_TAGS:
            tag = event.tag.replace(_STANDARD, "!!")
            self._report.error(node, None, f"the tag `{tag}` is not supported. Remove it, or put the value in quotes.")
        if type(event) is yaml.ScalarEvent:
            self._scalar(node, event)
        elif type(event) is yaml.SequenceStartEvent:
            node.value = items = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                items.append(self._node(item, depth + 1))
        else:
            self._mapping(node, depth)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._values - values, self._text - text, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _scalar(self, node: Node, event: Any) -> None:
        node.value = value = event.value
        node.plain = not event.style and event.tag != _STANDARD + "str"
        self._text += len(value)
        if node.plain and value and value[0] in _CURLY_OPENERS:
            self._report.error(node, None, _CURLY)
        elif "\0" in value:
            self._report.error(node, None, "a value cannot hold a NUL character. Remove the `\\0`.")

    def _mapping(self, node: Node, depth: int) -> None:
        values: dict[str, Node] = {}
        keys: dict[str, Node] = {}
        merged: list[Node] = []
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._node(event, depth + 1)
            value = self._node(self._next(), depth + 1)
            if not isinstance(key.value, str):
                self._report.error(key, None, "a key must be text. If this is a `{{template}}`, put it in quotes.")
            elif key.value == "<<" and key.plain:
                merged += value.as_list()
            else:
                if key.value in keys:
                    self._report.duplicate(key, keys[key.value])
                keys[key.value], values[key.value] = key, value
        for source in merged:
            if not isinstance(source.value, dict):
                self._report.error(source, None, "`<<` merges mappings only. Point it at an anchored mapping.")
                continue
            for name in source.value:
                if name not in values:
                    keys[name], values[name] = source.key_node(name), source.value[name]
        node.value, node.keys = values, keys

    def _alias(self, place: Node, anchor: str, depth: int) -> Node:
        if anchor not in self._anchors:
            self._refuse(place, f"`*{anchor}` names no earlier anchor. If it is meant as text, put it in quotes.")
        node, values, text, height = self._anchors[anchor]
        self._grow(place, values, text, depth + height)
        self._deepest = max(self._deepest, depth + height)
        return node

    def _grow(self, place: Node, values: int, text: int, depth: int) -> None:
        self._values += values
        self._text += text
        if depth > MAX_DEPTH:
            self._refuse(place, _TOO_DEEP)
        if self._values > MAX_VALUES or self._text > MAX_TEXT:
            expanded = " with its aliases expanded" if self._anchors else ""
            self._refuse(place, f"this file is too large for a job file{expanded}. Repeat less.")

    def _refuse(self, place: Node, message: str) -> None:
        self._report.error(place, None, message)
        raise _RefusedError


def _explain(text: str, error: yaml.MarkedYAMLError) -> tuple[Node, str]:
    """Names the usual causes of a syntax error, which the parser describes in its own terms and often a line late."""
    lines = text.split("\n")
    mark = error.problem_mark or error.context_mark
    row, column = (min(mark.line, len(lines) - 1), mark.column) if mark else (0, 0)
    start = min(error.context_mark.line, row) if error.context_mark else row
    problem = error.problem or "syntax error"
    if "nesting depth" in problem:
        return Node("", row + 1, column + 1), _TOO_DEEP

    first = next((n for n, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), 0)
    for number in (row, start, max(row - 1, 0)):
        if wide := re.match(r"\s*[-\w]+\uff1a", lines[number]):
            return Node("", number + 1, wide.end()), "this is a full-width colon. Type `: `."
    if lines[row].startswith("```"):
        return Node("", row + 1, 1), "this is a Markdown fence, not YAML. Remove this line and its partner."
    if row > first and not re.search(r":(\s|$)|^\s*[-\[{%]", lines[first]):
        return Node("", first + 1, 1), _TITLE
    for number in dict.fromkeys((row, start)):
        line, indent = lines[number], lines[number][: len(lines[number]) - len(lines[number].lstrip())]
        if "\t" in indent:
            return Node("", number + 1, indent.index("\t") + 1), "YAML cannot be indented with a tab. Use spaces."
        if "\xa0" in line:
            return Node("", number + 1, line.index("\xa0") + 1), "this is a no-break space. Type a normal space."
        if curly := re.search(f"[{_CURLY_OPENERS}]", line):
            return Node("", number + 1, curly.start() + 1), _CURLY
    if "mapping values are not allowed" in problem:
        advice = "Check this line's indentation; a value that contains `: ` needs quotes or a `|` block."
    elif "could not find expected ':'" in problem:
        return Node("", start + 1, 1), "this line is not `key: value`. Add the `: `, or indent it under its key."
    elif "end of stream" in problem:
        return Node("", start + 1, 1), "a quote on this line is never closed. Close it."
    else:
        advice = "Check the indentation, quotes and brackets" + (f" from line {start + 1} on." if start < row else ".")
    return Node("", row + 1, column + 1), f"not valid YAML: {problem}. {advice}"
