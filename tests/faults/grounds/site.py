"""What the batch systems share: a login node, and one disk for all nodes."""

from faults.grounds.base import PEER_TIMEOUT, Ground
from lab import clocks, hosts
from lab.disks import Disk


class Site(Ground):
    kind = None

    def __init__(self):
        super().__init__()
        self._site = site = self._start()
        self.nodes = [site.login, *site.nodes]

    def _start(self):
        raise NotImplementedError

    def _equip(self, site):
        disk = Disk(site.home, hosts.UID)
        (site.folder / "profile.d/clock.sh").write_text(f"export {clocks.assignments('/tmp/clock')}\n")
        for node in (site.login, *site.nodes):
            self.disks[node] = disk
            self._give_clock(node)

    def begin(self, plan, farcast):
        return self._site.add_target(farcast, self.kind, root="~/farcast", peer_timeout=PEER_TIMEOUT), {}

    def gates(self):
        return [self._site.login]
