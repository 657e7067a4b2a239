"""The terminal, shared between a job's output and Farcast's own messages."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from farcast.api.client import Client
from farcast.model.events import Delivery, Event, LogChunk, Notice, Progress, Step
from farcast.model.status import outermost
from farcast.model.units import counted, format_bytes

if TYPE_CHECKING:
    from farcast.cli.bar import Bar

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_LONGEST_HELD = 2**20
_REMINDERS = 20
_BAR_AFTER = 0.5
_STYLES = {"note": "2", "warning": "33", "good": "32", "bad": "31"}


class OutputClosed(Exception):
    """Whoever read our output has stopped, as `head` does."""


class Screen:
    """Safe to call from several threads, and from a signal handler."""

    def __init__(self) -> None:
        self.prefixed = False
        """Start each line of the job with its node's rank."""
        self.steps = self.deliveries = True
        """Say when a job moves on, and when outputs arrive."""
        self.may_be_raw = False
        """The terminal may be a job's, and then goes back to the left edge only when it is told to."""
        self._lock = threading.RLock()
        self._terminals = {descriptor: os.isatty(descriptor) for descriptor in (1, 2)}
        self._coloured = self._terminals[2] and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._held: dict[tuple[int | str, int], bytes] = {}
        self._unfinished: tuple[int | str, int] | None = None
        """The node and descriptor whose line the cursor is in."""
        self._redrawn = False
        self._said: set[tuple[object, ...]] = set()
        self._bar: Bar | None = None
        self._transfer_began: float | None = None

    def show(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, LogChunk):
                self._output(event)
            elif isinstance(event, Notice):
                self.say(event.text, "warning" if event.warning else "")
            elif isinstance(event, Delivery):
                amount = f"{counted(event.files, 'file')}, {format_bytes(event.bytes)}"
                if self.deliveries:
                    self.say(f"Outputs: {shorten(event.destination)} ({amount})")
            elif isinstance(event, Step):
                self._step(event)
            elif self._terminals[2]:
                self._progress(event)

    def say(self, message: str, style: str = "") -> None:
        """A line on standard error. Text that came from a node cannot steer the terminal."""
        text = "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in message)
        with self._lock, contextlib.suppress(OutputClosed):
            self._end_bar()
            self._end_line()
            if style and self._coloured:
                text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
            self._write(2, text.encode() + b"\n")

    def flush(self) -> None:
        """Ends the lines that the job left unfinished."""
        with self._lock, contextlib.suppress(OutputClosed):
            self._end_bar()
            for (node, descriptor), rest in self._held.items():
                if rest:
                    self._write(descriptor, _prefix(node) + rest + b"\n")
            self._held.clear()
            if self.prefixed:
                self._end_line()

    def _write(self, descriptor: int, data: bytes | memoryview) -> None:
        is_raw = self.may_be_raw and self._terminals[descriptor]
        _write(descriptor, bytes(data).replace(b"\n", b"\r\n") if is_raw else data)

    def _end_line(self) -> None:
        if self._unfinished:
            self._write(self._unfinished[1], b"\n")
            self._unfinished = None

    def _output(self, chunk: LogChunk) -> None:
        descriptor, data = _DESCRIPTORS[chunk.stream], chunk.data
        source = (chunk.label or chunk.node, descriptor)
        if not data:
            return
        self._end_bar()
        if not self.prefixed:
            self._write(descriptor, data)
            if self._terminals[descriptor] or descriptor == 2:
                self._unfinished = None if data[-1:] == b"\n" else source
        elif self._terminals[descriptor]:
            self._at_once(source, bytes(data))
        else:
            # Whole lines only, so that nodes never cut into each other's.
            lines, end, rest = (self._held.get(source, b"") + data).rpartition(b"\n")
            if len(rest) > _LONGEST_HELD:
                lines, end, rest = lines + end + rest, b"\n", b""
            self._held[source] = rest
            if end:
                prefix = _prefix(source[0])
                self._write(descriptor, prefix + lines.replace(b"\n", b"\n" + prefix) + b"\n")

    def _at_once(self, source: tuple[int | str, int], data: bytes) -> None:
        """For a terminal, where a progress bar has to show before its line ends."""
        prefix, start = _prefix(source[0]), b""
        data = data.replace(b"\r\n", b"\n")
        if self._unfinished != source:
            # A bar will draw itself again, so it may be written over.
            start = b"" if self._unfinished is None else b"\r\x1b[K" if self._redrawn else b"\n"
            start += prefix
        finished = data.endswith(b"\n")
        body = data[:-1] if finished else data
        self._redrawn = b"\r" in body.rpartition(b"\n")[2]
        body = body.replace(b"\n", b"\n" + prefix).replace(b"\r", b"\r" + prefix)
        self._write(source[1], start + body + b"\n" * finished)
        self._unfinished = None if finished else source

    def _step(self, step: Step) -> None:
        message = {
            "queued": f"Queued: {step.detail}",
            "setup": "Running setup",
            "prepare": "Running prepare",
            "ray": "Starting Ray",
            "environment": "Building the environment",
            "image": "Pulling the image",
            "inputs": "Fetching inputs",
            "restore": "Restoring outputs from the bucket",
            "uploading": "Uploading outputs",
            "retrying": f"Attempt {step.attempt} failed ({step.detail}); trying again",
            "started": f"Attempt {step.attempt}" if (step.attempt or 1) > 1 else "",
        }.get(step.step)
        if message and self.steps and (key := (step.label, step.step, step.attempt, step.detail)) not in self._said:
            self._said.add(key)
            self.say(f"{step.label}: {message}" if step.label else message, "note")

    def _progress(self, progress: Progress) -> None:
        self._transfer_began = self._transfer_began or time.monotonic()
        if progress.done >= progress.total:
            self._end_bar()
            self._transfer_began = None
        elif time.monotonic() - self._transfer_began > _BAR_AFTER:
            from farcast.cli.bar import Bar

            self._end_line()
            self._bar = self._bar or Bar(progress.label)
            self._bar.update(progress.done, progress.total)

    def _end_bar(self) -> None:
        if self._bar is not None:
            bar, self._bar = self._bar, None
            bar.close()


@contextlib.contextmanager
def connected(*, remind: bool = False) -> Iterator[tuple[Client, Screen]]:
    """A client whose events are shown. With `remind`, the last words are about outputs that wait."""
    screen = Screen()
    try:
        with Client(listener=screen.show) as client:
            yield client, screen
            if remind:
                _remind(client, screen)
    except OutputClosed:
        raise click.exceptions.Exit(141) from None
    finally:
        screen.flush()


def _remind(client: Client, screen: Screen) -> None:
    held = client.undelivered()[:_REMINDERS]
    if paused := list(dict.fromkeys(outermost(job.group or job.id) for job in held if job.state == "paused")):
        screen.say(f"Paused: {', '.join(paused)}. Next: farcast resume {paused[0]}", "warning")
    if waiting := list(dict.fromkeys(outermost(job.group or job.id) for job in held if job.state != "paused")):
        screen.say(f"Outputs wait on the nodes. Next: farcast wait {' '.join(reversed(waiting))}", "note")


def shorten(path: str) -> str:
    """Relative to the current folder, if it lies there."""
    with contextlib.suppress(OSError):
        if path.startswith("/") and not (relative := os.path.relpath(path)).startswith(".."):
            return relative
    return path


def _prefix(source: int | str) -> bytes:
    """It is a node's rank, a trial's number or a step's name."""
    return b"[setup] " if source == -1 else f"[{source}] ".encode()


def _write(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise OutputClosed from None
