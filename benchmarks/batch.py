"""What Farcast adds to a real Slurm: scripts/lab run python benchmarks/batch.py [NAME...]"""

import statistics
import subprocess
import time
from pathlib import Path

from harness import FARCAST, Report, command, in_turns, main, scratch
from lab.slurm import Slurm

SUBMITIT = """
import submitit
executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(time=5, partition="main")
executor.submit(int).result()
"""
RUN = (FARCAST, "run", "--on", "hpc")
NO_OP = ("--", "true")


def no_op(report: Report) -> None:
    """Both baselines run on the login node. Farcast also has to get there over SSH."""
    slurm = Slurm()
    with scratch() as top:
        configure(top, slurm)
        ours, bare, submitit = in_turns(
            9,
            command(*RUN, *NO_OP),
            lambda: slurm.run("sbatch --wait --output=/dev/null --wrap=true"),
            lambda: slurm.run(f"{slurm.python_command()} -c '{SUBMITIT}'"),
            before=lambda: slurm.run('while [ -n "$(squeue -h)" ]; do sleep 0.05; done; sleep 0.$RANDOM'),
        )
    report.row("No-op, submit to end", f"{ours:.2f} s", f"{bare:.2f} s, `sbatch --wait`", ours - bare, 1, " s more")
    report.ratio("The same", ours, "submitit", submitit, 1)
    slurm.stop()


def held(report: Report) -> None:
    slurm = Slurm()
    with scratch() as top:
        configure(top, slurm)
        plain = command(FARCAST, "run", "--on", f"ssh://{slurm.nodes[1].name}", *NO_OP)
        ours, theirs = in_turns(21, command(*RUN, "-c", "one", *NO_OP), plain)
        report.ratio("No-op in a held allocation", ours, "`run` on an SSH host", theirs, 2)
        pool = f"ssh://{','.join(node.name for node in slurm.nodes)}"
        ours, theirs = in_turns(
            11, command(*RUN, "-c", "two", "nodes=2", *NO_OP), command(FARCAST, "run", "--on", pool, "nodes=2", *NO_OP)
        )
        report.ratio("The same on two nodes", ours, "`run` on two SSH hosts", theirs, 2)
    slurm.stop()


def many_jobs(report: Report) -> None:
    """A tenth of them are cancelled and forgotten, which takes the second call."""
    import farcast

    slurm = Slurm()
    with scratch() as top:
        configure(top, slurm)
        with farcast.Client(listener=lambda _: None) as client:
            for _ in range(500):
                client.run({"run": "true", "slurm": {"directives": ["--hold"]}}, on="hpc")
        (seconds,) = in_turns(5, command(FARCAST, "jobs"))
        slurm.admin(f"scancel {' '.join(slurm.queue()[:50])}; sleep 2")
        calls = slurm.count_calls(forgetting=True)
        command(FARCAST, "jobs")()
    made = [f"`{call}`" for call in calls()]
    report.row("Scheduler calls of `jobs`, 500 in Slurm", ", ".join(made), "", len(made), 2, "")
    report.row("Its time", f"{seconds * 1000:.0f} ms", "", seconds, None, " s")
    slurm.stop()


def following(report: Report) -> None:
    """`wait` follows jobs that stay queued, for half a minute from its first question."""
    import farcast

    slurm = Slurm()

    def calls_for(count: int) -> int:
        with scratch() as top:
            configure(top, slurm)
            with farcast.Client(listener=lambda _: None) as client:
                held = {"run": "true", "slurm": {"directives": ["--hold"]}}
                jobs = [client.run(held, on="hpc").id for _ in range(count)]
            calls = slurm.count_calls()
            with subprocess.Popen([FARCAST, "wait", *jobs], stderr=subprocess.DEVNULL) as waiting:
                while not calls():
                    assert waiting.poll() is None
                    time.sleep(0.05)
                time.sleep(30)
                assert waiting.poll() is None
                waiting.kill()
            made = len(calls())
        slurm.empty()
        return made

    one, many = calls_for(1), calls_for(200)
    report.row("Scheduler calls in 30 s of following 200 jobs", str(many), f"{one}, for one job", many / one, 1, "x")
    slurm.stop()


def batch_script(report: Report) -> None:
    slurm = Slurm()
    with scratch() as top:
        configure(top, slurm)
        script = "#!/bin/bash\n#SBATCH --time=5\necho first\n"
        Path("job.sbatch").write_text(script)
        (slurm.home / "job.sbatch").write_text(script)
        running: list[subprocess.Popen[bytes]] = []

        def to_first_line() -> None:
            running.append(subprocess.Popen([*RUN, "job.sbatch"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
            assert running[-1].stdout.readline() == b"first\n"

        def rest() -> None:
            while running:
                running.pop().wait()
            slurm.run('while [ -n "$(squeue -h)" ]; do sleep 0.05; done; sleep 0.$RANDOM; rm -f ~/first')

        waiting = "cd; sbatch -o first job.sbatch; until [ -s first ]; do sleep 0.01; done"
        ours, bare = in_turns(9, to_first_line, lambda: slurm.run(waiting), before=rest)
    report.row(
        "`run job.sbatch` to its first line", f"{ours:.2f} s", f"{bare:.2f} s, `sbatch`", ours - bare, 1, " s more"
    )
    slurm.stop()


def step(report: Report) -> None:
    """The script times 20 steps of one task on each of two nodes."""
    slurm = Slurm()
    with scratch() as top:
        configure(top, slurm)
        timed = "began=$(date +%s%N); for _ in $(seq 20); do srun true; done; echo $(( $(date +%s%N) - began ))"
        Path("job.sbatch").write_text(f"#!/bin/bash\n#SBATCH --nodes=2\n{timed}\n")

        def seconds(target: str) -> float:
            said = subprocess.check_output([FARCAST, "run", "job.sbatch", "--on", target], stderr=subprocess.DEVNULL)
            return int(said.split()[-1]) / 20e9

        pool = f"ssh://{','.join(node.name for node in slurm.nodes)}"
        ours, real = map(statistics.median, zip(*((seconds(pool), seconds("hpc")) for _ in range(3)), strict=True))
    report.ratio("A step of Farcast's `srun` on two SSH hosts", ours, "Slurm's `srun`", real, 1)
    slurm.stop()


def configure(top: Path, slurm: Slurm) -> None:
    (top / "home/config.yaml").write_text(f"targets: {{hpc: {{type: slurm, host: {slurm.login.name}}}}}")


if __name__ == "__main__":
    main({each.__name__: each for each in (no_op, held, many_jobs, following, batch_script, step)})
