"""The route to a node that only another one reaches, as a batch system's login node reaches those of an allocation."""

from collections.abc import Callable

from farcast.transport.bootstrap import find_python
from farcast.transport.channel import Link, Route


class EnteredRoute:
    """It is equal only to itself."""

    def __init__(self, name: str, outer: Route, python: str | None, enter: Callable[[str, bool], str]) -> None:
        """`enter` turns a script for the node, and whether it has a terminal, into the script that `outer` runs."""
        self.name = name
        self.root = outer.root
        self._outer = outer
        self._python = python
        self._enter = enter

    def open(self, program: str, *, may_prompt: bool) -> Link:
        """It is a channel of the outer route like any other, and so needs no login of its own."""
        script = self._enter(find_python(program, self._python), False)
        return self._outer.open(f"import os; os.system({script!a})", may_prompt=may_prompt)

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        return self._outer.shell(self._enter(script, terminal), terminal=terminal)

    def hang_up(self) -> None:
        self._outer.hang_up()
