"""Starts a sweep. Its job is read once for all trials that differ only in variables, and again for each other kind."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from farcast.api.sources import read
from farcast.controller import commands
from farcast.formats.sweeps import split_sweep
from farcast.lifecycle.context import Context
from farcast.model.errors import InputError
from farcast.model.groups import Axis, Group, TrialBatch
from farcast.model.job import Job
from farcast.workloads.sweeps import launching

if TYPE_CHECKING:
    from farcast.api.client import Source
    from farcast.model.clouds import Consent

_MARK = "farcast-swept-value"
_MOST_READINGS = 10_000
_MOST_BATCHES = 100


def read_sweep(
    source: "Source",
    overrides: Sequence[str],
    command: Sequence[str] | None,
    format: str | None,
    context: Context,
) -> tuple[list[Axis], list[TrialBatch], str, dict[str, str]]:
    """Also the folder that the job came from, and the secrets that its file spelled out.

    Raises ArrayError for a batch script's array, unless the overrides choose among its elements.
    """
    warnings: list[str] = []
    firsts: list[tuple[str, dict[str, str]]] = []

    def job_with(own: Sequence[str]) -> Job:
        warn = warnings.append if not firsts else lambda _: None
        job, origin, secrets = read(source, own, command, format, context, warn=warn, refuses_array=True)
        if firsts and secrets != firsts[0][1] and _MARK not in secrets.values():
            raise InputError("a secret cannot be swept: its values would be shown. Make it a plain variable.")
        firsts[:] = firsts or [(origin, secrets)]
        return job

    axes, batches = batches_of(job_with, [overrides] if isinstance(overrides, str) else overrides)
    for warning in dict.fromkeys([*warnings, *(warning for batch in batches for warning in _of_setup(batch))]):
        context.warn(warning)
    return axes, batches, *firsts[0]


def start(
    context: Context,
    axes: Sequence[Axis],
    batches: Sequence[TrialBatch],
    origin: str,
    secrets: Mapping[str, str],
    *,
    parallel: int | None,
    metric: str | None,
    maximize: bool,
    on: str | None,
    cluster: str | None,
    setup: bool,
    yes: "Consent",
) -> Group:
    request = request_for(axes, batches, origin, parallel=parallel, metric=metric, maximize=maximize)
    group = launching.launch(
        context, request, batches, on=on, cluster=cluster, force_setup=setup, given_secrets=secrets, yes=yes
    )
    commands.submitted(context, group.id)
    return group


def request_for(
    axes: Sequence[Axis],
    batches: Sequence[TrialBatch],
    origin: str,
    *,
    parallel: int | None,
    metric: str | None,
    maximize: bool,
) -> Group:
    """Returns the sweep without what only its launch decides."""
    if parallel is not None and parallel < 1:
        raise InputError(f"`parallel` is {parallel}. Give 1 or more.")
    return Group(
        id="",
        kind="sweep",
        name=batches[0].job.name or "sweep",
        project="",
        target="",
        created=0,
        size=sum(len(batch.trials) for batch in batches),
        origin=origin,
        axes=tuple(axes),
        metric=metric,
        maximize=maximize,
        parallel=parallel,
    )


def batches_of(read: Callable[[Sequence[str]], Job], overrides: Sequence[str]) -> tuple[list[Axis], list[TrialBatch]]:
    shared, axes = split_sweep(overrides)
    first = {axis.keys[0]: axis.steps[0][0] for axis in axes}

    def job_with(values: dict[str, str]) -> Job:
        return read([*shared, *(f"{key}={value}" for key, value in (first | values).items())])

    job_with({})
    if not axes:
        raise InputError("nothing is swept. Give a key several values, as in `env.LR=1e-3,1e-4 env.SEED=1,2,3`.")
    variables = {key: names for axis in axes if (names := _variables(job_with, key := axis.keys[0], axis))}
    others = [axis for axis in axes if axis.keys[0] not in variables]
    if math.prod(len(axis.steps) for axis in others) > _MOST_READINGS:
        raise InputError(f"over {_MOST_READINGS:,} trials differ in more than `env`. Pass the values as variables.")
    batches: dict[bytes, TrialBatch] = {}
    variants = {}
    for steps in itertools.product(*(axis.steps for axis in others)):
        job = job_with({axis.keys[0]: step[0] for axis, step in zip(others, steps, strict=True)})
        shape = msgspec.json.encode(replace(job, name=None, run="", env=dict.fromkeys(job.env, "")))
        batch = batches.setdefault(shape, TrialBatch(job=job, trials=[]))
        own = {name: value for name, value in job.env.items() if batch.job.env[name] != value}
        variants[steps] = batch, own, None if job.run == batch.job.run else job.run
    if len(batches) > _MOST_BATCHES:
        raise InputError(
            f"these trials need {len(batches)} kinds of job, and the most is {_MOST_BATCHES}. Sweep `env` or `run`."
        )
    by_axis = [variables.get(axis.keys[0]) for axis in axes]
    for number, steps in enumerate(itertools.product(*(axis.steps for axis in axes))):
        batch, own, run = variants[tuple(step for step, swept in zip(steps, by_axis, strict=True) if not swept)]
        env = {name: step[0] for step, swept in zip(steps, by_axis, strict=True) for name in swept or ()}
        batch.trials.append((number, own | env, run))
    return axes, list(batches.values())


def _variables(job_with: Callable[[dict[str, str]], Job], key: str, axis: Axis) -> list[str]:
    """The variables that take this key's value as it is, if that is all that the key does."""
    if not all(
        step[0] and step[0].isprintable() and not re.search(r"[$\[{]|^(null|~)$", step[0]) for step in axis.steps
    ):
        return []  # A reader may see more in these than text.
    try:
        job = job_with({key: _MARK})
    except InputError:
        return []
    names = [name for name, value in job.env.items() if value == _MARK]
    return names if msgspec.json.encode(job).count(_MARK.encode()) == len(names) else []


def _of_setup(batch: TrialBatch) -> Iterator[str]:
    job = batch.job
    swept = {name for _, env, _ in batch.trials for name in env} if job.setup and job.setup_mode != "inline" else ()
    for name in sorted(swept):
        if re.search(rf"\$\{{?{re.escape(name)}\b", job.setup or ""):
            yield f"`setup` is not repeated for each trial, so it sees only {name}={job.env[name]}. Use `prepare`."
