"""Answers one client's requests on standard input and output, and ends with the connection.

Each public method of `Agent` is a request, and its arguments are the request's keys. One that returns None gets no
answer, so the client can send several without waiting. After an error, which is always sent, the agent exits.
"""

from __future__ import annotations

import contextlib
import json
import os
import time

from farcast.runner.agent import journals, transfers
from farcast.runner.job.finalize import finalize, finalize_dead
from farcast.runner.protocol import journal
from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.wire import Wire
from farcast.runner.resources import machine
from farcast.runner.resources.leases import Queue
from farcast.runner.shared.files import replace_file
from farcast.runner.storage import outputs
from farcast.runner.storage.root import CONTAINER, NodeError, Root, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Dict

    from farcast.runner.protocol.pods import PodRequest
    from farcast.runner.protocol.spec import ImageSpec, Outcome, Release, Spec

    Answer = Dict[str, Any]


def serve(root: str, first: bytes) -> None:
    wire = Wire(0, 1)
    agent = Agent(Root(root), wire)
    with contextlib.suppress(EOFError):
        try:
            request = json.loads(first)
            while True:
                answer = getattr(agent, request.pop("do"))(**request)
                if answer is not None:
                    wire.send(answer)
                request, _ = wire.receive()
        except (NodeError, OSError) as error:
            wire.send({"error": str(error)})
    os._exit(0)


