"""What is due in a suite follows from its stored plan, its progress and its jobs alone."""

from msgspec.structs import replace

from farcast.model import reports
from farcast.model.job import Job
from farcast.model.launch import Launch, Target
from farcast.model.record import JobRecord
from farcast.model.submission import Submission
from farcast.model.suite import SuiteEntry
from farcast.workloads.suites.plan import PlannedTest, Progress, SuitePlan, due, schedule


def begun(shapes, parallel):
    """Returns the plan of one test for each letter, and its first progress. Test N has the job `N`."""
    submission = Submission(job=Job(run="true"), project="p", origin="/")
    tests = [PlannedTest(job=str(n), submission=submission, entry=SuiteEntry(), shape=s) for n, s in enumerate(shapes)]
    results = tuple(reports.TestResult(name=test.job) for test in tests)
    report = reports.SuiteReport(id="s", file="tests.yaml", smoke=False, folder="/", tests=results)
    plan = SuitePlan(tests=tuple(tests), snapshots=(), parallel=parallel)
    return plan, schedule(plan, Progress(report=report), {})


def judged(progress, number, verdict):
    return progress.with_test(number, replace(progress.report.tests[number], verdict=verdict))


def job(name, state):
    launch = Launch(job=name, attempt=1, target=Target("t", "ssh"), cluster="c", seats=(), priority=0, token="")
    return {name: JobRecord(id=name, project="p", created=0, target="t", launch=launch, state=state)}


def steps(plan, progress, jobs):
    return due(plan, schedule(plan, progress, jobs), jobs, 0)


def test_slots_go_to_different_clusters_first_and_then_to_copies():
    assert steps(*begun("aab", 2), {}) == [("submit", 0, "p-a-1"), ("submit", 2, "p-b-1")]
    assert steps(*begun("aab", 9), {})[2:] == [("submit", 1, "p-a-2")]


def test_a_test_is_submitted_until_it_has_a_job_and_judged_once_that_has_ended():
    plan, progress = begun("a", 1)
    assert steps(plan, progress, {}) == [("submit", 0, "p-a-1")]
    assert steps(plan, progress, job("0", "running")) == []
    assert steps(plan, progress, job("0", "failed")) == [("judge", 0, "p-a-1")]


def test_a_cluster_goes_on_with_a_test_that_fits_it_unless_it_is_broken():
    plan, progress = begun("aba", 1)
    assert steps(plan, judged(progress, 0, "failed"), {}) == [("submit", 2, "p-a-1")]
    assert steps(plan, judged(progress, 0, "infrastructure"), {}) == [("leave", -1, "p-a-1")]


def test_a_cancel_stops_the_running_test_and_drops_the_waiting_one():
    plan, progress = begun("aa", 1)
    progress = schedule(plan, replace(progress, cancel=True), job("0", "running"))
    assert [test.verdict for test in progress.report.tests] == ["running", "cancelled"]
    assert due(plan, progress, job("0", "running"), 0) == [("cancel", 0, "p-a-1")]


def test_the_report_is_due_only_when_the_last_cluster_has_been_given_back():
    plan, progress = begun("a", 1)
    progress = schedule(plan, judged(progress, 0, "passed"), {})
    assert due(plan, progress, {}, 0) == [("leave", -1, "p-a-1")]
    assert steps(plan, replace(progress, slots=()), {}) == [("report", -1, "")]
