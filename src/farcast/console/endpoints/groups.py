"""Sweeps, suites and pipelines."""

from typing import Annotated

import msgspec
from fastapi import Query
from pydantic import Field

from farcast.console.backend import Shared
from farcast.console.endpoints.jobs import Cancel, Rerun
from farcast.console.endpoints.routing import Api, Done
from farcast.model.groups import Group, Trial
from farcast.model.status import JobStatus

api = Api("Sweeps and suites")


class GroupDetail(msgspec.Struct):
    group: Group
    status: JobStatus
    trials: list[Trial]


class RerunSweep(Rerun):
    failed: bool = Field(default=False, description="Only the trials that did not succeed.")


@api.route("GET", "/groups")
def list_groups(backend: Shared, limit: Annotated[int, Query(ge=1, le=1000)] = 50) -> list[JobStatus]:
    """Lists sweeps, suites and pipelines, newest first."""
    return [group.status(refresh=False) for group in backend.client.groups(limit)]


@api.route("GET", "/groups/{group}")
def get_group(backend: Shared, group: str) -> GroupDetail:
    """One group, with each trial's parameters, state and metrics."""
    found = backend.group(group)
    return GroupDetail(found.group, found.status(refresh=False), found.trials(refresh=False))


@api.route("POST", "/groups/{group}/cancel", waits=True)
def cancel_group(backend: Shared, group: str, body: Cancel | None = None) -> Done:
    """Stops the trials that run, and starts no more."""
    with backend.recording_client() as (client, notices):
        client.group(backend.group(group).id).cancel(wait=False, force=bool(body and body.force))
    return Done(notices)


@api.route("POST", "/groups/{group}/resume", waits=True)
def resume_group(backend: Shared, group: str) -> Done:
    """Delivers the outputs that its nodes still hold."""
    with backend.recording_client() as (client, notices):
        client.group(backend.group(group).id).resume()
    return Done(notices)


@api.route("POST", "/groups/{group}/rerun", waits=True)
def rerun_sweep(backend: Shared, group: str, body: RerunSweep | None = None) -> Done:
    """Starts a new sweep with the same files."""
    how = body or RerunSweep()
    with backend.recording_client() as (client, notices):
        sweep = client.group(backend.group(group).id)
        again = sweep.rerun(failed=how.failed, on=how.on, cluster=how.cluster, setup=how.setup, yes=how.agree)
    return Done(notices, again.id)
