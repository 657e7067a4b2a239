"""Settles now where a job will run and what it may cost, for work that is submitted later, with nobody to ask."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from farcast.lifecycle import targets, validation
from farcast.lifecycle.actions import placing
from farcast.lifecycle.context import Context
from farcast.model.clouds import Consent, Plan
from farcast.model.job import Job
from farcast.model.pipeline import step_part
from farcast.model.submission import Submission
from farcast.model.units import counted

_OF_THE_PLACE = (
    *("target", "login", "cluster", "nodes", "resources", "image", "shell", "ray", "volumes", "timeout"),
    *("slurm", "pbs", "kubernetes", "python", "dependencies", "batch_script"),
)


class Quote(NamedTuple):
    target: str
    budget: tuple[float, ...] | None
    """What the user has agreed to, as a `Budget` takes it. None if the job rents nothing."""


def shape_of(job: Job) -> msgspec.Raw:
    """Jobs with the same shape get the same quote."""
    return msgspec.Raw(msgspec.json.encode([getattr(job, key) for key in _OF_THE_PLACE]))


def quote(
    context: Context,
    submission: Submission,
    on: str | None,
    cluster: str | None,
    yes: Consent,
    secrets: Mapping[str, str],
    noun: str,
    names: Sequence[str],
    *,
    times: int = 1,
) -> Quote:
    """Starts and rents nothing. The question says that it is for the steps or tests with these `names`."""
    inputs = {path: given for path, given in submission.job.inputs.items() if not step_part(given.source)}
    submission = replace(submission, job=(job := replace(submission.job, inputs=inputs)))
    clusters = targets.destinations(context, job, submission.project, on, cluster)
    if isinstance(placed := placing.place_without_renting(context, job, clusters, ()), tuple):
        for warning in validation.unhonoured(job, context.scheduler(target := placed[0].target)):
            context.warn_once(warning)
        return Quote(target.name, None)
    agreed: list[float] = []
    whose = (
        f"the {noun} `{names[0]}`" if len(names) == 1 else f"each of {counted(len(names), noun)}: {', '.join(names)}"
    )

    def ask(plan: Plan) -> bool:
        plan = replace(plan, times=times, warnings=(*plan.warnings, f"this is for {whose[:300]}."))
        agreed.append(plan.most_hourly)
        return yes(plan) if callable(yes) else yes

    placing.rent(context, submission, clusters[-1], ask, placed, secrets, dry_run=True)
    return Quote(clusters[-1].target.name, tuple(agreed))
