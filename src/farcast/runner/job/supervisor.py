"""Runs one job on this node from queue to outputs, with no client attached."""

from __future__ import annotations

import json
import os
import time

from farcast.runner.gang.watch import Stopped, Watch
from farcast.runner.job import relaying
from farcast.runner.job.admission import Admission
from farcast.runner.job.client_access import ClientAccess
from farcast.runner.job.finalize import cancel, close
from farcast.runner.job.resending import await_files
from farcast.runner.job.scripts import Scripts
from farcast.runner.job.variables import RankPlacement, environment
from farcast.runner.job.workspace import Workspace
from farcast.runner.protocol import IMAGE_COMMAND, LOGIN_FILE, MANDATE, MANDATE_FILE, PRIVATE, outcomes
from farcast.runner.resources.processes import family_of
from farcast.runner.resources.sampling import Sampler
from farcast.runner.shared.files import private_folder, replace_file
from farcast.runner.storage import baseline, inputs, outputs
from farcast.runner.storage.capture import Capture
from farcast.runner.storage.disks import is_node_local
from farcast.runner.storage.faults import describe
from farcast.runner.storage.record import Record
from farcast.runner.storage.root import NodeError, Purged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeVar

    from farcast.runner.buckets.transfers import BucketTransfers
    from farcast.runner.containers.base import Container
    from farcast.runner.environments.job import JobEnvironment
    from farcast.runner.job.stalling import StallWatch
    from farcast.runner.launchers.job import Launchers
    from farcast.runner.protocol.answers import OutputEntry
    from farcast.runner.protocol.spec import Outcome, Private, Script, Spec
    from farcast.runner.ray.node import RayNode
    from farcast.runner.storage.root import JobFolder

    Placed = TypeVar("Placed")

_STRAGGLERS = 0.5
"""Seconds within which a process that `setup` has left behind ends, unless it is meant to stay."""


