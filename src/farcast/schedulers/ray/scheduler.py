"""An existing Ray cluster. A launch is one Ray job, which holds its resources and whose processes are the runners."""

import json
import os
import shlex
import time
from collections.abc import Collection, Sequence
from typing import Annotated

import msgspec
from msgspec.structs import replace

from farcast.model.errors import FarcastError
from farcast.model.events import Notice
from farcast.model.fields import Line, matching
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch, NodeReport, RankPlacement, Target
from farcast.model.mandate import Credentials
from farcast.model.status import Finding
from farcast.model.submission import Submission
from farcast.model.transfers import remote_transfers
from farcast.model.units import counted
from farcast.model.usage import TargetUsage
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.protocol.outcomes import outcome, reported_ending
from farcast.schedulers import fitting
from farcast.schedulers.base import Scheduler, SchedulerContext, TrialWorkerRequest
from farcast.schedulers.capabilities import WithQueue
from farcast.schedulers.handover import submit_to_agents
from farcast.schedulers.ray import nodes
from farcast.schedulers.renamed import accepts_released_keywords
from farcast.schedulers.settings import HostSettings
from farcast.schedulers.specs import spec_of
from farcast.transport.parallel import Task, do_each
from farcast.transport.ray.api import ENDED, Dashboard
from farcast.transport.ray.routes import SHARE, RayRoute, last_words


class RaySettings(HostSettings, frozen=True, kw_only=True):
    address: Annotated[
        str,
        matching(r"^https?://(\[[0-9A-Fa-f:]+\]|[\w.-]+)(:[0-9]{1,5})?(/[!-~]*)?$", "a URL such as `http://head:8265`"),
    ]
    token_file: Line | None = None
    python: Line = "python"


