"""What the client remembers of an output file that it has delivered."""

from typing import NamedTuple


class Delivered(NamedTuple):
    """A row of the table `delivered`. Version 0.1 recorded no `ctime`, `digest` or `destination`."""

    size: int
    """It is -1 for a folder."""
    mtime: int
    job: str
    ctime: int | None
    digest: str | None
    destination: bytes | None
    """The folder that the job named. Another job's may lie inside it."""
    owner: str
    """The job, or the sweep, suite or Ray head that it works for. One destination shows one owner's files."""
    created: float
    live: bool
    """It was fetched while the job was running."""
