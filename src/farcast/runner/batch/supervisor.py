"""The supervisor for a node that a batch system has allocated, and may take back."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from farcast.runner.batch import endings
from farcast.runner.batch.allocation import Allocation, request_of
from farcast.runner.batch.sharing import STAGED_IN, SharedWorkspace
from farcast.runner.gang.watch import Watch
from farcast.runner.job.finalize import clear_leftovers
from farcast.runner.job.supervisor import Supervisor
from farcast.runner.protocol.outcomes import is_retried, outcome
from farcast.runner.shared.files import read_file, replace_file
from farcast.runner.storage import sealing
from farcast.runner.storage.root import read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.containers.base import Container
    from farcast.runner.gang.watch import Stopped
    from farcast.runner.job.variables import RankPlacement
    from farcast.runner.job.workspace import Workspace
    from farcast.runner.protocol.spec import Outcome, Script, Spec
    from farcast.runner.storage.root import JobFolder

STOP = "stop.json"
"""In the first rank's folder: the outcome with which the batch script wants the job stopped."""

_SIGNAL_LAG = 0.5
"""Seconds by which a scheduler's SIGTERM may reach a script sooner than its runner."""
_LEAST_FRACTION = 0.9
"""An attempt is made in the same allocation only if this fraction of its timeout is left."""
_TRIAL_MARGIN = 3
"""A trial without a timeout is expected to take this many times as long as the longest trial so far."""


class BatchWatch(Watch):
    def __init__(self, folder: JobFolder, spec: Spec) -> None:
        super().__init__(folder, spec)
        self._timeout = spec["timeout"]

    def outside_reason(self) -> Outcome | None:
        if self._folder.has("cancel") or self._folder.is_gone():
            return super().outside_reason()
        if self.gang.rank == 0 and (asked := read_json(self._folder.file(STOP))):
            return asked  # type: ignore[no-any-return]
        return outcome(endings.SIGNALLED, "its scheduler stopped it") if self._signal else None

    def has_time_for(self, longest: float) -> bool:
        allocation = Allocation.of(self._folder)
        left = allocation.seconds_left() if allocation else None
        if allocation is None or left is None:
            return True
        length = allocation.request()["seconds"] or 0
        needed = _LEAST_FRACTION * self._timeout if self._timeout else max(_TRIAL_MARGIN * longest, length / 2)
        return left >= needed and not self._folder.has(STOP)

    def stop(self, reason: Outcome) -> Stopped:
        deadline = time.monotonic() + _SIGNAL_LAG
        while reason["exit_code"] == 128 + signal.SIGTERM and not self._signal and time.monotonic() < deadline:
            self.pause(0.05)
        return super().stop(self.outside_reason() or reason)

    def after_script(self) -> None:
        if (reason := self.outside_reason()) and reason["cause"] == endings.SIGNALLED:
            raise self.stop(reason)  # It may have saved its work and exited with 0, but it is not done.

    def conclude(self) -> tuple[Outcome, bool]:
        result, can_go_on = super().conclude()
        if not can_go_on or not self._timeout or result["cause"] == "succeeded":
            return result, can_go_on
        allocation = None if self.gang.rank else Allocation.of(self._folder)
        left = allocation.seconds_left() if allocation else None
        return result, all(self.gather("time left", left is None or left >= _LEAST_FRACTION * self._timeout) or [False])


