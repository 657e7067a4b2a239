"""What a scheduler would be given for a job. Nothing is launched, and no connection is made."""

import os

from farcast.fleet import is_for_rent
from farcast.lifecycle import targets, validation
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import InputError
from farcast.model.job import Job


def render(context: NodeContext, job: Job, origin: str, *, on: str | None, cluster: str | None) -> str:
    job = validation.completed(job, on)
    project = targets.project_of(job, os.path.realpath(origin))
    refusals: list[str] = []
    for place in targets.destinations(context, job, project, on, cluster or job.cluster):
        if is_for_rent(place.target) and refusals:
            break
        scheduler = context.scheduler(place.target)
        try:
            text = scheduler.render(scheduler.fitted(job), place)
        except InputError as error:
            refusals.append(str(error))
            continue
        for warning in validation.unhonoured(job, scheduler):
            context.warn(warning)
        return text
    raise InputError("\n".join(refusals))
