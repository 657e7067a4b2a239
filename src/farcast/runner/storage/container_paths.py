"""Finds where a path of a job's container lies on the node."""

from __future__ import annotations

import os

from farcast.runner.storage.trees import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.spec import ImageSpec


def mounted(image: ImageSpec, workspace: str) -> dict[str, str]:
    """The node's path for each input, output and mount, by its path inside. That may start with `~`."""
    sources = dict(image["places"])
    for mount in image["mounts"]:
        source, _, rest = mount.partition(":")
        sources[rest.partition(":")[0] or source] = os.path.expanduser(source)
    return {inside: os.path.join(workspace, source) for inside, source in sources.items()}


def on_node(mounts: dict[str, str], path: str) -> str | None:
    """Returns None for a path that only the container has."""
    inside = max((one for one in mounts if within(path, one)), key=len, default=None)
    return inside and mounts[inside] + path[len(inside.rstrip("/")) :]
