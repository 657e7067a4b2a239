"""Tells a node's own disks from those that other nodes see too."""

from __future__ import annotations

import os

from farcast.runner.shared.files import read_file
from farcast.runner.storage.trees import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.storage.root import Root

_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "rootfs")


def is_node_local(root: Root, path: str) -> bool:
    """Whether a path is on a disk that only this node sees. The path need not exist yet.

    A path on the same disk as Farcast's folder is as shared as that folder is.
    """
    path = os.path.realpath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    if os.stat(path).st_dev == os.stat(root.path).st_dev:
        return False
    mounts = [line.split() for line in os.fsdecode(read_file("/proc/mounts") or b"").splitlines()]
    kinds = {fields[1]: fields[2] for fields in mounts if within(path, fields[1])}
    return bool(kinds) and kinds[max(kinds, key=len)] in _LOCAL


def ledgers(root: Root, path: str) -> str:
    """The folder for the record of what Farcast has put at this path outside a workspace."""
    return root.folder("placed", root.host) if is_node_local(root, path) else root.folder("placed")
