"""Everything that moves between one running job and its buckets, in the order that the supervisor needs it."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time

from farcast.runner.buckets import mounts, uploads
from farcast.runner.buckets.access import Access
from farcast.runner.buckets.copies import Mirror, ledger_of
from farcast.runner.shared.files import Lock
from farcast.runner.shared.rclone import BucketError
from farcast.runner.storage.disks import ledgers
from farcast.runner.storage.inputs import outside_path, report_theirs
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from farcast.runner.gang.watch import Watch
    from farcast.runner.protocol.answers import OutputEntry
    from farcast.runner.protocol.spec import Private, RemoteInput, Spec
    from farcast.runner.shared.rclone import Bucket
    from farcast.runner.storage.record import Record
    from farcast.runner.storage.root import JobFolder, Root

_INPUTS_AT_ONCE = 4
_BRIEF_OUTAGE = 30
"""Seconds."""


class _Cancelled(Exception):
    """Another thread has found that the work is not needed any more."""


def prefetch(root: Root, spec: Spec, private: Private, check: Callable[[], None]) -> None:
    """Fills the mirrors, for `offline` nodes that share this one's folder."""
    with _explained():
        for given in spec["remote_inputs"]:
            mirror = Mirror(root, spec["cluster"], given)
            with mirror.lock.acquire_checking(check):
                mirror.update(Access(root, private), spec["peers"]["token"], check)