class BatchSupervisor(Supervisor):
    watch_type = BatchWatch
    _joining: RankPlacement | None = None
    """It is set while this node's container waits for the first node's `setup`."""

    def cancel_worker(self, folder: JobFolder) -> None:
        from farcast.runner.batch import login_requests

        if request := request_of(folder):
            login_requests.answer(folder.root, "cancel", {"folders": request["folders"]})

    def _take_workspace(self) -> Workspace:
        own = None if self._spec["rank"] else SharedWorkspace.take(self._folder, self._spec)
        path = self._watch.exchange("workspace", own and own.path)[0]
        for name in ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"):
            if name in os.environ:
                os.environ[name] = path
        return own or SharedWorkspace.beside(self._folder, path)

    def _get_ready(self, workspace: Workspace) -> None:
        """The nodes meet on every attempt, since the last may have ended with only some of them ready."""
        if self._spec["rank"]:
            self._watch.exchange("furnished")
        if not self._staged_in:
            if (results := self._spec.get("results_dir")) and results.startswith("/"):
                with contextlib.suppress(OSError):  # A script that writes there will say what is wrong.
                    os.makedirs(results, exist_ok=True)
            mark, path = self._folder.file(STAGED_IN), os.fsencode(workspace.path)
            self._stage_in(workspace, is_back=read_file(mark) == path)
            replace_file(mark, path)
            if self._container and not self._container.shares_setup:
                self._shared.note_setup_by_node()
        if not self._spec["rank"]:
            self._watch.exchange("furnished")

    def _enter_container(self, container: Container, placement: RankPlacement, attempt: int) -> dict[str, str]:
        if self._spec["rank"] and container.shares_setup:
            self._joining = placement
            return self._variables_inside(placement, attempt)
        return super()._enter_container(container, placement, attempt)

    def _after_setup(self, env: dict[str, str]) -> None:
        if self._joining and self._container:
            from farcast.runner.containers import engines

            self._container.join(engines.gpus_for(self._folder.root, self._joining.gpus))
            self._joining = None
            self._post_launch(env)

    def _enter_environment(self, workspace: Workspace, env: dict[str, str]) -> dict[str, str]:
        """The first node builds it in the shared folder."""
        python, has_layer = self._open_environment(workspace, env), False
        if not self._spec["rank"]:
            has_layer = python.build(self._announce_environment) is not None
            self._install_environment(workspace, has_layer=has_layer)
        return python.variables(env, has_layer=self._watch.exchange("environment", has_layer)[0])

    def _set_up(self, script: Script, env: dict[str, str]) -> None:
        by_node = self._container is not None and not self._container.shares_setup
        setup, rank = self._shared.setup, self._spec["rank"]
        if (by_node or not rank) and (self._must_set_up or not setup.is_done(self._setup_key)):
            with self._shared.setup_lock(self._setup_key, self._watch.check, always=by_node):
                super()._set_up(script, env)
                if self._container and not by_node and not self._setup_key and self._spec["hosts"][1:]:
                    self._container.keep_setup()  # Not for later jobs, but for this one's other nodes.
        elif (by_node or not rank) and setup.leaves_processes:
            self._scripts.run_setup(script, env)
        # A server that it starts has to be on every node. They take turns, since they share the workspace.
        if not self._container and self._watch.exchange("servers", not rank and setup.leaves_processes)[0] and rank:
            with self._shared.setup_lock(self._setup_key, self._watch.check, always=True):
                self._scripts.run_setup(script, env)

    def _close(self, result: Outcome, attempt: int) -> None:
        """The folder stays open if the job will be back, or if only the scheduler knows why it stopped."""
        is_unexplained = result["cause"] in (endings.SIGNALLED, "node_failure")
        if not is_unexplained and not is_retried(self._spec["retry"], result, attempt):
            super()._close(result, attempt)
            return
        self._record.event("stopping")
        clear_leftovers(self._folder, self._record, supervised=True)
        if attempt >= self._spec["retry"]["attempts"]:
            sealing.seal_last(self._folder, self._watch.beat)
            if self._buckets:
                self._buckets.deliver()
        self._record.event("interrupted", **result, attempt=attempt)

    @property
    def _system(self) -> str | None:
        return "slurm" if "SLURMD_NODENAME" in os.environ else "pbs"

    @property
    def _shared(self) -> SharedWorkspace:
        assert isinstance(self._workspace, SharedWorkspace)
        return self._workspace
