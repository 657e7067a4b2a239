"""What Slurm and PBS have in common: a login node, a shared file system, and a queue that must be polled sparingly."""

import abc
import os
import re
import shlex
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, ClassVar

import msgspec
from msgspec.structs import replace

from farcast.data.meter import Meter
from farcast.model.errors import FarcastError, InputError, NotYetError
from farcast.model.events import Notice
from farcast.model.job import Input, Job, is_url
from farcast.model.launch import Cluster, Launch, NodeReport, RankPlacement, Target
from farcast.model.resources import Machine
from farcast.model.status import Finding
from farcast.model.submission import Submission
from farcast.model.transfers import remote_transfers
from farcast.model.units import format_duration
from farcast.schedulers import fitting
from farcast.schedulers.base import Scheduler, SchedulerContext, TrialWorkerRequest
from farcast.schedulers.batch import script, sites
from farcast.schedulers.batch.script import BatchRequest
from farcast.schedulers.batch.settings import BatchSettings, merged
from farcast.schedulers.capabilities import WithOrdering, WithQueue, WithSharedWorkspace
from farcast.schedulers.handover import Probe, probe, send_snapshots
from farcast.schedulers.ordering import order_of
from farcast.schedulers.renamed import accepts_released_keywords
from farcast.schedulers.specs import spec_of
from farcast.transport.channel import Route
from farcast.transport.login_node import LoginClient, NoAnswerError, RejectedError
from farcast.transport.parallel import Task

if TYPE_CHECKING:
    from farcast.model.mandate import Credentials
    from farcast.model.usage import TargetUsage
    from farcast.runner.protocol.batch import Request, Submitted

_USUAL_WORKERS = 32
"""The default number of trial workers. It is below the limits that sites put on one user's queued jobs."""
_DEPENDS = r"(?m)^#(SBATCH.* (-d|--dependency)|PBS.*\bdepend=)"
_USUAL_GPUS = 8
"""The GPUs that a node is assumed to have, for a job that gives only a total."""


