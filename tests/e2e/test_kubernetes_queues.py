"""Jobs whose pods come late, go and come again, or get a container that the cluster has added."""

import pytest

from driver import eventually
from lab import kubeflow, kubernetes
from lab.kueue import Kueue

RESUMES = """
echo "attempt $FARCAST_ATTEMPT has $(cat /installed) and [$(cat ckpt/* /outside/state 2>/dev/null)]"
mkdir -p ckpt /outside; rm -f ckpt/*; echo $FARCAST_ATTEMPT >> $FARCAST_OUTPUT_DIR/seen
save() { printf a$FARCAST_ATTEMPT > ckpt/step-$FARCAST_ATTEMPT; printf b$FARCAST_ATTEMPT > /outside/state; }
trap 'sleep 1; save; exit 0' TERM
echo ready
(( FARCAST_ATTEMPT > 1 )) && save || while :; do sleep 0.1 || :; done
"""


@pytest.fixture
def with_volume(kube):
    folder = kubernetes.make_claim(kube.name, "shared")
    kube.target(volume="shared", queue="team")
    return folder


def resumable(farcast, nodes):
    outputs = {"ckpt": "./ckpt", "/outside": "./outside"}
    farcast.job_file(nodes=nodes, outputs=outputs, setup="echo tools > /installed", run=RESUMES)


def test_a_job_that_kueue_suspends_goes_on_from_its_checkpoint_with_no_client(farcast, kube, with_volume):
    resumable(farcast, nodes=2)
    job = farcast.submit("--on", "kube")
    (kueue := Kueue(kube)).admit()
    farcast.await_log(job, "ready", 2)
    kueue.evict()
    kueue.admit()  # The old pods are still saving.
    kube("wait", "--for", "condition=complete", "--timeout", "90s", "jobs", "--all")
    farcast("wait", job)
    said = sorted(line for line in farcast("logs", job).stdout.splitlines() if "attempt" in line)
    each = ["attempt 1 has tools and []", "attempt 2 has tools and [a1b1]"]
    assert said == [f"[{rank}] {line}" for rank in (0, 1) for line in each]
    assert (farcast.status()["attempts"], farcast.outputs()) == (2, {"seen": "1\n2\n"})
    assert [path.name for path in (farcast.project / "ckpt").iterdir()] == ["step-2"]
    assert (farcast.project / "outside/state").read_text() == "b2"
    assert list(with_volume.glob("farcast/*/workspaces/*")) == []


@pytest.mark.parametrize("then", [pytest.param("resumed", marks=pytest.mark.thorough), "cancelled"])
def test_a_followed_job_is_queued_while_kueue_has_it_suspended(farcast, kube, with_volume, then):
    resumable(farcast, nodes=1)
    client = farcast.start("run", "--on", "kube")
    eventually(lambda: kube.get("jobs"))
    (kueue := Kueue(kube)).admit()
    farcast.await_log("last", "ready")
    kueue.evict()
    assert farcast.await_reason("last", "Kueue has not admitted it")["state"] == "queued"
    if then == "resumed":
        kueue.admit()
        assert client.wait() == 0, client.stderr.read()
        assert "attempt 2 has tools and [a1b1]\n" in client.stdout.read()
    else:
        farcast("cancel", "last")
        assert client.wait() == 130, client.stderr.read()
        farcast("pull", "last", "saved")
        assert [path.read_text() for path in (farcast.project / "saved").rglob("step-*")] == ["a1"]


@pytest.mark.thorough
def test_a_pytorchjob_that_is_suspended_goes_on_too(farcast, kube, with_volume, pytorchjobs):
    def suspend(value):
        name = kube.get("pytorchjobs")[0]["metadata"]["name"]
        kube("patch", "pytorchjob", name, "--type=merge", "-p", f"spec: {{runPolicy: {{suspend: {value}}}}}")

    resumable(farcast, nodes=2)
    job = farcast.submit("--on", "kube", "kubernetes.kind=PyTorchJob")
    operator = kubeflow.Operator(kube)
    try:
        suspend("false")
        farcast.await_log(job, "ready", 2)
        suspend("true")
        eventually(lambda: not kube.get("pods"))
        suspend("false")
        farcast("wait", job)
    finally:
        operator.stop()
    assert farcast("logs", job).stdout.count("attempt 2 has tools and [a1b1]\n") == 2


def test_pods_wait_for_one_that_is_still_queued(farcast, kube):
    kube.target(peer_timeout=0.2)  # Pods that had been told to meet would give up after nine times as long.
    kube("create", "quota", "small", "--hard", "pods=1")
    eventually(lambda: kube.get("quota")[0].get("status"))
    job = farcast.submit("--on", "kube", "nodes=2", "--", "true")
    (pod,) = eventually(lambda: [pod for pod in kube.get("pods") if pod["status"]["phase"] == "Running"])
    assert farcast.await_reason(job, "exceeded quota")["state"] == "queued"
    inside = ["exec", pod["metadata"]["name"], "-c", "main", "--", "sh", "-c"]
    eventually(lambda: "pid" in kube(*inside, "ls /farcast/scratch/node/jobs/*", check=False))
    assert farcast.status(job)["state"] == "queued"
    assert '"are_queued": true' in kube(*inside, "cat /farcast/scratch/node/jobs/*/spec.json")
    assert "confirmed" not in kube(*inside, "ls /farcast/scratch/node/jobs/*")


@pytest.mark.parametrize("has_volume", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_pods_that_cannot_reach_each_other_fail_soon(farcast, kube, has_volume):
    no_dns = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}}
    if has_volume:
        kubernetes.make_claim(kube.name, "shared")
    kube.target(peer_timeout=0.2, pod_patch=no_dns, volume="shared" if has_volume else None)
    job = farcast.submit("--on", "kube", "nodes=2", "--", "true")
    if has_volume:  # They need no client to find out.
        kube("wait", "--for", "condition=failed", "--timeout", "90s", "jobs", "--all")
    assert "check the namespace's network policies" in farcast("wait", job, status=125).stderr


def test_a_sidecar_that_never_exits_keeps_neither_the_job_nor_its_pod(farcast, kube):
    kubernetes.inject_sidecar(kube.name)
    job = farcast.submit("--on", "kube", "nodes=2", "--", "bash", "-c", "echo result > $FARCAST_OUTPUT_DIR/r")
    farcast.await_state(job, "succeeded")
    assert [pod["spec"]["containers"][0]["name"] for pod in kube.get("pods")] == ["sidecar"] * 2
    farcast("wait", job)
    assert farcast.outputs() == {"r": "result\n"}
    eventually(lambda: kube.leftovers() == [])