class Agent:
    def __init__(self, root: Root, wire: Wire) -> None:
        self._root = root
        self._wire = wire
        self._uploading = root.objects.lock(shared=True)

    def probe(self, snapshots: list[str]) -> Answer:
        """The machine, its queue, and which of these snapshots it has. They stay until a job is submitted."""
        self._hold_snapshots()
        finalize_dead(self._root)
        return {
            "facts": machine.facts(self._root),
            "tickets": Queue(self._root).tickets(),
            "snapshots": list(filter(self._root.objects.has_manifest, snapshots)),
            "empty": self._root.objects.is_empty(),
        }

    def warm_up(self) -> None:
        """Imports what a job needs while the client is still reading its files."""
        import farcast.runner.job.starting  # noqa: F401

        with contextlib.suppress(ImportError):
            import ctypes  # noqa: F401

    def examine(self) -> Answer:
        from farcast.runner.agent import tool_requests

        return {
            "facts": machine.facts(self._root, fresh=True),
            "kills_on_logout": machine.kills_on_logout(),
            "equipment": tool_requests.equipment(self._root),
        }

    def missing(self, digests: list[str]) -> Answer:
        self._hold_snapshots()
        self._root.objects.refresh()
        return {"digests": [digest for digest in digests if self._root.objects.find(digest) is None]}

    def pack(self, contents: list[tuple[str, int]]) -> None:
        self._hold_snapshots()
        transfers.receive_pack(self._wire, self._root.objects, contents)

    def snapshot(self, snapshot: str, base: str | None) -> None:
        """The next message's payload is the manifest, or its difference from `base`."""
        self._hold_snapshots()
        data = bytes(self._wire.receive()[1])
        if base is not None:
            old = self._root.objects.manifest(base)
            if old is None:
                raise NodeError(f"snapshot {base} has disappeared from {self._root.path}. Run the job again.")
            data = manifests.encode(manifests.patched(old, manifests.decode(data)))
        self._root.objects.add_manifest(snapshot, data)

    def serve_snapshots(self, token: str, ports: list[int], snapshots: list[str]) -> None:
        """To other nodes, from its answer until the next message."""
        self._hold_snapshots()
        try:
            from farcast.runner.agent import peer_copy
        except ImportError:  # A Python built without `ssl`.
            self._wire.send({"port": None})
            self._wire.receive()
        else:
            peer_copy.serve(self._wire, lambda: Root(self._root.path).objects, token, ports, snapshots)

    def fetch_snapshots(self, addresses: list[str], port: int, token: str, snapshots: list[str]) -> Answer:
        self._hold_snapshots()
        try:
            from farcast.runner.agent import peer_copy

            peer_copy.fetch(self._root.objects, addresses, port, token, snapshots)
        except (ImportError, OSError) as error:
            return {"problem": str(error)}
        return {"problem": None}

    def ping(self) -> Answer:
        return {}

    def submit(self, folder: str, spec: Spec, secrets: dict[str, str], start: bool) -> Answer:
        """Without `start`, the answer is the command with which another scheduler starts the runner."""
        import sys

        from farcast.runner.job import starting

        (starting.start if start else starting.stage)(self._root.job(folder), spec, secrets)
        self._uploading.release()
        entry = os.path.join(os.path.dirname(os.path.dirname(__file__)), "staged.py")
        return {"command": [sys.executable, "-I", "-S", entry, self._root.path, folder]}

    def confirm(self, folder: str) -> None:
        """Every node has the job."""
        self._root.job(folder).mark("confirmed")
        self._root.job(folder).nudge()

    def cancel(self, folder: str) -> Answer:
        from farcast.runner.job import starting

        starting.cancel(self._root.job(folder))
        return {}

    def status(self, folders: list[str], gone: dict[str, Outcome] | None = None) -> Answer:
        """Each folder's events, or None for one that is not here. `gone` holds the ends that a scheduler has seen."""
        found: Answer = {}
        for folder in map(self._root.job, folders):
            finalize(folder, (gone or {}).get(folder.name))
            found[folder.name] = folder.events() if os.path.isdir(folder.path) else None
        return {"events": found}

    def trials(self, offsets: dict[str, int]) -> Answer:
        """Each of these lanes' records from its offset on."""
        from farcast.runner.trials import records

        return {"pages": {name: records.page(self._root.job(name), at) for name, at in offsets.items()}}

    def tail(self, folder: str, lines: int) -> Answer:
        """Where the journal's last lines start."""
        try:
            with open(self._root.job(folder).file("journal"), "rb") as file:
                return {"start": journal.tail_start(file.fileno(), lines)}
        except FileNotFoundError:
            return {"start": (0, 0, 0)}

    def excerpt(self, folder: str, action: str, place: list[int] | None, limit: int, word: str) -> Answer:
        from farcast.runner.shared import excerpts

        at = None if place is None else (place[0], place[1])
        answer, data = excerpts.answer(self._root.job(folder).file("journal"), action, at, limit, word)
        return {**answer, "bytes": data.decode("latin-1")}

    def history(self, folder: str) -> Answer:
        from farcast.runner.resources import sampling

        job = self._root.job(folder)
        arrived = os.stat(job.file("spec.json")).st_mtime if job.has("spec.json") else None
        return {"arrived": arrived, "events": job.events(), "samples": sampling.read(job)}

    def journal(self, offsets: dict[str, int | None], follow: bool, nodes: int) -> Answer:
        """Streams each folder's events, and its journal from the offset unless that is None."""
        folders = {self._root.job(name): at for name, at in offsets.items()}
        journals.send_journals(self._wire, folders, follow=follow, nodes=nodes)
        return {}

    def outputs(self, folder: str) -> Answer:
        job = self._root.job(folder)
        self._presence(folder)()
        finalize(job)  # Nobody may have asked since its runner died, and then its outputs are still in the workspace.
        at_work = job.is_at_work()
        files = [entry for _, entry in outputs.listing(job)] if os.path.isdir(job.path) else None
        return {"files": files, "at_work": at_work}

    def digests(self, folder: str, wanted: list[Any]) -> Answer:
        found = []
        for path, _, size in transfers.chosen_outputs(self._root.job(folder), wanted):
            with open(path, "rb", buffering=0) as file:
                found.append(manifests.digest_of_file(file.fileno(), size))
        return {"digests": found}

    def fetch(self, folder: str, wanted: list[Any]) -> Answer:
        return {
            "checksums": transfers.send_outputs(
                self._wire, transfers.chosen_outputs(self._root.job(folder), wanted), self._presence(folder)
            )
        }

    def delivered(self, folder: str) -> Answer:
        if os.path.isdir(self._root.job(folder).path):
            self._root.job(folder).mark("delivered")
        return {}

    def holding(self) -> Answer:
        """The jobs that no client has said it is done with."""
        specs = (folder.spec() for folder in self._root.jobs() if not folder.has("delivered"))
        return {"jobs": sorted({spec["job"] for spec in specs if spec})}

    def keep(self, request: PodRequest) -> None:
        """Becomes a pod's first process."""
        from farcast.runner.pods.init import PodInit

        os._exit(PodInit(self._root, request).run())

    def upload_outputs(self, folder: str, private: str, under: str) -> Answer:
        """Those that go to buckets and are not there yet."""
        from farcast.runner.agent import tool_requests

        return tool_requests.deliver(self._root.job(folder), private, under, self._presence(folder))

    def container(self, folder: str) -> Answer:
        """The program and the name of the job's container, if it has one that can be entered."""
        return {"container": read_json(self._root.job(folder).file(CONTAINER))}

    def abilities(self, image: ImageSpec | None, streams: bool) -> Answer:
        from farcast.runner.agent import tool_requests

        return {"problem": tool_requests.inability(image, streams=streams)}

    def find_rclone(self, release: Release) -> Answer:
        from farcast.runner.agent import tool_requests

        return tool_requests.find_rclone(self._root, release)

    def install_rclone(self, release: Release, size: int) -> Answer:
        """The next messages' payloads are the archive."""
        from farcast.runner.agent import tool_requests

        tool_requests.install_rclone(self._root, self._wire, release, size)
        return {}

    def attend(self, folder: str, present: bool) -> Answer:
        """Whether a command is following the job, and will come for its outputs."""
        job = self._root.job(folder)
        if present and os.path.isdir(job.path):
            job.mark("attended")
        elif job.has("attended"):
            os.unlink(job.file("attended"))
        return {"known": os.path.isdir(job.path)}

    def claim_message(self, folder: str, event: str, channels: list[str]) -> Answer:
        from farcast.runner.job import notifications

        job = self._root.job(folder)
        return {"channels": notifications.claim(job, event, channels) if os.path.isdir(job.path) else channels}

    def leave_word(self, folder: str, name: str, text: str) -> Answer:
        """In a file that the job's runner looks for."""
        if os.path.isdir(self._root.job(folder).path):
            replace_file(self._root.job(folder).file(name), text.encode(errors="replace"))
        return {}

    def relay(self, addresses: list[str], port: int) -> None:
        from farcast.runner.ray import relay

        relay.carry(self._wire, addresses, port)

    def batch(self, action: str, **arguments: Any) -> Answer | None:
        """On a login node. The actions are the methods of `batch.control.LoginRequests`."""
        from farcast.runner.batch import login_requests

        answer = login_requests.answer(self._root, action, arguments)
        if action == "submit":
            self._uploading.release()
        return answer

    def remove_workspaces(self, cluster: str) -> Answer:
        from farcast.runner.job import cleaning

        return {"freed": cleaning.remove_workspaces(self._root, cluster)}

    def collect_garbage(self, folders: list[str], force: bool, dry_run: bool) -> Answer:
        from farcast.runner.job import cleaning

        self._uploading.release()
        return cleaning.collect_garbage(self._root, folders, force=force, dry_run=dry_run)

    def _presence(self, folder: str) -> Callable[[], None]:
        """Calling it shows a supervisor that waits for the client that the client is still at work."""
        path, last = self._root.job(folder).file("attended"), 0.0

        def beat() -> None:
            nonlocal last
            if time.monotonic() - last > 0.2:
                last = time.monotonic()
                with contextlib.suppress(OSError):
                    os.utime(path)

        return beat

    def _hold_snapshots(self) -> None:
        if self._uploading.descriptor < 0:
            self._uploading.acquire()
