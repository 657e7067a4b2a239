"""The forms that `python` and `dependencies` take, and what a mistake in them says."""

import subprocess
import zipfile

import pytest
import yaml

from lab.index import WHEELS

VERSIONS = "python -c 'import tiny, base; print(tiny.VERSION, base.VERSION)'"
PROJECT = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["tiny"]\n'
BACKENDS = {
    "setuptools": '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n',
    "hatchling": '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n',
    "none": "",
}


@pytest.fixture
def run(farcast, ssh_target, index):
    def run_job(status=0, **job):
        farcast.job_file(**{"env": index.variables, "run": VERSIONS} | job)
        return farcast("run", "--on", ssh_target, status=status)

    return run_job


@pytest.mark.parametrize(
    "text",
    [
        b"tiny==1.0\n",
        b"\xef\xbb\xbf# For training\r\n\r\ntiny == 1.0  # pinned\r\n",
        b"-r more/base.txt\n-c more/limits.txt\n",
        b"tiny \\\n  ==1.0\nother; python_version < '3'",
    ],
)
def test_a_requirements_file(farcast, run, index, text):
    index.add("tiny", "2.0", "base")
    farcast.write("requirements.txt", text)
    farcast.write("more/base.txt", "tiny\n")
    farcast.write("more/limits.txt", "tiny<2\n")
    assert run(dependencies="requirements.txt").stdout == "1.0 1.0\n"


def test_a_requirements_file_that_is_a_link(farcast, run):
    farcast.write("all/real.txt", "tiny\n")
    (farcast.project / "requirements.txt").symlink_to("all/real.txt")
    assert run(dependencies="requirements.txt").stdout == "1.0 1.0\n"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_project_is_imported_from_each_jobs_own_snapshot(farcast, run, index, signals, ssh_target, backend):
    farcast.write("pyproject.toml", PROJECT + BACKENDS[backend])
    farcast.write("src/mine/__init__.py", "import tiny\nWORD = 'first'\n")
    show = "cd / && python -c 'import mine; print(mine.WORD)'"
    farcast.job_file(dependencies="pyproject.toml", env=index.variables, run=f"echo ready; {signals.wait()}; {show}")
    farcast.await_log(first := farcast.submit("--on", ssh_target), "ready")
    farcast.write("src/mine/__init__.py", "WORD = 'second'\n")
    assert run(dependencies="pyproject.toml", run=show).stdout == "second\n"
    signals.send()
    farcast("wait", first)
    assert farcast("logs", first).stdout == "ready\nfirst\n"


def test_a_lock_is_obeyed(farcast, run, index, tmp_path):
    farcast.write("pyproject.toml", PROJECT + 'requires-python = ">=3.10"\n')
    with zipfile.ZipFile(next(WHEELS.glob("uv-*.whl"))) as wheel:
        (uv := tmp_path / "uv").write_bytes(wheel.read(next(n for n in wheel.namelist() if n.endswith("scripts/uv"))))
    uv.chmod(0o755)
    subprocess.run([uv, "lock", "-q", "--no-cache", "--default-index", index.simple], cwd=farcast.project, check=True)
    index.add("tiny", "2.0", "base")
    index.add("base", "2.0")
    done = run(dependencies="pyproject.toml")
    assert (done.stdout, "warning" in done.stderr) == ("1.0 1.0\n", False)


def test_a_conda_environment_with_packages_from_pip(farcast, run, channel):
    listed = ["python=3.10", "zstd", "pip", {"pip": ["tiny"]}]
    file = {"name": "x", "channels": ["conda-forge"], "dependencies": listed, "variables": {"MODE": "fast"}}
    farcast.write("environment.yml", yaml.safe_dump(file))
    done = run(
        dependencies="environment.yml",
        run=f"conda activate x; {VERSIONS}; python -V | cut -c-11; echo $MODE; zstd -qV >&2",
    )
    assert done.stdout == "1.0 1.0\nPython 3.10\nfast\n"
    assert "zstd" in farcast.status()["versions"]["conda"]


