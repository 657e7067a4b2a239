"""What a pod's keeper is told. For the type checker: it travels as JSON."""

from __future__ import annotations

from typing import TypedDict


class PodRequest(TypedDict):
    cluster: str | None
    folders: list[str]
    """Each rank's folder of the job that the pods were made for. Empty for a pod that only gives access to a volume."""
    parts: list[str]
    """Files that together are that job's parcel; none if the client brings the job.

    A parcel is zlib data: a line of JSON with `specs`, `contents` and `manifests`, then the bytes of the last two.
    """
    secrets: str | None
    durable: bool
    """Farcast's folder is on a volume that outlives the pod."""
    idle: float | None
    """Seconds to stay once nothing needs the pod; None for as long as it is left to."""
    leader: str | None
    """Where the first of several warm pods is."""
    port: int
    report_failure: bool
    """End with the job's exit status."""
    used: str
    """A file to make once the job is unpacked. From then on its time says when a client last came."""
    done: str
    """A file to make at the end, which lets the pod's other container go."""
