"""An HTTP proxy on the node's loopback whose connections the client makes, for a node that reaches no index.

It borrows the agent's channel. Messages name a connection by its number: `connect` asks the client for one, `data`
carries its bytes either way, and `closed` ends it. The client's first `data` says that the connection stands.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import os
import socket
import threading
import urllib.parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.protocol.wire import Wire

_LONGEST_HEAD = 2**16


class Proxy:
    """As a context manager, it gives its address. Other users of the node lack the password in that."""

    def __init__(self, wire: Wire, send: Callable[..., None]) -> None:
        """`send` is the wire's, behind a lock."""
        self._wire = wire
        self._send = send
        self._login = f"farcast:{os.urandom(16).hex()}"
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self._connections: dict[int, tuple[socket.socket, threading.Event]] = {}
        self._receiver = threading.Thread(target=self._receive, daemon=True)

    def __enter__(self) -> str:
        self._receiver.start()
        threading.Thread(target=self._accept, daemon=True).start()
        return f"http://{self._login}@127.0.0.1:{self._listener.getsockname()[1]}"

    def __exit__(self, *_: object) -> None:
        """Gives the channel back once the client has said that it will send no more."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        send, self._send = self._send, lambda *_: None
        send({"proxy": "done"})
        self._receiver.join()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for number in itertools.count():
                threading.Thread(target=self._serve, args=(number, self._listener.accept()[0]), daemon=True).start()

    def _serve(self, number: int, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, EOFError, ValueError):
            head = b""
            while b"\r\n\r\n" not in head and len(head) < _LONGEST_HEAD and (more := connection.recv(4096)):
                head += more
            head, _, body = head.partition(b"\r\n\r\n")
            first, *headers = head.decode("latin-1").split("\r\n")
            if base64.b64encode(self._login.encode()).decode() not in "".join(headers):
                connection.sendall(b"HTTP/1.1 407 Login\r\nProxy-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
                return
            method, target, version = first.split()
            url = urllib.parse.urlsplit(f"https://{target}" if method == "CONNECT" else target)
            self._connections[number] = (connection, answered := threading.Event())
            self._send({"proxy": "connect", "number": number, "scheme": url.scheme, "host": url.netloc})
            answered.wait()
            if number not in self._connections:
                connection.sendall(b"HTTP/1.1 502 The client cannot reach it either\r\nContent-Length: 0\r\n\r\n")
                return
            if method == "CONNECT":
                connection.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            else:  # A tool may send its next request, for another host, over the same connection.
                kept = [line for line in headers if not line.lower().startswith(("proxy-", "connection:"))]
                lines = [f"{method} {target} {version}", *kept, "Connection: close", "", ""]
                body = "\r\n".join(lines).encode("latin-1") + body
            try:
                while body or (body := connection.recv(2**16)):
                    self._send({"proxy": "data", "number": number}, body)
                    body = b""
            finally:
                self._connections.pop(number, None)
                self._send({"proxy": "closed", "number": number})

    def _receive(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                message: Any
                message, payload = self._wire.receive()
                if message["proxy"] == "done":
                    return
                if found := self._connections.get(message["number"]):
                    self._deliver(message, payload, *found)

    def _deliver(self, message: Any, payload: bytearray, connection: socket.socket, answered: threading.Event) -> None:
        with contextlib.suppress(OSError):
            if message["proxy"] == "data":
                connection.sendall(payload)
            elif answered.is_set():
                connection.shutdown(socket.SHUT_WR)
            else:
                del self._connections[message["number"]]
        answered.set()
