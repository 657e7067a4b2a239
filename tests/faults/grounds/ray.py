"""A Ray cluster of two nodes, reached through its dashboard."""

from faults.grounds.base import PEER_TIMEOUT, Ground
from lab import hosts, ray
from lab.disks import Disk


class RayCluster(Ground):
    def __init__(self):
        super().__init__()
        self.nodes = [hosts.Host(), hosts.Host()]
        self.disks = {node: Disk(node.home, hosts.UID) for node in self.nodes}
        self._settings = ray.start_on(*(node.boot() for node in self.nodes), self.folder)

    def begin(self, plan, farcast):
        return farcast.add_target("rays", type="ray", root="~/farcast", peer_timeout=PEER_TIMEOUT, **self._settings), {}

    def gates(self):
        return self.nodes[:1]
