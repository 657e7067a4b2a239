"""Builds one tree from a Hydra file, the files that its `defaults` name, and Hydra's overrides."""

import os
import re
from collections.abc import Collection

from farcast.formats.overrides import apply_overrides, key_path, with_value
from farcast.formats.source import Source
from farcast.formats.tree import Node

_MAX_FILES = 100


def compose(source: Source, built_in: Collection[str] = ()) -> tuple[Node, list[str]]:
    """Returns the composed tree, and those of the `built_in` configurations that its defaults chose.

    A built-in configuration is one that Hydra has and that is no file.
    """
    if not source.is_mapping(source.root):
        return Node({}), []
    composer = _Composer(source, built_in)
    root = composer.composed(source.root, source.folder, [])
    for override in source.overrides:
        if override.partition("=")[0] not in composer.groups:
            root = _apply_override(root, override, source)
    return root, composer.chosen


def _apply_override(root: Node, override: str, source: Source) -> Node:
    key, equals, text = override.partition("=")
    if key.startswith("~"):
        return _without(root, key_path(key[1:]))
    key = key.lstrip("+")
    if key.startswith("hydra/"):
        return root
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        root = apply_overrides(root, [f"{key}=-{text}"], source.report)
        value = Node(text[1:-1].replace("\\" + text[0], text[0]))
        return root if source.report.errors else with_value(root, key_path(key), value, source.report)
    if text[:1] in ("[", "{"):
        # Hydra needs no space after the colon of a key.
        text = re.sub(r"""([{,] *(?:[\w.-]+|"[^"]*"|'[^']*')):(?![ /])""", r"\1: ", text) if "{" in text else text
    return apply_overrides(root, [key + equals + text], source.report)


def _without(node: Node, path: list[str]) -> Node:
    if len(path) == 1 or not isinstance(node.value, dict):
        return node.without(path[0])
    child = node.get(path[0])
    return node.holding(node.value | {path[0]: _without(child, path[1:])}) if child else node


class _Composer:
    def __init__(self, source: Source, built_in: Collection[str]) -> None:
        self._source = source
        self._built_in = built_in
        self._choices = dict(override.partition("=")[::2] for override in source.overrides)
        self._files = 0
        self.groups: set[str] = set()
        self.chosen: list[str] = []

    def composed(self, own: Node, folder: str, package: list[str]) -> Node:
        """Merges `own` and its defaults, each under its package. `own` comes last unless `_self_` says otherwise."""
        defaults = own.get("defaults")
        entries = self._source.items(defaults and defaults.named("defaults"))
        content = own.without("defaults")
        for key in reversed(package):
            content = own.beside({key: content})
        result = content.beside({})
        for entry in entries:
            result = result.merged(content if entry.value == "_self_" else self._entry(entry, folder, package))
        return result if any(entry.value == "_self_" for entry in entries) else result.merged(content)

    def _entry(self, entry: Node, folder: str, package: list[str]) -> Node:
        source = self._source
        if not isinstance(entry.value, dict):
            name, at, placed = (source.text(entry) or "").partition("@")
            group, _, name = name.rpartition("/")
            return self._file(entry, folder, group, name, _package(package, placed if at else group), optional=False)
        result = Node({})
        for key, option in source.entries(entry).items():
            *keywords, target = key.split() or [""]
            group, at, placed = target.partition("@")
            self.groups.add(target)
            names = [self._choices[target]] if target in self._choices else map(source.text, source.items(option))
            for choice in names:
                if choice == "???":
                    source.error(option, f"is required (`???`). Fill it in, or give `{target}=NAME`.")
                elif choice and choice != "null":
                    inside = _package(package, placed if at else group)
                    loaded = self._file(option, folder, group, choice, inside, optional="optional" in keywords)
                    result = result.merged(loaded)
        return result

    def _file(self, entry: Node, folder: str, group: str, name: str, package: list[str], *, optional: bool) -> Node:
        source = self._source
        folder = os.path.join(source.folder if group.startswith("/") else folder, group.strip("/"))
        path = os.path.normpath(os.path.join(folder, name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"))
        self._files += 1
        if not os.path.isfile(path) and name in self._built_in:
            self.chosen.append(name)
        elif not os.path.isfile(path) and (optional or group.strip("/").startswith("hydra")):
            pass
        elif not path.startswith(os.path.join(source.folder, "")):
            source.error(entry, "names a file outside this file's folder. Move it in.")
        elif not os.path.isfile(path):
            source.error(entry, f"names {path}, which does not exist. Create it or remove this entry.")
        elif self._files > _MAX_FILES:
            source.error(entry, f"leads to more than {_MAX_FILES} files, or back to its own. Break the chain.")
        elif (text := source.companion_text(path, entry)) is not None:
            root = source.companion_tree(text, path, entry)
            if header := re.search(r"^# *@package +([\w.]+)", text[:2000], re.MULTILINE):
                package = package if header[1] == "_group_" else _package([], header[1])
            if root and source.is_mapping(root):
                return self.composed(root, os.path.dirname(path), package)
        return Node({})


def _package(parent: list[str], name: str) -> list[str]:
    parts = [part for part in re.split(r"[./]", name) if part and part != "_here_"]
    return (parts[1:] if parts[:1] == ["_global_"] else parent + parts)[:20]
