"""Runs work in detached processes. Each piece may lead to more, as one step of a pipeline leads to the next."""

from __future__ import annotations

import os
import signal

from farcast.runner.protocol.wire import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from farcast.runner.shared.files import Lock


class Work:
    def __init__(
        self, run: Callable[[], Iterable[Work]], log: str, lock: Lock | None = None, *descriptors: int
    ) -> None:
        """`run` returns the work that follows. Its process takes `lock` over, and keeps `descriptors` open."""
        self.run = run
        self.log = log
        self.lock = lock
        self.descriptors = sorted([*descriptors, *([lock.descriptor] if lock else [])])


def start(works: Iterable[Work]) -> None:
    """Forks a process for each piece. That comes back here for what follows, so a long chain needs no deep stack."""
    pending, is_child = [iter(works)], False  # A child keeps its parent's objects, whose descriptors it has closed.
    try:
        while (work := next(pending[-1], None)) is not None:
            if os.fork() == 0:
                is_child = True
                _detach(work)
                pending.append(iter(work.run()))
            elif work.lock:
                work.lock.leave_to_child()
    except BaseException:
        if not is_child:
            raise
        import traceback

        write_all(2, traceback.format_exc().encode(errors="replace"))
    if is_child:
        os._exit(0)


def _detach(work: Work) -> None:
    os.setsid()
    os.chdir("/")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.dup2(os.open(work.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {0, 1, 2, *work.descriptors}:
        os.closerange(descriptor, descriptor + 1)
