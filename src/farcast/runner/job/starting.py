"""Accepts a job exactly once, and starts its supervisor under a monitor.

The monitor does nothing but wait. If the supervisor is killed, the monitor inherits the job's processes and ends them.
"""

from __future__ import annotations

import functools
import os
import signal

from farcast.runner.job import background, relaying
from farcast.runner.job.background import Work
from farcast.runner.job.finalize import close_abandoned
from farcast.runner.job.supervisor import Supervisor
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.protocol.wire import write_all
from farcast.runner.resources.leases import Queue
from farcast.runner.resources.processes import Family, family_of
from farcast.runner.shared.files import Lock, remove_file
from farcast.runner.storage.record import reserve_space
from farcast.runner.storage.root import ORDERED, Root, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from ssl import SSLSocket

    from farcast.runner.job.ordering import Steps
    from farcast.runner.protocol.spec import Order, Outcome, Recipient, Spec
    from farcast.runner.storage.root import JobFolder

    Monitor = Callable[[JobFolder, Spec, dict[str, str]], None]

_LOG = "runner.log"


def stage(folder: JobFolder, spec: Spec, secrets: dict[str, str]) -> None:
    """Writes the job down for a runner that another scheduler will start with `run_staged`."""
    with folder.guard():
        if folder.is_new():
            reserve_space(folder)
            write_json(folder.file("secrets.json"), secrets)
            _accept(folder, spec)


def start(folder: JobFolder, spec: Spec, secrets: dict[str, str], run: Monitor | None = None) -> None:
    """Starts the job in the background, with `run` in place of the usual monitor. The secrets stay in its memory.

    A step of a pipeline is staged, and starts once it is due.
    """
    if order := spec.get("order"):
        stage(folder, spec, secrets)
        background.start(after_change(folder.root, lambda steps: steps.add(folder, order), order))
        return
    with folder.guard():
        if folder.is_new():
            reserve_space(folder)
            _accept(folder, spec)
            background.start([_work(folder, spec, secrets, run)])


def after_change(root: Root, change: Callable[[Steps], object], order: Order | None = None) -> list[Work]:
    """Changes the host's steps, and returns the work that is then due. `order` is that of a step that is new."""
    from farcast.runner.job.ordering import Steps

    steps = Steps(root)
    with steps.lock():
        change(steps)
        works = [_listening(root, steps, order)] if order and _has_to_listen(steps, order) else []
        for folder in steps.due():
            with folder.guard():
                if (spec := folder.spec()) and folder.is_new():
                    works.append(_work(folder, spec, _staged_secrets(folder)))
    return [*works, *(Work(functools.partial(_report_end, *pair), pair[0].file(_LOG)) for pair in steps.to_report)]


def run_staged(folder: JobFolder) -> None:
    """Runs a staged job in the foreground, unless it has been started or cancelled already."""
    with folder.guard():
        spec = folder.spec()
        if spec is None or not folder.is_new():
            return
        secrets = _staged_secrets(folder)
        _take_over(folder, spec)
    _monitor(folder, spec, secrets)


def _accept(folder: JobFolder, spec: Spec) -> None:
    write_json(folder.file("spec.json"), spec)
    if spec["lane"] and not spec["rank"]:
        from farcast.runner.trials import queue

        queue.join(folder, spec["lane"])


def _take_over(folder: JobFolder, spec: Spec) -> Lock:
    alive = Lock(folder.file("alive"))
    alive.acquire()
    # Joining here, before the client hears back, is what makes jobs start in the order that they were submitted.
    Queue(folder.root).join(folder.name, spec)
    write_json(folder.file("owner.json"), {"host": folder.root.host})
    return alive


def _staged_secrets(folder: JobFolder) -> dict[str, str]:
    secrets: dict[str, str] = read_json(folder.file("secrets.json")) or {}
    remove_file(folder.file("secrets.json"))
    return secrets


def _work(folder: JobFolder, spec: Spec, secrets: dict[str, str], run_monitor: Monitor | None = None) -> Work:
    alive = _take_over(folder, spec)

    def run() -> list[Work]:
        own = Root(folder.root.path).job(folder.name) if spec.get("order") else folder
        (run_monitor or _monitor)(own, spec, secrets)
        if not (spec.get("order") or own.has(ORDERED)):
            return []
        alive.release()
        return after_change(own.root, lambda steps: steps.pass_on([own]))

    return Work(run, folder.file(_LOG), alive)


def _report_end(folder: JobFolder, recipient: Recipient) -> list[Work]:
    from farcast.runner.job import end_reports

    end_reports.send(folder, recipient)
    return []


def _has_to_listen(steps: Steps, order: Order) -> bool:
    return bool(order["remote"]) and steps.is_expecting(order["pipeline"]) and not steps.is_listening(order["pipeline"])


def _listening(root: Root, steps: Steps, order: Order) -> Work:
    """One process on each host takes the others' reports, for as long as a step of the pipeline expects any."""
    from farcast.runner.gang.links import listen
    from farcast.runner.job import end_reports

    pipeline, log = order["pipeline"], steps.file(order["pipeline"], _LOG)
    listener, listening = listen(order["peers"]), Lock(steps.file(pipeline, "listening"))
    listening.acquire()

    def keeps_listening() -> bool:
        with steps.lock():
            if not (is_expecting := steps.is_expecting(pipeline)):
                listener.close()
                listening.release()
        return is_expecting

    def receive(link: SSLSocket) -> list[Work]:
        with Lock(steps.file(pipeline, "receiving"), shared=True):
            folder = end_reports.receive(root, link)
        return after_change(root, lambda steps: steps.pass_on([folder]))

    def run() -> Iterator[Work]:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for link in end_reports.senders(listener, order["peers"], keeps_listening):
            yield Work(functools.partial(receive, link), log, None, link.fileno())

    return Work(run, log, listening, listener.fileno())


def _monitor(folder: JobFolder, spec: Spec, secrets: dict[str, str]) -> None:
    monitor(folder, spec, lambda: Supervisor(folder, spec, secrets).run(), functools.partial(close_abandoned, folder))


def monitor(
    folder: JobFolder, spec: Spec, supervise: Callable[[], None], abandoned: Callable[[Outcome, Family], None]
) -> None:
    """Runs `supervise` in a child. If that leaves the folder open, `abandoned` gets the reason and its processes."""
    family = family_of(folder.name, spec)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    supervisor = os.fork()
    if supervisor == 0:
        try:
            supervise()
        except BaseException:
            import traceback

            write_all(2, traceback.format_exc().encode(errors="replace"))  # Python 3.8 would buffer `sys.stderr`.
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
        message = "its runner was killed" if killed else f"its runner crashed; see {folder.file(_LOG)}"
        with folder.guard():
            abandoned(outcome("lost", message, spec["rank"]), family)
