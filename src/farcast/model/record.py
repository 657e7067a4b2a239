"""A job's record: its states, the transitions between them, and the codes that say why it is in a state."""

from typing import Literal

from msgspec import Struct

from farcast.model.launch import Launch
from farcast.model.status import ACTIVE, Outputs, State

EndCode = Literal[
    "succeeded",
    "failure",
    "out_of_memory",
    "timeout",
    "stall",
    "cancelled",
    "node_failure",
    "preemption",
    "infrastructure",
    "lost",
    "skipped",
    "not_submitted",
    "given_up",
]
"""Why a job ended. The last two are the client's, and the others are the causes that a runner reports."""

WaitCode = Literal["nodes_pending", "missing_secret", "retry_delay", "silent_node", "stopped_node", "no_nodes"]
"""Why the client keeps a job `queued`, before its first launch is handed over or between two launches."""

PauseCode = Literal["upload_failed", "fetch_failed", "fetch_interrupted", "follower_gone"]
"""Why an ended job's outputs have not been delivered."""

END_STATES: dict[EndCode, State] = {
    "succeeded": "succeeded",
    "failure": "failed",
    "out_of_memory": "failed",
    "timeout": "timed_out",
    "stall": "failed",
    "cancelled": "cancelled",
    "node_failure": "failed",
    "preemption": "failed",
    "infrastructure": "failed",
    "lost": "lost",
    "skipped": "skipped",
    "not_submitted": "failed",
    "given_up": "cancelled",
}

TRANSITIONS: dict[State, frozenset[State]] = {
    **dict.fromkeys(END_STATES.values(), frozenset()),
    **dict.fromkeys(ACTIVE, frozenset({*ACTIVE, *END_STATES.values()})),
}
"""The states that may follow each state.

A job can skip states between two looks at it, and a retry takes it back to `queued` or `starting`. An end is final.
`paused` is never stored: it is how an ended job is shown while its record has a `pause_code`.
"""


def end_code(cause: str) -> EndCode:
    """Returns the code for a runner's cause. A newer runner may name one that this client does not know."""
    return next((code for code in END_STATES if code == cause), "infrastructure")


class Now(Struct, frozen=True, array_like=True):
    """One moment by both clocks. The first can be set, and the second starts again with the machine."""

    wall: float
    monotonic: float

    def since(self, earlier: "Now") -> float:
        return min(abs(self.wall - earlier.wall), abs(self.monotonic - earlier.monotonic))


class JobRecord(Struct, frozen=True, kw_only=True):
    """All that the client knows of a job, apart from what was submitted. It is stored, so a new field needs a default.

    The fields that `JobStatus` also has mean the same here.
    """

    id: str
    project: str
    created: float
    target: str
    launch: Launch
    """The latest launch."""
    group: str | None = None
    parent: str | None = None
    """The job that this one serves, as a Ray worker or as the teardown of its machines."""
    controller: str | None = None
    """The job of the controller that drives this one. The record is then only a copy of that controller's."""

    state: State = "queued"
    code: EndCode | WaitCode | None = None
    reason: str | None = None
    """The sentence for the user. Code branches on `code`, never on this."""
    exit_code: int | None = None
    attempts: int = 1
    started: float | None = None
    ended: float | None = None
    ran: bool = False
    """The last attempt got as far as the `run` script."""
    blamed: int | None = None
    """The rank on which the last attempt went wrong."""
    cancel: bool = False
    may_relaunch: bool = True
    open: bool = True
    """Some node has yet to be heard to have ended, or has yet to be given back."""

    unreachable: str | None = None
    last_contact: float | None = None
    noticed: Now | None = None
    """When a command first saw that the latest launch has ended. The nodes' own clocks may be far off."""
    asked: float | None = None
    """When a listing last asked the nodes that were silent at the end."""

    outputs: Outputs = "none"
    sealed: tuple[int, ...] = ()
    """By rank, how many output files the latest launch left on that node."""
    warnings: tuple[str, ...] = ()
    """Sentences about outputs that matched nothing, were left out or are lost."""
    pause_code: PauseCode | None = None
    paused: str | None = None
    """The sentence that goes with `pause_code`."""
    attended: bool = False
    """A command means to fetch the outputs. While it lives, it holds the job's lock `attended`."""
    fetching: bool = False
    """A command has begun to fetch the outputs. While it lives, it holds the job's lock `fetching`."""
    fetched: tuple[float, float] | None = None
    """When the first complete fetch began and ended."""
    notified: tuple[str, ...] = ()
    """The events for which a command has taken on the message. A sweep's are in the record of its first job."""

    @property
    def active(self) -> bool:
        return self.state in ACTIVE
