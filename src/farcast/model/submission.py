"""Everything that it takes to run a job again, except its secrets. Stored, so a new field needs a default."""

import os

from msgspec import Struct

from farcast.model.clouds import Offer
from farcast.model.environments import Environment
from farcast.model.job import Job, job_part
from farcast.model.launch import Snapshot
from farcast.model.notify import NotifyEvent
from farcast.model.ray import Joining

OUTPUTS_FOLDER = "farcast-outputs"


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


class AwaitedLaunch(Struct, frozen=True):
    job: str
    attempt: int
    hosts: tuple[str, ...]

    def folders(self) -> list[str]:
        return [f"{self.job}-{self.attempt}-{rank}" for rank in range(len(self.hosts))]


class Need(Struct, frozen=True, kw_only=True):
    """A job or a sweep that had not ended when a step that needs it was submitted."""

    id: str
    name: str
    launches: tuple[AwaitedLaunch, ...]
    trials: int | None = None
    """For a sweep: how many trials have to succeed."""


class StepOf(Struct, frozen=True, kw_only=True):
    """Makes a job a step of a pipeline."""

    pipeline: str
    name: str
    token: str
    """The secret by which the pipeline's hosts recognise each other."""
    needs: tuple[Need, ...] = ()
    """The nodes or their batch system hold the job back until these have succeeded."""
    key: str | None = None
    """A later step with the same key may reuse this one's result."""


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
    workers: dict[str, tuple[str, ...]] = {}
    """The jobs of each sweep among `sources`."""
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
    step: StepOf | None = None
    carried: tuple[Snapshot, ...] | None = None
    """Only a controller has this: the files of the jobs that it may launch."""
    home: str | None = None
    """The id of the client that hands the job over. It is set for that moment, and not stored."""
    lane: TrialWorker | None = None
    """Read it as `trial_worker`. The field keeps its released name, because plugins pass that to `replace`."""

    @property
    def trial_worker(self) -> TrialWorker | None:
        return self.lane

    @property
    def is_planned(self) -> bool:
        """It is a suite's test or a pipeline's step, which the loop submits from a stored plan."""
        return bool(self.step or (self.group and not self.trial_worker))

    def outputs_folder(self, job: str) -> str:
        """Returns the folder under `farcast-outputs` that takes what this job leaves in `FARCAST_OUTPUT_DIR`."""
        if self.step:
            return f"{self.step.pipeline}/{self.step.name}"
        return (self.trial_worker and self.group) or job

    def outputs_path(self, job: str) -> str:
        """Returns that folder's path."""
        return os.path.join(self.origin, OUTPUTS_FOLDER, self.outputs_folder(job))

    def jobs_of(self, source: str) -> tuple[str, ...]:
        return self.workers.get(source, (source,))

    @property
    def snapshots(self) -> list[Snapshot]:
        parts = (snapshot for key, snapshot in self.parts.items() if key not in self.near)
        return [*([self.code] if self.code else []), *self.inputs.values(), *parts, *(self.carried or ())]

    @property
    def sources(self) -> dict[str, tuple[str, str | None]]:
        """The job and the path of each input from another job. The one that it continues has the empty key."""
        found: dict[str, tuple[str, str | None]] = {"": (self.continues.job, None)} if self.continues else {}
        return found | {path: part for path, given in self.job.inputs.items() if (part := job_part(given.source))}
