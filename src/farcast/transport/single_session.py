"""The route to a login node that forbids OpenSSH's shared connections, as OLCF's do.

A command logs in once, and its one session carries all of its channels. The connection ends with the command.
"""

import contextlib
import os
import socket
import subprocess
import threading

from farcast.model.errors import UnreachableError
from farcast.runner.shared import multiplexing
from farcast.transport import bootstrap, parallel
from farcast.transport.channel import last_line, scratch_file
from farcast.transport.ssh import KEEPING_TERMINAL, SshRoute, can_prompt, complaint

_PLAIN = ("-oControlMaster=no", "-oControlPath=none")
_connections: "dict[SshRoute, _Connection]" = {}
_connecting = threading.Lock()


class SingleSessionRoute(SshRoute, frozen=True):
    def open(self, program: str, *, may_prompt: bool) -> "_Stream":
        connection = _connections.get(self)
        if not (connection and connection.multiplexer.is_open):
            with _connecting:
                connection = _connections.get(self)
                if not (connection and connection.multiplexer.is_open):
                    connection = _connections[self] = self._log_in(prompting=may_prompt and can_prompt())
        return _Stream(connection, connection.multiplexer.open(bootstrap.find_python(program, self.python)))

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        options = ("-t" if terminal else "-T", "-oLogLevel=ERROR", *_PLAIN)
        return self._ssh(*options, command=bootstrap.for_any_shell(script))

    def hang_up(self) -> None:
        if connection := _connections.pop(self, None):
            connection.process.kill()

    def _log_in(self, *, prompting: bool) -> "_Connection":
        source = bootstrap.source("shared/multiplexing.py").encode()
        script = bootstrap.find_python(bootstrap.reading_program(len(source)), self.python)
        options = ["-T", *_PLAIN, *self._defaults(self.settings()), *([] if prompting else ["-oBatchMode=yes"])]
        command = self._ssh(*options, command=bootstrap.for_any_shell(script))
        with parallel.prompting if prompting else contextlib.nullcontext():
            return _Connection(self.name, command, source, prompting=prompting)


class _Connection:
    def __init__(self, name: str, command: list[str], source: bytes, *, prompting: bool) -> None:
        self.errors = scratch_file()
        self.process = process = subprocess.Popen(
            [*KEEPING_TERMINAL, *command] if prompting else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            start_new_session=not prompting,
        )
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError):  # Reading will tell why.
                os.write(process.stdin.fileno(), source)
            for line in process.stdout:  # The login shell may print something first.
                if line == multiplexing.READY:
                    break
                if line.startswith(bootstrap.MARK):
                    raise bootstrap.no_python(name)
            else:
                raise UnreachableError(f"{name} is unreachable ({complaint(self.errors)})")
        except BaseException:
            with process:
                process.kill()
            os.close(self.errors)
            raise
        self.multiplexer = multiplexing.Multiplexer(process.stdout, process.stdin)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        with contextlib.suppress(OSError), self.process:
            self.multiplexer.serve()


class _Stream:
    def __init__(self, connection: _Connection, end: socket.socket) -> None:
        self.incoming = self.outgoing = end.fileno()
        self._connection = connection
        self._end = end

    def last_words(self) -> str:
        return last_line(self._connection.errors) or "the connection was lost"

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._end.close()
