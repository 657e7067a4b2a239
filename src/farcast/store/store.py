"""The records of one home. Each is loaded on first use, because start-up is most of a warm launch."""

import functools
from typing import TYPE_CHECKING

from farcast.store.controllers import Controllers
from farcast.store.database import Database
from farcast.store.home import Home
from farcast.store.jobs import Jobs

if TYPE_CHECKING:
    from farcast.runner.shared.files import Lock
    from farcast.store.clusters import Clusters
    from farcast.store.deliveries import Deliveries
    from farcast.store.groups import Groups
    from farcast.store.secrets import Secrets


class Store:
    def __init__(self, home: str | None) -> None:
        self.home = Home(home)
        self.database = Database(self.home)
        self.jobs = Jobs(self.database)
        self.controllers = Controllers(self.database)

    @functools.cached_property
    def clusters(self) -> "Clusters":
        from farcast.store.clusters import Clusters

        return Clusters(self.database)

    @functools.cached_property
    def deliveries(self) -> "Deliveries":
        from farcast.store.deliveries import Deliveries

        return Deliveries(self.database)

    @functools.cached_property
    def groups(self) -> "Groups":
        from farcast.store.groups import Groups

        return Groups(self.database)

    @functools.cached_property
    def secrets(self) -> "Secrets":
        from farcast.store.secrets import Secrets

        return Secrets(self.home)

    def job_file(self, job: str, name: str) -> str:
        return self.home.file("jobs", job, name)

    def job_lock(self, job: str, name: str = "lock") -> "Lock":
        """The default lock is held by the one command that submits, relaunches or collects the job."""
        from farcast.runner.shared.files import Lock

        return Lock(self.job_file(job, name))
