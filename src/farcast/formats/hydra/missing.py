"""OmegaConf's `???`: a value that the user has to give."""

from farcast.formats.source import Source
from farcast.formats.tree import Node

MISSING = "???"


def report_missing(node: Node, source: Source, key: str = "") -> bool:
    """Reports each `???` with the override that fills it. Returns whether there was one."""
    if isinstance(node.value, str):
        if node.value == MISSING:
            source.report.error(node, key, f"`{key}` is required (`???`). Fill it in, or give `{key}=VALUE`.")
        return node.value == MISSING
    children = node.value.items() if isinstance(node.value, dict) else enumerate(node.value)
    found = [report_missing(child, source, f"{key}.{name}" if key else str(name)) for name, child in children]
    return any(found)
