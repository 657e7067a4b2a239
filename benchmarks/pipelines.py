"""Pipelines and the executor. `scripts/peers` installs Snakemake; run it with `scripts/lab run`."""

import itertools
import shutil
import statistics
import sys
import time
from pathlib import Path

import yaml
from batch import configure

import farcast
from harness import FARCAST, Report, command, in_turns, main, peak_megabytes, scratch
from lab import TOOLS, hosts
from lab.slurm import Slurm

CALLS = 1000
EXECUTOR = """
import farcast
with farcast.Executor(2, on={on!r}) as executor:
    assert list(executor.map(abs, range({calls}))) == list(range({calls}))
"""
# Its local executor starts all of an array at once, so it gets 20 calls at a time.
SUBMITIT = """
import submitit
executor = submitit.AutoExecutor("submitit", cluster="{cluster}")
executor.update_parameters(timeout_min=5, slurm_partition="main")
for first in range(0, {calls}, {at_once}):
    numbers = range(first, first + {at_once})
    assert [job.result() for job in executor.map_array(abs, numbers)] == list(numbers)
"""
RULE = "rule {step}:\n  input: {needs}\n  output: touch('done/{step}')\n  shell: 'true'"

Graph = dict[str, list[str]]


def chain(size: int) -> Graph:
    return {f"s{number}": [f"s{number - 1}"] * bool(number) for number in range(size)}


def fan(size: int) -> Graph:
    return {"s0": [], **{f"s{number}": ["s0"] for number in range(1, size)}}


def write(graph: Graph, name: str = "farcast.yaml") -> str:
    Path(name).write_text(yaml.safe_dump({"steps": {step: {"run": "true", "needs": on} for step, on in graph.items()}}))
    return name


def snakemake(report: Report) -> None:
    for title, graph in (("A chain of 20 empty steps", chain(20)), ("A fan of 100", fan(100))):
        with scratch() as top:
            write(graph)
            (folder := top / "snakemake").mkdir()
            rules = [f"rule all:\n  input: {[f'done/{step}' for step in graph]}"]
            rules += [RULE.format(step=step, needs=[f"done/{need}" for need in on]) for step, on in graph.items()]
            (folder / "Snakefile").write_text("\n".join(rules) + "\n")
            program = TOOLS / "peers/snakemake/bin/snakemake"
            ours, theirs = in_turns(
                5,
                command(FARCAST, "run"),
                command(program, "--cores", "all", "--snakefile", folder / "Snakefile", "--directory", folder),
                before=lambda folder=folder: shutil.rmtree(folder / "done", ignore_errors=True),
            )
        report.ratio(title, ours, "Snakemake", theirs, 0.5)


def gap(report: Report) -> None:
    """It is the time from the start of one empty step to the start of the next, by the host's clock."""
    (host,) = hosts.start(1)
    with scratch(), farcast.Client() as client:
        on, gaps = f"ssh://{host.name}", []

        def steps() -> None:
            pipeline = client.pipeline(write(chain(10), "chain.yaml"), on=on)
            pipeline.wait()
            starts = [step.started or 0 for step in pipeline.trials()]
            gaps.extend(later - earlier for earlier, later in itertools.pairwise(starts))

        _, no_op = in_turns(7, steps, command(FARCAST, "run", "--on", on, "--", "true"))
    host.shut_down()
    report.ratio("From one step to the next, on an SSH host", statistics.median(gaps), "a no-op `run`", no_op, 1)


def calls(report: Report) -> None:
    with scratch():
        ours = command(sys.executable, "-c", EXECUTOR.format(on="local", calls=CALLS))
        theirs = command(sys.executable, "-c", SUBMITIT.format(cluster="local", calls=CALLS, at_once=20))
        (mine,), (other,) = in_turns(3, ours), in_turns(1, theirs, warm_up=False)
    report.ratio(f"`map` of {CALLS:,} empty calls", mine, "submitit", other, 0.25)


def calls_on_slurm(report: Report) -> None:
    slurm, script = Slurm(), SUBMITIT.format(cluster="slurm", calls=CALLS, at_once=CALLS)
    with scratch() as top:
        configure(top, slurm)
        ours = command(sys.executable, "-c", EXECUTOR.format(on="hpc", calls=CALLS))
        (mine,) = in_turns(1, ours)
        (other,) = in_turns(1, lambda: slurm.run(f"{slurm.python_command()} -c '{script}'"), warm_up=False)
    slurm.stop()
    report.ratio("The same on Slurm", mine, "submitit", other, 0.25)


def growth(report: Report) -> None:
    def steps(size: int) -> tuple[object, ...]:
        return FARCAST, "run", write(fan(size), f"{size}.yaml")

    def mapping(size: int) -> tuple[object, ...]:
        return sys.executable, "-c", EXECUTOR.format(on="local", calls=size)

    for noun, words, few in (("steps", steps, 100), ("calls", mapping, CALLS)):
        measured = []
        for size in (few, 10 * few):
            with scratch():
                command(FARCAST, "run", "--", "true")()
                began = time.perf_counter()
                megabytes = peak_megabytes(*words(size))
                measured.append((time.perf_counter() - began, megabytes))
        (seconds, memory), (more_seconds, more_memory) = measured
        report.ratio(f"{10 * few:,} {noun}", more_seconds, f"{few:,}", seconds, 12)
        report.row("Their memory", f"{more_memory:.0f} MB", f"{memory:.0f} MB", more_memory / memory, 12, "x")


if __name__ == "__main__":
    main({"snakemake": snakemake, "gap": gap, "calls": calls, "slurm": calls_on_slurm, "growth": growth})
