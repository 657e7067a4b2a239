"""What a node says about itself when it is probed. The runner imports this module only for the type checker."""

from typing import TypedDict


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    vram: float | None
    """GB."""
    compute_capability: float | None


class Facts(TypedDict):
    """Sizes are in GB."""

    cpus: int
    memory: float
    hostname: str
    root: str
    system: str
    python: str
    bash: str | None
    time: float
    disk: float
    disk_free: float
    gpus: list[Gpu]
    gpu_problem: str | None
    addresses: list[str]


class Demand(TypedDict):
    """What the job leases on this node."""

    gpus: int
    eligible: list[int]
    """Indexes of the GPUs that satisfy the job."""
    cpus: float
    memory: float


class Ticket(Demand):
    """A job's entry in its host's queue."""

    folder: str
    priority: int
    claims: dict[str, str]
    """The snapshot that the job needs at each path outside its workspace."""
    held: list[int] | None
    """The GPUs that it has leased, or None while it waits."""
    ports: list[int]


class Probe(TypedDict):
    facts: Facts
    tickets: list[Ticket]
    snapshots: list[str]
    """Those of the snapshots in the request that the node has."""
    empty: bool
    """The node stores no content at all."""
