"""Machines with no scheduler of their own: this one, and SSH hosts. The runners queue and lease by themselves."""

import abc
import functools
import os
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from farcast.model.errors import FarcastError, InputError
from farcast.model.events import Notice
from farcast.model.fields import Line
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch, RankPlacement, Target
from farcast.model.status import Finding
from farcast.model.submission import Submission
from farcast.model.transfers import remote_transfers
from farcast.schedulers import fitting, pool
from farcast.schedulers.base import Scheduler, SchedulerContext, TrialWorkerRequest
from farcast.schedulers.capabilities import WithMixedMachines, WithOrdering, WithTransientNodes
from farcast.schedulers.handover import Probe, probe, share_snapshots, submit_to_agents, warm_up
from farcast.schedulers.renamed import accepts_released_keywords
from farcast.schedulers.settings import HostSettings, SshAddress
from farcast.schedulers.specs import spec_of
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route, allow_channels
from farcast.transport.parallel import Task, try_each

if TYPE_CHECKING:
    from farcast.model.mandate import Credentials
    from farcast.model.usage import TargetUsage
    from farcast.runner.protocol.requests import WarmUp

_STRAGGLERS = 1.0
"""Seconds to wait for the rest of a pool once enough idle hosts have answered."""
_MOST_LOCAL_NODES = 64
"""Each takes a workspace, two runner processes and several open files."""
_WORKER_TIMEOUT = 10
"""Seconds after which a sweep does without a host."""


class Host(Struct, frozen=True, kw_only=True):
    host: SshAddress
    address: Line | None = None

    short_form: ClassVar[str] = "host"


class SshSettings(HostSettings, frozen=True, kw_only=True):
    hosts: Annotated[tuple[Host, ...], Meta(min_length=1)]
    ssh_config: Line | None = None
    python: Line | None = None


