"""Where the console listens, and under which names it may be reached."""

import errno
import ipaddress
import re
import socket
import ssl
from urllib.parse import urlsplit

from msgspec import Struct

from farcast.model.errors import InputError

DEFAULT_PORT = 8642
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_EVERYWHERE = ("", "0.0.0.0", "::")
_ORIGIN = r"https?://([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?"


class Address(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int | None = None
    """If None, the default port, or any free one if that is taken."""
    url: str | None = None
    """The URL that browsers use, if it differs from the host and port."""
    certificate: str | None = None
    key: str | None = None

    def check(self) -> None:
        if self.url and not re.fullmatch(_ORIGIN, self.url):
            raise InputError("`--url` is a scheme, a host and maybe a port, such as https://farcast.example.org.")
        if self.key and not self.certificate:
            raise InputError("`--tls-key` needs `--tls-cert`.")
        if self.certificate:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
            except OSError as error:
                raise InputError(
                    f"cannot use {self.certificate} for TLS ({error.strerror}). "
                    "Give a PEM certificate, and its key without a passphrase as `--tls-key`."
                ) from None
        if self.certificate and self.url and not self.url.startswith("https:"):
            raise InputError("with `--tls-cert`, `--url` starts with https://.")
        if self._is_loopback:
            return
        if not (self.certificate or (self.url or "").startswith("https:")):
            raise InputError(
                f"on {self.host} the token would cross the network unencrypted. Add `--tls-cert` and `--tls-key`, "
                "or `--url https://…` if a proxy adds TLS. An SSH tunnel needs no `--host`."
            )
        if self.host in _EVERYWHERE and not self.url:
            raise InputError("to listen on every address, say with `--url` which name browsers will use.")

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            try:
                port = DEFAULT_PORT if self.port is None else self.port
                listener = socket.create_server((self.host, port), family=family)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or self.port is not None or self.url:
                    raise
                listener = socket.create_server((self.host, 0), family=family)
        except (OSError, TypeError) as error:
            raise InputError(f"cannot listen on {self.host}: {error}. Choose another `--host` or `--port`.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        return listener

    def origin(self, port: int) -> str:
        """The origin as a browser writes it in the `Origin` header."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        url = (self.url or f"{'https' if self.certificate else 'http'}://{host}:{port}").rstrip("/").lower()
        return url.removesuffix(":443" if url.startswith("https:") else ":80")

    @property
    def names(self) -> frozenset[str]:
        """The names that a `Host` header may have. Its port is not checked, since a tunnel may have another."""
        own = {self.host.lower(), urlsplit(self.url or "").hostname or ""}
        return frozenset({*_LOOPBACK_NAMES, *own.difference(_EVERYWHERE)})

    @property
    def _is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
