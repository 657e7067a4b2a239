"""The `ray` section: a real Ray cluster on a job's nodes."""

import json
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from driver import eventually, processes, require_lab
from lab import LAB, gpus, hosts
from lab.containers import python_image

PRELUDE = """
import json, os, subprocess, time, ray
ray.init(logging_level="error", log_to_driver=False)

def alive():
    return {node["NodeManagerHostname"]: node for node in ray.nodes() if node["Alive"]}

def until(condition):
    while not condition():
        time.sleep(0.2)

def gate(path):
    print("waiting at", os.path.basename(path))
    until(lambda: os.path.exists(path))
"""
COUNTS = "print('nodes:', len(alive()))"


def script(farcast, text):
    farcast.write("code/main.py", PRELUDE + textwrap.dedent(text))
    return "python code/main.py"


def await_line(farcast, job, text):
    """One follower, because asking again and again would take the processor from Ray."""
    with farcast.start("logs", "-f", job) as follower:
        try:
            found = next((line for line in follower.stdout if text in line), None)
        finally:
            follower.kill()
    assert found, farcast.status(job)["reason"]
    return found.strip()


def ray_on(host):
    return host.run("pgrep -f '[r]aylet|[g]cs_server|[r]ay::|[r]ay/'; ls /tmp", check=False).split()


@pytest.mark.thorough
def test_two_jobs_share_hosts_and_each_removes_only_its_own_ray(farcast, new_host, signals, lean):
    with_gpu, plain = new_host(), new_host()
    with_gpu.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))
    farcast.add_target("pool", type="ssh", hosts=[with_gpu.name, plain.name])
    farcast.write(
        "code/sibling.py", "import os\ndef where():\n    return os.uname().nodename, os.getenv('CUDA_VISIBLE_DEVICES')"
    )
    run = script(
        farcast,
        f"""
        import sibling
        gate("{signals.folder}/" + os.environ["FARCAST_JOB_NAME"])
        task = ray.remote(num_gpus=1, resources={{"fast": 1}})(sibling.where)
        print(json.dumps([os.uname().nodename, *ray.get(task.remote()), ray.cluster_resources()["CPU"]]))
        print("token:", os.environ["RAY_AUTH_TOKEN"])
        if os.environ["FARCAST_JOB_NAME"] == "first":
            stranger = os.environ | {{"RAY_AUTH_TOKEN": "wrong"}}
            said = subprocess.run(["ray", "status"], env=stranger, capture_output=True, text=True)
            print("stranger:", "uthenticat" in said.stdout + said.stderr)
        """,
    )
    own_start = "ray stop\nray start --head --port=6379 --autoscaling-config ~/absent.yaml"
    workers = {
        "resources": {"gpus": 1, "cpus": 1},
        "provides": {"fast": 1},
        "min_workers": 1,
        "setup": "echo own setup",
    }
    farcast.job_file(
        env=lean, run=run, ray={"head": {"provides": {"CPU": 0}, "start": own_start}, "workers": [workers]}
    )
    seen = {}
    for name in ("first", "second"):
        await_line(farcast, farcast.submit("--on", "pool", f"name={name}"), "waiting at")
    for name in ("first", "second"):
        signals.send(name)
        farcast("wait", name)
        seen[name] = farcast("logs", name, "--node", "0").stdout.splitlines()[1:]
    assert json.loads(seen["first"][0]) == [plain.name, with_gpu.name, "0", 1]
    assert json.loads(seen["second"][0]) == [plain.name, with_gpu.name, "1", 1]
    assert seen["first"][1:] == ["token: ***", "stranger: True"]
    assert farcast("logs", "first", "--node", "1").stdout == "own setup\n"
    assert ray_on(plain) + ray_on(with_gpu) == []


