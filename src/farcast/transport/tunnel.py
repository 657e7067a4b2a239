"""Connections to what a node's agent can reach, all over one channel."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from farcast.model.errors import FarcastError
from farcast.runner.shared.streams import HEARTBEAT, Streams, network
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route
from farcast.transport.session import Session

if TYPE_CHECKING:
    from farcast.runner.protocol.access import Destination

LOOPBACK = "127.0.0.1"
_SILENCE = 5 * HEARTBEAT


class Tunnel:
    """It is useless once its channel has failed, and its connections then end."""

    def __init__(self, route: Route, *, may_prompt: bool) -> None:
        self._session = Session(route, may_prompt=may_prompt)
        try:
            self.is_to_here = AgentSession(self._session).connections() == network()
            """The node's loopback is this machine's."""
        except BaseException:
            self._session.close()
            raise
        self._streams = Streams(self._session.write)
        self._numbers = itertools.count()
        self._closing = threading.Lock()
        threading.Thread(target=self._receive, daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not self._streams.is_closed

    def carry(self, to: "Destination", link: socket.socket) -> str | None:
        """Joins the link to the destination until both have ended, and closes it. Returns why the node refused."""
        stream = self._streams.add(number := next(self._numbers))
        self._streams.send({"stream": number, "to": to})
        stream.carry(link)
        return stream.problem

    def close(self) -> None:
        with self._closing:
            if self.is_open:
                self._session.interrupt()

    def _receive(self) -> None:
        with contextlib.suppress(FarcastError):
            while True:
                self._streams.take(*self._session.receive(_SILENCE))
        with self._closing:
            self._session.interrupt()
            self._streams.close()
            self._session.close()


class Listener:
    """A port on this machine's loopback. Each connection to it is handled in a thread of its own."""

    def __init__(self, port: int, handle: Callable[[socket.socket], object]) -> None:
        """Raises OSError if it cannot have the port. Port 0 is any that is free."""
        self._socket = socket.create_server((LOOPBACK, port), backlog=128)
        self.port: int = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, args=(handle,), daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # On Linux, only this ends the wait for a connection.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self, handle: Callable[[socket.socket], object]) -> None:
        while self._socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                link = self._socket.accept()[0]
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=handle, args=(link,), daemon=True).start()


@contextlib.contextmanager
def forwarded(route: Route, addresses: Sequence[str], port: int) -> Iterator[int]:
    """Yields a port on this machine's loopback that leads to that one."""
    with (
        contextlib.closing(Tunnel(route, may_prompt=False)) as tunnel,
        contextlib.closing(Listener(0, lambda link: tunnel.carry({"addresses": addresses, "port": port}, link))) as own,
    ):
        yield own.port
