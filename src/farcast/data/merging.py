"""Decides where each node's output files go, so that none overwrites another and none leaves its folder."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from farcast.model.errors import InfrastructureError
from farcast.runner.protocol.manifest import EMPTY_FOLDER


class OutputFile(Struct, frozen=True, cache_hash=True):
    """One output file, as a node lists it."""

    source: int
    """Which of the job's folders has it."""
    number: int
    name: str
    mode: int
    size: int
    mtime: int
    link: str | None
    digest: str | None = None
    """A link has none, and neither has a file of a running job."""

    @property
    def is_folder(self) -> bool:
        """It stands for an empty folder."""
        return self.digest == EMPTY_FOLDER

    @property
    def has_content(self) -> bool:
        return self.link is None and not self.is_folder

    def wanted(self, start: int = 0) -> tuple[int, str, int, int, int, bool]:
        """Returns what asks a node for its content."""
        return self.number, self.name, self.size, self.mtime, start, self.digest is not None


def checked(source: int, entries: Iterable[Sequence[Any]], outputs: int, node: str) -> list[OutputFile]:
    """Validates a node's list of output files. Nothing that a node says is trusted."""
    files = [OutputFile(source, *entry) for entry in entries]
    for file in files:
        if not 0 <= file.number < outputs or "\0" in file.name or {"", ".", ".."} & set(file.name.split("/")):
            raise InfrastructureError(
                f"{node} listed the output {file.name!r}, which lies outside its folder. Refused."
            )
    return files


def merge(files: list[OutputFile], folders: Sequence[str], labels: Sequence[str]) -> dict[OutputFile, str]:
    """Each file's name in its output's folder. Of equal files only the first is taken.

    Where different files want one name, the first source gets it and the others go under their source's label.
    """
    rivals: dict[tuple[str, str], list[OutputFile]] = {}
    for file in sorted(files, key=lambda file: (file.source, file.number)):
        if not file.is_folder:
            rivals.setdefault((folders[file.number], file.name), []).append(file)
    tree, names, displaced = _Tree(), {}, []
    for (folder, name), group in rivals.items():
        distinct = group
        if group[1:]:
            kinds = {file.link or file.digest or file.source: file for file in reversed(group)}
            distinct = sorted(kinds.values(), key=lambda file: (file.source, file.number))
        if tree.claim(f"{folder}/{name}"):
            names[distinct.pop(0)] = name
        displaced += distinct
    for file in displaced:
        prefix = labels[file.source]
        while not tree.claim(f"{folders[file.number]}/{prefix}/{file.name}"):
            prefix += "_"
        names[file] = f"{prefix}/{file.name}"
    for file in files:
        if file.is_folder and tree.claim(f"{folders[file.number]}/{file.name}"):
            names[file] = file.name
    return names


class _Tree:
    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders = {"/", ""}

    def claim(self, path: str) -> bool:
        """False if the path is taken, as a file or a folder, or lies under a file."""
        parents, parent = [], path.rpartition("/")[0]
        while parent not in self._folders:
            parents.append(parent)
            parent = parent.rpartition("/")[0]
        if path in self._files or path in self._folders or not self._files.isdisjoint(parents):
            return False
        self._files.add(path)
        self._folders.update(parents)
        return True
