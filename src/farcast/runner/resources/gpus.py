"""Finds a node's GPUs with the vendors' own tools."""

from __future__ import annotations

import json
import os
import time

from farcast.runner.resources.processes import which
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.machine import Gpu
    from farcast.runner.storage.root import Root

_CACHE_SECONDS = 600
_TOOL_TIMEOUT = 60
_AMD_USED = "vram total used memory (b)"


class _ToolError(Exception):
    pass


def detect(root: Root, *, fresh: bool = False) -> tuple[list[Gpu], str | None]:
    """The GPUs that this user may use, and what went wrong if a tool failed."""
    tools = [tool for tool in (_nvidia_smi(), _rocm_smi()) if tool]
    if not tools:
        return [], None
    # Without the persistence daemon, nvidia-smi takes seconds.
    cached = None if fresh else read_json(root.host_file("gpus.json"))
    if cached and cached["tools"] == tools and 0 <= time.time() - cached["time"] < _CACHE_SECONDS:
        return _visible(cached["gpus"]), None
    problem = None
    for tool in tools:
        try:
            gpus = _amd(tool) if tool.endswith("rocm-smi") else _nvidia(tool)
        except _ToolError as error:
            problem = problem or str(error)
        else:
            if gpus:
                write_json(root.host_file("gpus.json"), {"tools": tools, "time": time.time(), "gpus": gpus})
                return _visible(gpus), None
    return [], problem


def least_used_first(indexes: list[int]) -> list[int]:
    """People also use GPUs without Farcast. Given a choice, those with a gigabyte or more in use come last."""
    tool = _nvidia_smi()
    try:
        used = {int(index): _number(memory) or 0 for index, memory in _query(tool, "index,memory.used")} if tool else {}
    except (_ToolError, ValueError):
        return indexes
    return sorted(indexes, key=lambda index: (used.get(index, 0) // 1024, index))


def use(leased: list[int] | None) -> dict[str, list[float]]:
    """Each GPU's percent busy and bytes in use, by index. Without `leased`, it covers the GPUs of this process."""
    try:
        if tool := _nvidia_smi():
            rows = [row for row in _query(tool, "index,uuid,utilization.gpu,memory.used") if len(row) == 4]
            found = [(int(row[0]), row[1], _number(row[2]), (_number(row[3]) or 0) * 2**20) for row in rows]
        elif tool := _rocm_smi():
            found = [
                (index, "", _number(facts.get("gpu use (%)", "")), _number(facts.get(_AMD_USED, "")) or 0)
                for index, facts in _cards(tool, "--showuse").items()
            ]
        else:
            return {}
    except _ToolError:
        return {}
    if leased is None:
        leased = [gpu["index"] for gpu in _visible([_gpu(gpu[0], gpu[1], "", 0, None) for gpu in found])]
    return {str(index): [busy or 0, memory] for index, _, busy, memory in found if index in leased}


def _rocm_smi() -> str | None:
    return which("rocm-smi") or which("/opt/rocm/bin/rocm-smi")


def _nvidia_smi() -> str | None:
    return which("nvidia-smi") or which("/usr/lib/wsl/lib/nvidia-smi")


def _nvidia(tool: str) -> list[Gpu]:
    try:
        rows = _query(tool, "index,uuid,memory.total,compute_cap,name")
    except _ToolError:  # Older drivers do not know compute_cap.
        rows = [[*row[:3], "", *row[3:]] for row in _query(tool, "index,uuid,memory.total,name")]
    return [
        _gpu(int(row[0]), row[1], ", ".join(row[4:]), (_number(row[2]) or 0) / 2**10, _number(row[3]))
        for row in rows
        if len(row) >= 5
    ]


def _query(tool: str, fields: str) -> list[list[str]]:
    lines = _run(tool, f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()
    rows = [[cell.strip() for cell in line.split(",")] for line in lines]
    return [row for row in rows if row[0].isdigit()]


def _amd(tool: str) -> list[Gpu]:
    gpus = []
    for index, facts in sorted(_cards(tool, "--showproductname").items()):
        memory = (_number(facts.get("vram total memory (b)", "")) or 0) / 2**30
        gpus.append(_gpu(index, "", facts.get("card series") or "AMD GPU", memory, None))
    return gpus


def _cards(tool: str, option: str) -> dict[int, dict[str, str]]:
    text = _run(tool, option, "--showmeminfo", "vram", "--json")
    try:
        cards = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except ValueError:
        raise _ToolError(f"{tool} did not print JSON") from None
    return {
        int(card[4:]): {key.lower(): value for key, value in facts.items()}  # The case differs between releases.
        for card, facts in cards.items()
        if card.startswith("card") and card[4:].isdigit()
    }


def _gpu(index: int, uuid: str, name: str, vram: float, capability: float | None) -> Gpu:
    return {"index": index, "uuid": uuid, "name": name, "vram": vram or None, "compute_capability": capability}


def _visible(gpus: list[Gpu]) -> list[Gpu]:
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return gpus
    names = [name.strip() for name in allowed.split(",")]
    uuids = tuple(name for name in names if name.startswith("GPU-"))
    return [gpu for gpu in gpus if str(gpu["index"]) in names or gpu["uuid"].startswith(uuids)]


def _run(*command: str) -> str:
    import subprocess

    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TOOL_TIMEOUT, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _ToolError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace").strip().partition("\n")[0]
        raise _ToolError(f"{command[0]} failed: {said}")
    return done.stdout.decode(errors="replace")


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
