"""Runs jobs in pods. A job's pods are deleted once it is collected, and a named cluster's stay for the next job."""

import functools
import os
import posixpath
import threading
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from farcast.data.meter import Meter
from farcast.model.errors import FarcastError, GoneError, InputError, NotYetError, UnreachableError
from farcast.model.events import Notice
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch, NodeReport, RankPlacement, Target
from farcast.model.status import Finding
from farcast.model.submission import Submission
from farcast.schedulers.base import Scheduler, SchedulerContext
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.schedulers.handover import Probe, probe, send_snapshots, submit_to_agents, warm_up
from farcast.schedulers.kubernetes import checks, hardware, manifests
from farcast.schedulers.kubernetes.manifests import Workload
from farcast.schedulers.kubernetes.namespace import Namespace, PodStatus
from farcast.schedulers.kubernetes.reports import reports_of
from farcast.schedulers.kubernetes.routes import JUST_ENDED, STATUS_LAG, PodRoute
from farcast.schedulers.kubernetes.settings import KubernetesSettings, for_job
from farcast.schedulers.renamed import accepts_released_keywords
from farcast.schedulers.specs import spec_of
from farcast.transport.kubernetes.api import Api
from farcast.transport.kubernetes.credentials import access, default_kubeconfig, exported
from farcast.transport.parallel import Task, do_each, try_each

if TYPE_CHECKING:
    from farcast.model.mandate import Credentials
    from farcast.model.usage import TargetUsage
    from farcast.runner.protocol.answers import FolderSummary
    from farcast.runner.protocol.spec import Peers, Spec

_PACKAGES_THROUGH_CLIENT = "`run` or `wait` has to stay until the pods run, because they get their packages through it."
_PORTS = (20000, 29999)
_LINGER = 10
"""Seconds that a pod with a volume outlives its job, so that a client which follows it needs no second pod."""
_READER_IDLE = 120


