"""A port on this machine that leads to one that a node's agent can reach."""

import contextlib
import socket
import threading
from collections.abc import Iterator, Sequence

from farcast.model.errors import FarcastError
from farcast.runner.protocol.wire import CHUNK
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route
from farcast.transport.session import Session


@contextlib.contextmanager
def forwarded(route: Route, addresses: Sequence[str], port: int) -> Iterator[int]:
    """Yields the port on 127.0.0.1. Each connection to it has an agent of its own."""
    over = threading.Event()

    def accept() -> None:
        with listener:
            while not over.is_set():
                with contextlib.suppress(OSError):
                    link = listener.accept()[0]
                    threading.Thread(target=_carry, args=(link, route, addresses, port), daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(0.2)
    threading.Thread(target=accept, daemon=True).start()
    try:
        yield listener.getsockname()[1]
    finally:
        over.set()


def _carry(link: socket.socket, route: Route, addresses: Sequence[str], port: int) -> None:
    def outwards() -> None:
        with contextlib.suppress(FarcastError, OSError):
            while data := link.recv(CHUNK):
                session.send({}, data)
        session.interrupt()

    with link, contextlib.suppress(FarcastError, OSError):
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.closing(session := Session(route, may_prompt=False)):
            AgentSession(session).relay(addresses=addresses, port=port)
            sender = threading.Thread(target=outwards, daemon=True)
            sender.start()
            try:
                while True:
                    link.sendall(session.receive()[1])
            finally:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
                session.interrupt()
                sender.join()
