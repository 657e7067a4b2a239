"""Runs a script on a node of a Ray cluster, as `ssh` would.

Usage: python -m farcast.transport.ray.shell ADDRESS TOKEN_FILE PYTHON NODE ROOT SCRIPT
"""

import contextlib
import os
import sys
import threading

from farcast.model.errors import FarcastError
from farcast.runner.protocol.wire import CHUNK, write_all
from farcast.transport.ray.api import Dashboard
from farcast.transport.ray.routes import RayLink, RayRoute


def main(address: str, token_file: str, python: str, node: str, root: str, script: str) -> int:
    route = RayRoute(Dashboard(address, token_file or None, python), node, root)
    try:
        link = RayLink(route, script, lambda data: write_all(2, data))
    except FarcastError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status

    def feed() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, CHUNK):
                write_all(link.outgoing, data)
            link.end_input()

    threading.Thread(target=feed, daemon=True).start()
    with contextlib.closing(link), contextlib.suppress(KeyboardInterrupt, OSError):
        while data := os.read(link.incoming, CHUNK):
            write_all(1, data)
    return FarcastError.exit_status if link.status is None else link.status


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
