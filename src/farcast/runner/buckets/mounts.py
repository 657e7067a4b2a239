"""Inputs that are streamed. A whole file that a mount could not upload by the job's end becomes an output."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

from farcast.runner.resources.processes import MARKER, which
from farcast.runner.shared import programs
from farcast.runner.shared.files import list_folder, private_folder, read_file, remove_file, remove_tree
from farcast.runner.shared.rclone import BucketError, OutageWatch
from farcast.runner.storage.root import MOUNTS, NodeError, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from farcast.runner.protocol.spec import RemoteInput
    from farcast.runner.shared.rclone import Bucket
    from farcast.runner.storage.root import JobFolder


_COPY_INSTEAD = "Use `mode: copy`, which fetches the data before the job starts"
_DEFAULT_CACHE = 20
"""Gigabytes, or a quarter of the free space if that is less."""


def fuse_lack(*, for_docker: bool) -> str | None:
    if sys.platform != "linux":
        return "this node is no Linux machine"
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "you may not use /dev/fuse on this node" if os.path.exists("/dev/fuse") else "this node has no /dev/fuse"
    if not _fusermount():
        return "`fusermount3` (the package fuse3) is not installed"
    if for_docker and not _may_share():
        return "Docker can enter your mounts only with `user_allow_other` in /etc/fuse.conf"
    return None


def require_fuse(*, for_docker: bool) -> None:
    if lack := fuse_lack(for_docker=for_docker):
        raise NodeError(f"`mode: stream` needs FUSE, but {lack}. {_COPY_INSTEAD}")


class Mount:
    def __init__(self, folder: JobFolder, given: RemoteInput, target: str, index: int) -> None:
        self.pid = 0
        self._folder = folder
        self._given = given
        self._target = target
        self._cache = private_folder(folder.file("mounts", str(index)))
        self._log = os.path.join(self._cache, "log")

    def start(self, bucket: Bucket, check: Callable[[], None], *, shared: bool) -> None:
        """Mounts the bucket. `shared` says that a container's user has to enter the mount too."""
        if _is_mounted(self._target):
            if any(other.name.startswith(self._folder.name.rpartition("-")[0]) for other in self._holders()):
                return  # Another rank of this job on the same machine has mounted it.
            raise NodeError(f"something is already mounted at {self._target}. Unmount it, or choose another path")
        try:
            os.makedirs(self._target, exist_ok=True)
        except PermissionError:
            raise NodeError(f"you may not create {self._target} here. Mount it under `~`, or use an `image`") from None
        if os.listdir(self._target):
            raise NodeError(f"cannot mount {bucket.url} at {self._target}, which has files. Choose an empty folder")
        entry = {"target": self._target, "cache": self._cache, "number": self._given["number"]}
        entry["inside"] = bucket.root.partition(":")[2]
        write_json(self._folder.file(MOUNTS), [*(read_json(self._folder.file(MOUNTS)) or ()), entry])
        arguments = ["mount", bucket.root, self._target, "--log-level=ERROR", *self._options(shared=shared)]
        with bucket.prepared(*arguments) as (command, env, keep), open(self._log, "ab") as log:
            env = {**env, MARKER: self._folder.name, "PATH": self._path(env)}
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, env=env, pass_fds=keep, cwd="/", start_new_session=True, **streams)  # type: ignore[call-overload]
        self.pid, self._process, self._bucket = process.pid, process, bucket
        while not _is_mounted(self._target):
            if process.poll() is not None:
                said = (read_file(self._log) or b"").decode(errors="replace")
                raise NodeError(f"{bucket.error('mount', said)}. {_COPY_INSTEAD}")
            check()
            time.sleep(0.01)

    def flush(self, pause: Callable[[float], object]) -> None:
        """Waits until every write is in the bucket, or rclone has failed at one, and ends rclone."""
        if not self.pid:
            return
        logged, outages = os.path.getsize(self._log), OutageWatch(self._bucket)
        with contextlib.suppress(BucketError):
            while self._process.poll() is None and any(_unsent(self._cache)) and os.path.getsize(self._log) == logged:
                outages.check()
                pause(0.1)
        self._process.send_signal(signal.SIGTERM)
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _holders(self) -> list[JobFolder]:
        jobs = self._folder.root.jobs()
        return [job for job in jobs if any(m["target"] == self._target for m in read_json(job.file(MOUNTS)) or ())]

    def _options(self, *, shared: bool) -> list[str]:
        disk = os.statvfs(self._cache)
        size = self._given["cache"] or min(_DEFAULT_CACHE, disk.f_bavail * disk.f_frsize / 2**32)
        options = ["--vfs-cache-mode=full", f"--vfs-cache-max-size={max(1, int(size * 2**20))}k", "--transfers=16"]
        options += [f"--cache-dir={self._cache}", "--vfs-cache-poll-interval=2s", "--vfs-write-back=1s"]
        options += ["--use-server-modtime", "--vfs-fast-fingerprint", "--vfs-read-chunk-size=32M"]
        options += ["--file-perms=0777"]  # A store keeps no modes, so a script runs only if every file may.
        options += ["--dir-cache-time=10s"] if self._given["writable"] else ["--read-only"]
        return [*options, "--allow-other"] if shared and _may_share() else options

    def _path(self, env: dict[str, str]) -> str:
        """A PATH on which rclone finds `fusermount3`. FUSE 2's program does the same under another name."""
        if not which("fusermount3"):
            os.symlink(str(_fusermount()), os.path.join(self._cache, "fusermount3"))
        return f"{env.get('PATH', os.defpath)}:{self._cache}"


