"""Starts a pipeline, or a job that is to run after others."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from farcast.api import sweeps
from farcast.api.sources import read_any
from farcast.formats.files import read_job_data
from farcast.formats.sweeps import sweep_overrides
from farcast.lifecycle.context import Context
from farcast.model.errors import InputError
from farcast.model.groups import Group
from farcast.model.job import Job, long_form
from farcast.model.pipeline import Pipeline, PipelineStep
from farcast.workloads.pipelines import freezing

if TYPE_CHECKING:
    from farcast.api.client import Source


def read_pipeline(
    source: "Source", overrides: Sequence[str], command: Sequence[str] | None, format: str | None, context: Context
) -> tuple[Pipeline, str, Mapping[str, str]]:
    """A file with one job is a pipeline of one step. Also returns its folder, and the secrets that it spelled out."""
    reading, origin = read_any(source, overrides, command, format, context)
    if reading.pipeline:
        return reading.pipeline, origin, reading.secret_values
    job = reading.jobs[0]
    swept = dict([reading.array.override.split("=", 1)]) if reading.array else {}
    step = PipelineStep(
        name=re.sub(r"[^\w.-]+", "-", str(job.name)).strip(".-") or "job",
        job=job,
        sweep={key: (values,) for key, values in swept.items()},
        parallel=reading.array.parallel if reading.array else None,
        places=reading.places,
    )
    return Pipeline(name=str(job.name), steps=(step,), file=reading.file), origin, reading.secret_values


def begin(context: Context, pipeline: Pipeline, origin: str, options: freezing.Options) -> Group:
    swept = {step.name: _sweep_of(step, pipeline, origin) for step in pipeline.steps if step.sweep}
    return freezing.begin(context, pipeline, swept, origin, options)


def _sweep_of(step: PipelineStep, pipeline: Pipeline, origin: str) -> freezing.Sweep:
    def job_with(overrides: Sequence[str]) -> Job:
        reading = read_job_data(long_form(step.job), origin, overrides, is_step=True)
        if reading.errors:
            raise InputError(f"{pipeline.file}:{step.line}: `sweep` of `{step.name}`: {reading.errors[0].message}")
        return reading.jobs[0]

    axes, batches = sweeps.batches_of(job_with, sweep_overrides(step.sweep))
    return sweeps.request_for(axes, batches, origin, parallel=step.parallel, metric=None, maximize=False), batches
