"""Carries the scripts' stdout and stderr into the journal, with secrets masked."""

from __future__ import annotations

import contextlib
import os
import select
import threading

from farcast.runner.protocol.journal import LARGEST_FRAME, STDERR, STDOUT
from farcast.runner.protocol.wire import CHUNK, widen_pipe, write_all
from farcast.runner.shared.masking import EchoingMasker, Masker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from farcast.runner.storage.record import Record


class Capture:
    """One pair of pipes serves every script, so a process that `setup` leaves in the background is still heard."""

    def __init__(self, record: Record, secrets: Collection[str], terminal: int | None = None) -> None:
        """`terminal` is the master of one whose output counts as stdout too."""
        self._record = record
        self._lock = threading.Lock()
        (out, self.stdout), (err, self.stderr) = os.pipe(), os.pipe()
        self._streams = {out: (STDOUT, Masker(secrets)), err: (STDERR, Masker(secrets))}
        if terminal is not None:
            self._streams[terminal] = (STDOUT, EchoingMasker(secrets))
        self._copies: dict[int, int] = {}
        for descriptor in self._streams:
            os.set_blocking(descriptor, False)
        threading.Thread(target=self._pump, daemon=True).start()

    def say(self, line: str) -> None:
        """Adds a line of the runner's own to the scripts' stderr."""
        write_all(self.stderr, os.fsencode(line) + b"\n")
        self.catch_up()

    def copy_to(self, paths: dict[int, str]) -> None:
        """Until `finish`, appends each of these streams to a file as well."""
        self.catch_up()
        for kind, path in paths.items():
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._copies[kind] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            except OSError as error:
                self._record.notice(f"its output is only in `farcast logs`, and not in {path}: {error.strerror}")

    def catch_up(self) -> None:
        """Records what has been written so far, so that the next event comes after it."""
        for descriptor in self._streams:
            moved = 0
            while moved <= CHUNK and (count := self._move(descriptor)):
                moved += count

    def finish(self) -> None:
        """Records the rest of the output. Call it when no writer is left."""
        self.catch_up()
        with self._lock:
            for kind, masker in self._streams.values():
                self._output(kind, masker.finish())
            while self._copies:
                os.close(self._copies.popitem()[1])

    def _output(self, kind: int, data: bytes) -> None:
        self._record.output(kind, data)
        if kind in self._copies:
            with contextlib.suppress(OSError):  # The journal has it.
                write_all(self._copies[kind], data)

    def _pump(self) -> None:
        poll = select.poll()
        for descriptor in self._streams:
            poll.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in poll.poll():
                if self._move(descriptor) == 2**16:  # A full pipe of the default size: this job writes a lot.
                    widen_pipe(descriptor)

    def _move(self, descriptor: int) -> int:
        with self._lock:
            try:
                data = os.read(descriptor, LARGEST_FRAME)
            except BlockingIOError:
                return 0
            kind, masker = self._streams[descriptor]
            self._output(kind, masker.feed(data))
        return len(data)
