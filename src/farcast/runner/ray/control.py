"""The head's control port, for Ray's autoscaler and for a client that runs the job's script itself."""

from __future__ import annotations

import contextlib
import hmac
import socket
import threading
import time

from farcast.runner.protocol.wire import Wire, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from farcast.runner.ray.membership import Membership
    from farcast.runner.ray.node import NodeContext

_INTRODUCTION_SECONDS = 10


class Driver:
    """The script on the client, as far as the head knows."""

    def __init__(self) -> None:
        self.came = False
        self.left = False
        self.status: int | None = None
        self.wire: Wire | None = None


class RayControl:
    """Serves the control port. A caller sends the key, and then messages in the agent's wire format."""

    def __init__(
        self, port: int, key: bytes, membership: Membership, context: NodeContext, *, for_driver: bool
    ) -> None:
        self.driver = Driver() if for_driver else None
        self._key = key
        self._membership = membership
        self._context = context
        self._lock = threading.Lock()
        self._closed = False
        # A batch system's agent, which brings the driver, is on another machine.
        listener = socket.create_server(("" if for_driver else "127.0.0.1", port))
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def close(self, grace: float) -> None:
        self._closed = True
        if (driver := self.driver) and driver.wire and not driver.left:
            with contextlib.suppress(EOFError, OSError):
                driver.wire.send({"stop": grace})
            deadline = time.monotonic() + grace + 1
            while not driver.left and time.monotonic() < deadline:
                self._context.watch.pause(0.1)

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.settimeout(0.5)
            while not self._closed:
                with contextlib.suppress(OSError):
                    threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with link, contextlib.suppress(EOFError, OSError):
            link.settimeout(None)
            wire = Wire(link.fileno(), link.fileno())
            wire.timeout = _INTRODUCTION_SECONDS
            if not hmac.compare_digest(wire.read(len(self._key)), self._key):
                return
            request = wire.receive()[0]
            wire.timeout = None
            if "drive" in request:
                self._attend(wire)
            else:
                wire.send(self._scale(request))

    def _scale(self, request: dict[str, Any]) -> dict[str, Any]:
        for group in request.get("add", ()):
            self._membership.request_worker(group, scaled=True)
        for number in request.get("remove", ()):
            self._membership.release(number)
        workers = {
            number: {"group": member.group, "scaled": member.scaled, "address": member.address if member.up else None}
            for number, member in self._membership.members().items()
        }
        return {"head": self._membership.address, "workers": workers}

    def _attend(self, wire: Wire) -> None:
        """Only the first client runs the script."""
        driver, capture = self.driver, self._context.capture
        with self._lock:
            if driver is None or driver.came or self._closed:
                wire.send({"yours": False})
                return
            driver.came, driver.wire = True, wire
        try:
            self._context.watch.wake()
            wire.send({"yours": True})
            message, data = wire.receive()
            while "status" not in message:
                write_all(capture.stdout if message["stream"] == "stdout" else capture.stderr, data)
                message, data = wire.receive()
            driver.status = message["status"]
        finally:
            driver.left = True
            self._context.watch.wake()
