"""Clusters, what they cost, and what could be rented."""

from typing import Annotated, Literal

import msgspec
from fastapi import HTTPException, Query
from pydantic import Field

from farcast.api.client import Client
from farcast.console.backend import Shared
from farcast.console.endpoints.routing import Api, Body, Done, Spending
from farcast.model.clouds import DailySpend, GpuPrice, Spend
from farcast.model.status import ClusterStatus, JobStatus

api = Api("Machines")

Days = Annotated[int, Query(ge=1, le=366)]


class Down(Body):
    force: bool = Field(False, description="Cancel its active jobs, and go on if a step fails.")
    may_lose: list[str] = Field([], description="With `force`: each job whose outputs are only on the cluster.")


class Prices(msgspec.Struct):
    prices: list[GpuPrice]
    fetched: dict[str, float]
    """When each cloud's prices were fetched."""


@api.route("GET", "/clusters")
def list_clusters(backend: Shared) -> list[ClusterStatus]:
    """Lists the clusters, the most recently used first."""
    return backend.client.clusters(refresh=False)


@api.route("GET", "/clusters/{name}/undelivered")
def list_undelivered(backend: Shared, name: str) -> list[JobStatus]:
    """The ended jobs whose outputs exist only on this cluster."""
    return _undelivered(backend.client, name)


@api.route("POST", "/clusters/{name}/stop", waits=True)
def stop_cluster(backend: Shared, name: str) -> Done:
    """Stops its rented machines, and keeps their disks."""
    with backend.recording_client() as (client, notices):
        client.stop(name)
    return Done(notices)


@api.route("POST", "/clusters/{name}/start", waits=True)
def start_cluster(backend: Shared, name: str, body: Spending | None = None) -> Done:
    """Starts its machines again."""
    with backend.recording_client() as (client, notices):
        client.start(name, yes=(body or Spending()).agree)
    return Done(notices)


@api.route("POST", "/clusters/{name}/down", waits=True)
def delete_cluster(backend: Shared, name: str, body: Down | None = None) -> Done:
    """Delivers waiting outputs, runs `teardown` and deletes the cluster.

    With `force`, it answers 409 if that would lose outputs of jobs that `may_lose` does not name.
    """
    with backend.recording_client() as (client, notices):
        if body and body.force:
            client.clusters()  # A job may have ended since the last look.
            if unnamed := [job.id for job in _undelivered(client, name) if job.id not in body.may_lose]:
                raise HTTPException(409, f"{name} has the only copy of the outputs of {', '.join(unnamed)}.")
        client.down(name, force=bool(body and body.force))
    return Done(notices)


@api.route("GET", "/cost")
def get_cost(backend: Shared, by: Literal["job", "cluster", "project"] = "cluster") -> list[Spend]:
    """Estimates from list prices, dearest first."""
    return backend.client.cost(by, refresh=False)


@api.route("GET", "/cost/daily")
def get_daily_cost(backend: Shared, days: Days = 30) -> list[DailySpend]:
    """Estimates for each day, project and cloud."""
    return backend.client.daily_cost(days)


@api.route("GET", "/gpus", waits=True)
def find_gpus(
    backend: Shared,
    name: Annotated[str, Query(description="Such as `H100` or `H100:8`.")] = "",
    cloud: str = "",
    region: Annotated[str, Query(description="A region, or an area such as `eu`.")] = "",
) -> Prices:
    """Each cloud's lowest price for each accelerator."""
    clouds, regions = ([word.strip()] if word.strip() else [] for word in (cloud, region))
    return Prices(*backend.client.gpus(name.strip() or None, clouds=clouds, regions=regions))


def _undelivered(client: Client, name: str) -> list[JobStatus]:
    return [job for job in client.undelivered() if job.cluster == name]
