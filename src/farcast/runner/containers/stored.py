"""Images that are kept as files in Farcast's folder, so that hosts which share it pull each once."""

from __future__ import annotations

import os

from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import Lock, list_folder, remove_tree, tree_size
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from farcast.runner.storage.root import Root

CACHE = "cache"
"""The name of Apptainer's cache, beside the images. It holds a second copy of each."""


def obtain(
    root: Root, name: str, ending: str, policy: str, pull: Callable[[str], None], check: Callable[[], None]
) -> str:
    """Applies the pull policy, and returns the file's path. `pull` is given that path."""
    path = os.path.join(root.folder("images"), digest_of(name.encode()) + ending)
    with Lock(path + ".lock").acquire_checking(check):
        if policy == "never" and not os.path.exists(path):
            raise NodeError(f"the image {name} is not on this node, and `pull` is `never`. Name a {ending} file there")
        if policy == "always" or not os.path.exists(path):
            pull(path)
    return path


def keep_only(root: Root, names: Collection[str], *, dry_run: bool) -> int:
    """Deletes the other images, with what their pulls have left, and returns their size."""
    top, used = os.path.join(root.path, "images"), {digest_of(name.encode()) for name in names}
    doomed = [name for name in list_folder(top) if name.partition(".")[0] not in {*used, CACHE}]
    if not used or (doomed and all(folder.ending() for folder in root.jobs())):  # Any other job may be pulling.
        doomed.append(CACHE)
    paths = [os.path.join(top, name) for name in doomed]
    freed = sum(os.path.getsize(path) if os.path.isfile(path) else tree_size(path) for path in paths)
    if not dry_run:
        for path in paths:
            remove_tree(path)
    return freed
