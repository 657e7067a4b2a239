"""Presets for supercomputers, from their public user guides. Pure."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from farcast.model import directives
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.launch import Target
from farcast.model.resources import Machine
from farcast.model.units import counted, format_duration
from farcast.schedulers.batch import gpu_types

_HOUR = 3600


class Site(Struct, frozen=True, kw_only=True):
    type: str
    settings: dict[str, Any]
    gpu: str
    gpus: int
    proxy: str | None = None
    """The only way from its compute nodes to the internet."""
    own_hosts: str = ""
    """The hosts that are not reached through the proxy, apart from the job's nodes."""
    prologue: tuple[str, ...] = ()
    container_prologue: tuple[str, ...] = ()
    """The lines that make a container engine available."""


SITES = {
    "polaris": Site(
        type="pbs",
        gpu="A100-40GB",
        gpus=4,
        proxy="http://proxy.alcf.anl.gov:3128",
        own_hosts="admin,.alcf.anl.gov",
        container_prologue=("module use /soft/modulefiles", "module load spack-pe-base", "module load apptainer"),
        settings={
            "host": "polaris.alcf.anl.gov",
            "select": "system=polaris",
            "filesystems": ["home", "eagle"],
            "time": _HOUR,
        },
    ),
    "frontier": Site(
        type="slurm",
        gpu="MI250X",
        gpus=8,
        proxy="http://proxy.ccs.ornl.gov:3128",
        own_hosts=".ccs.ornl.gov,.olcf.ornl.gov",
        prologue=(
            'export NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-hsn0}"',
            # MIOpen's cache fails with disk errors in the shared home folder.
            'export MIOPEN_USER_DB_PATH="${MIOPEN_USER_DB_PATH:-/tmp/miopen-$SLURM_JOB_ID}"',
            'export MIOPEN_CUSTOM_CACHE_DIR="${MIOPEN_CUSTOM_CACHE_DIR:-$MIOPEN_USER_DB_PATH}"',
        ),
        settings={
            "host": "frontier.olcf.ornl.gov",
            "root": "/lustre/orion/{account}/scratch/$USER/farcast",
            "multiplexing": False,
            "partition": "batch",
            "gpu_option": "none",
            "time": _HOUR,
        },
    ),
    "perlmutter": Site(
        type="slurm",
        gpu="A100",
        gpus=4,
        settings={
            "host": "perlmutter.nersc.gov",
            "root": "$PSCRATCH/farcast",  # Its compute nodes cannot lock files in the home folder.
            "constraint": "gpu",
            "qos": "regular",
            "gpu_option": "gpus-per-node",
            "internet": True,
            "time": _HOUR,
        },
    ),
}

POLARIS_LEAST_SECONDS = 300
_POLARIS_QUEUES = {
    "debug": [(1, 2, 1)],
    "debug-scaling": [(1, 10, 1)],
    "prod": [(10, 24, 3), (25, 99, 6), (100, 496, 24)],
    "capacity": [(1, 4, 168)],
    "preemptable": [(1, 10, 72)],
    "demand": [(1, 56, 1)],
}
"""Each queue's least nodes, most nodes and most hours, in order of preference. `demand` is by request only."""


def preset(name: str) -> Target | None:
    return Target(name, SITES[name].type, {"site": name}) if name in SITES else None


def bind(target: Target, job: Job | None) -> Target:
    """The target with its site's settings filled in, and with the user and account that only the job names."""
    settings = dict(target.settings)
    if site := SITES.get(settings.get("site") or ""):
        settings |= {key: value for key, value in site.settings.items() if not settings.get(key)}
        if "{account}" in settings.get("root", ""):
            project = directives.plain("account", _account(target, job)).lower()
            settings["root"] = settings["root"].replace("{account}", project)
    host = (settings.get("host") or "").removeprefix("ssh://")
    if job and job.login and host and host != "localhost" and "@" not in host:
        settings["host"] = f"{directives.plain('login', job.login)}@{host}"
    return Target(target.name, target.type, settings)


def check(name: str, target: Target, job: Job, machine: Machine) -> None:
    """Raises InputError for what the site would refuse, or could never give."""
    site, gpus = SITES[name], machine.gpus
    _account(target, job)
    if name == "perlmutter" and job.image and target.settings.get("engine", "auto") == "auto":
        raise InputError(
            "Perlmutter runs containers with `podman-hpc` or Shifter, which `image` does not use. "
            "Call one of them in `run`, and set `image=null`."
        )
    if gpus is None:
        return
    known = [gpu_types.NodeKind("", True, (site.gpu, "A100-80GB") if name == "perlmutter" else (site.gpu,), ())]
    try:
        gpu_types.choose(gpus.names, {}, known, None)
        fits = (gpus.count or 1) <= site.gpus
    except InputError:
        fits = False
    if not fits:
        raise InputError(f"a node of {name} has {site.gpus} {site.gpu} GPUs. Change `resources.gpus`, or add `nodes`.")


def gpu_feature(name: str, gpus: Sequence[str]) -> str | None:
    """Returns the node feature that these models need. Most of Perlmutter's A100 have 40 GB."""
    return "hbm80g" if name == "perlmutter" and gpus and all("80GB" in one for one in gpus) else None


def prologue(name: str | None, own: str | None, job: Job) -> str | None:
    if name is None:
        return own
    site = SITES[name]
    direct = f"localhost,127.0.0.1,{site.own_hosts}"
    proxy = f'export http_proxy={site.proxy} https_proxy={site.proxy} no_proxy="{direct}"' if site.proxy else None
    lines = [proxy, *site.prologue, *(site.container_prologue if job.image else ()), own]
    return "\n".join(filter(None, lines)) or None


def polaris_queue(queue: str | None, nodes: int, seconds: float) -> str:
    """Checks `queue`, or chooses one. One that the guide does not list, such as a reservation's, is left to PBS."""
    fitting = [
        name
        for name, ranges in _POLARIS_QUEUES.items()
        if any(
            least <= nodes <= most and POLARIS_LEAST_SECONDS <= seconds <= hours * _HOUR
            for least, most, hours in ranges
        )
    ]
    if queue and (queue in fitting or queue not in _POLARIS_QUEUES):
        return queue
    open_to_all = [name for name in fitting if name != "demand"]
    if open_to_all and not queue:
        return open_to_all[0]
    limits = "; ".join(
        f"{name} takes " + ", ".join(f"{least} to {most} nodes for 5m to {hours}h" for least, most, hours in ranges)
        for name, ranges in _POLARIS_QUEUES.items()
        if name == queue or (not queue and name != "demand")
    )
    advice = f"Set `pbs.queue={open_to_all[0]}`, or change" if open_to_all else "Change"
    raise InputError(
        f"Polaris would refuse {counted(nodes, 'node')} for {format_duration(seconds)}: {limits}. "
        f"{advice} `nodes` or the time."
    )


def _account(target: Target, job: Job | None) -> str:
    section = job and (job.slurm if target.type == "slurm" else job.pbs)
    lines = [*target.settings.get("directives", ()), *(section.directives if section else ())]
    account = directives.read(target.type, lines).options.get("account") or (section and section.account)
    if not (account := account or target.settings.get("account")):
        raise InputError(
            f"{target.name} needs the project to charge. Add `{target.type}.account=PROJECT`, "
            "or give the target an `account`."
        )
    return str(account)
