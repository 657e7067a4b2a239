"""The record of clusters."""

import msgspec

from farcast.model.errors import InputError, suggest
from farcast.model.launch import Cluster
from farcast.model.status import ACTIVE, ClusterStatus
from farcast.store.database import Database


class Clusters:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, name: str) -> Cluster | None:
        rows = self._database.query("SELECT body FROM clusters WHERE name = ?", (name,))
        return msgspec.json.decode(rows[0][0], type=Cluster) if rows else None

    def require(self, name: str) -> Cluster:
        cluster = self.get(name.encode(errors="replace").decode())
        if cluster is None:
            advice = suggest(name, (status.name for status in self.statuses())) or " `farcast clusters` lists them."
            raise InputError(f"there is no cluster `{name}`.{advice}")
        return cluster

    def use(self, cluster: Cluster, hosts: list[str], now: float) -> None:
        """Records that a job is going to these hosts, adding them to those that other commands have recorded."""
        with self._database.transaction():
            known = self.get(cluster.name) or cluster
            body = msgspec.structs.replace(
                known, target=cluster.target, hosts=tuple(dict.fromkeys([*hosts, *known.hosts]))
            )
            self._database.query(
                "INSERT INTO clusters VALUES (?, ?, ?, ?)"
                " ON CONFLICT (name) DO UPDATE SET body = excluded.body, used = excluded.used",
                (cluster.name, msgspec.json.encode(body), now, now),
            )

    def created(self, name: str) -> float:
        return float(self._database.query("SELECT created FROM clusters WHERE name = ?", (name,))[0][0])

    def remove(self, name: str) -> None:
        self._database.query("DELETE FROM clusters WHERE name = ?", (name,))

    def statuses(self) -> list[ClusterStatus]:
        """Returns the most recently used first."""
        active = dict(
            self._database.query(f"SELECT cluster, count(*) FROM jobs WHERE open AND state IN {ACTIVE} GROUP BY 1")
        )
        rows = self._database.query("SELECT body, created, used FROM clusters ORDER BY used DESC")
        return [
            ClusterStatus(
                name=cluster.name,
                target=cluster.target.name,
                hosts=cluster.hosts,
                implicit=cluster.implicit,
                active_jobs=active.get(cluster.name, 0),
                created=created,
                last_used=used,
            )
            for body, created, used in rows
            for cluster in [msgspec.json.decode(body, type=Cluster)]
        ]
