"""Begins a suite: checks its tests, freezes their files, and stores the plan."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from farcast.lifecycle import packing, summaries, targets, validation
from farcast.lifecycle.actions.submit import new_id
from farcast.lifecycle.context import CommandContext, Context
from farcast.model.clouds import Consent
from farcast.model.errors import InputError
from farcast.model.groups import Axis, Group
from farcast.model.reports import SuiteReport, TestResult
from farcast.model.submission import OUTPUTS_FOLDER
from farcast.store.store import Store
from farcast.workloads.suites.cases import Case
from farcast.workloads.suites.plan import PlannedTest, Progress, SuitePlan
from farcast.workloads.suites.steps import OWNER, Owner, Suite


def failed_last_time(store: Store, file: str) -> set[str]:
    """Returns the names of the tests that did not pass in the latest run of this file, or that it never got to."""
    folder, name = os.path.split(os.path.realpath(file))
    for group in store.groups.newest():
        if (group.kind, group.origin, group.name) == ("suite", folder, name):
            return {trial.name for trial in summaries.trials_of(store, group) if trial.state != "succeeded"}
    raise InputError(f"{file} has not been run, so no test of it has failed. Leave out `--failed`.")


@contextlib.contextmanager
def begin(
    context: Context,
    file: str,
    cases: Sequence[Case],
    *,
    on: str | None,
    smoke: bool,
    parallel: int,
    secrets: Mapping[str, str],
    yes: Consent,
    rents_unasked: bool,
    junit: str | None,
) -> Iterator[Suite]:
    """Other commands leave the suite alone within this block. What is wrong with any test is raised before it."""
    (origin, name), identifier = os.path.split(os.path.realpath(file)), new_id()
    results = (TestResult(name=c.name, group=c.entry.group, about=c.entry.about, stable=c.entry.stable) for c in cases)
    folder = os.path.join(origin, OUTPUTS_FOLDER, identifier)
    report = SuiteReport(id=identifier, file=file, smoke=smoke, folder=folder, tests=tuple(results))
    with contextlib.ExitStack() as owning:
        with context.snapshots.lock(shared=True):
            tests = tuple(_frozen(context, case, identifier, origin, on, secrets) for case in cases)
            snapshots = tuple(dict.fromkeys(one for test in tests for one in test.submission.snapshots))
            group = Group(
                id=identifier,
                kind="suite",
                name=name,
                project=tests[0].submission.project,
                target=on or cases[0].job.target or "any",
                created=time.time(),
                size=len(cases),
                origin=origin,
                axes=(Axis(("test",), tuple((case.name,) for case in cases)),),
                parallel=parallel,
            )
            plan = SuitePlan(
                tests=tests, snapshots=snapshots, on=on, parallel=parallel, rents_unasked=rents_unasked, junit=junit
            )
            owning.enter_context(context.job_lock(identifier, OWNER))
            context.groups.add(group, plan, Progress(report=report))
        yield Suite(context, identifier, Owner(secrets, yes))


def _frozen(
    context: CommandContext, case: Case, suite: str, origin: str, on: str | None, secrets: Mapping[str, str]
) -> PlannedTest:
    validation.secret_values(context, case.job, secrets)
    if chosen := on or case.job.target:
        targets.Targets(context).get(chosen, case.job)
    project = targets.project_of(case.job, origin)
    packed = packing.pack(context, case.job, project, origin, force_setup=False, given_secrets=secrets)
    return PlannedTest(job=new_id(), submission=replace(packed, group=suite), entry=case.entry, shape=case.shape)
