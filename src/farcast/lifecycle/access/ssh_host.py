"""Makes a job an SSH host for other programs. OpenSSH starts this server as its proxy command, and speaks to it over a
pipe. So no port is opened and no key is kept, and the node needs no sshd of its own.
"""

import contextlib
import logging
import os
import select
import socket
import threading
from typing import TYPE_CHECKING, Any, cast

import paramiko
from paramiko.common import AUTH_SUCCESSFUL, OPEN_FAILED_UNKNOWN_CHANNEL_TYPE, OPEN_SUCCEEDED

from farcast.lifecycle.access import shell
from farcast.lifecycle.access.links import Connection, NodeLink
from farcast.model.errors import FarcastError
from farcast.runner.protocol.wire import CHUNK

if TYPE_CHECKING:
    from farcast.runner.protocol.access import AccessRequest, Destination, TerminalSpec

_NO_STATUS = 255
_WINDOW = 2**24


def serve(link: NodeLink, otherwise: str) -> None:
    """Serves on standard input and output. `otherwise` starts each script while the job's own is not running."""
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    transport = paramiko.Transport(cast(socket.socket, _Pipes()), default_window_size=_WINDOW)
    transport.add_server_key(paramiko.ECDSAKey.generate())
    server = _Server(link, otherwise)
    with contextlib.closing(transport), contextlib.suppress(EOFError, OSError, paramiko.SSHException):
        transport.start_server(server=server)
        while transport.is_active():
            if channel := transport.accept(1):
                server.opened(channel)


class _Pipes:
    """Standard input and output, as much of a socket as Paramiko needs."""

    _closed = False
    _timeout: float | None = None

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def recv(self, size: int) -> bytes:
        if not select.select([0], [], [], self._timeout)[0]:
            raise TimeoutError
        return os.read(0, size)

    def send(self, data: bytes) -> int:
        select.select([], [1], [])
        return os.write(1, data)

    def close(self) -> None:
        self._closed = True


class _Server(paramiko.ServerInterface):
    def __init__(self, link: NodeLink, otherwise: str) -> None:
        self._link = link
        self._otherwise = otherwise
        self._sessions: dict[int, paramiko.Channel] = {}
        """Paramiko closes a channel that nobody refers to."""
        self._ports: dict[int, Destination] = {}
        self._terminals: dict[int, TerminalSpec] = {}
        self._connections: dict[int, Connection] = {}

    def opened(self, channel: paramiko.Channel) -> None:
        if (to := self._ports.pop(channel.chanid, None)) is None:
            self._sessions = {number: one for number, one in self._sessions.items() if not one.closed}
            self._sessions[channel.chanid] = channel
            return

        def carry() -> None:
            with contextlib.suppress(FarcastError):
                self._link.carry(to, cast(socket.socket, channel))

        threading.Thread(target=carry, daemon=True).start()

    def check_auth_none(self, username: str) -> int:
        return AUTH_SUCCESSFUL

    def check_channel_request(self, kind: str, chanid: int) -> int:
        return OPEN_SUCCEEDED if kind == "session" else OPEN_FAILED_UNKNOWN_CHANNEL_TYPE

    def check_channel_direct_tcpip_request(self, chanid: int, origin: object, destination: tuple[str, int]) -> int:
        self._ports[chanid] = {"addresses": destination[:1], "port": destination[1]}
        return OPEN_SUCCEEDED

    def check_channel_pty_request(
        self, channel: paramiko.Channel, term: bytes, width: int, height: int, *_: Any
    ) -> bool:
        self._terminals[channel.chanid] = {"term": term.decode(errors="replace"), "size": (height or 24, width or 80)}
        return True

    def check_channel_window_change_request(self, channel: paramiko.Channel, width: int, height: int, *_: Any) -> bool:
        connection = self._connections.get(channel.chanid)
        return bool(connection and connection.send({"size": (height, width)}))

    def check_channel_shell_request(self, channel: paramiko.Channel) -> bool:
        return self._start(channel, None)

    def check_channel_exec_request(self, channel: paramiko.Channel, command: bytes) -> bool:
        return self._start(channel, os.fsdecode(command))

    def check_channel_subsystem_request(self, channel: paramiko.Channel, name: str) -> bool:
        return name == "sftp" and self._start(channel, None, sftp=True)

    def _start(self, channel: paramiko.Channel, script: str | None, *, sftp: bool = False) -> bool:
        terminal = self._terminals.pop(channel.chanid, None)
        request: AccessRequest = {"folder": "", "attaches": False, "script": script, "sftp": sftp, "terminal": terminal}
        threading.Thread(
            target=self._run, args=(channel, {**request, "otherwise": self._otherwise}), daemon=True
        ).start()
        return True

    def _run(self, channel: paramiko.Channel, request: "AccessRequest") -> None:
        def feed() -> None:
            while (data := channel.recv(CHUNK)) and shell.feed(connection, data):
                continue
            shell.feed(connection, b"")
            channel.status_event.wait()  # Paramiko sets it when the channel closes.
            connection.hang_up()

        def show(stream: int, data: bytes) -> None:
            (channel.sendall_stderr if stream == 2 else channel.sendall)(data)

        with contextlib.closing(channel), contextlib.suppress(OSError, EOFError):
            try:
                connection = self._connections[channel.chanid] = self._link.enter(request)
                threading.Thread(target=feed, daemon=True).start()
                status = shell.outcome(connection, show)
            except FarcastError as error:
                channel.sendall_stderr(f"error: {error}\n".encode(errors="replace"))
                status = None
            channel.send_exit_status(_NO_STATUS if status is None else status)
            channel.shutdown_write()
        self._connections.pop(channel.chanid, None)
