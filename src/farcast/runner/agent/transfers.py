"""The agent's file transfers: contents in, outputs out."""

from __future__ import annotations

import contextlib
import os
import time

from farcast.runner.job.finalize import finalize, is_unsealed
from farcast.runner.protocol.manifest import digest_of_file, is_log
from farcast.runner.protocol.wire import CHUNK, widen_pipe
from farcast.runner.shared.entries import DIGEST, NAME, NUMBER
from farcast.runner.storage import faults, outputs, trees
from farcast.runner.storage.root import NodeError, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from farcast.runner.protocol import answers
    from farcast.runner.protocol.wire import Wire
    from farcast.runner.shared.objects import Objects
    from farcast.runner.storage.root import JobFolder


def receive_pack(wire: Wire, objects: Objects, contents: Sequence[tuple[str, int]]) -> None:
    """The pack is kept only if the client then vouches that no file changed while it was read."""
    with objects.new_pack() as pack:
        for digest, size in contents:
            pack.expect(digest, size)
        if pack.lacking > CHUNK:
            widen_pipe(0)
        while pack.lacking:
            pack.write(wire.receive()[1])
        if wire.receive()[0] != {"intact": True}:
            raise NodeError("the upload was abandoned")


def list_outputs(job: JobFolder) -> answers.Outputs:
    heartbeat(job)()
    with faults.UnlessReadOnly() as closing:
        finalize(job)  # If its runner has died unnoticed, the outputs are still in the workspace.
    if closing.was_refused and is_unsealed(job):
        raise NodeError(f"{job.path} is read-only, so the job's outputs stay where it wrote them until that is mended")
    at_work, sealed = job.is_at_work(), outputs.sealed(job)
    files: list[answers.OutputEntry] = []
    gone: list[answers.OutputEntry] = []
    for path, entry in outputs.locate(job, sealed["files"]):
        (files if outputs.is_intact(path, entry) else gone).append(entry)
    return {
        "files": files if job.exists() else None,
        "gone": gone,
        "unreadable": sealed["unreadable"],
        "uploaded": list(map(int, read_json(job.file(outputs.UPLOADED)) or ())),
        "single": outputs.single_files(job),
        "at_work": at_work,
    }


def send_outputs(
    wire: Wire, folder: JobFolder, wanted: Sequence[tuple[int, str, int, int, int, bool]], beat: Callable[[], None]
) -> list[str | None]:
    """Sends each file from its offset up to its size, back to back. Only listed files can be asked for."""
    listed: dict[tuple[int, str, bool], tuple[str, str | None]] = {}
    if any(is_sealed for *_, is_sealed in wanted):
        for path, entry in outputs.locate(folder, outputs.sealed(folder)["files"]):
            listed[entry[NUMBER], entry[NAME], True] = (path, entry[DIGEST])
    if numbers := {number for number, *_, is_sealed in wanted if not is_sealed}:
        from farcast.runner.storage import live

        for path, entry in live.listing(folder, numbers).files:
            listed[entry[NUMBER], entry[NAME], False] = (path, None)
    stream, digests = Stream(wire, beat), []
    for number, name, size, mtime, start, is_sealed in wanted:
        path, digest = listed.get((number, name, is_sealed), ("", None))
        end = stream.sent + size - start
        try:
            with open(trees.open_file(path), "rb", buffering=0) as file:
                if is_sealed:
                    stream.send(file.fileno(), start, size)
                else:
                    digest = _send_live(stream, file.fileno(), start, size, None if is_log(name) else mtime)
        except OSError:
            digest = None
        digests.append(digest if stream.sent == end else None)
        stream.pad(end)
    stream.flush()
    return digests


def _send_live(stream: Stream, descriptor: int, start: int, size: int, mtime: int | None) -> str | None:
    """Returns the digest, unless the file has changed since it was listed. Without `mtime`, it may have grown."""
    before = os.fstat(descriptor)
    stream.send(descriptor, start, size)
    digest, after = digest_of_file(descriptor, size), os.fstat(descriptor)
    is_same = (after.st_ctime_ns, after.st_mtime_ns, after.st_size) == (before.st_ctime_ns, mtime, size)
    return digest if is_same or mtime is None else None


class Stream:
    """Puts small files together in one message."""

    def __init__(self, wire: Wire, beat: Callable[[], None]) -> None:
        widen_pipe(1)
        self.sent = 0
        self._wire = wire
        self._beat = beat
        self._batch = bytearray()

    def send(self, descriptor: int, start: int, end: int) -> None:
        while start < end and (data := os.pread(descriptor, min(CHUNK, end - start), start)):
            self.write(data)
            start += len(data)

    def pad(self, end: int) -> None:
        """Sends zeros in place of what a file turned out to lack."""
        while self.sent < end:
            self.write(bytes(min(CHUNK, end - self.sent)))

    def write(self, data: bytes) -> None:
        self.sent += len(data)
        if not self._batch and len(data) == CHUNK:
            self._wire.send({"more": True}, data)
            self._beat()
            return
        self._batch += data
        if len(self._batch) >= CHUNK // 4:
            self.flush()

    def flush(self) -> None:
        self._wire.send({"more": True}, self._batch)
        self._batch = bytearray()
        self._beat()


def send_folder(wire: Wire, folder: JobFolder) -> None:
    from farcast.runner.storage import copies

    has_ended = folder.exists() and folder.ending() is not None
    wire.send({"known": has_ended})
    if has_ended:
        copies.write(folder, lambda data: wire.send({"more": True}, data), with_outputs=True, with_log=True)
        wire.send({"digests": []})


def receive_folder(wire: Wire, folder: JobFolder) -> None:
    """The stream ends with a message that has no payload."""
    from farcast.runner.storage import copies

    chunks = iter(lambda: bytes(wire.receive()[1]), b"")
    copies.read(folder, lambda _: next(chunks, b""))
    for _ in chunks:
        pass


def heartbeat(job: JobFolder) -> Callable[[], None]:
    """Returns a function that shows a waiting supervisor that the client is still at work."""
    path, last = job.file("attended"), 0.0

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > 0.2:
            last = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(path)

    return beat
