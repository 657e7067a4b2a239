"""A job's ports on this machine's loopback."""

import errno
import functools
import socket
from collections.abc import Sequence

from farcast.lifecycle.access.links import NodeLink
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InputError
from farcast.model.ports import MOST, Forward, pairs_of
from farcast.transport.channel import allow_channels
from farcast.transport.tunnel import LOOPBACK, Listener


class Forwarding:
    """Forwards until it is closed. After a dropped link, the next connection to a port makes a new one."""

    def __init__(self, context: NodeContext, job: str, link: NodeLink) -> None:
        self.ports: list[Forward] = []
        self._context = context
        self._job = job
        self._link = link
        self._listeners: list[Listener] = []

    def __enter__(self) -> "Forwarding":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, ports: Sequence[str], *, or_any: bool) -> None:
        """With `or_any`, a free port stands in for one that cannot be had here. Otherwise that is an InputError."""
        pairs, is_here = pairs_of(ports, None)[:MOST], self._link.connect(may_prompt=not or_any).is_to_here
        allow_channels(len(pairs))
        for local, remote in pairs:
            if is_here and local == remote:  # To listen on it would take it from the job.
                self.ports.append(Forward(local, remote))
                continue
            handle = functools.partial(self._carry, remote)
            try:
                listener = Listener(local, handle)
            except OSError as error:
                why = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
                if not or_any:
                    self.close()
                    raise InputError(
                        f"port {local} {why} on this machine. Name another as LOCAL:{remote}, or 0:{remote} for any."
                    ) from None
                listener = Listener(0, handle)
                self._context.warn(f"port {local} {why} on this machine, so the job's {remote} is at {listener.port}.")
            self._listeners.append(listener)
            self.ports.append(Forward(listener.port, remote))

    def close(self) -> None:
        self._link.close()
        for listener in self._listeners:
            listener.close()

    def _carry(self, port: int, link: socket.socket) -> None:
        try:
            problem = self._link.carry({"addresses": (LOOPBACK, "::1"), "port": port}, link)
        except FarcastError as error:
            problem = str(error).rstrip(".")
        if problem:
            self._context.warn_once(f"a connection to job {self._job} failed: {problem}. The next one tries again.")
