"""`doctor --test` on a user's own machines: a short job checks what only a real run shows."""

import json
import platform
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from farcast import __version__
from farcast.model.errors import FarcastError, InputError
from farcast.model.status import Finding

if TYPE_CHECKING:
    from farcast.api.client import Client
    from farcast.api.handle import JobHandle

_Check = tuple[Literal["ok", "warning", "error"], str]

_CPUS = 2
_LONGEST_WAIT = 1800
_PROGRAM = """
import json, os, shutil, socket, subprocess, sys, time
env, meeting = os.environ, (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank, nodes, met = int(env["FARCAST_NODE_RANK"]), int(env["FARCAST_NUM_NODES"]), 0
try:
    if rank == 0:
        with socket.create_server(("", meeting[1])) as server:
            server.settimeout(20)
            while met < nodes - 1:
                met += bool(server.accept())
    for _ in range(20 if rank else 0):
        with socket.socket() as link:
            link.settimeout(1)
            if link.connect_ex(meeting) == 0:
                break
        time.sleep(0.5)
except OSError:
    pass
gpus = 0
for tool, option, sign in (("nvidia-smi", "--query-gpu=uuid", "GPU-"), ("rocm-smi", "--showid", "GPU[")):
    if shutil.which(tool):
        words = [tool, option] + ["--format=csv,noheader"] * (tool == "nvidia-smi")
        gpus += subprocess.run(words, capture_output=True, text=True).stdout.count(sign)
cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
facts = {"cpus": cpus, "gpus": gpus, "asked": int(env["FARCAST_GPUS_PER_NODE"]), "met": met}
facts.update(python=sys.version.split()[0], is_built=sys.prefix == env.get("VIRTUAL_ENV"))
with open(os.path.join(env["FARCAST_OUTPUT_DIR"], f"node{rank}.json"), "w") as file:
    json.dump(facts, file)
"""


def run(client: "Client", target: str, overrides: Sequence[str]) -> list[Finding]:
    about = f"Farcast {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    findings = [Finding("client", "ok", about), *client.doctor([target])]
    if any(finding.level == "error" for finding in findings):
        return findings
    with tempfile.TemporaryDirectory() as folder:
        (project := Path(folder, "doctor")).mkdir()
        (project / "check.py").write_text(_PROGRAM)
        try:
            job = _submit(client, target, project, overrides)
            checks = list(_checks(job, Path(folder, "outputs"), overrides))
        except FarcastError as error:
            checks = [("error", str(error))]
    return findings + [Finding(target, level, message) for level, message in checks]


def _submit(client: "Client", target: str, project: Path, overrides: Sequence[str]) -> "JobHandle":
    job = {"name": "doctor", "project": "doctor", "dependencies": [], "run": "python check.py", "timeout": 300}
    (project / "farcast.yaml").write_text(json.dumps(job | {"resources": {"cpus": _CPUS}}))
    try:
        return client.run(project, ["nodes=2", *overrides], on=target)
    except InputError:  # The target may have only one node.
        return client.run(project, overrides, on=target)


def _checks(job: "JobHandle", folder: Path, overrides: Sequence[str]) -> Iterator[_Check]:
    try:
        status = job.wait(_LONGEST_WAIT, pull=False)
    except TimeoutError:
        yield "error", f"the job had not ended after half an hour ({job.status().reason}). Try a shorter queue"
        return
    finally:
        if job.status(refresh=False).active:
            job.cancel()
    if status.state != "succeeded":
        yield "error", f"the job is {status.state}: {status.reason}. `farcast logs {job.id}` has its output"
        return
    yield "ok", f"a job ran on {status.nodes} of its nodes, and each found the submitted files"
    job.pull(folder)
    nodes: list[dict[str, Any]] = [json.loads(path.read_text()) for path in sorted(folder.rglob("node*.json"))]
    if len(nodes) < status.nodes:
        yield "error", f"only {len(nodes)} nodes' outputs came back. Check the space and the quota under `root`"
        return
    yield "ok", "their outputs came back"
    yield _verdict(
        all(node["is_built"] for node in nodes),
        f"`python` is the job's own environment, with Python {nodes[0]['python']}",
        "`python` is not the job's own environment. Look for a prologue or a profile that resets PATH",
    )
    yield _verdict(
        all(node["cpus"] >= _CPUS for node in nodes),
        f"each node may use the {_CPUS} CPUs that were asked for",
        f"a node is bound to fewer than the {_CPUS} CPUs that were asked for. Check `srun_args` and the site's binding",
    )
    if asked := nodes[0]["asked"]:
        yield _verdict(
            all(node["gpus"] >= asked for node in nodes),
            f"each node sees the {asked} GPUs that were asked for",
            "a node's driver lists fewer GPUs than were asked for. Check the target's `gpu_option`, and `modules`",
        )
    else:
        yield "warning", "GPUs were not tried. To try them, add `resources.gpus=1`"
    if nodes[1:]:
        yield _verdict(
            nodes[0]["met"] == len(nodes) - 1,
            "the nodes reach each other at MASTER_ADDR and MASTER_PORT",
            "a node cannot reach the first at MASTER_PORT. Set the target's `ports` to a range that is open",
        )
    if any(override.startswith("image") for override in overrides):
        yield "ok", "all of this held inside the container"
    else:
        yield "warning", "containers were not tried. To try one, add `image=python:3.12-slim`"


def _verdict(holds: bool, good: str, bad: str) -> _Check:
    return ("ok", good) if holds else ("error", bad)
