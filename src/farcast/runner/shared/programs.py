"""Runs the programs that work for a job, such as container engines and rclone."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

_POLL_INTERVAL = 0.25
_GRACE = 1


class Result:
    def __init__(self, status: int, output: bytes, errors: bytes) -> None:
        self.ok = status == 0
        self.output = output.decode(errors="surrogateescape")
        self.errors = errors.decode(errors="replace")

    @property
    def complaint(self) -> str:
        """The last thing that it said went wrong."""
        lines = [line.strip() for line in self.errors.splitlines() if line.strip() and "--help" not in line]
        return (lines[-1] if lines else "it gave no reason").rstrip(".")[:1000]


def run(
    command: Sequence[str],
    check: Callable[[], None] | None = None,
    *,
    env: Mapping[str, str] | None = None,
    seconds: float = float("inf"),
    keep: Sequence[int] = (),
) -> Result:
    """`check` is called while it runs, and ends it by raising. `keep` are descriptors that it inherits."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    deadline = time.monotonic() + seconds
    with subprocess.Popen(command, env=env, cwd="/", pass_fds=keep, **pipes) as process:  # type: ignore[call-overload]
        try:
            while time.monotonic() < deadline:
                try:
                    output, errors = process.communicate(timeout=_POLL_INTERVAL)
                except subprocess.TimeoutExpired:
                    if check:
                        check()
                else:
                    return Result(process.returncode, output, errors)
            return Result(1, b"", b"no answer in %d seconds" % seconds)
        finally:
            process.terminate()  # On this, rclone removes its half-written files.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
            process.kill()


def piped(data: bytes) -> int:
    """Returns a pipe from which a program can read `data`, which so stays out of files and command lines."""

    def feed() -> None:
        with contextlib.suppress(OSError), open(writer, "wb") as file:
            file.write(data)

    reader, writer = os.pipe()
    threading.Thread(target=feed, daemon=True).start()
    return reader
