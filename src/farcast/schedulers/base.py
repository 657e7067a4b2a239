"""What the lifecycle asks of every scheduler.

A scheduler gets runners started and reports on them. Logs, outputs and clean-up all go through the runner's agent, for
which a scheduler only names the route.
"""

import abc
import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from farcast.data.snapshots import Snapshots
from farcast.model.errors import FarcastError, InputError
from farcast.model.events import Listener
from farcast.model.job import Job
from farcast.model.launch import Cluster, Detours, Launch, NodeReport, RankPlacement, Target
from farcast.model.status import Finding
from farcast.model.submission import Submission
from farcast.runner.shared.files import Lock, read_file, replace_file
from farcast.schedulers.capabilities import WithMixedMachines
from farcast.schedulers.renamed import accepts_released_keywords
from farcast.transport.agent import AgentClient
from farcast.transport.channel import Route
from farcast.transport.local import LocalRoute
from farcast.transport.parallel import do_each, try_each
from farcast.transport.session import Sessions

if TYPE_CHECKING:
    from farcast.model.mandate import Credentials
    from farcast.model.usage import TargetUsage
    from farcast.runner.protocol.answers import FolderSummary

ANSWER_TIMEOUT = 30
"""Seconds within which a node that is there answers a small request."""
_CANCEL_TIMEOUT = 15
_RENAMED_METHODS = (
    ("abort_placement", "forgo"),
    ("release_launch", "let_go"),
    ("delete_cluster", "release"),
    ("place_trial_workers", "place_lanes"),
    ("retry_timeout_for", "patience_for"),
)


class SchedulerContext(Struct, frozen=True):
    """What a scheduler may use of the client."""

    home: str
    sessions: Sessions
    snapshots: Snapshots
    listener: Listener
    detours: Detours | None = None

    def agent(self, route: Route, *, may_prompt: bool = True, timeout: float | None = None) -> AgentClient:
        return AgentClient(self.sessions, route, may_prompt=may_prompt, timeout=timeout)

    def configured_path(self, path: str) -> str:
        """Resolves a path from `config.yaml`, which is relative to that file."""
        return os.path.join(self.home, os.path.expanduser(path))

    def stand_in(self, path: str) -> str:
        """Returns what to read in place of a file of the client's. Only a controller has another."""
        return self.detours.paths.get(path, path) if self.detours else path

    def local_route(self, root: str, name: str) -> Route:
        return LocalRoute(root, name, self.detours.login if self.detours else None)

    def ssh_route(self, host: str, root: str, config: str | None, make: Callable[[str | None], Route]) -> Route:
        """`make` is given the SSH configuration to use. A controller needs no SSH for its own host."""
        if self.detours is None or host not in self.detours.ssh_configs:
            return make(config)
        return make(own) if (own := self.detours.ssh_configs[host]) else self.local_route(root, host)

    def identity(self) -> str:
        """A random id that marks what this user makes in a place that others share."""
        path = os.path.join(self.home, "identity")
        if not os.path.exists(path):
            with Lock(path + ".lock"):
                if not os.path.exists(path):
                    replace_file(path, os.urandom(6).hex().encode(), durable=True)
        return (read_file(path) or b"").decode().strip()


class TrialWorkerRequest(Struct, frozen=True, kw_only=True):
    """How many trial workers a sweep asks for, after `place` has placed the first."""

    seats: tuple[RankPlacement, ...]
    """Read it as `placements`. The field keeps its released name."""
    snapshots: Sequence[str]
    wanted: int | None
    """The number that the user has asked for, if any."""
    most: int

    @property
    def placements(self) -> tuple[RankPlacement, ...]:
        return self.seats

    def count(self, usual: int = 4) -> int:
        return min(self.wanted or usual, self.most)


