"""The requests and answers of an agent on a login node. The runner imports this module only for the type checker.

A request travels as the agent's request `batch`, with its own name under `action`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from farcast.runner.protocol import answers

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Spec


class Request(TypedDict):
    """A batch job. It is stored as `request.json`."""

    system: str
    script: str
    folders: list[str]
    """The launch's, by rank."""
    cluster: str | None
    """Set if the allocation is held for that cluster's later jobs."""
    home: str | None
    """The id of the client that the cluster belongs to."""
    idle: float | None
    """Seconds without a job after which a held allocation ends. None: never."""
    shape: dict[str, float | str]
    gpus: int
    seconds: float | None
    """The time that the script asks for."""
    timeout: float | None
    by_hand: bool
    """The user submits the script."""
    always_launch: bool
    """Even a job of one node is started through the script's launcher."""
    secrets: list[str]
    """Names only."""


class Submit(TypedDict):
    requests: list[Request]
    specs: dict[str, Spec]
    """By folder."""
    secrets: dict[str, str]
    array: str | None
    """The script that runs several requests as one job array."""


class Submitted(TypedDict):
    handle: str | None
    """The batch system's id of the job. None if the user is to submit it."""
    left: float | None
    """Seconds left in a held allocation."""
    command: str
    """What the user would run to submit it."""


class Survey(TypedDict):
    launches: list[list[str]]
    """Each launch's folders, by rank."""
    seconds: float | None


class Surveyed(answers.Status):
    waiting: dict[str, str]
    """What each waiting launch waits for, by its first folder."""


class Cancel(TypedDict):
    folders: list[str]


class Enter(TypedDict):
    folder: str
    """The launch's first."""
    rank: int
    script: str
    terminal: bool


class Entrance(TypedDict):
    command: list[str] | None
    """Runs the script on the rank's node. None if the launch has no node now."""


class NodeKind(TypedDict):
    partition: str
    default: bool
    types: list[str]
    """Of its GPUs."""
    features: list[str]
    cpus_per_gpu: int


class NodeKinds(TypedDict):
    kinds: list[NodeKind]


class Examine(TypedDict):
    system: str


class Examination(TypedDict):
    summary: str
    root: str
    local: bool
    """`root` is on a disk of the login node."""


class SiteNode(TypedDict):
    pool: str
    """Its partition or queue."""
    gpu_name: str
    is_open: bool
    """It can be given jobs."""
    has: tuple[float, float, int]
    """CPUs, gigabytes and GPUs, as in `held` and `takes`."""
    held: tuple[float, float, int]


class SiteJob(TypedDict):
    handle: str
    name: str
    user: str
    is_waiting: bool
    hosts: list[str]
    reason: str
    takes: tuple[float, float, int]


class SiteLoad(TypedDict):
    nodes: list[SiteNode]
    jobs: list[SiteJob]
    own: dict[str, str]
    """Farcast's jobs, by the batch system's id without its server."""


class Failure(TypedDict, total=False):
    """Takes the place of any answer, with exactly one of these keys."""

    failed: str
    """The batch system gave no answer."""
    missing: str
    """Its commands are not installed."""
    rejected: str
    """It has refused the script, in these words."""
