"""What sites do to jobs on a real Slurm: grace times, warning signals, moved limits, and GPUs with their CPUs."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from driver import eventually, processes

RESUMES = (
    "mkdir -p out; [ -e out/step ] && { echo resumed; exit; }\n"
    "trap 'echo 7 > out/step; exit 0' TERM\necho ready\nwhile :; do sleep 0.1 || :; done\n"
)
COUNTS_WARNINGS = """
import os, signal, time
heard = []
signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
print("ready")
while not heard:
    time.sleep(0.05)
time.sleep(1.5)
print("warnings:", len(heard))
"""


def started(farcast, slurm, times):
    """Returns the job's number once it has a step, which is where Slurm sends its warnings."""
    farcast.await_log(farcast.submit("--on", "hpc"), "ready", times)
    eventually(lambda: re.search(r"\d\.\d", slurm.run("squeue --steps -h -o %i")))
    number = slurm.queue()[0]
    if times == 1:  # A lone runner's step is a shell, which squeue lists before it has set its traps and forked.
        eventually(lambda: sum(is_shell_of(number, pid) for pid in processes("while read -r _")) >= 2)
    return number


def is_shell_of(number, pid):
    with contextlib.suppress(OSError):
        own = f"SLURM_JOB_ID={number}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        return own and Path(f"/proc/{pid}/comm").read_text() == "sh\n"
    return False


@pytest.fixture
def with_grace_time(slurm):
    slurm.admin("scontrol update PartitionName=main GraceTime=600")
    yield
    slurm.admin("scontrol update PartitionName=main GraceTime=0")


@pytest.mark.parametrize(("nodes", "attempts"), [(1, 2), (2, 2), (2, 1)])
def test_a_job_saves_within_the_grace_time_and_counts_as_preempted(farcast, slurm, with_grace_time, nodes, attempts):
    farcast.job_file(nodes=nodes, retry={"attempts": attempts}, outputs={"out": "./results"}, run=RESUMES)
    started(farcast, slurm, nodes)
    slurm.admin("sbatch --partition=urgent --exclusive --nodes=2 --output=/dev/null --wrap=true")
    farcast("wait", "last", status=0 if attempts > 1 else 125)
    assert (farcast.status()["attempts"], (farcast.project / "results/step").read_text()) == (attempts, "7\n")
    assert "resumed" in farcast("logs", "last").stdout if attempts > 1 else "preempted" in farcast.status()["reason"]


