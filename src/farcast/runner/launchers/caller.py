"""The program behind the job's `srun` and `ssh`: `caller.py NAME REAL WORD...`. It is copied, and runs by itself.

It hands its call and its standard streams to the supervisor, passes signals on, and exits as it is told.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import struct
import sys


def _ask(name: str, words: list[str]) -> bytes:
    """Returns the exit status, or `real` if the call is for the real program."""
    folder, link = os.getcwd(), socket.socket(socket.AF_UNIX)
    os.chdir(os.path.dirname(os.path.abspath(__file__)))  # A socket's path may have only about 100 letters.
    is_unanswered = link.connect_ex("calls")
    os.chdir(folder)
    if is_unanswered:
        return b"real"
    link.sendmsg([b"\n"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("3i", 0, 1, 2))])
    link.sendall(json.dumps({"name": name, "words": words, "env": dict(os.environ), "folder": folder}).encode() + b"\n")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: link.sendall(b"%d\n" % received))
    return link.makefile("rb").readline().strip()


def main(name: str, real: str, words: list[str]) -> int:
    answer = _ask(name, words)
    if answer != b"real":
        return int(answer or 255)
    if real:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(real, [name, *words])
    print(f"{name}: command not found", file=sys.stderr)
    return 127


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], sys.argv[3:]))
