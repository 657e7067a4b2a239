"""The first code on a node. The client sends this text, a line with the runner's version and Farcast's folder, and its
first request, which so costs no round trip of its own.

It installs that version if the node lacks it, and hands over to the agent. It cannot import the runner before that.
"""

import os
import sys


def say(word: str) -> None:
    # The line break and the mark set this apart from whatever a login shell has printed.
    os.write(1, b"\nfarcast-runner:" + word.encode("ascii", "backslashreplace") + b"\n")


def read_line() -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(0, 1) or sys.exit(1)
    return line[:-1]


def read_block() -> bytes:
    length, block = int(read_line()), b""
    while len(block) < length:
        block += os.read(0, length - len(block)) or sys.exit(1)
    return block


def install(folder: str) -> None:
    say("install")
    import json
    import zlib

    packed = read_block()
    staging = f"{folder}.{os.urandom(6).hex()}.tmp"
    try:
        for name, text in json.loads(zlib.decompress(packed)).items():
            os.makedirs(os.path.dirname(os.path.join(staging, name)), exist_ok=True)
            with open(os.path.join(staging, name), "w", encoding="utf-8") as file:
                file.write(text)
        os.rename(staging, folder)
    except OSError:
        import shutil

        shutil.rmtree(staging, ignore_errors=True)
        if not os.path.isdir(folder):  # Otherwise another command has just installed it.
            raise


def start() -> None:
    version, _, given = os.fsdecode(read_line()).partition(" ")
    first = read_block()
    root = os.path.abspath(os.path.expanduser(os.path.expandvars(given)))
    runners = os.path.join(root, "runners")
    try:
        if not os.path.isdir(runners):
            os.makedirs(root, 0o700, exist_ok=True)
            os.makedirs(runners, 0o700, exist_ok=True)
        if os.stat(runners).st_uid != os.geteuid():
            raise OSError(0, "it belongs to another user")
        if not os.path.isdir(os.path.join(runners, version)):
            install(os.path.join(runners, version))
    except OSError as error:
        say(f"no-root {root}: {error.strerror}")
        sys.exit(1)
    say("ready")
    sys.path.insert(0, os.path.join(runners, version))
    from farcast.runner.agent.server import serve

    serve(root, first)


if __name__ == "__main__":
    start()
