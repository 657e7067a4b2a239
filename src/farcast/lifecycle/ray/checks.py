"""What a `ray` section asks for that cannot be had."""

from collections.abc import Callable

from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.model import layout
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.launch import Target


def completed(job: Job) -> Job:
    """Returns the job with `nodes` counting the head and the minimum of workers, and with amounts as numbers."""
    ray = job.ray
    assert ray is not None
    nodes = 1 + len(layout.workers(job))
    if 1 < job.nodes < nodes:
        raise InputError(
            f"`nodes` is {job.nodes}, but the head and the `min_workers` of `ray.workers` make {nodes}. "
            "Leave `nodes` out, or lower `min_workers`."
        )
    if job.setup_mode == "inline" and job.setup:
        raise InputError("with `setup_mode: inline`, Ray would start before `setup` has run. Set `setup_mode=always`.")
    if job.resources.gpus and job.resources.gpus.total and job.nodes == 1:
        raise InputError("a Ray job has to know its number of nodes. Give `nodes`, or `gpus.count` for `gpus.total`.")
    if (ray.wait_for_nodes or 0) > nodes + sum(layout.room_to_grow(job)):
        raise InputError(
            f"`ray.wait_for_nodes` is {ray.wait_for_nodes}, and the job never has so many. Lower it, or add workers."
        )
    _number(ray.autoscaler.get("upscaling_speed", 1), "ray.autoscaler.upscaling_speed")
    roles = {"ray.head": ray.head} | {f"ray.workers.{number}": group for number, group in enumerate(ray.workers)}
    head, *workers = (
        replace(role, provides={name: _number(n, f"{key}.provides.{name}") for name, n in role.provides.items()})
        for key, role in roles.items()
    )
    return replace(job, nodes=nodes, ray=replace(ray, head=head, workers=tuple(workers)))


def for_trials(job: Job, warn: Callable[[str], None]) -> Job:
    """A trial worker starts Ray anew for each trial, with no client to help it."""
    ray = job.ray
    assert ray is not None
    if ray.driver == "client":
        raise InputError("the trials of a sweep run on the nodes. Set `ray.driver=head`.")
    if layout.is_elastic(job) or any(layout.room_to_grow(job)):
        warn("in a sweep Ray keeps its minimum of workers, and is not elastic.")
    workers = tuple(replace(group, max_workers=None) for group in ray.workers)
    return completed(replace(job, ray=replace(ray, workers=workers, elastic=False)))


def refuse_on(job: Job, target: Target) -> None:
    if job.ray and not is_for_rent(target) and (job.ray.wait_for_nodes or 0) > job.nodes:
        raise InputError(
            f"`ray.wait_for_nodes` is {job.ray.wait_for_nodes}, and on {target.name} the job has only its minimum of "
            f"{job.nodes}. Raise `min_workers`, or use a cloud, where Ray's autoscaler adds workers."
        )


def warnings(job: Job, target: Target, *, mixes_machines: bool) -> list[str]:
    ray, rented, found = job.ray, is_for_rent(target), []
    assert ray is not None
    grows = any(layout.room_to_grow(job))
    if grows and not rented:
        found.append(f"Ray's autoscaler adds workers only on clouds, so on {target.name} the job keeps its minimum.")
    if not mixes_machines and len({repr(node.resources) for node in layout.by_rank(job)}) > 1:
        found.append(f"on {target.name} all nodes of a job are alike, so each gets the most that any of them asks for.")
    unused = [f"ray.{key}" for key in ("init", "remote", "launcher") if getattr(ray, key)]
    if unused:
        found.append(
            f"`{'`, `'.join(unused)}`: no effect here, because Farcast does not make those calls for a script."
        )
    unused = [f"ray.autoscaler.{key}" for key in ray.autoscaler if key != "upscaling_speed"]
    if unused:
        found.append(f"`{'`, `'.join(unused)}`: no effect, because Farcast rents and sets up the machines itself.")
    return found


def _number(value: object, key: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = -1
    if not 0 <= number < float("inf"):
        raise InputError(f"`{key}` is {value!r}. Give a number that is 0 or more.")
    return number
