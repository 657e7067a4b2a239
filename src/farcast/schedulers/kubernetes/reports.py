"""Joins what Kubernetes says about pods with what their runners say about jobs."""

import time
from collections.abc import Mapping, Sequence

from farcast.model.errors import FarcastError
from farcast.model.launch import Launch, NodeReport
from farcast.runner.protocol.events import Event
from farcast.runner.protocol.outcomes import outcome, reported_ending
from farcast.runner.protocol.spec import Outcome
from farcast.schedulers.base import ANSWER_TIMEOUT
from farcast.schedulers.kubernetes.namespace import Namespace, PodStatus
from farcast.schedulers.kubernetes.routes import PodRoute
from farcast.schedulers.kubernetes.states import Termination
from farcast.transport.agent import AgentClient, AgentSession
from farcast.transport.parallel import try_each
from farcast.transport.session import Sessions

_UNEXPLAINED = ("lost", "node_failure")
"""The causes that a runner reports for any end from outside. Kubernetes knows the real one."""


def reports_of(
    sessions: Sessions,
    namespace: Namespace,
    launches: Sequence[Launch],
    routes: Sequence[Sequence[PodRoute]],
    statuses: Mapping[PodRoute, PodStatus],
    deadline: float | None,
    *,
    durable: bool,
) -> list[list[NodeReport]]:
    def report(key: tuple[int, int]) -> NodeReport:
        launch, rank, route = launches[key[0]], key[1], routes[key[0]][key[1]]
        status, folder = statuses[route], launch.folder(rank)
        if not launch.submitted:
            return NodeReport()
        if not status.container and not status.termination:
            return NodeReport([], waiting=namespace.explain(status))
        events = None
        if status.container or durable:
            # A runner on a volume shows no lock to another pod, so only Kubernetes can vouch for its death.
            gone = {folder: _outcome(status.termination, rank)} if status.termination and not status.container else None
            events = AgentClient(sessions, route, timeout=ANSWER_TIMEOUT).status(folders=[folder], gone=gone)[folder]
        if status.termination:
            return NodeReport(_with_pod_reason(events, status.termination, rank))
        return NodeReport(events)

    keys = [(number, rank) for number, some in enumerate(routes) for rank in range(len(some))]
    seconds = None if deadline is None else max(0, deadline - time.monotonic())
    answers = try_each(report, keys, seconds, name=lambda key: routes[key[0]][key[1]].name)
    found = {
        key: NodeReport(unreachable=str(one)) if isinstance(one, FarcastError) else one for key, one in answers.items()
    }
    reports = [[found[number, rank] for rank in range(len(some))] for number, some in enumerate(routes)]
    meeting = [
        (number, rank)
        for number, some in enumerate(routes)
        if len(some) > 1
        and all(statuses[route].container for route in some)
        and all(map(_awaits_others, reports[number]))
        for rank in range(len(some))
    ]

    def confirm(key: tuple[int, int]) -> None:
        with sessions.borrow(routes[key[0]][key[1]]) as session:
            AgentSession(session).confirm(folder=launches[key[0]].folder(key[1]))

    try_each(confirm, [] if durable else meeting, seconds, name=lambda key: routes[key[0]][key[1]].name)
    return list(map(_end_unstarted_gang, reports))


def _awaits_others(report: NodeReport) -> bool:
    """Returns whether a pod has its job and has not begun. If all do, only the network can keep them apart."""
    return report.events is not None and not (report.has_started or report.ending)


def _outcome(termination: Termination, rank: int) -> Outcome:
    return outcome(termination.cause, termination.message, rank, termination.exit_code)


def _with_pod_reason(events: list[Event] | None, termination: Termination, rank: int) -> list[Event]:
    if not events:
        return [reported_ending(_outcome(termination, rank))]
    if termination.is_deletion and "interrupted" in (event["event"] for event in events[-3:]):
        termination = Termination("cancelled", termination.message)  # It was deleted while it could have gone on.
    return [
        {**event, **_outcome(termination, rank)}
        if event["event"] == "ended" and event["cause"] in _UNEXPLAINED and event["node"] == rank
        else event
        for event in events
    ]


def _end_unstarted_gang(reports: list[NodeReport]) -> list[NodeReport]:
    """Ends all ranks if one has ended before any started, because the others would wait for it for ever.

    Once any has started, all have, even those whose pod Kubernetes does not yet show as running.
    """
    ending = next((report.ending for report in reports if report.ending), None)
    if ending is None or any(report.has_started for report in reports):
        return reports
    nothing = NodeReport([reported_ending(ending)])
    return [report if report.ending or report.unreachable else nothing for report in reports]
