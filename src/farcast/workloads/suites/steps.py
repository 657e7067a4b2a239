"""Takes the steps of a suite. Any command may take any of them, and each may be repeated."""

import functools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from farcast.data.destination import ignored_folder
from farcast.lifecycle import clusters, targets, validation
from farcast.lifecycle.actions.submit import submit_again
from farcast.lifecycle.cancel import cancel
from farcast.lifecycle.context import Context
from farcast.lifecycle.finalize import finalize
from farcast.lifecycle.journals import logs
from farcast.model.clouds import Consent, Plan, wait_after_refusal
from farcast.model.errors import FarcastError, InputError, NoCapacityError
from farcast.model.events import LogChunk
from farcast.model.groups import Trial
from farcast.model.record import JobRecord
from farcast.model.reports import SuiteReport, TestResult
from farcast.model.status import State
from farcast.model.submission import Submission
from farcast.runner.shared.files import is_held
from farcast.workloads import budgets
from farcast.workloads.suites.judging import judge
from farcast.workloads.suites.plan import FORMAT, Progress, Step, SuitePlan, due, schedule

OWNER = "owner"
"""The lock of the command that began the suite."""

_STATES: dict[str, State] = {"passed": "succeeded", "infrastructure": "failed", "waiting": "queued"}
_LOG_TAIL = 4000


class Owner(NamedTuple):
    """What only the command that began the suite has. While it lives, it takes every step itself."""

    secrets: Mapping[str, str]
    yes: Consent


