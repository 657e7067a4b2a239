"""Runs trials in one workspace until none is left. To the supervisor each is an attempt with variables of its own."""

from __future__ import annotations

import contextlib
import itertools
import os
import time

from farcast.runner.protocol import FORMAT
from farcast.runner.protocol.manifest import EMPTY_FOLDER
from farcast.runner.protocol.outcomes import is_retried, outcome
from farcast.runner.protocol.trials import CANCEL, LATEST, TABLE, UNFINISHED
from farcast.runner.shared.entries import DIGEST, NAME, NUMBER
from farcast.runner.storage import baseline, outputs, sealing
from farcast.runner.storage.root import IN_PLACE, NodeError, read_json, write_json
from farcast.runner.trials import records
from farcast.runner.trials.next_trial import NextTrialPipes
from farcast.runner.trials.queue import TrialQueue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from farcast.runner.gang.watch import Watch
    from farcast.runner.job.supervisor import Supervisor
    from farcast.runner.protocol.spec import Outcome, Spec, TrialWorkerSpec
    from farcast.runner.protocol.trial_records import TrialProgress, TrialRecord
    from farcast.runner.storage.capture import Capture
    from farcast.runner.storage.record import Record
    from farcast.runner.storage.root import JobFolder

_DROPPED = "dropped"
"""Among the nodes, the cause of a trial that the user has cancelled alone. Its record says `cancelled`."""
_LATEST_EVERY = 0.9
_TRIAL_CAUSES = ("succeeded", "failure", "out_of_memory", "timeout", "stall", _DROPPED)
"""After a trial ends with one of these causes, the worker goes on to the next."""