@pytest.mark.parametrize("whom", ["", "--batch"], ids=["steps", "batch"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_warning_signal_reaches_each_nodes_program_once(farcast, slurm, nodes, whom):
    farcast.write("count.py", COUNTS_WARNINGS)
    farcast.job_file(nodes=nodes, run="python3 count.py\necho the shell goes on")
    slurm.run(f"scancel {whom} --signal=USR1 {started(farcast, slurm, nodes)}")
    farcast("wait", "last")
    log = farcast("logs", "last").stdout
    assert (log.count("warnings: 1\n"), log.count("the shell goes on")) == (nodes, nodes), log


def test_a_job_whose_limit_is_raised_is_not_stopped_at_the_old_one(farcast, slurm, signals):
    script = f"echo ready; {signals.wait()}; echo whole"
    farcast.job_file(grace=46, slurm={"partition": "short"}, run=script)
    slurm.install("squeue", '#!/bin/sh\n/usr/bin/squeue "$@"\ncase $* in *%L*) echo asked >> ~/asked ;; esac\n')
    (asked := slurm.home / "asked").unlink(missing_ok=True)
    number = started(farcast, slurm, 1)
    eventually(asked.exists)
    slurm.admin(f"scontrol update job={number} TimeLimit=30")
    eventually(lambda: asked.read_text().count("asked") == 2)
    signals.send()
    farcast("wait", "last")
    assert farcast("logs", "last").stdout == "ready\nwhole\n"


def test_a_gpu_comes_with_its_share_of_the_cpus(farcast, slurm):
    farcast.job_file(resources={"gpus": 1}, run="echo $SLURM_CPUS_ON_NODE")
    assert farcast("run", "--on", "hpc").stdout == "4\n"
    assert farcast("run", "--on", "hpc", "resources.cpus=2").stdout == "2\n"


def test_a_runner_has_the_gpus_of_all_its_nodes_tasks(farcast, slurm):
    directives = ["--ntasks-per-node=2", "--gpus-per-task=1"]
    farcast.job_file(nodes=2, slurm={"directives": directives}, run="echo $CUDA_VISIBLE_DEVICES")
    assert sorted(farcast("run", "--on", "hpc").stdout.splitlines()) == ["[0] 0,1", "[1] 0,1"]


def test_a_scripts_own_srun_has_the_whole_allocation(farcast, slurm):
    farcast.job_file(nodes=2, resources={"cpus": 4}, run="srun --ntasks-per-node=2 -c 2 printenv SLURM_PROCID")
    assert sorted(farcast("run", "--on", "hpc").stdout.splitlines()) == [f"[0] {rank}" for rank in range(4)]


def test_later_commands_go_to_the_cluster_that_the_profile_names(farcast, slurm, signals):
    """The lab has one cluster, so these wrappers note the option and take it out."""
    slurm.install("sbatch", '#!/bin/sh\necho "$(env -u SBATCH_CLUSTERS /usr/bin/sbatch "$@");far"\n')
    for name in ("squeue", "scancel"):
        note = f'[ "$1" = --clusters=far ] || exit 1; shift; echo {name} >> ~/far; echo "CLUSTER: far"'
        slurm.install(name, f'#!/bin/sh\n{note}\nexec /usr/bin/{name} "$@"\n')
    slurm.install("python", '#!/bin/sh\nSBATCH_CLUSTERS=far exec /usr/bin/python3 "$@"\n')
    slurm.add_target(farcast, "slurm", python=str(slurm.bin / "python"), directives=["--hold"])
    job = farcast.submit("--on", "hpc", "--", "true")
    farcast.await_reason(job, "JobHeldUser")
    farcast("cancel", job)
    assert (slurm.queue(), "scancel" in (slurm.home / "far").read_text()) == ([], True)


HEADERS = [
    "-N 2 --ntasks-per-node 2\n-c2 # each\n--mem=1500\n--gres gpu:a100:1\n-t 1-2\n--comment='a #b'\n--exclusive",
    "--job=1.x\n-n 12\n--mem-per-cpu=100M\n-p urgent -A lab\n--time=30:00\n--no-requeue\n--dependency=singleton",
    "--nodes=1\n--ntasks=2\n--gpus-per-task=1\n--cpus-per-task=3\n-C fast\n--mem=0\n--signal=B:USR1@90\n--nice=5",
]
OF_ONE_SUBMISSION = re.compile(
    r"JobId|Priority|.*[^n]Time|LastSchedEval|Command|WorkDir|Std...|AllocNode:Sid|Scheduler"
)


@pytest.mark.parametrize("header", HEADERS)
def test_slurm_is_asked_for_what_sbatch_would_ask_for(farcast, slurm, word, header):
    script = "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in ["--hold", *header.split("\n")]) + "true\n"
    farcast.write(f"{word}.sh", script)
    (slurm.home / f"{word}.sh").write_text(script)
    bare = slurm.run(f"cd; sbatch --parsable {word}.sh").strip()
    farcast.submit(f"{word}.sh", "--on", "hpc")
    (own,) = set(slurm.queue()) - {bare}

    def fields(number):
        found = re.findall(r"(\S+?)=(\S*)", slurm.run(f"scontrol show job {number}"))
        return {name: value for name, value in found if not OF_ONE_SUBMISSION.fullmatch(name)}

    assert fields(own) == fields(bare)


def test_doctor_tests_a_site_with_a_real_job(farcast, slurm):
    def findings(*overrides, status=0):
        done = farcast("doctor", "--test", "--on", "hpc", "-y", "--json", *overrides, status=status)
        assert "Outputs:" not in done.stderr
        return [f"{finding['level']} {finding['message']}" for finding in json.loads(done.stdout)]

    assert "add `-y`" in farcast("doctor", "--test", "--on", "hpc", status=2).stderr
    found = findings()
    assert "ok the nodes reach each other at MASTER_ADDR and MASTER_PORT" in found
    assert "ok a job ran on 2 of its nodes, and each found the submitted files" in found
    (error,) = [line for line in findings("resources.gpus=1", status=125) if line.startswith("error")]
    assert "lists fewer GPUs than were asked for" in error


def test_a_root_may_use_a_variable_that_only_a_login_shell_has(farcast, new_host):
    (host := new_host()).write(".bash_profile", "export SCRATCH=$HOME/scratch\n")
    farcast.add_target("set", type="ssh", hosts=[host.name], root="$SCRATCH/farcast")
    farcast.add_target("unset", type="ssh", hosts=[host.name], root="$WORK/farcast")
    assert "/scratch/farcast/" in farcast("run", "--on", "set", "--", "pwd").stdout
    assert "$WORK is not set there" in farcast("run", "--on", "unset", "--", "pwd", status=2).stderr
    assert list(host.home.glob("$*")) == []
