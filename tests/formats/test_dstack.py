import json
import os
import subprocess

import pytest

from farcast.model.job import Input, Volume
from farcast.model.resources import Gpus

BASE = "type: task\ncommands: [x]\n"


def output(job, **variables):
    ran = subprocess.run([*job.shell, "-c", job.run], env=os.environ | variables, capture_output=True, text=True)
    return ran.returncode, ran.stdout.split()


def test_a_task(desk, sample):
    job = desk.job(sample("dstack"))
    resources = job.resources
    assert (job.name, job.nodes, job.timeout, job.ports) == ("reward-model", 2, 21600, ("6006",))
    assert (job.env, job.secrets) == ({"EPOCHS": "3"}, ("HF_TOKEN",))
    assert resources.gpus == Gpus(names=("A100",), count=2, vram=40)
    assert (resources.cpus, resources.memory, resources.shared_memory) == (8, 64, 16)
    assert (resources.spot, resources.spot_fallback) == (True, True)
    assert job.node_env["DSTACK_MASTER_NODE_IP"] == "{MASTER_ADDR}"


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("1..8", Gpus(count=1)),
        ("24GB..", Gpus(vram=24, count=1)),
        ("2:a10g,A100", Gpus(names=("A10G", "A100"), count=2)),
        ("amd:MI300X:4..", Gpus(vendor="amd", names=("MI300X",), count=4)),
        ("{name: [L4], count: {min: 2}, total_memory: 48GB..}", Gpus(names=("L4",), count=2, node_vram=48)),
        ("v5litepod-8", Gpus(names=("tpu-v5litepod-8",), count=1)),
        ("0..", None),
    ],
)
def test_gpus(desk, text, gpus):
    assert desk.job(BASE + f"resources:\n  gpu: {text}").resources.gpus == gpus


def test_an_upper_bound_is_named_as_without_effect(desk):
    assert desk.warning(BASE + "resources: {memory: 8GB..16GB}").key == "resources.memory"


def test_commands_share_a_shell_and_stop_at_a_failure(desk):
    commands = ["true &", "A=1 # note", "echo $A\necho 2", "(exit 3)", "echo never"]
    assert output(desk.job(json.dumps({"type": "task", "commands": commands}))) == (3, ["1", "2"])


def test_expressions(desk):
    text = "type: task\nenv: ['A=${{ secrets.B }}', 'C=${{ secrets.C }}']\n"
    job = desk.job(text + "commands: ['echo ${{ run.args }} ${{ secrets.D }}']", "run.args=--fast")
    assert (job.run, job.node_env["A"], job.secrets) == ("echo --fast ${D}\n", "{B}", ("B", "C", "D"))


GROUPS = """
    type: task
    groups:
      - {commands: [echo head]}
      - {nodes: 2, commands: ["echo ${{ groups[1].nodes[1].IP_ADDRESS }}"]}
"""


def test_each_group_runs_its_own_commands(desk):
    job = desk.job(GROUPS)
    assert job.nodes == 3
    assert output(job, FARCAST_NODE_RANK="0") == (0, ["head"])
    assert output(job, FARCAST_NODE_RANK="2", FARCAST_NODE_IPS="a\nb\nc") == (0, ["c"])
    assert "does not exist" in desk.error(GROUPS, "groups.1.nodes=1").message
    assert "all alike" in desk.error(GROUPS, "groups.1.resources.gpu=8").message


def test_with_master_done_only_the_first_node_is_waited_for(desk):
    job = desk.job("type: task\nnodes: 2\nstop_criteria: master-done\ncommands: [echo ran, exit 3]")
    assert [output(job, FARCAST_NODE_RANK=rank) for rank in "01"] == [(3, ["ran"]), (0, ["ran"])]


def test_the_code_is_the_files_folder_or_the_repository_it_is_run_from(desk):
    assert desk.job(BASE, name="jobs/a.yml").workdir.path == str(desk.folder / "jobs")
    (desk.folder / ".git").mkdir()
    workdir = desk.job(BASE, name="jobs/a.yml").workdir
    assert (workdir.path, workdir.ignore_files[0]) == (str(desk.folder), ".dstackignore")


