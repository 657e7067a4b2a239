"""Picks a part of a job's sealed outputs, as `job://ID/PATH` names it. A client and a node get the same manifest."""

from __future__ import annotations

import os

from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.manifest import EMPTY_FOLDER, FOLDER, ITSELF, LINK
from farcast.runner.shared.entries import NAME, NUMBER, TARGET
from farcast.runner.shared.filters import Filters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Sequence
    from typing import Dict, Tuple

    from farcast.runner.protocol.answers import OutputEntry
    from farcast.runner.protocol.manifest import Manifest

    Part = Dict[str, Tuple[int, OutputEntry]]
    """By its name in the part, each file's rank and entry. A part that is one file has the name `.`."""


def plain(path: str) -> str:
    """Returns a path on a node as it is written after `job://ID/`."""
    return "/".join(step for step in path.split("/") if step not in ("", ".", "..", "~"))


class Sealed:
    def __init__(
        self, ranks: Sequence[Iterable[OutputEntry]], paths: Sequence[str], single: Collection[int], *, by_trial: bool
    ) -> None:
        """`paths` are the job's `outputs`, and `single` the numbers of those that were one file.

        With `by_trial`, each name starts with the folder of a trial.
        """
        self.files = [(rank, entry) for rank, own in enumerate(ranks) for entry in own if entry[NUMBER] <= len(paths)]
        self._paths = ["", *map(plain, paths)]
        self._single = single
        self._by_trial = by_trial

    def names(self) -> list[str]:
        return sorted({self._name(entry) for _, entry in self.files})

    def part(self, path: str, filters: Sequence[str] = ()) -> Part:
        """An empty path is `FARCAST_OUTPUT_DIR`. Of two nodes' different files, the later goes under `node-RANK`.

        A path that starts with no trial's number stands for that path of every trial, each under its number.
        """
        path, keep = plain(path), Filters(filters).keep
        if self._by_trial and path and not path.partition("/")[0].isdigit():
            return self._of_each_trial(path, filters)
        is_top = not path or (self._by_trial and "/" not in path)
        found: Part = {}
        for rank, entry in sorted(self.files, key=lambda file: (file[0], -file[1][NUMBER])):
            whole = self._name(entry)
            if (is_top and entry[NUMBER]) or not f"{whole}/".startswith(f"{path}/" if path else ""):
                continue
            name = whole[len(path) :].lstrip("/") or "."
            first = found.setdefault(name, (rank, entry)) if name == "." or keep(name) else None
            if first and first[0] != rank and first[1][TARGET:] != entry[TARGET:] and name != ".":
                found[f"node-{rank}/{name}"] = (rank, entry)
        if "." in found and len(found) > 1:
            del found["."]
        return found

    def everything(self, numbers: Collection[int]) -> Part:
        """Names each file `RANK/NUMBER/NAME`, and an output that is one file `RANK/NUMBER`."""
        return {
            f"{rank}/{entry[NUMBER]}" + ("" if entry[NUMBER] in self._single else f"/{entry[NAME]}"): (rank, entry)
            for rank, entry in self.files
            if entry[NUMBER] in numbers
        }

    def _of_each_trial(self, path: str, filters: Sequence[str]) -> Part:
        trials: dict[str, dict[int, list[OutputEntry]]] = {}
        for rank, entry in self.files:
            trials.setdefault(entry[NAME].partition("/")[0], {}).setdefault(rank, []).append(entry)
        found: Part = {}
        for trial, ranks in trials.items():
            if not trial.isdigit():
                continue
            files = [ranks.get(rank, []) for rank in range(max(ranks) + 1)]
            own = Sealed(files, self._paths[1:], self._single, by_trial=True)
            for name, file in own.part(f"{trial}/{path}", filters).items():
                found[f"{trial}/{os.path.basename(path) if name == '.' else name}"] = file
        return found

    def _name(self, entry: OutputEntry) -> str:
        trial, _, name = entry[NAME].partition("/") if self._by_trial else ("", "", entry[NAME])
        return "/".join(
            filter(None, [trial, self._paths[entry[NUMBER]], "" if entry[NUMBER] in self._single else name])
        )


def manifest_of(part: Part) -> Manifest:
    return {ITSELF if name == "." else os.fsencode(name): _entry(entry) for name, (_, entry) in part.items()}


def links_of(part: Part) -> dict[str, bytes]:
    """Returns the targets of the part's links by their digests. A manifest treats them as contents."""
    targets = (os.fsencode(entry[TARGET]) for _, entry in part.values() if entry[TARGET] is not None)
    return {manifests.digest_of(target): target for target in targets}


def _entry(entry: OutputEntry) -> bytes:
    _, _, mode, size, _, link, digest = entry
    if link is not None or digest in (None, EMPTY_FOLDER):
        target = os.fsencode(link or "")
        return b"%s %s %d" % (LINK if target else FOLDER, manifests.digest_of(target).encode(), len(target))
    bits = (0o755 if mode & 0o100 else 0o644) & (0o777 if mode & 0o044 else 0o700)
    return b"%o %s %d" % (bits, str(digest).encode(), size)
