"""SkyPilot's `file_mounts` and `volumes`."""

import posixpath
from typing import Literal

from farcast.formats.paths import copied_input
from farcast.formats.skypilot.runtime import node_path
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node, tree_of
from farcast.model.job import is_url
from farcast.model.names import cloud_name

_SCHEMES = {"gcs": "gs", "azure": "az", "ibm": "cos", "coreweave": "cw"}
_STORE_OF_CLOUD = {"gcp": "gcs", "azure": "azure"}
_TARGETS_CHOICE = "the target decides the kind of volume"
_Mode = Literal["MOUNT", "COPY", "MOUNT_CACHED"]


def add_file_mounts(job: Draft, mounts: dict[str, Node], source: Source) -> None:
    for path, node in mounts.items():
        if isinstance(node.value, dict):
            _add_storage(job, node_path(path), source.section(node))
        elif location := source.from_here(node):
            job["inputs"][node_path(path)] = copied_input(node_path(path), location)
        elif (node.is_null and not node.is_removal) or not node.value:
            source.error(node, "is empty. Name a local path or a bucket.")


def add_volumes(job: Draft, volumes: dict[str, Node], source: Source) -> None:
    for path, node in volumes.items():
        if isinstance(node.value, dict):
            volume = source.section(node)
            job["volumes"][path] = node.beside(
                _present(name=volume.node("name"), size=volume.node("size"), sub_path=volume.node("sub_path"))
            )
            volume.drop(dict.fromkeys(("type", "config", "labels"), _TARGETS_CHOICE))
        else:
            job["volumes"][path] = node


def bucket_url(store: str, name: str) -> str:
    return f"{_SCHEMES.get(store.lower(), store.lower())}://{name}"


def _present(**nodes: Node | None) -> dict[str, Node]:
    return {key: node for key, node in nodes.items() if node}


def _add_storage(job: Draft, path: str, storage: Section) -> None:
    source = storage.source
    assert storage.place is not None
    name, store, origins = storage.node("name"), storage.text("store"), storage.items("source")
    mode = storage.read("mode", _Mode) or "MOUNT"
    config = storage.section("config")
    storage.accept("type")
    if (persistent := storage.node("persistent")) and source.read(persistent, bool) is False and store != "volume":
        source.warn(persistent, "has no effect: Farcast never deletes a bucket.")
    if store == "volume":
        job["volumes"][path] = storage.place.beside(_present(name=name, size=config.node("disk_size")))
        config.drop(dict.fromkeys(("disk_tier", "storage_type", "attach_mode"), _TARGETS_CHOICE))
        path, mode = posixpath.join(path, "data"), "COPY"
    options = config.section("mount_cached", "mount")
    read_only = options.read("read_only", bool)
    streamed = {"mode": "stream", "writable": not read_only, "cache": options.node("vfs_cache_max_size")}
    for option in options.rest().values():
        source.warn(option, "has no effect: Farcast tunes its mounts itself.")
    for node in origins or ([name] if name else []):
        if node.value == "":
            source.report.missing_here(node, node.origin, f"`{node.origin}` is empty. Fill it in, or its variable.")
    how = {} if mode == "COPY" else streamed
    for origin in filter(None, map(source.from_here, origins)):
        location = str(origin.value)
        if is_url(location):
            job["inputs"][path] = {"from": origin, **how}
            continue
        several = isinstance((storage.node("source") or origin).value, list)
        inside = posixpath.join(path, posixpath.basename(location.rstrip("/"))) if several else path
        job["inputs"][inside] = copied_input(inside, origin)
        if how:
            source.warn(origin, "is copied straight to the nodes, so what the job writes there reaches no bucket.")
    if origins or store == "volume":
        return
    if name is None:
        source.error(storage.place, "needs a `source` or a `name`. Add one.")
    elif bucket := source.text(name):
        clouds = tree_of(job["resources"].get("clouds") or [""]).to_data()
        store = store or _STORE_OF_CLOUD.get(cloud_name(str(clouds[0])), "s3")
        job["inputs"][path] = {"from": name.beside(bucket_url(store, bucket)), "create": True, **how}
