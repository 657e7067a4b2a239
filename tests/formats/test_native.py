import subprocess
import sys

import pytest

from farcast.formats.files import find_job_file, read_job_data, read_job_file
from farcast.model.job import Input, Output, Retry, Workdir, long_form
from farcast.model.resources import Gpus


def test_run_is_all_that_a_file_needs(desk):
    job = desk.job("run: echo hi")
    assert (job.run, job.nodes, job.name) == ("echo hi", 1, desk.folder.name)
    assert job.workdir == Workdir(path=str(desk.folder))
    assert job.shell == ("bash", "-eo", "pipefail")


def test_a_full_file(desk, sample):
    job = desk.job(sample("farcast"))
    assert job.resources.gpus == Gpus(names=("H100",), count=8)
    assert (job.resources.memory, job.resources.disk, job.resources.spot) == (64, 500, True)
    assert job.inputs == {"data": Input(source="s3://corpus/v2", mode="stream")}
    assert job.outputs == {"checkpoints": Output(to=str(desk.folder / "results"))}
    assert (job.timeout, job.retry, job.slurm.qos) == (7200, Retry(attempts=3, when=("preemption",)), "high")


@pytest.mark.parametrize("text", ["3.10", "007", "no", "12:30", "3e-4", "0x1F", "1_000", "2024-01-02", "null", "~"])
def test_variables_keep_their_text(desk, text):
    assert desk.job(f"run: x\nenv:\n  A: {text}").env == {"A": text}


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("H100", Gpus(names=("H100",), count=1)),
        ("h100:8", Gpus(names=("H100",), count=8)),
        ("8xH100", Gpus(names=("H100",), count=8)),
        ("A100 x 4", Gpus(names=("A100",), count=4)),
        ("MI300X", Gpus(names=("MI300X",), count=1)),
        ("nvidia a100_80gb:2", Gpus(names=("A100-80GB",), count=2)),
        ("4", Gpus(count=4)),
        ("[h100, a100]", Gpus(names=("H100", "A100"), count=1)),
        ("['H100:8', 'A100:8']", Gpus(names=("H100", "A100"), count=8)),
        ("H100,A100:2", Gpus(names=("H100", "A100"), count=2)),
        ("{total: 16, vram: 40GB, compute_capability: 8.0+}", Gpus(total=16, vram=40, compute_capability=8)),
        ("0", None),
        ("none", None),
    ],
)
def test_ways_to_ask_for_gpus(desk, text, gpus):
    assert desk.job(f"run: x\nresources:\n  gpus: {text}").resources.gpus == gpus


@pytest.mark.parametrize("text", ["16", "16GB", "16 GiB", "16g", "16384MB", "16+", "'16'", "16.0"])
def test_ways_to_write_a_size(desk, text):
    assert desk.job(f"run: x\nresources:\n  memory: {text}").resources.memory == 16


