"""Sends a job and its files to its nodes. Every scheduler that can reach an agent does it this way."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from farcast.data.meter import Meter
from farcast.data.upload import size_of_upload, upload
from farcast.model.launch import Launch, RankPlacement, Snapshot
from farcast.model.submission import Submission
from farcast.model.transfers import remote_transfers
from farcast.runner.protocol.machine import Probe as Probe
from farcast.schedulers.base import ANSWER_TIMEOUT, Scheduler, SchedulerContext
from farcast.schedulers.renamed import accepts_released_keywords
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route
from farcast.transport.parallel import do_each

if TYPE_CHECKING:
    from farcast.runner.protocol.requests import Submit, WarmUp
    from farcast.runner.protocol.spec import Spec

_WORTH_AWAITING = 2**20
_WORTH_FETCHING, _WORTH_SHARING = 2**18, 2**22
"""Nodes copy from each other if each lacks at least the first size, and the client is spared at least the second."""


@accepts_released_keywords
def probe(context: SchedulerContext, route: Route, snapshots: Sequence[str], then: "WarmUp | None" = None) -> Probe:
    """`then` saves the round trip of `warm_up`, on a node that is sure to get the job if any does."""
    # Long enough for nvidia-smi to wake a driver up.
    return context.agent(route, timeout=3 * ANSWER_TIMEOUT).probe(snapshots=list(snapshots), then=then)


def warm_up(context: SchedulerContext, route: Route, *, environment: bool = False, cluster: str | None = None) -> None:
    """Lets the agent get ready for a job, and check the cluster's workspace, while the client reads its files."""
    with context.sessions.borrow(route) as session:
        AgentSession(session).warm_up(environment=environment, cluster=cluster)


@accepts_released_keywords
def send_snapshots(
    context: SchedulerContext, route: Route, snapshots: Sequence[Snapshot], probed: Probe | None, meter: Meter
) -> None:
    """Uploads snapshots. A small upload is not waited for, since the answer to the next request vouches for it."""
    if probed is None:
        probed = _probe_for(context, route, snapshots)
    held, sent = set(probed["snapshots"]), 0
    with context.sessions.borrow(route) as session:
        for snapshot in snapshots:
            sent += upload(session, context.snapshots, snapshot, held, meter, empty=probed["empty"] and not sent)
            held.add(snapshot.id)
        if sent > _WORTH_AWAITING:
            AgentSession(session).flush()


@accepts_released_keywords
def share_snapshots(
    scheduler: Scheduler,
    placements: Sequence[RankPlacement],
    snapshots: Sequence[Snapshot],
    probes: Mapping[str, Probe],
) -> dict[str, Probe]:
    """Has the probed nodes pass the files to each other, if that pays. Returns the probes as they are afterwards."""
    context = scheduler.scheduler_context
    hosts = {placement.host: placement for placement in placements if placement.host in probes}
    if scheduler.sharing_ports is None or len(hosts) < 2:
        return dict(probes)
    held = {host: frozenset(probes[host]["snapshots"]) for host in hosts}
    sizes = {has: sum(size_of_upload(context.snapshots, one, has) for one in snapshots) for has in {*held.values()}}
    needy = [host for host in hosts if sizes[held[host]] > _WORTH_FETCHING]
    if sum(sorted(sizes[held[host]] for host in needy)[:-1]) < _WORTH_SHARING:
        return dict(probes)
    from farcast.schedulers.broadcast import Node, broadcast

    holders = [host for host in hosts if not sizes[held[host]]][: len(needy)]
    nodes = {
        host: Node(
            scheduler.route(host),
            probes[host],
            hosts[host].addresses or probes[host]["facts"]["addresses"],
            sizes[held[host]],
        )
        for host in holders + needy
    }
    others = {host: probed for host, probed in probes.items() if host not in nodes}

    def upload_to(node: Node, meter: Meter) -> None:
        send_snapshots(context, node.route, snapshots, node.probe, meter)

    return others | broadcast(context, nodes, snapshots, scheduler.sharing_ports, upload_to)


def submit_to_agents(
    scheduler: Scheduler,
    launch: Launch,
    submission: Submission,
    specs: "Sequence[Spec]",
    secrets: dict[str, str],
    probes: Mapping[str, Probe],
    *,
    start: bool = True,
) -> dict[int, list[str]]:
    """Sends the files and the job to nodes that are up. `probes` has the hosts that have been probed already.

    With `start`, the agents start the runners. Without it, the scheduler does, with the command returned for each rank.
    """
    routes, context = scheduler.ranks_by_route(launch), scheduler.scheduler_context
    if len(routes) > 1:
        unasked = {launch.placements[ranks[0]].host for ranks in routes.values()} - probes.keys()
        asked = do_each(lambda host: _probe_for(context, scheduler.route(host), submission.snapshots), unasked)
        probes = share_snapshots(scheduler, launch.placements, submission.snapshots, {**probes, **asked})

    def send(route: Route) -> None:
        send_snapshots(
            context, route, submission.snapshots, probes.get(launch.placements[routes[route][0]].host), meter
        )
        if remote_transfers(submission.job):
            from farcast.schedulers.provisions import provide_rclone

            provide_rclone(context, route, submission.job, secrets)
        if submission.environment and submission.environment.needs_index:
            from farcast.schedulers.environments import provide_environment

            provide_environment(context, route, [specs[rank] for rank in routes[route]], secrets)

    def submit(route: Route) -> dict[int, list[str]]:
        requests: list[Submit] = [
            {"folder": launch.folder(rank), "spec": specs[rank], "secrets": secrets, "start": start}
            for rank in routes[route]
        ]
        with context.sessions.borrow(route) as session:
            return dict(zip(routes[route], AgentSession(session).submit(requests), strict=True))

    # No node gets the job before all have its files, so that a failed upload leaves nothing started.
    with Meter("Uploading", context.listener) as meter:
        do_each(send, routes)
    return {rank: command for answer in do_each(submit, routes).values() for rank, command in answer.items()}


def _probe_for(context: SchedulerContext, route: Route, snapshots: Sequence[Snapshot]) -> Probe:
    history = [known for snapshot in snapshots for known in context.snapshots.history(snapshot.source)]
    return probe(context, route, [*(snapshot.id for snapshot in snapshots), *history])
