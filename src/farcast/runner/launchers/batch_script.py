"""What a batch script expects of its scheduler: its variables, and the files that take its output."""

from __future__ import annotations

import os
import re
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_IN_FILE_NAMES = {
    "A": "SLURM_ARRAY_JOB_ID",
    "a": "SLURM_ARRAY_TASK_ID",
    "J": "SLURM_JOB_ID",
    "j": "SLURM_JOB_ID",
    "N": "SLURMD_NODENAME",
    "n": "SLURM_NODEID",
    "s": "SLURM_STEP_ID",
    "t": "SLURM_PROCID",
    "u": "USER",
    "x": "SLURM_JOB_NAME",
}


def slurm_variables(env: Mapping[str, str], hosts: list[str], tasks_per_node: int) -> dict[str, str]:
    rank, listed, nodes = env["FARCAST_NODE_RANK"], ",".join(hosts), str(len(hosts))
    repeats = f"(x{nodes})" if hosts[1:] else ""
    found = {
        **dict.fromkeys(("JOB_ID", "JOBID"), _number(env)),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), listed),
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), nodes),
        **dict.fromkeys(("PROCID", "LOCALID"), "0"),
        "JOB_NAME": env["FARCAST_JOB_NAME"],
        "JOB_USER": env.get("USER", ""),
        "CLUSTER_NAME": env["FARCAST_CLUSTER"],
        "SUBMIT_DIR": env["FARCAST_WORKSPACE"],
        "NODEID": rank,
        "TASKS_PER_NODE": f"{tasks_per_node}{repeats}",
        "CPUS_ON_NODE": str(os.cpu_count()),
        "JOB_CPUS_PER_NODE": f"{os.cpu_count()}{repeats}",
    }
    if env["FARCAST_GPUS_PER_NODE"] != "0":
        found.update(GPUS_ON_NODE=env["FARCAST_GPUS_PER_NODE"], JOB_GPUS=env.get("CUDA_VISIBLE_DEVICES", ""))
    if env["FARCAST_ATTEMPT"] != "1":
        found["RESTART_COUNT"] = str(int(env["FARCAST_ATTEMPT"]) - 1)
    return {**{f"SLURM_{name}": value for name, value in found.items()}, "SLURMD_NODENAME": hosts[int(rank)]}


def pbs_variables(env: Mapping[str, str], node_file: str) -> dict[str, str]:
    return {
        "PBS_JOBID": f"{_number(env)}.farcast",
        "PBS_JOBNAME": env["FARCAST_JOB_NAME"],
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "PBS_O_WORKDIR": env["FARCAST_WORKSPACE"],
        "PBS_O_HOME": env.get("HOME", ""),
        "PBS_NODEFILE": node_file,
        "PBS_NODENUM": env["FARCAST_NODE_RANK"],
    }


def file_name(pattern: str, env: Mapping[str, str]) -> str:
    """Fills in a pattern such as `%x-%4j.out`, as Slurm does, or PBS's `^array_index^`."""

    def value(found: re.Match[str]) -> str:
        if found[2] not in _IN_FILE_NAMES:
            return "%" if found[2] == "%" else found[0]
        text = env.get(_IN_FILE_NAMES[found[2]]) or (env.get("SLURM_JOB_ID", "0") if found[2] == "A" else "0")
        return text.zfill(min(10, int(found[1] or 0))) if text.isdecimal() else text

    return re.sub(r"%(\d*)(.)", value, pattern).replace("^array_index^", env.get("PBS_ARRAY_INDEX", "0"))


def _number(env: Mapping[str, str]) -> str:
    """Scripts count with a job's id, often to choose a port, so it has to be a number."""
    return str(zlib.crc32(env["FARCAST_JOB_ID"].encode()) % 9_000_000 + 1_000_000)
