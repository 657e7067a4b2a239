"""An ssh ProxyCommand that delays each direction: slow_link.py HOST PORT SECONDS. Bandwidth is not limited."""

import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable


def carry(read: Callable[[], bytes], write: Callable[[bytes], object], delay: float) -> None:
    underway: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        while (item := underway.get())[1]:
            time.sleep(max(0, item[0] - time.monotonic()))
            write(item[1])
        os._exit(0)

    threading.Thread(target=deliver).start()
    while True:
        data = read()
        underway.put((time.monotonic() + delay, data))
        if not data:
            return


if __name__ == "__main__":
    link, delay = socket.create_connection((sys.argv[1], int(sys.argv[2]))), float(sys.argv[3])
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=carry, args=(lambda: os.read(0, 2**16), link.sendall, delay)).start()
    carry(lambda: link.recv(2**16), lambda data: os.write(1, data), delay)
