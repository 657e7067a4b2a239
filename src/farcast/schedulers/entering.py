"""The way from a login node to an agent on one of an allocation's nodes."""

import shlex
import time

from farcast.model.errors import NotYetError
from farcast.model.launch import Launch
from farcast.transport.channel import Route
from farcast.transport.entered import EnteredRoute
from farcast.transport.login_node import LoginClient
from farcast.transport.session import Sessions


def allocated_route(sessions: Sessions, outer: Route, launch: Launch, rank: int) -> Route:
    login = LoginClient(sessions, outer, launch.target.name)

    def enter(script: str, terminal: bool) -> str:
        if (words := login.enter(folder=launch.folder(0), rank=rank, script=script, terminal=terminal)) is None:
            raise NotYetError("it holds no nodes now", time.sleep)
        # `srun` would otherwise hold output back until a line ends.
        return f"exec env SLURM_UNBUFFEREDIO=1 {shlex.join(words)}"

    return EnteredRoute(launch.node_name(rank), outer, launch.target.settings.get("python"), enter)
