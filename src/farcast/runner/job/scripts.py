"""Starts a job's scripts: on the node or in its container, as the user or as root, with a terminal or without."""

from __future__ import annotations

import os

from farcast.runner.protocol import RENTED, outcomes
from farcast.runner.resources.processes import memory_kills, send_signal, which
from farcast.runner.shared.files import replace_file
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.access.terminal import Terminal
    from farcast.runner.containers.base import Container
    from farcast.runner.gang.watch import Watch
    from farcast.runner.protocol.spec import Script, Spec
    from farcast.runner.resources.processes import Family
    from farcast.runner.storage.capture import Capture
    from farcast.runner.storage.record import Record
    from farcast.runner.storage.root import JobFolder


class Scripts:
    def __init__(
        self,
        folder: JobFolder,
        spec: Spec,
        watch: Watch,
        record: Record,
        capture: Capture,
        family: Family,
        terminal: Terminal | None,
    ) -> None:
        self.container: Container | None = None
        self.can_use_sudo = os.getuid() != 0 and os.path.exists(RENTED)
        self._folder = folder
        self._spec = spec
        self._watch = watch
        self._record = record
        self._capture = capture
        self._family = family
        self._terminal = terminal
        self._script: int | None = None
        """The process of the `run` script, while it runs."""

    def run(self, script: Script, env: dict[str, str]) -> None:
        """Runs a script to its end. Raises Stopped if it fails, or if the attempt has to end first."""
        phase = script["phase"]
        self._watch.check()
        self._record.event("phase", phase=phase)
        kills = memory_kills()
        pid = self.spawn(script, env, self._spec["shell"])
        self._script = pid if phase == "run" else None
        try:
            self._watch.until(lambda: self._family.status(pid) is not None)
        finally:
            self._script = None
        if status := self._family.status(pid):
            ran_out = memory_kills() > kills
            failure = outcomes.of_script(phase, status, self._spec["rank"], memory_ran_out=ran_out)
            raise self._watch.stop(self._watch.outside_reason() or failure)
        self._capture.catch_up()
        self._watch.after_script()

    def run_setup(self, script: Script, env: dict[str, str]) -> None:
        try:
            self.run(script, env)
        finally:
            if self._runs_as_root(script):
                from farcast.runner.job import privileges

                privileges.hand_back([self._folder.root.path, env.get("HOME", "")])

    def spawn(self, script: Script, env: dict[str, str], shell: list[str]) -> int:
        os.chdir(env["FARCAST_WORKSPACE"])
        terminal = self._terminal if script["phase"] == "run" else None
        stdin = terminal.stdin if terminal else None
        streams: list[int | None] | str = [stdin, self._capture.stdout, self._capture.stderr]
        if terminal and terminal.master is not None:
            env, streams = {**env, **terminal.variables}, os.ttyname(terminal.stdin)
        if self.container and terminal:
            has_terminal = terminal.master is not None
            command = self.container.command_with_input("run", script["text"], shell, env, terminal=has_terminal)
            return self._family.start(command, dict(os.environ), streams)
        if self.container:
            return self._start_piped(*self.container.command(script["phase"], script["text"], shell, env))
        return self._start_on_node(script, env, streams, *shell)

    def start_task(self, name: str, text: str, env: dict[str, str], streams: list[int]) -> int:
        """Starts a task of the job's own `srun` or `ssh`."""
        if not self.container:
            return self._family.start([which("bash") or "/bin/sh", "-c", text], env, streams)
        return self._start_piped(
            *self.container.command(f"task-{name}", text, ["sh"], env), to=(streams[1], streams[2])
        )

    def relay(self, number: int) -> None:
        """A script that starts the job's work by itself gets a warning alone, as a batch script does."""
        if self._script is not None:
            send_signal(self._script, number, to_descendants=self._spec["run_on"] == "all")

    def _runs_as_root(self, script: Script) -> bool:
        is_asked = script["phase"] == "setup" and bool(self._spec.get("setup_as_root"))
        return is_asked and self.can_use_sudo and not self.container

    def _start_on_node(
        self, script: Script, env: dict[str, str], streams: list[int | None] | str, shell: str, *flags: str
    ) -> int:
        program = which(shell) or which(shell, env["PATH"])
        if program is None:
            raise NodeError(f"`{shell}` is not installed, or not on the PATH. Install it")
        path = self._folder.file(f"{script['phase']}.sh")
        replace_file(path, os.fsencode(script["text"]) + b"\n")
        if self._runs_as_root(script):
            from farcast.runner.job import privileges

            return self._start_piped(*privileges.as_root([program, *flags, path], env))
        return self._family.start([program, *flags, path], env, streams)

    def _start_piped(self, command: list[str], stdin: int, *, to: tuple[int, int] | None = None) -> int:
        """Starts a command that reads the script's variables from its standard input. It prints `to`, or to the log."""
        stdout, stderr = to or (self._capture.stdout, self._capture.stderr)
        try:
            return self._family.start(command, dict(os.environ), [stdin, stdout, stderr])
        finally:
            os.close(stdin)