@pytest.mark.parametrize("text", ["5400", "90m", "1h30m", "1.5 hours", "1:30:00", "0-01:30:00"])
def test_ways_to_write_a_duration(desk, text):
    assert desk.job(f"run: x\ntimeout: {text}").timeout == 5400


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("resources: {gpu: 1}", "resources.gpu", "Did you mean `gpus`?"),
        ("gpus: 1", "gpus", "Did you mean `resources.gpus`?"),
        ("container: x", "container", "Did you mean `image`?"),
        ("nodes: 0", "nodes", "at least 1"),
        ("nodes: two", "nodes", "a whole number"),
        ("timeout: 12:30", "timeout", "hours or minutes"),
        ("run_on: frist", "run_on", "Did you mean `first`?"),
        ("resources: {memory: '1,000'}", "resources.memory", "a size such as"),
        ("resources: {gpus: true}", "resources.gpus.count", "a whole number"),
        ("resources: {gpus: ['H100:8', A100]}", "resources.gpus.names.0", "any_of"),
        ("resources: {gpus: {count: 1, total: 2}}", "resources.gpus", "both `count` and `total`"),
        ("env: {1A: x}", "env.1A", "a variable name"),
        ("env: [A]", "env", "a mapping"),
        ("outputs: {../up: here}", "outputs.../up", "without `..`"),
        ("outputs: {a: x, ./a: y}", "outputs../a", "the same path"),
        ("outputs: {a: {to: x, restore: true}}", "outputs.a", "needs a bucket"),
        ("inputs: {a: {from: ., mode: stream}}", "inputs.a", "cannot be streamed"),
        ("workdir: {path: ., git: x}", "workdir", "both `path` and `git`"),
        ("workdir: https://example.org/x.git", "workdir", "{git: URL}"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_remedy(desk, line, key, words):
    error = desk.error(f"run: x\n{line}", name="farcast.yaml")
    assert (error.line, error.key) == (2, key)
    assert words in error.message


def test_every_mistake_is_reported_at_once_in_file_order(desk):
    reading = desk.read("nodes: 0\ntimeout: soon\nsetpu: x\nrun: x", name="farcast.yaml")
    assert [(error.line, error.column) for error in reading.errors] == [(1, 8), (2, 10), (3, 1)]


def test_a_missing_path_is_a_warning_until_launch(desk):
    text = "run: x\ninputs:\n  data: ./absent"
    assert desk.warning(text).line == 3
    assert "does not exist" in desk.error(text, launching=True).message


def test_paths_start_from_the_files_folder(desk):
    job = desk.job("run: x\nworkdir: ..\ninputs: {a: b, c: ~/d}", name="jobs/farcast.yaml")
    assert job.workdir.path == str(desk.folder)
    assert [given.source for given in job.inputs.values()] == [str(desk.folder / "jobs/b"), "~/d"]


def test_a_null_workdir_sends_nothing(desk):
    assert desk.job("run: x\nworkdir: null").workdir is None


@pytest.mark.parametrize("secrets", ["{TOKEN: hunter22}", "[TOKEN=hunter22]"])
def test_a_secrets_value_in_the_file_is_refused_and_not_shown(desk, secrets):
    error = desk.error(f"run: x\nsecrets: {secrets}", name="farcast.yaml")
    assert "farcast secrets set" in error.message
    assert "hunter22" not in repr(error)


def test_a_password_in_a_git_url_becomes_a_secret(desk):
    reading = desk.read("run: x\nworkdir: {git: 'https://me:hunter22@example.org/a.git'}")
    assert reading.secret_values == {"GIT_TOKEN": "hunter22"}
    assert reading.jobs[0].workdir.git == "https://me@example.org/a.git"
    assert (reading.jobs[0].workdir.token, reading.jobs[0].secrets) == ("GIT_TOKEN", ())


def test_a_folder_stands_for_its_job_file(desk):
    assert "farcast init" in read_job_file(".").errors[0].message
    assert read_job_file(".", script="ls").jobs[0].run == "ls"
    path = desk.write("farcast.yml", "run: x")
    assert find_job_file(str(desk.folder)) == path
    assert read_job_file(".").jobs[0].run == "x"


def test_a_list_is_several_jobs(desk):
    assert [job.run for job in desk.jobs("- run: a\n- run: b")] == ["a", "b"]


def test_the_long_form_is_itself_a_native_job(desk, sample, format):
    for job in desk.jobs(sample(format)):
        assert read_job_data(long_form(job), "/").jobs == (job,)


def test_messages_cannot_drive_the_terminal(desk):
    assert desk.error('run: x\n"\\e[2J": 1', name="farcast.yaml").message.isprintable()


def test_a_native_file_loads_no_other_reader(desk, sample):
    path = desk.write("job.yaml", sample("farcast"))
    program = (
        "import sys; from farcast.formats.files import read_job_file;"
        "assert read_job_file(sys.argv[1], ['nodes=3']).ok; print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True).stdout
    heavy = {"jinja2", "omegaconf", "difflib", "importlib.metadata", "farcast.formats.source", "farcast.formats.writer"}
    assert not heavy & set(loaded.split())
