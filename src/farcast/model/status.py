"""What is known about jobs and clusters."""

from typing import Literal

from msgspec import Struct

State = Literal[
    "queued", "starting", "running", "paused", "succeeded", "failed", "timed_out", "cancelled", "lost", "skipped"
]
ACTIVE: tuple[State, ...] = ("queued", "starting", "running")

Outputs = Literal["none", "waiting", "delivered", "replaced", "lost"]
"""`waiting`: only on the nodes so far. `replaced`: delivered, and then a later job's took their place here.

`lost`: some of what the job left had vanished from its node or could not be read. The rest has been delivered.
"""


class JobStatus(Struct, frozen=True):
    """The fields are the columns of the `jobs` table and the keys of `farcast jobs --json`. Times are Unix times."""

    id: str
    name: str
    state: State
    exit_code: int | None
    """The job's own. None while it is active, and when its script did not decide how it ended."""
    reason: str | None
    target: str
    cluster: str
    attempts: int
    project: str
    nodes: int
    created: float
    started: float | None = None
    ended: float | None = None
    outputs: Outputs = "none"
    unreachable: str | None = None
    """Why a node of the job did not answer the last time that it was asked."""
    last_contact: float | None = None
    commit: str | None = None
    dirty: bool | None = None
    group: str | None = None
    """The sweep, suite or pipeline that it works for."""
    kind: Literal["job", "sweep", "suite", "pipeline"] = "job"
    """A sweep, suite or pipeline is listed as one row, which stands for all its jobs."""

    @property
    def active(self) -> bool:
        return self.state in ACTIVE

    @property
    def exit_status(self) -> int:
        """What `farcast run` and `farcast wait` exit with."""
        if self.state == "succeeded" and self.outputs == "lost":
            return 125
        if self.state in ("succeeded", "failed") and self.exit_code is not None:
            return self.exit_code
        return {"timed_out": 124, "cancelled": 130}.get(self.state, 125)


class ClusterStatus(Struct, frozen=True, kw_only=True):
    name: str
    target: str
    hosts: tuple[str, ...]
    implicit: bool
    """Made by a job that named no cluster."""
    active_jobs: int
    created: float
    last_used: float
    state: str | None = None
    """Of rented machines: `creating`, `running`, `stopped` or `gone`."""
    price_per_hour: float | None = None
    """What they cost now."""
    on_idle: str | None = None
    idle_at: float | None = None
    """When their timer does that, unless they are used before."""


class Finding(Struct, frozen=True):
    """One line of `farcast doctor`."""

    subject: str
    level: Literal["ok", "warning", "error"]
    message: str
    unused: bool = False
    """The subject is a cloud that the user has neither set up nor asked about."""


class Cleanup(Struct, frozen=True, kw_only=True):
    """What `gc` deleted, or would."""

    jobs: tuple[str, ...] = ()
    bytes: int = 0
    destroyed_outputs: tuple[str, ...] = ()
    """Those of `jobs` whose outputs exist nowhere else."""
    kept: dict[str, str] = {}
    """Jobs that are old enough but stay, with the reason."""


def outermost(group: str) -> str:
    """Returns the id of the pipeline if the group is a step of one, and otherwise the group's own."""
    return group.partition("-")[0]
