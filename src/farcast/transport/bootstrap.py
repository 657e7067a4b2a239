"""Gets the runner going on a node that has nothing but a shell and Python."""

import functools
import os
import re
import shlex

from farcast.model.errors import InputError
from farcast.runner import protocol
from farcast.runner.protocol.manifest import digest_of

MARK = b"farcast-runner:"
PYTHON_FLAGS = "-ISXutf8"

_PYTHONS = "/usr/bin/python3 python3 " + " ".join(f"python3.{minor}" for minor in range(15, 7, -1)) + " python"
"""The system's Python comes first, because a version manager's shim takes longer to start than a whole job."""
_TOO_OLD = 93


@functools.cache
def _sources() -> dict[str, bytes]:
    runner = os.path.dirname(os.path.dirname(protocol.__file__))
    found = {}
    with os.scandir(runner) as entries:
        folders = sorted(f"{entry.name}/" for entry in entries if entry.is_dir() and entry.name != "__pycache__")
    for folder in ("", *folders):
        for name in sorted(os.listdir(f"{runner}/{folder}")):
            if name.endswith(".py"):
                descriptor = os.open(f"{runner}/{folder}{name}", os.O_RDONLY)  # This takes half the time of `open`.
                found[f"farcast/runner/{folder}{name}"] = os.read(descriptor, os.fstat(descriptor).st_size)
                os.close(descriptor)
    # With this number, a runner can tell whether a purge has taken any of its files.
    return {"farcast/__init__.py": b"SOURCES = %d\n" % (len(found) + 1), **found}


def source(name: str) -> str:
    return _sources()[f"farcast/runner/{name}"].decode()


@functools.cache
def _loader() -> bytes:
    """It is read by itself, so that the connection can open while the other sources are read."""
    with open(os.path.join(os.path.dirname(os.path.dirname(protocol.__file__)), "loader.py"), "rb") as file:
        return file.read()


def program() -> str:
    """Python text short enough for a command line. It runs the loader, which it reads from standard input."""
    return reading_program(len(_loader()))


def reading_program(size: int) -> str:
    """Python text that runs the next `size` bytes of standard input."""
    return (
        f"import sys\nif sys.version_info<(3,8):sys.exit({_TOO_OLD})\nimport os\nb=bytes()\n"
        f"while len(b)<{size}:b+=os.read(0,{size}-len(b)) or sys.exit(1)\nexec(b)"
    )


@functools.cache
def greeting(root: str) -> bytes:
    version = digest_of(b"\0".join(part for name, text in _sources().items() for part in (name.encode(), text)))[:16]
    return _loader() + f"{version} {len(_sources())} ".encode() + os.fsencode(root) + b"\n"


@functools.cache
def bundle() -> bytes:
    import json
    import zlib

    return block(zlib.compress(json.dumps({name: text.decode() for name, text in _sources().items()}).encode(), 1))


def block(data: bytes) -> bytes:
    return b"%d\n" % len(data) + data


def find_python(text: str, python: str | None, *, first: str = "") -> str:
    """A POSIX script that runs the Python `text` with the first interpreter that is recent enough."""
    candidates = shlex.quote(python).replace("'~/", "~/'", 1) if python else f"{first} {_PYTHONS}".strip()
    return (
        f'for p in {candidates}; do "$p" {PYTHON_FLAGS} -c {shlex.quote(text)} farcast-runner; '
        f"case $? in 2|{_TOO_OLD}|126|127) ;; *) exit; esac; done; echo; echo {MARK.decode()}no-python"
    )


def no_python(host: str) -> InputError:
    return InputError(
        f"{host} has no Python 3.8 or newer. Install `python3` there, or give its path as the target's `python`."
    )


def become_python(text: str, python: str | None, input_file: str) -> str:
    """Like `find_python`, but the shell is replaced, so that signals reach Python. It goes on only if there is none."""
    check = "import sys; sys.exit(sys.version_info < (3, 8))"
    return (
        f"for p in {shlex.quote(python) if python else _PYTHONS}; do "
        f'"$p" {PYTHON_FLAGS} -c {shlex.quote(check)} 2>/dev/null && '
        f'exec "$p" {PYTHON_FLAGS} -c {shlex.quote(text)} farcast-runner < {shlex.quote(input_file)}; done'
    )


def for_any_shell(script: str) -> str:
    """A command that runs a POSIX script whether the login shell is sh, bash, zsh, fish or tcsh.

    They agree only on single quotes around text without `'`, `!`, `\\\\` or a line break, so the rest goes as octal.
    """
    encoded = re.sub(rb"[^\w ./:;,=+()<>|&*?~-]|^-", lambda odd: b"\\%03o" % odd[0][0], os.fsencode(script))
    return f"""exec sh -c 'eval "$(printf "{encoded.decode()}")"'"""
