"""Stands in for Kubeflow's training operator, which cannot be installed here. The pods that it makes really run.

It follows the reconciler of version 1.9, for a PyTorchJob of Workers. Each replica has a pod and a headless Service,
and a missing one is made again. A suspended job has neither. A job that has finished gets nothing new, and loses the
pods that its `cleanPodPolicy` names. It does not restart pods that have failed.
"""

import json
import threading

from lab import kubernetes

_LABEL = "training.kubeflow.org"
_COUNTED = {"active": "Running", "succeeded": "Succeeded", "failed": "Failed"}
_CLEANED = {"None": (), "Running": ("Pending", "Running"), "All": ("Pending", *_COUNTED.values())}


class Operator:
    def __init__(self, kube):
        self._kube = kube
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        while not self._stopping.wait(0.3):
            things = self._kube.get("pytorchjobs,pods,services")
            for job in (thing for thing in things if thing["kind"] == "PyTorchJob"):
                name = job["metadata"]["name"]
                self._reconcile(job, [one for one in things if _labels(one).get(f"{_LABEL}/job-name") == name])

    def _reconcile(self, job, owned):
        policy, pods = job["spec"]["runPolicy"], [thing for thing in owned if thing["kind"] == "Pod"]
        if job.get("status", {}).get("conditions"):
            phases = _CLEANED[policy.get("cleanPodPolicy", "None")]
            self._delete([pod for pod in pods if pod["status"]["phase"] in phases])
        elif policy["suspend"]:
            self._delete(pods)
        else:
            there = {(thing["kind"], thing["metadata"]["name"]) for thing in owned}
            if missing := [one for one in _replicas(job) if (one["kind"], one["metadata"]["name"]) not in there]:
                kubernetes.create(*missing)
            self._report(job, pods)

    def _delete(self, pods):
        names = [f"{kind}/{pod['metadata']['name']}" for pod in pods for kind in ("pod", "service")]
        if names:
            self._kube("delete", "--wait=false", "--ignore-not-found", *names)

    def _report(self, job, pods):
        """A running pod that is being deleted counts as failed."""
        phases = [pod["status"]["phase"] for pod in pods]
        going = ["deletionTimestamp" in pod["metadata"] for pod in pods]
        phases = ["Failed" if goes and phase == "Running" else phase for phase, goes in zip(phases, going, strict=True)]
        counts = {name: phases.count(phase) for name, phase in _COUNTED.items()}
        status = {"replicaStatuses": {"Worker": counts}}
        if counts["failed"] or counts["succeeded"] == job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"]:
            status["conditions"] = [{"type": "Failed" if counts["failed"] else "Succeeded", "status": "True"}]
        if status != job.get("status"):
            patch = ["--type=merge", "--subresource=status", "-p", json.dumps({"status": status})]
            self._kube("patch", "pytorchjob", job["metadata"]["name"], *patch, check=False)  # It may be gone.


def _labels(thing):
    return thing["metadata"].get("labels", {})


def _replicas(job):
    name = job["metadata"]["name"]
    owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": name, "uid": job["metadata"]["uid"]}
    ((kind, replica),) = job["spec"]["pytorchReplicaSpecs"].items()
    template = replica["template"]
    assert (kind, "pytorch" in [one["name"] for one in template["spec"]["containers"]]) == ("Worker", True)
    # Without a Master, it sets no rank and no address.
    variables = {"PYTHONUNBUFFERED": "1", "PET_NPROC_PER_NODE": "auto", "PET_NNODES": str(replica["replicas"])}
    added = [{"name": key, "value": value} for key, value in variables.items()]
    containers = [one | {"env": [*one.get("env", ()), *added]} for one in template["spec"]["containers"]]
    restart = replica["restartPolicy"].replace("ExitCode", "Never")
    for index in range(replica["replicas"]):
        marks = {"operator-name": "pytorchjob-controller", "job-name": name, "replica-type": "worker"}
        labels = {f"{_LABEL}/{key}": value for key, value in (marks | {"replica-index": str(index)}).items()}
        own = {"name": f"{name}-worker-{index}", "namespace": job["metadata"]["namespace"], "ownerReferences": [owner]}
        metadata = template["metadata"] | own | {"labels": _labels(template) | labels}
        spec = template["spec"] | {"restartPolicy": restart, "containers": containers}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        ports = [{"name": "pytorchjob-port", "port": 23456}]
        headless = {"clusterIP": "None", "selector": labels, "ports": ports}
        yield {"apiVersion": "v1", "kind": "Service", "metadata": own | {"labels": labels}, "spec": headless}
