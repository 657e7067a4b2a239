"""What the head and a worker have in common: one `ray start`, and the processes and files that it leaves."""

from __future__ import annotations

import contextlib
import os
import socket

from farcast.runner.protocol import TEMPORARY
from farcast.runner.protocol import ray as protocol
from farcast.runner.protocol.outcomes import outcome
from farcast.runner.ray import commands
from farcast.runner.resources.leases import Queue
from farcast.runner.resources.processes import marked
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from farcast.runner.gang.watch import Watch
    from farcast.runner.job.scripts import Scripts
    from farcast.runner.protocol.spec import Peers, Script, Spec
    from farcast.runner.resources.processes import Family
    from farcast.runner.storage.capture import Capture
    from farcast.runner.storage.record import Record
    from farcast.runner.storage.root import JobFolder

_MARKER = "FARCAST_RAY"
_STARTS = 3
_GRACE = 2
"""Seconds for tasks and actors to end once the job's scripts have."""


class NodeContext:
    """The parts of the supervisor that a Ray node uses."""

    def __init__(
        self,
        watch: Watch,
        record: Record,
        capture: Capture,
        family: Family,
        scripts: Scripts,
        helpers: Callable[[], Iterable[int]],
    ) -> None:
        self.watch = watch
        self.record = record
        self.capture = capture
        self.family = family
        self.scripts = scripts
        self.helpers = helpers