class Scheduler(abc.ABC):
    """Registered in the entry point group `farcast.schedulers` under the target's `type`.

    A scheduler that can do more also inherits protocols from `capabilities`.
    """

    Settings: ClassVar[type[Struct]]
    """The target's keys in `config.yaml`."""
    honours: ClassVar[frozenset[str]] = frozenset()
    """Keys of a job, beyond those that the runner handles everywhere. Any other that is set gets a warning."""
    keeps_files = True
    """Job folders are still there after `release_launch`."""
    files_outlast_nodes = False
    """Job folders stay readable after the node is gone. The first read may have to start a pod."""

    cluster_is_free: ClassVar[bool] = False
    """An idle cluster is only its workspaces and costs nothing, so a suite leaves it for the next run."""
    has_host_pool: ClassVar[bool] = False
    """The hosts are a fixed list, so a lost Ray worker is replaced on a free one."""
    is_one_machine: ClassVar[bool] = False
    """All nodes of a job share one machine, which is for debugging. A job with several nodes tries it last."""

    def __init_subclass__(cls, **options: object) -> None:
        """Makes both names of a renamed method call the nearest override, whichever name that uses."""
        super().__init_subclass__(**options)
        for names in _RENAMED_METHODS:
            method = next(vars(base)[name] for base in cls.__mro__ for name in names if name in vars(base))
            for name in names:
                setattr(cls, name, method)

    @accepts_released_keywords
    def __init__(self, target: Target, context: SchedulerContext) -> None:
        self.target = target
        self.scheduler_context = context

    @classmethod
    def bind(cls, target: Target, job: Job | None) -> Target:
        """Completes a configured target with what the job knows, such as the user and account at a supercomputer."""
        return target

    @classmethod
    def updated(cls, stored: Target, configured: Target) -> Target:
        """Chooses the target that an existing cluster goes on with, after `config.yaml` may have changed."""
        return configured

    @classmethod
    def only_route(cls, target: Target, context: SchedulerContext) -> Route | None:
        """Returns the route that every job on the target takes, if there is one. It makes no connection."""
        return None

    @abc.abstractmethod
    def place(
        self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]
    ) -> tuple[RankPlacement, ...]:
        """Chooses a placement for each rank, and starts nothing. Raises InputError if the job can never run here.

        It runs while the client reads its files. `snapshots` are those that the nodes may have from earlier jobs.
        `avoid` are hosts to use only if no other will do.
        """

    @abc.abstractmethod
    def start(self, launch: Launch, submission: Submission, secrets: dict[str, str]) -> Launch:
        """Hands the job over, and returns the launch as it is to be stored. Repeating it never runs the job twice.

        Raises NotYetError if it needs the nodes for that, and they have not started.
        """

    @abc.abstractmethod
    def route(self, host: str) -> Route:
        """The route to an agent that can see the job folders of this host."""

    @abc.abstractmethod
    def diagnose(self) -> list[Finding]:
        """What `farcast doctor` says about the target."""

    @property
    def sharing_ports(self) -> Sequence[int] | None:
        """The lowest and highest port on which nodes may serve snapshots to each other. None if they are not to."""
        return None

    def fitted(self, job: Job) -> Job:
        """Adapts the job for `place`, `start` and `render`."""
        if job.ray is None or isinstance(self, WithMixedMachines):
            return job
        from farcast.model.layout import uniform

        return uniform(job)

    @accepts_released_keywords
    def place_trial_workers(
        self, job: Job, cluster: Cluster, request: TrialWorkerRequest
    ) -> list[tuple[RankPlacement, ...]]:
        """Chooses the rank placements of each trial worker of a sweep."""
        return [
            request.placements,
            *(self.place(job, cluster, request.snapshots, ()) for _ in range(request.count() - 1)),
        ]

    def share_files(self, launches: Sequence[Launch], submission: Submission) -> None:  # noqa: B027
        """May send the files that these launches have in common to all their nodes, before each is started."""

    def start_together(
        self, launches: Sequence[Launch], submissions: Sequence[Submission], secrets: dict[str, str]
    ) -> list[Launch] | None:
        """Starts the trial workers of one queue at once. Returns None if that is no better than one by one."""
        return None

    def pin(self, job: Job) -> Target:
        """Adds to the target all that the job or this moment decides about where it runs, so that it is found again."""
        return self.target

    def retry_timeout_for(self, error: FarcastError) -> float:
        """Seconds within which this failure of a route is likely to pass by itself."""
        return 0

    def is_stopped(self, launch: Launch, rank: int) -> bool:
        """Whether a node is silent only because it is switched off, with its files intact."""
        return False

    def abort_placement(self) -> None:  # noqa: B027
        """Gives back what `place` has just reserved, because no job will use it."""

    def release_launch(self, launch: Launch) -> None:  # noqa: B027
        """Gives back the nodes of a launch that has ended and that has nothing left to fetch. It may be repeated."""

    def render(self, job: Job, cluster: Cluster) -> str:
        """What `start` would give the scheduler, as text for the user. It makes no connection."""
        raise InputError(
            f"{self.target.name} has no scheduler to give anything to: Farcast starts jobs there itself. "
            "Choose a target that has one with `--on`."
        )

    def observe(self, launches: Sequence[Launch], *, seconds: float | None, may_prompt: bool) -> list[list[NodeReport]]:
        """Returns a report per launch and rank. A route that takes more than `seconds` counts as unreachable."""
        folders: dict[Route, list[str]] = {}
        for launch in launches:
            for route, ranks in self.ranks_by_route(launch).items():
                folders.setdefault(route, []).extend(map(launch.folder, ranks))
        agent = functools.partial(self.scheduler_context.agent, may_prompt=may_prompt, timeout=ANSWER_TIMEOUT)
        answers = try_each(
            lambda route: agent(route).status(folders=folders[route]),
            folders,
            seconds,
            name=lambda route: route.name,
        )
        return [
            [
                NodeReport(unreachable=str(answer))
                if isinstance(answer := answers[self.route(placement.host)], FarcastError)
                else NodeReport(answer[launch.folder(rank)])
                for rank, placement in enumerate(launch.placements)
            ]
            for launch in launches
        ]

    def cancel(self, launch: Launch, *, may_prompt: bool = True) -> None:
        """Asks every node to stop, also one that the job has not reached yet. Does not wait for the end."""
        routes = self.ranks_by_route(launch)

        def cancel_on(route: Route) -> None:
            agent = self.scheduler_context.agent(route, may_prompt=may_prompt, timeout=ANSWER_TIMEOUT)
            for rank in routes[route]:
                agent.cancel(folder=launch.folder(rank))

        do_each(cancel_on, routes, _CANCEL_TIMEOUT, name=lambda route: route.name)

    def delete_cluster(self, cluster: Cluster) -> None:
        """Deletes what the cluster holds. None of its jobs is active."""
        agent, home = self.scheduler_context.agent, self.scheduler_context.identity()
        do_each(
            lambda route: agent(route).remove_workspaces(cluster=cluster.name, home=home, projects=cluster.projects),
            {*map(self.route, cluster.hosts)},
        )

    def shell(self, launch: Launch, rank: int, script: str, *, terminal: bool) -> list[str]:
        """The command that runs a POSIX script where this rank runs or ran."""
        return self.route(launch.placements[rank].host).shell(script, terminal=terminal)

    def node_route(self, launch: Launch, rank: int) -> Route:
        """The route to an agent on the very machine of a running rank. Raises NotYetError if it has none."""
        return self.route(launch.placements[rank].host)

    def places_of_jobs(self) -> list[tuple[Target, str]]:
        """Each host that may have jobs of this login, from any client, with the target that reaches it."""
        raise InputError(f"a target of type {self.target.type} cannot list the jobs on its nodes.")

    def folders_on(self, host: str, *, active: bool) -> "list[FolderSummary]":
        """The jobs at one of those places. With `active`, it may leave out those that have ended."""
        return self.scheduler_context.agent(self.route(host), timeout=2 * ANSWER_TIMEOUT).inventory(active=active)

    def usage(self) -> "TargetUsage":
        """What each host has free, and which jobs hold or wait for the rest. A job of Farcast's is named by its id."""
        raise InputError(f"a target of type {self.target.type} cannot say what it has free.")

    def export_credentials(self) -> "Credentials":
        """What a controller on another machine needs to use the target, apart from SSH keys."""
        raise InputError(f"a target of type {self.target.type} cannot be used from afar. Use `--controller local`.")

    def ssh_hosts(self) -> list[tuple[str, str | None]]:
        """The hosts that it logs in to, each with the path of its SSH configuration."""
        return []

    def ranks_by_route(self, launch: Launch) -> dict[Route, list[int]]:
        routes: dict[Route, list[int]] = {}
        for rank, placement in enumerate(launch.placements):
            routes.setdefault(self.route(placement.host), []).append(rank)
        return routes

    # Released names, which plugins may still call and override.
    forgo = abort_placement
    let_go = release_launch
    release = delete_cluster
    place_lanes = place_trial_workers
    patience_for = retry_timeout_for
    has_queue = shares_workspace = mixes_machines = is_transient = False

    @property
    def surroundings(self) -> SchedulerContext:
        return self.scheduler_context

    @surroundings.setter
    def surroundings(self, context: SchedulerContext) -> None:
        self.scheduler_context = context


# Released names.
ANSWER_PATIENCE = ANSWER_TIMEOUT
LaneWish = TrialWorkerRequest
Surroundings = SchedulerContext
