"""From the first node's events to a launch's stages and attempts. Pure."""

from itertools import pairwise
from typing import Any

from farcast.fleet import rental_of
from farcast.lifecycle.state.assess import describe
from farcast.model.clouds import Rental
from farcast.model.history import Attempt, Stage
from farcast.model.launch import Launch
from farcast.model.status import JobStatus
from farcast.runner.protocol.answers import History
from farcast.runner.protocol.events import Event

_BEGINS = {"started": "setup", "retrying": "queued", "interrupted": "queued", "decided": "outputs", "ended": None}


class Timeline:
    def __init__(self, status: JobStatus, launch: Launch, *, is_last: bool, uploads_late: bool) -> None:
        """With `uploads_late`, the files go only to nodes that the scheduler has started, as they do to pods."""
        self._status = status
        self._launch = launch
        self._is_last = is_last
        self._uploads_late = uploads_late

    def stages(self, record: History, rental: Rental | None, after: float | None) -> list[Stage]:
        """`after` is the end of the launch before. Where two clocks disagree, a stage is empty and never negative."""
        status, attempt = self._status, self._launch.attempt
        began = after or status.created
        marks: list[tuple[str | None, float, int]] = []
        if rental and next(iter(sorted(rental.uses, key=lambda job: rental.uses[job][0])), None) == status.id:
            marks.append(("provisioning", max(after or 0, rental.created), attempt))
            began = max(began, rental.uses[status.id][0])
        waits_first = self._uploads_late or (after and not rental)
        marks.append(("queued" if waits_first else "upload", began, attempt))
        if record["arrived"]:
            marks.append(("queued", record["arrived"], attempt))
        elif self._is_last and status.started and not after:
            marks.append(("run", status.started, attempt))
        for event in record["events"]:
            attempt = event["attempt"] if event["event"] == "started" else attempt
            name = "run" if event.get("phase") == "run" else _BEGINS.get(event["event"], marks[-1][0])
            if name != marks[-1][0]:
                marks.append((name, event["time"], attempt))
        last_sign = max([marks[-1][1], *(sample["time"] for sample in record["samples"][-1:])])
        end = (None if status.active else status.ended) if self._is_last else last_sign
        stages, clock = [], marks[0][1]
        for (name, _, number), (_, until, _) in pairwise([*marks, (None, end, attempt)]):
            if name:
                stages.append(Stage(name, clock, until and max(clock, until), number))
            clock = max(clock, until or 0)
        return stages

    def attempts(self, events: list[Event]) -> list[Attempt]:
        launch, status = self._launch, self._status
        hosts = tuple(dict.fromkeys(placement.host for placement in launch.placements))
        facts: dict[int, dict[str, Any]] = {launch.attempt: {}}
        for event in events:
            if event["event"] == "started":
                facts.setdefault(event["attempt"], {})["started"] = event["time"]
            elif event["event"] in ("retrying", "interrupted", "decided"):
                ending = {"ended": event["time"], "outcome": event["cause"], "message": describe(launch, event)}
                facts.setdefault(event["attempt"], {}).update(ending)
        if "outcome" not in (last := facts[max(facts)]):
            if not self._is_last:
                last["outcome"] = "preemption" if rental_of(launch.target) else "node_failure"
            elif not status.active:
                last |= {"ended": status.ended, "outcome": status.state, "message": status.reason}
        return [Attempt(number=number, hosts=hosts, **known) for number, known in sorted(facts.items())]
