"""Applies a workdir's own ignore files and filters to the files that have been selected."""

import itertools
import os
from collections.abc import Sequence

from farcast.data.rules import IgnoreFiles
from farcast.data.selection import Selection, kept_of
from farcast.model.job import Workdir
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.filters import Filters

_SEARCHED = 1024


class Narrowing:
    """`paths` are searched for ignore files. `passed` is the digest of the rules at the last snapshot."""

    def __init__(self, top: bytes, workdir: Workdir, paths: list[bytes], passed: str = "") -> None:
        self._top, self._workdir = top, workdir
        self._filters = Filters(workdir.filters)
        self.passed = passed
        """The digest of the rules that the unchanged files have passed, so that they need no second test."""
        self._ignored = IgnoreFiles(top, workdir.ignore_files)
        self._listed = _ending_in(paths, workdir.ignore_files)

    def has_exceptions(self) -> bool:
        """Returns whether an ignore file has a line that starts with `!`."""
        return any(map(self._ignored.has_exceptions, {b"", *map(os.path.dirname, self._listed)}))

    def may_keep(self, paths: list[bytes]) -> list[bytes]:
        """Leaves out what lies in an ignored folder, which then need not be examined."""
        return list(itertools.filterfalse(self._ignored.ignores_folder_of, paths)) if self._has_files() else paths

    def narrow(self, files: Selection) -> None:
        has_files = self._has_files() or bool(_ending_in(list(files.examined), self._workdir.ignore_files))
        if not (has_files or self._workdir.filters):
            self.passed = ""
            return

        def is_kept(path: bytes) -> bool:
            return not (has_files and self._ignored.ignores(path)) and self._filters.keep(os.fsdecode(path))

        lines = self._ignored.lines_for(files) if has_files else []
        digest = digest_of(repr((lines, list(self._workdir.filters))).encode(errors="backslashreplace"))
        files.examined = kept_of(files.examined, is_kept)
        if digest != self.passed:
            files.unchanged, self.passed = list(filter(is_kept, files.unchanged)), digest

    def _has_files(self) -> bool:
        at_top = (os.path.join(self._top, os.fsencode(name)) for name in self._workdir.ignore_files)
        return bool(self._listed) or any(map(os.path.exists, at_top))


def _ending_in(paths: list[bytes], names: Sequence[str]) -> list[bytes]:
    """Most projects have no such path, and a search through many of them at once shows that soonest."""
    endings, found = tuple(map(os.fsencode, names)), []
    for start in range(0, len(paths), _SEARCHED):
        joined = b"\0".join(some := paths[start : start + _SEARCHED])
        if any(ending in joined for ending in endings):
            found += [path for path in some if path.endswith(endings)]
    return found
