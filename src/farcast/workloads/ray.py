"""The workers that a Ray head asks for. Each is a job of its own, with its own record, log and machine.

The plan is stored already: the head's events hold its requests, and its submission the offers that were agreed to.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from farcast.fleet import rental_of
from farcast.lifecycle import targets
from farcast.lifecycle.actions import placing, submit
from farcast.lifecycle.cancel import cancel
from farcast.lifecycle.context import Context
from farcast.lifecycle.nodes import NodeContext
from farcast.model import layout
from farcast.model.errors import FarcastError, UnreachableError
from farcast.model.events import Notice
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch, NodeReport
from farcast.model.ray import Joining
from farcast.model.status import JobStatus
from farcast.runner.protocol import ray as protocol
from farcast.runner.protocol.events import RayMembership as Request
from farcast.store.jobs import Jobs
from farcast.transport.parallel import try_each

Name = tuple[int, int]
"""The head's attempt, and the worker's number."""


class Due(NamedTuple):
    submit: list[Request]
    cancel: list[str]
    """A worker that has met its head ends by itself, but one that is still in a queue has to be told."""
    refuse: list[tuple[Request, str]]


def due(head: NodeReport, workers: Mapping[Name, JobStatus], *, is_cancelled: bool) -> Due:
    """Compares what the head asks for with the workers' jobs. Pure."""
    wanted, joined = ({}, set()) if is_cancelled else _requests(head)
    return Due(
        submit=[request for name, request in wanted.items() if name not in workers],
        cancel=[job.id for name, job in workers.items() if name not in wanted and job.state == "queued"],
        refuse=[
            (wanted[name], f"its job {job.id} {job.state}: {job.reason}")
            for name, job in workers.items()
            if name in wanted and name not in joined and not job.active
        ],
    )


def has_asked_for_minimum(job: Job, head: NodeReport) -> bool:
    return len(_requests(head)[0]) >= len(layout.apart(job)) or head.ending is not None


def serve(context: Context, launch: Launch, head: NodeReport) -> None:
    """Does what is due, unless another command is at it. It may be repeated."""
    if not (lock := context.job_lock(launch.job, "workers.lock")).acquire(wait=False):
        return
    with lock:
        record = context.jobs.record(launch.job)
        if record.launch.attempt != launch.attempt:
            return
        steps = due(head, _workers(context.jobs, launch.job), is_cancelled=record.cancel or not record.active)
        for job in steps.cancel:
            try:
                cancel(context, job)
            except FarcastError as error:
                context.warn(str(error))
        for request, why in steps.refuse:
            _refuse(context, launch, request, why)
        numbers = range(len(steps.submit))
        # Machines are rented side by side. Other workers are placed in turn, so that each sees the one before.
        for batch in [numbers] if rental_of(launch.target) else [[number] for number in numbers]:
            for number, problem in try_each(lambda n: _submit(context, launch, head, steps.submit[n]), batch).items():
                if problem:
                    _refuse(context, launch, steps.submit[number], str(problem).rstrip("."))


def _requests(head: NodeReport) -> tuple[dict[Name, Request], set[Name]]:
    """Returns the requests that stand, and the names of the workers that have been up."""
    wanted: dict[Name, Request] = {}
    joined: set[Name] = set()
    for event in head.events or ():
        if event["event"] in ("retrying", "decided", "ended", "interrupted"):
            wanted.clear()
        elif event["event"] == "ray":
            name = event["attempt"], event["worker"]
            if event["what"] == "wanted":
                wanted[name] = event
            elif event["what"] == "joined":
                joined.add(name)
            elif event["what"] in ("lost", "released"):
                wanted.pop(name, None)
    return wanted, joined


def _workers(jobs: Jobs, head: str) -> dict[Name, JobStatus]:
    joining = ((jobs.submission(child.id).joins, child) for child in jobs.children(head))
    return {(joins.attempt, joins.worker): child for joins, child in joining if joins}


def _submit(context: Context, launch: Launch, head: NodeReport, request: Request) -> None:
    submission = context.jobs.submission(launch.job)
    job = layout.worker_job(submission.job, request["group"])
    job = replace(job, name=f"{(job.name or launch.job)[:180]}-worker-{request['worker']}")
    if rental_of(launch.target):
        from farcast.lifecycle.ray.renting import rent_worker

        cluster = rent_worker(context.fleet, launch, job, submission.worker_offers[request["group"]], request["worker"])
    else:
        cluster = targets.destinations(context, job, submission.project, launch.target.name, None)[0]
    if context.scheduler(launch.target).has_host_pool:
        if (host := _free_host(context, launch, head, job, cluster)) is None:
            return
        cluster = replace(cluster, hosts=(host,), implicit=False)
    joins = Joining(
        job=launch.job,
        token=launch.token,
        attempt=request["attempt"],
        worker=request["worker"],
        leader=request["leader"],
        ports=tuple(request["ports"]),
        timeout=request["timeout"],
    )
    worker = replace(submission, job=job, joins=joins, worker_offers=(), force_setup=False)
    secrets = context.given_secrets.get(launch.job)
    identifier = submit.submit_again(context, worker, [cluster], parent=launch.job, given_secrets=secrets)
    context.listener(Notice(f"Ray worker {request['worker']} of {launch.job} is job {identifier}"))


def _free_host(context: NodeContext, launch: Launch, head: NodeReport, job: Job, cluster: Cluster) -> str | None:
    """Returns None until a host answers that has no part in the cluster. That may be the lost one, once it is back."""
    taken = {placement.host for rank, placement in enumerate(launch.placements) if rank not in head.lost_workers}
    others = (job for job in _workers(context.jobs, launch.job).values() if job.active and not job.unreachable)
    taken |= {context.jobs.latest_launch(other.id).placements[0].host for other in others}
    try:
        host = placing.place(context, job, [replace(cluster, hosts=())], (), taken)[1][0].host
    except UnreachableError:
        return None
    return None if host in taken else host


def _refuse(context: NodeContext, launch: Launch, request: Request, why: str) -> None:
    name = protocol.refusal(request["attempt"], request["worker"])
    context.agent(context.route(launch, 0), may_prompt=False).write_job_file(
        folder=launch.folder(0), name=name, text=why
    )
