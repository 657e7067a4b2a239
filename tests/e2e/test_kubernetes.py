"""Kubernetes, on a real control plane and kubelet, as a user with rights in one namespace."""

import base64
import json
import os
import re
import signal
import time

import pytest
import yaml

import lab
from driver import eventually, files_in
from farcast import Client
from farcast.lifecycle import reconcile
from farcast.lifecycle.state import observations, writer
from farcast.model.launch import NodeReport
from farcast.schedulers.kubernetes import manifests
from farcast.schedulers.kubernetes.namespace import Namespace
from lab import kubeflow, kubernetes
from lab.disks import Disk
from lab.kueue import Kueue

RESULT = "echo result > $FARCAST_OUTPUT_DIR/r"
TORCH = f"PATH={lab.LAB}/bin:$PATH"


@pytest.mark.thorough
def test_the_ddp_example_trains_and_nothing_remains(farcast, kube):
    farcast.copy_example("ddp", "ddp")
    log = farcast("run", "ddp", "--on", "kube", "dependencies=null", f"run={TORCH} torchrun train.py").stdout
    first, second = re.findall(r"weights sum to (\S+)", log)
    assert first == second
    assert (farcast.project / "ddp/results/model.pt").exists()
    eventually(lambda: kube.leftovers() == [])
    assert sorted(farcast("logs", "last").stdout.splitlines()) == sorted(log.splitlines())
    assert "gone" in farcast("pull", "last", "again", status=2).stderr


def test_objects_are_labelled_and_owned_and_a_pod_waits_for_collection(farcast, kube, word):
    farcast.job_file(name="7 Größe/$(HOME)", secrets=["KEY"], env={"V": "$(HOME)"}, run=f'echo "$V" $KEY; {RESULT}')
    farcast.env["KEY"] = word
    job = farcast.submit("--on", "kube")
    assert farcast.await_state(job, "succeeded")["outputs"] == "waiting"
    objects = kube.get("jobs,pods,secrets,services")
    assert sorted(thing["kind"] for thing in objects) == ["Job", "Pod", "Secret", "Secret", "Service"]
    for thing in objects:
        assert thing["metadata"]["labels"]["farcast/job"] == f"{job}-1"
        assert thing["kind"] == "Job" or thing["metadata"]["ownerReferences"][0]["kind"] == "Job"
    assert word not in json.dumps(objects)
    eventually(lambda: kube("logs", f"job/{objects[0]['metadata']['name']}").endswith("$(HOME) ***\n"))
    farcast("wait", job)
    assert farcast.outputs() == {"r": "result\n"}
    eventually(lambda: kube.leftovers() == [])


def test_a_pod_that_falls_silent_once_all_is_safe_is_given_back_all_the_same(farcast, kube):
    job = farcast.submit("--on", "kube", "nodes=2", "--", "bash", "-c", RESULT)
    eventually(lambda: (status := farcast.status())["state"] == "succeeded" and not status["unreachable"])
    farcast("logs", job)
    with Client(farcast.home) as client:
        context = client.find(job)._context
        launch = context.jobs.launches(job)[-1]
        heard = context.scheduler(launch.target).observe([launch], seconds=None, may_prompt=False)[0]
        writer.apply(context.jobs, job, observations.Fetched("delivered"))
        reconcile.advance(context, launch, [NodeReport(unreachable="no answer in time"), heard[1]])
    eventually(lambda: kube.leftovers() == [])


def test_outputs_whose_pod_is_gone_are_not_replaced(farcast, kube):
    farcast.job_file(outputs={"out": "./results"}, run="mkdir out; echo $V > out/model")
    for value in "12":
        farcast("run", "--on", "kube", f"env.V={value}")
    assert files_in(farcast.project / "results") == {"model": "2\n"}
    assert farcast.outputs() == {"replaced/results/model": "1\n"}


