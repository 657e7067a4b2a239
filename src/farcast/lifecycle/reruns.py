"""Runs a job again with the files that it had: as it was, with other settings, or starting from its outputs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.lifecycle import packing, targets, validation
from farcast.lifecycle.actions.submit import submit_again, with_input
from farcast.lifecycle.context import CommandContext, Context
from farcast.lifecycle.environments import with_same_versions
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import InputError
from farcast.model.job import Input, Job, is_url
from farcast.model.submission import Continuation, Submission

if TYPE_CHECKING:
    from farcast.model.clouds import Consent


def earlier_job(context: NodeContext, job: str) -> Submission:
    """Returns what was submitted. Raises InputError if the job cannot run again by itself."""
    submission = context.jobs.submission(job)
    if submission.trial_worker:
        raise InputError(f"job {job} runs trials of a sweep. Use `farcast rerun {submission.group}`.")
    if submission.adopted:
        raise InputError(f"job {job} was sent by another client, which has its files. Use `farcast run` on yours.")
    if control := context.controllers.get(job):
        raise InputError(f"job {job} was a controller. Use `farcast rerun {control.work} --controller TARGET`.")
    if submission.joins:
        raise InputError(f"job {job} is one Ray worker of another. Run `farcast rerun {submission.joins.job}`.")
    return submission


def rerun(
    context: Context,
    job: str,
    changed: Job | None,
    secrets: Mapping[str, str],
    *,
    continuing: bool,
    interactive: bool,
    on: str | None,
    cluster: str | None,
    force_setup: bool,
    yes: "Consent",
) -> str:
    """`changed` is the job with its new settings, if it has any."""
    submission, launch = earlier_job(context, job), context.jobs.latest_launch(job)
    moves = changed is not None and (changed.target, changed.cluster) != (submission.job.target, submission.job.cluster)
    if on is None and cluster is None and not moves:
        known = context.clusters.get(launch.cluster)
        on, cluster = launch.target.name, launch.cluster if known and not known.implicit else None
    with context.snapshots.lock(shared=True):
        submission = with_same_versions(context, job, submission)
        if changed:
            submission = _repacked(context, submission, validation.completed(changed, on if moves else None), secrets)
            cluster = cluster or (changed.cluster if moves else None)
        if continuing:
            submission = _continuing(context, job, submission)
        clusters = targets.destinations(context, submission.job, submission.project, on, cluster)
        submission = with_input(
            replace(submission, force_setup=force_setup, group=None, step=None), interactive=interactive
        )
        return submit_again(context, submission, clusters, yes, given_secrets=secrets)


def _repacked(context: CommandContext, earlier: Submission, job: Job, secrets: Mapping[str, str]) -> Submission:
    """The packages keep their versions unless the job asks for others."""
    project = earlier.project if job.project == earlier.job.project else targets.project_of(job, earlier.origin)
    new = packing.pack(context, job, project, earlier.origin, force_setup=False, given_secrets=secrets, earlier=earlier)
    if all(getattr(job, key) == getattr(earlier.job, key) for key in ("python", "dependencies", "workdir", "image")):
        pins = earlier.environment.pins if earlier.environment else None
        new = replace(new, environment=new.environment and replace(new.environment, pins=pins))
    own = {key: snapshot for key, snapshot in earlier.parts.items() if not key}
    return replace(new, continues=earlier.continues, parts=new.parts | own)


def _continuing(context: NodeContext, job: str, submission: Submission) -> Submission:
    earlier, launch = context.jobs.submission(job).job, context.jobs.latest_launch(job)
    if dropped := [path for path in earlier.outputs if path not in submission.job.outputs]:
        context.warn(f"`{dropped[0]}` is no output of the new job, so it starts without what {job} left there.")
    paths, inputs = tuple(earlier.outputs), dict(submission.job.inputs)
    if not context.has_files(launch):  # What went to a bucket is only there by now.
        in_buckets = {path: output for path, output in earlier.outputs.items() if is_url(output.to)}
        paths = tuple("" if path in in_buckets else path for path in paths)
        for path, output in in_buckets.items():
            inputs[path] = Input(source=output.to, endpoint=output.endpoint, credentials=output.credentials)
    return replace(
        submission,
        job=replace(submission.job, inputs=inputs),
        inputs={path: one for path, one in submission.inputs.items() if not is_url(inputs[path].source)},
        continues=Continuation(job, paths),
        parts={key: snapshot for key, snapshot in submission.parts.items() if key},
    )