class Supervisor:
    watch_type = Watch

    def __init__(self, folder: JobFolder, spec: Spec, secrets: dict[str, str]) -> None:
        self._folder = folder
        self._spec = spec
        self._secrets = {name: value for name, value in secrets.items() if name not in (PRIVATE, MANDATE)}
        self._mandate = secrets.get(MANDATE)
        self._private: Private = json.loads(secrets.get(PRIVATE, '{"registry": null, "notify": null, "hidden": []}'))
        self._family = family_of(folder.name, spec)
        self._watch = self.watch_type(folder, spec)
        self._record = Record(folder)
        hidden = self._hidden = [*self._secrets.values(), *self._private["hidden"]]
        if ray := spec["ray"]:
            from farcast.runner.protocol.ray import auth_token

            hidden.append(auth_token((ray["joins"]["peers"] if ray["joins"] else spec["peers"])["token"]))
        self._access = ClientAccess(folder, spec, self._record)
        self._watch.polls.append(self._access.listen_if_asked)
        terminal = self._access.terminal
        self._capture = Capture(self._record, hidden, terminal.master if terminal else None)
        self._scripts = Scripts(folder, spec, self._watch, self._record, self._capture, self._family, terminal)
        self._ray: RayNode | None = None
        self._launchers: Launchers | None = None
        self._workspace: Workspace | None = None
        self._placement: RankPlacement | None = None
        self._must_set_up = spec["force_setup"]
        self._setup_key = spec["setup_key"]
        self._staged_in = False
        self._noticed: set[str] = set()
        self._sampler: Sampler | None = None
        self._stall_watch: StallWatch | None = None
        self._container: Container | None = None
        self._environment: JobEnvironment | None = None
        self._has_layer: bool | None = None
        self._buckets: BucketTransfers | None = None
        if spec["remote_inputs"] or spec["remote_outputs"]:
            from farcast.runner.buckets import transfers

            self._buckets = transfers.BucketTransfers(folder, spec, self._private, self._watch, self._record)

    def run(self) -> None:
        relaying.to_script(self._scripts.relay)
        replace_file(self._folder.file("pid"), b"%d" % os.getpid())
        if self._mandate:
            private_folder(os.path.dirname(path := self._folder.file(MANDATE_FILE)))
            replace_file(path, self._mandate.encode())
            replace_file(self._folder.file(LOGIN_FILE), json.dumps(dict(os.environ)).encode())
        if worker := self._spec["lane"]:
            from farcast.runner.trials.worker import TrialWorker

            tools = (self._watch, self._record, self._capture, self._hidden)
            result, attempt = TrialWorker(self, self._folder, self._spec, worker, *tools).run(), self._spec["attempt"]
        else:
            result, attempt = self._run_attempts()
        self._access.close()
        if self._buckets:
            self._buckets.flush()
        if self._folder.is_gone():  # There is nowhere to say how it ended.
            return
        if (notify := self._private["notify"]) and not self._spec["rank"]:
            from farcast.runner.job import notifications

            with notifications.lock(self._folder):
                self._close(result, attempt)
                notifications.notify_ending(self._folder, self._spec, notify)
            notifications.await_client(self._folder, self._spec, notify, self._watch.pause)
        else:
            self._close(result, attempt)

    def run_round(self, number: int, attempt: int, changes: dict[str, Any]) -> tuple[Outcome, bool]:
        """Runs one attempt for a trial worker, with other scripts and variables. The gang knows it by `number`."""
        whole = self._spec
        self._spec = {**whole, **changes}  # type: ignore[typeddict-item]
        try:
            return self._attempt(number, attempt, 0)
        finally:
            self._spec = whole

    def restore_files(self) -> None:
        """For a trial worker: undoes what the last trial has done to the submitted files and the inputs."""
        assert self._workspace is not None
        folder, spec, workspace, beat = self._folder, self._spec, self._workspace, self._watch.beat
        self._from_store(lambda: inputs.restore_outside(folder, spec, beat, self._notice_once))
        if not self._from_store(lambda: inputs.place_code(folder.root, spec, workspace, beat, keeps_edits=True)):
            self._workspace.setup.forget()
        if self._buckets:
            self._buckets.restore_inputs(self._workspace.path, self._notice_once)

    def _from_store(self, place: Callable[[], Placed]) -> Placed:
        """Places files, and asks for those that a purge has taken from the node's store."""
        while True:
            try:
                return place()
            except Purged as loss:
                await_files(self._folder, self._spec, loss, self._watch, self._record)

    def _notice_once(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            self._record.notice(message)

    def upload_part(self, files: list[OutputEntry]) -> set[int]:
        return self._buckets.deliver_part(files) if self._buckets else set()

    def cancel_worker(self, folder: JobFolder) -> None:
        """Cancels another trial worker that has not started."""
        cancel(folder)

    @property
    def workspace(self) -> str:
        assert self._workspace is not None
        return self._workspace.path

    def _run_attempts(self) -> tuple[Outcome, int]:
        retry, attempt, delay = self._spec["retry"], self._spec["attempt"], 0.0
        while True:
            result, can_go_on = self._attempt(attempt, attempt, delay)
            if not (can_go_on and outcomes.is_retried(retry, result, attempt)):
                return result, attempt
            self._record.event("retrying", **result, attempt=attempt)
            attempt, delay = attempt + 1, retry["delay"]

    def _close(self, result: Outcome, attempt: int) -> None:
        release = self._workspace.lock.release if self._workspace else None
        deliver = self._buckets.deliver if self._buckets else lambda: None
        close(self._folder, self._record, result, attempt, release, deliver, self._watch.beat)

    def _attempt(self, number: int, attempt: int, delay: float) -> tuple[Outcome, bool]:
        """Returns the outcome on all nodes, and whether all could make another attempt."""
        watch = self._watch
        watch.limit = None
        watch.gang.begin(number)
        try:
            watch.until(lambda: False, delay)
            self._work(attempt)
        except Stopped:
            pass
        except (NodeError, OSError, ModuleNotFoundError) as error:
            watch.gang.fail(outcomes.outcome("infrastructure", describe(error), self._spec["rank"]))
        self._clean_up()
        return watch.conclude()

    def _clean_up(self) -> None:
        """Ends everything that an attempt has started."""
        # A job whose folder is gone counts as lost, so its next attempt and its GPUs' next user may be about to start.
        grace = 0 if self._folder.is_gone() else self._spec["grace"]
        self._access.end_shells()
        if self._sampler:
            self._sampler.stop()
        if self._stall_watch:
            self._stall_watch.stop()
            self._stall_watch = None
        if self._buckets:
            self._buckets.stop_uploading()
        if self._container:
            if self._ray:  # Ray ends with the container.
                self._ray.leave()
            self._container.stop(grace)
        if self._ray:
            self._ray.wind_down()
            self._ray = None
        if survivors := self._family.end(grace, self._watch.pause, self._helpers()):
            self._record.notice(f"could not end these processes of the job: {', '.join(map(str, sorted(survivors)))}")
        if self._launchers:
            self._launchers.close()
        self._capture.finish()
        if self._environment and self._has_layer:
            self._environment.note_versions()

    def _work(self, attempt: int) -> None:
        spec, watch = self._spec, self._watch
        placement = self._placement = self._placement or self._take_placement()
        assert self._workspace is not None
        self._record.event("started", attempt=attempt, gpus=placement.gpus, workspace=placement.workspace)
        self._sampler = Sampler(self._folder, placement.gpus)
        if spec["timeout"]:
            watch.limit = (time.monotonic() + spec["timeout"], f"it reached its timeout of {spec['timeout']:g}s")
        timeout = spec["ray"]["wait_timeout"] if spec["ray"] else None
        if spec["ray"]:
            self._ray = self._ray_node(attempt)
        what = "the wait for Ray's nodes" if timeout else "placing its files"
        with watch.own_limit(what, timeout or spec.get("furnishing_timeout")):
            self._get_ready(self._workspace)
        if self._container:
            env = self._enter_container(self._container, placement, attempt)
        else:
            env = environment(self._folder, spec, placement, attempt, self._secrets)
        if (name := spec.get("inside_image")) and any(IMAGE_COMMAND in script["text"] for script in spec["scripts"]):
            from farcast.runner.containers import registry

            env[IMAGE_COMMAND] = registry.own_command(name, self._private["registry"])
        if self._buckets:
            self._buckets.start_uploading(placement.workspace, self._container.hand_back if self._container else None)
        if spec.get("environment"):
            with watch.own_limit("building its environment", spec["setup"]["timeout"] if spec["setup"] else None):
                env = self._enter_environment(self._workspace, env)
        if spec["setup"]:
            self._step(spec["setup"], env)
        if self._environment:
            self._environment.note_versions()
        if self._ray:
            with watch.own_limit("the wait for Ray's nodes", timeout):
                watch.exchange("before ray")
            self._after_setup(env)
            self._watch_for_stalls(placement)
            self._access.allow_shells(env, self._container)
            self._ray.work(env)
            return
        env = self._with_launchers(env)
        for script in spec["scripts"]:
            watch.exchange(f"before {script['phase']}")
            self._after_setup(env)
            self._watch_for_stalls(placement)
            self._access.allow_shells(env, self._container)
            self._step(script, env)

    def _watch_for_stalls(self, placement: RankPlacement) -> None:
        if (stall := self._spec.get("stall")) and self._stall_watch is None:
            from farcast.runner.job.stalling import StallWatch

            self._stall_watch = StallWatch(self._folder, stall, self._watch, placement.gpus, self._notice_once)

    def _with_launchers(self, env: dict[str, str]) -> dict[str, str]:
        spec = self._spec
        if not spec["scripts"] or not (spec["hosts"][1:] or self._system or spec.get("starts_tasks")):
            return env
        from farcast.runner.launchers.job import Launchers

        self._launchers = Launchers(self._folder, self._spec, self._watch, self._system)
        env = self._launchers.open(env, self._family, self._scripts.start_task)
        self._capture.copy_to(self._launchers.log_files(env))
        return env

    @property
    def _system(self) -> str | None:
        """The batch system whose allocation this node is in."""
        return None

    def _enter_environment(self, workspace: Workspace, env: dict[str, str]) -> dict[str, str]:
        """Returns the scripts' variables. Every node gets the first one's versions."""
        python = self._open_environment(workspace, env)
        built = python.build(self._announce_environment)
        if len(self._spec["hosts"]) > 1:
            python.build(self._announce_environment, self._watch.exchange("versions", built)[0])
        self._install_environment(workspace, has_layer=built is not None)
        return python.variables(env, has_layer=built is not None)

    def _build_ahead(self) -> bool:
        """Builds the shared environment while the inputs are copied, if it can. Returns whether that was announced."""
        spec, placement, announced = self._spec, self._placement, []
        if not spec.get("environment") or self._container or self._system:
            return False
        from farcast.runner.environments.job import may_read_inputs

        if may_read_inputs(spec):
            return False
        assert placement is not None
        assert self._workspace is not None

        def announce() -> None:
            announced.append(True)
            self._announce_environment()

        env = environment(self._folder, spec, placement, spec["attempt"], self._secrets)
        with self._watch.own_limit("building its environment", spec["setup"]["timeout"] if spec["setup"] else None):
            self._open_environment(self._workspace, env).build(announce)
        return bool(announced)

    def _open_environment(self, workspace: Workspace, env: dict[str, str]) -> JobEnvironment:
        from farcast.runner.environments.job import JobEnvironment

        if self._environment is None:
            container = (self._container.identity, self._container.build_command) if self._container else None
            tools = (self._watch.check, self._capture.say, self._record.notice, container)
            self._environment = JobEnvironment(self._folder, self._spec, workspace.path, env, self._private, *tools)
        return self._environment

    def _announce_environment(self) -> None:
        self._record.event("phase", phase="environment")

    def _install_environment(self, workspace: Workspace, *, has_layer: bool) -> None:
        if self._has_layer is None:  # Later attempts keep the first one's layer.
            if self._environment and self._environment.install(afresh=self._spec["force_setup"]):
                workspace.setup.forget()
                self._must_set_up = True
            if self._container:
                self._container.open_folders()
        self._has_layer = has_layer

    def _after_setup(self, env: dict[str, str]) -> None:
        """Is called when every node is ready for the next script."""

    def _ray_node(self, attempt: int) -> RayNode:
        from farcast.runner.ray import head, node, worker

        assert self._spec["ray"] is not None
        context = node.NodeContext(self._watch, self._record, self._capture, self._family, self._scripts, self._helpers)
        kind = worker.Worker if self._spec["rank"] or self._spec["ray"]["joins"] else head.Head
        return kind(self._folder, self._spec, attempt, context)

    def _helpers(self) -> Iterable[int]:
        return self._buckets.helpers if self._buckets else ()

    def _get_ready(self, workspace: Workspace) -> None:
        if not self._staged_in:  # Later attempts find what the earlier ones left, checkpoints included.
            self._stage_in(workspace, is_back=False)

    def _stage_in(self, workspace: Workspace, *, is_back: bool) -> None:
        """Stages the job's files and image in.

        `is_back` says that an earlier runner of this launch has filled the workspace, and the job has worked in it.
        """
        if self._spec.get("job_inputs"):
            self._add_job_inputs()
        spec, check = self._spec, self._watch.check
        if self._scripts.can_use_sudo:
            from farcast.runner.job import privileges

            privileges.open_paths(self._folder.root, spec)
        self._from_store(lambda: inputs.place_outside(self._folder, spec, self._watch, self._record.notice))
        if not is_back:
            self._from_store(lambda: self._place_code(workspace))
        if image := spec["image"]:
            from farcast.runner.containers import engines

            engine, program = engines.choose(image)
            container = engine(program, image, self._folder, workspace, check)
            self._container = self._scripts.container = container
            container.fetch(self._private["registry"], lambda: self._record.event("phase", phase="image"))
            if spec.get("environment"):
                from farcast.runner.environments.job import share_with

                share_with(container.share, self._folder, workspace.path)
            self._setup_key = spec["setup_key"] and f"{spec['setup_key']} {container.identity}"
        if self._buckets:
            self._buckets.fetch_inputs(workspace.path, only_outside=is_back, meanwhile=self._build_ahead)
        inputs.share_outputs(self._folder, spec, self._record.notice)
        baseline.note(self._folder, "start", workspace.path, spec)
        if spec.get("job_inputs") and not is_back:
            from farcast.runner.job.job_inputs import carry_over

            self._from_store(lambda: carry_over(self._folder, spec, check, self._record.notice))
        if spec["earlier"] and not is_back:
            from farcast.runner.storage.restoring import bring_back

            bring_back(self._folder.root.job(spec["earlier"]), self._folder)
        if self._buckets:
            self._buckets.prepare(workspace.path, for_docker=bool(self._container and self._container.runs_as_daemon))
        self._staged_in = True

    def _add_job_inputs(self) -> None:
        from farcast.runner.job import job_inputs

        found = self._from_store(lambda: job_inputs.as_inputs(self._folder, self._spec))
        if self._spec["rank"] and self._system:  # The first node fills the folders that all share.
            root = self._folder.root
            found = [one for one in found if (path := inputs.outside_path(one["path"])) and is_node_local(root, path)]
        self._spec["inputs"] += [one for one in found if one not in self._spec["inputs"]]

    def _place_code(self, workspace: Workspace) -> None:
        keeps_edits = not self._must_set_up
        if not inputs.place_code(self._folder.root, self._spec, workspace, self._watch.check, keeps_edits=keeps_edits):
            workspace.setup.forget()

    def _enter_container(self, container: Container, placement: RankPlacement, attempt: int) -> dict[str, str]:
        """Starts the container, and returns the variables of its scripts."""
        from farcast.runner.containers import engines

        assert self._workspace is not None
        if self._spec["setup"] and not (self._workspace.setup.is_done(self._setup_key) and container.has_setup()):
            self._must_set_up = True
        gpus = engines.gpus_for(self._folder.root, placement.gpus)
        container.start(gpus, afresh=self._must_set_up and bool(self._spec["setup"]))
        while container.warnings:
            self._record.notice(container.warnings.pop(0))
        env = self._variables_inside(placement, attempt)
        self._post_launch(env)
        return env

    def _variables_inside(self, placement: RankPlacement, attempt: int) -> dict[str, str]:
        from farcast.runner.containers import base

        return environment(self._folder, self._spec, placement, attempt, self._secrets, base.login_variables())

    def _post_launch(self, env: dict[str, str]) -> None:
        for command in self._spec["image"]["post_launch"] if self._spec["image"] else ():
            self._scripts.run({"phase": "post_launch", "text": command, "timeout": None}, env)

    def _take_placement(self) -> RankPlacement:
        admission = Admission(self._folder, self._spec, self._watch, self._record)
        addresses = admission.meet()
        gpus = admission.lease()
        port = admission.master_port()
        self._workspace = self._take_workspace()
        private_folder(outputs.output_dir(self._folder))
        replace_file(self._folder.file("hostfile"), "".join(f"{address}\n" for address in addresses).encode())
        return RankPlacement(addresses, port, gpus, self._workspace.path)

    def _take_workspace(self) -> Workspace:
        return Workspace.take(self._folder, self._spec)

    def _step(self, script: Script, env: dict[str, str]) -> None:
        """Runs a script if it is for this rank, and waits for the other nodes, which may need what it left running."""
        watch, phase = self._watch, script["phase"]
        with watch.own_limit(phase, script["timeout"]):
            if phase == "setup":
                self._set_up(script, env)
            elif self._spec["run_on"] == "all" or self._spec["rank"] == 0 or script.get("everywhere"):
                self._scripts.run(script, env)
            watch.exchange(f"after {phase}")

    def _set_up(self, script: Script, env: dict[str, str]) -> None:
        assert self._workspace is not None
        setup, key = self._workspace.setup, self._setup_key
        if not self._must_set_up and setup.is_done(key):
            if setup.leaves_processes:
                self._scripts.run_setup(script, env)
            return
        if key and (missing := setup.first_missing()):
            self._notice_once(f"`setup` runs again, because {missing}, which it made, is gone")
        root, check = self._folder.root, self._watch.check
        if inputs.has_edits(self._workspace):
            workspace = self._workspace
            self._from_store(lambda: inputs.place_code(root, self._spec, workspace, check, keeps_edits=False))
        setup.begin(key)
        before = self._count_processes()
        self._scripts.run_setup(script, env)
        self._watch.until(lambda: not key or self._count_processes() <= before, _STRAGGLERS)
        leaves_processes = self._count_processes() > before
        self._must_set_up = False
        if key:
            inputs.adopt_edits(root, self._spec, self._workspace)
        if self._container and key:
            self._container.keep_setup()
        is_isolated = self._container or self._has_layer
        if warning := setup.end(key, "" if is_isolated else script["text"], leaves_processes=leaves_processes):
            self._record.notice(warning)
        baseline.note(self._folder, "done", self._workspace.path, self._spec)

    def _count_processes(self) -> int:
        inside = self._container.processes() if self._container else None
        return len(self._family.everyone()) if inside is None else inside
