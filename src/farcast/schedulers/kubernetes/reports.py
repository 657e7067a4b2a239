"""Joins what Kubernetes says about pods with what their runners say about jobs."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from farcast.model.errors import FarcastError
from farcast.model.launch import Launch, NodeReport
from farcast.schedulers.base import ANSWER_TIMEOUT
from farcast.schedulers.kubernetes.namespace import Namespace, PodStatus
from farcast.schedulers.kubernetes.routes import PodRoute
from farcast.schedulers.kubernetes.states import Termination
from farcast.transport.parallel import try_each
from farcast.transport.session import Sessions

_UNEXPLAINED = ("lost", "node_failure")
"""How a runner sees any end that came from outside."""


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
            events = sessions.ask(route, "status", patience=ANSWER_TIMEOUT, folders=[folder], gone=gone)["events"][
                folder
            ]
        if status.termination:
            return NodeReport(_explained(events, status.termination, rank))
        return NodeReport(events)

    keys = [(number, rank) for number, some in enumerate(routes) for rank in range(len(some))]
    seconds = None if deadline is None else max(0, deadline - time.monotonic())
    answers = try_each(report, keys, seconds, name=lambda key: routes[key[0]][key[1]].name)
    found = {
        key: NodeReport(unreachable=str(one)) if isinstance(one, FarcastError) else one for key, one in answers.items()
    }
    return [_together([found[number, rank] for rank in range(len(some))]) for number, some in enumerate(routes)]


def _outcome(termination: Termination, rank: int) -> dict[str, Any]:
    return {
        "cause": termination.cause,
        "exit_code": termination.exit_code,
        "message": termination.message,
        "node": rank,
    }


def _explained(events: list[dict[str, Any]] | None, termination: Termination, rank: int) -> list[dict[str, Any]]:
    if not events:
        return [{"event": "ended", **_outcome(termination, rank), "files": 0, "bytes": 0}]
    return [
        event | _outcome(termination, rank)
        if event["event"] == "ended" and event["cause"] in _UNEXPLAINED and event["node"] == rank
        else event
        for event in events
    ]


def _together(reports: list[NodeReport]) -> list[NodeReport]:
    """Runners that have not met would wait for one that has ended.

    Once any has started, all have, even those whose pod Kubernetes does not yet show as running.
    """
    ending = next((report.ending for report in reports if report.ending), None)
    if ending is None or any(report.has_started for report in reports):
        return reports
    nothing = NodeReport([ending | {"files": 0, "bytes": 0}])
    return [report if report.ending or report.unreachable else nothing for report in reports]
