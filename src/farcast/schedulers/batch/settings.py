"""A batch system's keys in `config.yaml`. A job's own section has most of them too, and wins."""

from typing import Any, Literal, TypeVar

import msgspec

from farcast.model.batch import Batch
from farcast.model.fields import Duration, GpuName, Label, Line, Pause
from farcast.schedulers.settings import NodeSettings, SshAddress


class BatchSettings(NodeSettings, frozen=True, kw_only=True):
    host: SshAddress | None = None
    ssh_config: Line | None = None
    multiplexing: bool = True
    """Whether the login node allows OpenSSH's shared connections."""
    python: Line | None = None
    peer_timeout: Duration = 30
    time: Duration | None = None
    """The time to ask for when the job has no `timeout`."""
    hold_time: Duration = 3600
    idle_timeout: Pause = 600
    internet: bool = False
    """Whether compute nodes can reach registries and buckets. Otherwise the login node does that for them."""
    account: Label | None = None
    modules: tuple[Label, ...] = ()
    prologue: str | None = None
    directives: tuple[Line, ...] = ()


class SlurmSettings(BatchSettings, frozen=True, kw_only=True):
    site: Literal["frontier", "perlmutter"] | None = None
    partition: Label | None = None
    qos: Label | None = None
    constraint: Label | None = None
    reservation: Label | None = None
    exclusive: bool | None = None
    job_name_prefix: Label | None = None
    srun_args: tuple[Line, ...] = ()
    engine: Literal["auto", "pyxis", "apptainer", "docker", "podman"] = "auto"
    gpu_option: Literal["gres", "gpus-per-node", "none"] | None = None
    gpu_types: dict[GpuName, Label] = {}  # noqa: RUF012


class PbsSettings(BatchSettings, frozen=True, kw_only=True):
    site: Literal["polaris"] | None = None
    queue: Label | None = None
    select: Line | None = None
    place: Label | None = None
    filesystems: tuple[Label, ...] = ()
    engine: Literal["auto", "apptainer", "docker", "podman"] = "auto"
    launcher: Literal["pbsdsh", "ssh"] = "pbsdsh"


Section = TypeVar("Section", bound=Batch)
_ADDED_UP = ("modules", "directives", "srun_args")


def merged(section: Section, settings: BatchSettings) -> Section:
    """The job's section over the target's keys. Lists of lines and the prologues add up, the target's first."""
    changes: dict[str, Any] = {}
    for name in section.__struct_fields__:
        own, general = getattr(section, name), getattr(settings, name, None)
        if name in _ADDED_UP:
            changes[name] = (*(general or ()), *own)
        elif name == "prologue":
            changes[name] = "\n".join(text.strip("\n") for text in (general, own) if text) or None
        elif own in (None, ()) and general is not None:
            changes[name] = general
    return msgspec.structs.replace(section, **changes)
