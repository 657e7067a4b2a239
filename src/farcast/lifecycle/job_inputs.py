"""Inputs that are parts of other jobs' sealed outputs: `job://ID/PATH`, and all of them for a job that continues one.

Once the other job has ended, a part is a snapshot whose contents stay where they are. A node that has that job's
folders copies them from there, also if the job was submitted earlier. Any other node gets what it lacks as an upload.
"""

import functools
import json
from collections.abc import Collection

from msgspec.structs import replace

from farcast.lifecycle import sealed
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InputError, UnreachableError, suggest
from farcast.model.job import JOB_SCHEME, job_part
from farcast.model.launch import Launch, Snapshot
from farcast.model.submission import Submission
from farcast.model.units import abridged
from farcast.runner.protocol import FORMAT, JOB_INPUTS
from farcast.runner.shared import parts

_MOST_NAMED = 5


def bound(context: NodeContext, submission: Submission, awaited: Collection[str] = ()) -> Submission:
    """Names each other job by its id, and freezes the parts. Only the `awaited` jobs need not have ended yet."""
    inputs = dict(submission.job.inputs)
    for path, given in inputs.items():
        if (named := job_part(given.source)) and named[0] not in awaited and path not in submission.parts:
            inputs[path] = replace(given, source=_by_id(context, *named))
    submission = replace(submission, job=replace(submission.job, inputs=inputs))
    sweeps = (source for source, _ in submission.sources.values() if context.groups.get(source))
    workers = {sweep: tuple(job.id for job in context.jobs.of_group(sweep)) for sweep in sweeps}
    submission = replace(submission, workers=workers | submission.workers)
    frozen = {
        key: _freeze(context, submission, key)
        for key, (job, _) in submission.sources.items()
        if job not in awaited and key not in submission.parts
    }
    return replace(submission, parts=submission.parts | frozen)


def for_nodes(context: NodeContext, launch: Launch, submission: Submission) -> Submission:
    """Leaves out of the upload what the launch's nodes can copy by themselves, and gets ready to send the rest."""
    submission = _completed(context, launch.job, submission, {})
    offer(context, submission)
    jobs = {key: submission.jobs_of(submission.sources[key][0]) for key in submission.parts}
    near = (key for key, own in jobs.items() if all(_shares_files(context, launch, job) for job in own))
    return replace(submission, near=tuple(near))


def for_resending(context: NodeContext, launch: Launch, ranks: Collection[int]) -> Submission:
    """Tells nodes that have asked which snapshot each part is, or why there is none."""
    problems: dict[str, str] = {}
    submission = _completed(context, launch.job, context.jobs.submission(launch.job), problems)
    offer(context, submission)
    inputs = {key: {"snapshot": snapshot.id} for key, snapshot in submission.parts.items()}
    inputs |= {key: {"problem": problem} for key, problem in problems.items()}
    text = json.dumps({"format": FORMAT, "inputs": inputs})
    for rank in ranks:
        context.agent(context.route(launch, rank)).write_job_file(
            folder=launch.folder(rank), name=JOB_INPUTS, text=text
        )
    return submission


def _completed(context: NodeContext, job: str, submission: Submission, problems: dict[str, str]) -> Submission:
    """Freezes the parts of the jobs that have ended since this one was submitted."""
    frozen = {}
    for key, (source, _) in submission.sources.items():
        records = context.jobs.records(submission.jobs_of(source)) if key not in submission.parts else ()
        if records and not any(record.active and not record.parent for record in records):
            try:
                frozen[key] = _freeze(context, submission, key)
            except UnreachableError as error:
                context.warn_once(f"job {job} waits for the outputs of {source}: {error}")
            except FarcastError as error:
                problems[key] = str(error).rstrip(".")
    if frozen:
        submission = replace(submission, parts=submission.parts | frozen)
        context.jobs.save_submission(job, replace(context.jobs.submission(job), parts=submission.parts))
    return submission


