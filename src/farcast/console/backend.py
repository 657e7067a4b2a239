"""What the requests share: the client, and the threads in which they wait for nodes."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Annotated, TypeVar

import anyio
from fastapi import Depends, HTTPException, Request

from farcast.api.client import Client
from farcast.api.group import GroupHandle
from farcast.api.handle import JobHandle
from farcast.model.errors import FarcastError, InputError
from farcast.model.events import Delivery, Event, Notice
from farcast.model.ports import Forward, Forwarding
from farcast.model.units import counted

Result = TypeVar("Result")

_TICK = 1
_AGENT_IDLE_TIMEOUT = 60
_READERS_OF_A_HOST = 3
"""sshd allows ten sessions on one connection, and commands share it with the console."""


class Backend:
    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.client = Client(home, listener=self._report)
        self.stopping = threading.Event()
        self.tended = 0.0
        """When the loop last finished a step without an error."""
        self.forwardings: dict[str, Forwarding] = {}
        """The ports that are forwarded for each job, until it ends."""
        self._forwarding = threading.Lock()
        self._home = home
        self._reported: dict[str, float] = {}
        self._waiting = anyio.CapacityLimiter(64)
        self._readers: defaultdict[str, anyio.CapacityLimiter] = defaultdict(
            lambda: anyio.CapacityLimiter(_READERS_OF_A_HOST)
        )

    def job(self, reference: str) -> JobHandle:
        with _as_not_found():
            return self.client.job(reference)

    def group(self, reference: str) -> GroupHandle:
        with _as_not_found():
            return self.client.group(reference)

    def forward(self, reference: str) -> list[Forward]:
        with self._forwarding:
            if (status := (handle := self.job(reference)).status(refresh=False)).state == "queued":
                raise InputError(f"job {status.id} is queued, so nothing of it listens yet.")
            if handle.id not in self.forwardings:
                self.forwardings[handle.id] = handle.forward(or_any=True)
            return self.forwardings[handle.id].ports

    async def run_slow(self, work: Callable[[], Result], host: str | None = None) -> Result:
        """Runs work that waits for a node or a cloud, in other threads than those that read the store."""
        limiter = self._waiting if host is None else self._readers[host]
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)

    @contextlib.contextmanager
    def recording_client(self) -> Iterator[tuple[Client, list[str]]]:
        """Yields a client for one change, and the list that collects its notices."""
        notices: list[str] = []

        def note(event: Event) -> None:
            self._report(event)
            if message := _message_of(event):
                notices.append(message)

        with Client(self._home, listener=note) as client:
            yield client, notices

    def tend(self) -> None:
        """Runs the loop until the console stops. It survives every error, because jobs depend on it."""
        with Client(self._home, listener=self._report) as client:
            tender = client.tender()
            while not self.stopping.is_set():
                try:
                    tender.tend()
                    for job in list(self.forwardings):
                        if not client.job(job).status(refresh=False).active:
                            self.forwardings.pop(job).close()
                    client.rest(_AGENT_IDLE_TIMEOUT)
                    self.client.rest(_AGENT_IDLE_TIMEOUT)
                    self.tended = time.time()
                except (FarcastError, OSError) as error:
                    self._report(Notice(str(error), warning=True))
                except Exception:
                    self._report(Notice(traceback.format_exc(), warning=True))
                self.stopping.wait(_TICK)

    def _report(self, event: Event) -> None:
        """Prints a notice to standard error, but the same text at most once in ten minutes."""
        if words := _message_of(event):
            now = time.monotonic()
            said = {known: moment for known, moment in self._reported.copy().items() if now - moment < 600}
            self._reported = {words: now} | said
            if words not in said:
                with contextlib.suppress(OSError):
                    print(words, file=sys.stderr, flush=True)


async def _backend(request: Request) -> Backend:
    found: Backend = request.app.state.backend
    return found


Shared = Annotated[Backend, Depends(_backend)]


@contextlib.contextmanager
def _as_not_found() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise HTTPException(404, str(error)) from None


def _message_of(event: Event) -> str | None:
    if isinstance(event, Delivery):
        return f"Delivered {counted(event.files, 'file')} to {event.destination}"
    if isinstance(event, Notice):
        return f"warning: {event.message}" if event.warning else event.message
    return None