class BatchScheduler(WithOrdering, WithQueue, WithSharedWorkspace, Scheduler):
    honours = frozenset(
        {"login", "idle_timeout", "on_idle", "resources.gpus", "resources.cpus", "resources.memory"}
        | {"resources.any_of", "resources.ordered", "results_dir"}
    )
    system: ClassVar[str]
    title: ClassVar[str]
    remedies: ClassVar[tuple[tuple[str, str], ...]]
    """Patterns for the text of a rejection, each with the setting to change. The first match counts."""
    own_variables: ClassVar[tuple[str, ...]] = ()
    """The variables that a job file imitates for other targets, and that this batch system really sets."""
    settings: BatchSettings

    @accepts_released_keywords
    def __init__(self, target: Target, context: SchedulerContext) -> None:
        super().__init__(target, context)
        self.settings = msgspec.convert(target.settings, self.Settings)  # type: ignore[assignment]
        self._probed: Probe | None = None

    @classmethod
    def bind(cls, target: Target, job: Job | None) -> Target:
        return sites.bind(target, job)

    @classmethod
    def updated(cls, stored: Target, configured: Target) -> Target:
        """A target that `bind` completed stays as it is, because the configuration lacks what the job added."""
        user, _, host = str(stored.settings.get("host")).rpartition("@")
        is_bound = configured.settings.get("site") or (user and host == configured.settings.get("host"))
        return stored if is_bound else configured

    @abc.abstractmethod
    def _batch_request(
        self, job: Job, nodes: int, machine: Machine, cluster: str | None, *, connected: bool
    ) -> BatchRequest:
        """Renders the job for one kind of machine. It asks the site only if `connected`."""

    def _is_by_hand(self, job: Job) -> bool:
        return False

    def _variables(self, job: Job) -> tuple[dict[str, str], list[str]]:
        """Returns the variables that the job's scripts get on this system only, and those that they must not get."""
        return {}, []

    def _wants_launcher(self, job: Job) -> bool:
        """Whether even a job of one node has to be started through the launcher."""
        return False

    def route(self, host: str) -> Route:
        settings, context = self.settings, self.scheduler_context
        if not (hosts := self.ssh_hosts()):
            return context.local_route(settings.root or os.path.join(context.home, "node"), self.target.name)
        from farcast.transport.single_session import SingleSessionRoute
        from farcast.transport.ssh import SshRoute

        (host, config), root = hosts[0], settings.root or "~/.farcast/node"
        kind = SshRoute if settings.multiplexing else SingleSessionRoute
        return context.ssh_route(host, root, config, lambda config: kind(host, root, config, settings.python))

    def ssh_hosts(self) -> list[tuple[str, str | None]]:
        host, config = self.settings.host, self.settings.ssh_config
        is_here = host in (None, "localhost")
        return [] if is_here else [(str(host), config and self.scheduler_context.configured_path(config))]

    def export_credentials(self) -> "Credentials":
        """A site that allows no shared connections asks for a token at each login, which only the user can type."""
        from farcast.model.mandate import Credentials

        return Credentials(is_local=not (self.ssh_hosts() and self.settings.multiplexing))

    def render(self, job: Job, cluster: Cluster) -> str:
        batch_request = self._choose(job, None if cluster.implicit else cluster.name, connected=False)
        self._warn(batch_request.warnings)
        return batch_request.script

    def place(
        self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]
    ) -> tuple[RankPlacement, ...]:
        batch_request = self._choose(job, None if cluster.implicit else cluster.name, connected=True)
        self._probed = probe(self.scheduler_context, self.route(""), snapshots)
        self._login().warm_up()
        self._warn(batch_request.warnings)
        return (RankPlacement(host=self.target.name, gpus=batch_request.gpus),) * batch_request.nodes

    @accepts_released_keywords
    def place_trial_workers(
        self, job: Job, cluster: Cluster, request: TrialWorkerRequest
    ) -> list[tuple[RankPlacement, ...]]:
        if cluster.implicit:
            return [request.placements] * request.count(_USUAL_WORKERS)
        if (request.wanted or 1) > 1:
            self._warn([f"the trials run one at a time: the allocation of `{cluster.name}` runs one job at a time."])
        return [request.placements]

    def start(self, launch: Launch, submission: Submission, secrets: dict[str, str]) -> Launch:
        return self._submit([launch], [submission], secrets)[0]

    def can_wait_for(self, launch: Launch, job: Job, cluster: Cluster) -> bool:
        """A held allocation can wait only for its own jobs. A job's own dependencies must not be replaced."""
        if launch.handle is None or self._is_by_hand(job):
            return False
        if launch.named or not cluster.implicit:
            return launch.cluster == cluster.name
        return not re.search(_DEPENDS, self._choose(job, None, connected=False).script)

    def start_together(
        self, launches: Sequence[Launch], submissions: Sequence[Submission], secrets: dict[str, str]
    ) -> list[Launch] | None:
        return self._submit(launches, submissions, secrets)

    def _submit(
        self, launches: Sequence[Launch], submissions: Sequence[Submission], secrets: dict[str, str]
    ) -> list[Launch]:
        """Submits one launch, or the trial workers of one queue as a job array."""
        launch, submission = launches[0], submissions[0]
        job, probed, self._probed = submission.job, self._probed, None
        asked = script.for_worker(job, self.settings) if submission.trial_worker else job
        batch_request = self._choose(asked, launch.cluster if launch.named else None, connected=False)
        node_env = {name: value for name, value in job.node_env.items() if name not in self.own_variables}
        own_env, unset = self._variables(job)
        node_env = own_env | node_env
        inputs = {
            path: replace(given, mode="copy") if self._is_copied(given) else given for path, given in job.inputs.items()
        }
        adapted = replace(job, node_env=node_env, inputs=inputs)
        if job.image and job.results_dir and job.results_dir.startswith("/"):
            adapted = replace(adapted, image=replace(job.image, mounts=(job.results_dir, *job.image.mounts)))
        engine = self.target.settings.get("engine", "auto")
        engine, offline = self.system if engine == "auto" else engine, not self.settings.internet
        specs = {
            one.folder(rank): spec_of(
                one,
                replace(own, job=adapted),
                rank,
                self.settings.peers(one.token, ()),
                leasing=False,
                engine=engine,
                offline=offline,
            )
            for one, own in zip(launches, submissions, strict=True)
            for rank in range(len(one.placements))
        }
        for spec in specs.values():
            spec["unset"] += unset
            if submission.step:
                spec["order"] = order_of(submission.step, spec["peers"], launch.placements[0])
        with Meter("Uploading", self.scheduler_context.listener) as meter:
            send_snapshots(self.scheduler_context, self.route(""), submission.snapshots, probed, meter)
        if remote_transfers(job):
            from farcast.schedulers.provisions import provide_rclone

            provide_rclone(self.scheduler_context, self.route(""), job, secrets)
        if submission.environment and submission.environment.needs_index:
            from farcast.schedulers.environments import provide_environment

            login = script.module_commands(merged(getattr(job, self.system), self.settings))
            provide_environment(self.scheduler_context, self.route(""), list(specs.values()), secrets, login)
        is_fetching = offline and (job.image or specs[launch.folder(0)]["remote_inputs"])
        if is_fetching:
            self.scheduler_context.listener(Notice("The login node is fetching what the compute nodes cannot reach"))
        array = script.as_array(batch_request.script, self.system, len(launches)) if len(launches) > 1 else None
        requests = [self._request(one, job, batch_request) for one in launches]
        try:
            answer = self._login().submit(
                is_fetching=bool(is_fetching), requests=requests, array=array, specs=specs, secrets=secrets
            )
        except RejectedError as error:
            raise self._refusal(str(error)) from None
        self._announce(answer)
        return [replace(one, submitted=True, handle=answer["handle"], by_hand=not answer["handle"]) for one in launches]

    def observe(self, launches: Sequence[Launch], *, seconds: float | None, may_prompt: bool) -> list[list[NodeReport]]:
        folders = [_folders(launch) for launch in launches]
        asking = Task(lambda: self._login(may_prompt=may_prompt).status(launches=folders, seconds=seconds))
        answer = asking.outcome(None if seconds is None else time.monotonic() + seconds, self.route("").name)
        if isinstance(answer, FarcastError):
            return [[NodeReport(unreachable=str(answer))] * len(names) for names in folders]
        return [
            [NodeReport(answer["events"][name], waiting=answer["waiting"].get(names[0])) for name in names]
            for names in folders
        ]

    def cancel(self, launch: Launch, *, may_prompt: bool = True) -> None:
        self._login(may_prompt=may_prompt).cancel(folders=_folders(launch))

    def delete_cluster(self, cluster: Cluster) -> None:
        self._login().release(cluster=cluster.name, home=self.scheduler_context.identity())
        super().delete_cluster(cluster)

    def shell(self, launch: Launch, rank: int, script: str, *, terminal: bool) -> list[str]:
        words = self._login().enter(folder=launch.folder(0), rank=rank, script=script, terminal=terminal)
        if words is None:
            self.scheduler_context.listener(Notice("It holds no nodes now, so this is the login node."))
        return self.route("").shell(f"exec {shlex.join(words)}" if words else script, terminal=terminal)

    def node_route(self, launch: Launch, rank: int) -> Route:
        from farcast.transport.entered import EnteredRoute

        def enter(script: str, terminal: bool) -> str:
            words = self._login().enter(folder=launch.folder(0), rank=rank, script=script, terminal=terminal)
            if words is None:
                raise NotYetError("it holds no nodes now", time.sleep)
            # `srun` would otherwise hold output back until a line ends.
            return f"exec env SLURM_UNBUFFEREDIO=1 {shlex.join(words)}"

        return EnteredRoute(launch.node_name(rank), self.route(""), self.settings.python, enter)

    def places_of_jobs(self) -> list[tuple[Target, str]]:
        return [(self.target, self.target.name)]

    def usage(self) -> "TargetUsage":
        from farcast.schedulers.occupancy import of_site

        return of_site(self.target.name, self._login().load(system=self.system))

    def diagnose(self) -> list[Finding]:
        from farcast.schedulers.checkup import findings

        name = self.target.name
        machine = self.scheduler_context.agent(self.route("")).examine()
        machine["kills_on_logout"] = False  # The batch system starts the runners, not a login.
        found = findings(f"{name}: login node", machine)
        try:
            answer = self._login().examine(system=self.system)
        except NoAnswerError as error:
            return [*found, Finding(name, "error", error.reason)]
        found.append(Finding(name, "ok", answer["summary"]))
        if answer["local"]:
            local = f"{answer['root']} is on a disk of the login node. Set `root` to a folder that all nodes share."
            found.append(Finding(name, "warning", local))
        return found

    def _login(self, *, may_prompt: bool = True) -> LoginClient:
        return LoginClient(self.scheduler_context.sessions, self.route(""), self.target.name, may_prompt=may_prompt)

    def _choose(self, job: Job, cluster: str | None, *, connected: bool) -> BatchRequest:
        """Renders the job for the first of its kinds of machine that the site has."""
        most = sites.SITES[site].gpus if (site := self.target.settings.get("site")) else _USUAL_GPUS
        # Shapes with more GPUs than a node is likely to have come last.
        shapes = sorted(fitting.shapes(job, 4096), key=lambda shape: script.gpu_count(shape[1]) > most)
        refusals = []
        for nodes, machine in shapes:
            try:
                if site:
                    sites.check(site, self.target, job, machine)
                batch_request = self._batch_request(job, nodes, machine, cluster, connected=connected)
                return replace(
                    batch_request, warnings=(*batch_request.warnings, *self._ignored_settings(job, machine, cluster))
                )
            except InputError as error:
                refusals.append(error)
                connected = False
        raise refusals[0]

    def _ignored_settings(self, job: Job, machine: Machine, cluster: str | None) -> list[str]:
        found = fitting.unsupported_gpu_warnings(self.title, machine.gpus)
        if not cluster and (job.idle_timeout is not None or job.on_idle != "down"):
            found.append("`idle_timeout` and `on_idle` have no effect without `-c NAME`, which holds the nodes.")
        live = [path for path, given in job.inputs.items() if self._is_copied(given)]
        live += [path for path, given in job.outputs.items() if is_url(given.to) and (given.every or given.restore)]
        if live and not self.settings.internet:
            found.append(
                f"{', '.join(live)} will be copied once, through the login node. If the compute nodes can reach "
                "buckets, give the target `internet: true`."
            )
        return found

    def _is_copied(self, given: Input) -> bool:
        """Whether a streamed input has to be copied, because a mount needs the network for as long as the job runs."""
        if self.settings.internet or given.mode != "stream" or not is_url(given.source):
            return False
        if given.writable:
            raise InputError(
                f"{given.source} is mounted for writing, which compute nodes without internet cannot do. "
                f"Make it an output, or give {self.target.name} `internet: true`."
            )
        return True

    def _request(self, launch: Launch, job: Job, batch_request: BatchRequest) -> "Request":
        idle = self.settings.idle_timeout if job.idle_timeout is None else job.idle_timeout
        return {
            "system": self.system,
            "script": batch_request.script,
            "folders": _folders(launch),
            "cluster": launch.cluster if launch.named else None,
            "home": self.scheduler_context.identity(),
            "idle": None if job.on_idle == "keep" else idle,
            "shape": batch_request.shape,
            "gpus": batch_request.gpus,
            "seconds": batch_request.seconds,
            "timeout": job.timeout,
            "by_hand": self._is_by_hand(job),
            "always_launch": self._wants_launcher(job),
            "secrets": list(job.secrets),
        }

    def _refusal(self, words: str) -> InputError:
        name = self.target.name
        found = (setting for pattern, setting in self.remedies if re.search(pattern, words, re.IGNORECASE))
        setting = next(found, f"the job's `{self.system}` section or the target")
        return InputError(
            f"{self.title} on {name} refused the job:\n{words}\n"
            f"Change {setting}. `farcast render --on {name}` prints the script."
        )

    def _announce(self, answer: "Submitted") -> None:
        name, tell = self.target.name, self.scheduler_context.listener
        if answer["handle"] is None:
            tell(Notice(f"Nothing was submitted. To do that, on {name}: {answer['command']}"))
        elif answer["left"] is None:
            tell(Notice(f"{self.title} job {answer['handle']}"))
        else:
            tell(Notice(f"In {self.title} job {answer['handle']}, which has {format_duration(answer['left'])} left"))

    def _warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            self.scheduler_context.listener(Notice(warning, warning=True))


def _folders(launch: Launch) -> list[str]:
    return [launch.folder(rank) for rank in range(len(launch.placements))]
