"""What every contender does, and the project that it does it with."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from lab import CHECKOUT, hosts
from lab.slurm import Slurm

ENVIRONMENTS = CHECKOUT / ".lab/tools/peers"
FILES, TRIALS = 1000, 10
DELAY = 0.05
"""Of a round trip on the slow link."""
SHOW = "cat edit.txt"
"""The job. Its output proves that it ran, and with the latest edit."""


class CannotRunError(Exception):
    """The message is the reason, for the table."""


class Contender:
    """A launcher at one place, with a project and a home folder of its own. A step that it lacks returns False."""

    name: ClassVar[str]
    environment: ClassVar[str]
    variables: ClassVar[dict[str, str]] = {}

    def __init__(self, place: str, top: Path, where: hosts.Host | Slurm | None = None, *, slow: bool = False) -> None:
        self.place, self.where, self.slow = place, where, slow
        self.mark = uuid.uuid4().hex
        self.home = top / self.mark[:8]
        self.project = self.home / "project"
        self.home.mkdir()
        self.env = {name: os.environ[name] for name in ("LANG",) if name in os.environ} | self.variables
        self.env |= {"HOME": str(self.home), "USER": "root", "XDG_RUNTIME_DIR": str(self.home), "CONTENDER": self.mark}
        self.env["PATH"] = f"{ENVIRONMENTS / self.environment}/bin:/usr/bin:/bin"
        self.ssh_config = self.home / "ssh_config"
        proxy = f"ProxyCommand {sys.executable} -IS {CHECKOUT}/benchmarks/slow_link.py %h %p {DELAY / 2}\n"
        self.ssh_config.write_text(proxy * slow + hosts.ssh_config())
        self.prepare_home()

    def prepare_home(self) -> None:
        """Writes what its home folder has before any of its commands runs."""

    @property
    def host(self) -> hosts.Host:
        """The one that the client logs in to."""
        assert self.where is not None
        return self.where.login if isinstance(self.where, Slurm) else self.where

    def make_project(self) -> None:
        draw = random.Random(0)
        for number in range(FILES):
            (folder := self.project / f"pkg{number % 20}").mkdir(parents=True, exist_ok=True)
            (folder / f"file{number}.py").write_text(draw.randbytes(draw.randrange(500, 4000)).hex())

    def edit(self) -> str:
        (self.project / "edit.txt").write_text(f"{(text := uuid.uuid4().hex)}\n")
        return text

    def first(self) -> str:
        """From nothing running to the first job's end. Returns what was printed."""
        return self.run()

    def run(self) -> str:
        raise NotImplementedError

    def sweep(self) -> bool:
        """Runs `true` as TRIALS trials, all submitted before any is awaited."""
        return False

    def before_status(self) -> None:
        """Sees to it that there are TRIALS jobs or more to list."""

    def status(self) -> bool:
        return False

    def start_sleeper(self) -> Callable[[], object] | None:
        """Returns, once the job is running, what cancels it."""
        return None

    def holds(self) -> list[hosts.Host]:
        """The hosts on which processes of the lab's user count as its own."""
        return [] if self.where is None else [self.host, *getattr(self.where, "nodes", [])]

    def stop(self) -> None:
        for pid in self.own_processes():
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                continue

    def own_processes(self) -> list[int]:
        """Some servers overwrite their environment with a title, so those in its folders count too."""
        spaces = {os.readlink(f"/proc/{host.pid}/ns/pid") for host in self.holds()}
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                on_host = os.readlink(folder / "ns/pid") in spaces and folder.stat().st_uid == hosts.UID
                at_home = Path(os.readlink(folder / "cwd")).is_relative_to(self.home)
                mapped = f"/peers/{self.environment}/".encode() in (folder / "maps").read_bytes()
                command = (folder / "cmdline").read_bytes()
                is_ours = self.mark.encode() in (folder / "environ").read_bytes() or bytes(self.home) in command
                if (on_host or at_home or mapped or is_ours) and b"slow_link" not in command:
                    found.append(int(folder.name))
            except OSError:
                continue
        return found

    def call(self, *words: object, seconds: float = 400) -> str:
        """Its output and errors. They go through a file, since a server that it starts would hold a pipe open."""
        with open(self.home / "output", "w+") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(list(map(str, words)), cwd=self.project, env=self.env, **streams)
            timer = threading.Timer(seconds, process.kill)  # `wait` with a limit polls, which would round times up.
            timer.start()
            status = process.wait()
            timer.cancel()
        text = (self.home / "output").read_text(errors="replace")
        (self.home / "output").unlink()
        if status:
            raise subprocess.CalledProcessError(status, str(words), text)
        return text

    def serve(self, *words: object) -> None:
        with open(self.home / "server.log", "a") as log:
            command = list(map(str, words))
            subprocess.Popen(command, cwd=self.home, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def eventually(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
