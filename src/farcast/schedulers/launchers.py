"""Adapts a job to the launchers that its script calls, such as `srun`, `mpirun` and `torchrun`. Pure."""

import re
import shlex
from typing import TYPE_CHECKING

from farcast.model.job import Job

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import BatchScriptSpec

_LAUNCHERS = ("srun", "mpirun", "mpiexec")
_FOR_EACH_NODE = ("NODE_RANK", "PET_NODE_RANK")
_TORCHRUN = ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_MASTER_ADDR", "PET_MASTER_PORT")
_ONLY_AT_THE_SITE = ("partition", "queue", "qos", "account", "constraint", "reservation")
_CARRIED_OVER = (
    r"nodes|n?tasks.*|gres|gpus.*|cpus.*|mem.*|"
    r"output|error|join|open-mode|(no-)?requeue|rerun|wait-all-nodes|select|place"
)


def starts_tasks(job: Job) -> bool:
    """Returns whether `run` starts the work on all nodes by itself, and so has to run only once."""
    if job.batch_script:
        return True
    if job.ray or not any(name in job.run for name in _LAUNCHERS):
        return False
    from farcast.runner.shared.srun import calls

    return calls(job.run, *_LAUNCHERS) and (job.run_on == "first" or "NODE_RANK" not in job.run)


def unset(job: Job) -> list[str]:
    """The variables to withhold from a batch script, which gives its launchers their options by itself."""
    return [*_FOR_EACH_NODE, *_TORCHRUN] if job.batch_script else []


def on_slurm(job: Job, *, names_tasks: bool) -> tuple[dict[str, str], list[str]]:
    """Returns the variables to set and to remove, so that no framework takes Farcast's one task per node for its own.

    `names_tasks` says that the job's directives ask for tasks or signals, so that Slurm's variables are wanted.
    """
    from farcast.runner.shared.srun import calls

    if job.batch_script:
        return {}, []
    if job.run_on == "all" and not starts_tasks(job):
        # Under this name, Lightning starts a process for each device by itself, as it does on any other target.
        return {} if names_tasks or "SLURM_JOB_NAME" in job.run else {"SLURM_JOB_NAME": "interactive"}, []
    counts = [] if names_tasks else [name for name in ("SLURM_NTASKS", "SLURM_NPROCS") if name not in job.run]
    if job.nodes == 1 or job.image or not calls(job.run, "srun"):
        return {}, counts
    # `srun` hands the first node's variables to all, so torchrun has to find each node's rank by rendezvous.
    meeting = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "{MASTER_ADDR}:{MASTER_PORT}"}
    return {} if re.search(r"--(rdzv|node.rank)", job.run) else meeting, [*counts, *_FOR_EACH_NODE]


def batch_script_spec(job: Job) -> "BatchScriptSpec | None":
    if job.batch_script is None:
        return None
    from farcast.model import directives

    options = directives.of_job(job).options
    tasks = directives.tasks_per_node(options, job.nodes, job.pbs.select)
    found: dict[str, object] = {}
    cpus, gpus = int(job.resources.cpus or 0), job.resources.gpus
    if job.batch_script == "slurm":
        passed = ("ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "cpus-per-gpu", "mem-per-cpu")
        found = {f"SLURM_{name.upper().replace('-', '_')}": options[name] for name in passed if name in options}
        if total := options.get("ntasks") or ("ntasks-per-node" in options and tasks * job.nodes):
            found |= {"SLURM_NTASKS": total, "SLURM_NPROCS": total}
        found |= {"SLURM_CPUS_PER_TASK": max(1, cpus // tasks)} if cpus else {}
        if gpus and gpus.count and not any("GPUS" in name for name in found):
            found["SLURM_GPUS_PER_NODE"] = gpus.count
    elif cpus:
        found["NCPUS"] = cpus
    output, error = options.get("output"), options.get("error")
    is_joined = options.get("join") == "oe" or (job.batch_script == "slurm" and not error)
    logs = [output, output if is_joined else error]
    return {
        "system": job.batch_script,
        "tasks_per_node": tasks,
        "variables": {name: str(value) for name, value in found.items()},
        "logs": [path.rpartition(":")[2] if path and job.batch_script == "pbs" else path for path in logs],
    }


def warnings(job: Job, target: str, system: str) -> list[str]:
    """Names what the script asks of its launchers that this target, of the type `system`, cannot give."""
    found = []
    bypass = job.nodes > 1 and re.search(r"(\w+ run\s.*|/|-m )(accelerate[ .](commands.)?launch|deepspeed\s)", job.run)
    if bypass and job.run_on == "all" and not re.search(r"--(machine|node).rank|--hostfile", job.run):
        found.append(
            f"`{bypass[0].strip()}` does not learn of the job's other nodes, so each would train alone. "
            "Call `accelerate` or `deepspeed` by its name alone, or give it the options for several nodes."
        )
    if job.batch_script and job.batch_script != system:
        found += _ignored_by_target(job, target)
    if "srun" in job.run and (system != "slurm" or job.image):
        found += _refused_by_srun(job.run)
    return list(dict.fromkeys(found))


def _ignored_by_target(job: Job, target: str) -> list[str]:
    from farcast.model import directives
    from farcast.runner.shared.srun import calls

    section = getattr(job, job.batch_script or "")
    names = [name for name in _ONLY_AT_THE_SITE if getattr(section, name, None)]
    names += [name for name in directives.of_job(job).options if not re.fullmatch(_CARRIED_OVER, name)]
    listed = ", ".join(f"`{name}`" for name in names)
    found = [f"these directives of the script have no effect on {target}: {listed}."] if names else []
    if calls(job.run, "module", "ml"):
        found.append(f"`module` is skipped unless {target} has it. Give the job `dependencies` or an `image` instead.")
    if others := [name for name in ("sbatch", "squeue", "scancel", "qsub", "qstat", "pbsdsh") if calls(job.run, name)]:
        found.append(f"the script calls {', '.join(f'`{name}`' for name in others)}, which {target} does not have.")
    return found


def _refused_by_srun(script: str) -> list[str]:
    from farcast.runner.shared import srun

    found = []
    for line in script.replace("\\\n", " ").splitlines():
        if not srun.calls(line, "srun"):
            continue
        try:
            options, _ = srun.read(shlex.split(line.partition("srun")[2], comments=True))
        except srun.Refused as refusal:
            found.append(f"{refusal}.")
        except ValueError:  # A quote goes on in the next line.
            continue
        else:
            if options.get("mpi", "none") != "none":
                found.append(
                    "`srun --mpi` connects MPI's ranks only on Slurm itself. Start such a program with `mpirun`."
                )
    return found
