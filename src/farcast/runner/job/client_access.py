"""Lets clients attach to the script's terminal or start shells. Until one asks, nothing is imported or opened."""

from __future__ import annotations

import contextlib
import os

from farcast.runner.storage.root import ENTERABLE, SOCKET_WANTED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.access.control_socket import ControlSocket
    from farcast.runner.access.shells import Start
    from farcast.runner.access.terminal import Terminal
    from farcast.runner.containers.base import Container
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.record import Record
    from farcast.runner.storage.root import JobFolder


class ClientAccess:
    def __init__(self, folder: JobFolder, spec: Spec, record: Record) -> None:
        self.terminal: Terminal | None = None
        """The standard input of the `run` script, on an interactive job's first node."""
        self._folder = folder
        self._socket: ControlSocket | None = None
        self._start: Start | None = None
        self._is_marked = False
        if (interactive := spec.get("interactive")) and not spec["rank"]:
            from farcast.runner.access import terminal

            self.terminal = terminal.Terminal(interactive)
            record.listener = self.terminal.on_frame

    def allow_shells(self, env: dict[str, str], container: Container | None) -> None:
        """Until `end_shells`, a shell gets these variables and this container."""

        def start(script: str, more: dict[str, str], has_terminal: bool) -> tuple[list[str], dict[str, str]]:
            import shlex

            from farcast.runner.access.shells import on_node

            if container is None:
                return on_node(f"cd {shlex.quote(env['FARCAST_WORKSPACE'])} || exit\n{script}", {**env, **more})
            name = f"shell-{os.urandom(4).hex()}"
            command = container.command_with_input(name, script, ["sh"], {**env, **more}, terminal=has_terminal)
            return command, dict(os.environ)

        self._start = start
        if not self._is_marked:
            self._is_marked = True
            with contextlib.suppress(OSError):  # The disk is full, which the job itself may not mind.
                self._folder.mark(ENTERABLE)

    def listen_if_asked(self) -> None:
        if self._socket is None and self._is_marked and self._folder.has(SOCKET_WANTED):
            from farcast.runner.access import control_socket

            with contextlib.suppress(OSError):
                self._socket = control_socket.ControlSocket(self._folder, self.terminal, lambda: self._start)

    def end_shells(self) -> None:
        """Shells end with their attempt."""
        self._start = None
        if self._socket:
            self._socket.shells.end()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
