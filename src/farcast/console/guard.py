"""Checks every request's host, origin and token, and adds security headers to every response."""

import re
from collections.abc import Collection
from urllib.parse import quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from farcast.console.access import Access, same
from farcast.console.problems import is_for_a_program, problem
from farcast.console.rendering import render

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_LARGEST_BODY = 2**20
_COOKIE_SECONDS = 30 * 86400


class Guard:
    def __init__(self, app: ASGIApp, access: Access, names: Collection[str], origin: str) -> None:
        self._app = app
        self._access = access
        self._names = names
        self._origin = origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if scope["type"] == "http":
            await (self._intercept(Request(scope)) or self._app)(scope, receive, send_guarded)

    def _intercept(self, request: Request) -> Response | None:
        headers, access = request.headers, self._access
        host = headers.get("host", "").lower()
        named = re.fullmatch(r"(?:\[([0-9a-f:]+)\]|([^:]+))(?::[0-9]+)?", host)
        if not named or (named[1] or named[2]) not in self._names:
            return PlainTextResponse("The console is not known by this name. Start it with `--url`.\n", 421)
        if headers.get("origin") not in (None, self._origin, f"{request.scope['scheme']}://{host}"):
            return problem(403, "this request comes from another site.")
        is_reading = request.method in ("GET", "HEAD")
        if is_reading and request.scope["path"].startswith("/static/"):
            return None
        is_page = is_reading and not is_for_a_program(request)
        # A link may lead to a page. Nothing else may come from another site, or from another port of this host.
        is_followed_link = is_page and headers.get("sec-fetch-dest") == "document"
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_followed_link:
            return problem(403, "this request comes from another site.")
        if is_page and "token" in request.query_params:
            return self._sign_in(request)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and same(bearer.strip(), access.token)):
            if not same(request.cookies.get(access.cookie, ""), access.session):
                return _refusal(request, wrong=False) if is_page else _no_token()
            if not (is_reading or same(headers.get("x-farcast-csrf", ""), access.csrf)):
                return problem(403, "this request lacks the page's CSRF token. Load the page again.")
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _LARGEST_BODY:
            return problem(413, "a request's body has at most 1 MB, and states its length.")
        return None

    def _sign_in(self, request: Request) -> Response:
        access = self._access
        is_signed_in = same(request.cookies.get(access.cookie, ""), access.session)
        if not (access.admits(request.query_params["token"].strip()) or is_signed_in):
            return _refusal(request, wrong=True)
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        response = RedirectResponse(f"/{quote(request.scope['path'].lstrip('/'))}{query and '?'}{query}", 303)
        is_secure = request.scope["scheme"] == "https" or f"https://{request.headers['host'].lower()}" == self._origin
        # Not Strict, or a link from a notification would open without the cookie.
        response.set_cookie(
            access.cookie, access.session, _COOKIE_SECONDS, secure=is_secure, httponly=True, samesite="lax"
        )
        return response


def _refusal(request: Request, *, wrong: bool) -> Response:
    return render(request, "sign-in.html", 401, wrong=wrong)


def _no_token() -> Response:
    response = problem(401, "send `Authorization: Bearer TOKEN`. `farcast console --print-token` prints the token.")
    response.headers["www-authenticate"] = "Bearer"
    return response
