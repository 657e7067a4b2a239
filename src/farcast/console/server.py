"""Runs the console until it is told to stop."""

import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from farcast.console import app
from farcast.console.access import Access
from farcast.console.address import Address
from farcast.console.backend import Backend


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopping: threading.Event, ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._stopping = stopping
        self._ready = ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ends the log streams, and does not re-raise the signal as uvicorn would, so that the exit status is 0."""
        self._stopping.set()
        self.force_exit, self.should_exit = self.should_exit, True


def serve(address: Address, listener: socket.socket, access: Access, ready: Callable[[], None]) -> None:
    backend = Backend()
    config = uvicorn.Config(
        app.create(backend, access, address.names, address.origin(listener.getsockname()[1])),
        ssl_certfile=address.certificate,
        ssl_keyfile=address.key,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,  # A sign-in has the token in its address.
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    threading.Thread(target=backend.tend, daemon=True).start()
    _Server(config, backend.stopping, ready).run([listener])
