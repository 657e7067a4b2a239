"""Channels to a node of a Ray cluster. The other end is `runner.ray.bridge`, which also describes the messages."""

import contextlib
import functools
import itertools
import json
import os
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable

from msgspec import Struct

from farcast.model.backoff import Backoff
from farcast.model.errors import FarcastError, GoneError, InputError, UnreachableError
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.protocol.wire import CHUNK
from farcast.transport import bootstrap
from farcast.transport.ray.api import ENDED, Dashboard, Refused

SHARE = 0.001
"""The share of a node's own resource that a job asks for, which sends the job to that node."""

_BRIDGE = "ray/bridge.py"
_FRAME = struct.Struct("!cI")
_KEEP_ALIVE_INTERVAL = 10
_LONGEST_PAUSE = 0.5
_START_TIMEOUT = 120


class RayRoute(Struct, frozen=True):
    dashboard: Dashboard
    name: str
    """The node's address."""
    root: str

    def open(self, program: str, *, may_prompt: bool) -> "RayLink":
        return RayLink(self, bootstrap.find_python(program, None, first=self.dashboard.python))

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        if terminal:
            raise InputError("Ray's Jobs API has no terminal to offer. Give one command after `--`.")
        place = [self.dashboard.address, self.dashboard.token_file or "", self.dashboard.python, self.name, self.root]
        return [sys.executable, "-m", "farcast.transport.ray.shell", *place, script]

    def hang_up(self) -> None:
        """The bridge is shared with other clients, and ends by itself."""


class RayLink:
    def __init__(self, route: RayRoute, script: str, on_error: Callable[[bytes], object] | None = None) -> None:
        self.status: int | None = None
        """The command's exit status, once it has ended."""
        self._dashboard = route.dashboard
        if (node := route.dashboard.nodes().get(route.name)) is None:
            raise GoneError(f"{route.name} is no longer a node of the Ray cluster")
        self._node = node["node_id"]
        self._bridge = f"farcast-link-{_version()}-{self._node[:12]}"
        self._name = os.urandom(8).hex()
        self._numbers = itertools.count()
        self._sending = threading.Lock()
        self._errors = bytearray()
        self._on_error = on_error or self._errors.extend
        self._closed = False
        self._sent, self._sent_at = threading.Event(), 0.0
        self._bridge_start = self._start(route, script)
        self._near, self._far = socket.socketpair()
        self.incoming = self.outgoing = self._near.fileno()
        self._threads = [
            threading.Thread(target=self._guarded, args=(work,), daemon=True)
            for work in (self._send_input, self._receive_output)
        ]
        for thread in self._threads:
            thread.start()

    def end_input(self) -> None:
        self._near.shutdown(socket.SHUT_WR)

    def last_words(self) -> str:
        return self._errors.decode(errors="replace").strip().rpartition("\n")[2] or "the connection was lost"

    def interrupt(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._far.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes the link after sending what is pending, because not every request has an answer to wait for."""
        self._closed = True
        with contextlib.suppress(OSError):
            self.end_input()
        self._threads[0].join(2)
        self.interrupt()
        self._near.close()
        self._far.close()

    def _start(self, route: RayRoute, script: str) -> object:
        """Starts the bridge if need be, and opens the channel. Returns the start time of the bridge that answered."""
        deadline, submitted, opened = time.monotonic() + _START_TIMEOUT, False, False
        for pause in Backoff(0.02, 0.3).pauses():
            job = self._dashboard.job(self._bridge)
            if job and job["status"] in ENDED and submitted:
                raise UnreachableError(f"{route.name} is unreachable (Farcast's link ended: {last_words(job)})")
            if job is None or job["status"] in ENDED:
                with contextlib.suppress(Refused):  # Another client may be doing the same.
                    self._dashboard.ask("DELETE", f"/api/jobs/{self._bridge}")
                command, environment = self._dashboard.program(_BRIDGE, self._bridge)
                place = {f"node:{route.name}": SHARE}
                self._dashboard.submit(
                    self._bridge, entrypoint=command, runtime_env=environment, entrypoint_resources=place
                )
                submitted = True
            if not opened:  # The package waits in Ray's store for as long as the bridge takes.
                self._send(b"o", json.dumps({"script": script, "root": route.root}).encode())
                opened = True
            time.sleep(pause)
            with contextlib.suppress(Refused):
                if job and job["status"] == "RUNNING" and self._fetch(0):
                    return job["start_time"]
            if time.monotonic() > deadline:
                break
        self._send(b"x")
        raise UnreachableError(f"{route.name} is unreachable (the Ray job {self._bridge} does not answer)")

    def _send(self, kind: bytes, data: bytes = b"") -> None:
        with self._sending:
            package = f"_ray_pkg_{self._bridge}_{self._name}_{next(self._numbers):012}.zip"
            self._dashboard.ask("PUT", f"/api/packages/gcs/{package}", kind + data)
        if kind != b"k":
            self._sent_at = time.monotonic() - 0.02
            self._sent.set()

    def _fetch(self, segment: int) -> bytes:
        """Fetches one segment of the output as a whole file.

        It is not streamed, because the dashboard allows only a hundred streams and keeps them after their readers go.
        """
        query = f"node_id={self._node}&filename=farcast-{self._name}-{segment}&lines=-1"
        return self._dashboard.fetch("GET", f"/api/v0/logs/file?{query}")

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (FarcastError, OSError, ValueError) as error:
            if isinstance(error, FarcastError):
                self._errors += b"\n" + str(error).encode(errors="replace")
            self.interrupt()

    def _send_input(self) -> None:
        while True:
            if not select.select([self._far], [], [], _KEEP_ALIVE_INTERVAL)[0]:
                job = self._dashboard.job(self._bridge)
                if not job or job["status"] in ENDED or job["start_time"] != self._bridge_start:
                    raise UnreachableError(f"the Ray job {self._bridge} has ended")
                self._send(b"k")
                continue
            data = self._far.recv(CHUNK)
            while data and len(data) < 4 * CHUNK and select.select([self._far], [], [], 0.001)[0]:
                if not (more := self._far.recv(CHUNK)):
                    break
                data += more
            if not data:
                break
            self._send(b"d", data)
        self._send(b"x" if self._closed else b"e")

    def _receive_output(self) -> None:
        """Polls for output, often after a request and ever more rarely after that."""
        segment = offset = 0
        while not self._closed:
            data = self._fetch(segment)
            while len(data) >= (start := offset + _FRAME.size):
                kind, length = _FRAME.unpack_from(data, offset)
                if len(data) < start + length:
                    break
                payload, offset = data[start : start + length], start + length
                if kind == b"x":
                    self.status = int(payload)
                    self.interrupt()
                    return
                if kind == b"n":
                    segment, offset, data = segment + 1, 0, b""
                    self._send(b"r")
                else:
                    (self._far.sendall if kind == b"1" else self._on_error)(payload)
            if self._sent.wait(min(_LONGEST_PAUSE, (time.monotonic() - self._sent_at) / 4)):
                self._sent.clear()


def last_words(job: dict[str, object]) -> str:
    return str(job.get("message") or job["status"]).strip().rpartition("\n")[2].rstrip(".")


@functools.cache
def _version() -> str:
    return digest_of(bootstrap.source(_BRIDGE).encode())[:6]
