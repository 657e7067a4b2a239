"""What a job did and left: its stages, its use of its nodes, its log and its files. Times are Unix times."""

from msgspec import Struct

from farcast.model.environments import Versions


class Stage(Struct, frozen=True):
    """`provisioning`, `upload`, `queued`, `setup`, `run` or `outputs`. Without an `end`, it is going on."""

    name: str
    start: float
    end: float | None
    attempt: int


class Attempt(Struct, frozen=True, kw_only=True):
    number: int
    hosts: tuple[str, ...]
    started: float | None = None
    ended: float | None = None
    outcome: str | None = None
    """`succeeded`, or the cause of its end, such as `failure` or `preemption`."""
    message: str | None = None


class Sample(Struct, frozen=True, kw_only=True):
    """What a job used of one node in the `seconds` up to `time`."""

    time: float
    seconds: float
    cpus: float
    memory: int
    """Bytes."""
    gpus: dict[str, tuple[float, float]] = {}
    """Percent busy and bytes in use, by the GPU's index."""


class History(Struct, frozen=True, kw_only=True):
    stages: list[Stage]
    attempts: list[Attempt]
    usage: dict[int, list[Sample]]
    """By rank."""
    versions: Versions | None = None
    """The Python and the packages that the first node ran with, if Farcast gave the job an environment."""
    problems: list[str] = []
    """Why it may be incomplete."""


class Excerpt(Struct, frozen=True, kw_only=True):
    """A stretch of one node's log. `start` and `end` are cursors."""

    text: str
    start: str
    end: str
    more: bool
    """The log has more in the direction that it was read in."""
    ended: bool
    """The log will not grow."""
    problem: str | None = None
    """Why it may be incomplete."""


class Match(Struct, frozen=True):
    cursor: str
    line: str


class Matches(Struct, frozen=True):
    """With a `next` cursor, the search can go on from there."""

    matches: list[Match]
    next: str | None


class Artifact(Struct, frozen=True, kw_only=True):
    """One file of a job's outputs."""

    key: str
    """What it is opened by."""
    path: str
    size: int
    modified: float
    host: str | None = None
    """The node that it is read from. Without one, it has been delivered to this machine."""
    link: str | None = None
    """What it points to, if it is a symbolic link. Those are never followed."""