class HostsScheduler(WithMixedMachines, WithOrdering, Scheduler):
    honours = frozenset(
        {"priority", "resources.gpus", "resources.cpus", "resources.memory", "resources.disk", "resources.arch"}
        | {"resources.any_of", "resources.ordered"}
    )
    cluster_is_free = True
    settings: HostSettings

    @accepts_released_keywords
    def __init__(self, target: Target, context: SchedulerContext) -> None:
        super().__init__(target, context)
        self._fresh: dict[str, Probe] = {}

    @classmethod
    def only_route(cls, target: Target, context: SchedulerContext) -> Route | None:
        scheduler = cls(target, context)
        return scheduler.route(scheduler.hosts[0]) if len(scheduler.hosts) == 1 else None

    @property
    @abc.abstractmethod
    def hosts(self) -> list[str]: ...

    @property
    def sharing_ports(self) -> Sequence[int] | None:
        return self.settings.sharing_ports

    def share_files(self, launches: Sequence[Launch], submission: Submission) -> None:
        placements = [placement for launch in launches for placement in launch.placements]
        self._fresh = share_snapshots(self, placements, submission.snapshots, self._fresh)

    def start(self, launch: Launch, submission: Submission, secrets: dict[str, str]) -> Launch:
        routes, sessions = self.ranks_by_route(launch), self.scheduler_context.sessions
        peers, engine = self.settings.peers(launch.token, launch.placements[0].addresses), self.settings.engine
        rented = isinstance(self, WithTransientNodes)
        specs = [
            spec_of(launch, submission, rank, peers, leasing=True, engine=engine, rented=rented)
            for rank in range(len(launch.placements))
        ]
        probes = {
            placement.host: self._fresh.pop(placement.host)
            for placement in launch.placements
            if placement.host in self._fresh
        }
        if step := submission.step:
            from farcast.schedulers import ordering

            for spec, placement in zip(specs, launch.placements, strict=True):
                spec["order"] = ordering.order_of(step, self.settings.peers(step.token, placement.addresses), placement)
        submit_to_agents(self, launch, submission, specs, secrets, probes)
        if step and step.needs:  # Its nodes may be told to start at different times, so none is `confirmed`.
            ordering.subscribe_to_needs(self, submission, specs)
            return replace(launch, submitted=True)
        for route, ranks in routes.items() if len(launch.placements) > 1 else ():
            with sessions.borrow(route) as session:
                for rank in ranks:
                    AgentSession(session).confirm(folder=launch.folder(rank))
        return replace(launch, submitted=True)

    def can_wait_for(self, launch: Launch, job: Job, cluster: Cluster) -> bool:
        return not isinstance(self, WithTransientNodes)

    def is_stranded(self, launch: Launch, submission: Submission) -> bool:
        from farcast.schedulers import ordering

        return ordering.is_stranded(self, launch, submission)

    @accepts_released_keywords
    def place_trial_workers(
        self, job: Job, cluster: Cluster, request: TrialWorkerRequest
    ) -> list[tuple[RankPlacement, ...]]:
        from farcast.schedulers.trial_workers import spread

        own = [host for host in cluster.hosts if host in self.hosts] if not cluster.implicit else []
        hosts = [host for host in own or self.hosts if host not in self._fresh]
        answers = try_each(lambda host: self._probe(host, job, request.snapshots), hosts, _WORKER_TIMEOUT)
        self._fresh |= {host: answer for host, answer in answers.items() if not isinstance(answer, FarcastError)}
        found = spread(job, self._fresh, self.hosts, request.wanted, request.most) or [request.placements]
        self._fresh = {placement.host: self._fresh[placement.host] for worker in found for placement in worker}
        return [self._addressed(worker) for worker in found]

    def diagnose(self) -> list[Finding]:
        from farcast.schedulers.checkup import findings

        answers = try_each(lambda host: self.scheduler_context.agent(self.route(host)).examine(), self.hosts)
        subject = "{target}" if self.hosts == [self.target.name] else "{target}: {host}"
        return [
            finding
            for host, answer in answers.items()
            for finding in findings(subject.format(target=self.target.name, host=host), answer)
        ]

    def places_of_jobs(self) -> list[tuple[Target, str]]:
        return [(self.target, host) for host in self.hosts]

    def usage(self) -> "TargetUsage":
        from farcast.schedulers import occupancy

        loads = try_each(lambda host: self.scheduler_context.agent(self.route(host)).load(), self.hosts)
        return occupancy.of_queues(self.target.name, loads)

    def _addressed(self, placements: tuple[RankPlacement, ...]) -> tuple[RankPlacement, ...]:
        return placements

    def _probe(self, host: str, job: Job, snapshots: Sequence[str], cluster: Cluster | None = None) -> Probe:
        then: WarmUp | None = None
        if cluster and len(self.hosts) == 1:
            then = {"environment": job.has_environment, "cluster": cluster.name}
        answer = probe(self.scheduler_context, self.route(host), snapshots, then)
        if job.image or remote_transfers(job):
            from farcast.schedulers.provisions import require_abilities

            require_abilities(self.scheduler_context, self.route(host), job, self.settings.engine)
        if job.shell[0] == "bash" and not job.image and not answer["facts"]["bash"]:
            raise InputError(f"{host} has no `bash` on its PATH. Install it there, or give the job another `shell`.")
        return answer

    def _take(
        self, job: Job, cluster: Cluster, placements: tuple[RankPlacement, ...], probes: dict[str, Probe]
    ) -> tuple[RankPlacement, ...]:
        """Keeps the probes for `start`, and lets the agents get ready meanwhile."""
        tell = self.scheduler_context.listener
        hosts = list(dict.fromkeys(placement.host for placement in placements))
        for host in hosts:
            self._fresh[host] = probes[host]
            if len(self.hosts) > 1:
                warm_up(self.scheduler_context, self.route(host), environment=job.has_environment, cluster=cluster.name)
            if (free := probes[host]["facts"]["disk_free"]) < (job.resources.disk or 0):
                tell(
                    Notice(f"the job asks for {job.resources.disk:g} GB of disk, and {host} has {free:.0f} free.", True)
                )
        if (
            probes[hosts[0]]["facts"]["gpus"]
            and not any(placement.gpus for placement in placements)
            and job.resources.gpus is None
        ):
            tell(Notice(f"the job asks for no GPU, so it sees none of {hosts[0]}'s. `resources.gpus=1` leases one."))
        return placements


class LocalScheduler(HostsScheduler):
    Settings = HostSettings
    is_one_machine = True

    @accepts_released_keywords
    def __init__(self, target: Target, context: SchedulerContext) -> None:
        super().__init__(target, context)
        self.settings = msgspec.convert(target.settings, HostSettings)

    @property
    def hosts(self) -> list[str]:
        return ["local"]

    def route(self, host: str) -> Route:
        context = self.scheduler_context
        return context.local_route(self.settings.root or os.path.join(context.home, "node"), "local")

    def export_credentials(self) -> "Credentials":
        from farcast.model.mandate import Credentials

        return Credentials(is_local=True)

    def place(
        self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]
    ) -> tuple[RankPlacement, ...]:
        if job.nodes > _MOST_LOCAL_NODES:
            raise InputError(
                f"this job can never run on {self.target.name}. It needs {job.nodes:,} nodes, and one machine plays at "
                f"most {_MOST_LOCAL_NODES}. Set `nodes` to fewer, or choose another target with `--on`."
            )
        probes = {"local": self._probe("local", job, snapshots, cluster)}
        if pool.is_mixed(job):
            from farcast.schedulers.mixed import on_one_host

            if placements := on_one_host(job, "local", probes["local"]):
                return self._take(job, cluster, placements, probes)
        for nodes, machine in () if pool.is_mixed(job) else fitting.shapes(job, 1):
            if placement := fitting.placement_on("local", probes["local"]["facts"], machine, nodes):
                # Several nodes here are for debugging: they share the CPUs and memory that one asks for.
                first = replace(placement, addresses=("127.0.0.1",))
                return self._take(job, cluster, (first, *[replace(first, cpus=0, memory=0)] * (nodes - 1)), probes)
        raise pool.refusal(self.target.name, job, probes, {}, 1)


