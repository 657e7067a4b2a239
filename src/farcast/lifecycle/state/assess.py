"""What the nodes' reports say about a launch as a whole. Pure."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from farcast.model.launch import Launch, NodeReport
from farcast.model.record import END_STATES, EndCode, end_code
from farcast.model.status import State

Ending = dict[str, Any]

_PHASES = {"image": "pulling the image", "inputs": "fetching inputs", "restore": "restoring outputs"}
_PHASES |= {"ray": "starting Ray", "driver": "waiting for a client to run its script, as `farcast wait` does"}
_DEATHS = ("lost", "node_failure")
_NOT_STEPS = ("notice", "ray")


class Assessment(Struct, frozen=True, kw_only=True):
    state: State
    attempt: int
    reason: str | None = None
    exit_code: int | None = None
    cause: EndCode | None = None
    """How the launch ended. It is None while the launch is active."""
    ran: bool = False
    """The first node's last attempt got as far as the `run` script."""
    blamed: int | None = None
    """The rank on which the launch went wrong."""
    started: float | None = None
    ended: float | None = None
    silent: tuple[int, ...] = ()
    """The ranks of an ended launch that have not been heard to end."""
    files: int = 0
    """How many output files are only on the nodes."""
    uploaded: bool = False
    paused: str | None = None
    """Why a node could not upload its outputs."""
    unreachable: str | None = None


def assess(launch: Launch, reports: Sequence[NodeReport]) -> Assessment | None:
    """Returns None if no node answered. A launch has ended once every node that answers says so."""
    heard = {rank: report for rank, report in enumerate(reports) if report.unreachable is None}
    if not heard:
        return None
    events = [event for report in heard.values() for event in report.events or ()]
    endings = {rank: ending for rank, report in heard.items() if (ending := _ending(rank, report))}
    common: dict[str, Any] = {
        "attempt": max([launch.attempt, *(event["attempt"] for event in events if "attempt" in event)]),
        "started": next((event["time"] for event in events if event["event"] == "started"), None),
        "unreachable": next((report.unreachable for report in reports if report.unreachable), None),
    }
    if len(endings) < len(heard):
        if waiting := next((report.waiting for report in reports if report.waiting), None):
            return Assessment(state="queued", reason=waiting, **common)
        state, reason = _progress(launch, {rank: report.events or [] for rank, report in heard.items()})
        return Assessment(state=state, reason=reason, **common)
    verdict = _verdict(endings)
    if verdict["cause"] == "infrastructure" and common["started"] is None:
        # Nodes that never met blame the network, though one of them may simply have died.
        verdict = next((ending for ending in endings.values() if ending["cause"] in _DEATHS), verdict)
    blamed = heard.get(verdict["node"], NodeReport())
    host = next((event["host"] for event in reversed(blamed.events or []) if event["event"] == "arrived"), None)
    return Assessment(
        state=END_STATES[end_code(verdict["cause"])],
        reason=describe(launch, verdict, host),
        exit_code=verdict["exit_code"],
        cause=end_code(verdict["cause"]),
        ran=_ran(reports[0]),
        blamed=verdict["node"],
        ended=next((ending["time"] for ending in endings.values() if "time" in ending), None),
        silent=tuple(rank for rank in range(len(reports)) if rank not in endings),
        files=sum(ending["files"] for ending in endings.values()),
        uploaded=any(ending.get("uploaded") for ending in endings.values()),
        paused=next(filter(None, (ending.get("paused") for ending in endings.values())), None),
        **common,
    )


def describe(launch: Launch, outcome: Ending, host: str | None = None) -> str | None:
    message: str = outcome["message"]
    on_a_node = outcome["node"] is not None and (len(launch.placements) > 1 or outcome["exit_code"] is None)
    return (f"{launch.node_name(outcome['node'], host)}: {message}" if on_a_node else message) or None


def _ending(rank: int, report: NodeReport) -> Ending | None:
    if report.events is not None:
        return report.ending
    return {"cause": "lost", "exit_code": None, "message": "the job's folder is gone", "node": rank, "files": 0}


def _verdict(endings: dict[int, Ending]) -> Ending:
    """Rank 0 hears of the first failure, so its ending counts, unless it saw a node vanish that knows why."""
    informed = [ending for ending in endings.values() if ending["cause"] != "lost"]
    verdict = (informed or list(endings.values()))[0]
    own = endings.get(verdict["node"]) if verdict["cause"] == "node_failure" else None
    return own if own and own["node"] == verdict["node"] else verdict


def _progress(launch: Launch, events: dict[int, list[dict[str, Any]]]) -> tuple[State, str | None]:
    steps = {
        rank: next((event for event in reversed(own) if event["event"] not in _NOT_STEPS), {"event": "submitted"})
        for rank, own in events.items()
    }
    for step in steps.values():
        if step["event"] == "retrying":
            return "starting", f"retrying after: {describe(launch, step)}"
    if any(step["event"] in ("stopping", "interrupted") for step in steps.values()):
        return "running", "giving its nodes back"
    if any(step["event"] == "uploading" for step in steps.values()):
        return "running", "uploading its outputs"
    if any(step["event"] in ("decided", "ended") or step.get("phase") == "run" for step in steps.values()):
        return "running", None
    if any(step["event"] in ("arrived", "started", "phase") for step in steps.values()):
        return "starting", next(
            (_PHASES.get(phase, f"running {phase}") for step in steps.values() if (phase := step.get("phase"))), None
        )
    waiting = (
        f"{step['message']} on {launch.placements[rank].host}" for rank, step in steps.items() if "message" in step
    )
    return "queued", next(waiting, None)


def _ran(first: NodeReport) -> bool:
    steps = [event for event in first.events or () if event["event"] in ("queued", "started", "phase", "retrying")]
    return bool(steps) and steps[-1].get("phase") == "run"
