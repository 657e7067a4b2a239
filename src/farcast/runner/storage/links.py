"""Decides what a symbolic link among a job's outputs arrives as.

It stays a link if what it points to arrives in the same output. Otherwise that content takes its place, since the
link would dangle at the destination. A link that leads to no such content stays as it is, and the user is told.
"""

from __future__ import annotations

import itertools
import os
import stat

from farcast.runner.storage import container_paths, trees
from farcast.runner.storage.trees import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from farcast.runner.storage.baseline import Baseline
    from farcast.runner.storage.root import JobFolder

_MOST_FILES, _MOST_BYTES = 10_000, 2**30
"""Outside the workspace, more than this is taken for a data set, unless the job has written it."""
_NO_FILES = ("/proc", "/sys", "/dev")


class Links:
    def __init__(self, folder: JobFolder, baseline: Baseline, check: Callable[[], None]) -> None:
        self._baseline = baseline
        self._check = check
        self._root = folder.root.path
        self._own = (baseline.workspace, folder.file("outputs"))
        self._mounts: dict[str, str] | None = None
        """For a job in a container, the node's path for each of the container's."""
        if image := baseline.spec and baseline.spec["image"]:
            mounted = container_paths.mounted(image, baseline.workspace)
            self._mounts = {f"/root{path[1:]}" if path.startswith("~") else path: at for path, at in mounted.items()}
            self._mounts.update((path, path) for path in self._own)

    def text_of(self, top: str, name: str, arrives: Callable[[str], bool]) -> str | None:
        """Returns what the link `name` under `top` is to point to, or None if its content is to arrive.

        `arrives` says whether a name arrives, with all that is under it.
        """
        path = f"{top}/{name}"
        text, real = os.readlink(path), self._real(path)
        if real is None or not within(real, top):
            return None if real and self._is_followed(path, real) else text
        if not (within(path, real) or arrives(os.path.relpath(real, top))):
            return None
        step = os.path.normpath(os.path.join(os.path.dirname(name), text))
        is_plain = text == os.path.relpath(step, os.path.dirname(name) or ".") and not step.startswith("../")
        return text if is_plain and arrives(step) else os.path.relpath(real, os.path.dirname(path))

    def copy_content(
        self,
        link: str,
        target: str,
        keep: Callable[[str], bool],
        fail: Callable[[str, str, OSError], None],
        above: Collection[str] = (),
    ) -> None:
        """Copies what a link leads to. `keep` takes a copy's path, and `fail` its original's too."""
        real = self._real(link)
        if real is None or real in above or not self._is_followed(link, real):
            trees.make_link(os.readlink(link), target)
            return
        enter = trees.open_folder if self._is_own(real) else None
        for name, status in list(
            trees.walk(real, self._baseline.avoided, enter, lambda n, e: fail(real, f"{target}/{n}", e))
        ):
            source, copy = (f"{real}/{name}", f"{target}/{name}") if name else (real, target)
            try:
                if stat.S_ISDIR(status.st_mode):
                    os.makedirs(copy, exist_ok=True)
                elif stat.S_ISLNK(status.st_mode):
                    self.copy_content(source, copy, keep, fail, (*above, real))
                elif stat.S_ISREG(status.st_mode) and keep(copy):
                    trees.copy_file(source, copy, self._check)
            except OSError as error:
                fail(source, copy, error)

    def _real(self, link: str) -> str | None:
        """Returns the file or folder on this node that the link means, if there is one."""
        text = os.readlink(link)
        if self._mounts is not None and text.startswith("/"):
            if (outside := container_paths.on_node(self._mounts, text)) is None:
                return None
            text = outside
        real = os.path.realpath(os.path.join(os.path.dirname(link), text))
        if self._mounts is not None and not any(within(real, os.path.realpath(at)) for at in self._mounts.values()):
            return None
        return real if os.path.isfile(real) or os.path.isdir(real) else None

    def _is_own(self, real: str) -> bool:
        return any(within(real, top) for top in self._own)

    def _is_followed(self, link: str, real: str) -> bool:
        if within(link, real) or any(within(real, top) for top in self._baseline.avoided - {self._root}):
            return False
        if self._is_own(real):
            return True
        if within(real, self._root) or (any(within(real, top) for top in _NO_FILES) and not within(real, "/dev/shm")):
            return False
        if os.stat(real).st_ctime_ns >= self._baseline.began > 0:
            return True
        sizes = [status.st_size for _, status in itertools.islice(trees.walk(real), _MOST_FILES + 1)]
        return len(sizes) <= _MOST_FILES and sum(sizes) <= _MOST_BYTES
