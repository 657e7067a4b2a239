"""Applies a workdir's own ignore files and filters to the files that have been selected."""

import itertools
import os

from farcast.data.rules import IgnoreFiles
from farcast.data.selection import Selection, kept_of
from farcast.model.job import Workdir
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.filters import Filters


class Narrowing:
    """The folders above `paths` are searched for ignore files, which git may ignore.

    `passed` is the digest of the rules at the last snapshot.
    """

    def __init__(self, top: bytes, workdir: Workdir, paths: list[bytes], passed: str = "") -> None:
        self._top, self._workdir = top, workdir
        self._filters = Filters(workdir.filters)
        self.passed = passed
        """The digest of the rules that the unchanged files have passed, so that they need no second test."""
        self._ignored = IgnoreFiles(top, workdir.ignore_files)
        self._folders = [folder for folder, _ in self._ignored.lines_for(paths)]
        """The folders that have an ignore file."""

    def has_exceptions(self) -> bool:
        """Returns whether an ignore file has a line that starts with `!`."""
        return any(map(self._ignored.has_exceptions, self._folders))

    def may_keep(self, paths: list[bytes]) -> list[bytes]:
        """Leaves out what lies in an ignored folder, which then need not be examined."""
        return list(itertools.filterfalse(self._ignored.ignores_folder_of, paths)) if self._folders else paths

    def narrow(self, files: Selection) -> None:
        has_files = bool(self._folders or self._ignored.lines_for(files.examined))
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
