"""What a pod's init is told. The runner imports this module only for the type checker."""

from __future__ import annotations

from typing import TypedDict


class PodRequest(TypedDict):
    cluster: str | None
    folders: list[str]
    """Each rank's folder of the job that the pods were made for. Empty for a pod that only gives access to a volume."""
    parts: list[str]
    """The files that together are that job's bundle. There are none if the client brings the job.

    A bundle is zlib data: a line of JSON with `specs`, `contents` and `manifests`, then the bytes of the last two.
    """
    secrets: str | None
    durable: bool
    """Farcast's folder is on a volume that outlives the pod."""
    idle: float | None
    """Seconds to stay once nothing needs the pod. With None, it stays until it is deleted."""
    leader: str | None
    """The address of the first of several warm pods."""
    port: int
    report_failure: bool
    """End with the job's exit status."""
    used: str
    """A file to make once the job is unpacked. From then on its time says when a client last came."""
    done: str
    """A file to make at the end, which lets the pod's other container go."""
