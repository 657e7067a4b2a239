"""Draws a template. Every value is escaped, so names, logs and paths stay text."""

import os
import re
import time
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import Response

from farcast import __version__
from farcast.model.status import JobStatus
from farcast.model.units import counted, format_bytes, format_dollars, format_duration


def render(request: Request, template: str, status_code: int = 200, /, **values: Any) -> Response:
    def link(**changes: object) -> str:
        """This page's URL with these query parameters changed. None removes one."""
        query = {name: value for name, value in {**request.query_params, **changes}.items() if value not in (None, "")}
        return f"?{urlencode(query)}"

    text = _templates.get_template(template).render(
        csrf=request.app.state.csrf if "app" in request.scope else "",
        theme=request.cookies.get("farcast-theme", ""),
        query=request.query_params,
        link=link,
        now=time.time(),
        **values,
    )
    return Response(text.encode(errors="replace"), status_code, media_type="text/html")


def is_update(request: Request) -> bool:
    """Whether the page's script sent this request.

    Only such a request may wait for nodes; the first shows the store.
    """
    return "x-farcast-update" in request.headers


def _prose(message: str) -> Markup:
    """Formats a message of the command line as a sentence, with its `quoted` parts as code."""
    if re.match(r"(the|there|this|it|its|an?|no|cannot|could)\b(?!:)", message):
        message = message[0].upper() + message[1:]
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def _ago(moment: float) -> Markup:
    elapsed = time.time() - moment
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "m")) if elapsed >= pair[0]), (0, ""))
    words = f"{elapsed // size:.0f}{unit} ago" if size else "just now"
    return Markup(f'<time title="{_moment(moment)}">{words}</time>')


def _moment(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def _took(job: JobStatus) -> str:
    return format_duration((job.ended or time.time()) - job.started) if job.started else ""


def _number(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else "" if value is None else str(value)


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(os.path.join(os.path.dirname(__file__), "templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"version": __version__, "named": lambda values: {value: value for value in values}}
_templates.filters |= {
    "ago": _ago,
    "bytes": format_bytes,
    "counted": counted,
    "dollars": format_dollars,
    "duration": format_duration,
    "moment": _moment,
    "number": _number,
    "prose": _prose,
    "stage": lambda seconds: f"{max(0, seconds) * 1000:.0f}ms" if seconds < 1 else format_duration(seconds),
    "took": _took,
}
