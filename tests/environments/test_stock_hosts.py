"""Each launcher's own kind of job file, on a host that has only sshd, bash and the distribution's python3."""

import json

import pytest

from driver import files_in

TRAIN = """
import json, os, sys
import numpy

x = numpy.random.default_rng(0).normal(size=(200, 2))
y, weights = x @ [2.0, -3.0], numpy.zeros(2)
for _ in range(300):
    weights -= 0.1 * x.T @ (x @ weights - y) / len(x)
folder = sys.argv[1] if sys.argv[1:] else os.environ["FARCAST_OUTPUT_DIR"]
os.makedirs(folder, exist_ok=True)
with open(f"{folder}/model{os.environ['FARCAST_NODE_RANK']}.json", "w") as file:
    json.dump({"weights": weights.round(3).tolist(), "python": "%d.%d" % sys.version_info[:2]}, file)
"""


@pytest.fixture(autouse=True)
def _project(farcast, channel):
    farcast.write("train.py", TRAIN)
    farcast.write("requirements.txt", "numpy\n")


def models(files):
    """The version of Python that each node trained with, once its weights have been checked."""
    found = [json.loads(text) for _, text in sorted(files.items())]
    assert [model["weights"] for model in found] == [[2, -3]] * len(found)
    return [model["python"] for model in found]


def own_python(host):
    return host.run("python3 -c 'import sys; print(*sys.version_info[:2], sep=\".\")'").strip()


def test_a_host_of_the_lab_is_stock(shared_hosts):
    host = shared_hosts[0]
    assert host.run("for name in python pip pip3 uv conda sudo gcc; do command -v $name; done; :") == ""
    for module in ("pip", "venv", "ensurepip", "numpy"):
        assert "No module" in host.run(f"python3 -c 'import {module}' 2>&1", check=False)


def test_wisp(farcast, ssh_target, shared_hosts):
    farcast.write(
        "wisp.yaml",
        "project:\n  name: line\nsetup:\n  script: |\n    pip install -r requirements.txt\n"
        "run:\n  script: |\n    python train.py out\nio:\n  outputs:\n    - folder: [out:./results]\n",
    )
    farcast("run", "--on", ssh_target)
    assert models(files_in(farcast.project / "results")) == [own_python(shared_hosts[0])]


def test_oumi(farcast, ssh_target, shared_hosts):
    farcast.write(
        "job.yaml",
        "name: line\nresources: {cloud: gcp}\nworking_dir: .\n"
        "setup: |\n  set -e\n  pip install uv && uv pip install --system numpy\nrun: python train.py\n",
    )
    farcast("run", "job.yaml", "--format", "oumi", "--on", ssh_target)
    assert models(farcast.outputs()) == [own_python(shared_hosts[0])]
    assert [host.run("find ~/.local -name 'numpy*' 2>/dev/null || :") for host in shared_hosts] == ["", ""]


def test_skypilot_with_conda(farcast, ssh_target):
    farcast.write(
        "sky.yaml",
        "workdir: .\nnum_nodes: 1\nsetup: |\n  conda create -n x python=3.10 -y\n  conda activate x\n"
        "  pip install numpy\nrun: |\n  conda activate x\n  python train.py\n",
    )
    farcast("run", "--on", ssh_target)
    assert models(farcast.outputs()) == ["3.10"]
    assert farcast.status()["versions"]["others"]["x"]["conda"]["python"].startswith("3.10.")

    assert "Running setup" not in farcast("run", "--on", ssh_target).stderr
    assert models(farcast.outputs()) == ["3.10"]


def test_dstack(farcast, ssh_target):
    farcast.write(
        ".dstack.yml",
        "type: task\npython: 3.12\nrepos: [.]\ncommands:\n  - uv pip install numpy\n  - python train.py\n",
    )
    farcast("run", "--on", ssh_target)
    assert models(farcast.outputs()) == ["3.12"]


def test_a_native_job_on_two_hosts(farcast, ssh_target):
    farcast.job_file(python="3.10", dependencies="requirements.txt", nodes=2, run="python train.py")
    farcast("run", "--on", ssh_target)
    assert models(farcast.outputs()) == ["3.10", "3.10"]


def test_a_native_job_on_slurm_whose_compute_nodes_reach_no_index(farcast, slurm, index):
    job = {"python": "3.12", "dependencies": "requirements.txt", "env": index.variables}
    farcast.job_file(**job, nodes=2, run="python train.py")
    said = farcast("run", "--on", "hpc").stderr
    assert models(farcast.outputs()) == ["3.12", "3.12"]
    assert said.index("Building the environment on the login node") < said.index("Slurm job")
    assert {address for address, _ in index.downloads} == {slurm.login.address}
    assert index.count("numpy") == 1


def test_a_native_job_that_names_neither_key_gets_the_machine_as_it_is(farcast, ssh_target):
    farcast.job_file(run="command -v python3; command -v python pip || echo nothing else")
    assert farcast("run", "--on", ssh_target).stdout == "/usr/bin/python3\nnothing else\n"
