"""Says why a job failed, from the logs of its nodes."""

from msgspec.structs import replace

from farcast.lifecycle.journals.excerpts import Log
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError
from farcast.model.failures import Failure, failure_in, remedy_for

_TAIL = 2**17
_MOST_NODES = 32


def failure(context: NodeContext, job: str) -> Failure | None:
    """A launcher may outlive its failed rank for longer than those of the other nodes, which then end first."""
    record = context.jobs.record(job)
    if record.state != "failed":
        return None
    blamed = record.blamed or 0
    if record.code != "failure":
        remedy = remedy_for(record.reason or "", job)
        return Failure(node=blamed, lines=[], remedy=remedy) if remedy else None
    ranks = [rank for rank in range(len(record.launch.placements)) if rank not in record.launch.silent]
    if (first := _on(context, job, blamed)) and first.is_echo and (first.is_buried or "Error" in "".join(first.lines)):
        others = (_on(context, job, rank) for rank in ranks[:_MOST_NODES] if rank != blamed)
        first = next((other for other in others if other and not other.is_echo), first)
    return first and replace(first, is_buried=first.is_buried or len(ranks) > 1)


def _on(context: NodeContext, job: str, rank: int) -> Failure | None:
    try:
        return failure_in(Log(context, job, rank, None).before(size=_TAIL).text, rank, job)
    except FarcastError:
        return None
