"""What jobs use of their nodes at this moment, and what a target has free."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from farcast.lifecycle import inventory
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, NotYetError
from farcast.model.history import Sample
from farcast.model.usage import Claim, NodeUsage, TargetUsage
from farcast.runner.protocol.answers import Latest
from farcast.transport.channel import Route
from farcast.transport.parallel import Task, try_each

_TIMEOUT = 10


def of_jobs(context: NodeContext, jobs: Sequence[str]) -> list[NodeUsage]:
    """Asks each route once. The nodes then take a sample each second, for as long as they are asked."""
    launches = [context.jobs.latest_launch(job) for job in jobs]
    ranks = [(one, rank) for one in launches if context.has_files(one) for rank in range(len(one.placements))]
    folders: dict[Route, list[str]] = {}
    for launch, rank in ranks:
        folders.setdefault(context.route(launch, rank), []).append(launch.folder(rank))

    def ask(route: Route) -> dict[str, Latest]:
        return context.agent(route).usage(folders=folders[route])

    answers, found = try_each(ask, folders, _TIMEOUT, lambda route: route.name), []
    for launch, rank in ranks:
        usage = NodeUsage(job=launch.job, node=rank, host=launch.placements[rank].host)
        if isinstance(answer := answers[context.route(launch, rank)], FarcastError):
            found.append(replace(usage, problem=None if isinstance(answer, NotYetError) else str(answer)))
        else:
            latest = answer[launch.folder(rank)]
            sample = msgspec.convert(latest["sample"], Sample | None)
            found.append(replace(usage, host=latest["host"] or usage.host, sample=sample))
    return found


def of_target(context: NodeContext, name: str) -> TargetUsage:
    """The scheduler knows what is held, and the nodes' folders which of that is a job of Farcast's, by what name."""
    scheduler = context.scheduler(inventory.target_named(context, name))
    asking = Task(scheduler.usage)
    jobs = {one.status.id: one for one in inventory.find(context, name, active=True) if one.status.active}
    usage = asking.result()
    claims = {claim.job: claim for claim in usage.claims}
    for job, found in reversed(jobs.items()):
        hosts = tuple(dict.fromkeys(placement.host for placement in found.launch.placements))
        claim = claims.get(job) or Claim(job=job, name="", state="queued", hosts=hosts)
        claims[job] = replace(claim, name=found.status.name, state=found.status.state, reason=found.status.reason)
    return replace(
        usage, claims=sorted(claims.values(), key=lambda claim: (claim.job not in jobs, claim.state == "queued"))
    )
