"""Deletes old jobs here and on their nodes, and the snapshots that only they used."""

import os
import time
from collections.abc import Iterator

from farcast.data import checkouts
from farcast.lifecycle.clusters import teardown_holders
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InfrastructureError
from farcast.model.status import Cleanup, JobStatus, outermost
from farcast.runner.protocol.answers import Garbage
from farcast.runner.shared.files import remove_tree, tree_size
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.transport.channel import Route
from farcast.transport.parallel import try_each

_TIMEOUT = 5
"""Seconds. A command that submits holds the snapshots meanwhile, and then the next `gc` deletes them."""


def collect_garbage(
    context: NodeContext, *, older_than: float, force: bool, replaced: bool, dry_run: bool, only: set[str] | None = None
) -> Cleanup:
    """`force` also deletes outputs that exist nowhere else with the nodes that hold them, and forgets silent nodes."""
    old = [job for job in context.jobs.ended_before(time.time() - older_than) if only is None or job.id in only]
    at_work = {job.group for job in context.jobs.open() if job.group and job.active} | {*context.groups.unfinished()}
    at_work |= set(map(outermost, at_work))
    old = [job for job in old if not (job.group and outermost(job.group) in at_work)]
    needed = {job.id: job.cluster for c in context.clusters.statuses() for job in teardown_holders(context, c.name)}
    kept = {job.id: why for job in old if (why := _reason_to_keep(job, needed, force=force, replaced=replaced))}
    for reader in (job.id for job in context.jobs.open() if job.active):
        read = {source for source, _ in context.jobs.submission(reader).sources.values()}
        kept |= {job.id: f"job {reader} has its outputs as an input" for job in old if {job.id, job.group} & read}
    for source, pipeline in context.groups.sources().items():
        needed_by = (job for job in old if source in (job.id, job.group, outermost(job.group or "")))
        kept |= {job.id: f"pipeline {pipeline} needs it" for job in needed_by}
    for control in context.controllers.unsettled():
        own = {control.job, *(record.id for record in context.jobs.of_work(control.work))}
        kept |= {job.id: f"the controller {control.job} has yet to hand it back" for job in old if job.id in own}
    folders: dict[Route, dict[str, str]] = {}
    for job in old:
        try:
            for route, name in () if job.id in kept else _folders(context, job.id, force=force, dry_run=dry_run):
                folders.setdefault(route, {})[name] = job.id
        except FarcastError as error:
            if force:
                context.warn(f"what {job.id} has on {job.target} stays there, for you to delete: {error}")
            else:
                kept[job.id] = str(error).rstrip(".")

    def ask(route: Route) -> Garbage:
        adopted = [name for name, job in folders[route].items() if context.jobs.submission(job).adopted]
        agent = context.agent(route)
        return agent.collect_garbage(folders=list(folders[route]), adopted=adopted, force=force, dry_run=dry_run)

    answers = try_each(ask, folders)
    freed = 0
    for route, answer in answers.items():
        if isinstance(answer, FarcastError):
            kept |= {} if force else dict.fromkeys(folders[route].values(), str(answer))
        else:
            freed += answer["freed"]
            left = folders[route].keys() - set(answer["removed"])
            kept |= {folders[route][name]: f"{route.name} still runs it, or holds outputs of it" for name in left}
    doomed = [job for job in old if job.id not in kept]
    unheard = {job.id for job in doomed if context.jobs.is_open(job.id) and job.unreachable}
    # A pipeline whose steps were all reused or skipped has no job.
    groups = {group.id for group in context.groups.before(time.time() - older_than, -1) if only is None}
    freed += _forget(context, [job.id for job in doomed], groups, dry_run=dry_run)
    return Cleanup(
        jobs=tuple(job.id for job in doomed),
        bytes=freed,
        destroyed_outputs=tuple(
            job.id for job in doomed if job.outputs in ("waiting", "replaced") or job.id in unheard
        ),
        kept=kept,
    )


def _folders(context: NodeContext, job: str, *, force: bool, dry_run: bool) -> Iterator[tuple[Route, str]]:
    """Yields the job's folders that outlast its nodes. It gives back any nodes that the job still holds."""
    for launch in context.jobs.launches(job):
        if launch.kept:
            yield from ((context.kept_route, launch.folder(rank)) for rank in range(len(launch.placements)))
        scheduler = context.scheduler(launch.target) if not launch.released or context.keeps_files(launch) else None
        if scheduler and isinstance(scheduler, WithTransientNodes) and not launch.released:
            if not force:
                raise InfrastructureError("its nodes are still there, and may have results. `--force` deletes them")
            if not dry_run:
                scheduler.release_launch(launch)
        if scheduler and scheduler.keeps_files:
            yield from (
                (scheduler.route(placement.host), launch.folder(rank))
                for rank, placement in enumerate(launch.placements)
            )


def _reason_to_keep(job: JobStatus, needed: dict[str, str], *, force: bool, replaced: bool) -> str | None:
    if job.id in needed:
        return f"`down {needed[job.id]}` needs its teardown"
    if job.state == "paused" and not force:
        return f"it is paused, and its outputs are only on its nodes. Run `farcast resume {job.id}`"
    if job.outputs == "waiting" and not force:
        return f"its outputs are only on its nodes. Run `farcast pull {job.id}`"
    if job.outputs == "replaced" and not (force or replaced):
        return "a later job has overwritten its outputs here. Pull them elsewhere, or add `--replaced`"
    return None


def _forget(context: NodeContext, jobs: list[str], groups: set[str], *, dry_run: bool) -> int:
    folders = [os.path.join(context.home.path, "jobs", job) for job in jobs]
    freed = sum(map(tree_size, folders))
    if not dry_run:
        groups |= {group for job in jobs if (group := context.jobs.get(job).group)}
        groups |= set(map(outermost, groups))
        context.jobs.remove(jobs)
        context.groups.remove_empty(groups)
        folders += [os.path.join(context.home.path, "jobs", group) for group in groups if not context.groups.get(group)]
        for folder in folders:
            remove_tree(folder)
    if not (lock := context.snapshots.lock(shared=False)).acquire_within(_TIMEOUT):
        return freed
    with lock:
        kept = context.jobs.snapshots(without=set(jobs)) + context.groups.snapshots()
        cache = os.path.join(context.home.path, "checkouts")
        freed += checkouts.keep_only(cache, {snapshot.source for snapshot in kept}, dry_run=dry_run)
        return freed + context.snapshots.keep_only(kept, dry_run=dry_run)
