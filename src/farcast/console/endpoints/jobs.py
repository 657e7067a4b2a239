"""Jobs and their outputs."""

from typing import Annotated, get_args

import msgspec
from fastapi import Depends, Query
from pydantic import Field
from starlette.responses import Response

from farcast.console.backend import Shared
from farcast.console.endpoints.downloads import DESCRIBED, download
from farcast.console.endpoints.routing import Api, Body, Done, Spending
from farcast.model.differences import Difference
from farcast.model.errors import InputError
from farcast.model.history import Artifact, History
from farcast.model.listing import Choices, JobFilter, JobPage
from farcast.model.ports import Forward
from farcast.model.status import JobStatus, State

api = Api("Jobs")


class Cancel(Body):
    force: bool = Field(False, description="Count it as cancelled even if no node can be told.")


class Rerun(Spending):
    on: str | None = Field(default=None, description="Another target.")
    cluster: str | None = None
    setup: bool = Field(default=False, description="Run `setup` even where it has run.")


class RerunJob(Rerun):
    overrides: list[str] = Field(default=[], description="Settings to change, each as `key=value`.")
    continuing: bool = Field(default=False, description="Start with the job's outputs where it wrote them.")


class JobFile(msgspec.Struct):
    text: str


async def _wanted(
    q: Annotated[str, Query(max_length=200, description="A part of the name, or the start of the id.")] = "",
    state: Annotated[str, Query(description="One of the states of a job.")] = "",
    target: str = "",
    project: str = "",
    group: Annotated[str, Query(description="The id of a sweep or suite.")] = "",
) -> JobFilter:
    given = {"text": q.strip(), "state": state, "target": target, "project": project, "group": group}
    try:
        return msgspec.convert({name: value for name, value in given.items() if value}, JobFilter)
    except msgspec.ValidationError:
        raise InputError(f"there is no state `{state}`. Use {', '.join(get_args(State))}.") from None


Wanted = Annotated[JobFilter, Depends(_wanted)]
Before = Annotated[float | None, Query(allow_inf_nan=False, description="The `next` of the page before.")]


@api.route("GET", "/jobs")
def list_jobs(
    backend: Shared, wanted: Wanted, before: Before = None, limit: Annotated[int, Query(ge=1, le=1000)] = 50
) -> JobPage:
    """A page of jobs, newest first. Without a filter, a sweep or suite is one row."""
    return backend.client.job_page(wanted, before=before, limit=limit)


@api.route("GET", "/filters")
def list_filters(backend: Shared) -> Choices:
    """The targets, projects and groups that jobs have."""
    return backend.client.job_choices()


@api.route("GET", "/jobs/{job}")
def get_job(backend: Shared, job: str) -> JobStatus:
    """Finds a job by its id, the start of its id, its name or `last`."""
    return backend.job(job).status(refresh=False)


@api.route("GET", "/jobs/{job}/file")
def get_job_file(backend: Shared, job: str) -> JobFile:
    """The native job file that it runs, with every override applied."""
    return JobFile(backend.job(job).file())


@api.route("GET", "/jobs/{job}/history", waits=True)
def get_history(backend: Shared, job: str) -> History:
    """Its stages, its attempts, and its use of CPU, memory and GPUs."""
    return backend.job(job).history()


@api.route("GET", "/jobs/{job}/diff/{other}", waits=True)
def get_difference(backend: Shared, job: str, other: str) -> Difference:
    """The settings, package versions and submitted files in which the other job differs from this one."""
    return backend.job(job).diff(backend.job(other))


@api.route("POST", "/jobs/{job}/forward", waits=True)
def forward_ports(backend: Shared, job: str) -> list[Forward]:
    """Makes its `ports` reachable on the loopback of the console's machine, until the job or the console ends."""
    return backend.forward(job)


@api.route("GET", "/jobs/{job}/outputs", waits=True)
def list_outputs(backend: Shared, job: str) -> list[Artifact]:
    """Its output files, here or on its nodes."""
    return backend.job(job).artifacts()


@api.router.get("/jobs/{job}/outputs/{key}", operation_id="get_output", response_class=Response, responses=DESCRIBED)
async def get_output(backend: Shared, job: str, key: str) -> Response:
    """One file, by the `key` of its entry."""
    artifact, chunks = await backend.run_slow(lambda: backend.job(job).open_artifact(key))
    return await download(backend, artifact.path.rpartition("/")[2], chunks, None if artifact.host else artifact.size)


@api.route("POST", "/jobs/{job}/cancel", waits=True)
def cancel_job(backend: Shared, job: str, body: Cancel | None = None) -> Done:
    """Cancels the job, and answers once its nodes have been told."""
    with backend.recording_client() as (client, notices):
        client.job(backend.job(job).id).cancel(wait=False, force=bool(body and body.force))
    return Done(notices)


@api.route("POST", "/jobs/{job}/resume", waits=True)
def resume_job(backend: Shared, job: str) -> Done:
    """Delivers the outputs that its nodes still hold."""
    with backend.recording_client() as (client, notices):
        client.job(backend.job(job).id).resume()
    return Done(notices)


@api.route("POST", "/jobs/{job}/rerun", waits=True)
def rerun_job(backend: Shared, job: str, body: RerunJob | None = None) -> Done:
    """Starts a new job with the same files, and the same settings or others."""
    how = body or RerunJob()
    with backend.recording_client() as (client, notices):
        again = client.job(backend.job(job).id).rerun(
            how.overrides, continuing=how.continuing, on=how.on, cluster=how.cluster, setup=how.setup, yes=how.agree
        )
    return Done(notices, again.id)
