"""Makes the connections that a node's `environments.proxy` asks for, with this machine's own route and proxy."""

import base64
import contextlib
import ipaddress
import queue
import socket
import threading
import urllib.parse
import urllib.request
from collections.abc import Collection, Mapping
from typing import Any

from farcast.model.errors import FarcastError
from farcast.transport.session import Session

_CONNECT_TIMEOUT = 15


class ProxyClient:
    def __init__(self, session: Session, own_hosts: Collection[str], proxy: str | None) -> None:
        """Of this machine's own addresses, a node reaches only `own_hosts`, which are the user's indexes."""
        self._session = session
        self._own_hosts = own_hosts
        self._proxy = proxy
        self._lock = threading.Lock()
        self._is_open = True
        self._outgoing: dict[int, queue.SimpleQueue[bytes]] = {}

    def handle(self, message: Mapping[str, Any], payload: bytearray) -> None:
        if message["proxy"] == "connect":
            self._outgoing[message["number"]] = queue.SimpleQueue()
            arguments = (message["number"], message["scheme"], message["host"])
            threading.Thread(target=self._carry, args=arguments, daemon=True).start()
        elif message["proxy"] == "done":
            with self._lock:
                self._is_open = False
                self._session.send({"proxy": "done"})
            for outgoing in self._outgoing.values():
                outgoing.put(b"")
        else:
            self._outgoing[message["number"]].put(bytes(payload))

    def _carry(self, number: int, scheme: str, host: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            connection, login = self._connect(scheme, host)
            with connection:
                self._send("data", number)
                arguments = (number, connection, None if scheme == "https" else (host, login))
                threading.Thread(target=self._forward, args=arguments, daemon=True).start()
                while data := connection.recv(2**18):
                    self._send("data", number, data)
        self._send("closed", number)

    def _forward(self, number: int, connection: socket.socket, plain: tuple[str, bytes | None] | None) -> None:
        """A plain HTTP request names its whole address, which only a proxy understands."""
        with contextlib.suppress(OSError):
            while data := self._outgoing[number].get():
                if plain and plain[1] is None:
                    data = data.replace(f" http://{plain[0]}".encode(), b" ", 1)
                elif plain and plain[1]:
                    data = data.replace(b"\r\n", b"\r\n" + plain[1], 1)
                plain = None
                connection.sendall(data)
            connection.shutdown(socket.SHUT_RDWR)

    def _connect(self, scheme: str, host: str) -> tuple[socket.socket, bytes | None]:
        """Returns the connection, and if it leads to a proxy, the header that logs in there."""
        url = urllib.parse.urlsplit(f"{scheme}://{host}")
        name, port = url.hostname or "", url.port or (443 if scheme == "https" else 80)
        proxy = self._proxy or (None if urllib.request.proxy_bypass(name) else urllib.request.getproxies().get(scheme))
        if not proxy:
            for *_, address in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM):
                found = ipaddress.ip_address(address[0])
                if (found.is_loopback or found.is_link_local or found.is_unspecified) and host not in self._own_hosts:
                    raise PermissionError(host)
            return _dial(name, port), None
        through = urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib.parse.unquote(through.netloc.rpartition("@")[0]).encode()
        header = b"Proxy-Authorization: Basic %s\r\n" % base64.b64encode(login) if login else b""
        connection = _dial(through.hostname or "", through.port or 80)
        if scheme == "https":
            connection.sendall(f"CONNECT {name}:{port} HTTP/1.1\r\nHost: {name}:{port}\r\n".encode() + header + b"\r\n")
            answer = b""
            while not answer.endswith(b"\r\n\r\n") and (more := connection.recv(1)):
                answer += more
            if answer.split()[1:2] != [b"200"]:
                connection.close()
                raise ConnectionRefusedError(host)
        return connection, header

    def _send(self, kind: str, number: int, payload: bytes = b"") -> None:
        with self._lock, contextlib.suppress(FarcastError):  # The thread that receives will report a lost link.
            if self._is_open:
                self._session.send({"proxy": kind, "number": number}, payload)


def _dial(name: str, port: int) -> socket.socket:
    connection = socket.create_connection((name, port), _CONNECT_TIMEOUT)
    connection.settimeout(None)
    return connection
