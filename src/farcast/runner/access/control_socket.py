"""The socket at which an agent on the same node reaches a supervisor. It exists only once an agent has asked for it.

It is a Unix socket with a random name, which only the job's private folder tells, and it admits only the job's user.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
import threading
import time

from farcast.runner.access.shells import Shells
from farcast.runner.protocol.wire import Wire
from farcast.runner.shared.files import read_file, remove_file, replace_file
from farcast.runner.storage.root import ENTERABLE, SOCKET_WANTED, NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.access.shells import Start
    from farcast.runner.access.terminal import Terminal
    from farcast.runner.protocol.access import AccessRequest
    from farcast.runner.storage.root import JobFolder

_ADDRESS = "door"
"""In the job's folder: the socket's name."""
_TIMEOUT = 60
_CREDENTIALS = struct.Struct("3I")


class ControlSocket:
    def __init__(self, folder: JobFolder, terminal: Terminal | None, get_start: Callable[[], Start | None]) -> None:
        """`get_start` gives the way to start a shell in the job, or None between two attempts."""
        self.shells = Shells(folder.name)
        self._terminal = terminal
        self._get_start = get_start
        # On Linux the name is no file, so it needs no file system that has sockets, and ends with the process.
        self._address = ("\0" if sys.platform == "linux" else "/tmp/") + f"farcast-{os.urandom(12).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._address)
        if sys.platform != "linux":
            os.chmod(self._address, 0o600)
        self._listener.listen()
        replace_file(folder.file(_ADDRESS), self._address.encode())
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        if sys.platform != "linux":
            remove_file(self._address)

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._admit, args=self._listener.accept()[:1], daemon=True).start()

    def _admit(self, link: socket.socket) -> None:
        with contextlib.ExitStack() as refused, contextlib.suppress(EOFError, OSError):
            refused.enter_context(link)
            if not _is_own(link):
                return
            wire = Wire(link.fileno(), link.fileno())
            request: AccessRequest = wire.receive()[0]  # type: ignore[assignment]
            start = None if request["attaches"] else self._get_start()
            wire.send({"admitted": bool(self._terminal if request["attaches"] else start)})
            if start:
                refused.pop_all()
                self.shells.start(link, request, start)
            elif request["attaches"] and self._terminal:
                self._terminal.serve(link)


def connect(folder: JobFolder, request: AccessRequest) -> socket.socket | None:
    """Returns the connection to the job's supervisor, or None unless its scripts are running on this node."""
    deadline = time.monotonic() + _TIMEOUT
    while folder.has(ENTERABLE) and folder.is_here() and folder.uses_its_files():
        with contextlib.ExitStack() as failed, contextlib.suppress(EOFError, OSError):
            link = failed.enter_context(socket.socket(socket.AF_UNIX))
            link.connect((read_file(folder.file(_ADDRESS)) or b"\0").decode())
            if _is_own(link):
                wire = Wire(link.fileno(), link.fileno())
                wire.send(request)
                if not wire.receive()[0]["admitted"]:
                    return None
                failed.pop_all()
                return link
        if time.monotonic() > deadline:
            raise NodeError("its runner does not answer")
        folder.mark(SOCKET_WANTED)
        folder.nudge()
        time.sleep(0.01)
    return None


def _is_own(link: socket.socket) -> bool:
    if sys.platform != "linux":
        return True
    found = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())
