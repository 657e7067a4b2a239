"""Finds out what hardware and software a node has."""

from __future__ import annotations

import os
import sys
import time

from farcast.runner.resources.processes import which
from farcast.runner.shared.files import read_file
from farcast.runner.storage.root import host_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.machine import Facts
    from farcast.runner.storage.root import Root


def capacity() -> dict[str, float]:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {"cpus": cpus, "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30}


def facts(root: Root, *, fresh: bool = False) -> Facts:
    from farcast.runner.resources import gpus

    room, disk = capacity(), os.statvfs(root.path)
    found, problem = gpus.detect(root, fresh=fresh)
    return {
        "cpus": int(room["cpus"]),
        "memory": room["memory"],
        "hostname": host_name(),
        "root": root.path,
        "system": f"{os.uname().sysname} {os.uname().machine}",
        "python": sys.version.split()[0],
        "bash": which("bash"),
        "time": time.time(),
        "disk": disk.f_blocks * disk.f_frsize / 2**30,
        "disk_free": disk.f_bavail * disk.f_frsize / 2**30,
        "gpus": found,
        "gpu_problem": problem,
        "addresses": addresses(),
    }


def kills_on_logout() -> bool:
    """Whether systemd ends this user's processes with their last session, and so every detached job."""
    import subprocess

    def says(*command: str) -> bytes:
        try:
            return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=False).stdout
        except (OSError, subprocess.TimeoutExpired):
            return b""

    manager = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
    return os.geteuid() != 0 and b"true" in says("busctl", "get-property", *manager, "KillUserProcesses")


def addresses() -> list[str]:
    """Where other nodes may reach this one: first the address that the client's SSH arrived at."""
    found = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    try:
        lines = (read_file("/proc/net/fib_trie") or b"").decode().splitlines()
    except OSError:
        lines = []
    found += [line.split()[-1] for line, kind in zip(lines, lines[1:]) if "/32 host LOCAL" in kind]
    outward = [address for address in dict.fromkeys(found) if not address.startswith("127.") and address != "::1"]
    return outward or ["127.0.0.1"]
