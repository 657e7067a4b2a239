"""Slurm: a job as an `sbatch` script."""

import math
import os
import re
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from farcast.model import directives
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.resources import Machine
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import private_folder, read_file, replace_file
from farcast.schedulers import launchers
from farcast.schedulers.batch import gpu_types, script, sites
from farcast.schedulers.batch.scheduler import BatchScheduler
from farcast.schedulers.batch.script import BatchRequest
from farcast.schedulers.batch.settings import SlurmSettings, merged

_CONFLICTS = {
    "ntasks-per-node": ("ntasks", "tasks-per-node", "ntasks-per-gpu"),
    "cpus-per-task": ("cpus-per-gpu",),
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "gres": ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"),
    "gpus-per-node": ("gpus", "gpus-per-task", "gpus-per-socket"),
    "exclusive": ("oversubscribe",),
    "requeue": ("no-requeue",),
    "no-requeue": ("requeue",),
}
"""For each option, others that set the same thing. Slurm refuses them together, or adds them up."""
_TASKS = ("ntasks-per-node", *_CONFLICTS["ntasks-per-node"])
_SRUN = ("srun", "--ntasks-per-node=1", "--overlap", "--cpu-bind=none", "--kill-on-bad-exit=0", "--export=ALL")
_KINDS_FORMAT = 2
_KINDS_CACHED_FOR = 86400


def batch_request_of(
    job: Job,
    nodes: int,
    machine: Machine,
    settings: SlurmSettings,
    kinds: Sequence[gpu_types.NodeKind] | None,
    cluster: str | None,
) -> BatchRequest:
    """Renders a job for Slurm. `cluster` names an allocation to hold, and `kinds` are the site's GPUs. Pure."""
    section = merged(job.slurm, settings)
    section = replace(section, prologue=sites.prologue(settings.site, section.prologue, job))
    given = directives.read("slurm", section.directives)
    nodes, partition = _nodes(given, nodes), given.options.get("partition") or section.partition
    seconds = directives.slurm_seconds(given.options.get("time")) if "time" in given.options else None
    if "time" not in given.options and (wanted := script.wanted_seconds(job, settings, held=bool(cluster))):
        seconds = math.ceil(wanted / 60) * 60
    if job.batch_script == "slurm" and _is_overridden("gres", given):  # The script names its GPUs in the site's words.
        gpus, choice = script.gpu_count(machine), gpu_types.Choice()
    else:
        gpus, choice = _gpus(job, machine, settings, partition, kinds)
    cpus, omitted = math.ceil(machine.cpus or 0), []
    if job.batch_script == "slurm":  # What a script leaves out is left to the site, as `sbatch` would leave it.
        cpus = math.ceil((machine.cpus or 0) / directives.tasks_per_node(given.options, nodes))
        omitted = ["ntasks-per-node", "requeue", *(["nodes"] if nodes == 1 and given.set_any(["ntasks"]) else [])]
    elif gpus and not cpus and not given.set_any((*_TASKS, "cpus-per-task", "cpus-per-gpu")):
        cpus = gpus * gpu_types.cpus_per_gpu(choice, kinds or (), partition)  # Slurm's default of one starves a GPU.
    features = [part for part in (section.constraint, choice.feature) if part]
    names = {
        "partition": section.partition or choice.partition,
        "account": section.account,
        "qos": section.qos,
        "constraint": "&".join(f"({part})" if "|" in part and len(features) > 1 else part for part in features),
        "reservation": section.reservation,
    }
    options: dict[str, object] = {
        "job-name": script.queue_name(job, section.job_name_prefix, cluster),
        "nodes": nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": cpus,
        "mem": machine.memory and _memory(machine.memory),
        **_gpu_option(settings.gpu_option or "gres", choice.type, gpus),
        "time": seconds and script.clock(seconds),
        **{
            name: value and directives.plain(f"slurm.{name}", value, ",&|*:[]()" if name == "constraint" else ",")
            for name, value in names.items()
        },
        "exclusive": section.exclusive,
        "requeue" if job.retry.attempts > 1 and not cluster else "no-requeue": True,
        "output": script.LOG,
        "open-mode": "append",
    }
    lines = _with_directives({name: value for name, value in options.items() if value and name not in omitted}, given)
    # On the login node itself the user's shell has set everything up, and another login would undo some of it.
    shebang = "#!/bin/bash -l" if settings.host or section.modules or section.prologue else "#!/bin/bash"
    header = [f"#SBATCH {line}" for line in lines]
    return BatchRequest(
        script=script.compose(
            shebang, header, "SLURM_SUBMIT_DIR", section, [*_SRUN, *section.srun_args], None if cluster else job
        ),
        nodes=nodes,
        gpus=gpus,
        seconds=seconds,
        shape={
            "nodes": nodes,
            "gpus": gpus,
            "cpus": cpus,
            "memory": machine.memory or 0,
            **{name: value or "" for name, value in names.items()},
            "gpu": choice.type or "",
            "exclusive": int(bool(section.exclusive)),
            "script": "\n".join([*given.lines, *section.modules, *section.srun_args, section.prologue or ""]),
        },
        warnings=(*script.dropped_warnings(given, job), *filter(None, [choice.warning])),
    )