@pytest.mark.parametrize("kind", ["slurm", "pbs", "kubernetes", "ray"])
@pytest.mark.thorough
def test_every_scheduler_starts_ray(farcast, request, kind, lean):
    target = request.getfixturevalue(f"{kind}_target")
    farcast.job_file(nodes=2, ray={}, env=lean, run=script(farcast, COUNTS))
    assert farcast("run", "--on", target, *["resources.memory=3GB"] * (kind == "slurm")).stdout == "[0] nodes: 2\n"


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_ray_runs_inside_the_image(farcast, use_engine, lean, engine):
    host, lent = use_engine(engine), (LAB / name for name in ("bin", "lib", "packages", "lean-ray"))
    image = {"name": python_image(), "mounts": [f"{path}:{path}:ro" for path in lent]}
    run = script(farcast, 'print(ray.get(ray.remote(os.path.exists).remote("/etc/debian_version")))')
    farcast.job_file(image=image, env=lean, ray={}, run=run)
    assert farcast("run", "--on", "box").stdout == "False\n"
    assert host.run("ls /etc/debian_version") == "/etc/debian_version\n"
    assert host.run("pgrep -x raylet", check=False) == ""


@pytest.mark.thorough
def test_a_job_that_is_not_elastic_fails_when_a_worker_dies(farcast, ray_hosts, word):
    farcast.job_file(nodes=2, ray={}, run=f"echo up; exec -a {word}-script sleep 1000")
    two = farcast.add_target("two", type="ssh", hosts=[host.name for host in ray_hosts[:2]], root=f"~/{word}")
    job = farcast.submit("--on", two)
    await_line(farcast, job, "up")
    ray_hosts[1].run("pkill -KILL -x raylet")
    eventually(lambda: not processes(f"{word}-script"))
    farcast("wait", job, status=125)
    assert farcast.status()["reason"] == f"node 1 ({ray_hosts[1].name}): Ray stopped there"
    assert ray_on(ray_hosts[0]) + ray_on(ray_hosts[1]) == []


@pytest.mark.thorough
def test_an_elastic_job_gets_another_host_for_one_that_is_lost(farcast, new_host, lean):
    head, doomed, spare = new_host(), new_host(), new_host()
    farcast.add_target("pool", type="ssh", hosts=[head.name, doomed.name, spare.name], peer_timeout=3)
    run = script(farcast, f'print("up"); until(lambda: "{spare.name}" in alive()); print("replaced")')
    farcast.job_file(name="train", nodes=2, env=lean, ray={"elastic": True}, run=run)
    client = farcast.start("run", "--on", "pool")
    assert client.stdout.readline() == "[0] up\n"
    doomed.shut_down()
    out, err = client.communicate()
    assert (client.returncode, out) == (0, "[0] replaced\n"), err
    assert f"lost the Ray worker {doomed.name}" in err
    assert [(job["name"], job["state"]) for job in farcast.jobs()] == [
        ("train-worker-2", "succeeded"),
        ("train", "succeeded"),
    ]
    assert ray_on(spare) == []


@pytest.mark.thorough
def test_rays_autoscaler_rents_and_gives_back_workers_of_another_type(farcast, new_cloud, signals, lean):
    cloud = new_cloud("aws")
    run = script(
        farcast,
        f"""
        print("before:", len(alive()))
        task = ray.remote(resources={{"arm": 1}}, max_calls=1)(lambda: os.uname().nodename)
        print("elsewhere:", ray.get(task.remote()) != os.uname().nodename)
        gate("{signals.folder}/go")
        """,
    )
    workers = {"resources": {"instance_types": ["m6g.large"]}, "provides": {"arm": 1}, "max_workers": 2}
    section = {"workers": [workers], "worker_idle_timeout": 5}
    farcast.job_file(ray=section, env=lean | {"AUTOSCALER_UPDATE_INTERVAL_S": 1}, run=run)
    assert "up to 2 Ray workers" in farcast("run", "--on", "aws", status=2).stderr
    assert cloud.machines == {}
    client = farcast.start("run", "--on", "aws", "-y")
    assert [client.stdout.readline() for _ in range(2)] == ["before: 1\n", "elsewhere: True\n"], client.stderr.read()
    eventually(lambda: len(cloud.existing()) == 1)
    signals.send()
    assert client.wait() == 0
    assert (len(cloud.machines), cloud.existing(), cloud.leftovers()) == (2, [], [])


