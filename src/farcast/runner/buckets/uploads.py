"""Outputs that go to buckets. An object appears whole or not at all, and rclone compares its checksum."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time

from farcast.runner.protocol.manifest import EMPTY_FOLDER, digest_of_file, is_log
from farcast.runner.shared.entries import DIGEST, NAME, NUMBER, SIZE, TARGET
from farcast.runner.shared.files import temporary_name
from farcast.runner.shared.filters import Filters
from farcast.runner.shared.rclone import BucketError
from farcast.runner.storage import live, outputs
from farcast.runner.storage.root import NodeError, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from farcast.runner.buckets.access import Access
    from farcast.runner.protocol.answers import OutputEntry
    from farcast.runner.protocol.spec import RemoteOutput, Spec
    from farcast.runner.shared.rclone import Bucket
    from farcast.runner.storage.root import JobFolder

_FLAGS = ["--transfers=16", "--checkers=16", "--s3-chunk-size=16M", "--azureblob-upload-concurrency=8"]
_LINK = ".rclonelink"
"""A bucket has no links. rclone keeps one as a file with this ending, which holds its target."""


def files_of(folder: JobFolder, output: RemoteOutput) -> dict[str, tuple[str, OutputEntry]]:
    """The path and entry of each file that an ended job has for this output, by name."""
    spec = folder.spec()
    keep = Filters(output["filters"], skipped=1 if spec and spec["lane"] else 0).keep
    found = outputs.listing(folder)
    return {
        entry[NAME]: (path, entry) for path, entry in found if entry[NUMBER] == output["number"] and keep(entry[NAME])
    }


def agree_on_names(folder: JobFolder, spec: Spec, gather: Callable[[str, object], list[Any] | None]) -> None:
    """Decides which node keeps a file name that several have.

    Where the files differ, the first node keeps the name. Where they are equal, only the first node uploads.
    """
    files = {
        f"{output['store']}\0{name}": found
        for output in spec["remote_outputs"]
        for name, found in files_of(folder, output).items()
    }
    names = gather("names", list(files))
    if names is None:
        return
    others = {name for rank, theirs in enumerate(names) if rank != spec["rank"] for name in theirs}
    own = {name: str(files[name][1][TARGET:]) for name in others & files.keys()}
    if (digests := gather("digests", own)) is None:
        return
    first = {name: theirs[name] for theirs in reversed(digests[: spec["rank"]]) for name in theirs if name in own}
    write_json(folder.file("rivals.json"), {name: digest == own[name] for name, digest in first.items()})


def deliver(
    folder: JobFolder, spec: Spec, access: Access, check: Callable[[], None], under: str = "", *, is_late: bool = False
) -> list[str]:
    """Uploads the outputs that are not in their bucket yet, into its folder `under`. Returns what went wrong.

    `is_late` says that they were sealed some time ago, so their digests are compared first.
    """
    done, problems = read_json(folder.file(outputs.UPLOADED)) or {}, []
    rivals = read_json(folder.file("rivals.json"))
    for output in spec["remote_outputs"]:
        if str(output["number"]) in done:
            continue
        named, sizes = {}, []
        for name, (path, entry) in files_of(folder, output).items():
            if is_late and entry[DIGEST] not in (None, _digest(path, entry[SIZE])):
                os.rename(path, temporary_name(folder.file("damaged")))  # It now counts as gone.
                continue
            if (prefix := under or _prefix(f"{output['store']}\0{name}", spec["rank"], rivals)) is not None:
                named[os.path.join(prefix, name)] = path
                sizes.append(entry[SIZE])
        try:
            if named:
                _copy(access.bucket(output["store"], check), named, "--checksum")
        except (BucketError, NodeError, OSError) as error:
            problems.append(str(error))
            continue
        done[str(output["number"])] = {"to": output["url"], "files": len(sizes), "bytes": sum(sizes)}
        write_json(folder.file(outputs.UPLOADED), done)
    return problems


def _prefix(key: str, rank: int, rivals: dict[str, bool] | None) -> str | None:
    """Returns the folder in the bucket for this rank's file, or None if a lower rank uploads an equal one.

    `rivals` says, for each name that a lower rank has too, whether the two files are equal.
    """
    if rivals is None:  # The nodes could not compare their files, so any of rank 0's could have this name.
        return f"node-{rank}" if rank else ""
    if key not in rivals:
        return ""
    return None if rivals[key] else f"node-{rank}"


def warnings_of_other_objects(
    folder: JobFolder, spec: Spec, access: Access, check: Callable[[], None]
) -> Iterator[str]:
    """Yields a warning for each destination that has other objects too. Nothing in a bucket is ever deleted."""
    stores: dict[str, tuple[str, set[str]]] = {}
    for output in spec["remote_outputs"]:
        if output["number"] <= len(spec["outputs"]):  # The others are writable mounts.
            stores.setdefault(output["store"], (output["url"], set()))[1].update(files_of(folder, output))
    # What other nodes and trial workers upload is known here only by being new.
    age = time.time() - os.stat(folder.file("spec.json")).st_mtime + 1
    older = ["--use-server-modtime", f"--min-age={age:.0f}s"] if spec["hosts"][1:] or spec["lane"] else []
    for store, (url, own) in stores.items():
        with contextlib.suppress(BucketError):  # The login may have no right to list.
            bucket = access.bucket(store, check)
            listed = bucket.run("read", "lsf", "-R", "--files-only", *older, bucket.root, hasty=True) if own else ""
            if others := [name for name in listed.splitlines() if not {name, name[: -len(_LINK)]} & own]:
                more = f" and {len(others) - 1:,} more objects" if len(others) > 1 else ""
                remedy = "`{job_id}` in the URL keeps jobs apart"
                yield f"{url} also has {others[0]}{more}, which this job did not leave. {remedy}"


def deliver_part(folder: JobFolder, output: RemoteOutput, bucket: Bucket, entries: list[OutputEntry]) -> None:
    """Uploads one trial's files of an output ahead of the rest."""
    own = [entry for entry in entries if entry[NUMBER] == output["number"] and entry[DIGEST] != EMPTY_FOLDER]
    if files := {entry[NAME]: path for path, entry in outputs.locate(folder, own)}:
        _copy(bucket, files, "--checksum", "--no-traverse")


