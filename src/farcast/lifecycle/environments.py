"""A job's Python environment on the client: checking it before money is spent, and repeating it."""

import os
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from farcast.lifecycle.context import CommandContext
from farcast.lifecycle.journals.history import history
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.validation import secret_values
from farcast.model.errors import InputError
from farcast.model.submission import Submission

_CHECK_TIMEOUT = 60


def check_before_renting(context: CommandContext, submission: Submission, given_secrets: Mapping[str, str]) -> None:
    """Raises InputError if the dependencies cannot be solved. An image's own packages could satisfy them."""
    job, environment = submission.job, submission.environment
    if environment is None or job.image or not (environment.requirements or environment.mentions or environment.conda):
        return
    from farcast.transport.agent import AgentSession
    from farcast.transport.local import LocalRoute

    route = LocalRoute(os.path.join(context.home.path, "node"), "this machine")
    with context.sessions.borrow(route) as session:
        problem = AgentSession(session, timeout=_CHECK_TIMEOUT).check_environment(
            environment=msgspec.to_builtins(environment),
            env=job.env,
            secrets=secret_values(context, job, given_secrets),
            arch="aarch64" if job.resources.arch == "arm" else "x86_64",
        )
    if problem and environment.declared:
        raise InputError(f"{problem}. Change that, and run it again. Nothing was rented.")
    if problem:
        context.warn(f"{problem}. The job's own script will try to install it.")


def with_same_versions(context: NodeContext, job: str, submission: Submission) -> Submission:
    """Returns the submission with the versions that `job` ran with, if it got far enough to record them."""
    if submission.environment is None:
        return submission
    past = history(context, job, refresh=True)
    if past.versions is None and past.problems:
        context.warn(f"the versions that job {job} ran with cannot be read, so this one may get others.")
    pins = past.versions or submission.environment.pins
    return replace(submission, environment=replace(submission.environment, pins=pins))
