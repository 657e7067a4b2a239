"""The agent's requests on a login node. Each public method of `LoginRequests` handles one."""

from __future__ import annotations

import contextlib
import os
import shlex

from farcast.runner.batch import endings
from farcast.runner.batch.allocation import Allocation, request_of, save_request
from farcast.runner.batch.dispatch import dispatch, dispatch_array
from farcast.runner.batch.status import OpenLaunch, update
from farcast.runner.batch.system import Missing, NoAnswer, Rejected
from farcast.runner.batch.systems import system_named
from farcast.runner.job import starting
from farcast.runner.job.finalize import cancel
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.shared.files import remove_tree
from farcast.runner.storage.root import read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from farcast.runner.protocol import answers, batch
    from farcast.runner.protocol.requests import Cluster, Empty
    from farcast.runner.storage.root import Root


def answer(root: Root, action: str, request: Mapping[str, object]) -> Mapping[str, object] | None:
    try:
        return getattr(LoginRequests(root), action)(request)  # type: ignore[no-any-return]
    except (NoAnswer, Missing, Rejected) as error:
        return {{NoAnswer: "failed", Missing: "missing", Rejected: "rejected"}[type(error)]: str(error)}


class LoginRequests:
    def __init__(self, root: Root) -> None:
        self._root = root

    def warm_up(self, request: Empty) -> None:
        """Does nothing. Its purpose is that this module is imported while the client is still reading its files."""

    def submit(self, submission: batch.Submit) -> batch.Submitted:
        """Submits one launch, or several as one job array."""
        requests, specs = submission["requests"], submission["specs"]
        secrets, array = submission["secrets"], submission["array"]
        request = requests[0]
        wanted, is_stored = specs[request["folders"][0]], False
        if wanted["offline"] and (wanted["image"] or wanted["remote_inputs"]):
            from farcast.runner.job.prefetch import prefetch

            is_stored = prefetch(self._root.job(request["folders"][0]), wanted, secrets)
        for name, spec in specs.items():
            if is_stored and spec["image"]:
                spec["image"]["pull"] = "missing"
            folder = self._root.job(name)
            starting.stage(folder, spec, secrets)
            folder.mark("scheduled")
        firsts, system = [self._root.job(one["folders"][0]) for one in requests], system_named(request["system"])
        for first, one in zip(firsts, requests):
            save_request(first.file("request.json"), one)
        allocation = dispatch_array(system, firsts, requests, array) if array else dispatch(system, firsts[0], request)
        return {
            "handle": allocation.handle(),
            "left": allocation.seconds_left() if request["cluster"] else None,
            "command": f"cd {shlex.quote(allocation.path)} && {system.submitter} job.sh",
        }

    def status(self, request: batch.Survey) -> batch.Surveyed:
        """Reports each folder's events, and what each waiting launch waits for."""
        groups = [list(map(self._root.job, names)) for names in request["launches"]]
        unfinished = [
            OpenLaunch(folders, allocation)
            for folders in groups
            if not all(folder.ending() for folder in folders) and (allocation := Allocation.of(folders[0]))
        ]
        waiting = update(self._root, unfinished, request["seconds"])
        folders = [folder for folders in groups for folder in folders]
        return {"events": {f.name: None if f.is_gone() else f.events() for f in folders}, "waiting": waiting}

    def cancel(self, request: batch.Cancel) -> answers.Empty:
        """A runner stops its job by itself, with its grace. The scheduler is told only of what has no runner."""
        ranks = list(map(self._root.job, request["folders"]))
        allocation, events = Allocation.of(ranks[0]), ranks[0].events()
        for folder in ranks:
            if not folder.has("cancel"):
                cancel(folder)
        idle = not ranks[0].has("owner.json") or endings.interruption(events)
        if allocation is None or not idle or not allocation.has("request.json"):
            return {}
        allocation.finished(ranks[0])
        held = allocation.request()["cluster"]
        if not (held and (allocation.has("hosts.json") or allocation.inbox())):
            self._cancel_allocation(allocation)
        OpenLaunch(ranks, allocation).close(outcome("cancelled"))
        return {}

    def release(self, request: Cluster) -> answers.Empty:
        cluster = request["cluster"]
        everyones = Allocation.of_cluster(self._root, cluster)
        own = [allocation for allocation in everyones if allocation.is_of(request.get("home"))]
        for allocation in own:
            if allocation.has("request.json") and not allocation.has("closed"):
                self._cancel_allocation(allocation)
        whole = [os.path.join(self._root.path, "allocations", cluster)]
        for path in whole if own == everyones else [allocation.path for allocation in own]:
            with contextlib.suppress(OSError):  # NFS keeps the log of a job that is still ending.
                remove_tree(path)
        return {}

    def enter(self, entry: batch.Enter) -> batch.Entrance:
        """The command for a script on a node of the launch, or None if it has no node now."""
        first, rank = self._root.job(entry["folder"]), entry["rank"]
        allocation, request = Allocation.of(first), request_of(first)
        if allocation is None or request is None or not (handle := allocation.handle()) or allocation.has("closed"):
            return {"command": None}
        system, hosts = system_named(request["system"]), read_json(allocation.file("hosts.json"))
        job_status = system.look([handle]).get(handle) if hosts and (request["cluster"] or not first.ending()) else None
        if job_status is None or job_status.phase != "running" or rank >= len(hosts):
            return {"command": None}
        # A shell counts as use: it shows signs of life for as long as its parent is there.
        busy = shlex.quote(allocation.file("in-use"))
        alive = f"(while kill -0 $$ && touch {busy}; do sleep 1; done) </dev/null >/dev/null 2>&1 &\n"
        return {"command": system.enter(handle, hosts[rank], alive + entry["script"], terminal=entry["terminal"])}

    def node_kinds(self, request: Empty) -> batch.NodeKinds:
        from farcast.runner.batch.slurm import Slurm

        return {"kinds": Slurm().node_kinds()}

    def load(self, request: batch.Examine) -> batch.SiteLoad:
        nodes, jobs = system_named(request["system"]).load()
        own = {}
        for folder in self._root.jobs():
            allocation = None if folder.ending() else Allocation.of(folder)
            if allocation and allocation.path.startswith(folder.path):
                own[(allocation.handle() or "").partition(".")[0]] = folder.name.partition("-")[0]
        return {"nodes": nodes, "jobs": jobs, "own": own}

    def examine(self, request: batch.Examine) -> batch.Examination:
        local = self._root.path.startswith(("/tmp/", "/var/tmp/", "/dev/shm/"))
        return {"summary": system_named(request["system"]).summary(), "root": self._root.path, "local": local}

    def _cancel_allocation(self, allocation: Allocation) -> None:
        if allocation.has("deleted"):
            return
        system = system_named(allocation.request()["system"])
        if handle := allocation.handle() or (system.find(allocation.path) if allocation.has("asked") else None):
            system.cancel(handle)
        allocation.mark("closed")
        allocation.mark("deleted")
