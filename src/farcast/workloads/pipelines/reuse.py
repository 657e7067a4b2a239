"""Decides which steps need not run, because an earlier success had the same files, settings and inputs."""

import fnmatch
import os
import posixpath
from collections.abc import Collection, Sequence

import msgspec
from msgspec.structs import replace

from farcast.lifecycle import sealed
from farcast.lifecycle.context import Context
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.reconcile import reconcile
from farcast.model.errors import FarcastError, InputError
from farcast.model.job import is_url, job_part
from farcast.model.pipeline import PipelineStep, step_part
from farcast.model.submission import Submission
from farcast.runner.protocol.manifest import digest_of
from farcast.workloads.pipelines.works import Works


def fingerprint(context: NodeContext, step: PipelineStep, submissions: Sequence[Submission], place: str) -> str | None:
    """Returns None for a step that is never reused. `place` is where its file has it."""
    if step.reuse is None:
        return None
    sources = (given.source for submission in submissions for given in submission.job.inputs.values())
    if any(is_url(source) and not (job_part(source) or step_part(source)) for source in sources):
        context.warn(f"{place}: the step `{step.name}` always runs: an input from a URL may have changed unseen.")
        return None
    parts: list[object] = []
    for submission in submissions:
        manifest = (context.snapshots.manifest(submission.code.id) if submission.code else None) or {}
        files = sorted({path for pattern in step.reuse for path in _named(manifest, pattern, step, place)})
        inputs = {path: snapshot.id for path, snapshot in submission.inputs.items()}
        # A sweep's table of trials is a temporary file, and counts by its content like any input.
        local = {path: replace(given, source="") for path, given in submission.job.inputs.items() if path in inputs}
        job = replace(submission.job, notify=None, priority=None, inputs=submission.job.inputs | local)
        parts += [submission.project, job, submission.environment, submission.setup_key, inputs]
        parts += [(path, manifest[path]) for path in files]
    return digest_of(msgspec.msgpack.encode(parts))


def key_of(fingerprint: str | None, needs: Sequence[str | None]) -> str | None:
    """`needs` are the jobs and sweeps whose results the step builds on."""
    return fingerprint and digest_of(" ".join([fingerprint, *map(str, needs)]).encode())


def earlier_result(context: Context, name: str, key: str) -> str | None:
    """Returns the latest job or sweep with this key that has succeeded, and whose outputs are whole."""
    for job in context.jobs.named_with(name, key):
        submission = context.jobs.submission(job)
        if submission.step and submission.step.key == key:
            work = (submission.trial_worker and submission.group) or job
            if is_usable(context, work):
                return work
    return None


def is_usable(context: Context, work: str) -> bool:
    """Returns whether the job or sweep has succeeded, and every file that it left can still be had."""
    reconcile(context, [record.id for record in context.jobs.of_work(work) if record.active], quick=True)
    if (found := Works(context).of([work]).get(work)) is None or found.state != "succeeded":
        return False
    try:
        return all(sealed.is_whole(context, job.id) for job in found.jobs)
    except FarcastError:
        return False


def _named(manifest: Collection[bytes], pattern: str, step: PipelineStep, place: str) -> list[bytes]:
    """A pattern names files, or folders with all that is in them."""
    plain = os.fsencode(posixpath.normpath(pattern))
    if plain == b".":
        return list(manifest)
    found = [plain] if plain in manifest else fnmatch.filter(manifest, plain) + fnmatch.filter(manifest, plain + b"/*")
    if not found:
        raise InputError(
            f"{place}: `{pattern}` in `reuse` of the step `{step.name}` matches no file that is sent with it. "
            "Fix the path, which starts from the workdir."
        )
    return found
