"""Inputs that are parts of other jobs' sealed outputs: `job://ID/PATH`, and all of them for a job that continues one.

Once the other job has ended, a part is a snapshot whose contents stay where they are. A node that has that job's
folders copies them from there, also if the job was submitted earlier. Any other node gets what it lacks as an upload.
"""

import json
from collections.abc import Collection

from msgspec.structs import replace

from farcast.lifecycle import sealed
from farcast.lifecycle.context import Context
from farcast.model.errors import FarcastError, InputError, UnreachableError, suggest
from farcast.model.job import JOB_SCHEME, job_part
from farcast.model.launch import Launch, Snapshot
from farcast.model.submission import Submission
from farcast.runner.protocol import FORMAT, JOB_INPUTS
from farcast.runner.shared import parts

_MOST_NAMED = 5


def bound(context: Context, submission: Submission, awaited: Collection[str] = ()) -> Submission:
    """Names each other job by its id, and freezes the parts. Only the `awaited` jobs need not have ended yet."""
    inputs = dict(submission.job.inputs)
    for path, given in inputs.items():
        if (named := job_part(given.source)) and named[0] not in awaited and path not in submission.parts:
            inputs[path] = replace(given, source=_by_id(context, *named))
    submission = replace(submission, job=replace(submission.job, inputs=inputs))
    frozen = {
        key: _freeze(context, submission, key)
        for key, (job, _) in submission.sources.items()
        if job not in awaited and key not in submission.parts
    }
    return replace(submission, parts=submission.parts | frozen)


def for_nodes(context: Context, launch: Launch, submission: Submission) -> Submission:
    """Leaves out of the upload what the launch's nodes can copy by themselves, and gets ready to send the rest."""
    submission = _completed(context, launch.job, submission, {})
    _offer(context, submission)
    near = (key for key in submission.parts if _shares_files(context, launch, submission.sources[key][0]))
    return replace(submission, near=tuple(near))


def for_resending(context: Context, launch: Launch, ranks: Collection[int]) -> Submission:
    """Tells nodes that have asked which snapshot each part is, or why there is none."""
    problems: dict[str, str] = {}
    submission = _completed(context, launch.job, context.jobs.submission(launch.job), problems)
    _offer(context, submission)
    word = {key: {"snapshot": snapshot.id} for key, snapshot in submission.parts.items()}
    word |= {key: {"problem": problem} for key, problem in problems.items()}
    text = json.dumps({"format": FORMAT, "inputs": word})
    for rank in ranks:
        context.agent(context.route(launch, rank)).leave_word(folder=launch.folder(rank), name=JOB_INPUTS, text=text)
    return submission


def _completed(context: Context, job: str, submission: Submission, problems: dict[str, str]) -> Submission:
    """Freezes the parts of the jobs that have ended since this one was submitted."""
    frozen = {}
    for key, (source, _) in submission.sources.items():
        if key not in submission.parts and context.jobs.launches(source) and not context.jobs.get(source).active:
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


def _by_id(context: Context, reference: str, path: str) -> str:
    """A sweep's path starts with the number of a trial, and is found with the job that ran it."""
    group = context.groups.find(reference) if reference != "last" else None
    if group and group.kind == "sweep" and reference in (group.id, group.name):
        number = path.partition("/")[0]
        job = next((one.job for one in context.groups.trials(group.id) if str(one.number) == number), None)
        if job is None:
            raise InputError(f"{reference} is a sweep. Name a trial that has run: `{JOB_SCHEME}{reference}/0/PATH`.")
    else:
        job = context.jobs.find(reference).id
    return f"{JOB_SCHEME}{job}/{path}".rstrip("/")


def _freeze(context: Context, submission: Submission, key: str) -> Snapshot:
    job, path = submission.sources[key]
    if (status := context.jobs.get(job)).active:
        from farcast.lifecycle.observing import report

        launch = context.jobs.launches(job)[-1]
        report(context, launch, context.scheduler(launch.target).observe([launch], seconds=None, may_prompt=True)[0])
        if (status := context.jobs.get(job)).active:
            raise InputError(f"job {job} is {status.state}, and has outputs once it ends. Run `farcast wait {job}`.")
    outputs = sealed.read(context, job)
    earlier = submission.continues.paths if submission.continues else ()
    if path is None:
        part = outputs.everything([0, *(number for number, one in enumerate(earlier, 1) if one)])
    else:
        part = outputs.part(path, submission.job.inputs[key].filters)
    if not (part or (path is None and "" in earlier)):
        raise InputError(f"job {job} has left {_nothing_at(path, outputs.names())}")
    return context.snapshots.add(f"{JOB_SCHEME}{job}/{path or ''}", parts.manifest_of(part), parts.links_of(part))


def _nothing_at(path: str | None, names: list[str]) -> str:
    if not names:
        return "no outputs. `farcast cp` takes other files from its workspace."
    tops = list(dict.fromkeys(name.partition("/")[0] for name in names))
    has = f" It has {', '.join(f'`{top}`' for top in tops[:_MOST_NAMED])}{' and more' * (len(tops) > _MOST_NAMED)}."
    if not path:
        return f"nothing in its FARCAST_OUTPUT_DIR.{has} Add one of those to the input."
    return f"no `{path}`.{suggest(path, [*tops, *names[:1000]]) or has}"


def _offer(context: Context, submission: Submission) -> None:
    for key, snapshot in submission.parts.items():
        job = submission.sources[key][0]
        context.snapshots.offer(
            snapshot,
            lambda wanted, job=job: sealed.Contents(context, job, sealed.read(context, job)).paths(wanted),  # type: ignore[misc]
        )


def _shares_files(context: Context, launch: Launch, job: str) -> bool:
    """Whether each node of the launch sees all folders of the other job."""
    earlier = context.jobs.launches(job)[-1:]
    if not earlier or not context.has_files(other := earlier[0]):
        return False
    if context.scheduler(launch.target).files_outlast_nodes:
        return other.target == launch.target
    return len({route for one in (launch, other) for route in context.scheduler(one.target).ranks_by_route(one)}) == 1