def test_files_repos_and_working_dir(desk):
    job = desk.job(BASE + "files: [fit.py, '~/.netrc']")
    assert (job.workdir, list(job.inputs)) == (None, ["fit.py", "~/.netrc"])
    assert job.inputs["fit.py"] == Input(source=str(desk.folder / "fit.py"))
    job = desk.job(BASE + "repos: [..]\nworking_dir: src", name="jobs/a.yml")
    assert (job.workdir.path, job.run) == (str(desk.folder), "cd src || exit\nx\n")
    job = desk.job(BASE + "repos: [{url: 'https://example.org/a', branch: dev}]")
    assert (job.workdir.git, job.workdir.ref) == ("https://example.org/a", "dev")


def test_an_image_and_its_login(desk):
    reading = desk.read(BASE + "image: a\nprivileged: true\nregistry_auth: {username: me, password: hunter22}")
    (job,) = reading.jobs
    assert (job.image.username, job.image.password_secret, job.image.privileged) == ("me", "REGISTRY_PASSWORD", True)
    assert (job.shell, reading.secret_values) == (("sh",), {"REGISTRY_PASSWORD": "hunter22"})


def test_volumes_placement_and_retries(desk):
    job = desk.job(
        BASE + "volumes: ['data:/data', '/mnt:/cache']\nbackends: [aws, remote]\nfleets: [lab]\nmax_price: 2.5\n"
        "idle_duration: off\nretry: {on_events: [no-capacity, interruption], duration: 2h}"
    )
    assert job.volumes == {"/data": Volume(name="data"), "/cache": Volume(host_path="/mnt")}
    assert (job.resources.clouds, job.resources.max_price, job.target, job.on_idle) == (
        ("aws", "ssh"),
        2.5,
        "lab",
        "keep",
    )
    assert (job.retry.when, job.retry.wait_for_capacity) == (("preemption", "node_failure"), 7200)


@pytest.mark.parametrize("kind", ["fleet", "gateway", "volume"])
def test_other_types_are_refused_by_name(desk, kind):
    assert f"dstack {kind}" in desk.error(f"type: {kind}\nname: a").message


def test_a_volume_for_each_node_cannot_be_launched(desk):
    text = BASE + "volumes: [{name: 'data-${{ dstack.node_rank }}', path: /data}]"
    assert desk.warning(text) == desk.error(text, launching=True)


@pytest.mark.parametrize("port", ["8000", "'80:8000'", "{local_port: 80, container_port: 8000}"])
def test_a_service_is_one_replica_on_its_port(desk, port):
    reading = desk.read(
        f"type: service\ncommands: [x]\nport: {port}\nreplicas: 1..4\nscaling: {{metric: rps, target: 9}}"
    )
    assert (reading.jobs[0].ports, reading.jobs[0].nodes) == (("8000",), 1)
    assert [(warning.key, "one replica" in warning.message) for warning in reading.warnings] == [
        ("replicas", True),
        ("scaling", True),
    ]


def test_a_service_with_groups_of_replicas_runs_the_first(desk):
    groups = "[{count: 2, commands: [echo first], resources: {gpu: 'H100:2'}}, {commands: [echo second]}]"
    reading = desk.read(f"type: service\nport: 80\nreplicas: {groups}")
    assert (output(reading.jobs[0]), reading.jobs[0].resources.gpus.count) == ((0, ["first"]), 2)
    assert [warning.key for warning in reading.warnings] == ["replicas.0.count", "replicas.1"]
    assert "port" in desk.error("type: service\ncommands: [x]").message


def test_a_dev_environment_ends_when_its_init_fails(desk):
    assert output(desk.job("type: dev-environment\nide: vscode\ninit: [echo a, exit 3, echo b]")) == (3, ["a"])
    assert output(desk.job("type: dev-environment\nide: vscode\ninit: ['false', echo b]")) == (1, [])
    assert desk.warning("type: dev-environment\nide: vscode\ninactivity_duration: 2h").key == "inactivity_duration"


@pytest.mark.parametrize("port", ["70000", "abc", "[1]", "{}"])
def test_a_wrong_port_is_one_error_with_its_line(desk, port):
    assert desk.error(f"type: service\ncommands: [x]\nport: {port}").line == 3
