"""Has a job's environment built before the job is handed over, where the job could not build it itself."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from farcast.model.errors import InputError
from farcast.model.events import Notice
from farcast.runner.protocol import PRIVATE
from farcast.schedulers.base import SchedulerContext
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route
from farcast.transport.session import Session

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Spec
    from farcast.transport.proxy import ProxyClient

_TIMEOUT = 600
"""A build gives a sign of life every few seconds, but a slow file system can hold it up for minutes."""


def provide_environment(
    context: SchedulerContext,
    route: Route,
    specs: "Sequence[Spec]",
    secrets: dict[str, str],
    login: list[str] | None = None,
) -> None:
    """Notes in `specs`, which are those of the route's ranks, what has been built. The node has the job's files.

    On a login node, `login` are the commands that load the job's modules.
    """
    with context.sessions.borrow(route) as session:
        answer = AgentSession(session, timeout=_TIMEOUT).prepare_environment(
            _listener(context, session, secrets), spec=specs[0], secrets=secrets, login=login
        )
    if answer["problem"]:
        raise InputError(f"{route.name}: {answer['problem']}.")
    for spec in specs:
        assert spec["environment"] is not None
        spec["environment"]["built"] = answer["built"]


def _listener(
    context: SchedulerContext, session: Session, secrets: dict[str, str]
) -> Callable[[Mapping[str, Any], bytearray], None]:
    proxy: ProxyClient | None = None

    def on_message(message: Mapping[str, Any], payload: bytearray) -> None:
        nonlocal proxy
        if "proxy" in message:
            proxy = proxy or _proxy(session, secrets)
            proxy.handle(message, payload)
        elif message["said"]:
            context.listener(Notice(f"{session.route.name}: {message['said']}", warning=message["warning"]))

    return on_message


def _proxy(session: Session, secrets: dict[str, str]) -> "ProxyClient":
    from farcast.runner.shared import indexes
    from farcast.transport.proxy import ProxyClient

    index_settings = json.loads(secrets[PRIVATE])["indexes"]
    hosts = re.findall(
        r"https?://(?:[^/@\s]*@)?([^/\s\"]+)", json.dumps([index_settings["pip"], index_settings["conda"]])
    )
    return ProxyClient(session, hosts, indexes.pip_settings(os.environ).get("proxy"))
