"""Runs a shell or a command beside a job's script, with its variables, GPUs and container."""

import contextlib
from collections.abc import Callable

import msgspec

from farcast.lifecycle.access.links import Connection, NodeLink
from farcast.lifecycle.keyboard import Keyboard, window
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import UnreachableError
from farcast.runner.protocol.wire import write_all


def run(context: NodeContext, job: str, node: int, script: str | None, *, terminal: bool) -> int | None:
    """Uses this process's input and output. Returns the exit status, or None if the job's script is not running."""
    with contextlib.closing(NodeLink(context, job, node)) as link, Keyboard(raw=terminal) as keyboard:
        link.connect(may_prompt=True)
        size = msgspec.to_builtins(window()) if keyboard.is_raw else None
        connection = link.enter({"folder": "", "attaches": False, "script": script, "terminal": size})

        def show(stream: int, data: bytes) -> None:
            if stream == 0:  # Only now is it certain that no other shell will need the input.
                keyboard.start(lambda typed: feed(connection, typed), lambda size: connection.send({"size": size}))
            elif keyboard.is_raw:
                keyboard.show(data)
            else:
                write_all(stream, data)

        if (status := outcome(connection, show)) is None and not connection.refusal():
            raise UnreachableError(f"the shell has lost its connection to job {job}, or the job has ended.")
        return status


def feed(connection: Connection, data: bytes) -> bool:
    return connection.send({"input": True} if data else {"end": True}, data)


def outcome(connection: Connection, show: Callable[[int, bytes], object]) -> int | None:
    """Passes on each stream's output, and returns the exit status if one comes. Stream 0 says that it has started."""
    with contextlib.closing(connection), contextlib.suppress(EOFError):
        while "status" not in (received := connection.receive())[0]:
            show(received[0]["output"], bytes(received[1]))
        return int(received[0]["status"])
    return None
