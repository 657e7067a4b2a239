"""Stands in for Kueue, which cannot be installed here. A test calls the steps of its reconciler for a Job.

They follow its `job_controller.go`: admission unsuspends the Job and adds the flavor's settings to its pods. Eviction
suspends the same Job, clears its start time and takes those settings back. Kubernetes itself does the rest.
"""

import json

from lab import kubernetes

_API = "kueue.x-k8s.io"
_STOPPING = f"{_API}/stopping"
_FLAVOR = {"kubernetes.io/hostname": kubernetes.NODE}


class Kueue:
    def __init__(self, kube):
        """It takes charge of the namespace's one Job that names a queue."""
        self._kube = kube
        (self.job,) = [job for job in kube.get("jobs") if f"{_API}/queue-name" in job["metadata"]["labels"]]
        self._name = self.job["metadata"]["name"]

    def keep_waiting(self, message):
        """Makes the Job's Workload, with a condition that says why it has no quota."""
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}]
        names = {"kind": "Workload", "plural": "workloads"}
        spec = {"group": _API, "scope": "Namespaced", "names": names, "versions": versions}
        definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
        kubernetes.kubectl("apply", "-f", "-", input=definition | {"metadata": {"name": f"workloads.{_API}"}})
        kubernetes.await_definition(f"workloads.{_API}")
        labels = {f"{_API}/job-uid": self.job["metadata"]["uid"]}
        pending = {"type": "QuotaReserved", "status": "False", "reason": "Pending", "message": message}
        metadata = {"name": f"job-{self._name}", "namespace": self._kube.name, "labels": labels}
        workload = {"apiVersion": f"{_API}/v1beta1", "kind": "Workload", "metadata": metadata}
        kubernetes.create(workload | {"status": {"conditions": [pending]}})

    def admit(self):
        self._patch({"spec": {"suspend": False, "template": {"spec": {"nodeSelector": _FLAVOR}}}})

    def evict(self):
        """Returns when Kueue would requeue it: no pod counts as active, though they may still be saving their work."""
        self._patch({"metadata": {"annotations": {_STOPPING: "true"}}, "spec": {"suspend": True}})
        self._kube("wait", "--for", "condition=suspended", f"job/{self._name}")
        self._patch({"status": {"startTime": None}}, "--subresource=status")
        restored = {"template": {"spec": {"nodeSelector": None}}}
        self._patch({"metadata": {"annotations": {_STOPPING: None}}, "spec": restored})

    def _patch(self, changes, *options):
        self._kube("patch", "job", self._name, "--type=merge", *options, "-p", json.dumps(changes))
