"""The lab's Kubernetes."""

import contextlib
import json

from faults.grounds.base import PEER_TIMEOUT, Ground
from lab import LAB, clocks, kubernetes
from lab.disks import Disk


class Kube(Ground):
    """The one node also holds the control plane, so a lab has room for only one of these."""

    def __init__(self):
        super().__init__()
        self._volume = Disk(self.folder / "volume")
        self._clock = clocks.Clock(self.folder / "pod-clock")
        self.nodes = [node := kubernetes.start()]
        self.clocks[node] = self._clock
        self._namespace = self.folder.name
        kubernetes.make_namespace(self._namespace, self.folder / "kubeconfig")
        kubernetes.make_claim(self._namespace, "kept", self._volume.path)
        self.variables["KUBECONFIG"] = str(self.folder / "kubeconfig")

    def begin(self, plan, farcast):
        self.disks = {self.nodes[0]: self._volume} if plan.volume else {}
        paths = {"signals": LAB / "signals", "skew": clocks.FOLDER, "clock": self._clock.path}
        container = {
            "volumeMounts": [{"name": name, "mountPath": str(path)} for name, path in paths.items()],
            "env": [{"name": name, "value": value} for name, value in clocks.variables(self._clock.path).items()],
        }
        volumes = [{"name": name, "hostPath": {"path": str(path)}} for name, path in paths.items()]
        settings = {"image": kubernetes.IMAGE, "pod_patch": {"spec": {"volumes": volumes, "containers": [container]}}}
        settings |= {"volume": "kept"} if plan.volume else {}
        return farcast.add_target("kube", type="kubernetes", peer_timeout=PEER_TIMEOUT, **settings), {}

    def strays(self):
        """The pod that reads the volume belongs to no job, and stays for two idle minutes."""
        found = self._kubectl("get", "jobs,pods,secrets,services", "-o", "name").split()
        return [name for name in found if "/farcast-files-" not in name]

    def forget(self):
        self._clock.skew(0)
        self._kubectl("delete", "jobs", "--all", "--wait=false")

    def is_destroyed(self):
        return not self.disks

    @contextlib.contextmanager
    def restart_sshd(self, fault):
        """The kubelet has sshd's part: every channel to a pod goes through it."""
        self._on(self.nodes[0], "pkill -KILL -x kubelet")
        yield True
        kubernetes.start_kubelet(self.nodes[0])

    @contextlib.contextmanager
    def preempt(self, fault):
        pods = json.loads(self._kubectl("get", "pods", "-o", "json"))["items"]
        if pods:
            name = pods[fault.choice % len(pods)]["metadata"]["name"]
            if self.is_destroyed():
                self.doomed.add(name.rsplit("-", 2)[0])
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            path = f"/api/v1/namespaces/{self._namespace}/pods/{name}/eviction"
            pods = self._kubectl("create", "--raw", path, "-f", "-", input=eviction, check=False)
        yield bool(pods)

    def _kubectl(self, *arguments, **options):
        """From the node itself, which no fault of the link cuts off."""
        return kubernetes.kubectl("-n", self._namespace, *arguments, on=self.nodes[0], **options)
