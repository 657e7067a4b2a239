"""What a runner is told about its job. It travels as JSON, and is imported only for the type checker."""

from __future__ import annotations

from typing import Any, TypedDict

from farcast.runner.protocol.access import Interactive
from farcast.runner.protocol.environments import EnvironmentSpec, IndexSettings
from farcast.runner.protocol.events import Outcome as Outcome
from farcast.runner.protocol.machine import Demand as Demand


class _Queued(TypedDict, total=False):
    are_queued: bool
    """Each node waits for its own place in a queue, so the others may come after any length of time."""


class Peers(_Queued):
    """How the runners of one job find each other."""

    leader: list[str]
    """Addresses of rank 0, best first."""
    token: str
    ports: list[int]
    """Lowest and highest port that may be used."""
    timeout: float
    """Seconds of silence after which a node counts as gone."""


class InputSpec(TypedDict):
    path: str
    snapshot: str
    existing: str


class JobInput(TypedDict):
    """A part of another job's sealed outputs."""

    key: str
    """Its path as the job file has it."""
    path: str
    """It ends with a slash if it can only be a folder."""
    existing: str
    job: str
    workers: list[str]
    """If `job` is a sweep: its jobs."""
    part: str | None
    """What follows the id in `job://ID/PATH`. None for the job that this one continues."""
    filters: list[str]
    numbers: list[int | None]
    """Of a job that is continued: for each of its outputs, the number of this job's that has the same path."""
    snapshot: str | None
    """None if that job had not ended when this one was handed over."""


class _Everywhere(TypedDict, total=False):
    everywhere: bool
    """The script runs on every node, whatever `run_on` says."""


class Script(_Everywhere):
    phase: str
    text: str
    timeout: float | None
    """The script's own limit. If it has one, its time does not count against the job's."""


class BatchScriptSpec(TypedDict):
    system: str
    tasks_per_node: int
    variables: dict[str, str]
    """Those that its own scheduler would make of its directives."""
    logs: list[str | None]
    """The patterns of the files for its standard output and standard error."""


class RetrySpec(TypedDict):
    attempts: int
    when: list[str]
    delay: float
    exit_codes: list[int]


class Stall(TypedDict):
    timeout: float
    gpu_utilization: float | None
    """With this, each GPU is watched in place of the log and the outputs, and has to reach so many percent."""


class ImageSpec(TypedDict):
    engine: str
    """An engine's name, or `auto`, `slurm` or `pbs` for the first that works, in that place's order."""
    prefer: str | None
    name: str
    pull: str
    registry: str | None
    mounts: list[str]
    user: str | None
    privileged: bool
    options: list[str]
    post_launch: list[str]
    setup_as_root: bool
    own_code: bool
    """The job has no workdir."""
    places: dict[str, str]
    """For each input and output, by its path inside, where it lies in the workspace."""
    files: list[str]
    """Those of `places` that are outputs named like a file."""
    outside: list[str]
    """Outputs that lie in one of `mounts`, by their path on the node."""


class RemoteInput(TypedDict):
    path: str
    url: str
    store: str | None
    """Its key in `Private.stores`. None for a file on the web."""
    address: str | None
    """For a file on the web whose `url` lacks a login or a query: its key in `Private.addresses`."""
    identity: str
    """The same for inputs that can share a mirror."""
    mode: str
    filters: list[str]
    writable: bool
    cache: float | None
    existing: str
    untested: bool
    """The client could not test it."""
    create: bool
    number: int | None
    """If it is writable: the output that takes what could not be uploaded."""


class RemoteOutput(TypedDict):
    number: int
    path: str
    url: str
    store: str
    filters: list[str]
    every: float | None
    restore: bool
    untested: bool
    """The client could not test it."""


class Store(TypedDict):
    """A place in a bucket, and how to get there."""

    url: str
    path: str
    settings: dict[str, str]
    """The settings of an rclone remote."""
    key_file: str | None
    whose: str
    """The credentials, in words."""
    advice: str
    """What to do if they do not suffice."""


class Release(TypedDict):
    url: str
    sha256: dict[str, str]
    """The checksum of each build, by the name that stands for `{platform}` in `url`."""


class Notify(TypedDict):
    when: list[str]
    after: float
    email: dict[str, Any] | None
    webhook: str | None
    console: str | None
    """The address that messages link to."""


class Private(TypedDict):
    """The logins that only the runner gets. They are never part of a spec, and travel like the job's secrets."""

    registry: list[str] | None
    """User and password."""
    stores: dict[str, Store]
    addresses: dict[str, str]
    expiry: dict[str, float]
    release: Release
    notify: Notify | None
    indexes: IndexSettings | None
    hidden: list[str]
    """Values to mask in the log."""