class SshScheduler(HostsScheduler):
    Settings = SshSettings
    has_host_pool = True
    settings: SshSettings

    @accepts_released_keywords
    def __init__(self, target: Target, context: SchedulerContext) -> None:
        super().__init__(target, context)
        self.settings = msgspec.convert(target.settings, SshSettings)
        config = self.settings.ssh_config
        self._config = config and context.configured_path(config)
        if len(self.settings.hosts) > 1:
            allow_channels(len(self.settings.hosts))

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host.host for host in self.settings.hosts))

    def route(self, host: str) -> Route:
        from farcast.transport.ssh import SshRoute

        root = self.settings.root or "~/.farcast/node"
        make = functools.partial(SshRoute, host, root, python=self.settings.python, alone=len(self.settings.hosts) == 1)
        return self.scheduler_context.ssh_route(host, root, self._config, make)

    def export_credentials(self) -> "Credentials":
        from farcast.model.mandate import Credentials

        return Credentials()

    def ssh_hosts(self) -> list[tuple[str, str | None]]:
        return [(host, self._config) for host in self.hosts]

    def place(
        self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]
    ) -> tuple[RankPlacement, ...]:
        if job.nodes > len(self.hosts):
            raise InputError(
                f"this job can never run on {self.target.name}. It needs {job.nodes} nodes, and {self.target.name} has "
                f"{len(self.hosts)}: {', '.join(self.hosts)}. Set `nodes={len(self.hosts)}`, or add hosts."
            )
        warm = [host for host in cluster.hosts if host in self.hosts]
        # A named cluster stays on its hosts if they can run the job. An implicit one only starts its search there.
        pinned = not cluster.implicit and len(warm) >= job.nodes
        first = warm if pinned else warm[: job.nodes] if len(warm) >= job.nodes else self.hosts
        first = [host for host in first if host not in avoid]
        probes: dict[str, Probe] = {}
        failures: dict[str, FarcastError] = {}
        self._ask(first, job, cluster, snapshots, avoid, probes, failures)
        placements = pool.choose(job, probes, self.hosts, warm, avoid)
        decided = (
            (placements is not None or bool(failures and not avoid))
            if pinned
            else pool.is_idle(placements, probes, avoid)
        )
        if not decided:
            self._ask(
                [host for host in self.hosts if host not in first], job, cluster, snapshots, avoid, probes, failures
            )
            placements = pool.choose(job, probes, self.hosts, warm, avoid)
        if placements is None:
            raise pool.refusal(self.target.name, job, probes, failures, len(self.hosts))
        for failure in failures.values():
            self.scheduler_context.listener(Notice(f"{str(failure).rstrip('.')}. Using other hosts.", True))
        return self._take(job, cluster, self._addressed(placements), probes)

    def _addressed(self, placements: tuple[RankPlacement, ...]) -> tuple[RankPlacement, ...]:
        given = {host.host: (host.address,) for host in self.settings.hosts if host.address}
        return tuple(
            replace(placement, addresses=given.get(placement.host, placement.addresses)) for placement in placements
        )

    def _ask(
        self,
        hosts: Sequence[str],
        job: Job,
        cluster: Cluster,
        snapshots: Sequence[str],
        avoid: Collection[str],
        probes: dict[str, Probe],
        failures: dict[str, FarcastError],
    ) -> None:
        """Adds these hosts' answers. A host that is down takes long to say so, and is not awaited without need."""
        tasks = {host: Task(functools.partial(self._probe, host, job, snapshots, cluster)) for host in hosts}
        while tasks:
            deadline = time.monotonic() + _STRAGGLERS
            for host, task in list(tasks.items()):
                task.outcome(deadline)
                if task.done:
                    answer = tasks.pop(host).outcome()
                    if isinstance(answer, FarcastError):
                        failures[host] = answer
                    else:
                        probes[host] = answer
            chosen = pool.choose(job, probes, self.hosts, (), avoid)
            if pool.is_idle(chosen, probes, avoid) or (chosen and set(tasks) <= set(avoid)):
                return
