"""The files that are chosen for an upload. Only those that have changed cost more than a place in a sorted list."""

import bisect
import itertools
import os
from collections.abc import Callable, Iterator

Files = dict[bytes, os.stat_result]

_RUN = 256


class Selection:
    def __init__(self, examined: Files, unchanged: list[bytes] | None = None) -> None:
        self.examined = examined
        """The files whose status has been taken. An entry that is a folder stands for an empty folder."""
        self.unchanged = unchanged or []
        """The plain files that the stat cache vouches for, sorted."""

    def __contains__(self, path: bytes) -> bool:
        at = bisect.bisect_left(self.unchanged, path)
        return path in self.examined or self.unchanged[at : at + 1] == [path]

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain(self.examined, self.unchanged)

    def __bool__(self) -> bool:
        return bool(self.examined or self.unchanged)

    def under(self, folder: bytes) -> slice:
        """Returns the part of `unchanged` that lies in this folder. The byte after `/` is `0`."""
        return slice(*(bisect.bisect_left(self.unchanged, folder + end) for end in (b"/", b"0")))

    def keeping(self, is_kept: Callable[[bytes], bool]) -> "Selection":
        return Selection(kept_of(self.examined, is_kept), list(filter(is_kept, self.unchanged)))


def kept_of(files: Files, is_kept: Callable[[bytes], bool]) -> Files:
    return {path: found for path, found in files.items() if is_kept(path)}


def split(paths: list[bytes], known: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Returns those of the paths that are `known`, each once, and the others. All four lists are sorted.

    Most runs of paths are the same in both lists, and comparing them is far quicker than hashing them.
    """
    shared: list[bytes] = []
    others: list[bytes] = []
    done = 0
    for start in range(0, len(paths), _RUN):
        run = paths[start : start + _RUN]
        there = known[bisect.bisect_left(known, run[0]) : (end := bisect.bisect_right(known, run[-1]))]
        fresh, done = known[max(done, end - len(there)) : end], end
        if run == there:
            shared += fresh
        else:
            shared += filter(set(run).__contains__, fresh)
            others += itertools.filterfalse(set(there).__contains__, run)
    return shared, others
