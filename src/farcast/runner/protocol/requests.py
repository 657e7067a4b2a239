"""The arguments of the agent's requests. A request travels as one JSON object: these keys, and its name under `do`.

`agent.server.Agent` handles them and `farcast.transport.agent` sends them. Both import this module only for the type
checker.
"""

from __future__ import annotations

from typing import Sequence, TypedDict

from farcast.runner.protocol.environments import EnvironmentSpec
from farcast.runner.protocol.spec import ImageSpec, Outcome, Recipient, Release, Spec


class Empty(TypedDict):
    pass


class Folder(TypedDict):
    folder: str
    """The name of a job folder."""


class _Ownership(TypedDict, total=False):
    home: str
    """The client's id. Others who share the login may have a cluster of the same name."""
    projects: Sequence[str]
    """Those that have used the cluster. It tells whose a workspace is that names no client."""


class Cluster(_Ownership):
    cluster: str


class Probe(TypedDict):
    snapshots: Sequence[str]
    then: WarmUp | None
    """What the agent goes on to, after its answer."""


class _SealedBy(TypedDict, total=False):
    job: str | None
    """The job that has sealed them. The agent first takes what that job's folders on the node have."""


class Missing(_SealedBy):
    digests: Sequence[str]


class Pack(TypedDict):
    contents: Sequence[tuple[str, int]]
    """Each content's digest and size. The following messages carry their bytes."""


class Snapshot(TypedDict):
    snapshot: str
    base: str | None
    """The next message carries the manifest, or its difference from this snapshot."""


class ServeSnapshots(TypedDict):
    token: str
    ports: Sequence[int]
    snapshots: Sequence[str]


class FetchSnapshots(TypedDict):
    addresses: Sequence[str]
    port: int
    token: str
    snapshots: Sequence[str]


class Submit(Folder):
    spec: Spec
    secrets: dict[str, str]
    start: bool
    """False if another scheduler is to start the runner."""


class _Gone(TypedDict, total=False):
    gone: dict[str, Outcome] | None
    """By folder, the endings that a scheduler has seen. It vouches that these runners are dead."""


class Status(_Gone):
    folders: Sequence[str]


class Folders(TypedDict):
    folders: Sequence[str]


class Inventory(TypedDict):
    active: bool
    """Leave out the jobs that have ended."""


class Copy(Folder):
    path: str


class Trials(TypedDict):
    offsets: dict[str, int]
    """By the folder of a trial worker, where to go on reading its records."""


class Tail(Folder):
    lines: int


class Excerpt(Folder):
    action: str
    """`before`, `after`, `search` or `trial`."""
    place: Sequence[int] | None
    limit: int
    word: str
    trial: Sequence[int] | None
    """The number of the only trial to read, and the offset at which it begins."""


class Journal(TypedDict):
    offsets: dict[str, int | None]
    """By folder, where to go on reading its journal. None asks for the events alone."""
    follow: bool
    nodes: int
    """How many nodes the job has."""


class OutputFiles(Folder):
    wanted: Sequence[tuple[int, str, int, int, int, bool]]
    """Each file's listed output number, name, size and time, the offset to start from, and whether it is sealed."""


class OutputNumbers(Folder):
    numbers: Sequence[int]


class UploadOutputs(Folder):
    private: str
    """`spec.Private`, as JSON."""
    under: str
    """A folder in the bucket to put them in."""


class Abilities(TypedDict):
    image: ImageSpec | None
    streams: bool


class FindRclone(TypedDict):
    release: Release


class InstallRclone(FindRclone):
    size: int
    """Of the archive, which the following messages carry."""


class Attend(Folder):
    present: bool


class ClaimMessage(Folder):
    event: str
    channels: Sequence[str]


class ReadJobFile(Folder):
    name: str
    unless: str | None
    """The stamp of the file as the client has it."""


class WriteJobFile(Folder):
    name: str
    """A file in the job's folder that its runner looks for."""
    text: str


class _Shared(TypedDict, total=False):
    adopted: Sequence[str]
    """The folders of jobs that another client has sent. They keep how it ended, or it would count as lost there."""


class CollectGarbage(_Shared):
    folders: Sequence[str]
    force: bool
    dry_run: bool


class WarmUp(TypedDict):
    environment: bool
    """The job has a Python environment."""
    cluster: str | None
    """The cluster whose workspace the job will take."""


class PrepareEnvironment(TypedDict):
    spec: Spec
    secrets: dict[str, str]
    login: list[str] | None
    """On a login node, the commands that load the job's modules. It then builds even if it reaches the index."""


class CheckEnvironment(TypedDict):
    environment: EnvironmentSpec
    env: dict[str, str]
    secrets: dict[str, str]
    arch: str


class AddRecipient(Folder):
    recipient: Recipient


class TakeTrial(TypedDict):
    queue: str
    number: int
