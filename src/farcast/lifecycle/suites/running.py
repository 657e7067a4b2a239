"""Runs a suite's tests. Each of `parallel` lanes keeps a cluster for as long as there are tests that fit it."""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from farcast.data.destination import ignored_folder
from farcast.lifecycle import clusters, packing, summaries, targets, validation
from farcast.lifecycle.actions import submit
from farcast.lifecycle.actions.collect import collect
from farcast.lifecycle.cancel import cancel
from farcast.lifecycle.context import Context
from farcast.lifecycle.follow import follow
from farcast.lifecycle.journals.feeds import save_logs
from farcast.lifecycle.suites.cases import Case
from farcast.lifecycle.suites.judging import judge
from farcast.model.clouds import Consent, Plan
from farcast.model.errors import FarcastError, InputError
from farcast.model.events import LogChunk, Notice, Step
from farcast.model.groups import Axis, Group, Trial
from farcast.model.reports import SuiteReport, TestResult
from farcast.model.status import State
from farcast.runner.shared.files import Lock
from farcast.transport.parallel import Task

Watcher = Callable[[SuiteReport], None]

_HOLD_NOTHING = ("local", "ssh", "ray")
"""Types of target where a cluster is only its workspaces, which spare the next run its `setup`."""
_STATES: dict[str, State] = {"passed": "succeeded", "infrastructure": "failed", "waiting": "queued"}
_LOG_TAIL = 4000


def failed_last_time(context: Context, file: str) -> set[str]:
    """The names of the tests that did not pass in the latest run of this file, or that it never got to."""
    folder, name = os.path.split(os.path.realpath(file))
    for group in context.groups.newest():
        if (group.kind, group.origin, group.name) == ("suite", folder, name):
            return {trial.name for trial in summaries.trials_of(context, group) if trial.state != "succeeded"}
    raise InputError(f"{file} has not been run, so no test of it has failed. Leave out `--failed`.")


