"""Which kind of machine each node of a Ray job is. Groups are numbered from 0 in `ray.workers`. Pure."""

from typing import Any

from msgspec.structs import replace

from farcast.model.errors import InputError
from farcast.model.job import Job, Retry
from farcast.model.ray import Ray, RayHead, RayWorkers
from farcast.model.resources import Machine, Resources

HEAD = -1
"""In place of a group's number."""
_PLAIN = Machine()


def groups(job: Job) -> list[RayWorkers]:
    """With `min_workers` and `max_workers` worked out: nodes that no group asks for belong to the first."""
    assert job.ray is not None
    first, *others = job.ray.workers or (RayWorkers(),)
    least = max(first.min_workers, job.nodes - 1 - sum(group.min_workers for group in others))
    found = [replace(first, min_workers=least), *others]
    return [replace(group, max_workers=max(group.max_workers or 0, group.min_workers)) for group in found]


def workers(job: Job) -> list[int]:
    """The group of each worker of the minimum."""
    return [number for number, group in enumerate(groups(job)) for _ in range(group.min_workers)]


def room_to_grow(job: Job) -> list[int]:
    """For each group, how many workers it may have above its minimum."""
    assert job.ray is not None
    spare = None if job.ray.max_workers is None else max(0, job.ray.max_workers - len(workers(job)))
    each = [(group.max_workers or 0) - group.min_workers for group in groups(job)]
    return each if spare is None else [min(spare, room) for room in each]


def is_elastic(job: Job) -> bool:
    assert job.ray is not None
    return any(room_to_grow(job)) if job.ray.elastic is None else job.ray.elastic


def role(job: Job, group: int) -> RayHead:
    assert job.ray is not None
    return job.ray.head if group == HEAD else groups(job)[group]


def resources(job: Job, group: int) -> Resources:
    own = role(job, group).resources
    return replace(job.resources, **{name: getattr(own, name) for name in differences(own)})


def differences(machine: Machine) -> list[str]:
    return [name for name in Machine.__struct_fields__ if getattr(machine, name) != getattr(_PLAIN, name)]


def by_rank(job: Job) -> list[Job]:
    """Each node as a job of its own."""
    kinds = {group: replace(job, nodes=1, ray=None, resources=resources(job, group)) for group in {HEAD, *workers(job)}}
    return [kinds[group] for group in (HEAD, *workers(job))]


def is_mixed(job: Job) -> bool:
    """Whether some node needs other than the job's `resources`."""
    return job.ray is not None and any(resources(job, group) != job.resources for group in {HEAD, *workers(job)})


def uniform(job: Job) -> Job:
    """For a scheduler whose nodes are all alike: each is enough for any of the kinds."""
    if job.ray is None or not is_mixed(job):
        return job
    kinds = [resources(job, group) for group in (HEAD, *dict.fromkeys(workers(job)))]
    wanted = {}
    for name in Machine.__struct_fields__:
        given = [value for kind in kinds if (value := getattr(kind, name)) != getattr(_PLAIN, name)]
        if name == "gpus" and len({gpus.names for gpus in given if gpus.names}) > 1:
            raise InputError("the nodes of a job are all alike there, and `ray` names several GPU models. Keep one.")
        if name == "gpus" and given:
            names = next((gpus.names for gpus in given if gpus.names), ())
            wanted[name] = replace(max(given, key=lambda gpus: gpus.count or gpus.total or 0), names=names)
        elif given:
            wanted[name] = max(given) if name in ("cpus", "memory", "shared_memory", "disk") else given[-1]
    return replace(job, resources=replace(job.resources, **wanted))


def alike(job: Job) -> Job:
    """`uniform`, with no difference left between the groups: a cloud rents them all at once."""
    if (ray := job.ray) is None:
        return job
    workers = tuple(replace(group, resources=_PLAIN) for group in ray.workers)
    return replace(uniform(job), ray=replace(ray, head=replace(ray.head, resources=_PLAIN), workers=workers))


def beside_head(job: Job) -> list[int]:
    """Of `workers`, those that a cloud can rent together with the head."""
    return [group for group in workers(job) if resources(job, group) == resources(job, HEAD)]


def apart(job: Job) -> list[int]:
    """The rest of them."""
    return [group for group in workers(job) if resources(job, group) != resources(job, HEAD)]


def rented_singly(job: Job) -> list[int]:
    """For each group, the most workers that are rented besides the job's own machines."""
    return [apart(job).count(group) + room for group, room in enumerate(room_to_grow(job))]


def first_rental(job: Job) -> Job:
    """What is rented for the job itself."""
    if job.ray is None:
        return job
    return replace(job, nodes=1 + len(beside_head(job)), resources=resources(job, HEAD), ray=None)


def worker_job(job: Job, group: int) -> Job:
    """Returns the job of one worker that is submitted apart from its head. That worker is its job's first node."""
    own = role(job, group)
    ray = Ray(head=RayHead(provides=own.provides, setup=own.setup, start=own.start), elastic=is_elastic(job))
    machine = replace(resources(job, group), persistent_disk=None)
    unset: dict[str, Any] = dict.fromkeys(("prepare", "teardown", "timeout", "max_cost", "cluster", "test"))
    return replace(job, nodes=1, resources=machine, ray=ray, retry=Retry(), notify=(), on_idle="down", **unset)
