"""What jobs become in Kubernetes's words, and what its words mean for jobs. None of this needs a cluster."""

import http.server
import json
import threading

import pytest
import yaml

from farcast.schedulers.kubernetes import states

HYPERPOD = """
training_cfg: {entry_script: /train.py, run: {name: My_Job, nodes: 2, ntasks_per_node: 8}}
cluster:
  cluster_type: k8s
  instance_type: ml.p5.48xlarge
  cluster_config:
    namespace: ml
    custom_labels: {team: vision, kueue.x-k8s.io/queue-name: research}
    annotations: {note: text}
    service_account_name: trainer
    priority_class_name: high
    label_selector: {required: {health: [ok]}, preferred: {checked: [passed]}, weights: [30]}
    persistent_volume_claims: [{claimName: fsx, mountPath: /data}]
    volumes: [{volumeName: scratch, hostPath: /nvme, mountPath: /scratch}]
    pullPolicy: Always
    restartPolicy: OnFailure
    cleanPodPolicy: All
base_results_dir: /data/results
container: pytorch/pytorch
"""


@pytest.fixture
def render(farcast):
    farcast.add_target("kube", type="kubernetes")

    def objects(*arguments):
        return list(yaml.safe_load_all(farcast("render", "--on", "kube", *arguments).stdout))

    farcast.job_file(run="true")
    return objects


def matches(pod, labels):
    terms = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]

    def holds(rule):
        value = labels.get(rule["key"])
        return value in rule["values"] if rule["operator"] == "In" else int(value or 0) > int(rule["values"][0])

    return any(all(map(holds, term["matchExpressions"])) for term in terms)


