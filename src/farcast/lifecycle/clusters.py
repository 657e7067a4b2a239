"""Clusters: making one ready, and deleting it."""

from collections.abc import Iterator

from msgspec.structs import replace

from farcast.fleet import rental_of
from farcast.lifecycle.actions import submit
from farcast.lifecycle.actions.collect import collect
from farcast.lifecycle.cancel import cancel
from farcast.lifecycle.context import Context
from farcast.lifecycle.follow import follow
from farcast.lifecycle.journals.feeds import save_logs
from farcast.lifecycle.reconcile import catch_up, reconcile
from farcast.model.clouds import Plan
from farcast.model.errors import FarcastError, InfrastructureError, InputError
from farcast.model.job import Job, Retry
from farcast.model.launch import Cluster
from farcast.model.resources import Resources
from farcast.model.status import JobStatus
from farcast.schedulers.capabilities import WithSharedWorkspace


def setup_only(job: Job) -> Job:
    """The job that `up` runs: it leaves the code, inputs and environment in place, and produces nothing."""
    mode = "once" if job.setup_mode == "inline" else job.setup_mode
    ray = job.ray and replace(job.ray, driver="head", wait_for_nodes=None)
    return replace(
        job, name=f"up-{job.name}"[:200], ray=ray, run="true", prepare=None, outputs={}, notify=(), setup_mode=mode
    )


def down(context: Context, name: str, *, force: bool) -> None:
    """Fetches what is waiting, runs `teardown`, deletes the workspaces. `force` cancels jobs and skips failures."""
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
        for _ in follow(context, job, live=True, logs=False):
            pass
    for status in reversed(context.jobs.of_cluster(name)):
        try:
            _fetch_before_down(context, status)
        except FarcastError as error:
            _pass_over(context, name, error, force=force)
    try:
        for holder, hosts in () if _is_gone(context, cluster) else _teardowns(context, cluster):
            tear_down(context, cluster, holder, hosts)
    except FarcastError as error:
        _pass_over(context, name, error, force=force)
    try:
        context.scheduler(cluster.target).delete_cluster(cluster)
    except FarcastError as error:
        _pass_over(context, name, error, force=force)
    context.clusters.remove(name)


def teardown_holders(context: Context, cluster: str) -> list[JobStatus]:
    """For each project of the cluster, its latest job that has a `teardown`."""
    found: dict[str, JobStatus] = {}
    for status in context.jobs.of_cluster(cluster, since=context.clusters.created(cluster)):
        if status.project not in found and context.jobs.submission(status.id).job.teardown:
            found[status.project] = status
    return list(found.values())


def _fetch_before_down(context: Context, status: JobStatus) -> None:
    """Where the nodes' files go with the cluster, a silent node is not passed over: nobody knows what it has."""
    if status.outputs != "waiting" and not context.jobs.is_open(status.id):
        return
    launch = context.jobs.launches(status.id)[-1]
    is_last_chance = not launch.released and not context.scheduler(launch.target).keeps_files
    is_unheard = launch.silent or (launch.submitted and not launch.ended)
    if status.outputs == "waiting" or (is_unheard and is_last_chance):
        save_logs(context, status.id)
        collect(context, status.id, insist=is_last_chance)


def _is_gone(context: Context, cluster: Cluster) -> bool:
    if (rental := rental_of(cluster.target)) is None:
        return False
    from farcast.fleet.machines import Machines

    return not Machines(context.fleet, rental).refresh().exists


def _only_restarts(plan: Plan) -> bool:
    return plan.restarts is not None


def _pass_over(context: Context, name: str, error: FarcastError, *, force: bool) -> None:
    if not force:
        raise InfrastructureError(f"{error}\n{name} is still there. `farcast down --force {name}` goes on regardless.")
    context.warn(str(error))


def _teardowns(context: Context, cluster: Cluster) -> Iterator[tuple[str, list[str]]]:
    """On the nodes of each project's latest job together, and on each other host that the project has used."""
    for status in teardown_holders(context, cluster.name):
        latest = [placement.host for placement in context.jobs.launches(status.id)[-1].placements]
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


def tear_down(context: Context, cluster: Cluster, holder: str, hosts: list[str]) -> None:
    """Runs the `teardown` of the job `holder`."""
    job = (submission := context.jobs.submission(holder)).job
    assert job.teardown
    closing = Job(
        name=f"teardown-{job.name}"[:200],
        run=job.teardown,
        nodes=len(hosts),
        resources=Resources(),
        retry=Retry(),
        slurm=job.slurm,
        pbs=job.pbs,
        kubernetes=job.kubernetes,
        volumes=job.volumes,
        notify=(),
        **{name: getattr(job, name) for name in ("workdir", "image", "env", "node_env", "secrets", "inputs", "shell")},
    )
    pinned = replace(cluster, hosts=tuple(hosts), implicit=False)
    identifier = submit.submit_again(
        context,
        replace(submission, job=closing, force_setup=False),
        [pinned],
        _only_restarts,
        given_secrets=context.given_secrets.get(holder),
    )
    for event in follow(context, identifier, live=True):
        context.listener(event)
    status = context.jobs.get(identifier)
    if status.outputs == "waiting":
        collect(context, identifier)
    if status.state != "succeeded":
        raise InfrastructureError(f"`teardown` {status.state}: {status.reason}. See `farcast logs {identifier}`.")


def stop(context: Context, name: str) -> None:
    from farcast.fleet.power import machines_of

    machines = machines_of(context.fleet, name)
    catch_up(context, context.jobs.of_cluster(name))
    if active := [job.id for job in context.jobs.of_cluster(name) if job.active]:
        raise InputError(f"{name} still has active jobs: {', '.join(active)}. Wait for them, or cancel them.")
    machines.stop()
