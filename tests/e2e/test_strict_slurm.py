"""Sites that keep accounts, enforce limits, confine jobs and guard their login node. Each takes a while to start."""

import os
import shutil

import pexpect
import pytest

from driver import SAVES_ON_TERM, eventually, processes, require, require_lab
from lab import hosts
from lab.strict_slurm import LMOD, ConfinedSlurm, StrictSlurm, guard_login


@pytest.fixture
def site(farcast):
    require_lab()
    require(shutil.which("slurmdbd") and LMOD.exists(), "needs slurmdbd and Lmod: run `scripts/lab install`")
    started = StrictSlurm()
    started.add_target(farcast, "slurm")
    yield started
    farcast.clean_up()
    started.stop()


def test_refusals_name_their_remedy_and_accounting_explains_a_forgotten_job(farcast, site):
    def refusal(*overrides):
        return farcast("run", "--on", "hpc", *overrides, "--", "true", status=2).stderr

    assert "this site refuses a job without a time limit\n" in (filtered := refusal())
    assert "Change `timeout`" in filtered
    assert "Change `timeout`" in refusal("timeout=2h")
    assert "Change `slurm.account`" in refusal("timeout=1m", "slurm.account=other")

    (site.modules / "tool.lua").write_text('setenv("TOOL", "loaded")\n')
    (site.modules / "other.lua").write_text('setenv("OTHER", "too")\n')
    script = "#!/bin/bash\n#SBATCH -N 2 -t 5 -A lab\nmodule load other\nsrun sh -c 'echo $TOOL $OTHER'\n"
    farcast.write("job.sbatch", script)
    assert farcast("run", "job.sbatch", "--on", "hpc", "slurm.modules=tool").stdout == "[0] loaded too\n" * 2

    farcast.job_file(nodes=2, timeout="5m", run=SAVES_ON_TERM)
    farcast.await_log(preempted := farcast.submit("--on", "hpc"), "ready", 2)
    held = farcast.submit("--on", "hpc", "slurm.directives=--hold", "name=held")
    site.admin("scancel --name=held")
    site.admin("sbatch --partition=urgent --exclusive --nodes=2 --output=/dev/null --wrap=true")
    eventually(lambda: "held" not in site.run("squeue -h --states=all -o %j"), 150)
    assert "CANCELLED by root" in farcast.await_state(held, "cancelled")["reason"]
    assert "was preempted" in farcast.await_state(preempted, "failed")["reason"]


def test_a_login_node_with_one_session_a_token_and_few_processes_takes_one_login_a_command(farcast, new_slurm):
    site = new_slurm()
    site.add_target(farcast, "slurm", host=f"{guard_login(site, 64)}@{site.login.name}", multiplexing=False)
    farcast.write("data", data := os.urandom(12 * 2**20))
    farcast.job_file(nodes=2, run="ulimit -u; cp data $FARCAST_OUTPUT_DIR/copy")
    terminal = farcast.terminal("run", "--on", "hpc")
    terminal.expect("password:")
    terminal.sendline(hosts.PASSWORD)
    assert terminal.expect(["password:", pexpect.EOF]) == 1
    assert (terminal.wait(), site.login.logins()) == (0, 1), terminal.before
    assert "[0] 64" in terminal.before  # Slurm passes the login's limit on.
    assert [path.read_bytes() == data for path in farcast.project.glob("farcast-outputs/*/copy")] == [True]
    eventually(lambda: not site.admin("pgrep -f 'farcast-runne[r]' || true"))

    farcast.install("token", f"#!/bin/sh\necho {hosts.PASSWORD}\n")
    farcast.env |= {"SSH_ASKPASS": "token", "SSH_ASKPASS_REQUIRE": "force"}
    farcast.job_file(run="echo $N")
    farcast("sweep", "--on", "hpc", "env.N=1,2,3", "--parallel", "2")
    assert site.login.logins() == 2
    assert farcast("ssh", "last", "--", "hostname").stdout == f"{site.login.name}\n"

    before = site.login.logins()
    assert farcast("run", "-i", "--on", "hpc", "ports=[8000]", "--", "cat", input="piped").stdout == "piped"
    assert site.login.logins() == before + 1


def test_control_groups_give_each_node_its_gpu_and_end_what_escapes_the_runner(farcast, word):
    require_lab()
    if not ConfinedSlurm.is_possible():
        pytest.skip("needs control groups of version 1")
    site = ConfinedSlurm()
    try:
        site.add_target(farcast, "slurm")
        site.admin("sbatch --nodes=2 --gres=gpu:1 --output=/dev/null --wrap='sleep 600'")
        eventually(lambda: site.queue("%T") == ["RUNNING"])
        allowed = "for n in 0 1; do cat /run/munge/gpu$n 2>&1 | grep -q 'not permitted' || echo may open $n; done"
        farcast.job_file(
            nodes=2, resources={"gpus": 1}, run=f"set +o pipefail; {allowed}; echo has $CUDA_VISIBLE_DEVICES"
        )
        lines = sorted(farcast("run", "--on", "hpc").stdout.splitlines())
        assert lines == [f"[{rank}] {line}" for rank in (0, 1) for line in ("has 0", "may open 1")]

        farcast.job_file(nodes=2, run=f"setsid bash -c 'exec -a {word} sleep 600' & echo ready; wait")
        farcast.await_log(farcast.submit("--on", "hpc"), "ready", 2)
        eventually(lambda: len(processes(word)) == 2)
        for node in site.nodes:
            node.run("pkill -KILL -u researcher -f 'pytho[n]'", user="root", check=False)
        farcast.await_state("last", "failed")
        eventually(lambda: not processes(word))
    finally:
        farcast.clean_up()
        site.stop()
