"""What Farcast tells its caller while it works."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class Notice(Struct, frozen=True):
    message: str
    warning: bool = False

    @property
    def text(self) -> str:
        return f"warning: {self.message}" if self.warning else self.message


class Progress(Struct, frozen=True):
    """Bytes of a transfer. The last one has `done` equal to `total`."""

    label: str
    done: int
    total: int


class Step(Struct, frozen=True):
    """A node moved on: `queued`, `started`, `setup`, `prepare`, `run`, `retrying`, or in a sweep `trial`."""

    node: int
    step: str
    attempt: int | None
    """With `started`, the attempt that begins; with `retrying`, the one that failed."""
    detail: str = ""
    label: str | None = None
    """In a pipeline, the step's name."""


class LogChunk(Struct, frozen=True):
    """Bytes that a job wrote, cut anywhere."""

    node: int
    stream: Literal["stdout", "stderr"]
    data: bytes | memoryview
    label: str | None = None
    """In a pipeline: the step's name, with the trial of a sweep and the rank if it has several nodes."""


class Delivery(Struct, frozen=True):
    """Outputs have arrived."""

    destination: str
    files: int
    bytes: int


Event = Notice | Progress | Step | LogChunk | Delivery
Listener = Callable[[Event], None]
