"""What one run of the loop looks after, and for how long."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from farcast.model.status import outermost

if TYPE_CHECKING:
    from farcast.model.record import JobRecord

Lifetime = Literal["once", "submitted", "ended", "forever"]
"""`once` looks at everything one time, as a listing does. `submitted` lasts until the nodes have the jobs, `ended`
until the jobs and groups have ended, and `forever` for as long as its caller goes on."""


class Following(Struct, frozen=True, kw_only=True):
    """How the jobs are streamed."""

    logs: bool = True
    node: int | None = None
    tail: int | None = None
    replays: bool = True
    """The logs of jobs that had ended before are shown too."""
    drives: bool = False
    """The script of a Ray job with `driver: client` runs in this process."""
    trial_workers: bool = True
    """Without this, the workers of a sweep are only polled."""


class Scope(Struct, frozen=True, kw_only=True):
    """A scope always includes the Ray workers and teardowns that serve its jobs."""

    lifetime: Lifetime
    jobs: Sequence[str] = ()
    groups: Sequence[str] = ()
    everything: bool = False
    """The scope includes every job and suite that is not settled."""
    rentals: bool = False
    following: Following | None = None
    """Without this, the jobs are polled."""
    saves_logs: bool = False
    """The logs of its groups' jobs are saved as they end."""
    fetches: bool = False
    """Those jobs' outputs are fetched as they end, and now and then the outputs of finished trials."""

    @property
    def waits(self) -> bool:
        """A user waits for this run, so nodes get all the time they need, and logins may prompt."""
        return self.lifetime in ("submitted", "ended")

    def interval(self, seconds: float) -> float:
        """Returns the time after which work is repeated. A listing repeats nothing."""
        return math.inf if self.lifetime == "once" else seconds

    def names(self, record: "JobRecord") -> bool:
        """Returns whether the job is in scope in its own right, and not for serving another."""
        group = None if record.parent else record.group
        return record.id in self.jobs or (group is not None and self.has_group(group))

    def has_group(self, group: str) -> bool:
        """A pipeline's sweeps belong to it."""
        return group in self.groups or outermost(group) in self.groups
