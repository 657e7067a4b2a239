"""Stops an attempt that hangs: its log and outputs are silent on every node, or one of its GPUs is idle."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from farcast.runner.protocol.outcomes import outcome
from farcast.runner.storage import baseline, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.gang.watch import Watch
    from farcast.runner.protocol.spec import Stall
    from farcast.runner.storage.root import JobFolder

_POLLS = 10
"""How often to poll within one timeout."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


class StallWatch:
    """Watches one attempt from a thread, since listing outputs or asking a driver may take long."""

    def __init__(
        self, folder: JobFolder, stall: Stall, watch: Watch, gpus: list[int] | None, warn: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._stall = stall
        self._watch = watch
        self._gpus = gpus
        self._warn = warn
        self._log_size = -1
        self._outputs: tuple[int, int] | None = None
        self._busy_at: dict[str, float] = {}
        self._stopped = threading.Event()
        self._deciding = threading.Lock()
        watch.gang.note_activity()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        with self._deciding:  # A late verdict must not hit the next attempt.
            self._stopped.set()

    def _run(self) -> None:
        least = self._stall["gpu_utilization"]
        while not self._stopped.wait(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, self._stall["timeout"] / _POLLS))):
            with contextlib.suppress(OSError):  # Files come and go under a running job.
                why = self._silence() if least is None else self._idle_gpu(least)
                with self._deciding:
                    if why and not self._stopped.is_set():
                        self._watch.gang.fail(outcome("stall", why, None if least is None else self._watch.gang.rank))
                        self._watch.wake()
                        return

    def _silence(self) -> str | None:
        """Often only one node prints, so the others tell rank 0 of their activity, and rank 0 decides."""
        gang, timeout = self._watch.gang, self._stall["timeout"]
        size = os.stat(self._folder.file("journal")).st_size
        outputs = self._state_of_outputs() if size == self._log_size else None  # A growing log saves listing them.
        if outputs is None or outputs != self._outputs:
            gang.note_activity()
        self._log_size, self._outputs = size, outputs
        if gang.rank or time.monotonic() - gang.last_active < timeout:
            return None
        return f"it stalled: its log and outputs were silent for {timeout:g}s, which is its `stall_timeout`"

    def _state_of_outputs(self) -> tuple[int, int]:
        noted = baseline.read(self._folder)
        tops = [self._folder.file("outputs", "0", noted.trial), *(path.real for path in noted.paths)] if noted else []
        found = [status for top in tops for _, status in trees.walk(top, noted.avoided if noted else set())]
        return sum(status.st_size for status in found), sum(status.st_ctime_ns for status in found)

    def _idle_gpu(self, least: float) -> str | None:
        from farcast.runner.resources import gpus

        now, timeout = time.monotonic(), self._stall["timeout"]
        use = {} if self._gpus == [] else gpus.use(self._gpus)
        if not (use or self._busy_at):
            self._warn("`min_gpu_utilization` has no effect: this node reports no GPU of the job")
        for index, (percent, _) in use.items():
            if percent >= least or index not in self._busy_at:
                self._busy_at[index] = now
            elif now - self._busy_at[index] >= timeout:
                return f"it stalled: GPU {index} was less than {least:g}% busy for {timeout:g}s"
        return None
