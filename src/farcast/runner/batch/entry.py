"""What `start` runs: `entry.py ROOT FOLDER LAUNCHER...` in the batch script, and `... node STEP` on a node."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class _Spare:
    """Finds a module in the allocation's spare runner if a purge has taken its file since `start` looked."""

    def __init__(self, top: str, archive: str) -> None:
        self._top = top
        self._archive = archive

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (parts := name.split("."))[0] != "farcast":
            return None
        own = os.path.join(self._top, *parts)
        is_there = os.path.exists(f"{own}.py") or os.path.exists(f"{own}/__init__.py")
        return PathFinder.find_spec(name, [os.path.join(self._top if is_there else self._archive, *parts[:-1])])


if __name__ == "__main__":
    top = os.path.abspath(os.path.join(os.path.dirname(__file__), "..", "..", ".."))
    sys.meta_path.insert(0, _Spare(top, os.path.join(sys.argv[2], "runner.zip")))
    from farcast.runner.batch.allocation import Allocation
    from farcast.runner.storage.root import Root

    allocation = Allocation(Root(sys.argv[1]), sys.argv[2])
    if sys.argv[3] == "node":
        from farcast.runner.batch.node import join

        join(allocation, sys.argv[4], sys.argv[5:])
    else:
        from farcast.runner.batch.head import Head

        sys.exit(Head(allocation, sys.argv[3:]).run())
