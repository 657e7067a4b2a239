"""Connects a client's streams to what they ask for on this node: a port, a job's terminal, or a shell."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time

from farcast.runner.access import control_socket, shells
from farcast.runner.protocol.wire import widen_pipe
from farcast.runner.shared.streams import HEARTBEAT, Streams, network
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from farcast.runner.protocol.access import AccessRequest, Destination
    from farcast.runner.protocol.wire import Wire
    from farcast.runner.shared.streams import Stream
    from farcast.runner.storage.root import Root

_CONNECT_TIMEOUT = 5


def serve(root: Root, wire: Wire) -> None:
    """Takes over the channel. The agent ends with it, and so do the shells that it has started itself."""
    streams, own = Streams(wire.send), shells.Shells()
    widen_pipe(0)
    widen_pipe(1)
    streams.send({"network": network()})

    def beat() -> None:
        while True:
            time.sleep(HEARTBEAT)
            streams.send({})

    def connect(stream: Stream, to: Destination) -> None:
        try:
            link = _enter_job(root, to["access"], own) if "access" in to else _connect_port(to["addresses"], to["port"])
        except (NodeError, OSError) as error:
            stream.refuse(str(error))
        else:
            stream.carry(link)

    threading.Thread(target=beat, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            message, payload = wire.receive()
            if "to" in message:
                threading.Thread(
                    target=connect, args=(streams.add(message["stream"]), message["to"]), daemon=True
                ).start()
            else:
                streams.take(message, payload)
    own.hang_up()
    os._exit(0)


def _connect_port(addresses: Sequence[str], port: int) -> socket.socket:
    for address in addresses:
        with contextlib.suppress(OSError):
            link = socket.create_connection((address, port), timeout=_CONNECT_TIMEOUT)
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return link
    raise NodeError(f"nothing listens on port {port}")


def _enter_job(root: Root, request: AccessRequest, own: shells.Shells) -> socket.socket:
    if link := control_socket.connect(root.job(request["folder"]), request):
        return link
    if (before := request.get("otherwise")) is None:
        raise NodeError("its script is not running")
    ours, theirs = socket.socketpair()
    own.start(theirs, request, lambda text, env, _: shells.on_node(before + text, {**os.environ, **env}))
    return ours
