"""The jobs that a target's nodes have, whoever has sent them."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from farcast.fleet import is_for_rent
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state.assess import assess
from farcast.lifecycle.targets import Targets
from farcast.model.errors import FarcastError, InputError
from farcast.model.launch import Launch, NodeReport, RankPlacement, Target
from farcast.model.status import JobStatus, Outputs
from farcast.runner.protocol.answers import FolderSummary
from farcast.schedulers.capabilities import WithQueue, WithTransientNodes
from farcast.transport.parallel import try_each

_ID = re.compile(r"[a-z0-9]{1,40}")
"""An id names files on the client, so no other is taken from a node."""


class Found(Struct, frozen=True):
    launch: Launch
    """The job's latest on this target, with the hosts as this client names them."""
    status: JobStatus
    ranks: frozenset[int]
    """Those whose folders have been seen."""


def target_named(context: NodeContext, name: str) -> Target:
    if is_for_rent(target := Targets(context).get(name)):
        raise InputError("only the client that has rented a machine can log in to it. `farcast clusters` lists yours.")
    return target


def find(context: NodeContext, name: str, *, active: bool = False) -> list[Found]:
    """Returns the newest first. It warns of each host that does not answer, and raises if none does."""
    places = context.scheduler(target_named(context, name)).places_of_jobs()

    def ask(index: int) -> list[FolderSummary]:
        target, host = places[index]
        return context.scheduler(target).folders_on(host, active=active)

    answers = try_each(ask, range(len(places)))
    problems = [answer for answer in answers.values() if isinstance(answer, FarcastError)]
    if problems and len(problems) == len(places):
        raise problems[0]
    for problem in problems:
        context.warn(f"{str(problem).rstrip('.')}. Its jobs are left out.")
    jobs: dict[str, list[tuple[Target, str, FolderSummary]]] = {}
    for index, answer in answers.items():
        for folder in () if isinstance(answer, FarcastError) else answer:
            if _ID.fullmatch(folder["job"]) and _ID.fullmatch(folder["sweep"] or "none"):
                jobs.setdefault(folder["job"], []).append((*places[index], folder))
    found = _as_scheduled(context, [_found(folders) for folders in jobs.values()])
    return sorted(found, key=lambda one: -one.status.created)


def statuses(context: NodeContext, name: str) -> list[JobStatus]:
    """A sweep is one row, which stands for its trial workers."""
    rows: dict[str, JobStatus] = {}
    for status in (found.status for found in find(context, name)):
        if status.group is None:
            rows[status.id] = status
            continue
        first = rows.get(status.group)
        shown = status if first is None or _urgency(status) > _urgency(first) else first
        nodes = status.nodes + (first.nodes if first else 0)
        rows[status.group] = replace(shown, id=status.group, kind="sweep", group=None, nodes=nodes)
    return list(rows.values())


def _urgency(status: JobStatus) -> tuple[bool, ...]:
    return status.state == "running", status.active, status.started is not None, status.state != "succeeded"


def _found(folders: list[tuple[Target, str, FolderSummary]]) -> Found:
    attempt = max(folder["attempt"] for _, _, folder in folders)
    # Hosts that share Farcast's folder all list a job, and the one that runs it comes last.
    ordered = sorted(folders, key=lambda one: (one[2]["here"], one[1] in one[2]["hosts"]))
    ranks = {folder["rank"]: (host, folder) for _, host, folder in ordered if folder["attempt"] == attempt}
    target, _, first = next(one for one in reversed(ordered) if one[2]["attempt"] == attempt)
    hosts = [ranks[rank][0] if rank in ranks else host for rank, host in enumerate(first["hosts"])]
    launch = Launch(
        job=first["job"],
        attempt=attempt,
        target=target,
        cluster=first["cluster"],
        named=first["named"],
        seats=tuple(RankPlacement(host=host) for host in hosts),
        priority=0,
        token="",
        submitted=True,
    )
    status = JobStatus(
        id=launch.job,
        name=first["name"],
        state="queued",
        exit_code=None,
        reason=None,
        target=target.name,
        cluster=launch.cluster,
        attempts=attempt,
        project=first["project"],
        nodes=len(hosts),
        created=first["arrived"],
        outputs="delivered" if any(folder["delivered"] for _, folder in ranks.values()) else "none",
        group=first["sweep"],
    )
    reports = [
        NodeReport(ranks[rank][1]["events"]) if rank in ranks else NodeReport(unreachable=f"{host} has not listed it")
        for rank, host in enumerate(hosts)
    ]
    return Found(launch, _assessed(launch, status, reports), frozenset(ranks))


def _assessed(launch: Launch, status: JobStatus, reports: Sequence[NodeReport]) -> JobStatus:
    if (found := assess(launch, reports)) is None:
        return replace(status, unreachable=reports[0].unreachable if reports else None)
    outputs: Outputs = "delivered" if found.uploaded else "none"
    return replace(
        status,
        state=found.state,
        exit_code=found.exit_code,
        reason=found.reason,
        attempts=found.attempt,
        started=found.started,
        ended=found.ended,
        unreachable=found.unreachable,
        outputs=status.outputs if status.outputs == "delivered" else "waiting" if found.files else outputs,
    )


def _as_scheduled(context: NodeContext, found: list[Found]) -> list[Found]:
    """Only its scheduler knows why a job waits, and that one has ended whose runner had no time to say so."""
    by_scheduler: dict[object, list[Found]] = {}
    for one in (one for one in found if one.status.active and len(one.ranks) == one.status.nodes):
        if isinstance(scheduler := context.scheduler(one.launch.target), WithQueue | WithTransientNodes):
            by_scheduler.setdefault(scheduler, []).append(one)
    fresh = {}
    for own in by_scheduler.values():
        launches = [one.launch for one in own]
        observed = context.scheduler(launches[0].target).observe(launches, seconds=None, may_prompt=True)
        for one, reports in zip(own, observed, strict=True):
            fresh[one.launch.job] = replace(one, status=_assessed(one.launch, one.status, reports))
    return [fresh.get(one.launch.job, one) for one in found]
