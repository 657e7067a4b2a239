"""Errors, as JSON for programs and as a page for people."""

import json

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from farcast.console.rendering import render
from farcast.model.clouds import Plan
from farcast.model.errors import FarcastError, InputError


class Problem(msgspec.Struct, omit_defaults=True):
    error: str
    plan: Plan | None = None
    """With 402: what would be rented."""


class ConsentError(Exception):
    """Money would be spent that the request has not agreed to."""

    def __init__(self, plan: Plan) -> None:
        super().__init__("this rents machines. Repeat it with a `max_price_per_hour` that covers each offer.")
        self.plan = plan


HANDLED = (HTTPException, RequestValidationError, ConsentError, FarcastError, OSError)


def as_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A path that is not UTF-8, which only the standard library can escape.
        return json.dumps(msgspec.to_builtins(value)).encode()


def is_for_a_program(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/api/") or request.scope["path"] == "/metrics")


def problem(status: int, message: str, plan: Plan | None = None) -> Response:
    return Response(as_json(Problem(message, plan)), status, media_type="application/json")


async def answer(request: Request, error: Exception) -> Response:
    if isinstance(error, ConsentError):
        return problem(402, str(error), error.plan)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):  # The library's own answer quotes the input, which may be a secret.
        found = (f"`{'.'.join(map(str, one['loc'][1:])) or 'body'}`: {one['msg']}." for one in error.errors())
        status, message = 400, " ".join(found)
    else:
        status, message = 400 if isinstance(error, InputError) else 503, str(error)
    if is_for_a_program(request):
        return problem(status, message)
    return render(request, "error.html", status, code=status, message=message)
