"""Carries one TCP connection over an agent's channel, so that a client reaches Ray wherever it reaches the agent."""

from __future__ import annotations

import contextlib
import os
import socket
import threading

from farcast.runner.protocol.wire import CHUNK
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.wire import Wire


def carry(wire: Wire, addresses: list[str], port: int) -> None:
    """The payloads of messages are the bytes, both ways. The agent ends with the connection."""
    link = _connect(addresses, port)
    wire.send({})

    def inwards() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                link.sendall(wire.receive()[1])
        os._exit(0)

    threading.Thread(target=inwards, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while data := link.recv(CHUNK):
            wire.send({}, data)
    os._exit(0)


def _connect(addresses: list[str], port: int) -> socket.socket:
    for address in addresses:
        with contextlib.suppress(OSError):
            link = socket.create_connection((address, port), timeout=5)
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return link
    raise NodeError(f"Ray's head does not answer at {addresses[0]}:{port}")
