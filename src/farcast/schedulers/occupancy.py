"""Adds up what is held and free on the hosts of a target. Pure."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from farcast.model.errors import FarcastError
from farcast.model.units import counted
from farcast.model.usage import Claim, HostRoom, TargetUsage
from farcast.runner.protocol.answers import Load
from farcast.runner.protocol.batch import SiteLoad, SiteNode


def of_queues(target: str, loads: Mapping[str, Load | FarcastError]) -> TargetUsage:
    """The usage of hosts without a scheduler, from their runners' own queues."""
    rooms, claims = [], []
    for host, load in loads.items():
        if isinstance(load, FarcastError):
            rooms.append(HostRoom(host=host, note=str(load)))
            continue
        facts, held = load["facts"], [ticket for ticket in load["tickets"] if ticket["held"] is not None]
        leased = {index for ticket in held for index in ticket["held"] or ()}
        rooms.append(
            HostRoom(
                host=host,
                cpus=facts["cpus"],
                free_cpus=max(0, facts["cpus"] - sum(ticket["cpus"] for ticket in held)),
                memory=facts["memory"],
                free_memory=max(0, facts["memory"] - sum(ticket["memory"] for ticket in held)),
                gpus=len(facts["gpus"]),
                free_gpus=sum(gpu["index"] not in leased for gpu in facts["gpus"]),
                gpu_name=", ".join(dict.fromkeys(gpu["name"] for gpu in facts["gpus"])) or None,
                gpu_use={index: (use[0], use[1]) for index, use in load["gpus"].items()},
                note=facts["gpu_problem"],
            )
        )
        claims += [
            Claim(
                job=ticket["folder"].partition("-")[0],
                name="",
                state="queued" if ticket["held"] is None else "running",
                hosts=(host,),
                gpus=ticket["gpus"],
                cpus=ticket["cpus"],
                memory=ticket["memory"],
            )
            for ticket in sorted(load["tickets"], key=lambda ticket: ticket["priority"])
        ]
    return TargetUsage(target=target, hosts=rooms, claims=by_job(claims))


def of_site(target: str, load: SiteLoad) -> TargetUsage:
    """A batch system may have thousands of nodes, so those of one pool and kind of GPU are added up."""
    pools: dict[tuple[str, str], list[SiteNode]] = {}
    for node in load["nodes"]:
        pools.setdefault((node["pool"], node["gpu_name"]), []).append(node)
    claims = [
        Claim(
            job=(own := load["own"].get(job["handle"].partition(".")[0])) or job["handle"],
            name=job["name"],
            state="queued" if job["is_waiting"] else "running",
            hosts=tuple(job["hosts"]),
            cpus=job["takes"][0],
            memory=job["takes"][1],
            gpus=job["takes"][2],
            reason=job["reason"] or None,
            user=None if own else job["user"],
        )
        for job in load["jobs"]
    ]
    return TargetUsage(target=target, hosts=[_pool(*key, nodes) for key, nodes in sorted(pools.items())], claims=claims)


def _pool(name: str, gpu_name: str, nodes: list[SiteNode]) -> HostRoom:
    usable = [node for node in nodes if node["is_open"]]
    has = [sum(node["has"][index] for node in nodes) for index in range(3)]
    free = [sum(max(0, node["has"][index] - node["held"][index]) for node in usable) for index in range(3)]
    idle, closed = sum(not any(node["held"]) for node in usable), len(nodes) - len(usable)
    return HostRoom(
        host=name,
        cpus=has[0],
        free_cpus=free[0],
        memory=has[1],
        free_memory=free[1],
        gpus=int(has[2]),
        free_gpus=int(free[2]),
        gpu_name=gpu_name or None,
        note=f"{idle} of {counted(len(nodes), 'node')} idle" + (f", {closed} closed" if closed else ""),
    )


def by_job(claims: Iterable[Claim]) -> list[Claim]:
    """Joins the claims that one job has on several hosts."""
    joined: dict[str, Claim] = {}
    for claim in claims:
        if first := joined.get(claim.job):
            sums = {name: getattr(first, name) + getattr(claim, name) for name in ("gpus", "cpus", "memory")}
            claim = replace(first, hosts=tuple(dict.fromkeys(first.hosts + claim.hosts)), **sums)
        joined[claim.job] = claim
    return list(joined.values())