def restore(bucket: Bucket, path: str) -> None:
    """Fetches an output back to `path`, except for the files that are newer there."""
    name = os.path.basename(path)
    if not os.path.isdir(path) and bucket.is_file(name):
        bucket.run("read", "copyto", "--update", bucket.at(name), path)
    else:
        bucket.run("read", "copy", *_FLAGS, "--update", "--links", "--fast-list", bucket.root, path)


class Periodic:
    """Uploads one output of a running job at intervals."""

    def __init__(self, folder: JobFolder, output: RemoteOutput, path: str) -> None:
        self.output = output
        self.path = path
        self.due = time.monotonic() + (output["every"] or 0)
        self._folder = folder
        self._sent: dict[str, int] = {}

    def upload(self, bucket: Bucket) -> None:
        found = live.listing(self._folder, [self.output["number"]]).files
        changed = {entry[NAME]: (path, os.lstat(path).st_ctime_ns) for path, entry in found}
        changed = {name: one for name, one in changed.items() if self._sent.get(name) != one[1]}
        if changed:
            files = {name: path for name, (path, _) in changed.items()}
            _copy(bucket, files, "--checksum", "--no-traverse", "--retries=1", is_live=True)
            self._sent.update((name, at) for name, (_, at) in changed.items())


def _copy(bucket: Bucket, files: dict[str, str], *flags: str, is_live: bool = False) -> None:
    """A tree of links gives each file its name in the bucket, wherever it lies and whatever letters that has."""
    with tempfile.TemporaryDirectory(prefix="farcast-") as tree:
        for name, path in files.items():
            os.makedirs(os.path.dirname(staged := os.path.join(tree, name)), exist_ok=True)
            if os.path.islink(path):
                with open(staged + _LINK, "wb") as file:
                    file.write(os.fsencode(os.readlink(path)))
            elif is_live and is_log(name):
                shutil.copy2(path, staged)  # rclone gives up on a file that grows.
            else:
                os.symlink(path, staged)
        bucket.run("write", "copy", *_FLAGS, *flags, "--copy-links", tree, bucket.root)


def _digest(path: str, size: int) -> str | None:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return digest_of_file(file.fileno(), size)
    return None
