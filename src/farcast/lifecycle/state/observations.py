"""Everything that can become known about a job: what its nodes say, what its user asks, and how an action went."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from farcast.lifecycle.state.assess import Assessment
from farcast.model.job import Retry
from farcast.model.launch import Launch, NodeReport
from farcast.model.record import WaitCode
from farcast.model.status import Outputs


class Rules(Struct, frozen=True, kw_only=True):
    """What `decide` needs to know of the job's settings, its scheduler and the jobs that serve it."""

    retry: Retry = Retry()
    is_trial_worker: bool = False
    holds_nodes: bool = False
    """The launch has nodes of its own until it is released."""
    keeps_files: bool = True
    """The job folders are still there after the release."""
    has_workers: bool = False
    """Ray workers of the job that still answer have yet to be given back."""


class Reports(Struct, frozen=True):
    """Each rank of `launch` was asked, and gave this report."""

    launch: Launch
    reports: Sequence[NodeReport]
    rules: Rules


class Unreachable(Struct, frozen=True):
    why: str


class Asked(Struct, frozen=True):
    """A listing is about to ask the nodes that were silent when the job ended."""


class CancelRequested(Struct, frozen=True):
    pass


class Withdrawn(Struct, frozen=True):
    """The client ends the job without its nodes' word. They are told by the first command that reaches them."""

    code: Literal["cancelled", "not_submitted", "given_up"]
    reason: str


class HandedOver(Struct, frozen=True):
    launch: Launch


class HandOverBlocked(Struct, frozen=True):
    attempt: int
    code: WaitCode
    reason: str


class RetryBlocked(Struct, frozen=True):
    """The launch that `ended` could not be replaced. Without a `code`, it never can be."""

    attempt: int
    ended: Assessment
    rules: Rules
    code: WaitCode | None
    why: str


class Vacating(Struct, frozen=True):
    """A retry is about to give back the launch's nodes, and does not wait any longer for the `silent` ranks."""

    attempt: int
    silent: tuple[int, ...]


class Relaunched(Struct, frozen=True):
    """Nodes have been found for `launch`, which is to replace the launch that `ended`."""

    launch: Launch
    ended: Assessment
    rules: Rules


class Released(Struct, frozen=True):
    attempt: int


class Kept(Struct, frozen=True):
    """A controller has copied the launch's folders."""

    attempt: int


class LaunchFound(Struct, frozen=True):
    """The nodes have a later launch, which a controller made before its records were lost."""

    launch: Launch


class NoMoreLaunches(Struct, frozen=True):
    """A controller that is lost may have made a launch that cannot be found, so another might run the job twice."""


class Attended(Struct, frozen=True):
    present: bool


class FetchBegan(Struct, frozen=True):
    pass


class Fetched(Struct, frozen=True):
    """The nodes were asked for the outputs. With `began`, that completes the fetch that began at that time."""

    outputs: Outputs
    began: float | None = None
    loss: str | None = None
    """A sentence about the files that can no longer be had."""


class FetchFailed(Struct, frozen=True):
    why: str
    link_failed: bool = False


class Abandoned(Struct, frozen=True):
    """The commands that were to fetch the outputs have died."""


class Replaced(Struct, frozen=True):
    """A later job's outputs have overwritten some of this job's on the client."""


class Notified(Struct, frozen=True):
    event: str


Observation = (
    Reports
    | Unreachable
    | Asked
    | CancelRequested
    | Withdrawn
    | HandedOver
    | HandOverBlocked
    | RetryBlocked
    | Vacating
    | Relaunched
    | Released
    | Kept
    | LaunchFound
    | NoMoreLaunches
    | Attended
    | FetchBegan
    | Fetched
    | FetchFailed
    | Abandoned
    | Replaced
    | Notified
)
