"""A step: one launch's time on the nodes of an allocation. It starts the runners, and waits for their reports."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from farcast.runner.batch import endings, node
from farcast.runner.batch.supervisor import STOP
from farcast.runner.job import relaying
from farcast.runner.job.finalize import finalize
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.resources.machine import addresses
from farcast.runner.shared.files import is_held, read_file, remove_file
from farcast.runner.storage.root import host_name, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.batch.allocation import Allocation
    from farcast.runner.batch.system import System
    from farcast.runner.protocol.batch import Request
    from farcast.runner.protocol.events import AttemptOver, Ended
    from farcast.runner.protocol.spec import Outcome, Spec
    from farcast.runner.storage.root import JobFolder

_LINGER = 2
"""Seconds that runners get to exit once all have reported. Beyond that they only wait for a client."""
_CLEANUP_TIMEOUT = 10
_SIGNAL_LAG = 1
"""Seconds. Slurm refuses the steps of a job that it takes away a moment before it signals the job."""
_NOTICE = 5
"""Seconds before the time limit by which a job's grace is over."""


class Step:
    def __init__(
        self, system: System, allocation: Allocation, request: Request, spec: Spec, length: float | None
    ) -> None:
        """`length` is the allocation's, in seconds. Its folder may be purged while the step runs."""
        self._length = length
        self.folders = list(map(allocation.root.job, request["folders"]))
        self.signalled = False
        self._system = system
        self._allocation = allocation
        self._request = request
        self._spec = spec
        self._file = f"step-{os.urandom(6).hex()}.json"
        self._runner: int | None = None
        self._children: set[int] = set()
        self._launch_failed = False
        self._attempt = 0
        self._commands: list[list[str]] = []
        self._listener: int | None = None
        """The pipe that keeps alive the process that passes the scheduler's warnings on to `_runner`."""

    def start(self, launcher: list[str], hosts: list[str], attempt: int, after: Outcome | None) -> None:
        self._attempt = attempt
        hosts, is_slurm = hosts[: len(self.folders)], self._request["system"] == "slurm"
        plan = {
            "folders": self._request["folders"],
            "hosts": hosts,
            "leader": [host_name(), *addresses()] if hosts[1:] else [],
            "attempt": attempt,
            "after": after,
            "gpus": self._request["gpus"],
            "env": {} if is_slurm else dict(os.environ),  # PBS passes on nothing that the script has set.
        }
        remove_file(self.folders[0].file(STOP))
        # A script that calls `srun` itself needs the batch script's own variables, not those of a step.
        is_step = is_slurm and self._spec["run_on"] == "all" and (len(hosts) > 1 or self._request["always_launch"])
        if is_step or hosts[1:]:
            write_json(self._allocation.file(self._file), plan)
            command = [self._allocation.file("start"), "node", self._file]
            self._commands = self._system.launch_commands(launcher, hosts, 0 if is_step else 1, command)
            self._launch(self._commands)
        if not is_step:
            self._runner = self._fork(plan)
            self._children.add(self._runner)

    def interrupt(self) -> None:
        self.signalled = True
        if self._runner in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._runner, signal.SIGTERM)
        elif self._runner and is_held(self.folders[0].file("alive")):  # Its monitor has been killed.
            with contextlib.suppress(ProcessLookupError, ValueError):
                os.kill(int(read_file(self.folders[0].file("pid")) or b""), signal.SIGTERM)

    def warn(self, number: int) -> None:
        """Passes on a warning that the batch script has got. A launcher passes it on to its runners."""
        for pid in self._children & {self._runner} if self._spec["run_on"] == "first" else list(self._children):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait(self, seconds_left: Callable[[float], float | None]) -> None:
        began = looked = time.monotonic()
        leave: float | None = None
        while (self._reap() or self._has_orphan()) and (leave is None or time.monotonic() < leave):
            time.sleep(min(0.2, 0.003 + (time.monotonic() - began) / 25))
            if time.monotonic() - looked > 0.5:
                looked = time.monotonic()
                self._relay_warnings()
                self._stop_if_due(seconds_left)
                if leave is None and self._have_reported():
                    leave = looked + (_CLEANUP_TIMEOUT if self._killed() else _LINGER)
        if self._listener is not None:
            os.close(self._listener)
        if (killed := self._killed()) and not (self._children or self.signalled):
            self._clear_after(killed)
        remove_file(self._allocation.file(self._file))
        deadline = time.monotonic() + _SIGNAL_LAG
        while self._launch_failed and not (self.signalled or self._have_all_arrived()) and time.monotonic() < deadline:
            time.sleep(0.05)
        reports = list(filter(None, map(self._report, self.folders)))
        if not self.signalled and all(report["event"] == "ended" for report in reports):
            for rank, folder in enumerate(self.folders):
                if not self._has_arrived(folder):
                    finalize(folder, self._failed_launch())
                elif not self._children:
                    finalize(folder, outcome("lost", "its runner was killed", rank))

    def _relay_warnings(self) -> None:
        """Lets a lone runner hear the warnings that go to steps. A job that is over in a moment goes without."""
        if self._listener is not None or self._commands or self._runner not in self._children:
            return
        names = ("TERM", "USR1", "USR2") if self._spec["run_on"] == "all" else ("TERM",)
        relays = "; ".join(f"trap 'kill -{name} {self._runner}' {name}" for name in names)
        if command := self._system.listener(f"trap : USR1 USR2; {relays}"):
            held, holder = os.pipe()
            streams = [
                (os.POSIX_SPAWN_DUP2, held, 0),
                *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)),
            ]
            os.posix_spawn(command[0], command, self._system.launch_environment(), file_actions=streams)
            os.close(held)
            self._listener = holder

    def _killed(self) -> list[JobFolder]:
        return [folder for folder in self.folders if self._has_arrived(folder) and not self._report(folder)]

    def _has_orphan(self) -> bool:
        """Whether a supervisor is still at work after its monitor was killed."""
        return any(is_held(folder.file("alive")) and not self._report(folder) for folder in self.folders)

    def _clear_after(self, killed: list[JobFolder]) -> None:
        """Ends the processes that runners have left. Without control groups, the scheduler would not find them."""
        if self.folders[0] in killed:
            node.clear(self.folders[0])
        if others := [folder.name for folder in killed if folder is not self.folders[0]]:
            plan, deadline = self._allocation.file(self._file), time.monotonic() + _CLEANUP_TIMEOUT
            with contextlib.suppress(OSError):
                write_json(plan, {**read_json(plan), "clear": others})
                self._launch(self._commands)
            while self._reap() and time.monotonic() < deadline:
                time.sleep(0.05)

    def _has_arrived(self, folder: JobFolder) -> bool:
        """Whether the rank's runner has started in this step.

        After a requeue the folder still has the earlier events.
        """
        return endings.attempts_made(folder.events()) >= self._attempt

    def _have_all_arrived(self) -> bool:
        return all(map(self._has_arrived, self.folders))

    def _report(self, folder: JobFolder) -> Ended | AttemptOver | None:
        said = folder.ending() or endings.interruption(folder.events())
        return said if said and (said["event"] == "ended" or said["attempt"] >= self._attempt) else None

    def _stop_if_due(self, seconds_left: Callable[[float], float | None]) -> None:
        reason = None
        notice = min(self._spec["grace"] + _NOTICE, (self._length or float("inf")) / 2)
        if (left := seconds_left(notice)) is not None and left <= notice:
            reason = outcome("timeout", f"it was stopped {notice:g}s before the time limit of its allocation")
        elif self._launch_failed and not self._have_all_arrived():
            reason = self._failed_launch()
        if reason and not self.folders[0].has(STOP):
            with contextlib.suppress(OSError):  # The next look tries again.
                write_json(self.folders[0].file(STOP), reason)
                self.folders[0].nudge()

    def _have_reported(self) -> bool:
        """Whether every rank has reported, except a node that the others have given up.

        The launcher of that node would wait until the scheduler notices the failure too.
        """
        first = self.folders[0]
        verdict = self._report(first)
        if verdict is None or is_held(first.file("telling")):
            return False
        gone = verdict["node"] if verdict["cause"] == "node_failure" else None
        others = (folder for rank, folder in enumerate(self.folders) if rank != gone and self._has_arrived(folder))
        return all(map(self._report, others))

    def _failed_launch(self) -> Outcome:
        return endings.of_failed_launch(self._system, self._allocation.log())

    def _launch(self, commands: list[list[str]]) -> None:
        log = os.open(self._allocation.file("launcher.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            *((os.POSIX_SPAWN_DUP2, log, n) for n in (1, 2)),
        ]
        env = self._system.launch_environment()
        self._children.update(os.posix_spawn(words[0], words, env, file_actions=streams) for words in commands)
        os.close(log)

    def _fork(self, plan: node.Step) -> int:
        if pid := os.fork():
            return pid
        try:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            relaying.disregard()
            node.run(self._allocation.root, plan, 0)
        except Exception as error:
            os.write(2, f"farcast: {error}\n".encode(errors="replace"))
        finally:
            os._exit(0)

    def _reap(self) -> bool:
        """Collects the children that have ended. Returns False once none is left."""
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._children.remove(pid)
                self._launch_failed |= pid != self._runner and (status != 0 or self._request["system"] == "pbs")
        return bool(self._children)
