"""The agent's answers. The runner imports this module only for the type checker.

At run time `Event` is `Any` here. msgspec cannot choose among TypedDicts, so the client decodes events one by one.
"""

from typing import TYPE_CHECKING, Any, Optional, Tuple, TypedDict

from farcast.runner.protocol.environments import Usage, Versions
from farcast.runner.protocol.events import Upload
from farcast.runner.protocol.machine import Facts, Ticket

if TYPE_CHECKING:
    from farcast.runner.protocol.events import Event
else:
    Event = Any


class Empty(TypedDict):
    pass


class Stamp(TypedDict):
    stamp: str | None


class Equipment(TypedDict):
    """What a node has for images and buckets."""

    engines: list[str]
    broken: list[str]
    """What is wrong with each engine that is installed and does not work."""
    fuse_lack: str | None
    rclone: str | None


class Examination(TypedDict):
    facts: Facts
    kills_on_logout: bool
    lacks: list[str]
    """A sentence about each thing that some jobs would miss in Farcast's folder."""
    equipment: Equipment
    environments: Usage


class Digests(TypedDict):
    digests: list[str]


class Port(TypedDict):
    port: int | None
    """None if the node cannot serve."""


class _Platform(TypedDict, total=False):
    platform: str
    """From `find_rclone`, with a problem: the build of rclone that the node needs."""


class Problem(_Platform):
    problem: str | None


class Command(TypedDict):
    command: list[str]
    """Runs the staged job in the foreground."""


class Status(TypedDict):
    events: dict[str, list[Event] | None]
    """By folder. None for a folder that is not there."""


class Tail(TypedDict):
    start: tuple[int, int, int]
    """A frame's offset in the journal, the bytes of it to skip, and how many lines follow."""


class Excerpt(TypedDict, total=False):
    """A place is a frame's offset in the journal and the bytes of it to skip. The keys depend on the action."""

    start: tuple[int, int]
    end: tuple[int, int]
    more: bool
    ended: bool
    matches: list[tuple[tuple[int, int], str]]
    absent: bool
    """There is no journal."""
    invalid: bool
    """The request's place is not in this journal."""
    bytes: str
    """The text's bytes, as Latin-1."""


class Sample(TypedDict):
    """What a job used of one node in the `seconds` up to `time`."""

    time: float
    seconds: float
    cpus: float
    memory: int
    gpus: dict[str, list[float]]
    """Percent busy and bytes in use, by the GPU's index."""


class History(TypedDict):
    arrived: float | None
    events: list[Event]
    samples: list[Sample]
    versions: Versions | None


class JournalPiece(TypedDict, total=False):
    """One message of a stream. With `folder` it has that folder's `events`, or else frames as its payload.

    Without `folder` it is a sign of life, and without `more` it is the end of the stream.
    """

    more: bool
    folder: str
    events: list[Event] | None


OutputEntry = Tuple[int, str, int, int, int, Optional[str], Optional[str]]
"""A file's output number, name, mode, size, modification time in nanoseconds, target if it is a link, and digest.

A link has no digest, and neither has a file of a running job.
"""


class Outputs(TypedDict):
    files: list[OutputEntry] | None
    """None if the job's folder is not there."""
    gone: list[OutputEntry]
    """Those that were sealed, and whose content has vanished since."""
    unreadable: list[str]
    uploaded: list[int]
    """The numbers of the outputs that are in their bucket."""
    single: list[int]
    """The numbers of the outputs that are one file."""
    at_work: bool


class LiveOutputs(TypedDict):
    files: list[OutputEntry]
    complete: bool
    """No file was left out for being written."""


class Sent(TypedDict):
    digests: list[str | None]
    """What each file's digest should be. None for one that has vanished or changed, and was sent as zeros."""


class CopyListing(TypedDict):
    files: list[OutputEntry]
    """Folders are among them. The name of what was asked for is empty."""
    started: bool
    warnings: list[str]


class FolderSummary(TypedDict):
    """One rank of a launch, for a client that may know nothing of it."""

    job: str
    attempt: int
    rank: int
    name: str
    hosts: list[str]
    cluster: str
    named: bool
    project: str
    sweep: str | None
    arrived: float
    here: bool
    """It is no job of another host that shares the folder."""
    delivered: bool
    events: list[Event]
    """Of a job that has ended, only its start and its end."""


class Inventory(TypedDict):
    folders: list[FolderSummary]


class Adopted(TypedDict):
    run: str
    env: dict[str, str]
    attempts: int
    interactive: bool
    terminal: bool
    outputs: list[tuple[str, list[str]]]
    """Each one's path and filters, and then the writable mounts."""
    trials: list[tuple[int, dict[str, str]]]


class Load(TypedDict):
    facts: Facts
    tickets: list[Ticket]
    gpus: dict[str, list[float]]
    """Percent busy and bytes in use, by the GPU's index."""


class Latest(TypedDict):
    sample: Sample | None
    host: str | None
    """Where a batch system has put the rank."""


class Usages(TypedDict):
    folders: dict[str, Latest]


class Jobs(TypedDict):
    jobs: list[str]


class Uploads(TypedDict):
    problems: list[str]
    uploaded: list[Upload]


class RunningContainer(TypedDict):
    program: str
    name: str
    folder: str
    """Where the job's scripts start, inside the container."""


class Container(TypedDict):
    container: RunningContainer | None


class Network(TypedDict):
    network: str


class Known(TypedDict):
    known: bool
    """The job's folder is there."""


class Channels(TypedDict):
    channels: list[str]


class Freed(TypedDict):
    freed: int
    """Bytes."""


class Garbage(Freed):
    removed: list[str]
    """Job folders."""


class Prepared(TypedDict):
    built: str | None
    """The folder of the job's environment, or None if the job is to build it."""
    problem: str | None


class Stranded(TypedDict):
    stranded: bool


class Taken(TypedDict):
    taken: bool