@pytest.mark.thorough
def test_a_controller_grows_the_cluster_and_gives_it_back_with_no_command(farcast, new_cloud, signals, lean):
    cloud = new_cloud("aws")
    run = script(farcast, 'print(ray.get(ray.remote(resources={"arm": 1})(lambda: "grown").remote()))')
    workers = {"resources": {"instance_types": ["m6g.large"]}, "provides": {"arm": 1}, "max_workers": 1}
    env = lean | {"AUTOSCALER_UPDATE_INTERVAL_S": 1}
    farcast.job_file(ray={"workers": [workers]}, env=env, run=f"{signals.wait()}; {run}")
    job = farcast.submit("--on", "aws", "-y", "--controller", "local")
    signals.send()
    eventually(lambda: len(cloud.machines) == 2 and cloud.existing() == [], 150)
    farcast("wait", job)
    assert farcast("logs", job).stdout == "grown\n"


@pytest.mark.parametrize("name", ["gcp", pytest.param("azure", marks=pytest.mark.thorough)])
def test_a_detached_job_gets_its_workers_of_another_type_and_fails_with_them(farcast, new_cloud, name):
    cloud = new_cloud(name)
    workers = {"resources": {"disk": 300}, "min_workers": 1, "setup": "exit 3"}
    farcast.job_file(name="train", ray={"head": {"setup": "sleep 1000"}, "workers": [workers]}, run="true")
    job = farcast.submit("--on", name, "-y")
    assert len(cloud.machines) == 2
    assert "Ray worker 1: setup exited with status 3" in farcast("wait", job, status=125).stderr
    assert (cloud.existing(), cloud.leftovers()) == ([], [])


@pytest.mark.thorough
def test_a_worker_whose_spot_machine_is_taken_is_rented_again(farcast, new_cloud, lean):
    cloud = new_cloud("gcp")
    run = script(farcast, 'old = alive(); print("up"); until(lambda: alive().keys() - old.keys()); print("replaced")')
    farcast.job_file(nodes=2, resources={"spot": True}, env=lean, ray={"elastic": True}, run=run)
    client = farcast.start("run", "--on", "gcp", "-y")
    assert client.stdout.readline() == "[0] up\n"
    cloud.preempt(next(machine for name, machine in cloud.machines.items() if name.endswith("-1")))
    out, err = client.communicate()
    assert (client.returncode, out) == (0, "[0] replaced\n"), err
    assert (len(cloud.machines), cloud.existing(), farcast.jobs()[-1]["attempts"]) == (3, [], 1)


@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_two_jobs_on_one_host_each_have_a_dashboard(farcast, new_host, signals):
    farcast.job_file(
        ray={}, run=f"echo up; {signals.wait()}; ray list nodes --address $FARCAST_RAY_DASHBOARD --format json"
    )
    farcast.add_target("one", type="ssh", hosts=[new_host(path=hosts.EQUIPPED).name])
    jobs = [farcast.submit("--on", "one") for _ in range(2)]
    for job in jobs:
        await_line(farcast, job, "up")
    signals.send()
    farcast("wait", *jobs)
    listed = [json.loads(farcast("logs", job).stdout.removeprefix("up\n")) for job in jobs]
    assert len({node["node_id"] for (node,) in listed}) == 2


