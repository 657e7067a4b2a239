"""Servers that every test process of a lab shares, and a relay to put between one test and a server."""

import contextlib
import fcntl
import socket
import subprocess
import threading
import time

from lab import LAB
from lab.hosts import CLIENT_ADDRESS


@contextlib.contextmanager
def first_to_need(name):
    """Gives a new folder to the one process that has to set `name` up, and None to the others once it has."""
    folder = LAB / "services" / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield None if (folder / "ready").exists() else folder
        (folder / "ready").touch()


def serve(folder, command, port, **options):
    """Starts a server that ends with the lab, and waits until it listens."""
    with open(folder / "log", "a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        server = subprocess.Popen(list(map(str, command)), cwd=folder, start_new_session=True, **streams, **options)
    deadline = time.monotonic() + 120
    while True:
        try:
            return socket.create_connection((CLIENT_ADDRESS, port), timeout=1).close()
        except OSError:
            assert server.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.05)


class Relay:
    """Forwards a port of its own to a server's, counts the bytes, and can go down in the middle of them."""

    def __init__(self, port, address=CLIENT_ADDRESS, *, at=CLIENT_ADDRESS):
        self.moved = 0
        self._server = (address, port)
        self._limit = float("inf")
        self._listener = socket.create_server((at, 0))
        self.url = f"http://{at}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def go_down(self, after=0):
        """Once `after` more bytes have passed, every connection is dropped."""
        self._limit = self.moved + after

    def come_back(self):
        self._limit = float("inf")

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, near):
        with near, socket.create_connection(self._server) as far:
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(2**16)) and self.moved < self._limit:
                self.moved += len(data)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