class Scaling(TypedDict):
    groups: list[dict[str, Any]]
    """Each one's `name`, what a worker `provides`, and the `most` above its minimum."""
    most: int
    """Workers of all groups, the minimum included."""
    idle: float
    speed: float


class Joins(TypedDict):
    """The head of another job, which has asked for this worker."""

    worker: int
    attempt: int
    peers: Peers


class RaySpec(TypedDict):
    start: str | None
    provides: dict[str, float]
    members: list[int]
    """The group of each rank after the first."""
    apart: list[int]
    """The group of each further worker of the minimum, which comes as a job of its own."""
    wait_for: int
    wait_timeout: float | None
    elastic: bool
    driver: str
    scaling: Scaling | None
    joins: Joins | None


class TrialWorkerSpec(TypedDict):
    sweep: str
    pool: str
    """The name of the trial queue. The workers of one queue have the same table of trials."""
    index: int
    count: int
    """This worker's share is every `count`th of the numbers, from the one at `index`."""
    numbers: list[int] | None
    """The trials' numbers. None stands for all in the table."""
    done: list[int]
    """The trials that another worker or an earlier launch has finished or begun."""
    begun: list[int] | None
    """The trial that an earlier launch was running when it ended, and how many attempts that trial has had."""
    earlier: str | None
    """The first folder of that launch."""
    retry: RetrySpec
    """The retries of each trial."""
    resident: bool
    """The script may go on to the next trial by itself."""


class Need(TypedDict):
    """A job or a sweep that has to succeed first."""

    name: str
    folders: list[str]
    """Those of every rank of its jobs."""
    trials: int | None
    """For a sweep: how many trials it has."""


class Order(TypedDict):
    """Makes a job a step of a pipeline that its nodes, or their batch system, put in order."""

    pipeline: str
    needs: list[Need]
    remote: list[str]
    """Those of the needs' folders that are on other hosts."""
    peers: Peers
    """Where this host listens for word of those."""


class Recipient(TypedDict):
    """A host that waits for word of a folder's end."""

    pipeline: str
    host: str
    """A name for it that is safe as a file's."""
    peers: Peers
    with_outputs: bool


class OutputRule(TypedDict):
    path: str
    """As the job file has it."""
    filters: list[str]


class Spec(TypedDict):
    format: int
    job: str
    name: str
    attempt: int
    """The attempt that this launch starts with."""
    earlier: str | None
    """This rank's folder in the launch before, whose outputs it starts with if they are on this node."""
    rank: int
    hosts: list[str]
    """Each rank's name in messages."""
    cluster: str
    named: bool
    """The user has named the cluster."""
    home: str | None
    """The id of the client that has sent the job."""
    project: str
    priority: int
    """Lower goes first. The same on every node, which is what keeps jobs from deadlocking."""
    demand: Demand | None
    """None where another scheduler has already set the resources aside."""
    peers: Peers
    snapshot: str | None
    inputs: list[InputSpec]
    job_inputs: list[JobInput]
    outputs: list[str]
    output_rules: list[OutputRule]
    image: ImageSpec | None
    inside_image: str | None
    """The image that the runner itself is started in."""
    remote_inputs: list[RemoteInput]
    remote_outputs: list[RemoteOutput]
    offline: bool
    """This node cannot reach buckets. An agent that shares its folder fetches before the job, and uploads after."""
    environment: EnvironmentSpec | None
    setup: Script | None
    setup_as_root: bool
    setup_key: str | None
    """`setup` is skipped in a workspace that was set up under this key. None: never skipped."""
    force_setup: bool
    scripts: list[Script]
    interactive: Interactive | None
    run_on: str
    starts_tasks: bool
    """The script calls a launcher such as `srun`, or is a batch script."""
    batch_script: BatchScriptSpec | None
    unset: list[str]
    """Variables of the login, or defaults, that the scripts must not get."""
    shell: list[str]
    env: dict[str, str]
    node_env: dict[str, str]
    timeout: float | None
    furnishing_timeout: float | None
    """The limit for staging in the files, the image and the inputs. If it is set, that time is no part of `timeout`."""
    stall: Stall | None
    grace: float
    retry: RetrySpec
    results_dir: str | None
    """A folder that a batch job's scripts expect to exist."""
    ray: RaySpec | None
    lane: TrialWorkerSpec | None
    order: Order | None
    carried: list[str] | None
    """Only for a controller: the snapshots of the jobs that it may launch."""
