"""Finds the programs that would train a separate copy on each node, because plain `python` starts them.

Hugging Face's Trainer and Accelerate join a group only if a launcher has given them a rank.
"""

from __future__ import annotations

import os
import re

from farcast.runner.shared.files import read_file

_CALL = r"(?m)(?:^|[;&|(]|\bexec\b|\bthen\b|\bdo\b)\s*(?:\w+=\S*\s+)*(python3?)\s+(?:-[uOsSBE]\s+)*([\w./-]+\.py)\b"
_USES_LIBRARY = rb"(?m)^\s*(from|import)\s.*\b(transformers|trl|accelerate)\b"
_TRAINS = rb"(Trainer|Accelerator)\("
_ARRANGES_ITSELF = rb"lightning|NODE_RANK|init_process_group|spawn\(|notebook_launcher|import ray|from ray\b"


def started_alone(script: str, env: dict[str, str]) -> dict[str, str]:
    """Returns each such file of the workspace, as `script` names it, with the name of its interpreter."""
    if re.search(r"RANK|WORLD_SIZE", script) or "WORLD_SIZE" in env:
        return {}  # The job tells its nodes apart by itself.
    found = {}
    for python, path in re.findall(_CALL, script):
        text = read_file(os.path.join(env["FARCAST_WORKSPACE"], path)) or b""
        if re.search(_USES_LIBRARY, text) and re.search(_TRAINS, text) and not re.search(_ARRANGES_ITSELF, text):
            found[path] = python
    return found