@pytest.mark.thorough
def test_a_script_on_the_client_uses_the_cluster(farcast, ray_hosts):
    run = script(
        farcast,
        """
        print(os.uname().nodename, ray.get(ray.remote(lambda: os.uname().nodename).remote()))
        open(os.environ["FARCAST_OUTPUT_DIR"] + "/made", "w").write("here")
        raise SystemExit(3)
        """,
    )
    section = {"driver": "client", "head": {"start": f"PATH={LAB}/bin:$PATH; ray start --include-dashboard=false"}}
    farcast.job_file(ray=section, prepare="hostname", run=run)
    job = farcast.submit("--on", "four")
    head = await_line(farcast, job, "node")
    assert head in [host.name for host in ray_hosts]
    farcast.await_reason(job, "waiting for a client")
    farcast("wait", job, status=None)
    assert farcast.status()["exit_code"] == 3, farcast("logs", job).stderr
    assert farcast("logs", job).stdout == f"{head}\nclient {head}\n"
    assert farcast.outputs() == {"made": "here"}


@pytest.mark.thorough
def test_each_trial_of_a_sweep_gets_its_own_ray(farcast, ray_hosts):
    run = script(farcast, 'json.dump({"nodes": len(alive())}, open(os.environ["FARCAST_METRICS"], "w"))')
    farcast.job_file(ray={"workers": [{"min_workers": 1, "max_workers": 2}]}, run=run)
    assert "keeps its minimum" in farcast("sweep", "env.N=1,2", "-j", 1, "--on", "four").stderr
    assert [trial["metrics"] for trial in farcast.trials()] == [{"nodes": 2}] * 2


@pytest.mark.thorough
def test_a_ray_that_gives_up_on_its_own_start_is_started_again_and_setups_server_is_spared(farcast, ray_hosts, lean):
    complaint = "The current node timed out during startup."
    assert complaint in Path(find_spec("ray").origin).with_name("_private").joinpath("node.py").read_text()
    farcast.write(
        "slow/ray",
        f"""#!/bin/sh
        PATH=${{PATH#*:}} ray "$@" || exit
        [ -e "$TMPDIR/tried" ] || {{ touch "$TMPDIR/tried"; echo "Exception: {complaint}"; exit 1; }}
        """,
    ).chmod(0o755)
    farcast.job_file(
        nodes=2,
        ray={},
        env={"PATH": f"slow:{lean['PATH']}"},
        setup="sleep 600 >/dev/null 2>&1 & echo $! > server",
        run=f"kill -0 $(cat server) && {script(farcast, COUNTS)}",
    )
    done = farcast("run", "--on", "four")
    assert done.stdout == "[0] nodes: 2\n"
    assert done.stderr.count("Ray took too long to start there, and is started again") == 2


def test_a_node_without_ray_says_how_to_get_it(farcast):
    require_lab()
    done = farcast("run", "ray={}", "env.PATH=/usr/bin:/bin", "--", "true", status=125)
    assert "pip install 'ray[default]'" in done.stderr


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        ({"nodes": 2, "ray": {"workers": [{"min_workers": 3}]}}, "`min_workers` of `ray.workers` make 4"),
        ({"ray": {"head": {"provides": {"CPU": "many"}}}}, "`ray.head.provides.CPU` is 'many'"),
        ({"ray": {"wait_for_nodes": 2}}, "the job never has so many"),
        ({"ray": {"wait_for_nodes": 2, "workers": [{"max_workers": 1}]}}, "has only its minimum of 1"),
        ({"ray": {"workers": [{"min_workers": 1, "resources": {"gpus": 64}}]}}, "a head and 1 worker with 64 GPUs"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(farcast, job, complaint):
    farcast.job_file(run="true", **job)
    assert complaint in farcast("run", "--on", "local", status=2).stderr
    assert farcast.jobs() == []


def test_a_scheduler_with_one_kind_of_node_is_asked_for_the_largest(farcast):
    farcast.add_target("hpc", type="slurm", host="login")
    workers = {"resources": {"gpus": 2, "cpus": 4}, "min_workers": 3}
    farcast.job_file(run="true", ray={"head": {"resources": {"cpus": 16}}, "workers": [workers]})
    done = farcast("render", "--on", "hpc")
    assert all(words in done.stdout for words in ("--nodes=4", "--cpus-per-task=16", "gpu:2"))
    assert "all nodes of a job are alike" in done.stderr
