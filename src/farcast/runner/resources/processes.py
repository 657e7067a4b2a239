"""Starts a job's scripts, and finds and ends everything that they started."""

from __future__ import annotations

import os
import signal
import sys
import time

from farcast.runner.protocol import RENTED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from farcast.runner.protocol.spec import Spec

MARKER = "FARCAST_RUNNER"
"""This variable is set for a job's processes. It finds them when no runner is left as their ancestor."""

_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_THIS_THREADS_CHILDREN = 0x20000000
_KILL_TIMEOUT = 20
_PODMAN_PAUSE = "_PODMAN_PAUSE=1"
"""This marks the process that holds the namespaces of all of a user's rootless Podman commands."""
_USUAL = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)
"""The signals that a script gets with their default actions, whatever the runner does about them."""


def adopt_orphans() -> bool:
    """Makes orphaned descendants this process's children, so that `setsid` or a double fork hides nothing."""
    if sys.platform != "linux":
        return False
    try:
        import ctypes

        prctl = ctypes.CDLL(None).prctl
    except (ImportError, OSError):
        return False
    # Under this name, a script's `pkill python` spares the runner.
    prctl(_SET_NAME, b"farcast-runner", 0, 0, 0)
    return bool(prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def which(program: str, path: str | None = None) -> str | None:
    folders = (os.environ.get("PATH", os.defpath) if path is None else path).split(os.pathsep)
    candidates = [program] if "/" in program else [os.path.join(folder, program) for folder in folders]
    return next((found for found in candidates if os.access(found, os.X_OK) and os.path.isfile(found)), None)


def spawn(command: list[str], env: dict[str, str], streams: Sequence[int | None] | str) -> int:
    """Starts a process group. `streams` are its first descriptors, or the path of its controlling terminal."""
    if isinstance(streams, str):
        return _on_terminal(command, env, streams)
    actions = [(os.POSIX_SPAWN_DUP2, own, number) for number, own in enumerate(streams) if own is not None]
    return os.posix_spawn(command[0], command, env, file_actions=actions, setpgroup=0, setsigmask=(), setsigdef=_USUAL)


def _on_terminal(command: list[str], env: dict[str, str], path: str) -> int:
    """It forks, because `posix_spawn` cannot start a session in a Python built for old systems, as conda's is."""
    import fcntl
    import termios

    waiting, starting = os.pipe()
    if pid := os.fork():
        os.close(starting)
        with open(waiting, "rb") as pipe:  # It closes once the program runs.
            if problem := pipe.read():
                raise OSError(int(problem), os.strerror(int(problem)), command[0])
        return pid
    try:
        os.setsid()
        terminal = os.open(path, os.O_RDWR)
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        for number in range(3):
            os.dup2(terminal, number)
        for usual in _USUAL:
            signal.signal(usual, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execve(command[0], command, env)
    except OSError as error:
        os.write(starting, b"%d" % (error.errno or 0))
    finally:
        os._exit(127)


class Family:
    """The processes of one job."""

    def __init__(self, marker: str, *, adopting: bool) -> None:
        self._marker = marker
        self._adopting = adopting
        self._spared: set[int] = set()
        self._statuses: dict[int, int | None] = {}

    def start(self, command: list[str], env: dict[str, str], streams: Sequence[int | None] | str) -> int:
        """`streams` are as `spawn` takes them."""
        pid = spawn(command, {**env, MARKER: self._marker}, streams)
        self._statuses[pid] = None
        return pid

    def status(self, pid: int) -> int | None:
        """The exit status of a started process, the signal's number negated, or None while it runs."""
        self.reap()
        return self._statuses[pid]

    def reap(self) -> bool:
        """Collects the children that have ended. False when there is no child left."""
        while True:
            try:
                pid, status = self._wait()
            except ChildProcessError:
                return False
            if not pid:
                return True
            if self._statuses.get(pid, 0) is None:
                self._statuses[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _wait(self) -> tuple[int, int]:
        """Waits for one child, but never for another thread's program, which would then seem to have succeeded."""
        if sys.platform == "linux":
            return os.waitpid(-1, os.WNOHANG | _THIS_THREADS_CHILDREN)
        running = [pid for pid, status in self._statuses.items() if status is None]
        if not running:
            raise ChildProcessError
        return os.waitpid(running[0], os.WNOHANG)

    def end(self, grace: float, pause: Callable[[float], object] = time.sleep, spare: Iterable[int] = ()) -> set[int]:
        """Sends SIGTERM, waits up to `grace` seconds, and sends SIGKILL. Returns the processes that are still there."""
        self._spared = set(spare)
        members = self._members()
        if members:
            self._spared |= members & marked(_PODMAN_PAUSE)
        if not (members := members - self._spared):
            return members
        _signal_all(members, signal.SIGTERM)
        _signal_all(members, signal.SIGCONT)
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and (self.reap() if self._adopting and not self._spared else self._members()):
            pause(min(0.1, max(0, deadline - time.monotonic())))
        deadline = time.monotonic() + _KILL_TIMEOUT
        while (members := self._members()) and time.monotonic() < deadline:
            _signal_all(members, signal.SIGKILL)
            pause(0.02)
        self.reap()
        return members

    def _members(self) -> set[int]:
        return self.everyone() - (descendants(_parents(), self._spared) if self._spared else set())

    def everyone(self) -> set[int]:
        if self._adopting:
            return descendants(_parents(), {os.getpid()}) - {os.getpid()} if self.reap() else set()
        self.reap()
        return descendants(_parents(), marked(f"{MARKER}={self._marker}"))


def family_of(folder: str, spec: Spec) -> Family:
    """A controller's runner adopts no orphans, since the runners that the controller starts here have to outlive it."""
    return Family(folder, adopting=spec.get("carried") is None and adopt_orphans())


def send_signal(pid: int, number: int, *, to_descendants: bool) -> None:
    _signal_all(descendants(_parents(), {pid}) if to_descendants else {pid}, number)


def _signal_all(pids: Iterable[int], number: int) -> None:
    of_root = []
    for pid in sorted(pids):
        try:
            os.kill(pid, number)
        except PermissionError:
            of_root.append(str(pid))
        except OSError:
            continue
    if of_root and os.path.exists(RENTED) and (sudo := which("sudo")):
        from farcast.runner.shared import programs

        programs.run([sudo, "-n", "sh", "-c", f'kill -{int(number)} "$@"', "sh", *of_root])


def descendants(parents: dict[int, int], roots: set[int]) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in parents.items():
        children.setdefault(parent, []).append(pid)
    found, frontier = set(roots), list(roots)
    while frontier:
        new = [child for child in children.get(frontier.pop(), ()) if child not in found]
        found.update(new)
        frontier += new
    return found


def _parents() -> dict[int, int]:
    if sys.platform != "linux":
        return {pid: int(parent) for pid, parent in _ps("ppid").items()}
    return {pid: int(stat.rpartition(b")")[2].split()[1]) for pid, stat in read_each("stat").items() if stat}


def marked(variable: str) -> set[int]:
    """The processes that were started with this `NAME=value`."""
    marker = variable.encode()
    if sys.platform != "linux":
        return {pid for pid, line in _ps("command", "-Eww").items() if marker in line.split()}
    return {pid for pid, environment in read_each("environ").items() if marker in environment.split(b"\0")}


def read_each(name: str) -> dict[int, bytes]:
    """Reads the file of this name for every process in /proc."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
                found[int(pid)] = file.read()
        except OSError:
            continue
    return found


def _ps(column: str, *flags: str) -> dict[int, bytes]:
    import subprocess

    listing = subprocess.run(["ps", "-ax", *flags, "-o", "pid=", "-o", f"{column}="], capture_output=True, check=False)
    rows = (line.split(None, 1) for line in listing.stdout.splitlines())
    return {int(row[0]): row[1] for row in rows if len(row) == 2 and row[0].isdigit()}


def memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory: in this control group, else on the machine."""
    counters = []
    for line in _lines("/proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            counters.append(f"/sys/fs/cgroup/memory{path}/memory.oom_control")
        elif not controllers:
            counters.append(f"/sys/fs/cgroup{path}/memory.events")
    for counter in [*counters, "/proc/vmstat"]:
        for line in _lines(counter):
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []
