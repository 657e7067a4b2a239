"""dstack's `resources`: ranges such as `1..8` and `24GB..`, and the packed forms of `gpu` and `cpu`."""

import re
from collections.abc import Callable

from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node

_VENDORS = {name: name for name in ("nvidia", "amd", "google", "intel", "tenstorrent")}
_VENDORS |= {"tpu": "google", "tt": "tenstorrent"}


def machine_of(resources: Section) -> Draft:
    source = resources.source
    cpu = source.section(_long_form(resources.node("cpu"), source, _cpu_key))
    disk = resources.node("disk")
    if disk and disk.get("size"):
        disk = source.section(disk).node("size")
    return {
        "cpus": _above_zero(_lower_bound(cpu.node("count"), source)),
        "arch": cpu.node("arch"),
        "memory": _above_zero(_lower_bound(resources.node("memory"), source)),
        "shared_memory": resources.node("shm_size"),
        "disk": _above_zero(_lower_bound(disk, source)),
        "gpus": _gpus(source.section(_long_form(resources.node("gpu"), source, _gpu_key))),
    }


def _gpus(gpu: Section) -> Draft | None:
    source = gpu.source
    count, vendor = gpu.node("count"), gpu.node("vendor")
    names = [(item, source.text(item) or "") for item in gpu.items("name")]
    gpus = {
        "names": [item.beside(name) for item, text in names for name in text.split(",")],
        "count": count and (_lower_bound(count, source) or 0),
        "vram": _above_zero(_lower_bound(gpu.node("memory"), source)),
        "node_vram": _above_zero(_lower_bound(gpu.node("total_memory"), source)),
        "compute_capability": gpu.node("compute_capability"),
        "vendor": vendor and vendor.beside(_VENDORS.get(text := (source.text(vendor) or "").lower(), text)),
    }
    return gpus if gpu.place else None


def _cpu_key(token: str) -> str:
    return "arch" if token[:1].isalpha() else "count"


def _gpu_key(token: str) -> str:
    if token.lower() in _VENDORS:
        return "vendor"
    if token[:1].isalpha():
        return "name"
    return "memory" if re.search("[A-Za-z]", token) else "count"


def _long_form(node: Node | None, source: Source, key_of: Callable[[str], str]) -> Node | None:
    """Expands `nvidia:A100:40GB:2` into the mapping that it stands for. Its parts come in any order."""
    if node is None or isinstance(node.value, dict):
        if node and node.base and (base := _long_form(node.base.named(node.origin or ""), source, key_of)):
            return base.merged(node.beside(node.value))
        return node.beside({"count": node}) if node and (node.get("min") or node.get("max")) else node
    parts: dict[str, Node] = {}
    for token in (source.text(node) or "").replace(" ", "").split(":"):
        if not token or key_of(token) in parts:
            source.error(node, "has an empty or repeated part. Write it as in `A100:40GB:2` or `x86:8..`.")
            return None
        parts[key_of(token)] = node.beside(token)
    return node.beside(parts)


def _lower_bound(node: Node | None, source: Source) -> Node | None:
    if node is None:
        return None
    if isinstance(node.value, dict):
        bounds = source.section(node)
        low, high = bounds.node("min"), bounds.node("max")
    else:
        start, _, end = (source.text(node) or "").replace(" ", "").partition("..")
        low, high = (node.beside(text) if text else None for text in (start, end))
    if high and not (low and low.value == high.value):
        source.warn(node, "has an upper bound, which has no effect: Farcast takes the cheapest machine that is enough.")
    return low


def _above_zero(node: Node | None) -> Node | None:
    return None if node and re.fullmatch(r"0+[A-Za-z]*", str(node.value)) else node
