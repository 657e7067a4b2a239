"""A pod's first process. It starts the job that came with the pod, and keeps the pod for as long as it is needed.

A pod is needed while a job runs in it, while it holds the only copy of a job's log or outputs, and until it has been
idle for long enough.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import socket
import threading
import time
import zlib

from farcast.runner.job import cleaning, starting
from farcast.runner.job.finalize import finalize, finalize_dead
from farcast.runner.pods import resuming
from farcast.runner.protocol import journal
from farcast.runner.protocol.outcomes import exit_status
from farcast.runner.protocol.wire import write_all
from farcast.runner.resources.leases import Queue
from farcast.runner.shared.files import create_file, read_file
from farcast.runner.storage.root import NodeError, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.pods import PodRequest
    from farcast.runner.storage.root import JobFolder, Root

_POLL_INTERVAL = 0.2
_WAIT_FOR_FIRST_JOB = 3600


class PodInit:
    def __init__(self, root: Root, request: PodRequest) -> None:
        self._root = root
        self._request = request
        self._rank = int(os.environ.pop("FARCAST_POD_RANK") or 0)
        self._ranks = [root.job(name) for name in request["folders"]]
        self._first = self._ranks[self._rank] if self._ranks else None
        self._leaving = False
        self._warned = False
        self._shown = 0
        self._began = time.time()

    def run(self) -> int:
        """Returns the pod's exit status."""
        signal.signal(signal.SIGTERM, self._terminated)
        if self._first and (not self._first.has("spec.json") or resuming.is_interrupted(self._first)):
            self._start(self._first)
        create_file(self._request["used"], 0o666)
        if self._request["leader"]:
            threading.Thread(target=self._follow if self._rank else self._lead, daemon=True).start()
        while True:
            _reap()
            self._confirm()
            needed = self._is_needed()
            self._show_log()
            if not needed:
                break
            time.sleep(_POLL_INTERVAL)
        if self._request["durable"] and self._request["cluster"]:
            with contextlib.suppress(NodeError, OSError):
                cleaning.remove_workspaces(self._root, self._request["cluster"])
        create_file(self._request["done"], 0o666)
        if self._first and resuming.is_interrupted(self._first):
            return 128 + signal.SIGTERM
        ending = self._first.ending() if self._first and self._request["report_failure"] else None
        return exit_status(ending) if ending else 0

    def _start(self, folder: JobFolder) -> None:
        if not self._request["parts"]:  # The client will bring it.
            return
        bundle = io.BytesIO(zlib.decompress(b"".join(read_file(path) or b"" for path in self._request["parts"])))
        contents = json.loads(bundle.readline())
        objects = self._root.objects
        with objects.lock(shared=True):
            with objects.new_pack() as pack:
                for digest, size in contents["contents"]:
                    pack.expect(digest, size)
                    pack.write(bundle.read(size))
            for snapshot, size in contents["manifests"]:
                objects.add_manifest(snapshot, bundle.read(size))
            path, secrets = self._request["secrets"], {}
            # Its Secret may be made a moment after the pod.
            while path and (secrets := read_json(path)) is None:
                if self._leaving:
                    return
                time.sleep(_POLL_INTERVAL)
            spec = contents["specs"][self._rank]
            if self._request["durable"] and not (spec["lane"] or spec["ray"]):
                resuming.start(self._ranks, spec, secrets)
            else:
                starting.start(folder, spec, secrets)

    def _confirm(self) -> None:
        """On a volume, the pods see when all have the job. Without one, a client tells them."""
        first = self._first
        if first and self._request["durable"] and first.has("owner.json") and not first.has("confirmed"):
            others = [folder for folder in self._ranks if folder is not first]
            if all(folder.has("owner.json") and not resuming.is_interrupted(folder) for folder in others):
                with contextlib.suppress(OSError):  # The volume may be full.
                    first.mark("confirmed")

    def _is_needed(self) -> bool:
        finalize_dead(self._root)
        if active := [self._root.job(ticket["folder"]) for ticket in Queue(self._root).tickets()]:
            if self._leaving and not self._warned:
                self._warned = all(map(_terminate, active))
            return True
        if self._first and resuming.is_interrupted(self._first):
            return False
        durable = self._request["durable"]
        own = [self._first] if self._first else []
        for folder in own if durable else self._root.jobs():  # A volume also has the jobs of other pods.
            finalize(folder)
            if folder.has("spec.json") and not (folder.ending() and (durable or folder.has("delivered"))):
                return True
        if self._leaving:
            return False
        if self._first and not self._first.ending():
            return time.time() - self._began < _WAIT_FOR_FIRST_JOB
        idle = self._request["idle"]
        return idle is None or bool(self._rank and self._request["leader"]) or time.time() - self._last_used() < idle

    def _last_used(self) -> float:
        """When the pod was last used.

        Every job changes the queue, and a client touches the file `used` while it reads.
        """
        paths = (self._root.host_file("queue.json"), self._request["used"])
        return max([self._began, *(os.stat(path).st_mtime for path in paths if os.path.exists(path))])

    def _show_log(self) -> None:
        """Copies the job's log to the pod's output, for `kubectl logs` and the cluster's own log collection."""
        if self._first is None or not self._first.has("journal"):
            return
        with open(self._first.file("journal"), "rb", buffering=0) as file:
            while frames := journal.read_frames(file.fileno(), self._shown):
                self._shown += len(frames)
                for kind, data in journal.frames(frames):
                    if kind != journal.EVENT:
                        write_all(kind, data)  # The kinds' numbers are those of their descriptors.

    def _terminated(self, *_: object) -> None:
        self._leaving = True

    def _lead(self) -> None:
        """Holds a connection from each other pod.

        Every job uses the first pod, so the others stay as long as it does.
        """
        from farcast.runner.gang.links import listen_everywhere

        followers = []
        with listen_everywhere(self._request["port"]) as listener:
            while True:
                followers.append(listener.accept()[0])

    def _follow(self) -> None:
        while True:
            try:
                link = socket.create_connection((self._request["leader"], self._request["port"]), timeout=5)
                break
            except OSError:
                time.sleep(1)
        with link, contextlib.suppress(OSError):
            link.settimeout(None)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.recv(1)
        self._request.update({"leader": None, "idle": 0})


def _terminate(folder: JobFolder) -> bool:
    if pid := read_file(folder.file("pid")):
        with contextlib.suppress(OSError):
            os.kill(int(pid), signal.SIGTERM)
    return bool(pid)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            continue