def test_all_of_hyperpods_cluster_config(farcast, render):
    (job,) = render(farcast.write("config.yaml", HYPERPOD))
    worker = job["spec"]["pytorchReplicaSpecs"]["Worker"]
    pod = worker["template"]["spec"]
    (main,) = pod["containers"]
    assert (job["kind"], job["metadata"]["namespace"], job["metadata"]["annotations"]) == (
        "PyTorchJob",
        "ml",
        {"note": "text"},
    )
    assert job["metadata"]["labels"].items() >= {"team": "vision", "kueue.x-k8s.io/queue-name": "research"}.items()
    assert job["spec"]["runPolicy"] == {"suspend": True, "cleanPodPolicy": "All"}
    assert (worker["replicas"], worker["restartPolicy"]) == (2, "OnFailure")
    assert (pod["serviceAccountName"], pod["priorityClassName"]) == ("trainer", "high")
    assert (main["name"], main["image"], main["imagePullPolicy"]) == ("pytorch", "pytorch/pytorch", "Always")
    assert main["resources"]["limits"] == {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32"}
    assert "privileged" not in main["securityContext"]
    sources = {volume.pop("name"): volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: sources[mount["name"]] for mount in main["volumeMounts"]}
    assert mounted["/data"] == {"persistentVolumeClaim": {"claimName": "fsx"}}
    assert mounted["/scratch"] == {"hostPath": {"path": "/nvme"}}
    assert mounted["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
    assert matches(pod, {"health": "ok", "node.kubernetes.io/instance-type": "ml.p5.48xlarge"})
    assert not matches(pod, {"health": "bad", "node.kubernetes.io/instance-type": "ml.p5.48xlarge"})
    assert not matches(pod, {"health": "ok", "node.kubernetes.io/instance-type": "ml.g5.xlarge"})
    assert pod["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"][0]["weight"] == 30


def test_a_trainium_instance_gets_its_neuron_devices(farcast, render):
    (job,) = render(farcast.write("config.yaml", HYPERPOD), "cluster.instance_type=trn1.32xlarge")
    (main,) = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    assert main["resources"]["limits"] == {"aws.amazon.com/neurondevice": "16", "vpc.amazonaws.com/efa": "8"}


GKE, GFD, EKS = "cloud.google.com/gke-accelerator", "nvidia.com/gpu.product", "eks.amazonaws.com/instance-gpu"


@pytest.mark.parametrize(
    ("wanted", "good", "bad"),
    [
        (
            "h100:8",
            [{GKE: "nvidia-h100-80gb"}, {GFD: "NVIDIA-H100-80GB-HBM3"}, {f"{EKS}-name": "h100"}],
            [{GKE: "nvidia-l4"}],
        ),
        ("L4", [{GKE: "nvidia-l4"}, {"karpenter.k8s.aws/instance-gpu-name": "l4"}], [{GFD: "NVIDIA-L40S"}]),
        (
            "A100-80GB",
            [{GKE: "nvidia-a100-80gb"}, {f"{EKS}-name": "a100", f"{EKS}-memory": "81920"}],
            [{GKE: "nvidia-tesla-a100"}, {f"{EKS}-name": "a100", f"{EKS}-memory": "40960"}],
        ),
        ("{vram: 40GB, compute_capability: 8.9}", [{GFD: "NVIDIA-L40S"}], [{GFD: "NVIDIA-L4"}, {GFD: "NVIDIA-A40"}]),
        ("Z9000", [{GFD: "NVIDIA-Z9000"}], [{GFD: "NVIDIA-L4"}]),
    ],
)
def test_gpu_names_become_node_labels(render, wanted, good, bad):
    pod = render(f"resources.gpus={wanted}")[0]["spec"]["template"]["spec"]
    assert [matches(pod, labels) for labels in good + bad] == [True] * len(good) + [False] * len(bad)
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in pod["tolerations"]


def test_a_user_whose_name_starts_with_root_is_no_uid(farcast, render):
    pod = render("image.name=python", "image.user=root:root")[0]["spec"]["template"]["spec"]
    assert pod["securityContext"].items() >= {"runAsUser": 0, "runAsGroup": 0}.items()
    refusal = farcast("render", "--on", "kube", "image.name=python", "image.user=root1", status=2).stderr
    assert "takes a user by number" in refusal


def test_a_patch_reaches_anything(render):
    patch = {
        "spec": {
            "hostNetwork": True,
            "enableServiceLinks": None,
            "containers": [{"env": [{"name": "A", "value": "1"}]}],
        }
    }
    job, service = render(f"kubernetes.pod_patch={json.dumps(patch)}", "image={name: a, privileged: true}")
    pod = job["spec"]["template"]["spec"]
    assert (job["spec"]["completionMode"], service["spec"]["clusterIP"], pod["hostNetwork"]) == (
        "Indexed",
        "None",
        True,
    )
    assert "enableServiceLinks" not in pod
    assert [variable["name"] for variable in pod["containers"][0]["env"]][::2] == ["FARCAST_POD_RANK", "A"]
    assert pod["containers"][0]["securityContext"] == {"privileged": True}


def waiting(reason, message):
    return {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": reason, "message": message}}}]}


def disrupted(reason):
    return {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}]}


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (disrupted("PreemptionByScheduler"), "preemption"),
        (disrupted("TerminationByKubelet"), "preemption"),
        (disrupted("DeletionByPodGC"), "node_failure"),
        ({"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory."}, "preemption"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices"}, "infrastructure"),
        (waiting("ErrImagePull", 'failed to resolve reference "a:b": a:b: not found'), "infrastructure"),
        (waiting("ErrImagePull", "pull access denied, repository does not exist"), "infrastructure"),
        (waiting("ErrImagePull", "dial tcp: i/o timeout"), None),
        (waiting("ContainerCreating", ""), None),
    ],
)
def test_a_pods_status_gives_the_cause_that_retry_goes_by(status, cause):
    termination = states.termination_of({"metadata": {}, "spec": {"nodeName": "n"}, "status": status})
    assert (termination and termination.cause) == cause


def test_a_cluster_without_pytorchjob_offers_the_plain_job(farcast, tmp_path):
    """The lab's cluster has the definition for other tests, so this one answers as an API server without it does."""

    class Absent(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404, "page not found")

    with http.server.HTTPServer(("127.0.0.1", 0), Absent) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "users": [{"name": "a", "user": {"token": "a"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        farcast.add_target("kube", type="kubernetes", kubeconfig=str(tmp_path / "kubeconfig"))
        refusal = farcast("run", farcast.write("config.yaml", HYPERPOD), status=2, env={"no_proxy": "127.0.0.1"}).stderr
        server.shutdown()
    assert "`kind: Job`" in refusal
    assert farcast.jobs() == []
    farcast.add_target("kube", type="kubernetes", kind="Job")
    assert "\nkind: Job\n" in farcast("render", "config.yaml").stdout
