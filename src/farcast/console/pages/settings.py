"""Secrets, storage, targets, and the API's reference."""

from typing import Any, Literal

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from farcast.console.backend import Shared
from farcast.console.endpoints.routing import document
from farcast.console.endpoints.settings import examine_targets
from farcast.console.rendering import is_update, render
from farcast.model.buckets import SECRETS
from farcast.model.status import Finding

router = APIRouter()


@router.get("/secrets")
def secrets_page(request: Request, backend: Shared) -> Response:
    return render(request, "secrets.html", secrets=backend.client.secrets())


@router.get("/storage")
def storage_page(request: Request, backend: Shared, kind: Literal["s3", "gs", "az"] = "s3") -> Response:
    return render(request, "storage.html", buckets=backend.client.buckets(), kind=kind, secrets=SECRETS[kind])


@router.get("/targets")
async def targets_page(request: Request, backend: Shared) -> Response:
    subjects: dict[str, list[Finding]] = {}
    if is_update(request):
        for finding in await backend.run_slow(lambda: examine_targets(backend)):
            subjects.setdefault(finding.subject, []).append(finding)
    return render(request, "targets.html", subjects=subjects)


@router.get("/api")
def api_page(request: Request) -> Response:
    described = document(request.app)
    topics: dict[str, list[tuple[str, str, dict[str, Any]]]] = {}
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            topics.setdefault(operation["tags"][0], []).append((method.upper(), path, operation))
    return render(request, "api.html", topics=topics, schemas=described["components"]["schemas"], base=request.base_url)