class RayScheduler(WithQueue, Scheduler):
    Settings = RaySettings
    honours = frozenset(f"resources.{key}" for key in ("gpus", "cpus", "memory", "any_of", "ordered"))
    cluster_is_free = True

    @accepts_released_keywords
    def __init__(self, target: Target, context: SchedulerContext) -> None:
        super().__init__(target, context)
        self.settings = settings = msgspec.convert(target.settings, RaySettings)
        token = settings.token_file and context.configured_path(context.stand_in(settings.token_file))
        self._dashboard = Dashboard(settings.address, token, settings.python)

    def route(self, host: str) -> RayRoute:
        return RayRoute(self._dashboard, host, self.settings.root or "~/.farcast/node")

    def export_credentials(self) -> Credentials:
        headers, path = self._dashboard.headers(), self.settings.token_file
        name, token = f"ray-{digest_of(self.settings.address.encode())[:12]}", self._dashboard.token()
        variables = {key: os.environ[key] for key in ("RAY_JOB_HEADERS",) if key in os.environ}
        return Credentials(
            words=f"the token for {self.settings.address}" if headers else None,
            variables=variables | ({"RAY_AUTH_TOKEN": token} if token and not path else {}),
            files={name: token} if path else {},
            paths={path: name} if path else {},
        )

    def place(
        self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]
    ) -> tuple[RankPlacement, ...]:
        alive, usage = self._dashboard.nodes(), self._dashboard.usage()
        if (placements := nodes.choose(job, alive, usage, cluster.hosts, avoid, pinned=not cluster.implicit)) is None:
            raise nodes.refusal(self.target.name, job, alive)
        for warning in fitting.unsupported_gpu_warnings("Ray", job.resources.gpus):
            self.scheduler_context.listener(Notice(warning, warning=True))
        if job.image or remote_transfers(job):
            from farcast.schedulers.provisions import require_abilities

            routes, engine = [self.route(placement.host) for placement in placements], self.settings.engine
            do_each(lambda route: require_abilities(self.scheduler_context, route, job, engine), routes)
        return placements

    @accepts_released_keywords
    def place_trial_workers(
        self, job: Job, cluster: Cluster, request: TrialWorkerRequest
    ) -> list[tuple[RankPlacement, ...]]:
        workers = nodes.spread(job, self._dashboard.nodes(), self._dashboard.usage(), request.count())
        return workers or [request.placements]

    @property
    def sharing_ports(self) -> Sequence[int] | None:
        return self.settings.sharing_ports

    def start(self, launch: Launch, submission: Submission, secrets: dict[str, str]) -> Launch:
        first, ranks, engine = launch.placements[0], range(len(launch.placements)), self.settings.engine
        peers = self.settings.peers(launch.token, first.addresses)
        specs = [spec_of(launch, submission, rank, peers, leasing=False, engine=engine) for rank in ranks]
        for spec in specs:  # Ray points it at its own debugger, which only its tasks can use.
            spec["unset"].append("PYTHONBREAKPOINT")
        commands = submit_to_agents(self, launch, submission, specs, secrets, {}, start=False)
        request: dict[str, object] = {"metadata": nodes.metadata(launch, submission.job.name or "")}
        place = {f"node:{first.host}": SHARE}
        if len(ranks) == 1:
            command = f"exec {shlex.join(commands[0])}"
            names = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
            request |= {f"entrypoint_{names[name]}": amount for name, amount in nodes.demand(first).items()}
        else:
            parts = [
                {"command": commands[rank], "resources": nodes.demand(placement) | {f"node:{placement.host}": SHARE}}
                for rank, placement in enumerate(launch.placements)
            ]
            command, request["runtime_env"] = self._dashboard.program("ray/gathering.py", json.dumps(parts))
        self._dashboard.submit(_name(launch), entrypoint=command, entrypoint_resources=place, **request)
        return replace(launch, submitted=True, handle=_name(launch))

    def observe(self, launches: Sequence[Launch], *, seconds: float | None, may_prompt: bool) -> list[list[NodeReport]]:
        # Ray is asked first: a job that had ended by then cannot have a runner that starts afterwards.
        asking = Task(lambda: (self._dashboard.nodes(), [self._dashboard.job(_name(launch)) for launch in launches]))
        if isinstance(answer := asking.outcome(seconds and time.monotonic() + seconds, self.target.name), FarcastError):
            return [[NodeReport(unreachable=str(answer))] * len(launch.placements) for launch in launches]
        observed = super().observe(launches, seconds=seconds, may_prompt=may_prompt)
        return [
            [self._with_ray_status(launch, rank, report, job, answer[0]) for rank, report in enumerate(reports)]
            for launch, job, reports in zip(launches, answer[1], observed, strict=True)
        ]

    def cancel(self, launch: Launch, *, may_prompt: bool = True) -> None:
        super().cancel(launch, may_prompt=may_prompt)
        reports = super().observe([launch], seconds=None, may_prompt=may_prompt)[0]
        if all(report.ending and not report.has_started for report in reports) and self._dashboard.job(_name(launch)):
            self._dashboard.ask("POST", f"/api/jobs/{_name(launch)}/stop")

    def diagnose(self) -> list[Finding]:
        from farcast.schedulers.checkup import findings

        name, version = self.target.name, self._dashboard.ask("GET", "/api/version").get("ray_version")
        alive = self._dashboard.nodes()
        found = [Finding(name, "ok", f"Ray {version}, {counted(len(alive), 'node')}")]
        for host in sorted(alive)[:1]:
            answer = self.scheduler_context.agent(self.route(host)).examine()
            answer["kills_on_logout"] = False  # Ray starts the runners, not a login.
            found += findings(f"{name}: {host}", answer)
        return found

    def places_of_jobs(self) -> list[tuple[Target, str]]:
        return [(self.target, host) for host in self._dashboard.nodes()]

    def usage(self) -> TargetUsage:
        alive, used = self._dashboard.nodes(), self._dashboard.usage()
        claims = [nodes.claim(job) for job in self._dashboard.ask("GET", "/api/jobs/") if job["status"] not in ENDED]
        rooms = [nodes.room(host, alive, used) for host in sorted(alive)]
        return TargetUsage(target=self.target.name, hosts=rooms, claims=list(filter(None, claims)))

    def _with_ray_status(
        self, launch: Launch, rank: int, report: NodeReport, job: dict[str, object] | None, alive: Collection[str]
    ) -> NodeReport:
        """Adds what only Ray knows: that the node is gone, or that the runner has yet to start or never will."""
        host, folder = launch.placements[rank].host, launch.folder(rank)
        if host not in alive:
            return NodeReport([reported_ending(outcome("lost", "it has left the Ray cluster", rank))])
        if not launch.submitted:  # A staged folder is no proof that Ray has the job.
            return report if job or report.unreachable else NodeReport()
        if report.events is None or report.events:
            return report
        if job and job["status"] not in ENDED:
            return NodeReport(
                [], waiting="waiting for Ray to find room" if nodes.demand(launch.placements[rank]) else None
            )
        why = f"its Ray job ended before it began: {last_words(job)}" if job else "Ray no longer has its job"
        agent = self.scheduler_context.agent(self.route(host))
        return NodeReport(agent.status(folders=[folder], gone={folder: outcome("infrastructure", why)})[folder])


def _name(launch: Launch) -> str:
    return f"farcast-{launch.job}-{launch.attempt}"