def test_with_a_volume_pods_end_by_themselves_and_large_code_is_staged(farcast, kube):
    folder = kubernetes.make_claim(kube.name, "shared")
    kube.target(volume="shared", queue="team")
    farcast.write("data", os.urandom(5 * 2**20))
    job = farcast.submit("--on", "kube", "--", "bash", "-c", f"wc -c < data; {RESULT}; exit 3")
    (kueue := Kueue(kube)).admit()
    queued = kueue.job["metadata"]["name"]
    kube("wait", "--for", "condition=failed", "--timeout", "90s", f"job/{queued}")
    kube("delete", "jobs", "--all", "--cascade=foreground")
    assert farcast("logs", job).stdout == f"{5 * 2**20}\n"
    farcast("wait", job, status=3)
    assert farcast.outputs() == {"r": "result\n"}
    assert list(folder.glob("farcast/*/workspaces/*")) == []
    farcast("gc", "--older-than", "0", "-y")
    assert list(folder.glob("farcast/*/jobs/*")) == []


def test_outputs_on_a_volume_that_has_filled_up_are_fetched(farcast, kube, word):
    disk = Disk(lab.LAB / "disks" / word)
    kubernetes.make_claim(kube.name, "small", disk.path)
    kube.target(volume="small")
    job = farcast.submit("--on", "kube", "--", "bash", "-c", RESULT)
    kube("wait", "--for", "condition=complete", "--timeout", "90s", "jobs", "--all")
    kube("delete", "jobs", "--all", "--cascade=foreground")
    disk.fill()
    farcast("wait", job)
    assert farcast.outputs() == {"r": "result\n"}


def test_large_code_without_a_volume_needs_the_client_and_says_so(farcast, kube):
    farcast.write("data", os.urandom(5 * 2**20))
    refusal = farcast("run", "--on", "kube", "kubernetes.queue=team", "--", "true", status=2).stderr
    assert "could not start from the queue team with no client" in refusal
    assert kube.leftovers() == []
    done = farcast("run", "--on", "kube", "--", "wc", "-c", "data")
    assert ("stay until the pods run" in done.stderr, done.stdout) == (True, f"{5 * 2**20} data\n")


def test_a_listing_does_not_wait_for_pods_that_need_the_client(farcast, kube):
    farcast.write("data", os.urandom(5 * 2**20))
    client = farcast.start("run", "--on", "kube", "resources.gpus=H100:8", "--", "true")
    while "cannot be scheduled" not in (line := client.stderr.readline()):
        assert line
    client.kill()
    client.wait()
    assert "sends its files" in farcast.await_reason("last", "cannot be scheduled")["reason"]
    farcast("cancel", "last")
    eventually(lambda: kube.leftovers() == [])


def test_a_job_that_waits_for_its_pods_can_be_cancelled_from_elsewhere(farcast, kube):
    farcast.write("data", os.urandom(5 * 2**20))
    client = farcast.start("run", "--on", "kube", "resources.gpus=H100:8", "--", "true")
    while "cannot be scheduled" not in (line := client.stderr.readline()):
        assert line
    farcast("cancel", "last")
    assert client.wait() == 130
    eventually(lambda: kube.leftovers() == [])


def test_a_job_whose_pods_need_the_client_and_can_never_start_fails(farcast, kube):
    farcast.write("data", os.urandom(5 * 2**20))
    image = "image={name: lab.test/absent, pull: never}"
    assert "ErrImageNeverPull" in farcast("run", "--on", "kube", image, "--", "true", status=125).stderr
    assert farcast.status()["state"] == "failed"
    eventually(lambda: kube.leftovers() == [])


def test_gc_gives_back_the_pods_of_a_job_that_it_is_forced_to_forget(farcast, kube):
    farcast.await_state(farcast.submit("--on", "kube", "--", "bash", "-c", RESULT), "succeeded")
    farcast("gc", "--older-than", "0", "--force", "-y")
    assert farcast.jobs() == []
    eventually(lambda: kube.leftovers() == [])


