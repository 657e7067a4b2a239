"""Tells the user about a job by email or webhook, from a node or from the client."""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from farcast.runner.protocol.spec import Notify

_TIMEOUT = 15


class MessageError(Exception):
    pass


def channels(notify: Notify) -> list[str]:
    return [channel for channel in ("email", "webhook") if notify.get(channel)]


def event_of(state: str) -> str | None:
    """The word of `notify.when` for a job in this state."""
    if state in ("failed", "timed_out", "lost"):
        return "failed"
    return {"succeeded": "finished", "paused": "paused"}.get(state)


def compose(job: str, name: str, state: str, reason: str | None, console: str | None) -> tuple[str, str]:
    """The subject and the text."""
    verb = {"paused": "is paused", "lost": "was lost"}.get(state, state.replace("_", " "))
    lines = [f"{reason[0].upper()}{reason[1:].rstrip('.')}."] if reason else []
    if state == "paused":
        lines += [
            "Its outputs are kept on its nodes, which stay until they are safe.",
            f"`farcast resume {job}` delivers them, and `farcast pull {job} DIR` fetches them to another folder.",
        ]
    else:
        lines.append(f"`farcast logs {job}` shows its output, and `farcast wait {job}` fetches what it produced.")
    if console:
        lines.append(f"In the console: {console}/jobs/{job}")
    return f"Farcast job {name} ({job}) {verb}", "\n".join(lines)


def send(notify: Notify, channel: str, subject: str, text: str) -> None:
    import http.client

    try:
        if channel == "email":
            _mail(notify["email"] or {}, subject, text)
        else:
            _post(notify["webhook"] or "", f"{subject}\n{text}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        # A webhook's address is its password.
        said = str(error).replace(notify["webhook"] or "\0", "the webhook")
        raise MessageError(f"could not send the {channel} message: {said}") from None


def _mail(settings: dict[str, Any], subject: str, text: str) -> None:
    import email.message
    import email.utils
    import smtplib
    import ssl

    message = email.message.EmailMessage()
    message["From"], message["To"], message["Subject"] = settings["sender"], ", ".join(settings["to"]), subject
    message["Date"], message["Message-ID"] = email.utils.formatdate(), email.utils.make_msgid(domain="farcast.invalid")
    message.set_content(text)
    trust = ssl.create_default_context(cadata=settings["authority"])
    place = {"host": settings["host"], "port": settings["port"], "timeout": _TIMEOUT, "local_hostname": "localhost"}
    with smtplib.SMTP_SSL(**place, context=trust) if settings["tls"] == "implicit" else smtplib.SMTP(**place) as server:
        if settings["tls"] == "starttls":
            server.starttls(context=trust)
        if settings["username"]:
            server.login(settings["username"], settings["password"])
        server.send_message(message)


def _post(url: str, text: str) -> None:
    import html
    import urllib.request

    # In Slack, `<!channel>` in a job's name would be a command.
    body = json.dumps({"text": html.escape(text, quote=False)}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", "User-Agent": "farcast"})
    urllib.request.urlopen(request, timeout=_TIMEOUT).close()
