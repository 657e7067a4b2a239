"""Everything that it takes to run a job again, except its secrets. Stored, so a new field needs a default."""

from msgspec import Struct

from farcast.model.clouds import Offer
from farcast.model.environments import Environment
from farcast.model.job import Job, job_part
from farcast.model.launch import Snapshot
from farcast.model.notify import NotifyEvent
from farcast.model.ray import Joining


class TrialWorker(Struct, frozen=True, kw_only=True):
    """Makes a job run trials of a sweep. The fields are those of the runner's `TrialWorkerSpec`."""

    pool: str = ""
    """Read it as `queue`. The field keeps its released name."""
    index: int = 0
    count: int = 1
    numbers: tuple[int, ...] | None = None
    done: tuple[int, ...] = ()
    begun: tuple[int, int] | None = None
    resident: bool = False
    notify: tuple[NotifyEvent, ...] | None = None
    """The sweep's own setting. A trial worker sends no message for itself."""

    @property
    def queue(self) -> str:
        """The name of the trial queue that it takes trials from."""
        return self.pool


Lane = TrialWorker
"""The released name."""


class Window(Struct, frozen=True):
    """A terminal, as the runner's `TerminalSpec` has it."""

    term: str
    size: tuple[int, int]


class Continuation(Struct, frozen=True):
    """The job whose outputs this one starts with."""

    job: str
    paths: tuple[str, ...]
    """That job's `outputs`. One that comes from its bucket instead is empty."""


class Submission(Struct, frozen=True, kw_only=True):
    job: Job
    project: str
    origin: str
    """The job file's folder. `farcast-outputs` is made there."""
    code: Snapshot | None = None
    inputs: dict[str, Snapshot] = {}
    """The local inputs, by their path on the node."""
    file_paths: dict[str, str] = {}
    """For each local input that is one file and whose path names a folder: the file's path in that folder."""
    continues: Continuation | None = None
    parts: dict[str, Snapshot] = {}
    """Those of `sources` whose jobs have ended."""
    near: tuple[str, ...] = ()
    """Those of `parts` that the nodes copy by themselves. It is set for a hand-over, and not stored."""
    environment: Environment | None = None
    templates: dict[str, str] = {}
    """By output path, each destination that had `{job_id}` or `{job_name}` in it, as the job file gave it."""
    setup_key: str | None = None
    force_setup: bool = False
    interactive: bool = False
    """The first node's script reads what an attached client sends."""
    window: Window | None = None
    """The terminal that such a script starts with. Without one, it reads a pipe."""
    commit: str | None = None
    dirty: bool | None = None
    worker_offers: tuple[tuple[Offer, ...], ...] = ()
    """For each group of Ray's workers, what the user has agreed to rent one more of."""
    joins: Joining | None = None
    group: str | None = None
    adopted: bool = False
    """Another client has sent it. This one knows only what it takes to follow, cancel and fetch it."""
    home: str | None = None
    """The id of the client that hands the job over. It is set for that moment, and not stored."""
    lane: TrialWorker | None = None
    """Read it as `trial_worker`. The field keeps its released name, because plugins pass that to `replace`."""

    @property
    def trial_worker(self) -> TrialWorker | None:
        return self.lane

    @property
    def snapshots(self) -> list[Snapshot]:
        parts = (snapshot for key, snapshot in self.parts.items() if key not in self.near)
        return [*([self.code] if self.code else []), *self.inputs.values(), *parts]

    @property
    def sources(self) -> dict[str, tuple[str, str | None]]:
        """The job and the path of each input from another job. The one that it continues has the empty key."""
        found: dict[str, tuple[str, str | None]] = {"": (self.continues.job, None)} if self.continues else {}
        return found | {path: part for path, given in self.job.inputs.items() if (part := job_part(given.source))}
