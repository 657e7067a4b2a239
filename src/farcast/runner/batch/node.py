"""Runs one rank of a launch on a compute node."""

from __future__ import annotations

import os

from farcast.runner.batch import endings
from farcast.runner.batch.sharing import own_part
from farcast.runner.batch.supervisor import BatchSupervisor
from farcast.runner.job import relaying, starting
from farcast.runner.job.finalize import clear_leftovers
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.resources.processes import Family
from farcast.runner.resources.recovery import end_earlier_attempts
from farcast.runner.shared.files import Lock, remove_file
from farcast.runner.storage.record import Record
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict

    from farcast.runner.batch.allocation import Allocation
    from farcast.runner.protocol.events import EventName
    from farcast.runner.protocol.spec import Outcome
    from farcast.runner.storage.root import JobFolder, Root

    Step = Dict[str, Any]
    """What the batch script tells the nodes: `folders`, `hosts`, `leader`, `attempt`, `after`, `gpus` and `env`.

    With `clear`, nothing is run, and what the runners of those folders have left is removed.
    """

_OF_THE_NODE = ("PBS_", "HOSTNAME", "TMPDIR")
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
"""These name the first node's GPUs, often by UUID, so on another node they would hide all of its own."""


def join(allocation: Allocation, name: str, rank: list[str]) -> None:
    """Runs a rank in a process that the launcher has started. `srun` passes no rank, so the host's name decides it."""
    relaying.disregard()
    step = read_json(allocation.file(name))
    for variable, value in step["env"].items():
        if variable not in _DEVICES and not (variable.startswith(_OF_THE_NODE) and variable in os.environ):
            os.environ[variable] = value
    own = int(rank[0]) if rank else step["hosts"].index(os.environ["SLURMD_NODENAME"])
    if "clear" not in step:
        run(allocation.root, step, own)
    elif step["folders"][own] in step["clear"]:
        clear(allocation.root.job(step["folders"][own]))


def clear(folder: JobFolder) -> None:
    """Ends the job's processes on a node where both its monitor and its supervisor were killed."""
    Family(folder.name, adopting=False).end(0)
    with Record(folder) as record:
        clear_leftovers(folder, record, supervised=False)


def run(root: Root, step: Step, rank: int) -> None:
    folder, attempt = root.job(step["folders"][rank]), step["attempt"]
    Lock(folder.file("alive")).acquire()  # The runner of the attempt before may be about to exit.
    with folder.guard():
        spec = folder.spec()
        if spec is None or folder.ending():
            return
        secrets = read_json(folder.file("secrets.json")) or {}
        if attempt >= spec["retry"]["attempts"]:
            remove_file(folder.file("secrets.json"))
        remove_file(folder.file("pid"))
        write_json(folder.file("owner.json"), {"host": root.host})
        folder.mark("confirmed")
        if step["after"]:
            _note(folder, "retrying", **step["after"], attempt=attempt - 1)
        _note(folder, "arrived", attempt=attempt, host=step["hosts"][rank])
    if attempt > 1:  # If the batch script died as well as a runner, nobody has cleared up after that runner.
        end_earlier_attempts(folder)
    spec["attempt"], spec["hosts"], spec["peers"]["leader"] = attempt, step["hosts"], step["leader"]
    if step["gpus"]:  # Where whole nodes are handed out, nothing else says how many there are.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(step["gpus"]))))
    part = own_part(folder, spec) if rank else spec

    def abandoned(reason: Outcome, family: Family) -> None:
        if not endings.interruption(folder.events()):
            family.end(0)
            _note(folder, "interrupted", **outcome("node_failure", reason["message"], rank), attempt=attempt)

    def supervise() -> None:
        os.dup2(os.open(folder.file("runner.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        BatchSupervisor(folder, part, secrets).run()

    starting.monitor(folder, part, supervise, abandoned)


def _note(folder: JobFolder, event: EventName, **details: object) -> None:
    with Record(folder) as record:
        record.event(event, **details)
