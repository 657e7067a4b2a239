"""What Farcast needs of a batch system, and how its commands are run."""

from __future__ import annotations

import os

from farcast.runner.resources.processes import which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Sequence
    from re import Pattern

    from farcast.runner.protocol.batch import SiteJob, SiteNode

_USUAL_PLACES = ("/opt/slurm/bin", "/opt/pbs/bin", "/usr/local/bin")


class NoAnswer(Exception):
    """The scheduler gave no answer, which says nothing about its jobs."""


class Missing(Exception):
    """The batch system's commands are not installed."""


class Rejected(Exception):
    """The batch system has refused a script. The message is its own words."""


class JobStatus:
    """How a scheduler sees one of its jobs."""

    def __init__(self, phase: str, detail: str = "", cause: str | None = None, runs: int = 0) -> None:
        """`phase` is waiting, running or over. `cause` is set if the scheduler itself has ended the job.

        `runs` is how often it has tried to start the job, if it says.
        """
        self.phase = phase
        self.detail = detail
        self.cause = cause
        self.runs = runs


class System:
    title = ""
    submitter = ""
    id_variable = ""
    log_signs: Sequence[tuple[str, str]] = ()
    """Patterns of what the batch system writes into a job's log as it ends the job, each with its cause.

    The log outlasts the system's own record of the job.
    """

    def __init__(self) -> None:
        self.timeout = 240.0
        """Seconds that one command may take."""
        self._env = dict(os.environ)

    def submit(self, folder: str, hidden: Collection[str], lock: int | None = None, options: Sequence[str] = ()) -> str:
        """Submits the folder's `job.sh` from there, and returns the job's id. After NoAnswer, it may have arrived."""
        raise NotImplementedError

    def own_handle(self) -> str:
        """Inside a job: its id. Empty outside."""
        return os.environ.get(self.id_variable, "")

    def element(self, handle: str, index: int) -> str:
        """The id of one job of an array."""
        raise NotImplementedError

    def array_of(self, handle: str) -> str:
        """The id of the array that a job belongs to, or else the job's own."""
        raise NotImplementedError

    def dependency_options(self, dependencies: Sequence[str]) -> list[str]:
        """The options of `submit` that hold a job back, and remove it once one of these can never be met."""
        raise NotImplementedError

    def find(self, folder: str) -> str | None:
        """The id of the job that was submitted from this folder, which is its tag."""
        raise NotImplementedError

    def look(self, handles: Sequence[str]) -> dict[str, JobStatus]:
        """Describes at least those of these jobs that the batch system still knows, with two commands at most."""
        raise NotImplementedError

    def cancel(self, handle: str) -> None:
        raise NotImplementedError

    def enter(self, handle: str, host: str, script: str, *, terminal: bool) -> list[str]:
        """The command that runs a POSIX script on one of a running job's nodes."""
        raise NotImplementedError

    def summary(self) -> str:
        raise NotImplementedError

    def load(self) -> tuple[list[SiteNode], list[SiteJob]]:
        """Lists its nodes, and the unfinished jobs of all users."""
        raise NotImplementedError

    def hosts(self) -> list[str]:
        """Inside a job: its nodes, this one first."""
        raise NotImplementedError

    def seconds_left(self, handle: str) -> float | None:
        """Inside a job. None if it has no limit."""
        raise NotImplementedError

    def early_stop(self, handle: str, script: str) -> str | None:
        """Inside a job that has had SIGTERM: returns the cause, if that was a warning and the job still runs."""
        return None

    def listener(self, relays: str) -> list[str] | None:
        """Inside a job: returns a command that runs these shell traps where the system's warning signals arrive."""
        return None

    def launch_environment(self) -> dict[str, str]:
        """Inside a job: returns the variables for `launch_commands`."""
        return dict(os.environ)

    def launch_commands(self, launcher: list[str], hosts: list[str], first: int, command: list[str]) -> list[list[str]]:
        """Inside a job: what starts `command` on each of these hosts from the rank `first` on."""
        raise NotImplementedError

    def requeue(self, handle: str, folder: str) -> str:
        """Inside a job: sends it back to the queue, and returns the id that it has there."""
        raise NotImplementedError

    def _submit_error(self, status: int, output: str, errors: str, no_answer: Pattern[str]) -> Exception:
        """Tells a refusal from a submission that may have arrived, when the submitter has printed no id."""
        if status <= 0 or no_answer.search(errors):
            return NoAnswer(f"{self.submitter} failed ({errors or 'it named no job'})")
        return Rejected(errors or output.strip() or f"{self.submitter} exited with status {status}")

    def _program(self, name: str) -> str:
        """Finds a command, in a login shell if need be.

        SSH gives none, and many sites set their scheduler up only there.
        """
        if not which(name, self._env.get("PATH")) and "FARCAST_LOGIN_SHELL" not in self._env:
            self._env["FARCAST_LOGIN_SHELL"] = "asked"
            _, listing, _ = self._call([which("bash") or "/bin/sh", "-lc", r"printf '\0'; env -0"])
            self._env.update(entry.partition("=")[::2] for entry in listing.split("\0")[1:] if "=" in entry)
        found = which(name, os.pathsep.join([self._env.get("PATH", os.defpath), *_USUAL_PLACES]))
        if found is None:
            raise Missing(
                f"`{name}` is not on the PATH of {os.uname().nodename}. Set the target's `host` to a login node."
            )
        return found

    def _run(self, name: str, *arguments: str) -> tuple[int, str, str]:
        return self._call([self._program(name), *arguments])

    def _answer(self, name: str, *arguments: str) -> str:
        status, output, errors = self._run(name, *arguments)
        if status:
            raise NoAnswer(f"{name} failed ({errors or f'status {status}'})")
        return output

    def _call(
        self, command: list[str], *, folder: str | None = None, without: Collection[str] = (), lock: int | None = None
    ) -> tuple[int, str, str]:
        import subprocess

        try:
            done = subprocess.run(
                command,
                cwd=folder,
                env={**{k: v for k, v in self._env.items() if k not in without}, **({"PWD": folder} if folder else {})},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self.timeout,
                pass_fds=() if lock is None else (lock,),
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise NoAnswer(f"{os.path.basename(command[0])} gave no answer for {self.timeout:g}s") from None
        return done.returncode, os.fsdecode(done.stdout), done.stderr.decode(errors="replace").strip()


def clock_seconds(text: str) -> float | None:
    """`[days-][[hours:]minutes:]seconds`, as both systems print a length of time."""
    days, _, rest = text.strip().rpartition("-")
    try:
        return float(int(days or 0) * 86400 + sum(int(n) * 60**i for i, n in enumerate(reversed(rest.split(":")))))
    except ValueError:
        return None
