"""The tunnel to one node of a job, which is made again when it has failed or the job has moved."""

import contextlib
import socket
import threading
from typing import TYPE_CHECKING

from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import NotYetError, UnreachableError
from farcast.runner.protocol.wire import Wire
from farcast.transport.parallel import Task
from farcast.transport.tunnel import Tunnel

if TYPE_CHECKING:
    from farcast.runner.protocol.access import AccessRequest, Destination


class NodeLink:
    def __init__(self, context: NodeContext, job: str, rank: int = 0, *, or_login_node: bool = False) -> None:
        """With `or_login_node`, a job that holds no node of its batch system is reached where its files are."""
        context.jobs.latest_launch(job).require_rank(rank)
        self._context = context
        self._job = job
        self._rank = rank
        self._or_login_node = or_login_node
        self._lock = threading.Lock()
        self._tunnel: Tunnel | None = None
        self._folder = ""
        self._is_closed = False

    def connect(self, *, may_prompt: bool = False) -> Tunnel:
        """Raises UnreachableError."""
        with self._lock:
            if self._is_closed:
                raise UnreachableError(f"the link to job {self._job} is closed")
            launch = self._context.jobs.latest_launch(self._job)
            if self._tunnel is None or not self._tunnel.is_open or self._folder != launch.folder(self._rank):
                self._drop()
                route = self._context.scheduler(launch.target).node_route(launch, self._rank)
                try:
                    self._tunnel = Tunnel(route, may_prompt=may_prompt)
                except NotYetError:
                    if not self._or_login_node:
                        raise
                    self._tunnel = Tunnel(self._context.route(launch, self._rank), may_prompt=may_prompt)
                self._folder = launch.folder(self._rank)
            tunnel = self._tunnel
        if self._is_closed:
            self._drop()
        return tunnel

    def carry(self, to: "Destination", link: socket.socket) -> str | None:
        """As `Tunnel.carry`."""
        with link:
            return self.connect().carry(to, link)

    def enter(self, request: "AccessRequest") -> "Connection":
        """The request's `folder` is filled in."""
        tunnel = self.connect()
        return Connection(tunnel, {"access": {**request, "folder": self._folder}})

    def close(self) -> None:
        """Does not wait for a thread that is connecting."""
        self._is_closed = True
        self._drop()

    def _drop(self) -> None:
        if self._tunnel:
            self._tunnel.close()


class Connection:
    """The messages of one stream into a job. Any thread may send, and one receives."""

    def __init__(self, tunnel: Tunnel, to: "Destination") -> None:
        self._link, theirs = socket.socketpair()
        self._wire = Wire(self._link.fileno(), self._link.fileno())
        self._sending = threading.Lock()
        self._carrying = Task(lambda: tunnel.carry(to, theirs))
        self.receive = self._wire.receive
        """Raises EOFError at the end."""

    def send(self, message: dict[str, object], payload: bytes | bytearray = b"") -> bool:
        """Returns False once the stream has ended."""
        with self._sending:
            try:
                if is_open := self._link.fileno() >= 0:
                    self._wire.send(message, payload)
            except EOFError:
                return False
        return is_open

    def refusal(self) -> str | None:
        """After the end: why the node did not take the request."""
        return self._carrying.result()

    def hang_up(self) -> None:
        """Ends the stream, also for a thread that is sending or receiving."""
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Only the thread that receives calls this."""
        self.hang_up()
        with self._sending:
            self._link.close()
