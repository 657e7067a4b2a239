"""The `srun`, `ssh` and `mpirun` of a job that is not in a batch system."""

import shutil

import pytest

from driver import eventually, processes, require
from lab import gpus


@pytest.fixture
def run(farcast, ssh_target):
    def run(script, status=0, **job):
        farcast.job_file(**{"nodes": 2, "run": script} | job)
        done = farcast("run", "--on", ssh_target, status=status)
        return done.stdout.replace("[0] ", "").splitlines(), done.stderr

    return run


def test_a_script_that_calls_srun_runs_once_and_prepare_still_runs_on_each_node(run):
    lines, _ = run("srun cat prepared", prepare="echo $FARCAST_NODE_RANK > prepared")
    assert sorted(lines) == ["0", "1"]


def test_much_output_and_input_arrive_whole(run):
    script = "seq 400000 > numbers; srun --ntasks-per-node=2 cat < numbers | sort -n | uniq -c | awk '$1 == 4' | wc -l"
    assert run(script)[0] == ["400000"]


def test_a_failed_task_stops_the_others_on_request(run, word):
    script = f"srun -K bash -c '(( SLURM_PROCID )) && exit 200; exec -a {word} sleep 1000'"
    run(script, status=200)
    assert not processes(word)


def test_the_tasks_of_a_killed_srun_end(farcast, ssh_target, signals, word):
    farcast.write("inner.sh", f"{signals.note('up')}; exec -a {word} sleep 1000")
    script = f"srun bash inner.sh & {signals.wait()}; kill -9 $!; sleep 999"
    farcast.job_file(nodes=2, run=script)
    job = farcast.submit("--on", ssh_target)
    eventually(lambda: len(processes(word)) == 2)
    signals.send()
    eventually(lambda: not processes(word))
    assert farcast.status(job)["state"] == "running"


def test_a_flag_that_needs_slurm_is_named_before_the_launch_and_refused(run):
    _, said = run("srun --container-image=x.sqsh true", status=1)
    words = "`srun --container-image` works only on Slurm itself. Name the container in the job's `image`"
    before, _, after = said.partition("\nJob ")
    assert (before.count(words), after.count(words)) == (1, 2)  # It is in the log, and in the failure's summary.


def test_each_task_gets_its_own_gpus_of_the_lease(farcast, new_host):
    (host := new_host()).install("nvidia-smi", gpus.nvidia_smi(*[gpus.A100] * 4))
    farcast.write("job.sh", "#!/bin/sh\n#SBATCH -n 2 --gpus-per-task=a100:2\nsrun -l printenv CUDA_VISIBLE_DEVICES\n")
    assert sorted(farcast("run", "job.sh", "--on", f"ssh://{host.name}").stdout.splitlines()) == ["0: 0,1", "1: 2,3"]


def test_mpirun_and_pdsh_reach_every_node_without_keys(run):
    require(shutil.which("mpirun") and shutil.which("pdsh"), "needs Open MPI and pdsh")
    lines, _ = run("mpirun sh -c 'echo $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE $(hostname)'")
    assert (sorted(line.split()[0] for line in lines), len({line.split()[1] for line in lines})) == (["0/2", "1/2"], 2)
    script = "pdsh -R ssh -N -w $(paste -sd, $FARCAST_HOSTFILE) printenv FARCAST_NODE_RANK"
    assert sorted(run(script, run_on="first")[0]) == ["0", "1"]


def test_ssh_to_any_other_place_is_the_real_one(run):
    assert "OpenSSH" in run("ssh -V 2>&1", run_on="first")[0][0]


def test_an_array_is_a_sweep(farcast):
    farcast.write(
        "job.sbatch", "#!/bin/sh\n#SBATCH --array=1-5:2,8%2\n#SBATCH -o %a.out\necho $SLURM_ARRAY_TASK_ID $1\n"
    )
    farcast("run", "job.sbatch", "--", "x")
    assert sorted(farcast.outputs().values()) == ["1 x\n", "3 x\n", "5 x\n", "8 x\n"]
    assert farcast("run", "job.sbatch", "env.SLURM_ARRAY_TASK_ID=3").stdout == "3\n"


def test_a_pbs_script_runs_elsewhere_and_says_what_it_leaves_behind(farcast, ssh_target):
    farcast.write(
        "job.pbs",
        "#PBS -l select=2:ncpus=1:mpiprocs=3,walltime=10:00\n#PBS -q prod -m abe -v A=b\nmodule load conda\n"
        'cd $PBS_O_WORKDIR; echo $A $(wc -l < $PBS_NODEFILE) $(sort -u $PBS_NODEFILE | wc -l) "$(ls)"\n',
    )
    done = farcast("run", "job.pbs", "--on", ssh_target)
    assert done.stdout == "[0] b 6 2 job.pbs\n"
    assert "no effect on lab: `queue`, `-m`." in done.stderr
    assert "`module load conda` is skipped" in done.stderr


def test_on_a_login_node_a_native_jobs_srun_is_the_real_one(farcast, slurm):
    done = farcast("run", "--on", f"ssh://{slurm.login.name}", "--", "srun", "--nodes=2", "hostname")
    assert sorted(done.stdout.split()) == sorted(node.name for node in slurm.nodes)


def test_an_srun_that_cannot_write_its_file_lets_go_of_the_scripts_pipe(run):
    lines, said = run("set -o pipefail; srun --error=no/such/folder hostname | cat || echo refused", timeout=20)
    assert lines == ["refused"]
    assert "`srun` cannot write" in said