class KubernetesScheduler(WithTransientNodes, Scheduler):
    Settings = KubernetesSettings
    honours = frozenset(
        {"kubernetes", "labels", "volumes", "results_dir", "idle_timeout", "on_idle"}
        | {f"resources.{key}" for key in ("gpus", "cpus", "memory", "shared_memory", "disk", "arch", "zones")}
        | {"resources.instance_types", "resources.fast_network", "resources.any_of"}
    )

    @accepts_released_keywords
    def __init__(self, target: Target, context: SchedulerContext) -> None:
        super().__init__(target, context)
        self.settings = msgspec.convert(target.settings, KubernetesSettings)
        self.keeps_files = self.files_outlast_nodes = bool(self.settings.volume)
        own = self.settings.kubeconfig
        paths = map(context.configured_path, (own or "").split(os.pathsep))
        self._clients_kubeconfig = os.pathsep.join(paths) if own else default_kubeconfig()
        self._kubeconfig = context.stand_in(self._clients_kubeconfig)
        self._routes: dict[str, PodRoute] = {}
        self._probes: dict[str, Probe] = {}
        self._awaited: set[str] = set()
        """The tokens of launches whose pods have been asked for, and come without the job."""
        self._one_reader = threading.Lock()

    @classmethod
    def updated(cls, stored: Target, configured: Target) -> Target:
        """A cluster's pods stay in the context and namespace where its first job put them."""
        return stored if configured.type == stored.type else configured

    def pin(self, job: Job) -> Target:
        settings = for_job(self.settings, job)
        found = access(self._kubeconfig, settings.context)
        where = {"context": found.context, "namespace": settings.namespace or found.namespace}
        pinned = replace(settings, kubeconfig=self._clients_kubeconfig, **where)
        return replace(self.target, settings=msgspec.json.decode(msgspec.json.encode(pinned)))

    def export_credentials(self) -> "Credentials":
        return exported(self._kubeconfig, self.settings.context)

    def render(self, job: Job, cluster: Cluster) -> str:
        import yaml

        workload = self._workload(self._name(job, cluster), job, cluster.name, for_job(self.settings, job))
        workload = replace(workload, has_secrets=bool(job.secrets))
        self._warn(job, named=not cluster.implicit)
        objects = [manifests.workload_object(workload, suspended=bool(workload.queue)), *manifests.services(workload)]
        note = "# `run` adds the Secrets that the pods mount, with the runner, the job, its files and its secrets.\n"
        return note + yaml.safe_dump_all(msgspec.json.decode(msgspec.json.encode(objects)), sort_keys=False, width=120)

    def place(
        self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]
    ) -> tuple[RankPlacement, ...]:
        workload = self._workload(self._name(job, cluster), job, cluster.name)
        manifests.workload_object(workload, suspended=True)  # Raises now for what Kubernetes cannot express.
        self._warn(job, named=not cluster.implicit)
        gpus = hardware.gpus_of(job)
        count = eligible = (gpus.count or 0) if gpus and hardware.vendor_of(gpus) in ("nvidia", "amd") else 0
        routes = [self.route(f"{workload.name}-{rank}") for rank in range(job.nodes)]
        statuses = {} if cluster.implicit else self._look(routes)
        if statuses and (first := statuses[routes[0]]).pod and not first.termination:
            eligible = max(count, checks.require_suitable(cluster.name, workload, first.pod))
            if all(status.container and not status.termination for status in statuses.values()):
                self._probe(routes, snapshots)
        elif workload.kind == "PyTorchJob":
            self._namespace.require_pytorchjob()
        return tuple(RankPlacement(host=route.name, gpus=count, eligible=tuple(range(eligible))) for route in routes)

    @property
    def sharing_ports(self) -> Sequence[int] | None:
        return _PORTS if self.settings.share_files else None

    def start(self, launch: Launch, submission: Submission, secrets: dict[str, str]) -> Launch:
        routes = self._routes_of(launch)
        workload = self._workload(routes[0].place[0], submission.job, launch.cluster)
        peers: Peers = {
            "leader": [workload.leader],
            "token": launch.token,
            "ports": list(_PORTS),
            "timeout": self.settings.peer_timeout,
            "are_queued": True,
        }
        specs = [spec_of(launch, submission, rank, peers, leasing=True, engine="none") for rank in range(len(routes))]
        probes = {route.name: self._probes.pop(route.name) for route in routes if route.name in self._probes}
        if not probes and launch.token not in self._awaited:
            is_new = not launch.named or self._delete_dead_pods(launch, routes)
            if is_new and self._create(workload, launch, submission, specs, secrets):
                return replace(launch, submitted=True, handle=workload.name)  # It has a Secret of its own there.
            self._awaited.add(launch.token)
        statuses = {} if probes else self._look(routes)
        for route, status in statuses.items():
            if status.termination and (not launch.named or status.termination.cause == "infrastructure"):
                return replace(launch, submitted=True)  # It has ended, and `observe` says how.
            if status.termination:
                self._awaited.discard(launch.token)
            route.require_start(status)
        submit_to_agents(self, launch, submission, specs, secrets, probes)
        return replace(launch, submitted=True)

    def route(self, host: str) -> PodRoute:
        reader = self._volume_reader if self.settings.volume else None
        return self._routes.setdefault(host, PodRoute(self._namespace, host, self._root, self._kubeconfig, reader))

    def retry_timeout_for(self, error: FarcastError) -> float:
        return STATUS_LAG if JUST_ENDED.search(str(error)) else 0

    def observe(self, launches: Sequence[Launch], *, seconds: float | None, may_prompt: bool) -> list[list[NodeReport]]:
        deadline = None if seconds is None else time.monotonic() + seconds
        routes = [self._routes_of(launch) for launch in launches]
        statuses = Task(lambda: self._look({route for some in routes for route in some})).outcome(
            deadline, self.target.name
        )
        if isinstance(statuses, FarcastError):
            return [[NodeReport(unreachable=str(statuses))] * len(some) for some in routes]
        sessions = self.scheduler_context.sessions
        return reports_of(sessions, self._namespace, launches, routes, statuses, deadline, durable=self.keeps_files)

    def cancel(self, launch: Launch, *, may_prompt: bool = True) -> None:
        routes = self._routes_of(launch)
        statuses = self._look(routes)
        running = [rank for rank, route in enumerate(routes) if statuses[route].container]
        agent = self.scheduler_context.agent
        do_each(lambda rank: agent(routes[rank], timeout=15).cancel(folder=launch.folder(rank)), running)
        waiting = [status for status in statuses.values() if not status.container and not status.termination]
        if any(checks.was_made_for(launch, status) for status in waiting):
            reports = self.observe([launch], seconds=None, may_prompt=False)[0] if running else []
            if not any(report.has_started for report in reports):
                self._namespace.delete(self._namespace.kind, routes[0].place[0])

    def release_launch(self, launch: Launch) -> None:
        routes = self._routes_of(launch)
        name = routes[0].place[0]
        is_adopted = self._owner != self.scheduler_context.identity() and not (launch.named or self.settings.volume)
        if is_adopted:
            self._namespace.mark_fetched(name)
        if not self.settings.volume:  # A pod delays its own deletion until it hears that its outputs are safe.
            answers = try_each(
                lambda rank: self.scheduler_context.agent(routes[rank]).delivered(folder=launch.folder(rank)),
                {*range(len(routes))} - {*launch.silent},
            )
            for answer in answers.values():
                if isinstance(answer, GoneError | NotYetError):
                    continue
                if launch.named and isinstance(answer, FarcastError):
                    raise answer
        if not (launch.named or is_adopted):
            self._namespace.delete(self._namespace.kind, name)
        elif launch.handle or is_adopted:
            self._namespace.delete("Secret", f"{name}-{manifests.edition(launch)}secrets")

    def delete_cluster(self, cluster: Cluster) -> None:
        found = self._namespace.workloads(f"{manifests.CLUSTER}={manifests.label_value(cluster.name)}")
        for workload in found:
            self._namespace.delete(self._namespace.kind, workload["metadata"]["name"])
        for workload in found:
            self._namespace.await_no_pods(workload["metadata"]["name"])

    def places_of_jobs(self) -> list[tuple[Target, str]]:
        from farcast.schedulers.kubernetes.inventory import pods_of_jobs

        here = self.pin(Job(run="true")).settings
        return [(replace(self.target, settings=here | own), host) for own, host in pods_of_jobs(self._namespace)]

    def folders_on(self, host: str, *, active: bool) -> "list[FolderSummary]":
        from farcast.schedulers.kubernetes.inventory import labelled_folder

        status = (route := self.route(host)).look()
        if not (status.container or (status.termination and self.settings.volume)):
            return labelled_folder(status, *route.place)
        return [one for one in super().folders_on(host, active=active) if one["hosts"][one["rank"]] == host]

    def usage(self) -> "TargetUsage":
        from farcast.schedulers.kubernetes.usage import usage

        return usage(self.target.name, self._namespace)

    def diagnose(self) -> list[Finding]:
        from farcast.schedulers.kubernetes.doctor import findings

        return findings(self.target.name, self._namespace, self.settings)

    @functools.cached_property
    def _namespace(self) -> Namespace:
        api = Api(self._kubeconfig, self.settings.context)
        name, kind = self.settings.namespace or api.access.namespace, self.settings.kind or "Job"
        return Namespace(api, name, self._owner, kind, durable=self.keeps_files)

    @functools.cached_property
    def _owner(self) -> str:
        """The id of the client that made the pods. For an adopted job, that is another client."""
        return self.target.settings.get("owner") or self.scheduler_context.identity()

    @property
    def _root(self) -> str:
        if not self.settings.volume:
            return f"{manifests.SCRATCH}/node"
        return posixpath.join(manifests.VOLUME, (self.settings.root or "farcast").lstrip("/"), self._owner)

    def _name(self, job: Job, cluster: Cluster) -> str:
        if cluster.implicit:
            return manifests.valid_name(job.name or "job", os.urandom(8).hex())
        return manifests.cluster_name(cluster.name, self._owner)

    def _workload(
        self, name: str, job: Job, cluster: str | None, settings: KubernetesSettings | None = None
    ) -> Workload:
        labels = {"app.kubernetes.io/managed-by": "farcast", manifests.OWNER: self._owner, manifests.WORKLOAD: name}
        labels |= {manifests.CLUSTER: manifests.label_value(cluster)} if cluster else {}
        return Workload(name=name, settings=settings or self.settings, job=job, labels=labels)

    def _routes_of(self, launch: Launch) -> list[PodRoute]:
        return [self.route(placement.host) for placement in launch.placements]

    def _look(self, routes: Collection[PodRoute]) -> dict[PodRoute, PodStatus]:
        found = self._namespace.statuses([route.place for route in routes])
        for route in routes:
            route.saw(found[route.place])
        return {route: found[route.place] for route in routes}

    def _probe(self, routes: list[PodRoute], snapshots: Sequence[str]) -> None:
        try:
            answers = do_each(lambda route: probe(self.scheduler_context, route, snapshots), routes)
        except UnreachableError:  # They may have idled out just now, which their status takes a moment to show.
            self._namespace.await_change(routes[0].place[0], 5)
        else:
            self._probes |= {route.name: answer for route, answer in answers.items()}
            for route in routes:
                warm_up(self.scheduler_context, route)

    def _delete_dead_pods(self, launch: Launch, routes: list[PodRoute]) -> bool:
        """Deletes a named cluster's dead pods. Returns True unless it still has live pods from an earlier job."""
        statuses = self._look(routes).values()
        if not any(status.termination for status in statuses):
            return any(checks.was_made_for(launch, status) for status in statuses)
        still_up = [route for route, status in zip(routes, statuses, strict=True) if status.container]
        try:
            answers = [] if self.keeps_files else [self.scheduler_context.agent(route).holding() for route in still_up]
        except UnreachableError:  # It may be ending. The next try will see that.
            self._namespace.await_change(routes[0].place[0], 5)
            raise
        if held := " ".join(sorted({job for answer in answers for job in answer})):
            raise InputError(
                f"the cluster {launch.cluster} has lost a pod, and another still holds results. "
                f"Run `farcast wait {held}`, and then this again."
            )
        self._namespace.delete(self._namespace.kind, routes[0].place[0])
        self._namespace.await_no_pods(routes[0].place[0])
        return True

    def _create(
        self, workload: Workload, launch: Launch, submission: Submission, specs: "list[Spec]", secrets: dict[str, str]
    ) -> bool:
        """Creates the workload. Returns False if the pods come without the job, which the client then has to bring."""
        from farcast.schedulers.kubernetes import bundle, creation

        job, store = submission.job, self.scheduler_context.snapshots
        needs_client = not self.settings.internet and submission.environment and submission.environment.needs_index
        parts = None if needs_client else bundle.pack(store, submission.snapshots, specs)
        if needs_client:
            self.scheduler_context.listener(Notice(_PACKAGES_THROUGH_CLIENT))
        elif parts is None and self.settings.volume:
            with Meter("Uploading", self.scheduler_context.listener) as meter:
                send_snapshots(self.scheduler_context, self._volume_reader(), submission.snapshots, None, meter)
            parts = bundle.pack(store, [], specs)
        if parts is None and not needs_client:
            self.scheduler_context.listener(Notice(checks.too_large(workload, bundle.MOST)))
        stay: float | None = None
        if launch.named and job.on_idle != "keep":
            stay = self.settings.idle_timeout if job.idle_timeout is None else job.idle_timeout
        elif not launch.named and self.settings.volume:
            stay = _LINGER
        creation.create(self._namespace, workload, self._root, stay, launch, parts or [], secrets)
        return parts is not None

    def _volume_reader(self) -> PodRoute:
        """The route to a small pod that mounts the volume, and removes itself when idle."""
        from farcast.schedulers.kubernetes import creation

        settings = replace(self.settings, kind="Job", queue=None, priority_class=None)
        name = manifests.valid_name(
            "farcast-files", f"{self._owner} {settings.volume} {settings.root} {settings.image}"
        )
        namespace = Namespace(self._namespace.api, self._namespace.name, self._owner, "Job")
        route = self._routes.setdefault(
            f"{name}-0", PodRoute(namespace, f"{name}-0", self._root, self._kubeconfig, None)
        )
        with self._one_reader:
            if (status := route.look()).termination:
                namespace.delete("Job", name)
                namespace.await_no_pods(name)
            if status.termination or not status.pod:
                creation.create(
                    namespace, self._workload(name, Job(run="true", grace=0), None, settings), self._root, _READER_IDLE
                )
            if status.termination or not status.container:
                tell = self.scheduler_context.listener
                route.await_start(lambda reason: tell(Notice(f"Queued: a pod to reach the volume with: {reason}")))
        return route

    def _warn(self, job: Job, *, named: bool) -> None:
        for warning in checks.warnings(job, for_job(self.settings, job), named=named):
            self.scheduler_context.listener(Notice(warning, warning=True))
