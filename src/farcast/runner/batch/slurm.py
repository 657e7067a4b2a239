"""Slurm's commands and what their answers mean."""

from __future__ import annotations

import os
import re

from farcast.runner.batch.system import JobStatus, Missing, NoAnswer, Rejected, System, clock_seconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from farcast.runner.protocol.batch import NodeKind, SiteJob, SiteNode

_OVER = {
    "COMPLETED": None,
    "FAILED": None,
    "CANCELLED": "cancelled",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "OUT_OF_MEMORY": "out_of_memory",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "PREEMPTED": "preemption",
}
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_NO_ANSWER = re.compile(
    "timed out|unable to contact|zero bytes|connection re|communication|temporarily unavailable|try again"
    "|unexpected message|in standby mode",
    re.IGNORECASE,
)
_FILTERS = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
"""A user's defaults for these commands could hide a job, which would then count as gone."""
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE"}
_OF_ONE_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_RECENT = "--starttime=now-7days"


class Slurm(System):
    title, submitter, id_variable = "Slurm", "sbatch", "SLURM_JOB_ID"
    log_signs = (
        (r"oom[-_]kill event|Exceeded (job|step) memory limit|exceeded memory limit", "out_of_memory"),
        (r"\*\*\* JOB .* DUE TO TIME LIMIT", "timeout"),
        (r"\*\*\* JOB .* DUE TO (PREEMPTION|JOB REQUEUE)", "preemption"),
        (r"\*\*\* JOB .* DUE TO NODE FAILURE", "node_failure"),
        (r"\*\*\* JOB .* CANCELLED AT \S+ (DUE (to|TO) SIGNAL Terminated )?\*\*\*", "cancelled"),
    )

    def submit(self, folder: str, hidden: Collection[str], lock: int | None = None, options: Sequence[str] = ()) -> str:
        program = self._program("sbatch")
        if re.search(r",|^all$", clusters := self._env.get("SBATCH_CLUSTERS", "")):
            raise Rejected(f"SBATCH_CLUSTERS is {clusters} on the login node, and a target is one cluster. Name one")
        with open(os.path.join(folder, "job.sh"), encoding="utf-8", errors="replace") as script:
            named = re.findall(r"(?m)^#SBATCH --([\w-]+)", script.read())
        # These would win over the script. Those of a job that this command runs in would reach the new one's `srun`.
        unset = [_VARIABLES.get(name, "SBATCH_" + name.upper().replace("-", "_")) for name in named]
        unset += ["SBATCH_WAIT", "SBATCH_ERROR", "SBATCH_ARRAY_INX"]
        if self.id_variable in self._env:
            unset += [name for name in self._env if name.startswith("SLURM_") and not name.startswith("SLURM_CONF")]
        command = [program, "--parsable", *options, "job.sh"]
        status, output, errors = self._call(command, folder=folder, without={*hidden, *unset}, lock=lock)
        if handles := re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?$", output):
            return str(handles[-1])
        raise self._submit_error(status, output, errors, _NO_ANSWER)

    def own_handle(self) -> str:
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else super().own_handle()

    def element(self, handle: str, index: int) -> str:
        return f"{handle}_{index}"

    def array_of(self, handle: str) -> str:
        return handle.partition("_")[0]

    def dependency_options(self, dependencies: Sequence[str]) -> list[str]:
        return [f"--dependency={','.join(dependencies)}", "--kill-on-invalid-dep=yes"]

    def find(self, folder: str) -> str | None:
        rows = self._queue("%i|%Z") + self._history("JobID,WorkDir", _RECENT)
        return next(
            (handle.partition("_")[0] for handle, _, at in (row.partition("|") for row in rows) if at == folder), None
        )

    def look(self, handles: Sequence[str]) -> dict[str, JobStatus]:
        found = {}
        for row in self._queue("%i|%T|%S|%r"):
            handle, state, start, reason = [*row.split("|", 3), "", "", ""][:4]
            found[handle] = _job_status(state, reason, start)
        if forgotten := [handle for handle in handles if handle not in found]:
            for row in self._history("JobID,State", "--jobs=" + ",".join(forgotten)):
                handle, _, state = row.partition("|")
                if state.partition(" ")[0] in _OVER:  # The controller is the one to know that a job is alive.
                    found[handle] = JobStatus("over", _with_user(state), _OVER[state.partition(" ")[0]])
        return found

    def cancel(self, handle: str) -> None:
        status, _, errors = self._run("scancel", handle)
        if status and not re.search("Invalid job id|already comple", errors):
            raise NoAnswer(f"scancel failed ({errors})")

    def enter(self, handle: str, host: str, script: str, *, terminal: bool) -> list[str]:
        if "_" in handle:  # `srun` knows a job of an array only by its own number.
            handle = self._answer("squeue", "--noheader", f"--jobs={handle}", "--format=%A").strip()
        options = [f"--jobid={handle}", f"--nodelist={host}", "--nodes=1", "--ntasks=1", "--overlap"]
        if terminal:
            options.append("--pty")
        srun = self._program("srun")  # This may read the login's variables, which the next lines use.
        settings = [f"{name}={value}" for name, value in self._env.items() if name.startswith("SLURM_CONF")]
        return ["env", *settings, srun, *self._cluster(), *options, "/bin/sh", "-c", script]

    def summary(self) -> str:
        partitions = ", ".join(dict.fromkeys(self._answer("sinfo", "--noheader", "--format=%P").split()))
        types = sorted({name for kind in self.node_kinds() for name in kind["types"]})
        version = self._answer("sinfo", "--version").split()[-1]
        return f"Slurm {version}; partitions {partitions}" + (f"; GPUs {', '.join(types)}" if types else "")

    def node_kinds(self) -> list[NodeKind]:
        kinds: list[NodeKind] = []
        for row in self._answer("sinfo", "--noheader", "--exact", "--format=%P|%G|%c|%f").splitlines():
            partition, resources, cpus, features = [*row.split("|", 3), "", "", ""][:4]
            gpus = [
                part.split(":") for part in re.sub(r"\([^)]*\)", "", resources).split(",") if part.startswith("gpu:")
            ]
            if gpus:
                count = sum(int(parts[-1]) if parts[-1].isdigit() else 1 for parts in gpus)
                kinds.append(
                    {
                        "partition": partition.rstrip("*"),
                        "default": partition.endswith("*"),
                        "types": [parts[1] for parts in gpus if len(parts) > 2],
                        "features": [name for name in features.split(",") if name != "(null)"],
                        "cpus_per_gpu": int(cpus) // max(1, count) if cpus.isdigit() else 0,
                    }
                )
        return kinds

    def load(self) -> tuple[list[SiteNode], list[SiteJob]]:
        from farcast.runner.batch import load

        nodes = self._answer("sinfo", "--noheader", "--Node", f"--Format={load.SINFO}")
        jobs = self._answer("squeue", "--noheader", "--array", f"--Format={load.SQUEUE}")
        return load.slurm_nodes(nodes), load.slurm_jobs(jobs)

    def hosts(self) -> list[str]:
        listed = os.environ["SLURM_JOB_NODELIST"]
        names = self._answer("scontrol", "show", "hostnames", listed).split() if "[" in listed else listed.split(",")
        return sorted(names, key=lambda name: name != os.environ.get("SLURMD_NODENAME"))

    def seconds_left(self, handle: str) -> float | None:
        return clock_seconds(self._answer("squeue", "--noheader", f"--jobs={handle}", "--format=%L"))

    def early_stop(self, handle: str, script: str) -> str | None:
        said = self._answer("squeue", "--noheader", f"--jobs={handle}", "--Format=State:30,PreemptTime:30").split()
        if said[:1] != ["RUNNING"]:
            return None
        if said[-1][0].isdigit():
            return "preemption"
        return "timeout" if re.search(r"(?m)^#SBATCH .*--signal[= ]\S*?(TERM|INT|\b(15|2))(@|\s|$)", script) else None

    def listener(self, relays: str) -> list[str] | None:
        """Slurm sends its warnings to a job's steps, and not to the batch script. This step lasts as its input does."""
        here = ["--nodes=1", "--ntasks=1", f"--nodelist={os.environ['SLURMD_NODENAME']}", "--overlap", "--quiet"]
        reader = "exec 3<&0; (trap '' TERM USR1 USR2; while read -r _; do :; done <&3) &"
        waiting = f"{relays}; {reader} while kill -0 $! 2>/dev/null; do wait $!; done"
        return [self._program("srun"), *here, "--job-name=signals", "--export=NONE", "/bin/sh", "-c", waiting]

    def launch_environment(self) -> dict[str, str]:
        """A runner is one task that stands for all of its node's, so it must not be bound to one task's GPUs."""
        return {
            name: value
            for name, value in os.environ.items()
            if name not in _OF_ONE_TASK and not (name == "SLURM_TRES_PER_TASK" and "gpu" in value)
        }

    def launch_commands(self, launcher: list[str], hosts: list[str], first: int, command: list[str]) -> list[list[str]]:
        count = len(hosts) - first
        options = [f"--nodes={count}", f"--ntasks={count}", *_all_gpus()]
        if len(hosts) < int(os.environ["SLURM_JOB_NUM_NODES"]):
            options.append(f"--nodelist={','.join(hosts[first:])}")
        elif first:
            options.append(f"--exclude={hosts[0]}")
        return [[self._program(launcher[0]), *options, *launcher[1:], *command]]

    def requeue(self, handle: str, folder: str) -> str:
        self._answer("scontrol", "requeue", handle)
        return handle

    def _run(self, name: str, *arguments: str) -> tuple[int, str, str]:
        command = [self._program(name), *self._cluster(), *arguments]
        status, output, errors = self._call(command, without=[one for one in self._env if one.startswith(_FILTERS)])
        return status, re.sub(r"(?m)^CLUSTER: .*\n", "", output), errors

    def _cluster(self) -> list[str]:
        """Returns the option that sends a command where the user's profile sends `sbatch`."""
        name = self._env.get("SBATCH_CLUSTERS")
        return [f"--clusters={name}"] if name and name != self._env.get("SLURM_CLUSTER_NAME") else []

    def _queue(self, columns: str) -> list[str]:
        options = ("--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}", f"--format={columns}")
        return self._answer("squeue", *options).splitlines()

    def _history(self, columns: str, which: str) -> list[str]:
        """Asks `sacct`. The answer is empty at a site without accounting, and while its database is down."""
        try:
            status, output, _ = self._run("sacct", "--noheader", "--parsable2", "-X", f"--format={columns}", which)
        except Missing:
            return []
        return [] if status else output.splitlines()


def _all_gpus() -> list[str]:
    """Inside a job that has asked for GPUs by the task: returns the option that gives one task all of its node's."""
    env = os.environ
    is_by_task = any(name in env for name in _OF_ONE_TASK[:2]) and "," not in env.get("SLURM_TASKS_PER_NODE", "")
    return [f"--gpus-per-node={env['SLURM_GPUS_ON_NODE']}"] if is_by_task and "SLURM_GPUS_ON_NODE" in env else []


def _job_status(state: str, reason: str, start: str) -> JobStatus:
    if state in _OVER:
        return JobStatus("over", state, _OVER[state])
    if state in _WAITING:
        expected = f", expected to start at {start.replace('T', ' ')}" if start[:1].isdigit() else ""
        return JobStatus("waiting", ("is pending" if reason == "None" else f"is pending ({reason})") + expected)
    return JobStatus("running", "is suspended" if state in ("SUSPENDED", "STOPPED") else "")


def _with_user(state: str) -> str:
    """Names the user in a state such as `CANCELLED by 0`, which has only the number."""
    import pwd

    before, _, number = state.rpartition(" by ")
    try:
        return f"{before} by {pwd.getpwuid(int(number)).pw_name}"
    except (KeyError, ValueError):
        return state
