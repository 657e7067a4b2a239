"""Decodes the events of a job's folder, which an older or a newer runner may have written."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from farcast.model.errors import InfrastructureError
from farcast.runner.protocol import events
from farcast.runner.protocol.events import Event, EventName

_TYPES: dict[EventName, type[Event]] = {
    "queued": events.Queued,
    "arrived": events.Arrived,
    "started": events.Started,
    "phase": events.Phase,
    "notice": events.Notice,
    "ray": events.RayMembership,
    "trial": events.TrialStarted,
    "uploading": events.Stopping,
    "stopping": events.Stopping,
    "retrying": events.AttemptOver,
    "interrupted": events.AttemptOver,
    "decided": events.AttemptOver,
    "ended": events.Ended,
}


def decode_events(lines: Iterable[Mapping[str, Any]]) -> list[Event]:
    """Skips the events and keys that this version does not know. Raises InfrastructureError for a malformed event."""
    try:
        return [msgspec.convert(line, _TYPES[line["event"]]) for line in lines if line.get("event") in _TYPES]
    except msgspec.ValidationError as error:
        raise InfrastructureError(f"a job's folder has an event that cannot be read: {error}") from None