def test_kueue_gives_its_reason_and_the_job_starts_with_no_client(farcast, kube, signals):
    farcast.write("data", os.urandom(2 * 2**20))
    job = farcast.submit("--on", "kube", "kubernetes.queue=team", "--", "bash", "-c", signals.note("$(wc -c < data)"))
    (made,) = kube.get("jobs")
    assert (made["spec"]["suspend"], made["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]) == (True, "team")
    (kueue := Kueue(kube)).keep_waiting("insufficient unused quota")
    assert farcast.await_reason(job, "queue team: insufficient unused quota")["state"] == "queued"
    kueue.admit()
    eventually(lambda: signals.notes() == [str(2 * 2**20)])
    farcast("wait", job)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("resources.gpus=H100:8", "cannot be scheduled: 0/"),
        ("volumes={/data: absent}", 'persistentvolumeclaim "absent" not found'),
        ("image=lab.test/absent", "lab.test/absent"),
        ("resources.cpus=1", "exceeded quota: small"),
    ],
)
def test_a_pod_that_cannot_start_is_explained_and_can_be_cancelled(farcast, kube, override, reason):
    if "quota" in reason:
        kube("create", "quota", "small", "--hard", "requests.cpu=500m")
        eventually(lambda: kube.get("quota")[0].get("status"))
    client = farcast.start("run", "--on", "kube", override, "--", "true")
    while reason not in (line := client.stderr.readline()):
        assert line
    assert farcast.await_reason("last", reason)["state"] == "queued"
    client.send_signal(signal.SIGINT)
    assert client.wait() == 130
    eventually(lambda: kube.leftovers() == [])


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("image={name: lab.test/absent, pull: never}", "ErrImageNeverPull"),
        (f"image={kubernetes.BARE_IMAGE}", "python_image"),
    ],
)
def test_a_pod_that_can_never_start_fails_the_job(farcast, kube, override, reason):
    assert reason in farcast("run", "--on", "kube", "nodes=2", override, "--", "true", status=125).stderr
    eventually(lambda: kube.leftovers() == [])


def test_an_image_without_python_borrows_one_and_needs_no_root(farcast, kube):
    kube.target(python_image=kubernetes.IMAGE)
    image = f"image={{name: {kubernetes.BARE_IMAGE}, user: '1234'}}"
    done = farcast(
        "run", "--on", "kube", image, "--", "bash", "-c", f"id -u; command -v python3; df /dev/shm; {RESULT}"
    )
    assert done.stdout.splitlines()[0] == "1234"
    assert ("python3" in done.stdout, "tmpfs" in done.stdout) == (False, True)
    assert farcast.outputs() == {"r": "result\n"}


@pytest.mark.parametrize("victim", ["script", "container"])
def test_out_of_memory_is_named_and_outputs_survive(farcast, kube, victim):
    limit = {"spec": {"containers": [{"resources": {"limits": {"memory": "150Mi"}}}]}}
    # With cgroup v2 the kernel kills a container's every process. Here it is made to choose the first one.
    offer = "echo 1000 > /proc/1/oom_score_adj; " * (victim == "container")
    farcast.job_file(kubernetes={"pod_patch": limit}, run=f"{RESULT}; {offer}python3 -c \"x = b'x' * 2**30\"")
    assert "ran out of memory" in farcast("run", "--on", "kube", status=137).stderr
    assert farcast.outputs() == {"r": "result\n"}
    eventually(lambda: kube.leftovers() == [])


@pytest.mark.parametrize("volume", [False, True])
def test_an_evicted_job_is_retried_as_preempted(farcast, kube, volume):
    if volume:
        kubernetes.make_claim(kube.name, "shared")
        kube.target(volume="shared")
    script = "echo $FARCAST_ATTEMPT >> $FARCAST_OUTPUT_DIR/seen; echo up; (( FARCAST_ATTEMPT > 1 )) || sleep 999"
    farcast.job_file(retry={"attempts": 2, "when": ["preemption"]}, run=script)
    client = farcast.start("run", "--on", "kube")
    assert client.stdout.readline() == "up\n"
    (pod,) = [pod["metadata"]["name"] for pod in kube.get("pods")]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    kube("create", "--raw", f"/api/v1/namespaces/{kube.name}/pods/{pod}/eviction", "-f", "-", input=eviction)
    assert client.wait() == 0, client.stderr.read()
    assert farcast.status()["attempts"] == 2
    assert farcast.outputs() == (
        {"seen": "1\n2\n", "attempt-1-node-0/seen": "1\n"} if volume else {"seen": "2\n", "replaced/seen": "1\n"}
    )


