"""Runs a command in a container: Kubernetes's channel protocol over a WebSocket.

The first byte of each message names a stream.
"""

import contextlib
import json
import os
import select
import socket
import ssl
import threading
from collections.abc import Callable, Sequence

from websocket import ABNF, WebSocket, WebSocketBadStatusException, WebSocketException

from farcast.transport.kubernetes.api import Api, ApiError

STDIN, STDOUT, STDERR, STATUS, RESIZE, _END_OF = 0, 1, 2, 3, 4, 255

_PROTOCOLS = ["v5.channel.k8s.io", "v4.channel.k8s.io"]
"""Only version 5 can signal the end of the input."""
_BLOCK = 2**17
_PING_INTERVAL = 20
"""Seconds between pings, for load balancers that drop a quiet connection."""
_WOULD_BLOCK = (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError)


class Execution:
    def __init__(
        self, api: Api, pod_path: str, container: str, command: Sequence[str], *, terminal: bool = False
    ) -> None:
        """Raises UnreachableError, or ApiError."""
        streams = {"stdin": "true", "stdout": "true", "tty" if terminal else "stderr": "true"}
        address = api.address(f"{pod_path}/exec", {"container": container, "command": command, **streams})
        self._outgoing = bytearray()
        self._stream = STDOUT
        self._status = bytearray()
        try:
            self._upgrade(api, address)
        except ApiError as error:
            if error.status != 401:
                raise
            api.log_in_again()
            self._upgrade(api, address)

    @property
    def outcome(self) -> tuple[int | None, str]:
        """The command's exit status, if it got one, and the server's words if it failed."""
        try:
            status = json.loads(self._status)
        except ValueError:
            return None, "the connection was lost"
        causes = (status.get("details") or {}).get("causes", ())
        code = next((int(cause["message"]) for cause in causes if cause.get("reason") == "ExitCode"), None)
        return 0 if status.get("status") == "Success" else code, status.get("message", "")

    def send(self, stream: int, data: bytes) -> None:
        """Only the thread that runs `carry`, or one of its signal handlers, may call this."""
        self._queue(ABNF.OPCODE_BINARY, bytes([stream]) + data)

    def carry(self, source: int, sink: Callable[[int, bytes], object]) -> None:
        """Copies `source` to the command and its output to `sink`, until the command or the connection ends.

        One thread does both, as a TLS socket requires. It never blocks on a write, because a command that cannot write
        its output stops reading its input.
        """
        link, reading = self._socket, True
        link.setblocking(False)
        with contextlib.suppress(OSError, EOFError, WebSocketException):
            while True:
                self._receive(sink)
                sources = [link.fileno(), source] if reading and not self._outgoing else [link.fileno()]
                readable, writable, _ = select.select(sources, [link] if self._outgoing else [], [], _PING_INTERVAL)
                if source in readable:
                    if data := os.read(source, _BLOCK):
                        self.send(STDIN, data)
                    else:
                        reading = False
                        if self._websocket.subprotocol == _PROTOCOLS[0]:
                            self.send(_END_OF, bytes([STDIN]))
                elif not readable and not writable:
                    self._queue(ABNF.OPCODE_PING, b"")
                with contextlib.suppress(*_WOULD_BLOCK):
                    while self._outgoing:
                        del self._outgoing[: link.send(self._outgoing[: 2**14])]

    def interrupt(self) -> None:
        """Ends the connection. Any thread may call this."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _upgrade(self, api: Api, address: str) -> None:
        """The socket comes from `api`, which knows the proxy and the certificates."""
        headers = api.headers()
        host = headers.pop("Host")
        self._socket, self._websocket = api.open_socket(), WebSocket(enable_multithread=False)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._websocket.connect(
                f"ws://{host}{address}",
                socket=self._socket,
                host=host,
                header=headers,
                subprotocols=_PROTOCOLS,
                suppress_origin=True,
                redirect_limit=0,
            )
        except WebSocketBadStatusException as error:
            raise ApiError(error.status_code, error.resp_body or b"") from None
        except (OSError, WebSocketException) as error:
            raise api.unreachable(error) from None

    def _queue(self, opcode: int, payload: bytes) -> None:
        self._outgoing += ABNF.create_frame(payload, opcode).format()

    def _receive(self, sink: Callable[[int, bytes], object]) -> None:
        """Handles the frames that `select` cannot see, and at least one. Part of a frame is kept for the next call."""
        with contextlib.suppress(*_WOULD_BLOCK):
            self._dispatch(self._websocket.recv_frame(), sink)
            while isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
                self._dispatch(self._websocket.recv_frame(), sink)

    def _dispatch(self, frame: ABNF, sink: Callable[[int, bytes], object]) -> None:
        payload = frame.data
        assert isinstance(payload, bytes)
        if frame.opcode == ABNF.OPCODE_CLOSE:
            raise EOFError
        if frame.opcode == ABNF.OPCODE_PING:
            self._queue(ABNF.OPCODE_PONG, payload)
        elif frame.opcode != ABNF.OPCODE_PONG and payload:
            if frame.opcode != ABNF.OPCODE_CONT:
                self._stream, payload = payload[0], payload[1:]
            if self._stream == STATUS:
                self._status += payload
            elif payload:
                sink(self._stream, payload)


class PodChannel:
    """An execution as a channel: a socket pair, with a thread at its far end."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._near, self._far = socket.socketpair()
        self.incoming = self.outgoing = self._near.fileno()
        self._errors = b""
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def last_words(self) -> str:
        self._thread.join(1)
        return (
            self._errors.decode(errors="replace").strip().rpartition("\n")[2]
            or self._execution.outcome[1]
            or "it closed the connection"
        )

    def interrupt(self) -> None:
        self._execution.interrupt()
        with contextlib.suppress(OSError):
            self._near.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._near.close()

    def _carry(self) -> None:
        with self._far, contextlib.closing(self._execution):
            self._execution.carry(self._far.fileno(), self._deliver)

    def _deliver(self, stream: int, data: bytes) -> None:
        if stream == STDOUT:
            self._far.sendall(data)
        else:
            self._errors = (self._errors + data)[-8192:]
