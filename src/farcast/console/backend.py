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
_AGENTS_STAY = 60
_READERS_OF_A_HOST = 3
"""sshd allows ten sessions on one connection, and commands share it with the console."""


class Backend:
    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.client = Client(home, listener=self._report)
        self.stopping = threading.Event()
        self.tended = 0.0
        """When jobs were last looked after without an error."""
        self.forwardings: dict[str, Forwarding] = {}
        """By job, until it ends."""
        self._forwarding = threading.Lock()
        self._home = home
        self._said: dict[str, float] = {}
        self._waiting = anyio.CapacityLimiter(64)
        self._readers: defaultdict[str, anyio.CapacityLimiter] = defaultdict(
            lambda: anyio.CapacityLimiter(_READERS_OF_A_HOST)
        )

    def job(self, reference: str) -> JobHandle:
        with _found():
            return self.client.job(reference)

    def group(self, reference: str) -> GroupHandle:
        with _found():
            return self.client.group(reference)

    def forward(self, reference: str) -> list[Forward]:
        with self._forwarding:
            if (status := (handle := self.job(reference)).status(refresh=False)).state == "queued":
                raise InputError(f"job {status.id} is queued, so nothing of it listens yet.")
            if handle.id not in self.forwardings:
                self.forwardings[handle.id] = handle.forward(or_any=True)
            return self.forwardings[handle.id].ports

    async def patiently(self, work: Callable[[], Result], host: str | None = None) -> Result:
        """For work that waits for a node or a cloud. It never takes the threads that read the store."""
        limiter = self._waiting if host is None else self._readers[host]
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)

    @contextlib.contextmanager
    def acting(self) -> Iterator[tuple[Client, list[str]]]:
        """A client for one change, and what it has had to say."""
        notices: list[str] = []

        def note(event: Event) -> None:
            self._report(event)
            notices.extend(filter(None, [_words(event)]))

        with Client(self._home, listener=note) as client:
            yield client, notices

    def tend(self) -> None:
        """Until the console stops. No error ends it, since jobs depend on it while nobody is looking."""
        with Client(self._home, listener=self._report) as client:
            tender = client.tender()
            while not self.stopping.is_set():
                try:
                    tender.tend()
                    for job in [
                        job for job in list(self.forwardings) if not client.job(job).status(refresh=False).active
                    ]:
                        self.forwardings.pop(job).close()
                    client.rest(_AGENTS_STAY)
                    self.client.rest(_AGENTS_STAY)
                    self.tended = time.time()
                except (FarcastError, OSError) as error:
                    self._report(Notice(str(error), warning=True))
                except Exception:
                    self._report(Notice(traceback.format_exc(), warning=True))
                self.stopping.wait(_TICK)

    def _report(self, event: Event) -> None:
        """On standard error, and the same words once in ten minutes."""
        if words := _words(event):
            now = time.monotonic()
            said = {known: moment for known, moment in self._said.copy().items() if now - moment < 600}
            self._said = {words: now} | said
            if words not in said:
                with contextlib.suppress(OSError):
                    print(words, file=sys.stderr, flush=True)


async def _backend(request: Request) -> Backend:
    found: Backend = request.app.state.backend
    return found


Shared = Annotated[Backend, Depends(_backend)]


@contextlib.contextmanager
def _found() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise HTTPException(404, str(error)) from None


def _words(event: Event) -> str | None:
    if isinstance(event, Delivery):
        return f"Delivered {counted(event.files, 'file')} to {event.destination}"
    return f"{'warning: ' * event.warning}{event.message}" if isinstance(event, Notice) else None
