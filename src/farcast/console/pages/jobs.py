"""The list of jobs, and a job's page."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, HTTPException, Query
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from farcast.console.backend import Backend, Shared
from farcast.console.endpoints.jobs import Before, Wanted
from farcast.console.pages import charts
from farcast.console.pages.usage import usage_charts
from farcast.console.rendering import is_update, render
from farcast.model.errors import FarcastError
from farcast.model.history import Artifact
from farcast.model.listing import JobFilter
from farcast.model.status import JobStatus, State

router = APIRouter()

Tab = Literal["log", "outputs", "attempts", "versions", "file", "diff"]
_FILES_SHOWN = 200


@router.get("/")
def jobs_page(request: Request, backend: Shared, wanted: Wanted, before: Before = None) -> Response:
    return render(
        request,
        "jobs.html",
        page=backend.client.job_page(wanted, before=before),
        choices=backend.client.job_choices(),
        states=get_args(State),
        is_filtered=wanted != JobFilter(),
    )


@router.get("/jobs/{job}")
async def job_page(
    request: Request,
    backend: Shared,
    job: str,
    tab: Tab = "log",
    folder: str = "",
    page: Annotated[int, Query(ge=0)] = 0,
    trial: int | None = None,
    against: str = "",
) -> Response:
    if trial is not None:
        return await backend.run_slow(lambda: _trial_page(request, backend, job, trial))
    return await backend.run_slow(lambda: _job_page(request, backend, job, tab, folder, page, against))


def _trial_page(request: Request, backend: Backend, reference: str, number: int) -> Response:
    status = (handle := backend.job(reference)).status(refresh=False)
    sweep = backend.group(status.group) if status.group else None
    trial = next((one for one in sweep.trials(refresh=False) if one.number == number), None) if sweep else None
    if sweep is None or trial is None:
        raise HTTPException(404, f"job {handle.id} has no trial {number}.")
    if trial.job and trial.job != reference and not is_update(request):  # Another worker has taken the trial over.
        return RedirectResponse(f"/jobs/{trial.job}?trial={number}")
    return render(request, "trial.html", job=status, group=sweep.group, trial=trial, launch=handle.log().attempt)


def _job_page(
    request: Request, backend: Backend, reference: str, tab: Tab, folder: str, page: int, against: str
) -> Response:
    try:
        handle = backend.job(reference)
    except HTTPException:
        with contextlib.suppress(HTTPException):
            return RedirectResponse(f"/groups/{backend.group(reference).id}")
        raise
    if handle.id != reference:  # A name, or `last`, would come to mean another job while the page is open.
        return RedirectResponse(f"/jobs/{handle.id}?{request.url.query}".rstrip("?"))
    status, history, now = handle.status(refresh=False), handle.history(refresh=is_update(request)), time.time()
    taken: dict[str, float] = {}
    for stage in history.stages:
        taken[stage.name] = taken.get(stage.name, 0) + (stage.end or now) - stage.start
    values: dict[str, Any] = {"others": [], "difference": None, "files_shown": _FILES_SHOWN}
    if tab == "log":
        values = {"usage": usage_charts(history.usage), "launch": handle.log().attempt}
    elif tab == "file":
        values = {"text": handle.file()}
    elif tab == "diff" and not is_update(request):
        values |= _comparison(backend, status, against)
    elif tab == "outputs":
        try:
            artifacts, problem = handle.artifacts(), None
        except FarcastError as error:
            artifacts, problem = [], str(error)
        entries = _folder(artifacts, folder)
        values = {"artifacts": artifacts, "problem": problem, "folder": folder, "page": page}
        values |= {
            "entries": entries[page * _FILES_SHOWN :][:_FILES_SHOWN],
            "pages": math.ceil(len(entries) / _FILES_SHOWN),
        }
    return render(
        request,
        "job.html",
        job=status,
        history=history,
        warnings=handle.warnings(),
        timeline=charts.timeline(history.stages, now),
        taken=taken,
        spend=handle.cost(),
        tab=tab,
        ports=handle.ports,
        forwarded=forwarding.ports if (forwarding := backend.forwardings.get(handle.id)) else [],
        **values,
    )


def _comparison(backend: Backend, job: JobStatus, against: str) -> dict[str, Any]:
    """Without `against`, it compares with the project's job before this one."""
    wanted = JobFilter(project=job.project)
    earlier = backend.client.job_page(wanted, before=job.created).jobs
    others = {one.id: one for one in (*backend.client.job_page(wanted).jobs, *earlier) if one.id != job.id}
    other = against or (earlier[0].id if earlier else None)
    difference = backend.job(other).diff(backend.job(job.id)) if other else None
    return {"others": list(others.values()), "difference": difference}


def _folder(artifacts: Sequence[Artifact], folder: str) -> list[tuple[str, list[Artifact]]]:
    """Lists a folder's direct entries, subfolders first. A subfolder's name ends in `/`, and it has all its files."""
    entries: dict[str, list[Artifact]] = {}
    for artifact in artifacts:
        if artifact.path.startswith(folder):
            name, slash, _ = artifact.path[len(folder) :].partition("/")
            entries.setdefault(name + slash, []).append(artifact)
    folders = [(name, held) for name, held in entries.items() if name.endswith("/")]
    return folders + [(name, [one]) for name, held in entries.items() if not name.endswith("/") for one in held]
