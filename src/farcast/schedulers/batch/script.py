"""The batch script, and what goes with it to the login node. Pure."""

import math
import re
import shlex
import unicodedata
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from farcast.model.batch import Batch
from farcast.model.directives import Directives
from farcast.model.job import Job
from farcast.model.resources import Machine
from farcast.schedulers.batch.settings import BatchSettings

LOG = "batch.log"
_CHOOSES_PYTHON = re.compile(
    r"((module|ml|source|\.|(conda|mamba|micromamba) activate|spack load) |eval .*shell|export (PYTHON)?PATH=)"
    r"[^\\]*"
)
_ARRAYS = {
    "slurm": ("#SBATCH", "--array=", "%a", "SLURM_ARRAY_TASK_ID"),
    "pbs": ("#PBS", "-J ", "^array_index^", "PBS_ARRAY_INDEX"),
}


class BatchRequest(Struct, frozen=True, kw_only=True):
    """What is asked of the batch system."""

    script: str
    nodes: int
    gpus: int
    """The GPUs on each node."""
    seconds: float | None
    shape: dict[str, float | str]
    """Decides whether a held allocation can run a job: its numbers must be no larger, its texts equal or empty."""
    warnings: tuple[str, ...] = ()


def queue_name(job: Job, prefix: str | None, cluster: str | None) -> str:
    """The job's name in the queue, in the letters that both systems take. Accents are dropped."""
    letters = unicodedata.normalize("NFKD", (prefix or "") + (cluster or job.name or ""))
    bare = "".join(letter for letter in letters if not unicodedata.combining(letter))
    name = re.sub(r"[^A-Za-z0-9._+-]+", "_", bare).strip("_")[:200] or "farcast"
    return name if name[0].isalpha() or job.batch_script == "slurm" else f"job-{name}"


def gpu_count(machine: Machine) -> int:
    return (machine.gpus.count or 1) if machine.gpus else 0


def wanted_seconds(job: Job, settings: BatchSettings, *, held: bool) -> float | None:
    """The time to ask for. It adds the limits of `setup` and `prepare`, which are no part of `timeout`."""
    seconds = job.timeout and job.timeout + (job.setup_timeout or 0) + (job.prepare_timeout or 0)
    return max(seconds or 0, settings.hold_time) if held else seconds or settings.time


def for_worker(job: Job, settings: BatchSettings) -> Job:
    """Adapts a job for a trial worker, which may be requeued and needs at least the target's default time."""
    timeout = job.timeout and max(job.timeout, settings.time or 0)
    return replace(job, timeout=timeout, retry=replace(job.retry, attempts=max(2, job.retry.attempts)))


def as_array(script: str, system: str, count: int) -> str:
    """The script for `count` jobs, each of which has the folder named by its index."""
    start, option, in_log, variable = _ARRAYS[system]
    log = re.search(rf"(?m)^{start} (--output=|-o ){re.escape(LOG)}$", script)
    assert log is not None
    script = script.replace(log[0], f"{start} {option}0-{count - 1}\n{start} {log[1]}{in_log}/{LOG}", 1)
    return re.sub(r'(?m)^(farcast_start="\$\w+)/start"$', rf'\1/${variable}/start"', script, count=1)


def clock(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"


def dropped_warnings(directives: Directives, job: Job) -> list[str]:
    if job.batch_script:  # The runner writes the files that it names.
        return []
    listed = ", ".join(f"`{line}`" for line in directives.dropped)
    return [f"left out of the header: {listed}. Farcast keeps the job's folder and log."] if listed else []


def module_commands(section: Batch) -> list[str]:
    """Returns the commands that choose the job's Python. The rest of a prologue is not for a login node."""
    lines = (section.prologue or "").splitlines()
    loads = [f"module load {shlex.quote(name)}" for name in section.modules]
    return loads + [line for line in lines if _CHOOSES_PYTHON.fullmatch(line)]


def compose(
    shebang: str, header: Sequence[str], folder: str, section: Batch, launcher: Sequence[str], job: Job | None
) -> str:
    """Writes the batch script. `folder` is the variable with the submit folder; `job` is None for a held allocation."""
    preparation = [f"module load {shlex.quote(name)} || exit" for name in section.modules]
    preparation += [section.prologue.strip("\n").replace("\r\n", "\n")] if section.prologue else []
    task = "the job" if job else "each job of the cluster"
    parts = [
        [shebang, *header],
        [f'farcast_start="${folder}/start"'],
        preparation,
        [
            f"# Runs {task}, and reaches further nodes with this command.",
            f'exec "$farcast_start" {shlex.join(launcher)}',
        ],
        *(_quoted(key, getattr(job, key)) for key in ("setup", "prepare", "run") if job),
    ]
    return "\n\n".join("\n".join(part) for part in parts if part) + "\n"


def _quoted(key: str, text: str | None) -> list[str]:
    """Shows a script as a comment. The runner has its own copy, so none of it is read as part of the batch script."""
    lines = ["".join(c if c.isprintable() or c == "\t" else "?" for c in line) for line in (text or "").splitlines()]
    return [f"# {key}:", *(f"#   | {line}".rstrip() for line in lines)] if lines else []
