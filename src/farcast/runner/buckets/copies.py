"""Inputs that are copied: a mirror per cluster, and hard links from it to where a job wants the files.

A mirror's files are replaced, never rewritten, so bringing it up to date does not touch a running job.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import tempfile

from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import Lock, private_folder, remove_file, remove_tree
from farcast.runner.shared.filters import Filters
from farcast.runner.storage.root import NodeError, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from farcast.runner.buckets.access import Access
    from farcast.runner.protocol.spec import RemoteInput
    from farcast.runner.shared.rclone import Bucket
    from farcast.runner.storage.root import Root

FLAGS = ["--transfers=32", "--checkers=16", "--fast-list", "--use-server-modtime", "--buffer-size=4M"]
"""The store's time for an object comes with the listing. The object's own time would cost a request each."""


class Mirror:
    def __init__(self, root: Root, cluster: str, given: RemoteInput) -> None:
        self._given = given
        self._folder = root.folder("mirrors", cluster, given["identity"])
        self._files = os.path.join(self._folder, "files")
        self._state = os.path.join(self._folder, "state.json")
        self.lock = Lock(os.path.join(self._folder, "lock"))

    def is_current_for(self, launch: str | None) -> bool:
        """Whether this launch has brought the mirror up to date. With None, any launch counts."""
        state = read_json(self._state)
        return bool(state and launch in (None, state["launch"]) and self._count() >= state.get("files", 0))

    def update(self, access: Access, launch: str, check: Callable[[], None]) -> None:
        remove_file(self._state)
        private_folder(self._files)
        if self._given["store"] is None:
            from farcast.runner.shared import web

            web.mirror(access.address(self._given), self._given["url"], os.path.join(self._files, "file"), check)
            single: str | None = "file"
        else:
            single = self._sync(access.bucket(self._given["store"], check))
        write_json(self._state, {"launch": launch, "single": single, "files": self._count()})

    def place(self, target: str, ledger: str, *, own: bool, check: Callable[[], None]) -> list[str]:
        """Links the files to `target`, and returns the user's files that stand in the way.

        `own` says that the target is in a workspace, which has no files of the user's.
        """
        state, files = read_json(self._state), dict(_files_in(self._files))
        if not state or len(files) < state.get("files", 0):
            raise NodeError(f"files of {self._given['url']} have been purged from {self._folder}. Run the job again")
        single = state["single"]
        if single and (self._given["path"].endswith("/") or self._given["path"] in (".", "~")):
            target = os.path.join(target, self._given["url"].rpartition("/")[2])
        files = {"": os.path.join(self._files, single)} if single else files
        if not single:
            _make_folder(target, own=own)
        linker = _Linker(target, ledger, own=own)
        return linker.place(files, check, keep_theirs=self._given["existing"] == "keep")

    def _count(self) -> int:
        return sum(1 for _ in _files_in(self._files))

    def _sync(self, bucket: Bucket) -> str | None:
        """Returns the file's name if the location is one file."""
        if self._given["untested"]:
            bucket.test_reading(may_be_empty=False, create=self._given["create"])
        with contextlib.ExitStack() as stack:
            chosen = []
            if self._given["filters"] and not bucket.is_file():
                # rclone's own filters read the same patterns differently.
                names = bucket.run("read", "lsf", "-R", "--files-only", "--fast-list", bucket.root).split("\n")[:-1]
                listed = stack.enter_context(tempfile.NamedTemporaryFile(dir=self._folder, buffering=0))
                listed.write(os.fsencode("\n".join(filter(Filters(self._given["filters"]).keep, names))))
                chosen = ["--files-from-raw", listed.name, "--delete-excluded"]
            bucket.run("read", "sync", *FLAGS, *chosen, bucket.root, self._files)
        name = bucket.root.rpartition("/")[2]
        return name if os.path.isfile(os.path.join(self._files, name)) and bucket.is_file() else None


def ledger_of(folder: str, target: str) -> str:
    return os.path.join(folder, digest_of(os.fsencode(target)) + ".links")


def _files_in(top: str) -> Iterator[tuple[str, str]]:
    for folder, _, names in os.walk(top):
        prefix = folder[len(top) :] + "/"
        for name in names:
            yield prefix + name, f"{folder}/{name}"


def _make_folder(path: str, *, own: bool) -> None:
    if own and os.path.lexists(path) and not stat.S_ISDIR(os.lstat(path).st_mode):
        remove_file(path)
    try:
        os.makedirs(path, exist_ok=True)
    except PermissionError:
        raise NodeError(f"you may not create {path} on this node. Put the input under `~`, or use an `image`") from None


class _Linker:
    """Links files into place. Its ledger has the size and time of each, which tells them from the user's files."""

    def __init__(self, target: str, ledger: str, *, own: bool) -> None:
        self._target = target
        self._ledger = ledger
        self._own = own
        self._placed: dict[str, list[int]] = read_json(ledger) or {}

    def place(self, files: dict[str, str], check: Callable[[], None], *, keep_theirs: bool) -> list[str]:
        wanted = {name: _stamp(os.lstat(source)) for name, source in files.items()}
        due, theirs = [], []
        for name in [*(self._placed.keys() - files.keys()), *files]:
            try:
                found = _stamp(os.lstat(self._target + name))
            except (FileNotFoundError, NotADirectoryError):
                if name in files:
                    due.append((name, False))
                continue
            if found != wanted.get(name):
                if found == self._placed.get(name) or (self._own and name in files):
                    due.append((name, True))
                elif name in files:
                    theirs.append(name)
        if theirs and not keep_theirs:
            return [self._target + name for name in theirs]
        folders = set()
        for count, (name, exists) in enumerate(due):
            if not count % 1024:
                check()
            if exists:
                remove_tree(self._target + name)
            if name in files:
                if (folder := os.path.dirname(self._target + name)) not in folders:
                    _make_folder(folder, own=self._own)
                    folders.add(folder)
                _link(files[name], self._target + name)
        if due or wanted != self._placed:
            write_json(self._ledger, {name: wanted[name] for name in wanted.keys() - set(theirs)})
        return [self._target + name for name in theirs]


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP):
            raise
        try:
            shutil.copy2(source, target)
        except BaseException:
            remove_file(target)
            raise
