"""Finds formats, providers and schedulers through entry points, and imports each only when it is used."""

import contextlib
import functools
import importlib
import os
import re
import sys
from typing import Any


def names(group: str) -> list[str]:
    """Every plugin of the group, Farcast's own first."""
    return list(_own(group) | _installed(group))


def own_names(group: str) -> list[str]:
    """The plugins that ship with Farcast. Unlike `names`, this does not search other packages."""
    return list(_own(group)) or names(group)


def load(group: str, name: str) -> Any:
    """The module or object registered under `name`. Raises KeyError if there is none."""
    reference = _own(group).get(name) or _installed(group)[name]
    module, _, attribute = reference.partition(":")
    loaded = importlib.import_module(module)
    return getattr(loaded, attribute) if attribute else loaded


@functools.cache
def _own(group: str) -> dict[str, str]:
    # Importing importlib.metadata takes longer than a whole job on a warm host, so our own table is read directly.
    found: dict[str, str] = {}
    section = ""
    for line in own_table().splitlines():
        if line.startswith("["):
            section = line.strip("[] ")
        elif section == group and "=" in line:
            name, _, reference = line.partition("=")
            found[name.strip()] = reference.strip()
    return found


def own_table() -> str:
    """Returns the text of Farcast's own `entry_points.txt`."""
    from farcast import __version__

    for folder in sys.path:
        try:
            with open(os.path.join(folder, f"farcast-{__version__}.dist-info", "entry_points.txt")) as table:
                return table.read()
        except OSError:
            continue
    return ""


@functools.cache
def _installed(group: str) -> dict[str, str]:
    if _own(group) and not any(_may_add_to(group, folder or ".") for folder in sys.path):
        return {}
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=group)}


def _may_add_to(group: str, folder: str) -> bool:
    """Whether another package there may have such a plugin. Asking importlib.metadata takes a fifth of a `plan`."""
    if not os.path.isdir(folder):
        return os.path.exists(folder)  # An archive.
    for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
        if name.lower().endswith((".dist-info", "egg-info")) and not re.match(r"farcast-\d", name):
            with contextlib.suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as table:
                if group.encode() in table.read():
                    return True
    return False