class Suite:
    awaited: Sequence[str] = ()
    sources: Sequence[str] = ()

    def __init__(self, context: Context, group: str, owner: Owner | None = None) -> None:
        self.id = group
        self._context = context
        self._owner = owner
        self._asking = threading.Lock()
        stored = context.groups.plan(group) or {"tests": (), "snapshots": ()}  # It may have just finished.
        if stored.get("format", FORMAT) > FORMAT:
            raise InputError(f"the plan of suite {group} was written by a newer Farcast. Upgrade this one.")
        self._plan = msgspec.convert(stored, SuitePlan)

    def report(self, steps: Mapping[str | None, str] = {}) -> SuiteReport:
        """Returns the report so far. `steps` says what the jobs of running tests are doing."""
        report = self._progress().report
        tests = (
            replace(test, reason=steps.get(test.job, test.reason)) if test.verdict == "running" else test
            for test in report.tests
        )
        return replace(report, tests=tuple(tests))

    def cancel(self) -> None:
        """No further test starts, and the next steps cancel those that run."""
        if controller := self._context.controllers.of(self.id):
            self._context.controllers.add_cancel(controller, self.id)
        self._change(lambda progress: replace(progress, cancel=True))

    def due(self) -> list[Step]:
        if not self._plan.tests or (not self._owner and is_held(self._context.job_file(self.id, OWNER))):
            return []
        running = [self._plan.tests[slot.test].job for slot in self._progress().slots if slot.test is not None]
        jobs = {record.id: record for record in self._context.jobs.records(running)}
        progress = self._change(lambda progress: schedule(self._plan, progress, jobs))
        return [] if self.is_left_to_client() else due(self._plan, progress, jobs, time.time())

    def settle(self) -> None:
        """Chooses each test's target and asks about all prices now, since a controller has nobody to ask."""
        assert self._owner is not None
        shapes: dict[str, list[int]] = {}
        for number, test in enumerate(self._plan.tests):
            shapes.setdefault(test.shape, []).append(number)
        chosen, results, secrets = {}, self.report().tests, self._owner.secrets
        for shape, numbers in shapes.items():
            first, names = self._plan.tests[numbers[0]].submission, [results[number].name for number in numbers]
            ask = functools.partial(self._agree, shape)
            chosen[shape] = budgets.quote(self._context, first, self._plan.on, None, ask, secrets, "test", names).target
        self._change(lambda progress: replace(progress, targets=chosen))

    def job_ids(self) -> list[str]:
        return [test.job for test in self._plan.tests]

    def to_come(self) -> list[tuple[Submission, str]]:
        chosen, tests = self._progress().targets, (self._plan.tests[number] for number in self._without_jobs())
        return [(test.submission, chosen[test.shape]) for test in tests]

    def unsubmitted(self) -> list[str]:
        tests = self.report().tests
        return [tests[number].name for number in self._without_jobs()]

    def halt(self, why: str) -> None:
        for number in self._without_jobs():
            self._set(number, verdict="infrastructure", reason=why)

    def is_left_to_client(self) -> bool:
        return bool(self._context.posting) and not self._progress().slots and not self._without_jobs()

    def _without_jobs(self) -> list[int]:
        tests = enumerate(self._progress().report.tests)
        unjudged = (number for number, test in tests if test.verdict in ("waiting", "running"))
        return [number for number in unjudged if not self._context.jobs.launches(self._plan.tests[number].job)]

    def take(self, step: Step) -> clusters.Steps:
        """Takes the step, unless another command is at it or has taken it. It yields any job that it waits for."""
        if not (lock := self._context.job_lock(self.id, f"slot-{step.cluster}")).acquire(wait=False):
            return
        with lock:
            if step not in self.due():
                return
            if step.kind == "submit":
                self._submit(step.test, step.cluster)
            elif step.kind == "cancel":
                cancel(self._context, self._plan.tests[step.test].job)
            elif step.kind == "judge":
                self._judge(step.test)
            elif step.kind == "leave":
                yield from self._leave(step.cluster)
            else:
                self._finish()

    def _submit(self, number: int, cluster: str) -> None:
        context, test = self._context, self._plan.tests[number]
        job, secrets = test.submission.job, self._owner.secrets if self._owner else {}
        if self._progress().cancel:
            self._set(number, verdict="cancelled", reason="never started")
            return
        if not self._owner:  # If it lacks a secret, the test waits for a command that has it.
            validation.secret_values(context, job, secrets)
        earlier = self._progress().capacity.get(test.job)
        try:
            on = self._progress().targets.get(test.shape, self._plan.on)
            places = targets.destinations(context, job, test.submission.project, on, job.cluster or cluster)
            submit_again(
                context,
                test.submission,
                places,
                lambda plan: self._agree(test.shape, plan, is_repeat=earlier is not None),
                identifier=test.job,
                given_secrets=secrets,
            )
        except FarcastError as error:
            wait = wait_after_refusal(earlier, job.retry.wait_for_capacity, time.time())
            if isinstance(error, NoCapacityError) and wait:
                self._change(lambda progress: replace(progress, capacity=progress.capacity | {test.job: wait}))
                self._set(number, reason=f"waiting for capacity: {error}")
            elif not context.jobs.launches(test.job):  # Otherwise its job has the error, and is judged like any other.
                self._set(
                    number, verdict="cancelled" if self._progress().cancel else "infrastructure", reason=str(error)
                )
        except BaseException:  # The user has declined a price, for example.
            self._set(number, verdict="cancelled", reason=None)
            raise

    def _agree(self, shape: str, plan: Plan, *, is_repeat: bool = False) -> bool:
        """Asks one question at a time. A later command asks none, and rents only what has been agreed to."""
        with self._asking:
            progress, price = self._progress(), plan.most_hourly
            if progress.cancel:
                raise InputError("never started")
            if price <= progress.agreed.get(shape, -1) and (is_repeat or self._owner is None):
                return True
            if self._owner is None:
                if self._plan.rents_unasked:
                    return True
                raise InputError("its machines had not been agreed to when the suite's command ended. Use `--failed`.")
            try:
                is_agreed = self._owner.yes(plan) if callable(self._owner.yes) else self._owner.yes
            except BaseException:
                self.cancel()  # So that the tests which wait for their turn to ask do not.
                raise
            if is_agreed and price > progress.agreed.get(shape, -1):
                self._change(lambda now: replace(now, agreed=now.agreed | {shape: price}))
            return is_agreed

    def _judge(self, number: int) -> None:
        context, test, report = self._context, self._plan.tests[number], self._progress().report
        try:
            finalize(context, test.job)
        except FarcastError as error:
            result = replace(report.tests[number], verdict="infrastructure", reason=str(error))
        else:
            record, folder = context.jobs.record(test.job), os.path.join(os.path.dirname(report.folder), test.job)
            entry = replace(test.entry, heartbeat_timeout=None, artifacts={}) if context.posting else test.entry
            result = judge(entry, report.tests[number], record, folder)
            result = replace(result, log_tail="" if result.verdict == "passed" else self._log_tail(record))

        def judged(progress: Progress) -> Progress:
            others = tuple(one for one in progress.provisional if one != number)
            provisional = (*others, number) if context.posting else others
            return replace(progress.with_test(number, result), provisional=provisional)

        self._change(judged)

    def _log_tail(self, record: JobRecord) -> str:
        """Returns the end of the log of the node on which the test went wrong."""
        tail = b""
        for event in logs.replay(self._context, record.launch, [record.blamed or 0], _LOG_TAIL):
            if isinstance(event, LogChunk):
                tail = (tail + event.data[-_LOG_TAIL:])[-_LOG_TAIL:]
        return tail.decode(errors="replace")

    def _leave(self, name: str) -> clusters.Steps:
        """A cluster that a test wants kept for a while is left to its idle timer, and the next run may find it."""
        context, slot = self._context, next(slot for slot in self._progress().slots if slot.cluster == name)
        job = next(test.submission.job for test in self._plan.tests if test.shape == slot.shape)
        stays = not slot.is_broken and (job.idle_timeout or job.on_idle != "down")
        try:
            cluster = context.clusters.get(name)
            if cluster and not stays and (job.teardown or not context.scheduler(cluster.target).cluster_is_free):
                yield from clusters.down(context, name, force=False)
        except FarcastError as error:
            context.warn(str(error))
        self._change(lambda progress: replace(progress, slots=tuple(one for one in progress.slots if one != slot)))

    def _finish(self) -> None:
        """The verdicts are in the store, so the suite ends even if its reports cannot be written."""
        report = self.report()
        texts = {os.path.join(report.folder, "report.json"): msgspec.json.format(msgspec.json.encode(report))}
        for path in filter(None, (os.path.join(report.folder, "junit.xml"), self._plan.junit)):
            texts[path] = report.junit().encode()
        try:
            ignored_folder(os.path.dirname(report.folder))
            for path, text in texts.items():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "wb") as file:
                    file.write(text)
        except OSError as error:
            self._context.warn(f"cannot write the reports of suite {self.id} to {error.filename}: {error.strerror}")
        self._context.groups.finish(self.id)

    def _progress(self) -> Progress:
        return msgspec.convert(self._context.groups.progress(self.id), Progress)

    def _set(self, number: int, **changes: object) -> None:
        self._change(lambda progress: progress.with_test(number, replace(progress.report.tests[number], **changes)))

    def _change(self, change: Callable[[Progress], Progress]) -> Progress:
        """Stores the changed progress, and keeps the trials that `farcast trials` lists in step with it."""
        groups = self._context.groups
        with self._context.database.transaction():
            after = change(before := self._progress())
            if after != before:
                groups.save_progress(self.id, after)
                pairs = enumerate(zip(before.report.tests, after.report.tests, strict=True))
                groups.save_trials(self.id, [_as_trial(number, new) for number, (old, new) in pairs if new != old])
        return after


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