class RayNode:
    """Ray on one node, for one attempt."""

    def __init__(self, folder: JobFolder, spec: Spec, attempt: int, context: NodeContext) -> None:
        assert spec["ray"] is not None
        self._folder = folder
        self._spec = spec
        self._ray = spec["ray"]
        self._context = context
        self._watch = context.watch
        joins = self._ray["joins"]
        self._attempt = joins["attempt"] if joins else attempt
        self._head_peers = joins["peers"] if joins else spec["peers"]
        self._reserved: list[int] = []
        self._raylet: tuple[str, int] | None = None
        self._of_setup: set[int] = set()
        """The job's processes from before Ray started, such as a server that `setup` has left running."""

    def work(self, env: dict[str, str]) -> None:
        raise NotImplementedError

    def wind_down(self) -> None:
        """Ends the job's scripts, which have the cluster for as long as their grace lasts, and then Ray."""
        context, grace = self._context, self._spec["grace"]
        context.family.end(grace, self._watch.pause, [*context.helpers(), *marked(f"{_MARKER}={self._folder.name}")])
        self.leave()
        verdict = self._watch.gang.verdict()
        has_failed = verdict and verdict["cause"] != "succeeded"
        context.family.end(min(grace, _GRACE) if has_failed else 0, self._watch.pause, context.helpers())
        with contextlib.suppress(OSError):  # A trial worker would otherwise use them all up.
            Queue(self._folder.root).release_ports(self._folder.name, self._reserved)
        self._folder.remove_temporary()

    def leave(self) -> None:
        """Notes that Ray may stop from now on without that being a fault. It may be repeated."""
        raise NotImplementedError

    def _membership_peers(self) -> Peers:
        peers = self._head_peers.copy()
        peers["token"] = protocol.derived(peers["token"], f"roster {self._attempt}")
        return peers

    def _variables(self, env: dict[str, str], head: tuple[str, int]) -> dict[str, str]:
        """The variables for Ray's processes. A job may bring its own token, but not its own address."""
        own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": protocol.auth_token(self._head_peers["token"])}
        given = {name: value for name, value in env.items() if name not in protocol.OF_ANOTHER_CLUSTER}
        if "RAY_AUTH_MODE" not in self._spec["env"]:
            given.pop("RAY_AUTH_MODE", None)
        place = {"RAY_ADDRESS": protocol.address(*head), "RAY_HEAD_IP": head[0]}
        return {"RAY_USAGE_STATS_ENABLED": "0", **own, **given, **place}

    def _ports(self, count: int) -> list[int]:
        self._reserved += Queue(self._folder.root).reserve_ports(
            self._folder.name, count, *self._spec["peers"]["ports"]
        )
        return self._reserved[-count:]

    def _temporary(self, env: dict[str, str]) -> str:
        """Makes Ray's temporary folder. Its path is short, because Ray's sockets lie in it."""
        name = protocol.derived(self._spec["peers"]["token"], f"{self._folder.name} {self._attempt}")[:8]
        return self._note_temporary(os.path.join(env.get("RAY_TMPDIR") or "/tmp", f"farcast-ray-{name}"))

    def _note_temporary(self, path: str) -> str:
        write_json(self._folder.file(TEMPORARY), sorted({*(read_json(self._folder.file(TEMPORARY)) or ()), path}))
        return path

    def _start(self, env: dict[str, str], address: str, options: list[str], files: dict[str, str]) -> None:
        (port,), temporary = self._ports(1), self._temporary(env)
        options = [*options, f"--node-ip-address={address}", f"--node-manager-port={port}"]
        text = commands.start_script(self._ray["start"], self._provides(env), options, temporary, files)
        own = {"TMPDIR": temporary, **{name: value for name, value in env.items() if name != "RAY_ADDRESS"}}
        own["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), env["FARCAST_WORKSPACE"]]))
        script: Script = {"phase": "ray", "text": text, "timeout": None}
        status = self._run_start_script(script, {**own, _MARKER: self._folder.name})
        self._raylet = (address, port)
        if status == commands.NOT_INSTALLED:
            problem = "`ray` is not on the PATH. Install it in `setup`, as with `pip install 'ray[default]'`"
        elif status:
            problem = f"Ray did not start (status {status}). The log says why"
        elif not self._is_up():
            problem = "Ray is not running after its `start` script. Let that call `ray start`, without a path"
        else:
            return
        raise self._watch.stop(self._watch.outside_reason() or outcome("infrastructure", problem, self._spec["rank"]))

    def _run_start_script(self, script: Script, env: dict[str, str]) -> int | None:
        """Tries again if Ray was too slow, as on a busy host or with a cold network disk. Returns the exit status.

        A try leaves some of Ray's processes behind. In a container they cannot be ended, so there it is the only one.
        """
        scripts = self._context.scripts
        self._of_setup = self._context.family.everyone()
        tries_left = 1 if scripts.container else _STARTS
        while True:
            status = self._await_exit(scripts.spawn(script, env, ["bash" if self._ray["start"] else "sh", "-e"]))
            tries_left -= 1
            if status != commands.TOO_SLOW or not tries_left:
                return status
            self._context.record.notice("Ray took too long to start there, and is started again")
            self._clear_for_restart()

    def _await_exit(self, pid: int) -> int | None:
        family = self._context.family
        self._watch.until(lambda: family.status(pid) is not None)
        return family.status(pid)

    def _provides(self, env: dict[str, str]) -> dict[str, Any]:
        """The resources to announce. Ray would take the whole machine, of which the job may have only a part."""
        share = {"GPU": env["FARCAST_GPUS_PER_NODE"], "CPU": env.get("SLURM_CPUS_ON_NODE") or env.get("NCPUS") or ""}
        return {**{name: text for name, text in share.items() if text.isdigit() and int(text)}, **self._ray["provides"]}

    def _is_up(self) -> bool:
        return self._raylet is not None and listens(*self._raylet)

    def _clear_for_restart(self) -> None:
        """Ends what is left of Ray, and nothing else of the job."""
        self._context.family.end(0, self._watch.pause, [*self._of_setup, *self._context.helpers()])


def listens(address: str, port: int) -> bool:
    """Whether something listens on this port. The kernel answers, so this works for a busy process or a container."""
    try:
        socket.create_connection((address, port), timeout=2).close()
    except ConnectionRefusedError:
        return False
    except OSError:
        pass
    return True
