"""What the nodes' reports say about a launch as a whole. Pure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from farcast.model.launch import Launch, NodeReport
from farcast.model.record import END_STATES, EndCode, end_code
from farcast.model.status import State

if TYPE_CHECKING:
    from farcast.runner.protocol.events import Ended, Event, Outcome

_PHASES = {"image": "pulling the image", "inputs": "fetching inputs", "restore": "restoring outputs"}
_PHASES |= {"environment": "building its environment"}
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
    sealed: tuple[int, ...] = ()
    """How many of those each rank has."""
    warnings: tuple[str, ...] = ()
    """Sentences about what was left out of the outputs, and about output paths that no node wrote to."""
    uploaded: bool = False
    paused: str | None = None
    """Why a node could not upload its outputs."""
    unreachable: str | None = None
    lacking: tuple[int, ...] = ()
    """The ranks that wait for the job's files to be sent again."""


def assess(launch: Launch, reports: Sequence[NodeReport]) -> Assessment | None:
    """Returns None if no node answered. A launch has ended once every node that answers says so."""
    heard = {rank: report for rank, report in enumerate(reports) if report.unreachable is None}
    if not heard:
        return None
    events = [event for report in heard.values() for event in report.events or ()]
    endings = {rank: ending for rank, report in heard.items() if (ending := _ending(rank, report))}
    common: dict[str, Any] = {
        "attempt": max([launch.attempt, *map(_attempt_of, events)]),
        "started": next((event["time"] for event in events if event["event"] == "started"), None),
        "unreachable": next((report.unreachable for report in reports if report.unreachable), None),
    }
    if len(endings) < len(heard):
        if waiting := next((report.waiting for report in reports if report.waiting), None):
            return Assessment(state="queued", reason=waiting, **common)
        state, reason = _progress(launch, {rank: report.events or [] for rank, report in heard.items()})
        lacking = tuple(rank for rank, report in heard.items() if rank not in endings and _lacks_files(report))
        return Assessment(state=state, reason=reason, lacking=lacking, **common)
    verdict = _verdict(endings)
    if verdict["cause"] == "infrastructure" and common["started"] is None:
        # Nodes that never met blame the network, though one of them may simply have died.
        verdict = next((ending for ending in endings.values() if ending["cause"] in _DEATHS), verdict)
    blamed = NodeReport() if verdict["node"] is None else heard.get(verdict["node"], NodeReport())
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
        sealed=tuple(endings[rank]["files"] if rank in endings else 0 for rank in range(len(reports))),
        warnings=_warnings(list(endings.values()), is_whole=len(endings) == len(reports)),
        uploaded=any(ending.get("uploaded") for ending in endings.values()),
        paused=next(filter(None, (ending.get("paused") for ending in endings.values())), None),
        **common,
    )


def describe(launch: Launch, outcome: "Outcome", host: str | None = None) -> str | None:
    message, node = outcome["message"], outcome["node"]
    if node is not None and (len(launch.placements) > 1 or outcome["exit_code"] is None):
        return f"{launch.node_name(node, host)}: {message}"
    return message or None


def _warnings(endings: "list[Ended]", *, is_whole: bool) -> tuple[str, ...]:
    first, *others = [ending.get("unmatched", {}) for ending in endings]
    unmatched = [said for path, said in first.items() if is_whole and all(path in other for other in others)]
    return tuple(dict.fromkeys([*unmatched, *(said for ending in endings for said in ending.get("omitted", ()))]))


def _ending(rank: int, report: NodeReport) -> "Ended | None":
    if report.events is not None:
        return report.ending
    message = "the job's folder is gone"
    return {"event": "ended", "cause": "lost", "exit_code": None, "message": message, "node": rank, "files": 0}


def _verdict(endings: "dict[int, Ended]") -> "Ended":
    """Rank 0 hears of the first failure, so its ending counts, unless it saw a node vanish that knows why."""
    informed = [ending for ending in endings.values() if ending["cause"] != "lost"]
    verdict = (informed or list(endings.values()))[0]
    own = endings.get(verdict["node"]) if verdict["cause"] == "node_failure" and verdict["node"] is not None else None
    return own if own and own["node"] == verdict["node"] else verdict


def _attempt_of(event: "Event") -> int:
    attempt = event.get("attempt")
    return attempt if isinstance(attempt, int) else 0


def _progress(launch: Launch, events: "dict[int, list[Event]]") -> tuple[State, str | None]:
    """Returns the state of an active launch, from the latest step of each rank."""
    steps = {rank: event for rank, own in events.items() for event in own if event["event"] not in _NOT_STEPS}
    names = {step["event"] for step in steps.values()}
    phases = [step["phase"] for step in steps.values() if step["event"] == "phase"]
    for step in steps.values():
        if step["event"] == "retrying":
            return "starting", f"retrying after: {describe(launch, step)}"
    if names & {"stopping", "interrupted"}:
        return "running", "giving its nodes back"
    if "uploading" in names:
        return "running", "uploading its outputs"
    if names & {"decided", "ended"} or "run" in phases:
        return "running", None
    if names & {"arrived", "started", "phase"}:
        return "starting", _PHASES.get(phases[0], f"running {phases[0]}") if phases else None
    for rank, step in steps.items():
        if step["event"] == "queued":
            return "queued", f"{step['message']} on {launch.placements[rank].host}"
    return "queued", None


def _lacks_files(report: NodeReport) -> bool:
    said = (event.get("lacks_files") for event in reversed(report.events or ()) if "lacks_files" in event)
    return bool(next(said, False))


def _ran(first: NodeReport) -> bool:
    steps = [event for event in first.events or () if event["event"] in ("queued", "started", "phase", "retrying")]
    return bool(steps) and steps[-1].get("phase") == "run"