def test_a_lost_node_is_a_node_failure(farcast, kube):
    # A node that exists only as an object. Its pod never starts, and the control plane deletes it when the node goes.
    node = {"name": kube.name, "labels": {"ghost": kube.name}}
    kubernetes.create({"apiVersion": "v1", "kind": "Node", "metadata": node})
    try:
        job = farcast.submit("--on", "kube", f"kubernetes.pod_patch={{spec: {{nodeName: {kube.name}}}}}", "--", "true")
        eventually(lambda: kube.get("pods"))
        kubernetes.kubectl("taint", "node", kube.name, "node.kubernetes.io/out-of-service=:NoExecute")
        farcast("wait", job, status=125)
        assert f"its node {kube.name} was lost" in farcast.status()["reason"]
    finally:
        kubernetes.kubectl("delete", "node", kube.name)


def test_following_survives_cut_connections_and_expired_watches(farcast, kube, signals):
    from farcast.transport.kubernetes.api import Api

    relay = kube.through_relay()
    Api(str(kube.config), None).await_change(f"/api/v1/namespaces/{kube.name}/pods", "1", 30)  # Answered with 410.
    script = f"for n in $(seq 0 100 9900); do seq $((n + 1)) $((n + 100)); sleep 0.02; done; {signals.wait()}"
    client = farcast.start("run", "--on", "kube", "kubernetes.queue=team", "--", "bash", "-c", script)
    assert "Job " in client.stderr.readline()
    lines = []
    for step in ("queued", "running"):
        relay.go_down()
        kube("patch", "job", kube.get("jobs")[0]["metadata"]["name"], "-p", '{"spec": {"suspend": false}}')
        while "unreachable" not in (line := client.stderr.readline()):
            assert line, step
        relay.come_back()
        lines += [client.stdout.readline() for _ in range(200)]
    signals.send()
    assert lines + client.stdout.readlines() == [f"{number + 1}\n" for number in range(10_000)]
    assert client.wait() == 0


def test_warm_pods_are_given_back_when_idle_then_made_anew_and_reused(farcast, kube):
    farcast.job_file(nodes=2, run="hostname")
    farcast("run", "--on", "kube", "-c", "dev", "idle_timeout=1")
    eventually(lambda: {pod["status"]["phase"] for pod in kube.get("pods")} == {"Succeeded"})
    both = farcast("run", "-c", "dev").stdout
    uids = [pod["metadata"]["uid"] for pod in kube.get("pods")]
    assert "differ in `image`" in farcast("run", "-c", "dev", "image=other", status=2).stderr
    assert f"[0] {farcast('run', '-c', 'dev', 'nodes=1').stdout}" in both
    farcast("run", "-c", "dev")
    assert [pod["metadata"]["uid"] for pod in kube.get("pods")] == uids
    terminal = farcast.terminal("ssh", "dev", "--node", "1")
    terminal.sendline("echo $((6 * 7)) $(hostname); exit 5")
    terminal.expect(r"42 dev-\w+-1")
    assert terminal.wait() == 5
    farcast("down", "dev", "-y")
    eventually(lambda: kube.leftovers() == [])


def test_an_exec_plugin_is_asked_once_and_again_when_its_token_expires(farcast, kube, tmp_path):
    (plugin := tmp_path / "plugin").write_text(
        f"#!/bin/sh\necho >> {tmp_path}/calls\n"
        f"[ $(wc -l < {tmp_path}/calls) = 1 ] && token=expired || token=researcher-token\n"
        'echo \'{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", '
        '"status": {"token": "\'$token\'"}}\'\n'
    )
    plugin.chmod(0o755)
    settings = yaml.safe_load(kube.config.read_text())
    settings["users"][0]["user"] = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": str(plugin)}}
    kube.config.write_text(yaml.safe_dump(settings))
    for _ in range(2):
        assert f"namespace {kube.name}" in farcast("doctor", "kube").stdout
    assert (tmp_path / "calls").read_text() == "\n\n"


