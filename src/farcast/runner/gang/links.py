"""TCP links from every node of a job to its rank 0. Both ends prove that they know the job's token.

The ports follow from the token, so nodes can start in any order with no one to introduce them. Silence is detected by
the kernel's keep-alives, which a node answers however busy the job keeps it.
"""

from __future__ import annotations

import contextlib
import fcntl
import hmac
import json
import os
import socket
import struct
import threading
import time

from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    from farcast.runner.protocol.spec import Peers

    class Gang(Protocol):
        """The methods of `barriers.Gang` that links need. Ray's head and workers link in the same way."""

        rank: int
        address: str

        def absent(self) -> list[int]: ...

        def linked(self, rank: int, send: Callable[[dict[str, Any]], None]) -> bool: ...

        def received(self, rank: int, message: dict[str, Any]) -> None: ...

        def lost(self, rank: int, how: str) -> None: ...


_GREETING = b"farcast-gang-1"
_NONCE, _PROOF = 16, 32
_RANK = struct.Struct("!I")
_CANDIDATE_PORTS = 6
_HANDSHAKE_SECONDS = 10
_OTHER_ADDRESSES_AFTER = 3
_GET_INTERFACE_ADDRESS = 0x8915


def connect(gang: Gang, peers: Peers) -> None:
    """Starts linking in the background."""
    if gang.rank:
        threading.Thread(target=_dial, args=(gang, peers), daemon=True).start()
    else:
        threading.Thread(target=_accept, args=(gang, peers, listen(peers)), daemon=True).start()


def interface_of(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def listen_everywhere(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    return socket.create_server(("", port), backlog=1024)


def ports(peers: Peers) -> list[int]:
    lowest, highest = peers["ports"]
    draws = (_proof(peers, b"port", bytes([number])) for number in range(_CANDIDATE_PORTS))
    return [lowest + int.from_bytes(draw[:4], "big") % (highest - lowest + 1) for draw in draws]


def _proof(peers: Peers, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(peers["token"].encode(), role + challenge, "sha256")


def listen(peers: Peers) -> socket.socket:
    for port in ports(peers):
        with contextlib.suppress(OSError):
            if peers["leader"] == ["127.0.0.1"]:
                return socket.create_server(("127.0.0.1", port), backlog=1024)
            return listen_everywhere(port)
    raise NodeError("found no free port for the other nodes to connect to. Widen the target's `ports`.")


def _accept(gang: Gang, peers: Peers, listener: socket.socket) -> None:
    with listener:
        listener.settimeout(0.2)
        while gang.absent():
            try:
                link, _ = listener.accept()
            except OSError:
                time.sleep(0.01)
            else:
                threading.Thread(target=_admit, args=(gang, peers, link), daemon=True).start()


def _admit(gang: Gang, peers: Peers, link: socket.socket) -> None:
    with link, contextlib.suppress(OSError):
        link.settimeout(_HANDSHAKE_SECONDS)
        challenge = os.urandom(_NONCE)
        link.sendall(_GREETING + challenge)
        claim, proof = _read(link, _RANK.size + _NONCE), _read(link, _PROOF)
        if hmac.compare_digest(proof, _proof(peers, b"peer", challenge + claim)):
            link.sendall(_proof(peers, b"leader", challenge + claim))
            _serve_link(gang, peers, link, _RANK.unpack_from(claim)[0])


def _dial(gang: Gang, peers: Peers) -> None:
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        for port in ports(peers):
            for address in peers["leader"][: None if waited > _OTHER_ADDRESSES_AFTER else 1]:
                with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=1.5) as link:
                    if _authenticate(gang, peers, link):
                        _serve_link(gang, peers, link, 0)
                        return
        time.sleep(min(1, 0.01 + waited / 5))


def _authenticate(gang: Gang, peers: Peers, link: socket.socket) -> bool:
    link.settimeout(3)
    if _read(link, len(_GREETING)) != _GREETING:
        return False
    link.settimeout(_HANDSHAKE_SECONDS)
    challenge = _read(link, _NONCE)
    claim = _RANK.pack(gang.rank) + os.urandom(_NONCE)
    link.sendall(claim + _proof(peers, b"peer", challenge + claim))
    return hmac.compare_digest(_read(link, _PROOF), _proof(peers, b"leader", challenge + claim))


def _serve_link(gang: Gang, peers: Peers, link: socket.socket, rank: int) -> None:
    sending = threading.Lock()

    def send(message: dict[str, Any]) -> None:
        with sending, contextlib.suppress(OSError):  # The reading side below reports a broken link.
            link.sendall(json.dumps(message).encode() + b"\n")

    _keep_alive(link, peers["timeout"])
    own = link.getsockname()[0].replace("::ffff:", "")
    if gang.address.startswith("127."):
        gang.address = own
    if not gang.linked(rank, send):
        return
    how = "its runner ended unexpectedly"
    try:
        for line in link.makefile("rb"):
            gang.received(rank, json.loads(line))
    except (ConnectionResetError, ValueError):
        pass
    except OSError:
        how = f"it stopped answering for {peers['timeout']:g}s"
    gang.lost(rank, how)


def _keep_alive(link: socket.socket, timeout: float) -> None:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": 1,
        "TCP_KEEPINTVL": 1,
        "TCP_KEEPCNT": max(1, min(127, int(timeout))),
        "TCP_USER_TIMEOUT": int(timeout * 1000),
    }
    for name, value in options.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read(link: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        more = link.recv(length - len(data))
        if not more:
            raise ConnectionResetError
        data += more
    return data
