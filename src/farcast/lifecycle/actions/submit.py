"""From a job to its runners. The intent is stored first, so that any later command can finish what this one began."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.lifecycle import targets, validation
from farcast.lifecycle.actions.placing import Placement, known_snapshots, place_without_renting, rent
from farcast.lifecycle.context import CommandContext, Context
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch
from farcast.model.names import job_id
from farcast.model.submission import Submission
from farcast.model.transfers import remote_transfers, templates_of, with_destinations
from farcast.store.store import Store
from farcast.transport.parallel import Task

if TYPE_CHECKING:
    from farcast.model.clouds import Consent

_HEAD_START = 0.015
"""Seconds that other work waits for the first question to the nodes to go out."""


def submit(
    context: Context,
    job: Job,
    origin: str,
    *,
    on: str | None = None,
    cluster: str | None = None,
    force_setup: bool = False,
    given_secrets: Mapping[str, str] | None = None,
    yes: "Consent" = False,
    meanwhile: Callable[[], object] | None = None,
    interactive: bool = False,
) -> str:
    """Records the job, makes one try to hand it over, and returns its id. InputError means that nothing was launched.

    `meanwhile` is called if there is time to spare while the nodes are asked.
    """
    from farcast.lifecycle import packing

    job = validation.completed(job, on)
    origin = os.path.realpath(origin)
    project = targets.project_of(job, origin)
    clusters = targets.destinations(context, job, project, on, cluster or job.cluster)
    known = [snapshot for source in packing.sources(job) for snapshot in context.snapshots.history(source)]
    return _submit(
        context,
        job,
        templates_of(job),
        clusters,
        known,
        given_secrets or {},
        lambda: with_input(
            packing.pack(context, job, project, origin, force_setup=force_setup, given_secrets=given_secrets),
            interactive=interactive,
        ),
        yes,
        meanwhile=meanwhile,
    )


def submit_again(
    context: Context,
    submission: Submission,
    clusters: Sequence[Cluster],
    yes: "Consent" = False,
    *,
    identifier: str | None = None,
    parent: str | None = None,
    given_secrets: Mapping[str, str] | None = None,
    awaited: Collection[str] = (),
    avoid: Collection[str] = (),
) -> str:
    """Does `submit` for a new job whose files are frozen already.

    Its `job://` inputs may name the `awaited` jobs before those have ended. The caller sees to it that it starts later.
    """
    return _submit(
        context,
        submission.job,
        {} if submission.joins else submission.templates,
        clusters,
        known_snapshots(context, submission),
        given_secrets or {},
        lambda: submission,
        yes,
        identifier,
        parent,
        awaited=awaited,
        avoid=avoid,
    )


def new_launch(job: str, attempt: int, placement: Placement, priority: int, earlier: int | None = None) -> Launch:
    cluster, placements = placement
    return Launch(
        job=job,
        attempt=attempt,
        target=cluster.target,
        cluster=cluster.name,
        named=not cluster.implicit,
        seats=placements,
        priority=priority,
        token=os.urandom(16).hex(),
        earlier=earlier,
    )


def _submit(
    context: Context,
    job: Job,
    templates: Mapping[str, str],
    clusters: Sequence[Cluster],
    known: Sequence[str],
    given_secrets: Mapping[str, str],
    freeze: Callable[[], Submission],
    yes: "Consent",
    identifier: str | None = None,
    parent: str | None = None,
    meanwhile: Callable[[], object] | None = None,
    awaited: Collection[str] = (),
    avoid: Collection[str] = (),
) -> str:
    job = with_destinations(job, templates, identifier := identifier or new_id())
    secrets = validation.secret_values(context, job, given_secrets)
    placement = Task(lambda: place_without_renting(context, job, clusters, known, avoid))
    # The nodes' answer is what a launch waits for longest, so the question goes out before other work slows it down.
    if not is_for_rent(clusters[0].target):
        context.sessions.greeted.wait(_HEAD_START)
    from farcast.lifecycle.actions import start

    bucket_test = Task(lambda: test_buckets(context, job, secrets)) if remote_transfers(job) else None
    context.given_secrets[identifier] = given_secrets
    with contextlib.ExitStack() as held:
        held.enter_context(context.snapshots.lock(shared=True))
        submission = with_parts(context, freeze(), awaited)
        submission = replace(submission, job=with_destinations(submission.job, templates, identifier))
        if meanwhile and not placement.done:
            meanwhile()
        if bucket_test:
            bucket_test.result()
        placed = placement.result()
        if not isinstance(placed, tuple):  # Money is spent only now, once the files are safe.
            rented, submission = rent(context, submission, clusters[-1], yes, placed, given_secrets)
            placed = rented, context.scheduler(rented.target).place(job, rented, known, ())
        cluster = placed[0]
        for warning in () if submission.joins else validation.unhonoured(job, context.scheduler(cluster.target)):
            (context.warn_once if submission.step else context.warn)(warning)
        launch = new_launch(identifier, 1, placed, time.time_ns())
        held.enter_context(context.job_lock(identifier))
        try:
            record(context, launch, cluster, submission, parent)
            start.hand_over(context, launch, submission, secrets)
        except KeyboardInterrupt as interrupt:
            start.withdraw(context, launch, interrupt)
            raise
    return identifier


def with_input(submission: Submission, *, interactive: bool) -> Submission:
    """An interactive job gets a terminal if this process's standard input is one, and otherwise a pipe."""
    if not interactive:
        return replace(submission, interactive=False, window=None)
    if submission.job.ray and submission.job.ray.driver == "client":
        raise InputError("`-i` is for a script on a node, and with `ray.driver: client` it runs here. Leave one out.")
    from farcast.lifecycle.keyboard import window

    return replace(submission, interactive=True, window=window())


def with_parts(context: NodeContext, submission: Submission, awaited: Collection[str] = ()) -> Submission:
    """Freezes the job's inputs from other jobs, unless those are `awaited`."""
    if not submission.sources:
        return submission
    from farcast.lifecycle import job_inputs

    return job_inputs.bound(context, submission, awaited)


def test_buckets(context: CommandContext, job: Job, secrets: dict[str, str]) -> None:
    if remote_transfers(job) and not context.posting:  # The client has tested them.
        from farcast.lifecycle import preflight

        preflight.test_buckets(context, job, secrets)


def record(store: Store, launch: Launch, cluster: Cluster, submission: Submission, parent: str | None = None) -> None:
    """A new cluster is exactly as old as its first job. Older jobs belong to an earlier cluster of that name."""
    from farcast.lifecycle.state import writer

    with store.database.transaction():
        status = writer.create(store.jobs, launch, submission, parent)
        store.clusters.use(cluster, [placement.host for placement in launch.placements], status.created)


def new_id() -> str:
    return job_id(os.urandom(8))