def test_refusals_say_what_to_change(farcast, kube):
    assert (
        "Ask for those rights"
        in farcast("run", "--on", "kube", "kubernetes.namespace=default", "--", "true", status=2).stderr
    )
    assert (
        "unknown field"
        in farcast("run", "--on", "kube", "kubernetes.pod_patch={spec: {typo: 1}}", "--", "true", status=2).stderr
    )
    assert (
        "no kubeconfig at /absent"
        in farcast("run", "--on", "kube", "--", "true", env={"KUBECONFIG": "/absent"}, status=2).stderr
    )
    kube.target(namespace="default")
    assert "create jobs" in farcast("doctor", "kube", status=125).stdout
    kube.target(context="absent")
    assert "absent" in farcast("run", "--on", "kube", "--", "true", status=2).stderr
    assert kube.leftovers() == []


HYPERPOD = """
training_cfg:
  entry_script: train.py
  run: {name: Llama_3.1, nodes: 2, ntasks_per_node: 1}
cluster:
  cluster_type: k8s
  instance_type: null
  cluster_config:
    custom_labels: {team: vision}
    annotations: {note: "$(HOME) stays"}
    pullPolicy: Never
    restartPolicy: Never
    persistent_volume_claims: [{claimName: fsx, mountPath: /data}]
base_results_dir: /data/results
container: lab.test/python:1
env_vars: {PATH: "/run/lab/bin:/usr/bin"}
"""


def test_a_hyperpod_file_runs_as_a_pytorchjob(farcast, kube, pytorchjobs):
    folder = kubernetes.make_claim(kube.name, "fsx")
    farcast.write(
        "train.py",
        "import torch.distributed as d\nd.init_process_group('gloo')\nprint(d.get_rank(), d.get_world_size())",
    )
    farcast.write("config.yaml", HYPERPOD)
    operator = kubeflow.Operator(kube)
    try:
        assert sorted(farcast("run", "config.yaml").stdout.splitlines()) == ["[0] 0 2", "[1] 1 2"]
    finally:
        operator.stop()
    assert len(list(folder.glob("results/farcast/*/jobs/*/journal"))) == 2
    assert kube.get("pytorchjobs") == []


@pytest.mark.parametrize("kind", ["Job", "PyTorchJob"])
def test_rendered_manifests_pass_strict_validation(farcast, kube, pytorchjobs, kind):
    own = {
        "kind": kind,
        "queue": "team",
        "service_account": "trainer",
        "priority_class": "high",
        "pull_secrets": ["registry"],
        "required_labels": {"health": ["ok"]},
        "preferred_labels": [{"label": "checked", "values": ["yes"], "weight": 30}],
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "restart_policy": "OnFailure",
        "clean_pod_policy": "Running",
    }
    resources = {
        "gpus": "A100-80GB:8",
        "instance_types": ["p4de.24xlarge"],
        "cpus": 1.5,
        "memory": "1.5GB",
        "shared_memory": 8,
    }
    volumes = {"/a": "claim", "/b": {"name": "claim", "sub_path": "b"}, "/c": {"host_path": "/mnt"}, "/d": {"size": 1}}
    farcast.job_file(
        name="9" * 200, nodes=2, resources=resources, volumes=volumes, kubernetes=own, secrets=["KEY"], run="true"
    )
    text = farcast("render", "--on", "kube", env={"KUBECONFIG": "/absent"}).stdout
    assert "created" in kube("apply", "--validate=strict", "--dry-run=server", "-f", "-", input=text)


def test_a_registry_login_becomes_a_pull_secret(farcast, kube):
    image = {"name": "lab.test/private", "username": "me", "password_secret": "PASSWORD"}
    farcast.job_file(image=image, kubernetes={"queue": "team"}, run="true")
    farcast.env["PASSWORD"] = "hidden"
    farcast.submit("--on", "kube")
    ((wanted,),) = [job["spec"]["template"]["spec"]["imagePullSecrets"] for job in kube.get("jobs")]
    (secret,) = [secret for secret in kube.get("secrets") if secret["metadata"]["name"] == wanted["name"]]
    logins = json.loads(base64.b64decode(secret["data"][".dockerconfigjson"]))["auths"]
    assert logins == {"lab.test": {"auth": base64.b64encode(b"me:hidden").decode()}}


