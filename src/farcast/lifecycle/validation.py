"""What a job asks for that cannot be had: refused before anything starts, or named in a warning."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.lifecycle.context import CommandContext, HomeContext
from farcast.model.errors import InputError
from farcast.model.job import Job, is_url
from farcast.model.resources import Resources
from farcast.model.transfers import is_web, remote_transfers
from farcast.runner.protocol import MANDATE, PRIVATE
from farcast.schedulers import launchers
from farcast.schedulers.capabilities import WithMixedMachines

if TYPE_CHECKING:
    from farcast.schedulers.base import Scheduler

_EVERYWHERE = frozenset(
    {"name", "project", "target", "cluster", "workdir", "nodes", "resources", "resources.clouds", "env", "node_env"}
    | {"secrets", "inputs", "outputs", "setup", "setup_mode", "setup_timeout", "prepare", "prepare_timeout", "run"}
    | {"run_on", "teardown", "shell", "timeout", "grace", "retry", "image", "notify", "ray", "test"}
    | {"python", "dependencies", "ports", "batch_script", "stall_timeout", "min_gpu_utilization"}
)
"""Keys that the lifecycle and the runner honour whatever the scheduler."""
_DEFAULT = Job(run="true")


def completed(job: Job, on: str | None, *, of_sweep: HomeContext | None = None) -> Job:
    """With what follows from its other keys and from `--on`. Raises InputError if they contradict each other."""
    if on and on != job.target:
        job = replace(job, target=None, login=None)
    if job.ray is None:
        return job
    from farcast.lifecycle.ray import checks

    return checks.for_trials(job, of_sweep.warn) if of_sweep else checks.completed(job)


def unhonoured(job: Job, scheduler: "Scheduler") -> list[str]:
    """Warnings for the settings that have no effect on this target."""
    target, honours = scheduler.target, scheduler.honours
    changed = [name for name in Job.__struct_fields__ if getattr(job, name) != getattr(_DEFAULT, name)]
    changed += [
        f"resources.{name}"
        for name in Resources.__struct_fields__
        if getattr(job.resources, name) != getattr(_DEFAULT.resources, name)
    ]
    of_ray = []
    if job.ray:
        from farcast.lifecycle.ray import checks
        from farcast.model.layout import differences

        roles = (job.ray.head, *job.ray.workers)
        changed += sorted({f"resources.{name}" for role in roles for name in differences(role.resources)} - {*changed})
        of_ray = checks.warnings(job, target, mixes_machines=isinstance(scheduler, WithMixedMachines))
    honours |= {"setup_as_root"} if job.image else set()
    honours |= {job.batch_script} if job.batch_script else set()  # Its own warnings are more exact.
    unused = [f"`{key}`" for key in changed if key not in _EVERYWHERE and key not in honours]
    warnings = [
        f"the input `{path}` is copied: only a bucket can be streamed."
        for path, given in job.inputs.items()
        if given.mode == "stream" and (is_web(given.source) or not is_url(given.source))
    ]
    warnings += [
        f"`filters` of the input `{path}` have no effect: a mount shows the whole bucket. Use `mode: copy`."
        for path, given in job.inputs.items()
        if given.mode == "stream" and given.filters
    ]
    warnings += [
        f"`cache` of the input `{path}` has no effect: it needs `mode: stream`."
        for path, given in job.inputs.items()
        if given.cache and given.mode != "stream"
    ]
    when = tuple(dict.fromkeys([*job.retry.when, "stall"]))  # The default of version 0.1 lacked it.
    if job.retry.attempts == 1 and replace(job.retry, when=when, wait_for_capacity=None) != _DEFAULT.retry:
        warnings.append("`retry` has no effect with one attempt. Set `retry.attempts`.")
    if job.ports:
        from farcast.model.ports import MOST, pairs_of

        if len(pairs_of(job.ports, None)) > MOST:
            warnings.append(f"only the first {MOST:,} of `ports` are forwarded.")
    if job.test:
        warnings.append("`test` has an effect only in `farcast suite`.")
    if unused:
        verb = "has" if len(unused) == 1 else "have"
        warnings.append(
            f"{', '.join(unused)} {verb} no effect on {target.name}: "
            f"a target of type {target.type} has no such setting."
        )
    return warnings + of_ray + launchers.warnings(job, target.name, target.type)


def secrets_again(context: CommandContext, job: str) -> dict[str, str]:
    """For a job that is recorded."""
    return secret_values(context, context.jobs.submission(job).job, context.given_secrets.get(job, {}))


def secret_values(context: HomeContext, job: Job, given: Mapping[str, str]) -> dict[str, str]:
    """What the job file spelled out, else what is stored, else the environment's. With them go the runner's own."""
    values = {name: given.get(name) or context.secrets.get(name) or os.environ.get(name, "") for name in job.secrets}
    if missing := [name for name, value in values.items() if not value]:
        raise InputError(
            f"the job needs the secret{'s' if missing[1:] else ''} {', '.join(missing)}. "
            f"Run `farcast secrets set {missing[0]}`, or export it."
        )
    if job.image or job.notify or job.has_environment or remote_transfers(job) or context.home.mentions_notify():
        from farcast.lifecycle import credentials

        private = credentials.private_of(context, job, lambda name: given.get(name) or context.secrets.get(name))
        if job.notify and not private["notify"]:
            context.warn(f"`notify` has no effect: {context.home.config} does not say where to send messages.")
        if text := credentials.encoded(private):
            values[PRIVATE] = text
    return values | ({MANDATE: given[MANDATE]} if MANDATE in given else {})
