"""Says which of a job's output paths matched nothing, and which path it may have meant."""

from __future__ import annotations

import itertools
import os
import re

from farcast.runner.protocol import manifest
from farcast.runner.shared.files import list_folder, read_file
from farcast.runner.storage import trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from farcast.runner.protocol.spec import OutputRule, Spec

_MOST_PATHS = 20_000
_NOT_WRITTEN = (".git", ".venv", ".farcast-mounts")


def sentences(spec: Spec, matched: Collection[int], workspace: str | None) -> dict[str, str]:
    """Returns a warning for each output that is not among the `matched` numbers, by its path."""
    rules = [rule for number, rule in enumerate(spec.get("output_rules", ()), 1) if number not in matched]
    written = _written(workspace) if rules and workspace and not spec["rank"] else []
    return {rule["path"]: f"the output `{rule['path']}` matched nothing{_advice(rule, written)}" for rule in rules}


def _advice(rule: OutputRule, written: list[str]) -> str:
    import difflib
    import fnmatch

    path = os.path.normpath(rule["path"])
    if re.search(r"[*?\[]", path):
        example = next((f", though the job wrote `{name}`" for name in fnmatch.filter(written, path)), "")
        folder, pattern = os.path.split(path)
        return f"{example}. A path takes no wildcards: name `{folder or '.'}` with `filters: ['+ {pattern}', '- *']`"
    if path.startswith(("/", "~")):
        parent = os.path.dirname(path)
        beside = list_folder(os.path.expanduser(parent)) if os.access(os.path.expanduser(parent), os.R_OK) else []
        written = written + [os.path.join(parent, name) for name in beside]
    others = [name for name in written if name != path]
    same_name = [name for name in others if os.path.basename(name) == os.path.basename(path)]
    nearest = same_name or difflib.get_close_matches(path, others, 1, 0.6)
    in_workspace = [name for name in others if not name.startswith(("/", "~"))]
    nearest = nearest or difflib.get_close_matches(path, in_workspace, 1, 0)
    filtered = " that its filters keep" if rule["filters"] else ""
    return f"{filtered}. The nearest path that was written is `{nearest[0]}`" if nearest else filtered


def _written(workspace: str) -> list[str]:
    """Returns the paths in the workspace that were not submitted."""
    try:
        placed = set(map(os.fsdecode, manifest.decode(read_file(os.path.join(workspace, "..", "ledger")) or b"")))
    except (OSError, ValueError):
        placed = set()
    placed.update(path.rsplit("/", depth)[0] for path in list(placed) for depth in range(1, path.count("/") + 1))
    found = trees.walk(workspace, [os.path.join(workspace, name) for name in _NOT_WRITTEN])
    names = (name for name, _ in itertools.islice(found, _MOST_PATHS))
    return [name for name in names if name and name.isprintable() and name not in placed and "__pycache__" not in name]
