"""The events that a runner writes into a job's folder. Each is one line of JSON, and its `event` key names its type.

Folders outlive the runner that wrote them. A key that is added to an event must therefore be optional, and a client
skips keys and events that it does not know. The runner imports this module only for the type checker.
"""

from typing import Literal, TypedDict, Union


class Outcome(TypedDict):
    """How an attempt ended."""

    cause: str
    """One of the runner's causes in `model.record.EndCode`, such as `succeeded`, `failure` or `preemption`."""
    exit_code: int | None
    message: str
    node: int | None
    """The rank that it happened on."""


class _Timed(TypedDict):
    time: float
    """Unix time, by the node's clock."""


class Queued(_Timed):
    """The job waits in its host's queue."""

    event: Literal["queued"]
    message: str


class Arrived(_Timed):
    """A batch system has started the runner, on a host of its own choice."""

    event: Literal["arrived"]
    attempt: int
    host: str


class Started(_Timed):
    """An attempt has its resources and its workspace."""

    event: Literal["started"]
    attempt: int
    gpus: list[int] | None
    """None where another scheduler has chosen them."""
    workspace: str


class _DriverAddress(TypedDict, total=False):
    """In the phase `driver`: where a client that runs the script itself reaches Ray's head."""

    attempt: int
    addresses: list[str]
    desk: int
    """The port of the head's `RayControl`."""
    client: int
    """The port of Ray's client server."""


class Phase(_Timed, _DriverAddress):
    """The attempt begins a phase, such as `image`, `inputs`, `setup`, `ray`, `driver` or `run`."""

    event: Literal["phase"]
    phase: str


class _Lack(TypedDict, total=False):
    lacks_files: bool
    """Whether the runner waits, from now on, for a client to send the job's files again."""


class Notice(_Timed, _Lack):
    event: Literal["notice"]
    message: str


class _WorkerRequest(TypedDict, total=False):
    """With `wanted`: which kind of worker the head asks for, and how that worker finds the head."""

    group: int
    replaces: int | None
    leader: str
    ports: list[int]
    timeout: float


class RayMembership(_Timed, _WorkerRequest):
    """Ray's head has asked for a worker, or one has come or gone."""

    event: Literal["ray"]
    what: str
    """`wanted`, `joined`, `released` or `lost`."""
    worker: int
    attempt: int


class TrialStarted(_Timed):
    """Only in the journal, where it says that the output after it belongs to this trial."""

    event: Literal["trial"]
    number: int
    attempt: int


class Stopping(_Timed):
    """The scripts are over, and the runner uploads outputs or is about to give its node back."""

    event: Literal["uploading", "stopping"]


class AttemptOver(_Timed, Outcome):
    """An attempt has ended.

    After `retrying` another attempt follows. `interrupted` leaves the folder open for a requeued batch job or a
    later pod. `decided` is the final outcome, written before the outputs are set aside.
    """

    event: Literal["retrying", "interrupted", "decided"]
    attempt: int


class Upload(TypedDict):
    """An output that has reached its bucket."""

    to: str
    files: int
    bytes: int


class _RunnersEnding(TypedDict, total=False):
    """A scheduler that reports the end in place of a runner leaves these out."""

    time: float
    attempt: int
    bytes: int
    uploaded: list[Upload]
    paused: str | None
    """Why outputs could not be uploaded."""
    omitted: list[str]
    """A sentence about each thing under an output path that cannot arrive as it is."""
    unmatched: dict[str, str]
    """For each output path under which this node has nothing, a sentence that says so."""


class Ended(Outcome, _RunnersEnding):
    """The last event of a folder."""

    event: Literal["ended"]
    files: int
    """How many output files wait on the node."""


Event = Union[Queued, Arrived, Started, Phase, Notice, RayMembership, TrialStarted, Stopping, AttemptOver, Ended]
EventName = Literal[
    "queued",
    "arrived",
    "started",
    "phase",
    "notice",
    "ray",
    "trial",
    "uploading",
    "stopping",
    "retrying",
    "interrupted",
    "decided",
    "ended",
]
