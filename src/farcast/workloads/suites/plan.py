"""A suite's stored plan and progress, and the pure functions that say what is due next."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from farcast.model.clouds import CapacityWait
from farcast.model.launch import Snapshot
from farcast.model.record import JobRecord
from farcast.model.reports import SuiteReport, TestResult
from farcast.model.submission import Submission
from farcast.model.suite import SuiteEntry

FORMAT = 1


class PlannedTest(Struct, frozen=True, kw_only=True):
    job: str
    """The id of its job is chosen first, so that no two commands can both run it."""
    submission: Submission
    entry: SuiteEntry
    """The rules by which it is judged."""
    shape: str
    """Tests with the same shape can share a cluster."""


class SuitePlan(Struct, frozen=True, kw_only=True):
    """Everything that a later command needs to run the suite, except secrets. It never changes."""

    format: int = FORMAT
    tests: tuple[PlannedTest, ...]
    snapshots: tuple[Snapshot, ...]
    """The tests' frozen files, which `gc` keeps."""
    on: str | None = None
    parallel: int = 1
    rents_unasked: bool = False
    """The user has agreed to whatever its tests need to rent."""
    junit: str | None = None
    """The absolute path of one more copy of the JUnit report."""


class Slot(Struct, frozen=True, kw_only=True):
    """One of the `parallel` places for a test. It keeps its cluster for as long as there are tests that fit it."""

    cluster: str
    shape: str
    test: int | None
    """The number of the test that it runs. Without one, its cluster is being given back."""
    is_broken: bool = False


class Progress(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    report: SuiteReport
    slots: tuple[Slot, ...] = ()
    agreed: dict[str, float] = {}
    """For each shape, the highest price an hour that the user has agreed to."""
    targets: dict[str, str] = {}
    """For each shape, the target that was chosen for it before a controller took over."""
    provisional: tuple[int, ...] = ()
    """The tests that a controller has judged without their outputs. The client judges them again."""
    capacity: dict[str, CapacityWait] = {}
    """The tests that the clouds have had no machines for, by the ids of their jobs."""
    cancel: bool = False

    def with_test(self, number: int, test: TestResult) -> "Progress":
        tests = (*self.report.tests[:number], test, *self.report.tests[number + 1 :])
        return replace(self, report=replace(self.report, tests=tests))


class Step(NamedTuple):
    kind: Literal["submit", "cancel", "judge", "leave", "report"]
    test: int = -1
    cluster: str = ""

    @property
    def key(self) -> "Step":
        return self


def schedule(plan: SuitePlan, progress: Progress, jobs: Mapping[str, JobRecord]) -> Progress:
    """Moves judged tests out of their slots and waiting tests in, and notes the jobs that have been recorded."""
    tests = list(progress.report.tests)
    cancel = progress.cancel or any(test.verdict == "cancelled" for test in tests)
    waiting = [number for number, test in enumerate(tests) if test.verdict == "waiting"]
    while cancel and waiting:
        number = waiting.pop()
        tests[number] = replace(tests[number], verdict="cancelled", reason="never started")

    def begin(number: int) -> int:
        waiting.remove(number)
        tests[number] = replace(tests[number], verdict="running", reason="submitting")
        return number

    slots = []
    for slot in progress.slots:
        if slot.test is not None and (verdict := tests[slot.test].verdict) != "running":
            is_broken = verdict == "infrastructure"
            alike = [number for number in waiting if plan.tests[number].shape == slot.shape and not is_broken]
            slot = replace(slot, test=begin(alike[0]) if alike else None, is_broken=is_broken)
        elif slot.test is not None and not tests[slot.test].job and (job := jobs.get(plan.tests[slot.test].job)):
            known = {"job": job.id, "cluster": job.launch.cluster, "started": job.created}
            tests[slot.test] = replace(tests[slot.test], reason="starting", **known)
        slots.append(slot)

    # A free slot goes to the first test whose shape the fewest slots have.
    while waiting and len(slots) < plan.parallel:
        shapes, taken = Counter(slot.shape for slot in slots), {slot.cluster for slot in slots}
        test = plan.tests[number := min(waiting, key=lambda number: shapes[plan.tests[number].shape])]
        names = (f"{test.submission.project}-{test.shape}-{copy}" for copy in itertools.count(1))
        slots.append(Slot(cluster=next(n for n in names if n not in taken), shape=test.shape, test=begin(number)))
    return replace(progress, report=replace(progress.report, tests=tuple(tests)), slots=tuple(slots), cancel=cancel)


def due(plan: SuitePlan, progress: Progress, jobs: Mapping[str, JobRecord], now: float) -> list[Step]:
    """Returns the steps that follow from a progress that has been through `schedule`."""
    steps = []
    for slot in progress.slots:
        if slot.test is None:
            steps.append(Step("leave", cluster=slot.cluster))
        elif (job := jobs.get(plan.tests[slot.test].job)) is None:
            wait = progress.capacity.get(plan.tests[slot.test].job)
            if progress.cancel or wait is None or wait.due <= now:
                steps.append(Step("submit", slot.test, slot.cluster))
        elif not job.active:
            steps.append(Step("judge", slot.test, slot.cluster))
        elif progress.cancel and not job.cancel:
            steps.append(Step("cancel", slot.test, slot.cluster))
    if progress.slots:
        return steps
    return [Step("judge", number) for number in progress.provisional[:1]] or [Step("report")]
