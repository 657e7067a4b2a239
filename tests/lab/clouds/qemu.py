"""A real machine for a stand-in to rent: Debian under QEMU's emulation, with systemd, cloud-init and disks."""

import json
import socket
import subprocess
import threading

from lab import LAB, TOOLS, hosts

IMAGE = TOOLS / "machine"
"""`scripts/lab-machine` builds it."""


class RealMachine:
    """Only the client can reach it, at port 22, and it can reach nothing."""

    def __init__(self, cloud, name, script, variables, details):
        self.cloud, self.id, self.details, self.state = cloud, name, details, "stopped"
        self.address, self.folder = hosts.address_of(hosts.next_number()), LAB / "machines" / name
        self.folder.mkdir(parents=True)
        (self.folder / "user-data").write_text(script)
        (self.folder / "meta-data").write_text(json.dumps({"instance-id": name, "local-hostname": name}))
        for command in (
            # The guest has no gateway, so it can answer only what QEMU sees as coming from loopback.
            f"ip route add local {self.address} dev lo src 127.0.0.1",
            "genisoimage -quiet -output seed.iso -V cidata -J -r user-data meta-data",
            f"qemu-img create -q -f qcow2 -F raw -b {IMAGE}/disk.img root.qcow2",
            "qemu-img create -q -f qcow2 persistent.qcow2 1G",
        ):
            subprocess.run(command.split(), cwd=self.folder, check=True)
        self._process = None

    def switch_on(self):
        options = f"""-accel tcg -m 1024 -display none -kernel {IMAGE}/kernel -initrd {IMAGE}/initrd
            -chardev file,id=console,path=console.log,append=on -serial chardev:console
            -monitor unix:monitor,server,nowait
            -drive id=root,if=none,file=root.qcow2,cache=unsafe -device virtio-blk,drive=root
            -drive id=seed,if=none,file=seed.iso,format=raw,readonly=on -device virtio-blk,drive=seed
            -drive id=kept,if=none,file=persistent.qcow2 -device virtio-blk,drive=kept,serial=persistent
            -nic user,model=virtio,restrict=on,hostfwd=tcp:{self.address}:22-:22"""
        command = ["qemu-system-x86_64", *options.split(), "-append", "root=/dev/vda rw console=ttyS0"]
        self._process, self.state = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL), "running"
        threading.Thread(target=self._await_power_off, args=(self._process,), daemon=True).start()

    def switch_off(self, state):
        process, self._process, self.state = self._process, None, state
        if process:
            process.terminate()
            process.wait()

    def reset(self):
        """Presses its reset button."""
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(str(self.folder / "monitor"))
            monitor.sendall(b"system_reset\n")
            heard = b""
            while heard.count(b"(qemu)") < 2:
                heard += monitor.recv(4096)

    def boots(self):
        return (self.folder / "console.log").read_text(errors="replace").count("Linux version")

    def _await_power_off(self, process):
        process.wait()
        with self.cloud.lock:
            if self._process is process:
                self.cloud.powered_off(self)
