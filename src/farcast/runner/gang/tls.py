"""A private connection between two nodes that share a token.

It is TLS without certificates. Both ends then prove that they know the token, over a value unique to this TLS
connection (RFC 5929), so nobody can sit between them.
"""

from __future__ import annotations

import contextlib
import hmac
import socket
import ssl
from io import BufferedRWPair

_CIPHERS = "AECDH-AES256-SHA:@SECLEVEL=0"
"""OpenSSL rates every key exchange without a certificate as level 0."""
_PROOF = 32
_CONNECT_SECONDS, _SILENCE_SECONDS = 2, 30


def dial(address: str, port: int, token: str) -> ssl.SSLSocket:
    """Raises OSError unless a node with this token answers."""
    with contextlib.ExitStack() as unproven:
        plain = unproven.enter_context(socket.create_connection((address, port), _CONNECT_SECONDS))
        _prepare(plain)
        link = unproven.enter_context(_context(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(plain))
        link.sendall(_proof(link, token, b"fetcher"))
        if not hmac.compare_digest(link.recv(_PROOF), _proof(link, token, b"holder")):
            raise OSError("something else answers there")
        unproven.pop_all()
        return link


def server_context() -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_SERVER)


def admit(context: ssl.SSLContext, plain: socket.socket, token: str) -> ssl.SSLSocket:
    """Takes over a connection that has just been accepted. Raises OSError unless its other end has the token."""
    with contextlib.ExitStack() as unproven:
        _prepare(unproven.enter_context(plain))
        link = unproven.enter_context(context.wrap_socket(plain, server_side=True))
        if not hmac.compare_digest(link.recv(_PROOF), _proof(link, token, b"fetcher")):
            raise OSError("it lacks the token")
        link.sendall(_proof(link, token, b"holder"))
        unproven.pop_all()
        return link


def stream(link: ssl.SSLSocket) -> BufferedRWPair:
    return BufferedRWPair(link.makefile("rb", 0), link.makefile("wb", 0), 2**16)


def _context(side: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2  # 1.3 insists on a certificate.
    context.options |= ssl.OP_NO_TICKET  # The value that the proofs cover is unique only without resumption.
    context.set_ciphers(_CIPHERS)
    return context


def _prepare(link: socket.socket) -> None:
    link.settimeout(_SILENCE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _proof(link: ssl.SSLSocket, token: str, role: bytes) -> bytes:
    unique = link.get_channel_binding("tls-unique")
    if not unique or link.session_reused:
        raise OSError("the connection cannot be told from another")
    return hmac.digest(token.encode(), role + unique, "sha256")