class BucketTransfers:
    def __init__(self, folder: JobFolder, spec: Spec, private: Private, watch: Watch, record: Record) -> None:
        self._folder = folder
        self._spec = spec
        self._access = Access(folder.root, private)
        self._watch = watch
        self._record = record
        self._copied = [given for given in spec["remote_inputs"] if given["mode"] == "copy"]
        self._outputs = [] if spec["offline"] else spec["remote_outputs"]
        """The outputs that this node uploads itself."""
        self._mounts: list[mounts.Mount] = []
        self._cancelled = threading.Event()
        self._uploader: threading.Thread | None = None

    @property
    def helpers(self) -> set[int]:
        """Processes that have to outlive the job's own."""
        return {mount.pid for mount in self._mounts if mount.pid}

    def fetch_inputs(self, workspace: str, *, only_outside: bool, meanwhile: Callable[[], bool]) -> None:
        """`meanwhile` runs in this thread during the copies. It returns whether it has announced a phase of its own."""
        from concurrent.futures import ThreadPoolExecutor

        copied = [given for given in self._copied if not only_outside or outside_path(given["path"])]
        self._cancelled.clear()
        if copied:
            self._record.event("phase", phase="inputs")
        with _explained(), ThreadPoolExecutor(_INPUTS_AT_ONCE) as pool:
            tasks = [pool.submit(self._copy, given, workspace) for given in copied]
            for task in tasks:
                task.add_done_callback(lambda _: self._watch.wake())
            try:
                if tasks and meanwhile() and not all(task.done() for task in tasks):
                    self._record.event("phase", phase="inputs")
                self._watch.until(
                    lambda: all(t.done() for t in tasks) or any(t.done() and t.exception() for t in tasks)
                )
                for task in filter(lambda task: task.done(), tasks):
                    task.result()
            finally:
                self._cancelled.set()

    def restore_inputs(self, workspace: str, warn: Callable[[str], None]) -> None:
        """Puts back what a trial has changed of the copied inputs, from the mirrors as they are."""
        with _explained():
            for given in self._copied:
                if changed := self._place_copy(given, workspace, self._watch.beat, None):
                    warn(f"{changed[0]} differs from the input `{given['path']}`, and later trials get it so")

    def prepare(self, workspace: str, *, for_docker: bool) -> None:
        """Restores the outputs of a job that is tried again, and mounts."""
        spec, check = self._spec, self._watch.check
        with _explained():
            for output in self._outputs:
                if output["untested"] and output["number"] <= len(spec["outputs"]):
                    self._access.bucket(output["store"], check).test_writing()
                if output["restore"] and spec["attempt"] > 1:
                    self._record.event("phase", phase="restore")
                    uploads.restore(self._access.bucket(output["store"], check), _place(workspace, output["path"]))
            for index, given in enumerate(spec["remote_inputs"]):
                if given["mode"] == "stream":
                    mounts.require_fuse(for_docker=for_docker)
                    bucket = self._access.bucket(str(given["store"]), self._watch.beat)
                    self._test_mount(bucket, given)
                    if given["untested"] and given["writable"]:
                        bucket.test_writing()
                    self._mounts.append(mounts.Mount(self._folder, given, _place(workspace, given["path"]), index))
                    with Lock(self._folder.root.host_file("mounts.lock")).acquire_checking(check):
                        self._mounts[-1].start(bucket, check, shared=spec["image"] is not None)

    def _test_mount(self, bucket: Bucket, given: RemoteInput) -> None:
        """A mount would start without a word, and look empty. The job has queued, so a brief outage is waited out."""
        began = time.monotonic()
        for number in itertools.count():
            try:
                bucket.test_reading(may_be_empty=given["writable"], create=given["create"])
                return
            except BucketError as error:
                if error.kind != "away" or time.monotonic() - began > _BRIEF_OUTAGE:
                    raise
                if not number:
                    self._record.notice(f"{error}. Trying again")
            self._watch.until(lambda: False, 1)

    def start_uploading(self, workspace: str, hand_back: Callable[[list[str]], None] | None) -> None:
        periodic = [
            uploads.Periodic(self._folder, output, _place(workspace, output["path"]))
            for output in self._outputs
            if output["every"]
        ]
        if periodic:
            self._cancelled.clear()
            self._uploader = threading.Thread(target=self._upload, args=(periodic, hand_back), daemon=True)
            self._uploader.start()

    def stop_uploading(self) -> None:
        self._cancelled.set()
        if self._uploader:
            self._uploader.join()

    def flush(self) -> None:
        for mount in reversed(self._mounts):
            mount.flush(self._watch.pause)

    def deliver_part(self, files: list[OutputEntry]) -> set[int]:
        """Uploads one trial's sealed files, and returns the numbers of the outputs that arrived.

        `deliver` does the rest.
        """
        done: set[int] = set()
        if len(self._spec["hosts"]) > 1:  # The nodes have to agree on names first.
            return done
        for output in self._outputs:
            with contextlib.suppress(BucketError, NodeError, OSError):
                bucket = self._access.bucket(output["store"], self._watch.beat)
                uploads.deliver_part(self._folder, output, bucket, files)
                done.add(output["number"])
        return done

    def deliver(self) -> str | None:
        """Uploads the outputs that were sealed. Returns why the job is paused, on any node, if it is."""
        spec, watch = self._spec, self._watch
        if not spec["remote_outputs"]:
            return None
        if len(spec["hosts"]) > 1:
            uploads.agree_on_names(self._folder, spec, watch.gather)
        if spec["offline"]:
            return None
        if any(uploads.files_of(self._folder, output) for output in spec["remote_outputs"]):
            self._record.event("uploading")
        problems = uploads.deliver(self._folder, spec, self._access, watch.beat)
        is_first = spec["attempt"] == 1 and not (spec["rank"] or (spec["lane"] and spec["lane"]["index"]))
        if is_first and not problems:
            for warning in uploads.warnings_of_other_objects(self._folder, spec, self._access, watch.beat):
                self._record.notice(warning)
        everywhere = watch.gather("uploaded", problems) or [problems]
        return next((problem for theirs in everywhere for problem in theirs), None)

    def _copy(self, given: RemoteInput, workspace: str) -> None:
        theirs = self._place_copy(given, workspace, self._check_cancelled, self._spec["peers"]["token"])
        report_theirs(given["path"], theirs, keep=given["existing"] == "keep", warn=self._record.notice)

    def _place_copy(
        self, given: RemoteInput, workspace: str, check: Callable[[], None], launch: str | None
    ) -> list[str]:
        """Returns the user's files that stand in the way. With `launch`, the mirror is first brought up to date."""
        root = self._folder.root
        mirror, target = Mirror(root, self._spec["cluster"], given), _place(workspace, given["path"])
        own = outside_path(given["path"]) is None
        ledger = ledger_of(os.path.dirname(workspace) if own else ledgers(root, target), target)
        with mirror.lock.acquire_checking(check):
            if launch and not mirror.is_current_for(None if self._spec["offline"] else launch):
                mirror.update(self._access, launch, check)
            return mirror.place(target, ledger, own=own, check=check)

    def _upload(self, periodic: list[uploads.Periodic], hand_back: Callable[[list[str]], None] | None) -> None:
        failing: set[str] = set()
        while True:
            output = min(periodic, key=lambda one: one.due)
            if self._cancelled.wait(max(0, output.due - time.monotonic())):
                return
            url = output.output["url"]
            try:
                if hand_back:
                    hand_back([output.path])
                output.upload(self._access.bucket(output.output["store"], self._check_cancelled))
                failing.discard(url)
            except _Cancelled:
                return
            except (BucketError, NodeError, OSError) as error:
                # The job may have replaced or deleted a file meanwhile, which the next round makes up for.
                if url not in failing and getattr(error, "kind", "") != "other":
                    self._record.notice(f"{error}. The job goes on, and the upload is tried again")
                    failing.add(url)
            output.due = time.monotonic() + (output.output["every"] or 0)

    def _check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise _Cancelled


def _place(workspace: str, path: str) -> str:
    return outside_path(path) or os.path.normpath(os.path.join(workspace, path))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise NodeError(str(error)) from None
