"""What is due in a pipeline follows from its plan and its jobs alone, in whatever order their ends become known."""

import itertools

import pytest

from farcast.model.groups import Trial
from farcast.model.launch import Launch, Target
from farcast.model.record import JobRecord
from farcast.model.submission import Need
from farcast.workloads.pipelines.plan import PipelinePlan, PlannedStep, Work, due, review, unsubmitted

CHAIN = PipelinePlan(
    steps=tuple(PlannedStep(name=name, needs=(n - 1,) if n else (), works=(), on="t") for n, name in enumerate("abc")),
    snapshots=(),
    token="",
)


def known(*codes):
    """Returns the rows and works of the chain. Each of its first steps has a job that is `queued`, or has ended so."""
    works, needs = {}, ()
    for name, code in zip("abc", codes, strict=False):
        is_over = code != "queued"
        state = {"failure": "failed", "not_submitted": "failed"}.get(code, code)
        launch = Launch(
            job=name, attempt=1, target=Target("t", "pbs"), cluster="c", seats=(), priority=0, token="", submitted=True
        )
        job = JobRecord(
            id=name,
            project="p",
            created=0,
            target="t",
            launch=launch,
            state=state,
            code=code if is_over else None,
            started=1 if code in ("succeeded", "failure") else None,
        )
        works[name] = Work(id=name, name=name, state=state, reason=None, jobs=(job,), needs=needs)
        needs = (Need(id=name, name=name, launches=works[name].launches),)
    rows = [Trial(number=number, name=name, job=name) for number, name in enumerate("abc")]
    return review(CHAIN, rows, works, cancel=False), works


def left_to_a_command(*codes):
    return "".join(row.name for row in unsubmitted(CHAIN, *known(*codes)))


@pytest.mark.parametrize(
    "seen", list(itertools.product(("queued", "failure"), ("queued", "skipped"), ("queued", "skipped")))
)
def test_steps_that_their_nodes_have_skipped_need_no_command_whichever_end_is_known_first(seen):
    assert left_to_a_command(*seen) == ""


def test_a_step_after_one_that_its_nodes_have_skipped_needs_no_command():
    assert left_to_a_command("queued", "skipped") == ""


def test_a_step_that_has_no_job_or_that_its_target_has_refused_needs_a_command():
    assert left_to_a_command("queued") == "bc"
    assert left_to_a_command("queued", "not_submitted") == "bc"
    assert left_to_a_command("succeeded", "queued") == "c"


def test_a_submission_counts_as_new_once_a_need_has_ended():
    """The loop repeats an action only if it has changed, and the first try may have come as the need was ending."""
    before, after = (due(CHAIN, *known("succeeded", code), lambda *_: True)[0] for code in ("queued", "succeeded"))
    assert (before.key, before.subjects) == (after.key, after.subjects) == (("submit", "t"), (2,))
    assert before != after