def test_a_client_killed_while_submitting_leaves_one_run_and_no_object(farcast, kube, signals):
    farcast.job_file(run=signals.note("$FARCAST_JOB_ID"))
    farcast("doctor", "kube")
    began = time.monotonic()
    farcast.submit("--on", "kube")
    whole = time.monotonic() - began
    for share in (0.6, 0.7, 0.8, 0.9, 1):
        client = farcast.start("run", "-d", "--on", "kube")
        time.sleep(whole * share)
        client.kill()
        client.wait()
    ids = [job["id"] for job in farcast.jobs()]
    farcast("wait", *ids)
    assert sorted(signals.notes()) == sorted(ids)
    eventually(lambda: kube.leftovers() == [])


def test_a_pod_reads_and_writes_a_bucket_and_then_needs_no_pull(farcast, kube, new_bucket, with_rclone):
    bucket = new_bucket("s3")
    bucket.put({"in/rows": "rows\n"})
    # Only the node's own network leads to the lab's store.
    rclone = {"name": "rclone", "hostPath": {"path": str((with_rclone / "rclone").resolve())}}
    mount = {"name": "rclone", "mountPath": "/usr/bin/rclone"}
    patch = {"spec": {"hostNetwork": True, "volumes": [rclone], "containers": [{"volumeMounts": [mount]}]}}
    places = {"inputs": {"data": f"{bucket.url}/in"}, "outputs": {"out": f"{bucket.url}/out"}}
    farcast.job_file(kubernetes={"pod_patch": patch}, run="mkdir out; cp data/rows out/copy", **places)
    job = farcast.submit("--on", "kube")
    eventually(lambda: bucket.files().get("out/copy") == "rows\n")
    assert farcast.await_state(job, "succeeded")["outputs"] == "delivered"
    eventually(lambda: kube.leftovers() == [])


def test_a_restricted_namespace_refuses_at_once_and_runs_a_pod_that_conforms(farcast, kube):
    kubernetes.kubectl("label", "namespace", kube.name, "pod-security.kubernetes.io/enforce=restricted")
    kube.target(pod_patch={})
    farcast.job_file(nodes=2, run="id -u > $FARCAST_OUTPUT_DIR/user; touch ~/written")
    refusal = farcast("run", "--on", "kube", status=125).stderr
    assert ("violates PodSecurity" in refusal, "`restricted: true`" in refusal) == (True, True)
    kube.target(pod_patch={}, restricted=True)
    farcast("run", "--on", "kube", "image={name: lab.test/python:1, user: '123456'}")
    assert farcast.outputs() == {"user": "123456\n"}


def test_a_job_that_kueue_takes_for_the_default_queue_stays_suspended():
    class Server:
        def request(self, method, path, body=None, **_):
            calls.append(method)
            return body | {"metadata": body["metadata"] | {"labels": {manifests.QUEUE: "default"}}}

    calls = []
    workload = {"kind": "Job", "metadata": {"name": "a", "labels": {}}, "spec": {"suspend": True}}
    Namespace(Server(), "ml", "me", "Job").create(workload, [], resume=True)
    assert calls == ["POST"]


def test_gkes_driver_is_found_and_pods_keep_out_of_the_mesh(farcast, kube):
    patch = {"spec": {"volumes": [{"name": "driver", "emptyDir": {}}]}}
    patch["spec"]["containers"] = [{"volumeMounts": [{"name": "driver", "mountPath": "/usr/local/nvidia/lib64"}]}]
    farcast.job_file(kubernetes={"pod_patch": patch}, run="echo ${LD_LIBRARY_PATH##*:} ${PATH##*:}")
    assert farcast("run", "--on", "kube").stdout == "/usr/local/nvidia/lib64 /usr/local/nvidia/bin\n"
    assert "sidecar.istio.io/inject: 'false'" in farcast("render", "--on", "kube").stdout
