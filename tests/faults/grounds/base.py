"""A target that serves round after round: how to hurt its nodes, and what to search for leftovers."""

import contextlib
import os
import random
import shutil
import subprocess
import threading
import uuid
from pathlib import Path

from faults import processes
from lab import LAB, clocks, hosts
from lab.disks import Disk

PEER_TIMEOUT = 3
_NOBODY = "02:ff:ff:ff:ff:ff"


class Ground:
    """Each fault is a context manager that lasts as long as the fault, and gives whether it found a victim."""

    bucket = None

    def __init__(self):
        self.folder = LAB / "faults" / uuid.uuid4().hex[:8]
        self.folder.mkdir(parents=True)
        self.client_disk = Disk(self.folder / "client")
        self.client_clock = clocks.Clock(self.folder / "clock")
        self.variables = clocks.variables(self.client_clock.path)
        self.nodes = []
        self.disks, self.clocks = {}, {}
        self.doomed = set()
        """The starts of the names of hosts whose disks `preempt` takes away, though they may run on for a while."""
        self.power = threading.RLock()
        """Held while a node is off, and by whatever needs it on."""

    def begin(self, plan, farcast):
        """Returns the target's name and the job's further keys."""
        raise NotImplementedError

    def gates(self):
        """The hosts that the client connects to."""
        return self.live()

    def live(self):
        return self.nodes

    def strays(self):
        mounts = [(node, Path(f"/proc/{node.pid}/mounts").read_text()) for node in self.live()]
        return [f"{node.name} has {line}" for node, text in mounts for line in text.splitlines() if "rclone" in line]

    def places(self):
        """Where no secret may rest."""
        return [disk.path for disk in self.disks.values()] + [node.folder / "tmp" for node in self.live()]

    def forget(self):
        """Deletes the job folders of a round that is over, so that searching stays quick, and sets the clocks."""
        for clock in self.clocks.values():
            clock.skew(0)
        for disk in set(self.disks.values()):
            for folder in disk.path.glob("farcast/jobs/*"):
                shutil.rmtree(folder, ignore_errors=True)

    def close(self):
        for node in self.live():
            node.shut_down()

    def is_destroyed(self):
        """Whether `preempt` takes a disk away."""
        return False

    def victim(self, fault, among=None):
        """A busy one, if there is one."""
        among = self.live() if among is None else among
        busy = set(map(processes.network, processes.having("cmdline", processes.RUNNER)))
        found = [node for node in among if node.is_on and processes.network(node.pid) in busy] or among
        return found[fault.choice % len(found)] if found else None

    @contextlib.contextmanager
    def restart_sshd(self, fault):
        with self.power:
            if node := self.victim(fault, self.gates()):
                self._on(node, "pkill -KILL '^sshd'")
            yield bool(node)
            if node:
                self._on(node, f"/usr/sbin/sshd -f {node.folder}/sshd_config -E {node.folder}/sshd.log")

    @contextlib.contextmanager
    def cut_link(self, fault):
        """Resets the client's connections to a host."""
        node = self.victim(fault, self.gates())
        command = ["ss", "--kill", "--tcp", "--no-header", "state", "established", "dst"]
        yield bool(node and subprocess.run([*command, node.address], capture_output=True).stdout)

    @contextlib.contextmanager
    def stall_link(self, fault):
        """Packets between the client and a host vanish. The nodes still hear each other."""
        if node := self.victim(fault, self.gates()):
            _ip(f"neigh replace {node.address} lladdr {_NOBODY} nud permanent dev {hosts.BRIDGE}")
            self._on(node, f"ip neigh replace {hosts.CLIENT_ADDRESS} lladdr {_NOBODY} nud permanent dev eth0")
        yield bool(node)
        if node:
            _ip(f"neigh delete {node.address} dev {hosts.BRIDGE}")
            self._on(node, f"ip neigh delete {hosts.CLIENT_ADDRESS} dev eth0")

    @contextlib.contextmanager
    def unplug_node(self, fault):
        if node := self.victim(fault):
            _ip(f"link set {node.name} nomaster")
        yield bool(node)
        if node:
            _ip(f"link set {node.name} master {hosts.BRIDGE}")

    @contextlib.contextmanager
    def restart_node(self, fault):
        with self.power:
            if node := self.victim(fault):
                self._power_off(node)
            yield bool(node)
            if node:
                self._boot(node)

    @contextlib.contextmanager
    def fill_node_disk(self, fault):
        if disk := self.disks.get(self.victim(fault)):
            disk.fill()
        yield bool(disk)
        if disk:
            disk.free()

    @contextlib.contextmanager
    def read_only_disk(self, fault):
        """It lands only between runners, since the kernel refuses while a file is open for writing."""
        with self.power:  # A host that booted meanwhile would keep its own mount read-only for good.
            disk = self.disks.get(self.victim(fault))
            yield (landed := bool(disk) and disk.protect())
            if landed:
                disk.unprotect()

    @contextlib.contextmanager
    def purge_node(self, fault):
        """Deletes a tenth, a half or all of the files of Farcast's folder, except those of jobs and their scripts."""
        disk, dice, deleted = self.disks.get(self.victim(fault)), random.Random(fault.choice), 0
        share = dice.choice((0.1, 0.5, 1))
        roots = (
            [path.parent for depth in range(1, 4) for path in disk.path.glob("*/" * depth + "runners")] if disk else []
        )
        for root in roots:
            for folder, folders, names in os.walk(root):
                folders[:] = sorted(set(folders) - {"jobs", "work"})
                for name in sorted(names):
                    with contextlib.suppress(OSError):
                        if dice.random() < share and not name.endswith(".tmp"):  # A purge goes by age.
                            os.unlink(f"{folder}/{name}")
                            deleted += 1
        yield bool(deleted)

    @contextlib.contextmanager
    def skew_node(self, fault):
        if clock := self.clocks.get(self.victim(fault)):
            clock.skew(fault.skew)
        yield (landed := bool(clock) and self._is_read(clock))
        if clock and not (landed and fault.choice % 2):  # Half stay wrong for the rest of the round.
            clock.skew(0)

    def _is_read(self, clock):
        inode = f" {clock.path.stat().st_ino} ".encode()
        return any(inode in processes.read(pid, "maps") for pid in processes.having("cmdline", processes.RUNNER))

    def _power_off(self, node):
        node.power_off()

    def _boot(self, node):
        node.boot()

    def _on(self, node, script):
        """Nothing happens on one that is off."""
        return node.run(script, user="root", check=False) if node.is_on else ""

    def _give_clock(self, node):
        self.clocks[node] = clocks.Clock(node.folder / "tmp/clock")
        config, settings = node.folder / "sshd_config", clocks.assignments("/tmp/clock")
        config.write_text(config.read_text().replace("SetEnv ", f"SetEnv {settings} "))


def _ip(arguments):
    """It fails for a host that another fault has switched off, which is as good."""
    subprocess.run(["ip", *arguments.split()], capture_output=True)
