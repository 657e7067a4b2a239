"""A job's logs and steps as events, as far as they have been written."""

import json
from collections.abc import Iterator, Sequence

from farcast.lifecycle.journals.feeds import Feeds, Frames
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state.assess import describe
from farcast.model.errors import UnreachableError
from farcast.model.events import Delivery, Event, LogChunk, Notice, Step
from farcast.model.launch import Launch
from farcast.runner.protocol import journal
from farcast.runner.protocol.events import Event as NodeEvent
from farcast.transport.events import decode_events


def read(
    context: NodeContext, launches: Sequence[Launch], node: int | None = None, tail: int | None = None
) -> Iterator[Event]:
    """Yields the log of one node or of all, launch by launch. `tail` counts lines of the last launch."""
    if node is not None:
        launches[-1].require_rank(node)
    for launch in launches if tail is None else launches[-1:]:
        ranks = [rank for rank in range(len(launch.placements)) if node in (None, rank)]
        yield from replay(context, launch, ranks, tail, strict=launch is launches[-1])


def replay(
    context: NodeContext, launch: Launch, ranks: Sequence[int], tail: int | None, *, strict: bool = False
) -> Iterator[Event]:
    """Warns of nodes that do not answer. With `strict`, it raises if none does."""
    if not (ranks and launch.submitted):
        return
    missing = {}
    for item in Feeds(context, launch, ranks, tail=tail).items():
        if isinstance(item, Frames):
            yield from events(launch, item)
        elif item.report.events is None:
            missing[item.rank] = item.report.unreachable or f"{launch.node_name(item.rank)} no longer has the job"
    if missing:
        message = f"this log may be incomplete: {'; '.join(dict.fromkeys(missing.values()))}."
        if strict and len(missing) == len(ranks) and context.has_files(launch):
            raise UnreachableError(message)
        yield Notice(message, warning=True)


def events(launch: Launch, frames: Frames) -> Iterator[Event]:
    """Turns frames of a journal into the events that a caller is shown."""
    skip = frames.skip
    for kind, data in journal.frames(frames.data):
        if kind != journal.EVENT:
            yield LogChunk(frames.rank, "stdout" if kind == journal.STDOUT else "stderr", data[skip:])
        else:
            for event in decode_events([json.loads(bytes(data))]):
                yield from _shown(launch, frames.rank, event)
        skip = 0


def _shown(launch: Launch, rank: int, event: NodeEvent) -> Iterator[Event]:
    if event["event"] == "notice":
        yield Notice(f"{launch.node_name(rank)}: {event['message']}.", warning=True)
    elif event["event"] == "ended":
        yield from (Delivery(sent["to"], sent["files"], sent["bytes"]) for sent in event.get("uploaded", ()))
    elif event["event"] == "queued":
        yield Step(rank, "queued", None, event["message"])
    elif event["event"] == "started":
        yield Step(rank, "started", event["attempt"], "")
    elif event["event"] == "phase":
        yield Step(rank, event["phase"], event.get("attempt"), "")
    elif event["event"] == "trial":
        yield Step(rank, "trial", event["attempt"], str(event["number"]))
    elif event["event"] == "retrying":
        yield Step(rank, "retrying", event["attempt"], describe(launch, event) or "")
    elif event["event"] == "uploading":
        yield Step(rank, "uploading", None, "")
