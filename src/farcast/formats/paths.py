"""Paths on the client, as a job file names them."""

import os

from farcast.formats.tree import Node, Report
from farcast.model.job import is_url


def client_path(location: str, folder: str) -> str:
    """Makes `location` independent of the current folder. URLs and paths from `~` already are."""
    if is_url(location) or location.startswith("~"):
        return location
    return os.path.normpath(os.path.join(folder, location))


def check_exists(location: str, node: Node | None, key: str, report: Report, *, folder: bool = False) -> None:
    if is_url(location):
        return
    path = os.path.expanduser(location)
    if not os.path.exists(path):
        report.missing_here(node, key, f"`{key}` names {location}, which does not exist. Create it or fix the path.")
    elif folder and not os.path.isdir(path):
        report.missing_here(node, key, f"`{key}` names {location}, which is not a folder. Name a folder.")


def copied_input(node_path: str, location: Node) -> dict[str, object]:
    """An input that is copied. Other tools overwrite a dotfile in the node's home folder, and Farcast keeps it."""
    keep = node_path.startswith("~/.") and not is_url(str(location.value))
    return {"from": location, "existing": "keep" if keep else "error"}
