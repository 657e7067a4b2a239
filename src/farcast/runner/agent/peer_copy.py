"""Copies snapshots from one node's agent to another's, so that the client has to send them only once.

The link is private, and what arrives is checked by digest.
"""

from __future__ import annotations

import contextlib
import random
import select
import socket
import ssl
import struct
import threading
from io import BufferedRWPair

from farcast.runner.gang import tls
from farcast.runner.gang.links import listen_everywhere
from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.wire import CHUNK
from farcast.runner.shared.objects import in_packs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.wire import Wire
    from farcast.runner.shared.objects import Objects, PackWriter

_LENGTH = struct.Struct("!Q")
_MANIFEST, _CONTENTS = b"m", b"c"
_MOST_ADDRESSES, _MOST_LINKS, _CANDIDATE_PORTS = 4, 32, 20


def serve(wire: Wire, new_reader: Callable[[], Objects], token: str, ports: list[int], snapshots: list[str]) -> None:
    """Tells the client the port, or None, and serves until its next message. No thread or socket outlasts this."""
    links: dict[threading.Thread, socket.socket] = {}
    try:
        context, listener = tls.server_context(), _listen(ports)
    except OSError:
        wire.send({"port": None})
        wire.receive()
        return

    def answer(link: socket.socket) -> None:
        try:
            _answer(context, link, new_reader(), token, snapshots)
        finally:
            _hang_up(link)

    with listener:
        wire.send({"port": listener.getsockname()[1]})
        while wire.fileno() not in select.select([wire.fileno(), listener.fileno()], [], [])[0]:
            for thread in [thread for thread in links if not thread.is_alive()]:
                links.pop(thread).close()
            with contextlib.suppress(OSError):
                link, _ = listener.accept()
                if len(links) >= _MOST_LINKS:
                    link.close()
                    continue
                thread = threading.Thread(target=answer, args=(link,), daemon=True)
                links[thread] = link
                thread.start()
    for thread, link in links.items():
        with link:
            _hang_up(link)
            thread.join()
    wire.receive()


def fetch(objects: Objects, addresses: list[str], port: int, token: str, snapshots: list[str]) -> None:
    """Raises OSError if it cannot. Whole packs that have arrived by then are kept."""
    wanted = [snapshot for snapshot in snapshots if not objects.has_manifest(snapshot)]
    if not wanted:  # The nodes share a disk.
        return
    with _dial(addresses, port, token) as link, tls.stream(link) as stream:
        for snapshot in wanted:
            _send(stream, _MANIFEST + snapshot.encode())
            encoded = _receive(stream)
            if manifests.digest_of(encoded) != snapshot:
                raise OSError("its list of files is damaged")
            objects.refresh()
            listed = manifests.contents(manifests.decode(encoded)).items()
            missing = [(digest, path, size) for digest, (path, size) in listed if objects.find(digest) is None]
            for contents in in_packs(missing):
                _send(stream, _CONTENTS + " ".join(digest for digest, _, _ in contents).encode())
                with objects.new_pack() as pack:
                    for digest, path, size in contents:
                        pack.expect(digest, size)
                        if _copy(stream, pack, size) != digest:
                            raise OSError(f"its copy of {path.decode(errors='replace')} is damaged")
            objects.add_manifest(snapshot, encoded)


def _copy(stream: BufferedRWPair, pack: PackWriter, size: int) -> str:
    """Returns the digest of what it copied."""
    digest = manifests.Digest()
    for offset in range(0, size, CHUNK):
        data = _read(stream, min(CHUNK, size - offset))
        digest.update(data)
        pack.write(data)
    return digest.result()


def _answer(context: ssl.SSLContext, plain: socket.socket, objects: Objects, token: str, snapshots: list[str]) -> None:
    with contextlib.suppress(OSError), plain.dup() as own, contextlib.closing(objects):  # noqa: SIM117
        with tls.admit(context, own, token) as link, tls.stream(link) as stream:
            objects.refresh()
            while True:
                request = _receive(stream)
                kind, names = request[:1], request[1:].decode(errors="replace").split()
                if kind == _CONTENTS:
                    for digest in names:
                        for chunk in objects.read(digest):
                            stream.write(chunk)
                    stream.flush()
                elif names and names[0] in snapshots:
                    _send(stream, objects.encoded_manifest(names[0]) or b"")
                else:
                    return


def _dial(addresses: list[str], port: int, token: str) -> ssl.SSLSocket:
    problem = OSError("it has no address")
    for address in addresses[:_MOST_ADDRESSES]:
        try:
            return tls.dial(address, port, token)
        except OSError as error:
            problem = OSError(f"{address} port {port}: {error.strerror or error}")
    raise problem


def _listen(ports: list[int]) -> socket.socket:
    for _ in range(_CANDIDATE_PORTS):
        with contextlib.suppress(OSError):
            listener = listen_everywhere(random.randint(*ports))
            listener.setblocking(False)
            return listener
    raise OSError("no port is free")


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def _send(stream: BufferedRWPair, data: bytes) -> None:
    stream.write(_LENGTH.pack(len(data)))
    stream.write(data)
    stream.flush()


def _receive(stream: BufferedRWPair) -> bytes:
    return _read(stream, _LENGTH.unpack(_read(stream, _LENGTH.size))[0])


def _read(stream: BufferedRWPair, length: int) -> bytes:
    data = stream.read(length)
    if len(data) < length:
        raise OSError("it closed the connection")
    return data
