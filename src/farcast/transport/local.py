"""The route to this machine."""

import sys
from typing import ClassVar

from msgspec import Struct

from farcast.transport.bootstrap import PYTHON_FLAGS
from farcast.transport.channel import Channel


class LocalRoute(Struct, frozen=True):
    root: str
    name: str = "local"
    variables: tuple[tuple[str, str], ...] | None = None
    """Those of the agent, in place of this process's."""

    is_local: ClassVar[bool] = True

    def open(self, program: str, *, may_prompt: bool) -> Channel:
        env = dict(self.variables) if self.variables else None
        return Channel([sys.executable, PYTHON_FLAGS, "-c", program, "farcast-runner"], env=env)

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        return ["sh", "-c", script]

    def hang_up(self) -> None:
        """Channels to this machine share nothing."""
