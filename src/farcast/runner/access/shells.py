"""Shells and commands that a client runs beside a job's script. They end with their connection, or with the job."""

from __future__ import annotations

import contextlib
import os
import select
import shlex
import signal
import socket
import sys
import threading

from farcast.runner.access import ptys
from farcast.runner.protocol.wire import CHUNK, Wire, write_all
from farcast.runner.resources.processes import MARKER, marked, send_signal, spawn, which
from farcast.runner.shared.files import read_file
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Dict, List, Tuple

    from farcast.runner.protocol.access import AccessRequest

    Start = Callable[[str, Dict[str, str], bool], Tuple[List[str], Dict[str, str]]]
    """Given a script, more variables and whether it has a terminal, it returns the command and its variables."""

_SHELL_MARKER = "FARCAST_GUEST"
_SHELL = 'exec "$(command -v "${SHELL:-bash}" || echo sh)"'
_CANNOT_START = 126
_POLL_INTERVAL = 0.2


def on_node(script: str, env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """bash would otherwise read `.bashrc` under sshd, and that may print into a file transfer."""
    return [*([bash, "--norc"] if (bash := which("bash")) else ["/bin/sh"]), "-c", script], env


class Shells:
    def __init__(self, job: str | None = None) -> None:
        """`job` is the folder of the job whose processes they count as."""
        self._marks = {MARKER: job, _SHELL_MARKER: job} if job else {}
        self._running: set[int] = set()

    def start(self, link: socket.socket, request: AccessRequest, start: Start) -> None:
        """Runs a shell or command in a thread, which closes the link."""
        threading.Thread(target=self._serve, args=(link, request, start), daemon=True).start()

    def hang_up(self) -> None:
        for pid in list(self._running):
            send_signal(pid, signal.SIGHUP, to_descendants=True)

    def end(self) -> None:
        """Kills them, and what they have left in the background."""
        for pid in {*self._running, *marked(f"{_SHELL_MARKER}={self._marks[_SHELL_MARKER]}")}:
            send_signal(pid, signal.SIGKILL, to_descendants=True)

    def _serve(self, link: socket.socket, request: AccessRequest, start: Start) -> None:
        wire = Wire(link.fileno(), link.fileno())
        with link, contextlib.suppress(EOFError):
            try:
                pid, stdin, outputs = self._spawn(request, start)
            except (NodeError, OSError) as error:
                wire.send({"output": 2}, os.fsencode(f"{error}\n"))
                wire.send({"status": _CANNOT_START})
                return
            self._running.add(pid)
            feeding = threading.Thread(target=self._feed, args=(wire, pid, stdin), daemon=True)
            feeding.start()
            with contextlib.suppress(EOFError):
                wire.send({"output": 0})
            status = _forward_output(wire, pid, outputs)
            self._running.discard(pid)
            with contextlib.suppress(EOFError):
                wire.send({"status": 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)})
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            feeding.join()

    def _spawn(self, request: AccessRequest, start: Start) -> tuple[int, int, dict[int, int]]:
        """Returns the process, its input, and which of the client's streams each of its outputs is."""
        terminal = request.get("terminal")
        script = _sftp() if request.get("sftp") else request.get("script") or _SHELL
        command, env = start(script, {"TERM": terminal["term"]} if terminal else {}, bool(terminal))
        if terminal:
            master, slave = ptys.open_pty(terminal["size"])
            ours, theirs = [os.dup(master), master], [slave]
        else:
            (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            ours, theirs = [feed, out, err], [stdin, stdout, stderr]
        try:
            pid = spawn(command, {**env, **self._marks}, os.ttyname(theirs[0]) if terminal else theirs)
        except OSError:
            theirs += ours
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        return pid, ours[0], {descriptor: number for number, descriptor in enumerate(ours[1:], 1)}

    def _feed(self, wire: Wire, pid: int, stdin: int) -> None:
        with open(stdin, "wb", buffering=0) as file, contextlib.suppress(EOFError):
            while True:
                message, data = wire.receive()
                with contextlib.suppress(OSError, ValueError):  # It has closed its input, or the client has.
                    if "size" in message:
                        ptys.resize(file.fileno(), message["size"])
                    elif "end" not in message:
                        write_all(file.fileno(), data)
                    elif file.isatty():
                        file.write(b"\x04")
                    else:
                        file.close()
        if pid in self._running:
            send_signal(pid, signal.SIGHUP, to_descendants=True)


def _forward_output(wire: Wire, pid: int, outputs: dict[int, int]) -> int:
    """Sends the output, and returns the wait status. What the process leaves in the background is not waited for."""
    poll, status = select.poll(), None
    for descriptor in outputs:
        poll.register(descriptor, select.POLLIN)
    while outputs and ((ready := poll.poll(_POLL_INTERVAL * 1000)) or status is None):
        for descriptor, _ in ready:
            try:
                data = os.read(descriptor, CHUNK)
                wire.send({"output": outputs[descriptor]}, data)
            except (OSError, EOFError):  # A terminal ends with an error.
                data = b""
            if not data:
                poll.unregister(descriptor)
                os.close(descriptor)
                del outputs[descriptor]
        if status is None and not ready and (ended := os.waitpid(pid, os.WNOHANG))[0]:
            status = ended[1]
    for descriptor in outputs:
        os.close(descriptor)
    return os.waitpid(pid, 0)[1] if status is None else status


def _sftp() -> str:
    """The server's text travels as an argument, because a container does not see the runner."""
    source = (read_file(os.path.join(os.path.dirname(__file__), "sftp.py")) or b"").decode()
    python = f"$(command -v {shlex.quote(sys.executable)} || command -v python3 || echo python)"
    return f'exec "{python}" -I -c {shlex.quote(source)}'
