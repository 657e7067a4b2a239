"""A script's own launchers reach the job's other nodes on every target."""

import pytest

from driver import eventually, processes

SCRIPT = """#!/bin/bash
#SBATCH --job-name=tasks
#SBATCH -N 2  # One for each pair of tasks.
#SBATCH --ntasks-per-node 2
#SBATCH --output=logs/%x-%j.out

export GREETING="$1 $2"
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
echo "once: $SLURM_JOB_NAME $SLURM_JOB_NUM_NODES $SLURM_NTASKS ${#nodes[@]} ${PET_NNODES-none}"
echo "$SLURM_JOB_ID" > "$FARCAST_OUTPUT_DIR/id"
srun -l bash -c 'echo "$GREETING $SLURM_PROCID/$SLURM_NTASKS on $SLURM_NODEID.$SLURM_LOCALID"'
[ "$(srun -N1 -n1 -w "${nodes[1]}" bash -c 'echo $SLURMD_NODENAME')" = "${nodes[1]}" ] && echo second
echo piped | srun --ntasks=1 --nodes=1 cat
srun bash -c 'exit $SLURM_PROCID' 2>/dev/null
echo "status $?"
"""


def test_a_slurm_script_means_the_same_everywhere(farcast, target):
    farcast.write("job.sbatch", SCRIPT)
    lines = (
        farcast("run", "job.sbatch", "--on", target, "--", "good day", "$all").stdout.replace("[0] ", "").splitlines()
    )
    tasks = [f"{rank}: good day $all {rank}/4 on {rank // 2}.{rank % 2}" for rank in range(4)]
    assert [lines[0], *sorted(lines[1:5]), *lines[5:]] == [
        "once: tasks 2 4 2 none",
        *tasks,
        "second",
        "piped",
        "status 3",
    ]
    outputs = farcast.outputs()
    assert outputs[f"logs/tasks-{int(outputs['id'])}.out"].splitlines() == lines


@pytest.mark.not_on("local", reason="its nodes have one address, so `ssh` cannot tell them apart")
def test_what_a_script_starts_over_ssh_is_in_its_log_and_ends_with_it(farcast, target, word):
    farcast.job_file(
        nodes=2,
        run_on="first",
        run=f"""set -- $FARCAST_NODE_IPS
        ssh -n -o BatchMode=yes $2 'echo up > $FARCAST_OUTPUT_DIR/up; exec -a {word} sleep 1000' &
        ssh $2 'until [ -s $FARCAST_OUTPUT_DIR/up ]; do sleep 0.05; done
          echo "on $FARCAST_NODE_RANK"; exit 7' || echo $?""",
    )
    assert farcast("run", "--on", target).stdout == "[0] on 1\n[0] 7\n"
    eventually(lambda: not processes(word))
