"""What a stream to a node leads to. Both sides import this module only for the type checker.

The stream of an access request carries messages of its own, framed as on the channel. The client sends `input` with a
payload, `end` and `size`. A shell answers with `output`, which is 0 at its start and then 1 or 2 with a payload, and at
last with its `status`. A script's terminal answers as `access.terminal` says.
"""

from __future__ import annotations

from typing import Sequence, TypedDict


class TerminalSpec(TypedDict):
    term: str
    size: Sequence[int]
    """Rows and columns."""


class Interactive(TypedDict):
    terminal: TerminalSpec | None
    """None if the script reads a pipe."""


class _Shell(TypedDict, total=False):
    script: str | None
    """None for an interactive shell."""
    sftp: bool
    """In place of a script."""
    terminal: TerminalSpec | None
    otherwise: str | None
    """If the job's script is not running, the agent runs this and then the script. Without it, it refuses."""


class AccessRequest(_Shell):
    folder: str
    attaches: bool
    """It is for the standard input of the job's own script, and for no shell."""


class Destination(TypedDict, total=False):
    """Either `access` to a job, or a `port` at the first of these `addresses` that has it."""

    access: AccessRequest
    addresses: Sequence[str]
    port: int
