"""The folder of one job of the batch system. It runs one launch, or all that are sent to the cluster holding it."""

from __future__ import annotations

import contextlib
import os
import time

from farcast.runner.batch import start_script
from farcast.runner.protocol import FORMAT
from farcast.runner.shared.files import (
    Lock,
    create_file,
    list_folder,
    private_folder,
    read_file,
    remove_file,
    replace_file,
)
from farcast.runner.storage.root import NodeError, read_json, refuse_newer, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.batch import Request
    from farcast.runner.storage.root import JobFolder, Root

_LOG_TAIL = 2**16


def request_of(folder: JobFolder) -> Request | None:
    """Reads a launch's batch request from its first folder."""
    return _read_request(folder.file("request.json"))


def _read_request(path: str) -> Request | None:
    stored = read_json(path)
    if stored:
        refuse_newer(stored, path)
    return stored["request"] if stored else None


def save_request(path: str, request: Request) -> None:
    write_json(path, {"format": FORMAT, "request": request})


class Allocation:
    def __init__(self, root: Root, path: str) -> None:
        self.root = root
        self.path = path

    @classmethod
    def of(cls, folder: JobFolder) -> Allocation | None:
        """Finds the allocation that a launch has been sent to. `folder` is the launch's first."""
        place = read_file(folder.file("allocation"))
        return cls(folder.root, os.path.join(folder.root.path, os.fsdecode(place))) if place else None

    @classmethod
    def of_cluster(cls, root: Root, cluster: str) -> list[Allocation]:
        """Lists a cluster's allocations, oldest first."""
        top = os.path.join(root.path, "allocations", cluster)
        return [cls(root, os.path.join(top, name)) for name in sorted(filter(str.isdigit, list_folder(top)), key=int)]

    def is_whole(self) -> bool:
        """Whether it can still start launches. The folder of a held allocation is no job's, and may be purged."""
        return all(map(self.has, ("request.json", "start", "job.sh", "inbox")))

    def is_of(self, home: str | None) -> bool:
        """Whether the client with this id may use it. Those of version 0.1 name no client."""
        return not self.has("request.json") or self.request().get("home") in (None, home)

    def create(self, request: Request) -> None:
        private_folder(self.file("inbox"))
        replace_file(self.file("job.sh"), request["script"].encode(errors="surrogateescape"))
        start_script.write(self.root.path, self.path)
        save_request(self.file("request.json"), request)

    def file(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)

    def has(self, name: str) -> bool:
        return os.path.exists(self.file(name))

    def mark(self, name: str) -> None:
        replace_file(self.file(name), b"")

    def request(self) -> Request:
        request = _read_request(self.file("request.json"))
        if request is None:
            raise NodeError(f"{self.file('request.json')} is gone")
        return request

    def handle(self) -> str | None:
        return (read_file(self.file("handle")) or b"").decode() or None

    def set_handle(self, handle: str) -> None:
        replace_file(self.file("handle"), handle.encode())

    def seconds_left(self) -> float | None:
        """The time left in the allocation. None before it has started, and if it has no limit."""
        ends = read_json(self.file("ends.json"))
        return ends and ends - time.time()  # type: ignore[no-any-return]

    def lock(self) -> Lock:
        """The lock is held to send a launch to this allocation, and to stop it taking launches."""
        return Lock(self.file("lock"))

    def send(self, folder: JobFolder) -> None:
        replace_file(folder.file("allocation"), os.fsencode(os.path.relpath(self.path, self.root.path)))
        if folder.name not in self.inbox():
            create_file(self.file("inbox", f"{time.time_ns()}_{folder.name}"))

    def inbox(self) -> list[str]:
        """The first folders of the launches that the allocation has yet to finish, in their order."""
        return [name.partition("_")[2] for name in sorted(list_folder(self.file("inbox")))]

    def finished(self, folder: JobFolder) -> None:
        for name in list_folder(self.file("inbox")):
            if name.partition("_")[2] == folder.name:
                remove_file(self.file("inbox", name))

    def log(self) -> str:
        """The end of what the batch script, its launcher and the scheduler have printed."""
        text = ""
        for name in ("batch.log", "launcher.log"):
            with contextlib.suppress(OSError), open(self.file(name), "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL))
                text += file.read().decode(errors="replace")
        return text
