"""Reads what a batch system's nodes have free, and the jobs of all its users."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.batch import SiteJob, SiteNode

# A field with a suffix and no size is printed whole.
SINFO = "NodeList:|,PartitionName:|,StateLong:|,CPUsState:|,Memory:|,AllocMem:|,Gres:|,GresUsed:|"
SQUEUE = (
    "JobArrayID:|,UserName:|,State:|,NumNodes:|,tres-alloc:|,tres-per-node:|,tres-per-job:|,NodeList:|,Reason:|,Name:|"
)

_CLOSED = re.compile(r"down|drain|fail|maint|future|inval|reserved|offline|unknown|stale|unresolvable|\*")
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::([^:,=]*[^\d:,=][^:,=]*))?(?:[:=](\d+))?(?=,|$)")


def slurm_nodes(text: str) -> list[SiteNode]:
    """A node of several partitions is listed once for each."""
    nodes: list[SiteNode] = []
    for _, partition, state, cpus, memory, taken, gpus, used in _rows(text, SINFO):
        held, _, _, total = map(float, cpus.split("/"))
        nodes.append(
            {
                "pool": partition,
                "gpu_name": ", ".join(name for name, _ in _gpus(gpus) if name),
                "is_open": not _CLOSED.search(state),
                "has": (total, _gigabytes(memory + "m"), _count(gpus)),
                "held": (held, _gigabytes(taken + "m"), _count(used)),
            }
        )
    return nodes


def slurm_jobs(text: str) -> list[SiteJob]:
    jobs: list[SiteJob] = []
    for handle, user, state, count, resources, per_node, per_job, hosts, reason, name in _rows(text, SQUEUE):
        amounts = dict(part.partition("=")[::2] for part in resources.split(","))
        nodes = int(first) if (first := count.partition("-")[0]).isdigit() else 1
        # A site counts GPUs among a job's resources only if its accounting does.
        gpus = int(amounts.get("gres/gpu") or _count(per_job) or nodes * _count(per_node))
        jobs.append(
            {
                "handle": handle,
                "name": name,
                "user": user,
                "is_waiting": state == "PENDING",
                "hosts": [hosts] if hosts else [],
                "reason": reason if state == "PENDING" and reason != "None" else "",
                "takes": (float(amounts.get("cpu", 0)), _gigabytes(amounts.get("mem", "")), gpus),
            }
        )
    return jobs


def pbs_nodes(text: str) -> list[SiteNode]:
    """Reads `pbsnodes -av`."""
    nodes = [dict(re.findall(r"(?m)^ +([\w.]+) = (.*)", block)) for block in text.split("\n\n") if block.strip()]
    return [
        {
            "pool": node.get("queue", "all"),
            "gpu_name": node.get("resources_available.gputype", ""),
            "is_open": not _CLOSED.search(state := node.get("state", "")),
            "has": _amounts(node, "resources_available"),
            "held": _amounts(node, "resources_available" if "exclusive" in state else "resources_assigned"),
        }
        for node in nodes
    ]


def pbs_jobs(jobs: dict[str, dict[str, str]]) -> list[SiteJob]:
    """Takes the attributes in `qstat -f -t`. An array is left out, since its jobs are listed."""
    return [
        {
            "handle": job["id"],
            "name": job.get("Job_Name", ""),
            "user": job.get("Job_Owner", "").partition("@")[0],
            "is_waiting": (is_waiting := job.get("job_state") in ("Q", "H", "W", "T")),
            "hosts": list(dict.fromkeys(re.findall(r"([^+/]+)/[^+]*", job.get("exec_host", "")))),
            "reason": job.get("comment", "") if is_waiting else "",
            "takes": _amounts(job, "Resource_List"),
        }
        for number, job in jobs.items()
        if not number.endswith("[]") and job.get("job_state") != "X"
    ]


def _rows(text: str, columns: str) -> list[list[str]]:
    """Only the last column may hold the separator."""
    count = columns.count("|")
    rows = (line[:-1].split("|", count - 1) for line in text.splitlines())
    return [[cell.strip() for cell in row] for row in rows if len(row) == count]


def _gpus(resources: str) -> list[tuple[str, int]]:
    """Returns each type and count of `gpu:a100:4(S:0-1)`, `gpu:(null):2(IDX:0-1)`, `gres:gpu:2` or `gres/gpu=2`."""
    plain = re.sub(r"\([^)]*\)", "", resources.replace(":(null)", ""))
    return [(name, int(count or 1)) for name, count in _GPUS.findall(plain)]


def _count(resources: str) -> int:
    return sum(count for _, count in _gpus(resources))


def _amounts(attributes: dict[str, str], prefix: str) -> tuple[float, float, int]:
    cpus, memory, gpus = (attributes.get(f"{prefix}.{name}", "") for name in ("ncpus", "mem", "ngpus"))
    return float(cpus) if cpus.isdigit() else 0, _gigabytes(memory), int(gpus) if gpus.isdigit() else 0


def _gigabytes(text: str) -> float:
    found = re.match(r"(\d+(?:\.\d+)?)([bkmgtp])", text.lower())
    return float(found[1]) * 1024.0 ** ("bkmgtp".index(found[2]) - 3) if found else 0
