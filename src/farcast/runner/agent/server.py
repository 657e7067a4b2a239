"""Answers one client's requests on standard input and output, and ends with the connection.

Each public method of `Agent` handles the request of its name. One that returns None sends no answer, so the client can
send several without waiting. An error is always sent, and the agent exits after it.
"""

from __future__ import annotations

import contextlib
import json
import os

from farcast.runner.agent import journals, transfers
from farcast.runner.job.finalize import cancel, finalize_dead, report
from farcast.runner.protocol import journal
from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.wire import Wire
from farcast.runner.resources import machine
from farcast.runner.resources.leases import Queue
from farcast.runner.shared.blocks import Blocks
from farcast.runner.shared.files import Lock, replace_file
from farcast.runner.storage import faults
from farcast.runner.storage.root import CONTAINER, ORDERED, VERSIONS, NodeError, Root, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from farcast.runner.job.ordering import Steps
    from farcast.runner.protocol import answers, requests
    from farcast.runner.protocol.machine import Probe
    from farcast.runner.protocol.pods import PodRequest
    from farcast.runner.protocol.trial_records import TrialPages
    from farcast.runner.storage.root import JobFolder


def serve(root: str, first: bytes) -> None:
    wire = Wire(0, 1)
    with contextlib.suppress(EOFError):
        try:
            agent, request = Agent(Root(root), wire), json.loads(first)
            while True:
                answer = getattr(agent, request.pop("do"))(request)
                if answer is not None:
                    wire.send(answer)
                request, _ = wire.receive()
        except (NodeError, OSError, ModuleNotFoundError) as error:
            if isinstance(error, ModuleNotFoundError) and str(error.name).startswith("farcast"):
                raise  # The runner has been purged under this agent. The next connection sends it again.
            wire.send({"error": faults.with_remedy(error)})
    os._exit(0)