def _by_id(context: NodeContext, reference: str, path: str) -> str:
    """A pipeline's path starts with the name of a step. A sweep's may start with the number of a trial."""
    group = context.groups.find(reference) if reference != "last" else None
    if group and group.kind == "pipeline" and reference in (group.id, group.name):
        name, _, path = path.partition("/")
        steps = {step.name: step.job for step in context.groups.trials(group.id) if step.job}
        if name not in steps:
            example = f"{JOB_SCHEME}{reference}/{next(reversed(steps), 'STEP')}/PATH"
            raise InputError(f"{reference} is a pipeline. Name a step that has run: `{example}`.")
        return _by_id(context, steps[name], path)
    job: str | None
    if group and group.kind == "sweep" and reference in (group.id, group.name):
        number, job = path.partition("/")[0], group.id
        if number.isdigit():
            job = next((one.job for one in context.groups.trials(group.id) if str(one.number) == number), None)
        if job is None:
            raise InputError(f"{reference} is a sweep. Name a trial that has run: `{JOB_SCHEME}{reference}/0/PATH`.")
    else:
        job = context.jobs.find(reference).id
    return f"{JOB_SCHEME}{job}/{path}".rstrip("/")


def _freeze(context: NodeContext, submission: Submission, key: str) -> Snapshot:
    job, path = submission.sources[key]
    for one in submission.jobs_of(job):
        _require_ended(context, one)
    outputs = sealed.read(context, *submission.jobs_of(job))
    earlier = submission.continues.paths if submission.continues else ()
    if path is None:
        part = outputs.everything([0, *(number for number, one in enumerate(earlier, 1) if one)])
    else:
        part = outputs.part(path, submission.job.inputs[key].filters)
    may_be_empty = "" in earlier if path is None else submission.step and not path
    if not (part or may_be_empty):
        raise InputError(f"job {job} has left {_nothing_at(path, outputs.names())}")
    return context.snapshots.add(f"{JOB_SCHEME}{job}/{path or ''}", parts.manifest_of(part), parts.links_of(part))


def _require_ended(context: NodeContext, job: str) -> None:
    if context.jobs.get(job).active:
        from farcast.lifecycle.observing import report

        launch = context.jobs.latest_launch(job)
        report(context, launch, context.observe(launch, may_prompt=True))
        if (status := context.jobs.get(job)).active:
            raise InputError(f"job {job} is {status.state}, and has outputs once it ends. Run `farcast wait {job}`.")


def _nothing_at(path: str | None, names: list[str]) -> str:
    if not names:
        return "no outputs. `farcast cp` takes other files from its workspace."
    tops = list(dict.fromkeys(name.partition("/")[0] for name in names))
    has = f" It has {abridged([f'`{top}`' for top in tops], _MOST_NAMED)}."
    if not path:
        return f"nothing in its FARCAST_OUTPUT_DIR.{has} Add one of those to the input."
    return f"no `{path}`.{suggest(path, [*tops, *names[:1000]]) or has}"


def offer(context: NodeContext, submission: Submission) -> None:
    """Gets ready to send the contents of its parts, which stay with the other jobs until a node lacks them."""
    for key, snapshot in submission.parts.items():
        jobs = submission.jobs_of(submission.sources[key][0])
        context.snapshots.offer(snapshot, functools.partial(sealed.paths, context, jobs))


def _shares_files(context: NodeContext, launch: Launch, job: str) -> bool:
    """Whether each node of the launch sees all folders of the other job."""
    earlier = context.jobs.launches(job)
    if not earlier or not context.has_files(other := earlier[-1]):
        return False
    if earlier[1:] and context.jobs.submission(job).trial_worker:  # Its earlier launches have trials too.
        return False
    if context.scheduler(launch.target).files_outlast_nodes:
        return other.target == launch.target
    return len({route for one in (launch, other) for route in context.ranks_by_route(one)}) == 1
