"""Sets up, for one attempt on one node, what the job's launchers need."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys

from farcast.runner.launchers import batch_script, trainers, wrappers
from farcast.runner.launchers.tasks import Tasks
from farcast.runner.resources.processes import which
from farcast.runner.shared.files import replace_file
from farcast.runner.shared.srun import calls
from farcast.runner.storage.root import host_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.gang.watch import Watch
    from farcast.runner.launchers.calls import Calls
    from farcast.runner.launchers.streams import Message
    from farcast.runner.launchers.tasks import Start
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.resources.processes import Family
    from farcast.runner.storage.root import JobFolder

_SLURM_SETTINGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf")
_NAMES_HOSTS = r"\s(--?host(file)?|-H|--?machinefile|-hosts|-f)[\s=]"


class Launchers:
    def __init__(self, folder: JobFolder, spec: Spec, watch: Watch, system: str | None) -> None:
        """`system` is the batch system whose allocation this is."""
        self._folder = folder
        self._spec = spec
        self._watch = watch
        self._system = system
        self._bin = folder.file("scripts/bin")
        self._text = "\n".join(script["text"] for script in spec["scripts"])
        self._script = spec.get("batch_script")
        self._tasks: Tasks | None = None
        self._calls: Calls | None = None

    def open(self, env: dict[str, str], family: Family, start: Start) -> dict[str, str]:
        """Returns the variables of `prepare` and `run`. Every node has to call it."""
        spec, gang = self._spec, self._watch.gang
        hosts = env["FARCAST_NODE_IPS"].split()
        os.makedirs(self._bin, exist_ok=True)
        os.chmod(self._bin, 0o755)
        made = {**self._scheduler_variables(env, hosts), **self._mpi_variables(env, hosts)}
        env = {**env, **{name: made[name] for name in made if name not in spec["env"]}, **self._install(env, hosts)}
        if not hosts[1:] and not self._has_own_srun:
            return env
        folders = [self._folder.root.path, self._folder.path, env["FARCAST_WORKSPACE"]]
        nodes = self._watch.exchange("launchers", [folders, host_name()])
        self._tasks = Tasks(gang, family, start, env, dict(zip(nodes[0][0], folders)))
        if not gang.rank:
            from farcast.runner.launchers.calls import Calls

            names = [[hosts[n], spec["hosts"][n], node[1], node[1].partition(".")[0]] for n, node in enumerate(nodes)]
            with contextlib.suppress(OSError):  # On a disk that has no sockets, the real programs are called.
                self._calls = Calls(gang, self._bin, env, names)
        gang.on_task, self._watch.on_wake = self._receive, self._tasks.poll
        return env

    def close(self) -> None:
        self._watch.gang.on_task = self._watch.on_wake = None
        for part in (self._calls, self._tasks):
            if part:
                part.close()

    def log_files(self, env: dict[str, str]) -> dict[int, str]:
        """Returns the files that a batch script wants its output in, by stream. Relative ones are outputs."""
        patterns = enumerate(self._script["logs"], 1) if self._script and not self._spec["rank"] else ()
        return {
            stream: os.path.join(env["FARCAST_OUTPUT_DIR"], batch_script.file_name(pattern, env))
            for stream, pattern in patterns
            if pattern
        }

    def _receive(self, message: Message) -> None:
        if receiver := self._tasks if message["to"] == "task" else self._calls:
            receiver.receive(message)

    @functools.cached_property
    def _has_own_srun(self) -> bool:
        """Slurm's commands are not in a container. On a login node, a native job's `srun` means the real one."""
        is_wanted = self._script["system"] == "slurm" if self._script else calls(self._text, "srun")
        if not is_wanted or self._spec["image"]:
            return is_wanted
        return self._system != "slurm" and (self._script is not None or not _can_submit())

    def _scheduler_variables(self, env: dict[str, str], hosts: list[str]) -> dict[str, str]:
        script, found = self._script, {}
        tasks, given = (script["tasks_per_node"], script["variables"]) if script else (1, {})
        if self._has_own_srun and self._system != "slurm":
            found = {**batch_script.slurm_variables(env, hosts, tasks), **given}
        elif script and script["system"] == "pbs" and self._system != "pbs":
            node_file = self._write("nodes", "".join(f"{host}\n" * tasks for host in hosts))
            found = {**batch_script.pbs_variables(env, node_file), **given}
        if script and "SLURM_ARRAY_TASK_ID" in env:
            found["SLURM_ARRAY_JOB_ID"] = env.get("SLURM_ARRAY_JOB_ID") or {**env, **found}["SLURM_JOB_ID"]
        return found

    def _mpi_variables(self, env: dict[str, str], hosts: list[str]) -> dict[str, str]:
        """Open MPI, MPICH and Intel MPI reach the other nodes through the job's `ssh`, unless a scheduler does it."""
        if not hosts[1:] or self._spec["rank"] or (self._system and not self._spec["image"]):
            return {}
        ssh, slots = f"{self._bin}/ssh", int(env["FARCAST_GPUS_PER_NODE"]) or 1
        slots = self._script["tasks_per_node"] if self._script else slots
        found = {"OMPI_MCA_plm_rsh_agent": ssh, "OMPI_MCA_plm_rsh_no_tree_spawn": "1"}
        found.update(PRTE_MCA_plm_ssh_agent=ssh, PRTE_MCA_plm_ssh_no_tree_spawn="1")
        found.update(HYDRA_LAUNCHER="ssh", HYDRA_LAUNCHER_EXEC=ssh, HYDRA_RMK="user")
        found.update(I_MPI_HYDRA_BOOTSTRAP="ssh", I_MPI_HYDRA_BOOTSTRAP_EXEC=ssh)
        found.update({f"{name}_MCA_{part}": "^slurm,tm" for name in ("OMPI", "PRTE") for part in ("plm", "ras")})
        if self._spec["image"]:  # Apptainer takes the image away from a daemon whose command has returned.
            found.update(OMPI_MCA_orte_leave_session_attached="1", PRTE_MCA_prte_leave_session_attached="1")
        found.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
        if self._spec["run_on"] == "first" and not re.search(rf"\bmpi(run|exec)\b(.|\\\n)*{_NAMES_HOSTS}", self._text):
            counts = {host: slots * hosts.count(host) for host in hosts}
            open_mpi = self._write("open-mpi-hosts", "".join(f"{host} slots={n}\n" for host, n in counts.items()))
            hydra = self._write("hydra-hosts", "".join(f"{host}:{n}\n" for host, n in counts.items()))
            found.update(OMPI_MCA_orte_default_hostfile=open_mpi, PRTE_MCA_prte_default_hostfile=open_mpi)
            found.update(HYDRA_HOST_FILE=hydra, I_MPI_HYDRA_HOST_FILE=hydra)
        return {name: value for name, value in found.items() if name not in env}

    def _install(self, env: dict[str, str], hosts: list[str]) -> dict[str, str]:
        is_everywhere = self._spec["run_on"] == "all"
        functions = ["accelerate", "deepspeed"] if hosts[1:] and is_everywhere else []
        if functions:
            self._write("deepspeed-hosts", wrappers.deepspeed_hosts(len(hosts)))
        lone = trainers.started_alone(self._text, env) if functions else {}
        functions += sorted(set(lone.values()))
        if hosts[1:] and not self._system:  # Only a batch system's nodes have one workspace.
            functions += [name for name in ("mpirun", "mpiexec") if calls(self._text, name)]
        # Open MPI's daemons insist on finding its `ssh` on every node, although only the first node's is answered.
        callers = ["ssh"] if hosts[1:] else []
        if self._has_own_srun and not self._spec["rank"]:
            callers += ["srun", "scontrol"]
        if callers:
            self._write("caller.py", _caller_source())
        modules = ["module", "ml"] if self._script and self._script["system"] != self._system else []
        python, gpus = "" if self._spec["image"] else sys.executable, int(env["FARCAST_GPUS_PER_NODE"])
        for name in (names := [*functions, *callers, *modules]):
            self._write(name, wrappers.program(name, self._bin, python, len(hosts), gpus, list(lone)))
        found = {"PATH": f"{self._bin}:{env['PATH']}"} if names else {}
        if functions or (self._system and is_everywhere):
            text = wrappers.bash_start(self._bin, functions, env.get("BASH_ENV"), survives_warnings=bool(self._system))
            found["BASH_ENV"] = self._write("start.bash", text)
        return found

    def _write(self, name: str, text: str) -> str:
        replace_file(path := os.path.join(self._bin, name), os.fsencode(text))
        os.chmod(path, 0o755)
        return path


def _can_submit() -> bool:
    """Returns whether this machine is set up for a Slurm. A distribution's package alone does not show that."""
    is_configured = "SLURM_CONF" in os.environ or any(map(os.path.exists, _SLURM_SETTINGS))
    return (program := which("srun")) is not None and (is_configured or program != "/usr/bin/srun")


@functools.lru_cache(maxsize=1)
def _caller_source() -> str:
    """It is read once, because a purge may take the runner's files between two trials."""
    from farcast.runner.launchers import caller

    return caller.__loader__.get_source(caller.__name__)  # type: ignore[union-attr, no-any-return]
