"""Slurm and PBS scripts as job files."""

import pytest

from farcast.formats.files import read_job_file


@pytest.fixture
def read(tmp_path):
    def read(header, *overrides, prefix="#SBATCH", name="job.sh", script=None, body="true\n"):
        lines = "".join(f"{prefix} {line}\n" for line in header.split("\n"))
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n# Trains.\n\n{lines}{body}")
        return read_job_file(str(tmp_path / name), overrides, script=script)

    return read


def test_directives_become_keys_and_the_rest_stay_as_typed(read):
    header = (
        "-N2 --ntasks-per-node 4 # four\n-c 3\n--mem=1536\n--gres=gpu:a100_80gb:4,nvme:1\n-t 1-2\n--job 'a b'\n-pgpu"
    )
    reading = read(header, script="one 'two words'")
    (job,) = reading.jobs
    assert (reading.format, reading.warnings, job.name, job.nodes, job.timeout) == ("batch-script", (), "a b", 2, 93600)
    resources = job.resources
    assert (resources.cpus, resources.memory, resources.gpus.count, resources.gpus.names) == (12, 1.5, 4, ("A100",))
    assert (job.slurm.partition, job.slurm.directives) == (
        "gpu",
        ("--ntasks-per-node 4", "--gres=gpu:a100_80gb:4,nvme:1"),
    )
    assert job.shell == ("bash", "-c", "exec /usr/bin/env bash \"$0\" one 'two words'")


@pytest.mark.parametrize(
    ("header", "count"),
    [
        ("--gres=gpu", 1),
        ("--gres=gpu:h100", 1),
        ("-N 2\n-G 8", 4),
        ("-n 4\n--gpus-per-task=2", 8),
        ("--gres=nvme:9", None),
    ],
)
def test_gpus_are_counted_for_each_node(read, header, count):
    gpus = read(header).jobs[0].resources.gpus
    assert (gpus and gpus.count) == count


def test_an_override_replaces_the_directive(read):
    (job,) = read(
        "-N 8\n--gpus-per-node=8\n--mem=0\n-t 0", "nodes=1", "resources.gpus=1", "resources.memory=2", "timeout=1h"
    ).jobs
    assert (job.nodes, job.resources.gpus.count, job.timeout, job.slurm.directives) == (1, 1, 3600, ())


def test_a_directive_after_the_first_command_is_ignored_with_a_warning(read):
    reading = read("-N 2", body="set -e\n#SBATCH -N 4\n##SBATCH -N 8\n")
    assert (reading.jobs[0].nodes, [warning.line for warning in reading.warnings]) == (2, [6])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nodes=$COUNT", "expands no variable"),
        ("--gres=gpu:$N", "expands no variable"),
        ("--time=soon", "`01:30:00`"),
        ("--mem=lots", "`64G`"),
        ("--array=5-1", "indexes"),
        ("--comment='open", "close quotes"),
        ("nodes=2", "no valid directive"),
        ("hetjob", "heterogeneous"),
        ("--wrap=true", "a script cannot have"),
    ],
)
def test_a_fault_is_named_with_its_line(read, line, words):
    (error,) = read(f"--exclusive\n{line}").errors
    assert (error.line, words in error.message) == (5, True), error


def test_an_array_is_read_as_a_sweep(read):
    reading = read("--array=0-4:2,7%3")
    assert (reading.array.override, reading.array.parallel) == ("env.SLURM_ARRAY_TASK_ID=0,2,4,7", 3)
    assert read("--array=3").array is None


@pytest.mark.parametrize(
    "chunks", ["select=2:ncpus=8:mpiprocs=8:ngpus=4:mem=16gb", "nodes=2:ppn=8:gpus=4,mem=16777216kb"]
)
def test_pbs(read, chunks):
    (job,) = read(f"-l {chunks}\n-l walltime=1:30:00,filesystems=home\n-q debug -A lab -r n", prefix="#PBS").jobs
    assert (job.nodes, job.resources.cpus, job.resources.gpus.count, job.resources.memory) == (2, 8, 4, 16)
    assert (job.timeout, job.retry.attempts, job.pbs.queue, job.pbs.select) == (5400, 1, "debug", "mpiprocs=8")
    assert job.pbs.directives == ("-l filesystems=home",)


def test_a_script_saved_on_windows_reads_like_a_clean_one(read, tmp_path):
    clean = read("-N 2").jobs
    (path := tmp_path / "job.sh").write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_job_file(str(path)).jobs == clean
