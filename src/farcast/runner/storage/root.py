"""Farcast's folder on a node. Hosts may share it over NFS, so what belongs to one host carries that host's name."""

from __future__ import annotations

import json
import os
import sys
import time

from farcast.runner.protocol import FORMAT, TEMPORARY
from farcast.runner.shared.files import (
    Lock,
    create_file,
    is_held,
    list_folder,
    private_folder,
    read_file,
    remove_file,
    replace_file,
)
from farcast.runner.shared.objects import Objects

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping
    from typing import Any

    from farcast.runner.protocol.events import Ended, Event
    from farcast.runner.protocol.spec import Spec

CONTAINER, REGISTRY_LOGIN, MOUNTS = "container.json", "registry-login", "mounts.json"
"""In a job's folder: what whoever closes it has to remove."""
BASELINE = "baseline.json"
"""In a job's folder, until its outputs are sealed: what was under their paths before."""
IN_PLACE = "in-place.json"
"""In a job's folder: the number, name and path of each output that could not be moved there."""
ENVIRONMENTS, VERSIONS = "environments.json", "versions.json"
"""In a job's folder: the environments and tools that it uses, and the versions of its packages."""
ENTERABLE, SOCKET_WANTED = "enterable", "knock"
"""In a job's folder: its scripts have their variables, and an agent wants its supervisor to open its socket."""
ORDERED = "ordered"
"""In a job's folder: steps may wait for its end, and have yet to be reviewed."""
HEARTBEAT = 30
"""Seconds between a supervisor's signs of life, for hosts that see its folder but maybe not its lock."""


class NodeError(Exception):
    """A problem that the user can act on. The message is shown as it is."""


class Purged(NodeError):
    """Some of a job's files are no longer in the node's store. A client can send them again."""


def host_name() -> str:
    # A Mac's name changes with the network that it joins.
    return "mac" if sys.platform == "darwin" else os.uname().nodename


def _boot_mark() -> bytes | None:
    """Tells this machine or container, since its last start, from every other. It does not depend on a name."""
    try:
        started = (read_file("/proc/1/stat") or b"").rpartition(b")")[2].split()[19:20]
    except OSError:  # Other users' processes may be hidden.
        started = []
    try:
        boot = read_file("/proc/sys/kernel/random/boot_id")
        return boot and b" ".join([boot.strip(), os.readlink(b"/proc/self/ns/uts"), *started])
    except OSError:
        return None


def whole_lines(lines: Iterable[bytes]) -> Iterator[Any]:
    """Parses a file with JSON on each line. It skips the lines that a kill or a full disk has torn."""
    for line in lines:
        try:
            yield json.loads(line)
        except ValueError:
            continue


def read_json_lines(path: str) -> Iterator[Any]:
    return whole_lines((read_file(path) or b"").splitlines())


def last_json_line(path: str) -> Any:
    return next(whole_lines(reversed((read_file(path) or b"").splitlines())), None)


def append_json_line(path: str, value: object) -> None:
    with open(path, "ab") as file:
        file.write(b"\n" + json.dumps(value).encode() + b"\n")  # The line before may have been cut short.


def read_json(path: str) -> Any:
    """Returns None if the file is missing, or was cut short by a power failure."""
    try:
        return json.loads(read_file(path) or b"null")
    except ValueError:
        return None


def write_json(path: str, value: object) -> None:
    replace_file(path, json.dumps(value).encode())


def refuse_newer(stored: Mapping[str, Any], path: str) -> None:
    if stored["format"] > FORMAT:
        raise NodeError(f"{path} was written by a newer Farcast. Upgrade this one.")


