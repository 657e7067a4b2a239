"""One day at a site that keeps accounts, enforces limits and forgets jobs at once. It takes a while to start."""

import shutil

import pytest

from driver import SAVES_ON_TERM, eventually, require, require_lab
from lab.strict_slurm import LMOD, StrictSlurm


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
