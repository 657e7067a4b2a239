"""Reads `config.yaml`. Each target is checked against its own scheduler's settings, and only when it is used."""

import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from farcast.formats.decode import Decoder
from farcast.formats.document import parse_all
from farcast.formats.text import read_text
from farcast.formats.tree import Node, Report, in_file_order
from farcast.model.errors import suggest
from farcast.model.launch import Target
from farcast.model.notify import NotifySettings
from farcast.model.reading import FileError

if TYPE_CHECKING:
    from farcast.model.mandate import ControllerSettings

VERSION = 1
_KEYS = ("version", "targets", "notify", "controller")


class Config:
    """Raises FileError for a mistake in the file. A missing file is an empty one."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._targets: dict[str, Node] = {}
        self._notify: Node | None = None
        self._controller: Node | None = None
        report = Report()
        text = read_text(path, report) if os.path.exists(path) else None
        for root in (parse_all(text, report) or []) if text else []:
            self._read(root, report)
        self._raise_errors(report)

    @property
    def names(self) -> list[str]:
        return list(self._targets)

    def target(self, name: str, settings_of: Callable[[str], Any], types: Callable[[], Iterable[str]]) -> Target:
        """`settings_of` gives a type's settings struct, and raises KeyError for an unknown type."""
        report, key, node = Report(), f"targets.{name}", self._targets[name]
        kind = node.get("type") or node.beside("local" if name == "local" else "")
        settings = None
        try:
            struct = settings_of(str(kind.value))
        except KeyError:
            advice = suggest(str(kind.value), types()) or f" The types are {', '.join(types())}."
            problem = f"has the unknown type `{kind.value}`" if kind.value else "needs a `type`"
            report.error(kind, f"{key}.type", f"the target `{name}` {problem}.{advice}")
        else:
            if isinstance(node.value, dict):
                rest = node.beside({child: value for child, value in node.value.items() if child != "type"})
                rest.keys, node = node.keys, rest
            settings = Decoder(report).value(node, struct, key)
        self._raise_errors(report)
        plain = msgspec.json.decode(msgspec.json.encode(settings))
        try:
            msgspec.convert(plain, struct)
        except msgspec.ValidationError as error:  # A rule that the decoder does not know, such as a least length.
            problem, _, path = str(error).partition(" - at `$.")
            child = re.split(r"\W", path)[0]
            report.error(node.get(child) or node, key, f"`{key}{child and '.'}{child}`: {problem.rstrip('.')}.")
        self._raise_errors(report)
        return Target(name, str(kind.value), plain)

    def notify(self) -> NotifySettings | None:
        if self._notify is None:
            return None
        report = Report()
        settings: NotifySettings = Decoder(report).value(self._notify, NotifySettings, "notify")
        if not report.errors and settings.email and not settings.email.to:
            report.error(self._notify.get("email"), "notify.email.to", "`notify.email.to` is empty. Add an address.")
        if not report.errors and not (settings.email or settings.webhook_secret):
            report.error(self._notify, "notify", "`notify` has nowhere to send to. Add `email` or `webhook_secret`.")
        self._raise_errors(report)
        return settings

    def controller(self) -> "ControllerSettings | None":
        if self._controller is None:
            return None
        from farcast.model.mandate import ControllerSettings

        report = Report()
        settings: ControllerSettings = Decoder(report).value(self._controller, ControllerSettings, "controller")
        self._raise_errors(report)
        return settings

    def _read(self, root: Node, report: Report) -> None:
        if not isinstance(root.value, dict):
            report.error(root, None, "this file must be a mapping that starts with `targets:`.")
            return
        if (version := root.get("version")) and version.value != str(VERSION):
            report.error(version, "version", f"this Farcast reads version {VERSION} of this file. Upgrade it.")
            return
        for key in root.value.keys() - _KEYS:
            advice = suggest(key, _KEYS) or " Targets go under `targets:`."
            report.error(root.key_node(key), key, f"unknown key `{key}`.{advice}")
        self._notify = root.get("notify") or self._notify
        self._controller = root.get("controller") or self._controller
        if (targets := root.get("targets")) and isinstance(targets.value, dict):
            self._targets |= targets.value
        elif targets:
            report.error(targets, "targets", "`targets` must be a mapping, such as `lab: {type: ssh, hosts: [gpu1]}`.")

    def _raise_errors(self, report: Report) -> None:
        if report.errors:
            raise FileError(self._path, in_file_order(report.errors))