class Root:
    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        self.objects = Objects(os.path.join(self.path, "objects"))
        self._host: str | None = None

    @property
    def host(self) -> str:
        """This host's name here. A host that is renamed keeps its queue and its workspaces until it restarts."""
        if self._host is None:
            self._host = self._first_name()
        return self._host

    def _first_name(self) -> str:
        name, mark, hosts = host_name(), _boot_mark(), os.path.join(self.path, "hosts")
        if mark is None or read_file(f"{hosts}/{name}/boot") == mark:
            return name
        for earlier in list_folder(hosts):
            if read_file(f"{hosts}/{earlier}/boot") == mark:
                return earlier
        try:  # noqa: SIM105
            replace_file(f"{self.folder('hosts', name)}/boot", mark)
        except OSError:  # A full or read-only disk can still be read.
            pass
        return name

    def folder(self, *parts: str) -> str:
        return private_folder(os.path.join(self.path, *parts))

    def host_file(self, name: str) -> str:
        try:  # noqa: SIM105
            self.folder("hosts", self.host)
        except OSError:  # Whoever goes on to write there gets the error.
            pass
        return os.path.join(self.path, "hosts", self.host, name)

    def job(self, name: str) -> JobFolder:
        return JobFolder(self, name)

    def copy_of(self, name: str) -> JobFolder:
        """The copy of another host's job folder, which a step here needs."""
        return Root(os.path.join(self.path, "copies")).job(name)

    def jobs(self) -> list[JobFolder]:
        return [self.job(name) for name in list_folder(os.path.join(self.path, "jobs"))]


class JobFolder:
    """One rank of one launch of a job. This folder is the truth about it."""

    def __init__(self, root: Root, name: str) -> None:
        self.root = root
        self.name = name
        self.path = os.path.join(root.path, "jobs", name)

    def file(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def is_gone(self) -> bool:
        """Whether the job has not arrived, or has been deleted. A purge may leave the folder itself."""
        return not any(map(self.has, ("spec.json", "events.jsonl", "journal")))

    def has(self, name: str) -> bool:
        return os.path.exists(self.file(name))

    def mark(self, name: str) -> None:
        create_file(self.file(name))

    def guard(self) -> Lock:
        """The lock that is held briefly by whoever starts, cancels or finalizes the job."""
        private_folder(self.path)
        return Lock(self.file("guard"))

    def spec(self) -> Spec | None:
        spec: Spec | None = read_json(self.file("spec.json"))
        if spec:
            refuse_newer(spec, self.path)
        return spec

    def events(self) -> list[Event]:
        return list(read_json_lines(self.file("events.jsonl")))

    def ending(self) -> Ended | None:
        return next((event for event in self.events() if event["event"] == "ended"), None)

    def is_decided(self) -> bool:
        """Whether the job has its final outcome. Its outputs may not be sealed yet."""
        return any(event["event"] == "decided" for event in self.events())

    def workspace(self) -> str | None:
        """The workspace that the job started in, if it has started."""
        return next((event["workspace"] for event in self.events() if event["event"] == "started"), None)

    def is_new(self) -> bool:
        """Whether no runner has taken the job, and it has not been cancelled."""
        return not self.has("owner.json") and self.ending() is None

    def is_here(self) -> bool:
        """Whether the runner was started on this host."""
        owner = read_json(self.file("owner.json"))
        return owner is None or bool(owner["host"] == self.root.host)

    def is_alive(self) -> bool:
        """Whether the runner is alive.

        A `scheduled` job always counts as alive, since its batch system may restart it.
        """
        return self.has("scheduled") or self._has_runner()

    def is_at_work(self) -> bool:
        return self.has("owner.json") and self.ending() is None and self._has_runner()

    def uses_its_files(self) -> bool:
        """Whether the job's scripts may still run."""
        return self.is_at_work() and not self.is_decided()

    def _has_runner(self) -> bool:
        if is_held(self.file("alive")):
            return True
        try:
            return not self.is_here() and time.time() - os.stat(self.file("alive")).st_mtime < 10 * HEARTBEAT
        except FileNotFoundError:
            return False

    def remove_temporary(self) -> None:
        if self.has(TEMPORARY):
            import shutil

            for path in read_json(self.file(TEMPORARY)) or ():
                shutil.rmtree(path, ignore_errors=True)
            remove_file(self.file(TEMPORARY))

    def nudge(self) -> None:
        """Makes the supervisor look at its folder and the queue now, rather than at its next regular look."""
        import signal

        pid = read_file(self.file("pid"))
        if pid and self.is_here() and is_held(self.file("alive")):
            try:  # noqa: SIM105
                # Ignored by default, so it cannot harm a process that has reused the id.
                os.kill(int(pid), signal.SIGURG)
            except OSError:
                pass