class Agent:
    def __init__(self, root: Root, wire: Wire) -> None:
        self._root = root
        self._wire = wire
        self._uploading = Lock("")  # Not held.

    def probe(self, request: requests.Probe) -> None:
        """Describes the machine and its queue. The snapshots that it has are kept until a job is submitted."""
        self._hold_snapshots()
        finalize_dead(self._root)
        self._root.objects.notice_losses()
        answer: Probe = {
            "facts": machine.facts(self._root),
            "tickets": Queue(self._root).tickets(),
            "snapshots": list(filter(self._root.objects.has_manifest, request["snapshots"])),
            "empty": self._root.objects.is_empty(),
        }
        self._wire.send(answer)
        if then := request.get("then"):
            self.warm_up(then)

    def warm_up(self, request: requests.WarmUp) -> None:
        """Imports what a job needs, and checks its workspace, while the client is still reading its files."""
        import farcast.runner.job.starting

        with contextlib.suppress(ImportError):
            import ctypes  # noqa: F401
        if request["environment"]:
            import farcast.runner.agent.environment_requests  # noqa: F401
        if cluster := request.get("cluster"):
            from farcast.runner.job.surveying import survey

            survey(self._root, cluster)

    def examine(self, request: requests.Empty) -> answers.Examination:
        from farcast.runner.agent import tool_requests
        from farcast.runner.environments.cache import Cache

        self.warm_up({"environment": False, "cluster": None})
        return {
            "lacks": faults.examine(self._root),
            "facts": machine.facts(self._root, fresh=True),
            "kills_on_logout": machine.kills_on_logout(),
            "equipment": tool_requests.equipment(self._root),
            "environments": Cache(self._root).usage(),
        }

    def missing(self, request: requests.Missing) -> answers.Digests:
        self._hold_snapshots()
        self._root.objects.refresh()
        lacking = [digest for digest in request["digests"] if self._root.objects.find(digest) is None]
        if job := request.get("job"):
            from farcast.runner.job import job_inputs

            job_inputs.take_sealed(self._root, job, lacking)
            return self.missing({"digests": lacking})
        return {"digests": lacking}

    def pack(self, request: requests.Pack) -> None:
        self._hold_snapshots()
        transfers.receive_pack(self._wire, self._root.objects, request["contents"])

    def snapshot(self, request: requests.Snapshot) -> None:
        self._hold_snapshots()
        data = bytes(self._wire.receive()[1])
        if (base := request["base"]) is None:
            self._root.objects.add_manifest(request["snapshot"], data)
        elif (old := self._root.objects.encoded_manifest(base)) is None:
            raise NodeError(f"snapshot {base} has disappeared from {self._root.path}. Run the job again.")
        else:
            self._root.objects.add_manifest(request["snapshot"], *Blocks(old).patched(manifests.decode(data)))

    def serve_snapshots(self, request: requests.ServeSnapshots) -> None:
        """Answers with a port, and serves the snapshots to other nodes there until the client's next message."""
        self._hold_snapshots()
        try:
            from farcast.runner.agent import peer_copy
        except ImportError:  # This Python was built without `ssl`.
            self._wire.send({"port": None})
            self._wire.receive()
        else:
            ports, snapshots = list(request["ports"]), list(request["snapshots"])
            peer_copy.serve(self._wire, lambda: Root(self._root.path).objects, request["token"], ports, snapshots)

    def fetch_snapshots(self, request: requests.FetchSnapshots) -> answers.Problem:
        self._hold_snapshots()
        addresses, snapshots = list(request["addresses"]), list(request["snapshots"])
        try:
            from farcast.runner.agent import peer_copy

            peer_copy.fetch(self._root.objects, addresses, request["port"], request["token"], snapshots)
        except (ImportError, OSError) as error:
            return {"problem": str(error)}
        return {"problem": None}

    def ping(self, request: requests.Empty) -> answers.Empty:
        return {}

    def submit(self, request: requests.Submit) -> answers.Command:
        import sys

        from farcast.runner.job import starting

        accept = starting.start if request["start"] else starting.stage
        accept(self._job(request), request["spec"], request["secrets"])
        self._uploading.release()
        entry = os.path.join(os.path.dirname(os.path.dirname(__file__)), "staged.py")
        return {"command": [sys.executable, "-I", "-S", entry, self._root.path, request["folder"]]}

    def confirm(self, request: requests.Folder) -> None:
        """Tells the runner that every node has the job."""
        job = self._job(request)
        job.mark("confirmed")
        job.nudge()

    def cancel(self, request: requests.Folder) -> answers.Empty:
        cancel(job := self._job(request))
        self._pass_on([job])
        return {}

    def add_recipient(self, request: requests.AddRecipient) -> answers.Empty:
        """Has the job's end reported to another host."""
        job = self._job(request)
        self._change_steps(lambda steps: steps.add_recipient(job, request["recipient"]))
        return {}

    def is_stranded(self, request: requests.Folder) -> answers.Stranded:
        from farcast.runner.job.ordering import Steps

        return {"stranded": Steps(self._root).is_stranded(self._job(request))}

    def status(self, request: requests.Status) -> answers.Status:
        folders, gone = list(map(self._root.job, request["folders"])), request.get("gone") or {}
        events = {folder.name: report(folder, gone.get(folder.name)) for folder in folders}
        self._pass_on([one for one in folders if any(event["event"] == "ended" for event in events[one.name] or ())])
        return {"events": events}

    def trials(self, request: requests.Trials) -> TrialPages:
        from farcast.runner.trials import records

        return {"pages": {name: records.page(self._root.job(name), at) for name, at in request["offsets"].items()}}

    def take_trial(self, request: requests.TakeTrial) -> answers.Taken:
        """Takes a trial off its queue, so that no worker runs it."""
        from farcast.runner.trials import queue

        return {"taken": queue.take(self._root, request["queue"], request["number"])}

    def tail(self, request: requests.Tail) -> answers.Tail:
        """Finds where the journal's last lines start."""
        try:
            with open(self._job(request).file("journal"), "rb") as file:
                return {"start": journal.tail_start(file.fileno(), request["lines"])}
        except FileNotFoundError:
            return {"start": (0, 0, 0)}

    def excerpt(self, request: requests.Excerpt) -> answers.Excerpt:
        from farcast.runner.shared import excerpts

        place, path = request["place"], self._job(request).file("journal")
        at = None if place is None else (place[0], place[1])
        answer, data = excerpts.answer(
            path, request["action"], at, request["limit"], request["word"], request.get("trial")
        )
        excerpt: answers.Excerpt = answer
        return {**excerpt, "bytes": data.decode("latin-1")}

    def prepare_environment(self, request: requests.PrepareEnvironment) -> answers.Prepared:
        """Before its answer come lines of progress, and the messages of `environments.proxy`."""
        from farcast.runner.agent.environment_requests import Preparation

        self._hold_snapshots()
        return Preparation(self._root, self._wire, request).run()

    def check_environment(self, request: requests.CheckEnvironment) -> answers.Problem:
        from farcast.runner.agent.environment_requests import Check

        check = Check(self._root, self._wire, request["env"], request["secrets"])
        return check.run(request["environment"], request["arch"])

    def history(self, request: requests.Folder) -> answers.History:
        from farcast.runner.resources import sampling

        job = self._job(request)
        arrived = os.stat(job.file("spec.json")).st_mtime if job.has("spec.json") else None
        versions = read_json(job.file(VERSIONS))
        return {"arrived": arrived, "events": job.events(), "samples": sampling.read(job), "versions": versions}

    def journal(self, request: requests.Journal) -> answers.JournalPiece:
        folders = {self._root.job(name): at for name, at in request["offsets"].items()}
        journals.send_journals(self._wire, folders, follow=request["follow"], nodes=request["nodes"])
        return {}

    def outputs(self, request: requests.Folder) -> answers.Outputs:
        return transfers.list_outputs(self._job(request))

    def live_outputs(self, request: requests.OutputNumbers) -> answers.LiveOutputs:
        from farcast.runner.storage import live

        found = live.listing(self._job(request), request["numbers"])
        return {"files": [entry for _, entry in found.files], "complete": found.is_complete}

    def fetch(self, request: requests.OutputFiles) -> answers.Sent:
        job = self._job(request)
        return {"digests": transfers.send_outputs(self._wire, job, request["wanted"], transfers.heartbeat(job))}

    def copy(self, request: requests.Copy) -> answers.Sent:
        from farcast.runner.agent import copies

        return {"digests": copies.send(self._wire, self._job(request), request["path"])}

    def inventory(self, request: requests.Inventory) -> answers.Inventory:
        from farcast.runner.agent import inventory

        return {"folders": inventory.folders(self._root, active=request["active"])}

    def describe(self, request: requests.Folder) -> answers.Adopted:
        from farcast.runner.agent import inventory

        return inventory.describe(self._job(request))

    def load(self, request: requests.Empty) -> answers.Load:
        from farcast.runner.agent import inventory

        finalize_dead(self._root)
        return inventory.load(self._root)

    def usage(self, request: requests.Folders) -> answers.Usages:
        from farcast.runner.agent import inventory

        return {"folders": {name: inventory.latest(self._root.job(name)) for name in request["folders"]}}

    def delivered(self, request: requests.Folder) -> answers.Empty:
        if (job := self._job(request)).exists():
            with faults.UnlessReadOnly():
                job.mark("delivered")
        return {}

    def holding(self, request: requests.Empty) -> answers.Jobs:
        """Lists the jobs that no client has marked as delivered."""
        specs = (folder.spec() for folder in self._root.jobs() if not folder.has("delivered"))
        return {"jobs": sorted({spec["job"] for spec in specs if spec})}

    def keep(self, request: PodRequest) -> None:
        """Turns this process into a pod's init."""
        from farcast.runner.pods.init import PodInit

        os._exit(PodInit(self._root, request).run())

    def upload_outputs(self, request: requests.UploadOutputs) -> answers.Uploads:
        """Uploads the outputs that go to buckets and are not there yet."""
        from farcast.runner.agent import tool_requests

        job = self._job(request)
        return tool_requests.deliver(job, request["private"], request["under"], transfers.heartbeat(job))

    def container(self, request: requests.Folder) -> answers.Container:
        """Names the job's container, if it has one that can be entered."""
        return {"container": read_json(self._job(request).file(CONTAINER))}

    def abilities(self, request: requests.Abilities) -> answers.Problem:
        from farcast.runner.agent import tool_requests

        return {"problem": tool_requests.inability(request["image"], streams=request["streams"])}

    def find_rclone(self, request: requests.FindRclone) -> answers.Problem:
        from farcast.runner.agent import tool_requests

        return tool_requests.find_rclone(self._root, request["release"])

    def install_rclone(self, request: requests.InstallRclone) -> answers.Empty:
        from farcast.runner.agent import tool_requests

        tool_requests.install_rclone(self._root, self._wire, request["release"], request["size"])
        return {}

    def attend(self, request: requests.Attend) -> answers.Known:
        """Notes whether a command is following the job, and will come for its outputs."""
        job = self._job(request)
        with faults.UnlessReadOnly():
            if request["present"] and job.exists():
                job.mark("attended")
            elif job.has("attended"):
                os.unlink(job.file("attended"))
        return {"known": job.exists()}

    def claim_message(self, request: requests.ClaimMessage) -> answers.Channels:
        from farcast.runner.job import notifications

        job, channels = self._job(request), list(request["channels"])
        # On a read-only disk nothing can be claimed, but what has been sent is still left out.
        channels = [channel for channel in channels if not job.has(f"told-{request['event']}-{channel}")]
        with faults.UnlessReadOnly():
            channels = notifications.claim(job, request["event"], channels) if job.exists() else channels
        return {"channels": channels}

    def write_job_file(self, request: requests.WriteJobFile) -> answers.Empty:
        """Writes a file into the job's folder, and wakes its supervisor."""
        if (job := self._job(request)).exists():
            with faults.UnlessReadOnly():
                replace_file(job.file(request["name"]), request["text"].encode(errors="replace"))
            job.nudge()
        return {}

    def read_job_file(self, request: requests.ReadJobFile) -> None:
        """Sends a file of the job's folder, unless the client has this version of it."""
        try:
            with open(self._job(request).file(request["name"]), "rb") as file:
                found = os.fstat(file.fileno())
                stamp = f"{found.st_ino}-{found.st_mtime_ns}"
                content = b"" if stamp == request["unless"] else file.read()
        except FileNotFoundError:
            content = b""
        self._wire.send({"stamp": stamp if content else None}, content)

    def read_folder(self, request: requests.Folder) -> None:
        transfers.send_folder(self._wire, self._job(request))

    def write_folder(self, request: requests.Folder) -> answers.Empty:
        transfers.receive_folder(self._wire, self._job(request))
        return {}

    def connections(self, request: requests.Empty) -> None:
        """Answers with the node's network, and from then on the channel carries streams."""
        from farcast.runner.agent import connections

        connections.serve(self._root, self._wire)

    def batch(self, request: dict[str, Any]) -> Mapping[str, object] | None:
        """Passes a request on to `batch.login_requests`."""
        from farcast.runner.batch import login_requests

        action = request.pop("action")
        answer = login_requests.answer(self._root, action, request)
        if action == "submit":
            self._uploading.release()
        return answer

    def remove_workspaces(self, request: requests.Cluster) -> answers.Freed:
        from farcast.runner.job import cleaning

        freed = cleaning.remove_workspaces(self._root, request["cluster"], request.get("home"), request.get("projects"))
        return {"freed": freed}

    def collect_garbage(self, request: requests.CollectGarbage) -> answers.Garbage:
        from farcast.runner.job import cleaning

        self._uploading.release()
        folders, adopted = list(request["folders"]), request.get("adopted", ())
        return cleaning.collect_garbage(
            self._root, folders, adopted, force=request["force"], dry_run=request["dry_run"]
        )

    def _job(self, request: requests.Folder) -> JobFolder:
        return self._root.job(request["folder"])

    def _pass_on(self, ended: list[JobFolder]) -> None:
        """A job's monitor starts the steps that follow it, unless the job had none or the machine has restarted."""
        if ended := [folder for folder in ended if folder.has(ORDERED)]:
            with faults.UnlessReadOnly():
                self._change_steps(lambda steps: steps.pass_on(ended))

    def _change_steps(self, change: Callable[[Steps], object]) -> None:
        from farcast.runner.job import background, starting

        background.start(starting.after_change(self._root, change))

    def _hold_snapshots(self) -> None:
        if self._uploading.descriptor < 0:
            self._uploading = self._root.objects.lock(shared=True)  # It makes the folder, if a purge has taken that.
            self._uploading.acquire()
