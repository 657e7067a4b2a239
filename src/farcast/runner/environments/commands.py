"""Runs the tools that build an environment, on the node itself or in the job's container."""

from __future__ import annotations

import contextlib
import os
import time

from farcast.runner.shared.indexes import LOGIN
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from farcast.runner.environments.cache import Cache

    Enter = Callable[[str, list[str], dict[str, str]], tuple[list[str], int]]
    """From a script, its shell and its variables to a command that runs it in a container, and that one's input."""

_POLL_INTERVAL, _LONG_SILENCE = 0.25, 30


class ToolError(NodeError):
    """A tool has failed. The message is what it said, without logins."""


class BuildContext:
    def __init__(
        self,
        cache: Cache,
        env: dict[str, str],
        check: Callable[[], None],
        say: Callable[[str], None],
        warn: Callable[[str], None],
        container: tuple[str, Enter] | None = None,
    ) -> None:
        """`env` is the job's variables, `say` takes a line of progress, and `container` has the image's identity."""
        self.cache = cache
        self.env = env
        self.check = check
        self.say = say
        self.warn = warn
        self.image = container[0] if container else None
        self._enter = container[1] if container else None

    def on_node(self) -> BuildContext:
        """For work that does not depend on the image."""
        env = {**os.environ, **self.env, "PATH": os.environ.get("PATH", os.defpath)} if self.image else self.env
        return BuildContext(self.cache, env, self.check, self.say, self.warn)

    def run(
        self,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        folder: str = "/",
        shown: Callable[[str], object] = lambda line: False,
        given: bytes = b"",
    ) -> str:
        """Returns its output, or raises ToolError. The lines of its errors that are `shown` count as progress."""
        import shlex

        script = f"cd {shlex.quote(folder)} && exec {shlex.join(command)}"
        return self.run_script(script, ["sh"], variables, shown=shown, given=given)

    def run_script(
        self,
        script: str,
        shell: list[str],
        variables: Mapping[str, str] | None = None,
        *,
        shown: Callable[[str], object] = lambda line: False,
        given: bytes = b"",
    ) -> str:
        """`given` is the standard input of a script on the node."""
        import subprocess
        import tempfile

        env = {**self.env, **(variables or {})}
        with contextlib.ExitStack() as stack:
            if self._enter:
                command, stdin = self._enter(script, shell, env)
                stack.callback(os.close, stdin)
                env = dict(os.environ)
            else:
                text = stack.enter_context(tempfile.NamedTemporaryFile(dir=self.cache.folder("notes"), buffering=0))
                data = stack.enter_context(tempfile.TemporaryFile(dir=self.cache.folder("notes"), buffering=0))
                text.write(os.fsencode(script))
                os.pwrite(data.fileno(), given, 0)
                command, stdin = [*shell, text.name], data.fileno()
            process = subprocess.Popen(
                command,
                env=env,
                cwd="/",
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(_kill_group, process.pid)
            assert process.stdout
            assert process.stderr
            output, errors = self._follow(process.stdout.fileno(), process.stderr.fileno(), process.poll, shown)
            if process.wait():
                raise ToolError("\n".join(errors).strip() or f"it exited with status {process.returncode}")
            return output

    def _follow(
        self, stdout: int, stderr: int, status: Callable[[], int | None], shown: Callable[[str], object]
    ) -> tuple[str, list[str]]:
        """Returns the output, and the lines of errors that were not shown."""
        import select

        data, errors = {stdout: b"", stderr: b""}, []
        unfinished, began = [stdout, stderr], time.monotonic()
        last_said = began
        while unfinished:
            self.check()
            ready = select.select(unfinished, [], [], _POLL_INTERVAL)[0]
            if not ready and status() is not None:  # A program that the login's files started holds the pipes open.
                break
            for descriptor in ready:
                if not (more := os.read(descriptor, 2**16)):
                    unfinished.remove(descriptor)
                data[descriptor] += more or b"\n"
            *lines, data[stderr] = data[stderr].split(b"\n")
            for line in (LOGIN.sub("***", line.decode(errors="replace")) for line in lines):
                if shown(line):
                    self.say(line.strip())
                    last_said = time.monotonic()
                else:
                    errors.append(line)
            if time.monotonic() - last_said > _LONG_SILENCE:
                last_said = time.monotonic()
                self.say(f"Still building, after {last_said - began:.0f}s")
        return os.fsdecode(data[stdout]), errors


def _kill_group(pid: int) -> None:
    import signal

    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
