"""Accepts a job exactly once, and starts its supervisor under a monitor.

The monitor does nothing but wait. If the supervisor is killed, the monitor inherits the job's processes and ends them.
"""

from __future__ import annotations

import functools
import os
import signal

from farcast.runner.job import relaying
from farcast.runner.job.finalize import close_abandoned
from farcast.runner.job.supervisor import Supervisor
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.resources.leases import Queue
from farcast.runner.resources.processes import Family, adopt_orphans
from farcast.runner.shared.files import Lock, remove_file
from farcast.runner.storage.inputs import claims
from farcast.runner.storage.record import reserve_space
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.spec import Outcome, Spec
    from farcast.runner.storage.root import JobFolder


def stage(folder: JobFolder, spec: Spec, secrets: dict[str, str]) -> None:
    """Writes the job down for a runner that another scheduler will start with `run_staged`."""
    with folder.guard():
        if folder.is_new():
            reserve_space(folder)
            write_json(folder.file("secrets.json"), secrets)
            _accept(folder, spec)


def start(
    folder: JobFolder,
    spec: Spec,
    secrets: dict[str, str],
    run: Callable[[JobFolder, Spec, dict[str, str]], None] | None = None,
) -> None:
    """Starts the job in the background, with `run` in place of the usual monitor. The secrets stay in its memory."""
    with folder.guard():
        if not folder.is_new():
            return
        reserve_space(folder)
        _accept(folder, spec)
        alive = _own(folder, spec)
        if os.fork() == 0:
            try:
                _detach(folder, alive.descriptor)
                (run or _monitor)(folder, spec, secrets)
            finally:
                os._exit(0)
        alive.leave_to_child()


def run_staged(folder: JobFolder) -> None:
    """Runs a staged job in the foreground, unless it has been started or cancelled already."""
    with folder.guard():
        spec = folder.spec()
        if spec is None or not folder.is_new():
            return
        secrets = read_json(folder.file("secrets.json")) or {}
        remove_file(folder.file("secrets.json"))
        _own(folder, spec)
    _monitor(folder, spec, secrets)


def _accept(folder: JobFolder, spec: Spec) -> None:
    write_json(folder.file("spec.json"), spec)
    if spec["lane"] and not spec["rank"]:
        from farcast.runner.trials import queue

        queue.join(folder, spec["lane"])


def _own(folder: JobFolder, spec: Spec) -> Lock:
    alive = Lock(folder.file("alive"))
    alive.acquire()
    # Joining here, before the client hears back, is what makes jobs start in the order that they were submitted.
    demand = spec["demand"] or {"gpus": 0, "eligible": [], "cpus": 0, "memory": 0}
    Queue(folder.root).join(folder.name, spec["priority"], demand, claims(spec))
    write_json(folder.file("owner.json"), {"host": folder.root.host})
    return alive


def _detach(folder: JobFolder, keep: int) -> None:
    os.setsid()
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.dup2(os.open(folder.file("runner.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    os.closerange(3, keep)
    os.closerange(keep + 1, max(256, keep + 1))


def _monitor(folder: JobFolder, spec: Spec, secrets: dict[str, str]) -> None:
    monitor(folder, spec, lambda: Supervisor(folder, spec, secrets).run(), functools.partial(close_abandoned, folder))


def monitor(
    folder: JobFolder, spec: Spec, supervise: Callable[[], None], abandoned: Callable[[Outcome, Family], None]
) -> None:
    """Runs `supervise` in a child. If that leaves the folder open, `abandoned` gets the reason and its processes."""
    family = Family(folder.name, adopting=adopt_orphans())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    supervisor = os.fork()
    if supervisor == 0:
        try:
            supervise()
        except BaseException:
            import traceback

            traceback.print_exc()
        finally:
            os._exit(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os.kill(supervisor, received))
    relaying.to_supervisor(supervisor)
    _, status = os.waitpid(supervisor, 0)
    relaying.disregard()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if folder.is_gone():
        family.end(0)
    elif folder.ending() is None:
        killed = os.WIFSIGNALED(status)
        message = "its runner was killed" if killed else f"its runner crashed; see {folder.file('runner.log')}"
        with folder.guard():
            abandoned(outcome("lost", message, spec["rank"]), family)
