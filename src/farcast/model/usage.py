"""Who uses what at this moment. The fields are the keys of `farcast top --json`."""

from msgspec import Struct

from farcast.model.history import Sample
from farcast.model.status import State


class NodeUsage(Struct, frozen=True, kw_only=True):
    """What a job uses of one of its nodes."""

    job: str
    node: int
    host: str
    sample: Sample | None = None
    """The latest. There is none until the job has run for a second, and none from a node that is not Linux."""
    problem: str | None = None


class HostRoom(Struct, frozen=True, kw_only=True):
    """What one host has, and how much of it no job holds. Memory is in GB."""

    host: str
    cpus: float = 0
    free_cpus: float = 0
    memory: float = 0
    free_memory: float = 0
    gpus: int = 0
    free_gpus: int = 0
    gpu_name: str | None = None
    gpu_use: dict[str, tuple[float, float]] = {}
    """Percent busy and bytes in use by anyone, by the GPU's index, where Farcast can ask the host."""
    note: str | None = None


class Claim(Struct, frozen=True, kw_only=True):
    """What a job holds or waits for, on all its hosts together."""

    job: str
    name: str
    state: State
    hosts: tuple[str, ...] = ()
    gpus: int = 0
    cpus: float = 0
    memory: float = 0
    reason: str | None = None
    user: str | None = None
    """Of a scheduler's job that is not Farcast's."""


class TargetUsage(Struct, frozen=True, kw_only=True):
    target: str
    hosts: list[HostRoom]
    claims: list[Claim]
