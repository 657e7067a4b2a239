"""Outputs that go to buckets. An object appears whole or not at all, and rclone compares its checksum."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import stat
import sys
import tempfile
import time

from farcast.runner.protocol.manifest import digest_of_file
from farcast.runner.shared.filters import Filters
from farcast.runner.shared.rclone import BucketError
from farcast.runner.storage import outputs
from farcast.runner.storage.root import NodeError, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.buckets.access import Access
    from farcast.runner.protocol.spec import RemoteOutput, Spec
    from farcast.runner.shared.rclone import Bucket
    from farcast.runner.storage.root import JobFolder

_FLAGS = ["--transfers=16", "--checkers=16", "--s3-chunk-size=16M", "--azureblob-upload-concurrency=8"]
_LINK = ".rclonelink"
"""A bucket has no links. rclone keeps one as a file with this ending, which holds its target."""
_QUIET = 10
_SET_SIGNAL, _SET_LEASE = 10, 1024


def chosen(folder: JobFolder, output: RemoteOutput) -> dict[str, tuple[str, int]]:
    """The path and size of each file that an ended job has for this output, by name."""
    spec = folder.spec()
    keep = Filters(output["filters"], skipped=int(bool(spec and spec["lane"]))).keep
    found = outputs.listing(folder)
    return {
        name: (path, size) for path, (number, name, _, size, *_) in found if number == output["number"] and keep(name)
    }


def agree_on_names(folder: JobFolder, spec: Spec, gather: Callable[[str, object], list[Any] | None]) -> None:
    """Decides which node keeps a file name that several have.

    Where the files differ, the first node keeps the name. Where they are equal, only the first node uploads.
    """
    files = {
        f"{output['store']}\0{name}": found
        for output in spec["remote_outputs"]
        for name, found in chosen(folder, output).items()
    }
    names = gather("names", list(files))
    if names is None:
        return
    others = {name for rank, theirs in enumerate(names) if rank != spec["rank"] for name in theirs}
    own = {name: _digest(*files[name]) for name in others & files.keys()}
    if (digests := gather("digests", own)) is None:
        return
    first = {name: theirs[name] for theirs in reversed(digests[: spec["rank"]]) for name in theirs if name in own}
    write_json(folder.file("rivals.json"), {name: digest == own[name] for name, digest in first.items()})


def deliver(folder: JobFolder, spec: Spec, access: Access, check: Callable[[], None], under: str = "") -> list[str]:
    """Uploads the outputs that are not in their bucket yet, into its folder `under`. Returns what went wrong."""
    done, problems = read_json(folder.file(outputs.UPLOADED)) or {}, []
    rivals = read_json(folder.file("rivals.json"))
    for output in spec["remote_outputs"]:
        if str(output["number"]) in done:
            continue
        files, named = chosen(folder, output), {}
        for name, (path, _) in files.items():
            # Without word from the other nodes, any of their files could have this name.
            is_twin = (
                rivals.get(f"{output['store']}\0{name}") if rivals is not None else False if spec["rank"] else None
            )
            if under or not is_twin:
                named[os.path.join(under or ("" if is_twin is None else f"node-{spec['rank']}"), name)] = path
        try:
            if named:
                _copy(access.bucket(output["store"], check), named, "--checksum")
        except (BucketError, NodeError, OSError) as error:
            problems.append(str(error))
            continue
        sizes = [files[name][1] for name in files if under or not (rivals or {}).get(f"{output['store']}\0{name}")]
        done[str(output["number"])] = {"to": output["url"], "files": len(sizes), "bytes": sum(sizes)}
        write_json(folder.file(outputs.UPLOADED), done)
    return problems


def deliver_part(folder: JobFolder, output: RemoteOutput, bucket: Bucket, under: str) -> None:
    """Uploads one trial's folder of an output ahead of the rest."""
    top, keep = folder.file("outputs", str(output["number"]), under), Filters(output["filters"]).keep
    found = (name for name, status in outputs.walk(top, None) if not stat.S_ISDIR(status.st_mode))
    if files := {f"{under}/{name}": f"{top}/{name}" for name in found if keep(name)}:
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
        self._keep = Filters(output["filters"]).keep
        self._under: str | None = None
        self._sent: dict[str, int] = {}

    def upload(self, bucket: Bucket) -> None:
        baseline = read_json(self._folder.file("baseline.json"))
        if baseline is None:  # A script that runs trial after trial is between two.
            return
        if (under := baseline["under"]) != self._under:
            self._under, self._sent = under, dict(baseline["start"][self.output["number"] - 1])
        source, changed, files = os.path.realpath(self.path), {}, {}
        for name, status in outputs.walk(source, self._folder.root.path):
            path, kept_as = (os.path.join(source, name), name) if name else (source, os.path.basename(source))
            is_new = not stat.S_ISDIR(status.st_mode) and self._sent.get(name) != status.st_ctime_ns
            if is_new and self._keep(kept_as) and not _is_being_written(path, status):
                changed[name], files[os.path.join(under, kept_as)] = status.st_ctime_ns, path
        if files:
            _copy(bucket, files, "--checksum", "--no-traverse", "--retries=1", live=True)
            self._sent.update(changed)


def _copy(bucket: Bucket, files: dict[str, str], *flags: str, live: bool = False) -> None:
    """A tree of links gives each file its name in the bucket, wherever it lies and whatever letters that has."""
    with tempfile.TemporaryDirectory(prefix="farcast-") as tree:
        for name, path in files.items():
            os.makedirs(os.path.dirname(staged := os.path.join(tree, name)), exist_ok=True)
            if os.path.islink(path):
                with open(staged + _LINK, "wb") as file:
                    file.write(os.fsencode(os.readlink(path)))
            elif live and _is_log(name):
                shutil.copy2(path, staged)  # rclone gives up on a file that grows.
            else:
                os.symlink(path, staged)
        bucket.run("write", "copy", *_FLAGS, *flags, "--copy-links", tree, bucket.root)


def _digest(path: str, size: int) -> str:
    if os.path.islink(path):
        return os.readlink(path)
    try:
        with open(path, "rb", buffering=0) as file:
            return digest_of_file(file.fileno(), size)
    except OSError:
        return os.urandom(8).hex()


def _is_log(name: str) -> bool:
    """Whether the file is a log. A log stays open for as long as the job runs, and any part of it is of use."""
    return name.endswith((".log", ".jsonl", ".csv", ".txt")) or "tfevents" in os.path.basename(name)


def _is_being_written(path: str, status: os.stat_result) -> bool:
    """Whether a process may still be writing the file. Half a checkpoint must not replace a whole one."""
    if stat.S_ISLNK(status.st_mode):
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            if sys.platform == "linux":
                # Linux refuses this lease while the file is open for writing. Breaking it sends a harmless signal.
                fcntl.fcntl(file, _SET_SIGNAL, signal.SIGURG)
                fcntl.fcntl(file, _SET_LEASE, fcntl.F_RDLCK)
                return False
    except BlockingIOError:
        return not _is_log(path)
    except OSError:
        pass
    return time.time() - status.st_mtime < _QUIET
