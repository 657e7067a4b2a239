"""Workers that a Ray head has asked for. Each is a job of its own, with its own record, log and machine."""

import os
import time
from typing import Any

from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.lifecycle import reconcile, targets
from farcast.lifecycle.actions import submit
from farcast.lifecycle.actions.collect import collect
from farcast.lifecycle.cancel import cancel
from farcast.lifecycle.context import Context
from farcast.model import layout
from farcast.model.errors import FarcastError, UnreachableError
from farcast.model.events import Notice
from farcast.model.job import Job, Retry
from farcast.model.launch import Cluster, Launch, NodeReport
from farcast.model.ray import Joining, Ray, RayHead
from farcast.model.status import JobStatus
from farcast.runner.protocol import ray as protocol
from farcast.runner.shared.files import Lock, list_folder, read_file, replace_file
from farcast.transport.parallel import try_each

Event = dict[str, Any]

_FOLDER = "workers"
"""In the head's folder on the client. A file `ATTEMPT-NUMBER` holds the id of that worker's job."""
_ENDING_TIMEOUT = 30


def has_any(context: Context, job: str) -> bool:
    return os.path.isdir(os.path.join(context.home.path, "jobs", job, _FOLDER))


def tend(context: Context, launch: Launch, head: NodeReport) -> None:
    """Submits the workers that are wanted, and gives back those that no longer are. It may be repeated."""
    lock = Lock(context.job_file(launch.job, "workers.lock"))
    if head.unreachable or not lock.acquire(wait=head.ending is not None):
        return
    with lock:
        wanted, joined = _wishes(head)
        if context.jobs.cancel_requested(launch.job):
            wanted = {}
        known = _known(context, launch.job)
        _give_back(context, [job.id for name, job in known.items() if name not in wanted], wait=head.ending is not None)
        pending = {name: job.id for name, job in known.items() if name in wanted and name not in joined}
        reconcile.reconcile(context, list(pending.values()), glance=True)
        for name, job in pending.items():
            if not (status := context.jobs.get(job)).active:
                _refuse(context, launch, wanted[name], f"its job {job} {status.state}: {status.reason}")
        new = [name for name in wanted if name not in known]
        for batch in [new] if is_for_rent(launch.target) else [[name] for name in new]:
            for name, answer in try_each(lambda name: _bring(context, launch, head, wanted[name]), batch).items():
                if answer:
                    _refuse(context, launch, wanted[name], str(answer).rstrip("."))


def bring_first(context: Context, job: str) -> None:
    """The workers of the minimum, so that a job needs no client once it is submitted."""
    launch, deadline = context.jobs.launches(job)[-1], time.monotonic() + _ENDING_TIMEOUT
    count = len(layout.apart(context.jobs.submission(job).job))
    while count and time.monotonic() < deadline:
        head = context.scheduler(launch.target).observe([launch], seconds=None, may_prompt=False)[0][0]
        if len(_wishes(head)[0]) >= count or head.ending:
            tend(context, launch, head)
            return
        time.sleep(0.1)


def worker_job(job: Job, group: int) -> Job:
    """It is the head of no cluster, but the first node of its job."""
    role = layout.role(job, group)
    ray = Ray(head=RayHead(provides=role.provides, setup=role.setup, start=role.start), elastic=layout.is_elastic(job))
    resources = replace(layout.resources(job, group), persistent_disk=None)
    unset: dict[str, Any] = dict.fromkeys(("prepare", "teardown", "timeout", "max_cost", "cluster", "test"))
    return replace(job, nodes=1, resources=resources, ray=ray, retry=Retry(), notify=(), on_idle="down", **unset)


def _name(event: Event) -> str:
    return f"{event['attempt']}-{event['worker']}"


