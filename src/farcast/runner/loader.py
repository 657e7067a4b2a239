"""The first code on a node. The client sends this text, a line with the runner's version, its number of files and
Farcast's folder, and its first request, which so costs no round trip of its own.

It installs that version if the node lacks any of it, and hands over to the agent. It cannot import the runner before
that. The request may come later than the rest, or never. Until it does, the loader only reads and imports.
"""

import os
import sys

READ_ONLY = 30
"""EROFS, on Linux and on macOS."""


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


def count_sources(folder: str) -> int:
    try:
        names = os.listdir(folder)
    except OSError:
        return 0
    below = sum(count_sources(f"{folder}/{name}") for name in names if "." not in name and name != "__pycache__")
    return below + sum(name.endswith(".py") for name in names)


def install(folder: str) -> None:
    """Each file appears whole and none is taken away, since jobs may be running from what a purge has left."""
    os.makedirs(folder, exist_ok=True)
    os.close(os.open(staged := f"{folder}/{os.urandom(6).hex()}.tmp", os.O_CREAT, 0o600))
    try:
        import json
        import zlib

        say("install")
        for name, text in json.loads(zlib.decompress(read_block())).items():
            if not os.path.exists(path := os.path.join(folder, name)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(staged, "w", encoding="utf-8") as file:
                    file.write(text)
                os.rename(staged, path)
    finally:
        if os.path.exists(staged):
            os.unlink(staged)


def is_installed(runners: str, version: str, count: int) -> bool:
    return count_sources(os.path.join(runners, version)) >= count and is_own(runners)


def is_own(folder: str) -> bool:
    return os.lstat(folder).st_uid == os.stat(folder).st_uid == os.geteuid()


def provide(runners: str, version: str, count: int) -> None:
    if not os.path.isdir(runners):
        os.makedirs(os.path.dirname(runners), 0o700, exist_ok=True)
        os.makedirs(runners, 0o700, exist_ok=True)
    if not is_own(runners):
        raise OSError(0, "it belongs to another user")
    if not is_installed(runners, version, count):
        install(os.path.join(runners, version))


def expand(given: str) -> str:
    """Fills in the variables of `root`. SSH starts no login shell, and many sites set `$SCRATCH` only in one."""
    if "$" not in (path := os.path.expandvars(given)) or "$" not in given:
        return path
    end = (path + "/").index("/", path.rindex("$"))
    if os.path.isdir(os.path.expanduser(path[:end])):  # A folder really has that name, and may hold jobs.
        return path
    import re
    import subprocess

    def value(found: "re.Match[str]") -> str:
        name = found[1] or found[2]
        words = ["bash", "-lc", f"printf '\\0%s' \"${name}\""]
        printed = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
        if not (answer := printed.partition(b"\0")[2]):
            say(f"no-root {given}: ${name} is not set there, even in a login shell")
            sys.exit(1)
        return os.fsdecode(answer)

    return re.sub(r"\$(?:([A-Z_][A-Z0-9_]*)\b|\{(\w+)\})", value, path)


def start() -> None:
    version, count, given = os.fsdecode(read_line()).split(" ", 2)
    root = os.path.abspath(os.path.expanduser(expand(given)))
    runners, first = os.path.join(root, "runners"), None
    try:
        try:
            if not is_installed(runners, version, int(count)):
                first = read_block()
                provide(runners, version, int(count))
        except OSError as error:
            if error.errno != READ_ONLY or not os.path.isdir(os.path.join(root, "jobs")):
                raise
            # The results on a disk that has turned read-only can still be fetched.
            provide(runners := f"/tmp/farcast-runners-{os.geteuid()}", version, int(count))
        sys.path.insert(0, os.path.join(runners, version))
        from farcast.runner.agent.server import serve
    except OSError as error:
        say(f"no-root {root}: {error.strerror}")
        sys.exit(1)
    except ModuleNotFoundError as error:
        if str(error.name).startswith("farcast"):  # A purge is under way, and the next connection mends it.
            raise
        say(f"no-module {error.name}")
        sys.exit(1)
    first = first or read_block()
    say("ready")
    serve(root, first)


if __name__ == "__main__":
    start()