def clear(folder: JobFolder, warn: Callable[[str], None]) -> None:
    """Unmounts, once rclone is gone. The record stays while a mount does, and keeps the workspace from being used."""
    entries = read_json(folder.file(MOUNTS)) or []
    for entry in reversed(entries):
        if folder.is_here() and _is_mounted(entry["target"]):
            programs.run([_fusermount() or "umount", "-u", "-z", entry["target"]], seconds=60)
        whole = True
        for name, path, complete in _unsent(entry["cache"]) if entry["number"] else ():
            if complete:
                kept = folder.file("outputs", str(entry["number"]), os.path.relpath(name, entry["inside"]))
                os.makedirs(os.path.dirname(kept), exist_ok=True)
                os.rename(path, kept)
            else:
                whole = False
                warn(f"the mount ended while {name} was open. What was written to it is in {path}")
        if whole:
            remove_tree(entry["cache"])
    if not any(_is_mounted(entry["target"]) for entry in entries):
        remove_file(folder.file(MOUNTS))
        for entry in entries:
            with contextlib.suppress(OSError):
                os.rmdir(entry["target"])


def _unsent(cache: str) -> Iterator[tuple[str, str, bool]]:
    """Name in the store, path in the cache, and whether all of it is there, for each file not yet uploaded."""
    for remote in list_folder(os.path.join(cache, "vfsMeta")):
        top = os.path.join(cache, "vfsMeta", remote)
        for folder, _, names in os.walk(top):
            for name in names:
                inner = os.path.relpath(os.path.join(folder, name), top)
                path, state = os.path.join(cache, "vfs", remote, inner), read_json(os.path.join(folder, name))
                if (state is None or state["Dirty"]) and os.path.exists(path):
                    present = sum(part["Size"] for part in (state or {}).get("Rs") or ())
                    was_there = bool(state and state["Fingerprint"])
                    yield inner, path, not was_there or present >= os.path.getsize(path)


def _is_mounted(path: str) -> bool:
    """Whether the path is a mount, without touching it. A mount whose rclone is gone fails every call."""
    wanted = os.fsencode(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], wanted)
    return any(line.split(b" ")[1] == escaped for line in (read_file("/proc/self/mounts") or b"").splitlines())


def _fusermount() -> str | None:
    return which("fusermount3") or which("fusermount")


def _may_share() -> bool:
    try:
        return not os.getuid() or bool(re.search(rb"^\s*user_allow_other", read_file("/etc/fuse.conf") or b"", re.M))
    except OSError:
        return False
