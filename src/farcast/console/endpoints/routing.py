"""Lets FastAPI serve and describe the model's own types, which are msgspec's and not pydantic's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import msgspec
from fastapi import APIRouter, FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from farcast import __version__
from farcast.console.problems import ConsentError, Problem, as_json
from farcast.model.clouds import Plan

Handler = TypeVar("Handler", bound=Callable[..., Any])

_REFERENCE = "#/components/schemas/{name}"
_answers: list[Any] = [Problem]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", str_max_length=200_000)


class Spending(Body):
    max_price_per_hour: float = Field(
        default=0, ge=0, description="The most dollars an hour. A dearer plan is returned with status 402."
    )

    def agree(self, plan: Plan) -> bool:
        if plan.most_per_hour > self.max_price_per_hour:
            raise ConsentError(plan)
        return True


class Done(msgspec.Struct):
    notices: list[str]
    """What Farcast said while it worked."""
    job: str | None = None
    """The id of the job or sweep that it started."""


class Api:
    def __init__(self, topic: str) -> None:
        errors: dict[int | str, dict[str, Any]] = {"default": {"description": "What went wrong", **_content(Problem)}}
        self.router = APIRouter(prefix="/api/v1", tags=[topic], responses=errors)

    def route(self, method: str, path: str, *, waits: bool = False) -> Callable[[Handler], Handler]:
        """Registers a blocking handler, whose return type is the answer's schema.

        `waits` marks a handler that may wait for a node or a cloud.
        """

        def register(handler: Handler) -> Handler:
            async def endpoint(**arguments: Any) -> Response:
                run = arguments["backend"].run_slow if waits else anyio.to_thread.run_sync
                return Response(await run(lambda: as_json(handler(**arguments))), media_type="application/json")

            signature = inspect.signature(handler)
            endpoint.__signature__ = signature.replace(return_annotation=Response)  # type: ignore[attr-defined]
            _answers.append(signature.return_annotation)
            self.router.add_api_route(
                path,
                endpoint,
                methods=[method],
                name=handler.__name__,
                operation_id=handler.__name__,
                description=inspect.getdoc(handler),
                openapi_extra={"responses": {"200": _content(signature.return_annotation)}},
            )
            return handler

        return register


@functools.cache
def document(app: FastAPI) -> dict[str, Any]:
    described = get_openapi(title="Farcast", version=__version__, routes=app.routes)
    components = described["components"]
    components["schemas"] |= msgspec.json.schema_components(_answers, ref_template=_REFERENCE)[1]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return described | {"security": [{"token": []}]}


def _content(kind: Any) -> dict[str, Any]:
    (schema,), _ = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    return {"content": {"application/json": {"schema": schema}}}


api = Api("Monitoring")


@api.route("GET", "/openapi.json")
def describe_api(request: Request) -> dict[str, Any]:
    """This API, as an OpenAPI document."""
    return document(request.app)