def _gpus(
    job: Job,
    machine: Machine,
    settings: SlurmSettings,
    partition: str | None,
    kinds: Sequence[gpu_types.NodeKind] | None,
) -> tuple[int, gpu_types.Choice]:
    """Returns how many GPUs to ask for on each node, and how the site names them."""
    gpus, choice = script.gpu_count(machine), gpu_types.Choice()
    constraint = job.slurm.constraint or settings.constraint or "gpu"
    if settings.site and machine.gpus:
        choice = gpu_types.Choice(feature=sites.gpu_feature(settings.site, machine.gpus.names))
    elif settings.site and job.resources.gpus is None and "gpu" in constraint:
        gpus = sites.SITES[settings.site].gpus  # Whole nodes are charged, so their GPUs may as well be there.
    elif machine.gpus and settings.gpu_option != "none":
        choice = gpu_types.choose(machine.gpus.names, settings.gpu_types, kinds, partition)
    return gpus, choice


def _with_directives(options: dict[str, object], given: directives.Directives) -> list[str]:
    """The header's lines. A directive replaces Farcast's option for the same thing, or is joined with it in a list."""
    kept = {name: value for name, value in options.items() if not _is_overridden(name, given)}
    # Of several lists, Slurm takes only the last.
    joined = [f"--{name}={kept.pop(name)},{given.options[name]}" for name in [*kept] if name in given.options]
    own = [f"--{name}" if value is True else f"--{name}={value}" for name, value in kept.items()]
    return [*own, *given.lines, *joined]


def _is_overridden(name: str, given: directives.Directives) -> bool:
    """A `--gres` directive counts only for the GPUs in it, since it may list other resources."""
    if name in ("gres", "gpus-per-node") and directives.gpus_in(given.options.get("gres", "")) is not None:
        return True
    return name in given.options.keys() - {"gres"} or given.set_any(_CONFLICTS.get(name, ()))


def _nodes(given: directives.Directives, otherwise: int) -> int:
    typed = given.options.get("nodes")
    if typed is not None and not re.fullmatch(r"[1-9][0-9]{0,5}", typed):
        raise InputError(f"`slurm.directives` asks for {typed!r} nodes. Give one number, or use the job's `nodes`.")
    return int(typed or otherwise)


def _memory(gigabytes: float) -> str:
    return f"{gigabytes:.0f}G" if gigabytes % 1 == 0 else f"{math.ceil(gigabytes * 1024)}M"


def _gpu_option(option: str, kind: str | None, count: int) -> dict[str, str]:
    if not count or option == "none":
        return {}
    amount = f"{directives.plain('resources.gpus', kind)}:{count}" if kind else str(count)
    return {option: f"gpu:{amount}" if option == "gres" else amount}


class SlurmScheduler(BatchScheduler):
    Settings = SlurmSettings
    honours = BatchScheduler.honours | {"slurm"}
    system, title = "slurm", "Slurm"
    remedies = (
        (r"QOSMax\w*Wall|time limit|TimeLimit|walltime", "`timeout`, or the partition"),
        (r"submit limit|MaxSubmit", "how many jobs you have queued"),
        (r"account", "`slurm.account`"),
        (r"qos", "`slurm.qos`"),
        (r"reservation", "`slurm.reservation`"),
        (r"feature|constraint", "`slurm.constraint`"),
        (r"gres|gpu", "`resources.gpus`, or the target's `gpu_option` and `gpu_types`"),
        (r"memory", "`resources.memory`"),
        (r"node count|more nodes", "`nodes`"),
        (r"processors|cpu", "`resources.cpus` or `nodes`"),
        (r"partition", "`slurm.partition`"),
        (r"node configuration", "`resources`, `nodes` or `slurm.partition`"),
        (r"option|invalid --|directive", "`slurm.directives`"),
    )
    settings: SlurmSettings

    def _batch_request(
        self, job: Job, nodes: int, machine: Machine, cluster: str | None, *, connected: bool
    ) -> BatchRequest:
        def batch_request(*, ask: bool) -> BatchRequest:
            kinds = self._node_kinds(ask=ask, connected=connected) if machine.gpus and not self.settings.site else None
            return batch_request_of(job, nodes, machine, self.settings, kinds, cluster)

        try:
            return batch_request(ask=False)
        except InputError:
            if not (connected and machine.gpus):
                raise
        return batch_request(ask=True)  # The site may have new GPUs.

    def _is_by_hand(self, job: Job) -> bool:
        return not job.slurm.submit

    def _variables(self, job: Job) -> tuple[dict[str, str], list[str]]:
        given = directives.read("slurm", merged(job.slurm, self.settings).directives)
        return launchers.on_slurm(job, names_tasks=given.set_any((*_TASKS, "signal")))

    def _wants_launcher(self, job: Job) -> bool:
        return bool(job.slurm.srun_args or self.settings.srun_args)

    def _node_kinds(self, *, ask: bool, connected: bool) -> list[gpu_types.NodeKind] | None:
        """The site's GPUs, cached for a day. That spares it a query per job, and lets `render` be exact offline."""
        place = digest_of(f"{self.target.name} {self.settings.host}".encode())[:16]
        path = os.path.join(self.scheduler_context.home, "sites", f"{place}.v{_KINDS_FORMAT}.json")
        data = read_file(path)
        if connected and (ask or data is None or time.time() - os.stat(path).st_mtime > _KINDS_CACHED_FOR):
            data = msgspec.json.encode(self._login().node_kinds())
            private_folder(os.path.dirname(path))
            replace_file(path, data)
        try:
            return msgspec.json.decode(data or b"null", type=list[gpu_types.NodeKind] | None)
        except msgspec.DecodeError:
            return None
