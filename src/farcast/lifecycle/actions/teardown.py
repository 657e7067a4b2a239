"""Runs a job's `teardown` script, as a job of its own with the same files."""

from collections.abc import Sequence

from msgspec.structs import replace

from farcast.fleet import rental_of
from farcast.lifecycle.actions.submit import submit_again
from farcast.lifecycle.context import Context
from farcast.model.environments import Environment
from farcast.model.errors import FarcastError
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch
from farcast.model.status import JobStatus
from farcast.model.submission import Submission
from farcast.runner.protocol.trials import TABLE

_SETTINGS = ("workdir", "image", "env", "node_env", "secrets", "shell", "slurm", "pbs", "kubernetes", "volumes")


def submit(context: Context, cluster: Cluster, holder: str, hosts: Sequence[str], parent: str | None = None) -> str:
    """Submits the `teardown` of the job `holder`. It may start the cluster's stopped machines, and rents none."""
    return submit_again(
        context,
        _submission(context.jobs.submission(holder), len(hosts)),
        [replace(cluster, hosts=tuple(hosts), implicit=False)],
        lambda plan: plan.restarts is not None,
        parent=parent,
        given_secrets=context.given_secrets.get(holder),
    )


def submit_if_last(context: Context, launch: Launch) -> None:
    """Submits the teardown on machines that were rented for this job alone. They then go when the teardown ends."""
    rental, cluster = rental_of(launch.target), context.clusters.get(launch.cluster)
    if rental and cluster and context.jobs.submission(launch.job).job.teardown:
        from farcast.fleet.machines import Machines

        try:
            if Machines(context.fleet, rental).claim_teardown():
                submit(context, cluster, launch.job, [one.host for one in launch.placements], parent=launch.job)
        except FarcastError as error:
            context.warn(str(error))


def problem(status: JobStatus) -> str | None:
    """Returns what to tell the user about a teardown that has ended, unless it succeeded."""
    if status.state == "succeeded":
        return None
    return f"`teardown` {status.state}: {status.reason}. See `farcast logs {status.id}`."


def _submission(held: Submission, nodes: int) -> Submission:
    """Names what the teardown inherits, so that it never takes on the holder's part in a sweep, suite or Ray job."""
    assert held.job.teardown
    job = Job(
        name=f"teardown-{held.job.name}"[:200],
        run=held.job.teardown,
        nodes=nodes,
        notify=(),
        dependencies=() if held.environment else None,
        inputs={path: given for path, given in held.job.inputs.items() if path not in (TABLE, *held.sources)},
        **{name: getattr(held.job, name) for name in _SETTINGS},
    )
    inputs = {path: snapshot for path, snapshot in held.inputs.items() if path != TABLE}
    kept = ("project", "origin", "code", "setup_key", "commit", "dirty")
    # An environment that asks for nothing is the one that the workspace has.
    environment = Environment(in_image=held.environment.in_image) if held.environment else None
    return Submission(job=job, inputs=inputs, environment=environment, **{name: getattr(held, name) for name in kept})
