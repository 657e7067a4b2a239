"""Requests to an API server, with the standard library. Importing an HTTP package would double a warm run's time."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
import time
import urllib.parse
from typing import Any

from farcast.model.backoff import Backoff
from farcast.model.errors import InfrastructureError, InputError, UnreachableError
from farcast.transport.kubernetes.credentials import Access, access

Object = dict[str, Any]

_TIMEOUT = 20
_PAGE = 500
_TRIES = 4
_BACKOFF = Backoff(0.2, 5)
_BUSY = (429, 500, 502, 503, 504)


class ApiError(InfrastructureError):
    """The server's refusal, in its own words."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            message = json.loads(body)["message"]
        except (ValueError, KeyError, TypeError):
            message = body.decode(errors="replace").strip()[:300] or f"status {status}"
        super().__init__(f"Kubernetes says: {message}")
        self.status = status


class Api:
    """A client that threads can share. Its methods raise UnreachableError or ApiError."""

    def __init__(self, kubeconfig: str, context: str | None) -> None:
        self._source = (kubeconfig, context)
        self._lock = threading.Lock()
        self._idle: list[http.client.HTTPConnection] = []
        self._use_access(access(kubeconfig, context))

    def request(self, method: str, path: str, body: object = None, **query: object) -> Object:
        """Sends a request, and repeats it after a broken connection or a busy server. So it must be safe to repeat."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data = None if body is None else json.dumps(body).encode()
        has_logged_in = False
        for attempt in range(1, _TRIES + 1):
            with self._lock:
                kept = self._idle.pop() if self._idle else None
            connection = kept or self._connect()
            try:
                connection.request(method, self.address(path, query), data, self.headers() | {"Content-Type": kind})
                response = connection.getresponse()
                answer = response.read()
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                self._close_idle()  # Whatever cut this connection has probably cut the others too.
                if attempt == _TRIES or isinstance(error, TimeoutError):
                    raise self.unreachable(error) from None
                continue
            if not response.will_close:
                with self._lock:
                    self._idle.append(connection)
            if response.status < 300:
                return dict(json.loads(answer))
            if response.status == 401 and not has_logged_in:
                has_logged_in = True
                self.log_in_again()
            elif response.status in _BUSY and attempt < _TRIES:
                wait = response.getheader("Retry-After", "")
                time.sleep(min(5, int(wait)) if wait.isdigit() else _BACKOFF.pause(attempt - 1))
            else:
                break
        if response.status == 401:
            raise UnreachableError(
                f"{self.access.server} rejects the credentials of {self.access.context}. Log in again"
            )
        refusal = ApiError(response.status, answer)
        raise self.unreachable(refusal) if response.status in _BUSY else refusal

    def items(self, path: str, **query: object) -> tuple[list[Object], str]:
        """Every page of a list, and the version to watch it from."""
        found: list[Object] = []
        more: dict[str, str] = {}
        while True:
            try:
                page = self.request("GET", path, limit=_PAGE, **query, **more)
            except ApiError as error:
                if error.status != 410 or not more:
                    raise
                found, more = [], {}  # The earlier pages have expired.
                continue
            found += page["items"] or []
            if not page["metadata"].get("continue"):
                return found, page["metadata"].get("resourceVersion", "")
            more = {"continue": page["metadata"]["continue"]}

    def await_change(self, path: str, version: str, seconds: float, **query: object) -> None:
        """Returns at the first change after `version`, or after `seconds`.

        The caller lists again either way, so a cut connection or a `410 Gone` costs a short pause and nothing else.
        """
        query |= {"watch": "true", "resourceVersion": version, "timeoutSeconds": int(seconds) + 1}
        with (
            contextlib.suppress(OSError, http.client.HTTPException, ValueError, UnreachableError),
            contextlib.closing(self._connect()) as link,
        ):
            link.request("GET", self.address(path, query), headers=self.headers())
            link.sock.settimeout(seconds)
            if json.loads(link.getresponse().readline()).get("type") in ("ADDED", "MODIFIED", "DELETED"):
                return
        time.sleep(min(0.25, seconds))

    def open_socket(self) -> socket.socket:
        """Returns a socket that is connected to the server, for another protocol."""
        opened: socket.socket = self._connect().sock
        return opened

    def address(self, path: str, query: dict[str, object]) -> str:
        return f"{self.url.path.rstrip('/')}{path}?{urllib.parse.urlencode(query, doseq=True)}"

    def headers(self) -> dict[str, str]:
        identity = {"Authorization": self.access.authorization} if self.access.authorization else {}
        return {"Host": self.url.netloc, "User-Agent": "farcast", "Accept": "application/json", **identity}

    def log_in_again(self) -> None:
        self._use_access(access(*self._source, fresh=True))

    def unreachable(self, error: Exception) -> UnreachableError:
        return UnreachableError(f"{self.access.server} is unreachable ({getattr(error, 'strerror', None) or error})")

    def _use_access(self, found: Access) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if not found.verify:
                tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            elif found.authority:
                tls.load_verify_locations(cadata=found.authority)
            else:
                tls.load_default_certs()
            if found.certificate:
                tls.load_cert_chain(found.certificate)
        except OSError as error:
            raise InputError(f"the context {found.context} has a bad certificate ({error}). Fetch it anew.") from None
        with self._lock:
            self.access, self.url, self._tls, self._idle = found, urllib.parse.urlsplit(found.server), tls, []

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _connect(self) -> http.client.HTTPConnection:
        secure = self.url.scheme == "https"
        host, port = self.url.hostname or "", self.url.port or (443 if secure else 80)
        proxy = urllib.parse.urlsplit(self.access.proxy or "")
        if self.access.proxy and proxy.scheme != "http":
            raise InputError(
                f"Farcast can use only an http:// proxy, and {self.access.context} has a {proxy.scheme} one."
            )
        connection = http.client.HTTPConnection(
            proxy.hostname or host, (proxy.port or 80) if proxy.hostname else port, _TIMEOUT
        )
        if proxy.hostname:
            connection.set_tunnel(host, port, _proxy_login(proxy))
        try:
            connection.connect()
            if secure:
                connection.sock = self._tls.wrap_socket(
                    connection.sock, server_hostname=self.access.server_name or host
                )
        except OSError as error:
            connection.close()
            raise self.unreachable(error) from None
        connection.auto_open = False  # It would reconnect without TLS.
        return connection


def _proxy_login(proxy: urllib.parse.SplitResult) -> dict[str, str]:
    import base64

    login = urllib.parse.unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"} if proxy.username else {}
