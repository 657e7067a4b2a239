"""Which targets exist, and which of them a job may go to."""

import os
import re

from farcast import plugins
from farcast.fleet import CLOUD, PROVIDERS, is_for_rent
from farcast.formats.config import Config
from farcast.lifecycle.context import SCHEDULERS, scheduler_class
from farcast.model.errors import InputError, suggest
from farcast.model.job import Job
from farcast.model.launch import Cluster, Target
from farcast.store.store import Store
from farcast.transport.channel import SSH_ADDRESS

LOCAL = "local"
_CLUSTER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,119}")


class Targets:
    def __init__(self, store: Store) -> None:
        self._path = store.home.config
        self._config = Config(self._path)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([LOCAL, *self._config.names]))

    def get(self, name: str, job: Job | None = None) -> Target:
        """`job` may know the user and the account at a supercomputer."""
        return _bound(self._named(name), job)

    def _named(self, name: str) -> Target:
        if name in self._config.names:
            return self._config.target(
                name, lambda kind: plugins.load(SCHEDULERS, kind).Settings, lambda: plugins.names(SCHEDULERS)
            )
        if name == LOCAL:
            return Target(LOCAL, LOCAL)
        if name.startswith("ssh://"):
            hosts = [host.removeprefix("ssh://").rstrip("/") for host in name.split(",")]
            if not all(re.match(SSH_ADDRESS, host) and host.isprintable() for host in hosts):
                raise InputError(f"{name!r} is no SSH address. Write `ssh://[user@]host[:port]`, with commas for more.")
            return Target(name, "ssh", {"hosts": [{"host": host} for host in hosts]})
        if name == CLOUD or name in plugins.own_names(PROVIDERS):
            return Target(name, CLOUD)
        from farcast.schedulers.batch import sites

        if site := sites.preset(name):
            return site
        if len(alike := [target for target in map(self._named, self.names) if target.type == name]) == 1:
            return alike[0]
        if name in plugins.names(PROVIDERS):
            return Target(name, CLOUD)
        advice = suggest(name, [*self.names, *plugins.names(PROVIDERS)]) or (
            f" Use {', '.join(f'`{known}`' for known in self.names)} or `ssh://{name}`, or add it to {self._path}."
        )
        raise InputError(f"there is no target `{name}`.{advice}")

    def current(self, stored: Target) -> Target:
        """Returns the target that a cluster goes on with, now that the configuration may have changed."""
        if is_for_rent(stored) or stored.name not in self._config.names:
            return stored
        configured = self._named(stored.name)
        return scheduler_class(configured).updated(stored, configured)

    def candidates(self, job: Job) -> list[Target]:
        """Lists the targets for a job that names none, in the order to try them.

        This machine is first, and the clouds are last.
        """
        found = [self._named(name) for name in self.names]
        # A supercomputer's hours are spent only by a job that names it.
        found = [_bound(t, job) for t in found if not t.settings.get("site") or t.name in job.resources.clouds]
        rented = [Target(CLOUD, CLOUD)]
        if clouds := job.resources.clouds:
            if not any(cloud in plugins.names(PROVIDERS) for cloud in clouds):
                rented = []
            found = [target for target in found if target.type in clouds or target.name in clouds]
            if not (found or rented):
                raise InputError(
                    f"this job asks for {' or '.join(clouds)}, and there is no such target. "
                    f"Choose one with `--on`: {', '.join(self.names)} or ssh://HOST."
                )
        # Several nodes on this machine are for debugging, which nobody means unless there is nothing else.
        return sorted(found, key=lambda target: job.nodes > 1 and scheduler_class(target).is_one_machine) + rented


def destinations(store: Store, job: Job, project: str, on: str | None, name: str | None) -> list[Cluster]:
    """Returns the clusters that the job may go to, best first. Those that do not exist yet have no hosts."""
    targets = Targets(store)
    if name is not None and not _CLUSTER_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a cluster. Use letters, digits, `.`, `_` and `-`.")
    if name is not None and (known := store.clusters.get(name)):
        if on not in (None, known.target.name, CLOUD if is_for_rent(known.target) else None):
            raise InputError(
                f"the cluster `{name}` is on {known.target.name}, not {on}. Leave out `--on`, or choose another name."
            )
        return [Cluster(name=name, target=targets.current(known.target), implicit=known.implicit, hosts=known.hosts)]
    chosen = on or job.target
    found = []
    for target in [targets.get(chosen, job)] if chosen else targets.candidates(job):
        own_name = name or f"{slug(target.name.removeprefix('ssh://'), 50)}-{project}"
        known = store.clusters.get(own_name)
        found.append(Cluster(name=own_name, target=target, implicit=name is None, hosts=known.hosts if known else ()))
    return found


def _bound(target: Target, job: Job | None) -> Target:
    return target if is_for_rent(target) else scheduler_class(target).bind(target, job)


def slug(text: str, longest: int) -> str:
    """Safe as a file name, and different for different texts."""
    plain = re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-._")[:longest] or "x"
    return plain if plain == text else f"{plain}-{_short_hash(text)}"


def project_of(job: Job, origin: str) -> str:
    """Jobs of one project share workspaces. Folders that merely have the same name do not."""
    if job.project:
        return slug(job.project, 50)
    folder = os.path.realpath(os.path.expanduser(job.workdir.path)) if job.workdir and job.workdir.path else origin
    name = re.sub(r"[^A-Za-z0-9._]+", "-", os.path.basename(folder)).strip("-._")[:40] or "job"
    return f"{name}-{_short_hash(folder)}"


def _short_hash(text: str) -> str:
    from farcast.runner.protocol.manifest import digest_of

    return digest_of(os.fsencode(text))[:6]
