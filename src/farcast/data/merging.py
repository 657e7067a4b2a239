"""Decides where each node's output files go, so that none overwrites another and none leaves its folder."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from farcast.model.errors import InfrastructureError


class OutputFile(Struct, frozen=True):
    """One output file, as a node lists it."""

    source: int
    """Which of the job's folders has it."""
    number: int
    name: str
    mode: int
    size: int
    mtime: int
    link: str | None


def checked(source: int, entries: Iterable[Sequence[Any]], outputs: int, node: str) -> list[OutputFile]:
    """Validates a node's list of output files. Nothing that a node says is trusted."""
    files = [OutputFile(source, *entry[:6]) for entry in entries]
    for file in files:
        if not 0 <= file.number < outputs or "\0" in file.name or {"", ".", ".."} & set(file.name.split("/")):
            raise InfrastructureError(
                f"{node} listed the output {file.name!r}, which lies outside its folder. Refused."
            )
    return files


def merge(
    files: list[OutputFile],
    folders: Sequence[str],
    labels: Sequence[str],
    digests: Callable[[list[OutputFile]], list[str]],
) -> dict[OutputFile, str]:
    """Each file's name in its output's folder. Of equal files only the first is taken.

    Where different files want one name, the first source gets it and the others go under their source's label.
    """
    rivals: dict[tuple[str, str], list[OutputFile]] = {}
    for file in sorted(files, key=lambda file: (file.source, file.number)):
        rivals.setdefault((folders[file.number], file.name), []).append(file)
    doubtful = [
        file
        for group in rivals.values()
        if len(group) > 1
        for file in group
        if file.link is None and sum(other.size == file.size for other in group) > 1
    ]
    digest = dict(zip(doubtful, digests(doubtful) if doubtful else (), strict=True))
    tree, names, displaced = _Tree(), {}, []
    for (folder, name), group in rivals.items():
        distinct = list({(file.size, file.link, digest.get(file)): file for file in reversed(group)}.values())
        distinct.sort(key=lambda file: (file.source, file.number))
        if tree.claim(os.path.join(folder, name)):
            names[distinct.pop(0)] = name
        displaced += distinct
    for file in displaced:
        prefix = labels[file.source]
        while not tree.claim(os.path.join(folders[file.number], prefix, file.name)):
            prefix += "_"
        names[file] = f"{prefix}/{file.name}"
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
