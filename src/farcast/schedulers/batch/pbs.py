"""PBS Professional and OpenPBS: a job as a `qsub` script."""

import math
import re

from msgspec.structs import replace

from farcast.model import directives
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.resources import Machine
from farcast.schedulers.batch import script, sites
from farcast.schedulers.batch.scheduler import BatchScheduler
from farcast.schedulers.batch.script import BatchRequest
from farcast.schedulers.batch.settings import PbsSettings, merged


def batch_request_of(
    job: Job, nodes: int, machine: Machine, settings: PbsSettings, cluster: str | None
) -> BatchRequest:
    """Renders a job for PBS. `cluster` names an allocation to hold. Pure."""
    section = merged(job.pbs, settings)
    section = replace(section, prologue=sites.prologue(settings.site, section.prologue, job))
    given = directives.read("pbs", section.directives)
    warnings = script.dropped_warnings(given, job)
    nodes = _chunks(given.options["select"]) if "select" in given.options else nodes
    seconds = directives.pbs_seconds(given.options["walltime"]) if "walltime" in given.options else None
    if "walltime" not in given.options and (wanted := script.wanted_seconds(job, settings, held=bool(cluster))):
        seconds = max(math.ceil(wanted / 60) * 60, sites.POLARIS_LEAST_SECONDS if settings.site else 0)
    gpus, queue = script.gpu_count(machine), given.options.get("queue") or section.queue
    chunk = {
        "ncpus": machine.cpus and math.ceil(machine.cpus),
        "mem": machine.memory and f"{math.ceil(machine.memory * 1024)}mb",
        "ngpus": gpus,
    }
    if settings.site:
        queue = sites.polaris_queue(queue, nodes, seconds or 0)
        chunk, gpus = {}, gpus or sites.SITES[settings.site].gpus  # It hands out whole nodes.
    elif machine.gpus and machine.gpus.names and not section.select:
        warnings.append(
            f"PBS has no common name for a GPU's model, so the job may get others than {machine.gpus.names[0]}. "
            "Put your site's resource for it in `pbs.select`."
        )
    if gpus and chunk and not machine.cpus and "ncpus" not in f"{section.select} {given.options.get('select')}":
        warnings.append("PBS gives a job that names no CPUs only one, which may starve its GPUs. Set `resources.cpus`.")
    extra = directives.plain("pbs.select", section.select, "=:").split(":") if section.select else []
    if section.select and not all(re.fullmatch(r"[A-Za-z][\w-]*=[^=+]+", part) for part in extra):
        raise InputError(f"`pbs.select` is {section.select!r}. Write `name=value:name=value`; `nodes` gives the count.")
    taken = {part.partition("=")[0] for part in extra}
    select = [str(nodes), *(f"{name}={value}" for name, value in chunk.items() if value and name not in taken), *extra]
    filesystems = ":".join(directives.plain("pbs.filesystems", name, ":") for name in section.filesystems)
    lines = {
        "job-name": f"-N {script.queue_name(job, None, cluster)}",
        "select": f"-l select={':'.join(select)}",
        "place": f"-l place={_place(section.place, nodes)}",
        "walltime": seconds and f"-l walltime={script.clock(seconds)}",
        "filesystems": filesystems and f"-l filesystems={filesystems}",
        "singularity_fakeroot": settings.site and job.image and "-l singularity_fakeroot=true",
        "queue": queue and f"-q {directives.plain('pbs.queue', queue)}",
        "account": section.account and f"-A {directives.plain('pbs.account', section.account, ':')}",
        "rerun": f"-r {'y' if job.retry.attempts > 1 and not cluster else 'n'}",
        "join": "-j oe",
        "output": f"-o {script.LOG}",
    }
    own = [line for name, line in lines.items() if line and name not in given.options]
    header = [f"#PBS {line}" for line in (*own, *given.lines)]
    return BatchRequest(
        script=script.compose(
            "#!/bin/bash -l", header, "PBS_O_WORKDIR", section, [settings.launcher], None if cluster else job
        ),
        nodes=nodes,
        gpus=gpus,
        seconds=seconds,
        shape={
            "nodes": nodes,
            "gpus": gpus,
            "cpus": machine.cpus or 0,
            "memory": machine.memory or 0,
            **{name: getattr(section, name) or "" for name in ("queue", "account", "select", "place")},
            "filesystems": filesystems,
            "script": "\n".join([*given.lines, *section.modules, section.prologue or ""]),
        },
        warnings=tuple(warnings),
    )


def _place(given: str | None, nodes: int) -> str:
    """The value of `-l place`, which has to give each chunk a node of its own."""
    parts = directives.plain("pbs.place", given, "=:").split(":") if given else []
    if nodes > 1 and "pack" in parts:
        raise InputError(f"`pbs.place` is {given}, which puts all {nodes} chunks on one host. Use `scatter`.")
    return ":".join(parts if {"free", "pack", "scatter", "vscatter"} & set(parts) else ["scatter", *parts])


def _chunks(select: str) -> int:
    counts = (part.partition(":")[0] for part in select.split("+"))
    return sum(int(count) if count.isdecimal() else 1 for count in counts) or 1


class PbsScheduler(BatchScheduler):
    Settings = PbsSettings
    honours = BatchScheduler.honours | {"pbs"}
    system, title = "pbs", "PBS"
    remedies = (
        (r"file ?system", "`pbs.filesystems`"),
        (r"account|project|allocation", "`pbs.account`"),
        (r"walltime", "`timeout`, or the queue"),
        (r"would exceed", "how many jobs you have queued"),
        (r"resource limits", "`nodes`, `resources`, `timeout` or `pbs.queue`"),
        (r"queue|destination", "`pbs.queue`"),
        (r"place", "`pbs.place`"),
        (r"resource|select", "`pbs.select`, `resources` or `pbs.directives`"),
        (r"directive|usage|option", "`pbs.directives`"),
    )
    own_variables = ("PBS_NODEFILE",)
    settings: PbsSettings

    def _batch_request(
        self, job: Job, nodes: int, machine: Machine, cluster: str | None, *, connected: bool
    ) -> BatchRequest:
        return batch_request_of(job, nodes, machine, self.settings, cluster)
