"""The calls that run as one sweep, and their futures."""

import concurrent.futures
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from farcast.api.executor.pickles import Call
from farcast.api.executor.worker import RESULT
from farcast.api.group import GroupHandle
from farcast.api.launchers import LauncherClient, RemoteTraceback, tidy
from farcast.model.errors import CallError
from farcast.model.groups import Trial
from farcast.model.submission import OUTPUTS_FOLDER


class Future(concurrent.futures.Future[Any]):
    def __init__(self, call: Call, name: str, withdraw: "Callable[[Future], bool]") -> None:
        super().__init__()
        self.call = call
        self.name = name
        self.sweep: str | None = None
        """Once it has been sent: the id of its sweep, which `farcast logs` takes."""
        self.trial: int | None = None
        self._withdraw = withdraw

    def cancel(self) -> bool:
        """A call that waits on the nodes can be cancelled too, unless a worker takes it first."""
        if not (self.running() or self.done()) and self._withdraw(self) and super().cancel():
            self.set_running_or_notify_cancel()
        return self.cancelled()


class Batch:
    def __init__(self, client: LauncherClient, handle: GroupHandle, futures: Sequence[Future]) -> None:
        self._client = client
        self._handle = handle
        self._futures = futures
        self._folder = os.path.join(handle.group.origin, OUTPUTS_FOLDER, handle.id)
        self._workers = len(handle.jobs())
        self._finished: set[int] = set()
        for number, future in enumerate(futures):
            future.sweep, future.trial = handle.id, number

    @property
    def workers(self) -> int:
        """How many it still keeps busy."""
        return min(self._workers, len(self._futures) - len(self._finished))

    def withdraw(self, future: Future) -> bool:
        assert future.trial is not None
        return self._client.withdraw_trial(self._handle, future.trial)

    def follow(self, on_progress: Callable[[], None]) -> list[Future]:
        """Settles each future as its trial ends. Returns those that another call's mishap has kept from running."""
        unsettled: dict[int, Trial] = {}
        for trials in self._client.changes(self._handle):
            if any(trial.attempts and not (trial.active or os.path.exists(self._path(trial))) for trial in trials):
                self._client.fetch_finished(self._handle)
            unsettled |= {trial.number: trial for trial in trials}  # The loop brings those of a worker that has ended.
            for trial in list(unsettled.values()):
                self._note(trial, is_final=False)
                if self._futures[trial.number].done():
                    del unsettled[trial.number]
                    self._finished.add(trial.number)
            on_progress()
        self._handle.wait()
        trials = self._handle.trials(refresh=False)
        has_begun = any(trial.attempts for trial in trials)
        again = {one.number for one in trials if has_begun and not one.attempts and one.state != "cancelled"}
        for trial in trials:
            if trial.number not in again:
                self._note(trial, is_final=True)
        tidy(self._folder, {RESULT})
        return [self._futures[number] for number in sorted(again) if not self._futures[number].done()]

    def _path(self, trial: Trial) -> str:
        return os.path.join(self._folder, str(trial.number), RESULT)

    def _note(self, trial: Trial, *, is_final: bool) -> None:
        future = self._futures[trial.number]
        if future.done() or not (trial.attempts or is_final):
            return
        if not future.running():
            future.set_running_or_notify_cancel()
        if trial.active:
            return
        # A crash on a later attempt leaves the exception of an earlier one behind.
        if (trial.state == "succeeded" or trial.exit_code == 1) and os.path.exists(path := self._path(trial)):
            with open(path, "rb") as file:
                _settle(future, *pickle.load(file))
        elif is_final or not (trial.state == "succeeded" or trial.outputs == "waiting"):
            trial_flag = f" --trial {trial.number}" if trial.attempts else ""
            why = trial.reason or f"it ended as {trial.state}"
            advice = f"See `farcast logs {self._handle.id}{trial_flag}`."
            future.set_exception(CallError(f"the call of {future.name} has no result: {why}. {advice}"))


def _settle(future: Future, data: bytes | None, trace: str | None, shown: str) -> None:
    try:
        value = pickle.loads(data) if data else CallError(f"{future.name} raised {shown}, which cannot be pickled.")
    except Exception as error:  # Unpickling may raise anything.
        what = f"{shown}, which {future.name} raised," if trace else f"what {future.name} returned"
        value, trace = CallError(f"{what} cannot be unpickled here: {error!r}."), trace or ""
    if trace is None:
        future.set_result(value)
        return
    if trace:
        value.__cause__ = RemoteTraceback("\n" + trace.rstrip())
    future.set_exception(value)
