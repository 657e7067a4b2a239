"""Builds the part of a runner's spec that comes from the job's `ray` section."""

import math
from typing import TYPE_CHECKING, Any

from farcast.model import layout
from farcast.model.job import Job
from farcast.model.submission import Submission
from farcast.runner.protocol.manifest import digest_of

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Peers, RaySpec, Scaling, Spec

_OBJECT_STORE = 0.3
"""The object store's fraction of the memory, as Ray divides a whole machine's."""
_IDLE = 300


def add_ray(spec: "Spec", submission: Submission, *, rented: bool) -> None:
    job, joins, rank = submission.job, submission.joins, spec["rank"]
    assert job.ray is not None
    members = [] if joins else layout.beside_head(job) if rented else layout.workers(job)
    group = members[rank - 1] if rank else layout.HEAD
    role, elastic = layout.role(job, group), layout.is_elastic(job)
    ray: RaySpec = {
        "start": role.start,
        "provides": role.provides if rented else _share(job, group) | role.provides,
        "members": members,
        "apart": layout.apart(job) if rented else [],
        "wait_for": job.ray.wait_for_nodes or job.nodes,
        "wait_timeout": job.ray.wait_timeout,
        "elastic": elastic,
        "driver": job.ray.driver,
        "scaling": _scaling(submission) if rented and any(layout.room_to_grow(job)) else None,
        "joins": None,
    }
    if joins:
        head: Peers = {
            "leader": [joins.leader],
            "token": joins.token,
            "ports": [*joins.ports],
            "timeout": joins.timeout,
        }
        ray["joins"] = {"worker": joins.worker, "attempt": joins.attempt, "peers": head}
    spec["ray"] = ray
    if spec["demand"] is None and role.setup:  # Such nodes share one workspace, where only the first runs `setup`.
        ray["start"] = f"(\n{role.setup}\n)\n{role.start or 'ray start'}"
    elif spec["demand"] is not None and any(one.setup for one in (job.ray.head, *job.ray.workers)):
        parts = [job.setup, 'cd "$FARCAST_WORKSPACE"' if job.setup else ":", role.setup]
        spec["setup"] = {"phase": "setup", "text": "\n".join(filter(None, parts)), "timeout": job.setup_timeout}
        own = (role.setup or "").encode(errors="replace")
        spec["setup_key"] = spec["setup_key"] and f"{spec['setup_key']} {digest_of(own)}"


def _share(job: Job, group: int) -> dict[str, Any]:
    """The resources that Ray gets on a machine that may have other users: only what the job asked for."""
    machine, share = layout.resources(job, group), dict[str, Any]()
    if machine.cpus:
        share["CPU"] = math.ceil(machine.cpus)
    if machine.memory:
        share["object_store_memory"] = max(80 * 2**20, int(machine.memory * _OBJECT_STORE * 2**30))
        share["memory"] = int(machine.memory * (1 - _OBJECT_STORE) * 2**30)
    return share


def _scaling(submission: Submission) -> "Scaling":
    job = submission.job
    assert job.ray is not None
    room, kinds = layout.room_to_grow(job), []
    for number, group in enumerate(layout.groups(job)):
        has: dict[str, Any] = {}
        for offer in submission.worker_offers[number][:1] if submission.worker_offers else ():
            memory = (offer.memory or 0) * (1 - _OBJECT_STORE) * 2**30
            has = {"CPU": offer.cpus or 1, "GPU": offer.gpus_per_node, "memory": memory}
        provides = {name: amount for name, amount in (has | group.provides).items() if amount}
        kinds.append({"name": f"{number}-{group.name or 'workers'}", "provides": provides, "most": room[number]})
    most = len(layout.workers(job)) + sum(room)
    return {
        "groups": kinds,
        "most": most if job.ray.max_workers is None else min(most, job.ray.max_workers),
        "idle": _IDLE if job.ray.worker_idle_timeout is None else job.ray.worker_idle_timeout,
        "speed": float(job.ray.autoscaler.get("upscaling_speed", 1)),
    }