def _wishes(head: NodeReport) -> tuple[dict[str, Event], set[str]]:
    """Those that stand, and those of them whose worker has been up."""
    wanted: dict[str, Event] = {}
    joined: set[str] = set()
    for event in head.events or ():
        what = event.get("what") if event["event"] == "ray" else None
        if event["event"] in ("retrying", "decided", "ended", "interrupted"):
            wanted.clear()
        elif what == "wanted":
            wanted[_name(event)] = event
        elif what == "joined":
            joined.add(_name(event))
        elif what in ("lost", "released"):
            wanted.pop(_name(event), None)
    return wanted, joined


def _known(context: Context, job: str) -> dict[str, JobStatus]:
    folder = context.job_file(job, _FOLDER)
    ids = {name: (read_file(os.path.join(folder, name)) or b"").decode() for name in list_folder(folder)}
    return {name: context.jobs.get(found) for name, found in ids.items() if context.jobs.launches(found)}


def _give_back(context: Context, jobs: list[str], *, wait: bool) -> None:
    """A worker that has met its head ends by itself. One that is still in a queue has to be told."""
    deadline = time.monotonic() + _ENDING_TIMEOUT * wait
    while jobs := list(filter(context.jobs.is_open, jobs)):
        reconcile.reconcile(context, jobs, glance=True)
        for status in map(context.jobs.get, jobs):
            try:
                if status.state == "queued":
                    cancel(context, status.id)
                elif status.outputs == "waiting" and not status.active:
                    collect(context, status.id)
            except FarcastError as error:
                context.warn(str(error))
        statuses = map(context.jobs.get, jobs)
        if time.monotonic() >= deadline or not any(status.active and not status.unreachable for status in statuses):
            return
        time.sleep(0.2)


def _bring(context: Context, launch: Launch, head: NodeReport, wish: Event) -> None:
    submission = context.jobs.submission(launch.job)
    job = worker_job(submission.job, wish["group"])
    job = replace(job, name=f"{(job.name or launch.job)[:180]}-worker-{wish['worker']}")
    if is_for_rent(launch.target):
        from farcast.lifecycle.ray.renting import rent_worker

        cluster = rent_worker(context.fleet, launch, job, submission.worker_offers[wish["group"]], wish["worker"])
    else:
        cluster = targets.destinations(context, job, submission.project, launch.target.name, None)[0]
    if context.scheduler(launch.target).has_host_pool:
        if (host := _free_host(context, launch, head, job, cluster)) is None:
            return
        cluster = replace(cluster, hosts=(host,), implicit=False)
    place = {key: wish[key] for key in ("attempt", "worker", "leader", "timeout")}
    joins = Joining(job=launch.job, token=launch.token, ports=tuple(wish["ports"]), **place)
    identifier, folder = submit.new_id(), context.job_file(launch.job, _FOLDER)
    os.makedirs(folder, 0o700, exist_ok=True)
    replace_file(os.path.join(folder, _name(wish)), identifier.encode())
    worker = replace(submission, job=job, joins=joins, worker_offers=(), force_setup=False)
    submit.submit_again(context, worker, [cluster], identifier=identifier)
    context.listener(Notice(f"Ray worker {wish['worker']} of {launch.job} is job {identifier}"))


def _free_host(context: Context, launch: Launch, head: NodeReport, job: Job, cluster: Cluster) -> str | None:
    """None until one answers that has no part in the cluster yet. That may be the lost one, once it is back."""
    lost = {event["worker"] for event in head.events or () if event.get("what") == "lost"}
    taken = {placement.host for rank, placement in enumerate(launch.placements) if rank not in lost}
    others = (job for job in _known(context, launch.job).values() if job.active and not job.unreachable)
    taken |= {context.jobs.launches(other.id)[-1].placements[0].host for other in others}
    try:
        host = submit.place(context, job, [replace(cluster, hosts=())], (), taken)[1][0].host
    except UnreachableError:
        return None
    return None if host in taken else host


def _refuse(context: Context, launch: Launch, wish: Event, why: str) -> None:
    route = context.scheduler(launch.target).route(launch.placements[0].host)
    name = protocol.refusal(wish["attempt"], wish["worker"])
    context.sessions.ask(route, "leave_word", may_prompt=False, folder=launch.folder(0), name=name, text=why)
