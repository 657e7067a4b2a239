"""The first node: starts Ray's head, waits for the workers, and runs the job's scripts."""

from __future__ import annotations

import threading

from farcast.runner.gang import links
from farcast.runner.protocol import ray as protocol
from farcast.runner.protocol.outcomes import of_script, outcome
from farcast.runner.ray import scaling
from farcast.runner.ray.control import RayControl
from farcast.runner.ray.membership import Membership
from farcast.runner.ray.node import RayNode, listens
from farcast.runner.resources.machine import addresses
from farcast.runner.shared.files import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Script, Spec
    from farcast.runner.ray.node import NodeContext
    from farcast.runner.storage.root import JobFolder

_POLL_INTERVAL = 0.5
_CLIENT_SERVER_TIMEOUT = 120


class Head(RayNode):
    def __init__(self, folder: JobFolder, spec: Spec, attempt: int, context: NodeContext) -> None:
        super().__init__(folder, spec, attempt, context)
        alone, expects_others = len(spec["hosts"]) == 1, bool(self._ray["apart"] or self._ray["scaling"])
        self._address = spec["peers"]["leader"][0] if alone and expects_others else context.watch.gang.address
        self._membership = Membership(spec, attempt, self._address, context.watch, context.record)
        self._control: RayControl | None = None
        self._gcs: int | None = None
        self._over = threading.Event()
        if expects_others or not alone:
            links.connect(self._membership, self._membership_peers())
        for group in self._ray["apart"]:
            self._membership.request_worker(group)
        threading.Thread(target=self._monitor, daemon=True).start()

    def work(self, env: dict[str, str]) -> None:
        ray, watch = self._ray, self._watch
        gcs, dashboard, client, control = self._ports(4)
        env = self._variables(env, (self._address, gcs))
        if ray["scaling"] or ray["driver"] == "client":
            key = protocol.control_key(self._spec["peers"]["token"])
            self._control = RayControl(
                control, key, self._membership, self._context, for_driver=ray["driver"] == "client"
            )
        with watch.own_limit("the wait for Ray's nodes", ray["wait_timeout"]):
            self._start_head(env, gcs, dashboard, client, control)
            watch.until(lambda: 1 + self._membership.count_up() >= ray["wait_for"])
        self._membership.ready = True
        watch.gang.tolerates_lost_nodes = ray["elastic"]
        env["FARCAST_RAY_DASHBOARD"] = f"http://127.0.0.1:{dashboard}"
        for script in self._spec["scripts"]:
            with watch.own_limit(script["phase"], script["timeout"]):
                if script["phase"] == "run" and ray["driver"] == "client":
                    self._await_driver(script, control, client)
                else:
                    self._context.scripts.run(script, env)

    def _start_head(self, env: dict[str, str], gcs: int, dashboard: int, client: int, control: int) -> None:
        options = ["--head", f"--port={gcs}", f"--dashboard-port={dashboard}"]
        files, temporary = {}, self._temporary(env)
        if self._ray["driver"] == "client":  # A Ray without its extras refuses the option.
            options.append(f"--ray-client-server-port={client}")
            # That server forks for each client, and gRPC's handlers for a fork now and then abort the child.
            env = {"GRPC_ENABLE_FORK_SUPPORT": "0", **env}
        if plan := self._ray["scaling"]:
            files = scaling.files(plan, control, self._provides(env))
            options.append(f"--autoscaling-config={temporary}/{scaling.CONFIG}")
            env = {**env, **scaling.variables(env, temporary, self._spec["peers"]["token"])}
        self._context.record.event("phase", phase="ray")
        self._start(env, self._address, options, files)
        self._gcs = gcs
        folders = {"temporary": temporary, "workspace": env["FARCAST_WORKSPACE"]}
        self._membership.open({"address": self._address, "port": gcs, **folders})
        lacking = self._ray["wait_for"] - 1 - len(self._membership.members())
        room = [number for number, group in enumerate(plan["groups"] if plan else ()) for _ in range(group["most"])]
        for group in room[: max(0, lacking)]:  # No task would ask for them before the script has begun.
            self._membership.request_worker(group, scaled=True)

    def _await_driver(self, script: Script, control: int, client: int) -> None:
        driver, watch = self._control.driver if self._control else None, self._watch
        assert driver is not None
        watch.until(lambda: listens(self._address, client), _CLIENT_SERVER_TIMEOUT)
        if not listens(self._address, client):
            raise watch.stop(outcome("infrastructure", "Ray's client server did not start. Install `ray[client]`", 0))
        where = {"addresses": [self._address, *addresses()], "desk": control, "client": client}
        self._context.record.event("phase", phase="driver", attempt=self._attempt, **where)
        watch.until(lambda: driver.came)
        self._context.record.event("phase", phase="run")
        watch.until(lambda: driver.left)
        self._context.capture.catch_up()
        if driver.status is None:
            raise watch.stop(outcome("infrastructure", "the command that ran its script on the client went away"))
        if driver.status:
            raise watch.stop(of_script(script["phase"], driver.status, 0, memory_ran_out=False))

    def _monitor(self) -> None:
        while not self._over.wait(_POLL_INTERVAL):
            if self._gcs and not (self._is_up() and listens(self._address, self._gcs)) and not self._over.is_set():
                stopped = outcome("node_failure", "Ray's head stopped there", 0)
                self._watch.gang.fail(self._watch.outside_reason() or stopped)
                self._watch.wake()
                return
            self._membership.request_replacements()
            for number, member in self._membership.members().items():
                refusal = None if member.send else read_file(self._folder.file(protocol.refusal(self._attempt, number)))
                if refusal is not None:
                    self._membership.lost(number, refusal.decode(errors="replace"))

    def leave(self) -> None:
        self._over.set()
        if self._control:
            self._control.close(self._spec["grace"])
        self._membership.close()