class TrialWorker:
    def __init__(
        self,
        supervisor: Supervisor,
        folder: JobFolder,
        spec: Spec,
        worker: TrialWorkerSpec,
        watch: Watch,
        record: Record,
        capture: Capture,
        hidden: list[str],
    ) -> None:
        self._supervisor = supervisor
        self._folder = folder
        self._spec = spec
        self._worker = worker
        self._watch = watch
        self._record = record
        self._capture = capture
        self._hidden = hidden
        self._rounds = itertools.count(spec["attempt"])
        self._table: dict[int, tuple[dict[str, str], str | None]] = {}
        self._queue: TrialQueue | None = None
        self._trial: TrialRecord | None = None
        """The record of the trial that has begun and not ended."""
        self._longest = 0.0
        self._looked = time.monotonic()
        self._latest: object = None
        self._has_run_one = bool(records.last(folder))

    def run(self) -> Outcome:
        result = self._set_up()
        if result["cause"] == "succeeded":
            try:
                result = self._run_trials()
            except (NodeError, OSError) as error:
                result = outcome("infrastructure", str(error), self._spec["rank"])
            self._record.is_quiet = False
        if result["cause"] in _TRIAL_CAUSES and not self._spec["rank"] and not self._watch.outside_reason():
            self._cancel_idle_workers()
        return result

    def _set_up(self) -> Outcome:
        changes: dict[str, Any] = {"scripts": [], "ray": None}
        for attempt in itertools.count(1):
            result, can_go_on = self._supervisor.run_round(next(self._rounds), self._spec["attempt"], changes)
            if not (can_go_on and self._is_retried(result, attempt)):
                break
            self._record.event("retrying", **result, attempt=self._spec["attempt"])
        return result

    def _run_trials(self) -> Outcome:
        self._read_table()
        self._record.event("phase", phase="run")
        self._record.is_quiet = True
        if not self._spec["rank"]:
            self._watch.polls.append(self._poll_trial)
        assignment = self._agreed(None if self._spec["rank"] else self._resumed() or self._next(first=True))
        while isinstance(assignment, list):
            self._begin(*assignment)
            result = self._attempt()
            is_own = result["cause"] in _TRIAL_CAUSES
            if self._trial and is_own and self._is_retried(result, self._trial["attempts"]):
                self._note(None, {"last": result})
                self._sleep(self._worker["retry"]["delay"])
            elif self._trial and (is_own or result["cause"] in ("cancelled", "infrastructure")):
                self._end(result)
            if not is_own:
                return result
            assignment = self._agreed(None if self._spec["rank"] or self._outside_reason() else self._next())
        return assignment

    def _read_table(self) -> None:
        table = read_json(os.path.join(self._supervisor.workspace, TABLE))
        if table is None or table["format"] > FORMAT:
            raise NodeError(f"{TABLE} cannot be read. `setup` must leave it alone")
        self._table = {number: (env, run) for number, env, run in table["trials"]}
        numbers = self._worker["numbers"]
        self._queue = TrialQueue(self._folder.root, self._worker, list(self._table) if numbers is None else numbers)

    def _resumed(self) -> list[int] | None:
        """The assignment for the trial that was running when this worker lost its nodes, if it is to be tried again."""
        if (trial := records.interrupted(self._folder, self._worker)) is None:
            return None
        told = (event for event in reversed(self._folder.events()) if event["event"] == "retrying")
        why = trial.get("last") or next(told, None) or outcome("node_failure", "its node was lost")
        has_attempts = trial["attempts"] < self._worker["retry"]["attempts"]
        if self._is_retried(why, trial["attempts"]) or (has_attempts and not records.last(self._folder)):
            return [trial["number"], trial["attempts"] + 1]
        self._trial = trial
        self._end(why)
        return None

    def _next(self, *, first: bool = False) -> list[int] | Outcome:
        """The next assignment, which is a trial's number and attempt, or the outcome with which the worker ends."""
        assert self._queue is not None
        if first or self._watch.has_time_for(self._longest):
            if self._trial:
                return [self._trial["number"], self._trial["attempts"] + 1]
            while (number := self._queue.take()) is not None:
                if not self._folder.has(f"{CANCEL}{number}"):
                    return [number, 1]
        elif self._trial or self._queue.has_more():
            return outcome(UNFINISHED, "its allocation has too little time left for another trial")
        return outcome("succeeded", exit_code=0)

    def _agreed(self, assignment: list[int] | Outcome | None) -> list[int] | Outcome:
        """Shares the first node's assignment with all nodes.

        If any node has to stop, all get its reason in its place.
        """
        said = self._watch.gather("next trial", [assignment, self._outside_reason()])
        if said is None:
            return outcome("node_failure", "one of its nodes was lost")
        return next((reason for _, reason in said if reason), said[0][0])  # type: ignore[no-any-return]

    def _outside_reason(self) -> Outcome | None:
        """A reason to stop. The end of an allocation is not one, since the worker goes on in the next allocation."""
        reason = self._watch.outside_reason()
        return None if reason and reason["cause"] == "timeout" else reason

    def _begin(self, number: int, attempt: int) -> None:
        started = self._trial["started"] if self._trial and self._trial["number"] == number else time.time()
        self._trial = {"number": number, "attempts": attempt, "started": started, "cause": None}
        if baseline.trial_of(self._folder) != str(number):
            sealing.seal(self._folder, self._watch.beat)
            if self._folder.has(IN_PLACE):
                self._trial = None
                raise NodeError(
                    "outputs could not be moved out of the workspace, where the next trial would change them"
                )
            if self._has_run_one:
                self._supervisor.restore_files()
        self._has_run_one = True
        baseline.note(self._folder, "start", self._supervisor.workspace, self._spec, str(number))
        os.makedirs(self._own_folder(number), exist_ok=True)
        self._record.mark("trial", number=number, attempt=attempt)
        self._note(None, {})

    def _attempt(self) -> Outcome:
        assert self._trial is not None
        number = self._trial["number"]
        (env, run), own = self._table[number], self._own_folder(number)
        env = {
            **self._spec["env"],
            **env,
            "FARCAST_SWEEP_ID": self._worker["sweep"],
            "FARCAST_TRIAL": str(number),
            "FARCAST_OUTPUT_DIR": own,
            "FARCAST_METRICS": os.path.join(own, records.METRICS),
        }
        pipes = None
        if self._worker["resident"] and len(self._spec["hosts"]) == 1:
            env["FARCAST_NEXT_TRIAL"] = os.path.join(outputs.output_dir(self._folder), ".next")
            pipes = NextTrialPipes(env["FARCAST_NEXT_TRIAL"], self._advance_resident_script)
        *before, script = self._spec["scripts"]
        changes = {"env": env, "scripts": [*before, {**script, "text": run or script["text"]}]}
        try:
            return self._supervisor.run_round(next(self._rounds), self._trial["attempts"], changes)[0]
        finally:
            if pipes:
                pipes.close()

    def _poll_trial(self) -> None:
        """Stops the trial if the user has asked for that, and notes the metrics that it has written so far."""
        if (trial := self._trial) is None:
            return
        if self._folder.has(f"{CANCEL}{trial['number']}"):
            self._watch.gang.fail(outcome(_DROPPED))
        if time.monotonic() - self._looked >= _LATEST_EVERY:
            self._looked = time.monotonic()
            places = [self._own_folder(trial["number"]), *baseline.output_paths(self._spec, self._supervisor.workspace)]
            with contextlib.suppress(NodeError, OSError):  # The trial is writing the file, or the disk is full.
                metrics = records.metrics(places, self._hidden)
                latest = {"format": FORMAT, "number": trial["number"], "attempt": trial["attempts"], "metrics": metrics}
                if metrics and latest != self._latest:
                    write_json(self._folder.file(LATEST), latest)
                    self._latest = latest

    def _advance_resident_script(self) -> int | None:
        if self._trial is None:
            return None
        self._capture.catch_up()
        self._end(outcome("succeeded", exit_code=0), is_running=True)
        if self._outside_reason() or not isinstance(assignment := self._next(), list):
            return None
        self._begin(*assignment)
        if self._watch.limit and self._spec["timeout"]:
            self._watch.limit = (time.monotonic() + self._spec["timeout"], self._watch.limit[1])
        return assignment[0]

    def _end(self, result: Outcome, *, is_running: bool = False) -> None:
        assert self._trial is not None
        number = self._trial["number"]
        sealed = sealing.seal(self._folder, self._watch.beat, is_running=is_running)
        places = [self._folder.file("outputs", str(n), str(number)) for n in range(len(self._spec["outputs"]) + 1)]
        metrics, problem = {}, None
        try:
            metrics = records.metrics(places, self._hidden)
        except (NodeError, OSError) as error:
            problem = str(error)
        uploaded = self._supervisor.upload_part(sealed["files"])
        held = len(self._spec["hosts"]) > 1 or any(
            entry[NUMBER] not in uploaded
            and entry[NAME] != f"{number}/{records.METRICS}"
            and entry[DIGEST] != EMPTY_FOLDER
            for entry in sealed["files"]
        )
        message = "; ".join(filter(None, [result["message"], problem]))
        cause, code = "cancelled" if result["cause"] == _DROPPED else result["cause"], result["exit_code"]
        self._note(
            cause, {"exit_code": code, "message": message, "ended": time.time(), "metrics": metrics, "held": held}
        )
        self._longest = max(self._longest, time.time() - self._trial["started"])
        self._trial = None

    def _note(self, cause: str | None, progress: TrialProgress) -> None:
        if self._trial and not self._spec["rank"]:
            records.append(self._folder, {**self._trial, **progress, "cause": cause})

    def _is_retried(self, result: Outcome, attempt: int) -> bool:
        return is_retried(self._worker["retry"], result, attempt)

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not self._watch.outside_reason():
            self._watch.pause(min(1, left))

    def _own_folder(self, number: int) -> str:
        return os.path.join(outputs.output_dir(self._folder), str(number))

    def _cancel_idle_workers(self) -> None:
        """Cancels the workers that have not started. They would find nothing to do, or fail in the same `setup`."""
        for folder in (self._queue or TrialQueue(self._folder.root, self._worker, [])).idle_workers():
            with contextlib.suppress(NodeError, OSError):
                self._supervisor.cancel_worker(folder)
