"""Clusters: making one ready, stopping it and deleting it."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from farcast.fleet import rental_of
from farcast.lifecycle.actions import teardown
from farcast.lifecycle.cancel import cancel
from farcast.lifecycle.context import Context
from farcast.lifecycle.finalize import finalize, pull
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.reconcile import reconcile
from farcast.model.errors import FarcastError, InfrastructureError, InputError
from farcast.model.job import Job
from farcast.model.launch import Cluster
from farcast.model.status import JobStatus
from farcast.schedulers.capabilities import WithSharedWorkspace
from farcast.store.store import Store


def setup_only(job: Job) -> Job:
    """Returns the job that `up` runs. It leaves the code, inputs and environment in place, and produces nothing."""
    mode = "once" if job.setup_mode == "inline" else job.setup_mode
    ray = job.ray and replace(job.ray, driver="head", wait_for_nodes=None)
    return replace(
        job, name=f"up-{job.name}"[:200], ray=ray, run="true", prepare=None, outputs={}, notify=(), setup_mode=mode
    )


class Await(NamedTuple):
    """A job that has to end before `down` can go on."""

    job: str
    is_teardown: bool = False


Steps = Generator[Await, None, None]


def down(context: Context, name: str, *, force: bool) -> Steps:
    """Fetches what is waiting, runs `teardown` and deletes the workspaces. `force` cancels jobs and skips failures.

    The caller waits for each job that this yields, and throws in any error that kept it from doing so.
    """
    if rental_of(context.clusters.require(name).target):
        from farcast.fleet import launches

        launches.abort(context.fleet, name, force=force)
    if (cluster := context.clusters.get(name)) is None:  # The launch that was stopped had made it.
        return
    reconcile(context, [job.id for job in context.jobs.of_cluster(name)])
    active = [job.id for job in context.jobs.of_cluster(name) if job.active]
    if active and not force:
        raise InputError(
            f"{name} still has active jobs: {', '.join(active)}. Wait for them, or add `--force` to cancel them."
        )
    for job in active:
        cancel(context, job, force=True)
    for job in active:
        yield Await(job)
    for status in reversed(context.jobs.of_cluster(name)):
        try:
            _fetch_before_down(context, status)
        except FarcastError as error:
            _pass_over(context, name, error, force=force)
    try:
        for holder, hosts in () if _is_gone(context, cluster) else _teardowns(context, cluster):
            job = teardown.submit(context, cluster, holder, hosts)
            yield Await(job, is_teardown=True)
            finalize(context, job)
            if problem := teardown.problem(context.jobs.get(job)):
                raise InfrastructureError(problem)
    except FarcastError as error:
        _pass_over(context, name, error, force=force)
    try:
        projects = tuple({job.project for job in context.jobs.of_cluster(name)})
        context.scheduler(cluster.target).delete_cluster(replace(cluster, projects=projects))
    except FarcastError as error:
        _pass_over(context, name, error, force=force)
    context.clusters.remove(name)


def _fetch_before_down(context: Context, status: JobStatus) -> None:
    """Where the nodes' files go with the cluster, a silent node is not passed over: nobody knows what it has."""
    if status.outputs != "waiting" and not context.jobs.is_open(status.id):
        return
    launch = context.jobs.latest_launch(status.id)
    is_last_chance = not launch.released and not context.scheduler(launch.target).keeps_files
    is_unheard = launch.silent or (launch.submitted and not launch.ended)
    if status.outputs == "waiting" or (is_unheard and is_last_chance):
        finalize(context, status.id, fetch=False)
        pull(context, status.id, insist=is_last_chance)


def _is_gone(context: Context, cluster: Cluster) -> bool:
    if (rental := rental_of(cluster.target)) is None:
        return False
    from farcast.fleet.machines import Machines

    return not Machines(context.fleet, rental).refresh().exists


def _pass_over(context: NodeContext, name: str, error: FarcastError, *, force: bool) -> None:
    if not force:
        raise InfrastructureError(f"{error}\n{name} is still there. `farcast down --force {name}` goes on regardless.")
    context.warn(str(error))


def _teardowns(context: NodeContext, cluster: Cluster) -> Iterator[tuple[str, list[str]]]:
    """Each project is torn down on its latest job's nodes together, and on each other host that it has used."""
    for status in teardown_holders(context, cluster.name):
        latest = [placement.host for placement in context.jobs.latest_launch(status.id).placements]
        yield status.id, latest[:1] if isinstance(context.scheduler(cluster.target), WithSharedWorkspace) else latest
        if others := set(cluster.hosts) - set(latest):
            jobs = (job for job in context.jobs.of_cluster(cluster.name) if job.project == status.project)
            used = {
                placement.host
                for job in jobs
                for launch in context.jobs.launches(job.id)
                if not launch.released
                for placement in launch.placements
            }
            yield from ((status.id, [host]) for host in sorted(others & used))


def stop(context: Context, name: str) -> None:
    from farcast.fleet.power import machines_of

    machines = machines_of(context.fleet, name)
    reconcile(context, [job.id for job in context.jobs.of_cluster(name)], quick=True)
    if active := [job.id for job in context.jobs.of_cluster(name) if job.active]:
        raise InputError(f"{name} still has active jobs: {', '.join(active)}. Wait for them, or cancel them.")
    machines.stop()


def teardown_holders(store: Store, cluster: str) -> list[JobStatus]:
    """Returns the latest job with a `teardown` of each project that has used the cluster."""
    found: dict[str, JobStatus] = {}
    for status in store.jobs.of_cluster(cluster, since=store.clusters.created(cluster)):
        if status.project not in found and store.jobs.submission(status.id).job.teardown:
            found[status.project] = status
    return list(found.values())
