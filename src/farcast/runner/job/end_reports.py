"""Reports a step's end, with its outputs, to the other hosts on which steps wait for it.

If it does not arrive, those steps stay where they are, and the next command submits them anew.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket

from farcast.runner.gang import links, tls
from farcast.runner.storage import copies, outputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from collections.abc import Callable, Iterator

    from farcast.runner.protocol.spec import Peers, Recipient
    from farcast.runner.storage.root import JobFolder, Root

_FACTS, _EVERYTHING, _NOTHING = b"f", b"e", b"n"
_POLL_INTERVAL = 0.5


def send(folder: JobFolder, recipient: Recipient) -> None:
    peers, ending = recipient["peers"], folder.ending()
    has_outputs = recipient["with_outputs"] and ending is not None and ending["cause"] == "succeeded"
    for port, address in itertools.product(links.ports(peers), peers["leader"]):
        with contextlib.suppress(OSError), tls.dial(address, port, peers["token"]) as link, tls.stream(link) as stream:
            link.sendall((_EVERYTHING if has_outputs else _FACTS) + folder.name.encode() + b"\n")
            if stream.read(1) != _NOTHING:
                copies.write(folder, stream.write, with_outputs=has_outputs)
                stream.flush()
                link.settimeout(None)
                stream.read(1)  # Closing before the other end has read everything could reset the connection.
            return


def senders(listener: socket.socket, peers: Peers, keeps_listening: Callable[[], bool]) -> Iterator[ssl.SSLSocket]:
    """Yields the connection of each host that has an end to report."""
    context = tls.server_context()
    listener.settimeout(_POLL_INTERVAL)
    while keeps_listening():
        try:
            link = tls.admit(context, listener.accept()[0], peers["token"])
        except OSError:
            continue
        yield link
        link.close()


def receive(root: Root, link: ssl.SSLSocket) -> JobFolder:
    """Returns the folder that the report is about. Hosts that share Farcast's folder need no copy of it."""
    with link, tls.stream(link) as stream:
        kind, name = stream.read(1), os.fsdecode(stream.readline(200).strip())
        if not re.fullmatch(r"\w+-\d+-\d+", name):
            raise OSError("another host has named no job")
        if root.job(name).exists() or root.copy_of(name).has(outputs.MANIFEST if kind == _EVERYTHING else "spec.json"):
            link.sendall(_NOTHING)
            return root.job(name) if root.job(name).exists() else root.copy_of(name)
        link.sendall(kind)
        copies.read(root.copy_of(name), stream.read1)
        return root.copy_of(name)