class Run:
    def __init__(
        self,
        context: Context,
        file: str,
        cases: Sequence[Case],
        *,
        on: str | None,
        smoke: bool,
        secrets: Mapping[str, str],
        yes: Consent,
        watcher: Watcher | None,
    ) -> None:
        self._context = context
        self._origin, self._name = os.path.split(os.path.realpath(file))
        self._cases = cases
        self._on = on
        self._secrets = secrets
        self._yes = yes
        self._watcher = watcher
        self._lock, self._asking = threading.RLock(), threading.Lock()
        self._waiting = list(range(len(cases)))
        self._held: dict[str, str] = {}
        """The shape of each cluster that a lane has."""
        self._stopping = False
        tests = (
            TestResult(name=c.name, group=c.entry.group, about=c.entry.about, stable=c.entry.stable) for c in cases
        )
        folder = os.path.join(self._origin, packing.OUTPUTS_FOLDER, identifier := submit.new_id())
        self.report = SuiteReport(id=identifier, file=file, smoke=smoke, folder=folder, tests=tuple(tests))

    def complete(self, parallel: int) -> SuiteReport:
        """An interrupt cancels the tests, and still gives the report."""
        with self._context.snapshots.lock(shared=True), Lock(summaries.suite_lock(self._context, self.report.id)):
            self._freeze(parallel)
            lanes = [Task(self._lane) for _ in range(min(parallel, len(self._cases)))]
            try:
                while not all(lane.done for lane in lanes):
                    time.sleep(0.05)
            except KeyboardInterrupt:
                self._stop()
                while not all(lane.done for lane in lanes):
                    time.sleep(0.05)
            for number in self._waiting:
                self._change(number, verdict="cancelled", reason="never started")
            self._write()
            for lane in lanes:
                lane.result()
        return self.report

    def _freeze(self, parallel: int) -> None:
        """Later edits do not reach the tests that wait, and what is wrong with any test is said before the first."""
        context, self._submissions = self._context, []
        for case in self._cases:
            project = targets.project_of(case.job, self._origin)
            validation.secret_values(context, case.job, self._secrets)
            if chosen := self._on or case.job.target:
                targets.Targets(context).get(chosen, case.job)
            packed = packing.pack(
                context, case.job, project, self._origin, force_setup=False, given_secrets=self._secrets
            )
            self._submissions.append(replace(packed, group=self.report.id))
        group = Group(
            id=self.report.id,
            kind="suite",
            name=self._name,
            project=self._submissions[0].project,
            target=self._on or self._cases[0].job.target or "any",
            created=time.time(),
            size=len(self._cases),
            origin=self._origin,
            axes=(Axis(("test",), tuple((case.name,) for case in self._cases)),),
            parallel=parallel,
        )
        context.groups.add(group)

    def _lane(self) -> None:
        cluster: str | None = None
        try:
            while (turn := self._next(cluster)) is not None:
                number, cluster = turn
                try:
                    self._test(number, self._cases[number].job.cluster or cluster)
                except FarcastError as error:
                    self._change(number, verdict="infrastructure", reason=str(error))
                except BaseException:  # As when the user declines a price.
                    self._change(number, verdict="cancelled", reason=None)
                    self._stop()
                    raise
                if self.report.tests[number].verdict == "infrastructure":
                    self._leave(cluster, is_broken=True)
                    cluster = None
        finally:
            if cluster:
                self._leave(cluster, is_broken=False)

    def _next(self, cluster: str | None) -> tuple[int, str] | None:
        """A test for the lane's cluster. Otherwise the first whose kind of cluster the fewest lanes have."""
        with self._lock:
            if self._stopping or not self._waiting:
                return None
            own, lanes = self._held.get(cluster or ""), Counter(self._held.values())
            number = min(self._waiting, key=lambda n: ((shape := self._cases[n].shape) != own, lanes[shape]))
            self._waiting.remove(number)
            if cluster and self._cases[number].shape == own:
                return number, cluster
            shape, project = self._cases[number].shape, self._submissions[number].project
            names = (f"{project}-{shape}-{lane}" for lane in itertools.count(1))
            self._held[name := next(name for name in names if name not in self._held)] = shape
        if cluster:
            self._leave(cluster, is_broken=False)
        return number, name

    def _leave(self, name: str, *, is_broken: bool) -> None:
        """One that a test wants kept for a while is left to its idle timer, and the next run may find it."""
        job = next(case.job for case in self._cases if case.shape == self._held[name])
        cluster = self._context.clusters.get(name)
        stays = not is_broken and (job.idle_timeout or job.on_idle != "down")
        try:
            if cluster and not stays and (not self._context.scheduler(cluster.target).cluster_is_free or job.teardown):
                clusters.down(self._context, name, force=False)
        except FarcastError as error:
            self._context.warn(str(error))
        with self._lock:
            del self._held[name]

    def _test(self, number: int, cluster: str) -> None:
        context, case, submission = self._context, self._cases[number], self._submissions[number]
        self._change(number, verdict="running", reason="submitting")
        places = targets.destinations(context, case.job, submission.project, self._on, cluster)
        job = submit.submit_again(context, submission, places, self._agree, given_secrets=self._secrets)
        self._change(number, job=job, cluster=cluster, started=time.time(), reason="starting")
        if self._stopping:
            cancel(context, job)
        tail, ran = b"", False
        for event in follow(context, job, live=True, drives=True):
            if isinstance(event, LogChunk):
                tail = (tail + event.data[-_LOG_TAIL:])[-_LOG_TAIL:]
            elif isinstance(event, Step) and event.node == 0:
                ran = ran if event.step == "uploading" else event.step == "run"
                self._change(number, reason=event.detail or event.step)
            elif isinstance(event, Notice):
                context.listener(replace(event, message=f"{case.name}: {event.message}"))
        save_logs(context, job)
        if context.jobs.get(job).outputs == "waiting":
            collect(context, job)
        folder = os.path.join(self._origin, packing.OUTPUTS_FOLDER, job)
        result = judge(case, self.report.tests[number], context.jobs.get(job), folder, ran=ran)
        self._stopping |= result.verdict == "cancelled"
        shown = "" if result.verdict == "passed" else tail.decode(errors="replace")
        self._change(number, **msgspec.structs.asdict(replace(result, log_tail=shown)))

    def _agree(self, plan: Plan) -> bool:
        with self._asking:
            return not self._stopping and (self._yes(plan) if callable(self._yes) else self._yes)

    def _stop(self) -> None:
        self._stopping = True
        for test in self.report.tests:
            try:
                if test.verdict == "running" and test.job:
                    cancel(self._context, test.job)
            except FarcastError as error:
                self._context.warn(str(error))

    def _change(self, number: int, **changes: object) -> None:
        with self._lock:
            tests = list(self.report.tests)
            before, test = tests[number], replace(tests[number], **changes)
            tests[number] = test
            self.report = replace(self.report, tests=tuple(tests))
            if test.job != before.job or test.verdict != "running":
                self._context.groups.save_trials(self.report.id, [_as_trial(number, test)])
            if self._watcher:
                self._watcher(self.report)

    def _write(self) -> None:
        ignored_folder(os.path.dirname(self.report.folder))
        os.makedirs(self.report.folder, exist_ok=True)
        texts = {
            "report.json": msgspec.json.format(msgspec.json.encode(self.report)),
            "junit.xml": self.report.junit().encode(),
        }
        for name, text in texts.items():
            with open(os.path.join(self.report.folder, name), "wb") as file:
                file.write(text)


def _as_trial(number: int, test: TestResult) -> Trial:
    return Trial(
        number=number,
        name=test.name,
        state=_STATES.get(test.verdict, test.verdict),  # type: ignore[arg-type]
        exit_code=test.exit_code,
        reason=f"infrastructure: {test.reason}" if test.verdict == "infrastructure" else test.reason,
        metrics=test.results,
        job=test.job,
        attempts=int(test.job is not None),
        started=test.started,
        ended=test.started + test.seconds if test.started and test.seconds is not None else None,
    )
