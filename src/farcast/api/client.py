"""One user's Farcast: their jobs, clusters and secrets. Each method imports only what it needs."""

import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from farcast.api.access import SshHosts
from farcast.api.handle import JobHandle
from farcast.api.nodes import Nodes
from farcast.api.records import Records
from farcast.api.suites import Suites
from farcast.controller import commands
from farcast.lifecycle.context import Context
from farcast.model.errors import InputError
from farcast.model.events import Event, Listener, Notice
from farcast.model.status import Cleanup, ClusterStatus, Finding, JobStatus, outermost

if TYPE_CHECKING:
    from farcast.api.group import GroupHandle
    from farcast.model.clouds import Consent
    from farcast.model.groups import Group
    from farcast.model.job import Job

Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Job"
WEEK = 7 * 86400


def run(
    job: Source = ".",
    overrides: Sequence[str] = (),
    *,
    on: str | None = None,
    cluster: str | None = None,
    command: Sequence[str] | None = None,
    setup: bool = False,
    format: str | None = None,
    yes: "Consent" = False,
) -> JobHandle:
    """`Client().run(...)`: submits a job and returns without waiting for it."""
    return Client().run(job, overrides, on=on, cluster=cluster, command=command, setup=setup, format=format, yes=yes)


class Client(Records, Suites, Nodes, SshHosts):
    """Keeps its connections until it is closed or dropped. Closing it stops no job."""

    def __init__(self, home: str | os.PathLike[str] | None = None, *, listener: Listener | None = None) -> None:
        """`home` defaults to `FARCAST_HOME`. Without a `listener`, notices go to the logger `farcast`."""
        self._context = Context(None if home is None else os.fspath(home), listener or _log)
        weakref.finalize(self, self._context.close)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._context.close()

    def connect_ahead(self, on: str | None = None) -> None:
        """Makes the next launch on this target, or else on the last one, a little quicker. It never logs in."""
        self._context.connect_ahead(on)

    def run(
        self,
        job: Source = ".",
        overrides: Sequence[str] = (),
        *,
        on: str | None = None,
        cluster: str | None = None,
        command: Sequence[str] | None = None,
        setup: bool = False,
        format: str | None = None,
        yes: "Consent" = False,
        interactive: bool = False,
        controller: str | None = None,
        controller_keys: Sequence[str] = (),
    ) -> JobHandle:
        """Submits a job file, a folder with one, or a native job as data, and returns once the nodes have it.

        `overrides` are `key=value`. `command` replaces `run`. `setup` runs the setup script even where it has run.
        Machines are rented only with `yes`: True, or a function that is shown the plan and agrees to it.
        An `interactive` job's script reads what `attach` sends it: from a terminal, if standard input is one.
        `controller` is the target of a job that drives this one meanwhile, with the SSH keys in `controller_keys`.
        Raises InputError only if nothing was launched.
        """
        from farcast.api.sources import read

        found, origin, secrets = read(job, overrides, command, format, self._context, refuses_array=True)
        wanted = commands.controller_for(self._context, controller, controller_keys)
        handle = self._submit(
            found, origin, secrets, on=on, cluster=cluster, setup=setup, yes=yes, interactive=interactive
        )
        commands.hand_over(self._context, handle.id, wanted, yes)
        return handle

    def sweep(
        self,
        job: Source = ".",
        overrides: Sequence[str] = (),
        *,
        parallel: int | None = None,
        metric: str | None = None,
        maximize: bool = False,
        on: str | None = None,
        cluster: str | None = None,
        command: Sequence[str] | None = None,
        setup: bool = False,
        format: str | None = None,
        yes: "Consent" = False,
        controller: str | None = None,
        controller_keys: Sequence[str] = (),
    ) -> "GroupHandle":
        """Like `run`, once for each combination of the `overrides`, which are in Hydra's sweep syntax.

        `parallel` trials run at once. The best has the least `metric`, or with `maximize` the most.
        """
        from farcast.api.sweeps import read_sweep, start
        from farcast.model.reading import ArrayError

        try:
            axes, batches, origin, secrets = read_sweep(job, overrides, command, format, self._context)
        except ArrayError as error:
            overrides, parallel = [*overrides, error.array.override], parallel or error.array.parallel
            axes, batches, origin, secrets = read_sweep(job, overrides, command, format, self._context)
        wanted = commands.controller_for(self._context, controller, controller_keys)
        group = start(
            self._context,
            axes,
            batches,
            origin,
            secrets,
            parallel=parallel,
            metric=metric,
            maximize=maximize,
            on=on,
            cluster=cluster,
            setup=setup,
            yes=yes,
        )
        commands.hand_over(self._context, group.id, wanted, yes)
        return self._group_handle(group)

    def pipeline(
        self,
        job: Source = ".",
        overrides: Sequence[str] = (),
        *,
        after: Sequence[str] = (),
        on: str | None = None,
        cluster: str | None = None,
        command: Sequence[str] | None = None,
        setup: bool = False,
        format: str | None = None,
        yes: "Consent" = False,
        controller: str | None = None,
        controller_keys: Sequence[str] = (),
    ) -> "GroupHandle":
        """Like `run`, for a file with `steps`. A file with one job is a pipeline of one step.

        It starts once the jobs, sweeps or pipelines in `after` have succeeded. `yes` is asked now for every step.
        """
        from farcast.api import pipelines
        from farcast.workloads.pipelines.freezing import Options

        earlier = [self.find(one) for one in ([after] if isinstance(after, str) else after)]
        ids = [one.status().id for one in earlier]
        found, origin, secrets = pipelines.read_pipeline(job, overrides, command, format, self._context)
        options = Options(on=on, cluster=cluster, force_setup=setup, yes=yes, secrets=secrets, after=ids)
        wanted = commands.controller_for(self._context, controller, controller_keys)
        group = pipelines.begin(self._context, found, origin, options)
        commands.started(self._context, group.id, is_watched_over=wanted is not None)
        commands.hand_over(self._context, group.id, wanted, yes)
        return self._group_handle(group)

    def render(
        self,
        job: Source = ".",
        overrides: Sequence[str] = (),
        *,
        on: str | None = None,
        cluster: str | None = None,
        command: Sequence[str] | None = None,
        format: str | None = None,
    ) -> str:
        """What `run` would give the target's scheduler, such as a batch script. It makes no connection."""
        from farcast.api.sources import read
        from farcast.lifecycle.rendering import render

        found, origin, _ = read(job, overrides, command, format, self._context)
        return render(self._context, found, origin, on=on, cluster=cluster)

    def job(self, reference: str) -> JobHandle:
        """By id, a unique prefix of one, a name (its newest job) or `last`."""
        return self._handle(self._context.jobs.find(reference).id)

    def jobs(self, limit: int | None = None, *, refresh: bool = True) -> list[JobStatus]:
        """Newest first; with `limit`, that many and every older one that is active. `refresh` asks the nodes first.

        A sweep or suite is one row, whose `kind` says so.
        """
        if refresh:
            commands.catch_up(self._context)
        active = [job for job in self._context.jobs.open() if job.active] if limit is not None else []
        found = {job.id: job for job in self._context.jobs.ungrouped(limit) + active if not job.group}
        groups = self.groups(limit) + [self.group(group) for group in {*self._active_groups(active)}]
        if not groups:
            return list(found.values())
        found |= {group.id: group.status(refresh=False) for group in groups}
        rows = sorted(found.values(), key=lambda row: -row.created)
        return [row for position, row in enumerate(rows) if limit is None or position < limit or row.active]

    def find(self, reference: str) -> "JobHandle | GroupHandle":
        """Whichever of a job, a sweep and a suite this names. Of two with one name, it is the newer."""
        group = self._context.groups.find(reference)
        if group and group.id == reference:
            return self._group_handle(group)
        try:
            job = self._context.jobs.find(reference)
        except InputError:
            if group is None:
                raise
            return self._group_handle(group)
        if group is None or job.id == reference:
            return self._handle(job.id)
        if reference not in ("last", job.name, group.name):
            raise InputError(f"`{reference}` starts several ids: {job.id}, {group.id}. Type more.")
        is_meant = reference == group.name != job.name
        is_newer = reference in ("last", group.name) and (
            str(job.group).startswith(group.id) or group.created >= job.created
        )
        return self._group_handle(group) if is_meant or is_newer else self._handle(job.id)

    def group(self, reference: str) -> "GroupHandle":
        """A sweep or suite, by id, a unique prefix of one, a name (its newest) or `last`."""
        if (found := self._context.groups.find(reference)) is None:
            raise InputError(f"there is no sweep, suite or pipeline `{reference}`. `farcast jobs` lists them.")
        return self._group_handle(found)

    def groups(self, limit: int | None = None) -> "list[GroupHandle]":
        """Sweeps and suites, newest first."""
        return list(map(self._group_handle, self._context.groups.newest(limit)))

    def adopt(
        self, jobs: Sequence[str], *, on: str, folder: str | os.PathLike[str] = "."
    ) -> "list[JobHandle | GroupHandle]":
        """Takes over jobs or sweeps that `jobs_on` lists. Their outputs will go to `farcast-outputs` in `folder`."""
        return list(map(self.find, self._adopt(jobs, on, folder)))

    def trials_csv(self, groups: Sequence[str], metric: str | None = None, *, maximize: bool = False) -> str:
        """One table of these sweeps' trials, as comma-separated values. With `metric`, each one's best come first."""
        from farcast.model.groups import ranked
        from farcast.model.tables import as_csv

        return as_csv({one.id: ranked(one.trials(), metric, maximize=maximize) for one in map(self.group, groups)})

    def undelivered(self) -> list[JobStatus]:
        """The ended jobs whose outputs are only on their nodes, as far as is known without asking."""
        return self._context.jobs.undelivered()

    def clusters(self, *, refresh: bool = True) -> list[ClusterStatus]:
        if refresh:
            commands.catch_up(self._context)
        found = self._context.clusters.statuses()
        return self._with_power(found) if self._has_rented() else found

    def up(
        self,
        cluster: str | None = None,
        job: Source = ".",
        overrides: Sequence[str] = (),
        *,
        on: str | None = None,
        setup: bool = False,
        format: str | None = None,
        yes: "Consent" = False,
    ) -> JobHandle:
        """Makes or updates a cluster with the job's code, inputs and `setup`. The handle is of the job that does so."""
        from farcast.api.sources import read
        from farcast.lifecycle.clusters import setup_only

        found, origin, secrets = read(job, overrides, ["true"], format, self._context, bare_without_file=True)
        return self._submit(setup_only(found), origin, secrets, on=on, cluster=cluster, setup=setup, yes=yes)

    def cluster(self, name: str) -> ClusterStatus:
        self._context.clusters.require(name)
        return next(status for status in self._context.clusters.statuses() if status.name == name)

    def down(self, cluster: str, *, force: bool = False) -> None:
        """Fetches waiting outputs, runs `teardown` and deletes the workspaces. `force` cancels its active jobs."""
        commands.down(self._context, cluster, force=force)

    def shell_command(
        self, place: str, command: Sequence[str] = (), *, node: int = 0, terminal: bool = False, host: bool = False
    ) -> list[str]:
        """The arguments of a process that is a shell, or runs `command`, in a cluster's or job's workspace.

        While the job runs in Docker or Podman, that is inside its container, unless `host`.
        """
        from farcast.lifecycle.shells import shell_command

        return shell_command(self._context, self.job_at(place).id, node, command, terminal=terminal, host=host)

    def job_at(self, place: str) -> JobHandle:
        """A cluster's latest job, or else the job that `place` names."""
        from farcast.lifecycle.shells import job_at

        return self._handle(job_at(self._context, place))

    def set_secret(self, name: str, value: str) -> None:
        self._context.secrets.set(name, value)

    def remove_secret(self, name: str) -> None:
        self._context.secrets.remove(name)

    def secrets(self) -> dict[str, float]:
        """Each secret's name, and when it was set. Values are never given back."""
        return {name: self._context.secrets.changed(name) for name in self._context.secrets.names()}

    def targets(self) -> list[str]:
        from farcast.lifecycle.targets import Targets

        return Targets(self._context).names

    def doctor(self, targets: Sequence[str] = ()) -> list[Finding]:
        """Without `targets`, this machine and all of them."""
        from farcast.lifecycle.doctor import examine

        return examine(self._context, self._context.fleet, targets)

    def is_cloud(self, target: str) -> bool:
        """Returns whether the target's machines are rented. Raises InputError if there is no such target."""
        from farcast.fleet import is_for_rent
        from farcast.lifecycle.targets import Targets

        return is_for_rent(Targets(self._context).get(target))

    def test_cloud(self, cloud: str, *, yes: "Consent" = False) -> list[Finding]:
        """Rents the cloud's cheapest machine, runs a job, lets the machine end itself, and looks for what is left."""
        from farcast.api import cloud_test

        return cloud_test.run(self, self._context.fleet, cloud, yes)

    def test_target(self, target: str, overrides: Sequence[str] = ()) -> list[Finding]:
        """Runs a short job on a target that is not rented, and checks what it was given. `overrides` change the job."""
        from farcast.api import site_test

        return site_test.run(self, target, overrides)

    def gc(
        self,
        older_than: float = WEEK,
        *,
        force: bool = False,
        replaced: bool = False,
        dry_run: bool = False,
        only: Collection[str] | None = None,
    ) -> Cleanup:
        """Deletes jobs that ended at least `older_than` seconds ago, here and on their nodes.

        Jobs whose outputs exist nowhere else stay, unless `force`; with `replaced`, those go whose outputs were
        delivered and then overwritten by a later job's. `only` limits it to these ids.
        """
        from farcast.lifecycle.garbage import collect_garbage

        commands.catch_up(self._context, rentals=False)
        chosen = None if only is None else set(only)
        return collect_garbage(
            self._context, older_than=older_than, force=force, replaced=replaced, dry_run=dry_run, only=chosen
        )

    def _submit(
        self,
        job: "Job",
        origin: str,
        secrets: Mapping[str, str],
        *,
        on: str | None,
        yes: "Consent",
        cluster: str | None = None,
        setup: bool = False,
        interactive: bool = False,
    ) -> JobHandle:
        from farcast.lifecycle.actions.submit import submit

        identifier = submit(
            self._context,
            job,
            origin,
            on=on,
            cluster=cluster,
            force_setup=setup,
            given_secrets=secrets,
            yes=yes,
            meanwhile=commands.load,
            interactive=interactive,
        )
        return self._handle(commands.submitted(self._context, identifier))

    def _active_groups(self, jobs: Sequence[JobStatus]) -> list[str]:
        """A pipeline may be waiting with no job of its own."""
        return [*(outermost(job.group) for job in jobs if job.group), *self._context.groups.unfinished()]

    def _handle(self, job: str) -> JobHandle:
        return JobHandle(self._context, job, owner=self)

    def _group_handle(self, group: "Group") -> "GroupHandle":
        from farcast.api.group import GroupHandle

        return GroupHandle(self._context, group, owner=self)


def _log(event: Event) -> None:
    if isinstance(event, Notice):
        import logging

        logging.getLogger("farcast").log(logging.WARNING if event.warning else logging.INFO, "%s", event.message)
