"""A job on its way to its nodes. These types are stored, so a new field needs a default."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from farcast.model.errors import InputError

if TYPE_CHECKING:
    from farcast.runner.protocol.events import Ended, Event
else:
    Ended = Event = Any  # So that `inspect.signature` works on `NodeReport`.


class Target(Struct, frozen=True):
    """A named place to run. Launches keep a copy, so that editing the configuration cannot orphan a job."""

    name: str
    type: str
    settings: dict[str, Any] = {}
    """The target's keys in `config.yaml`, as the scheduler of its type defines them."""


class Snapshot(Struct, frozen=True, kw_only=True):
    """A folder or file as it was at one moment."""

    id: str
    source: str
    files: int
    bytes: int


class RankPlacement(Struct, frozen=True, kw_only=True):
    """Where one rank runs, and what it leases there."""

    host: str
    addresses: tuple[str, ...] = ()
    gpus: int = 0
    eligible: tuple[int, ...] = ()
    cpus: float = 0
    memory: float = 0


Seat = RankPlacement
"""The released name."""


class Launch(Struct, frozen=True, kw_only=True):
    """One hand-over of a job to a scheduler. Runners retry by themselves, but a lost node takes a new launch."""

    job: str
    attempt: int
    target: Target
    cluster: str
    seats: tuple[RankPlacement, ...]
    """Read it as `placements`. The field keeps its released name, because plugins pass that to `replace`."""
    priority: int
    token: str
    """The secret by which the job's runners recognise each other."""
    earlier: int | None = None
    """The first attempt of the launch that this one replaces."""
    submitted: bool = False
    named: bool = False
    """The user has named its cluster, so the cluster outlasts the launch."""
    handle: str | None = None
    """The scheduler's own name for the launch, such as a Slurm job id."""
    by_hand: bool = False
    """The launch is staged, and the user submits it to the scheduler."""
    ended: bool = False
    """The launch's nodes have reported how it ended."""
    silent: tuple[int, ...] = ()
    """The ranks that have not answered since the launch ended. They may be gone, so nothing waits long for them."""
    released: bool = False
    """The scheduler has transient nodes, and has given those of this launch back."""
    kept: bool = False
    """A controller has copied the launch's folders, and the copies stand in for those on the nodes."""

    @property
    def placements(self) -> tuple[RankPlacement, ...]:
        return self.seats

    def folder(self, rank: int, attempt: int | None = None) -> str:
        """The name of a rank's folder on its node."""
        return f"{self.job}-{attempt or self.attempt}-{rank}"

    def require_rank(self, rank: int) -> None:
        if not 0 <= rank < len(self.placements):
            raise InputError(f"job {self.job} has no node {rank}. Its nodes are 0 to {len(self.placements) - 1}.")

    def node_name(self, rank: int, host: str | None = None) -> str:
        """`host` is where the rank turned out to run, if its scheduler chose that."""
        host = host or self.placements[rank].host
        return f"node {rank} ({host})" if len(self.placements) > 1 else host


class NodeReport(Struct, frozen=True):
    """What one rank's folder says. Without `events` or `unreachable`, the node answered and has no such folder."""

    events: "list[Event] | None" = None
    unreachable: str | None = None
    waiting: str | None = None
    """Why the launch is in its scheduler's queue, if it is."""

    @property
    def has_started(self) -> bool:
        return any(event["event"] == "started" for event in self.events or ())

    @property
    def wants_workers(self) -> bool:
        """Whether this rank is a Ray head that has asked for a worker."""
        return any(event["event"] == "ray" and event["what"] == "wanted" for event in self.events or ())

    @property
    def lost_workers(self) -> set[int]:
        """The workers that this rank, if it is a Ray head, has lost."""
        return {event["worker"] for event in self.events or () if event["event"] == "ray" and event["what"] == "lost"}

    @property
    def ending(self) -> "Ended | None":
        return next((event for event in self.events or () if event["event"] == "ended"), None)


class Cluster(Struct, frozen=True, kw_only=True):
    name: str
    target: Target
    implicit: bool
    hosts: tuple[str, ...] = ()
    """The hosts that the cluster's jobs have used, the latest job's first."""
    projects: tuple[str, ...] = ()
    """The projects that have used it. They are looked up only for deleting it."""


class Detours(Struct, frozen=True, kw_only=True):
    """How a controller reaches the targets whose settings were written for the client's machine."""

    ssh_configs: dict[str, str | None] = {}
    """The SSH configuration for each host. The controller's own host has None."""
    paths: dict[str, str] = {}
    login: tuple[tuple[str, str], ...] | None = None
    """The variables for what it starts on its own machine, in place of those of its own job."""