@pytest.mark.parametrize("files", [{".python-version": "3.12\n"}, {}])
def test_the_python_follows_the_folder_or_else_what_the_packages_need(farcast, run, index, channel, files):
    index.add("modern", "1.0", python=None if files else ">=3.12")
    for name, text in files.items():
        farcast.write(name, text)
    assert run(dependencies=["modern"], run="python -V").stdout.startswith("Python 3.12.")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"requirements.txt": "numpy"}, {"dependencies": "requirements.txt"}),
        ({"pyproject.toml": PROJECT, "uv.lock": "", "requirements.txt": ""}, {"dependencies": "pyproject.toml"}),
        ({"environment.yml": "", ".python-version": "3.10\n"}, {"python": "3.10", "dependencies": "environment.yml"}),
        ({"pyproject.toml": "[tool.ruff]\n"}, {}),
    ],
)
def test_init_writes_both_keys_from_what_the_folder_has(farcast, files, expected):
    for name, text in files.items():
        farcast.write(name, text)
    farcast("init")
    written = yaml.safe_load((farcast.project / "farcast.yaml").read_text())
    assert {key: written[key] for key in ("python", "dependencies") if key in written} == expected


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("requirements.txt", "tiny\nnumpy=1.26\n", "requirements.txt:2: `numpy=1.26` is no requirement. One `=`"),
        ("requirements.txt", "tiny\n".encode("utf-16"), "saved as UTF-16. Save it as UTF-8"),
        ("requirements.txt", "\n-r base.txt\n", "requirements.txt:2: base.txt is not among the job's files"),
        ("requirement.txt", None, "farcast.yaml:1: requirement.txt is not among the job's files"),
        ("pyproject.toml", "[project]\nname = mine\n", "pyproject.toml:2: not valid TOML"),
        ("pyproject.toml", "[tool.ruff]\n", "farcast.yaml:1: pyproject.toml has no `[project]` table"),
        ("pyproject.toml", "[project]\ndependencies = 3\n", "pyproject.toml:2: "),
        ("environment.yml", "dependencies:\n  - a\n - b\n", "environment.yml:3: not valid YAML"),
        ("pyproject.toml", "[project]\nname =\xa0'x'\n", "The line has a no-break space"),
        ("environment.yml", "name: x\n", "environment.yml:1: it has no list of `dependencies`"),
    ],
)
def test_a_file_that_cannot_be_read_launches_nothing(farcast, name, text, words):
    if text:
        farcast.write(name, text)
    farcast.job_file(dependencies=name, run="true")
    assert words in farcast("run", status=2).stderr
    assert farcast.jobs() == []


def test_a_failed_solve_shows_the_tools_cause_and_the_line(farcast, run):
    farcast.write("requirements.txt", "other\n\ntiny==9\n")
    said = " ".join(run(dependencies="requirements.txt", status=125).stderr.split())
    assert "`tiny==9` (requirements.txt:3)" in said
    assert "there is no version of tiny==9" in said
    assert "`nowhere` (farcast.yaml:6)" in run(dependencies=["tiny", "nowhere"], status=125).stderr


def test_a_failed_conda_solve_shows_the_line(farcast, run, channel):
    farcast.write("environment.yml", "dependencies:\n  - python=3.10\n  - nowhere\n")
    assert "`nowhere` (environment.yml:3)" in run(dependencies="environment.yml", status=125).stderr


def test_a_python_that_cannot_be_had_is_named_with_its_line(run, channel):
    assert "Python 3.99, which farcast.yaml:4 asks for," in run(python="3.99", status=125).stderr


@pytest.mark.parametrize("command", [("run",), ("sweep", "env.SEED=1,2")])
def test_no_machine_is_rented_for_dependencies_that_cannot_be_solved(farcast, new_cloud, index, command):
    cloud = new_cloud("gcp")
    farcast.job_file(dependencies=["tiny==9"], env=index.variables, run="true")
    assert "`tiny==9` (farcast.yaml:2)" in farcast(*command, "--on", "gcp", "--yes", status=2).stderr
    assert cloud.machines == {}


def test_nothing_is_queued_for_dependencies_that_cannot_be_solved(farcast, slurm, index):
    farcast.job_file(dependencies=["tiny==9"], env=index.variables, run="true")
    said = farcast("run", "--on", "hpc", status=2).stderr
    assert ("`tiny==9` (farcast.yaml:2)" in said, "Slurm job" in said) == (True, False)
