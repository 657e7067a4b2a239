"""One workspace for all nodes of a job. The first node fills it, and looks after what the nodes share."""

from __future__ import annotations

import contextlib
import itertools
import os

from farcast.runner.job.workspace import SHARED, Workspace
from farcast.runner.shared.files import Lock, private_folder, read_file, remove_file, replace_file
from farcast.runner.storage.disks import is_node_local
from farcast.runner.storage.inputs import outside_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder

STAGED_IN = "furnished"
"""In a job's folder: the workspace that has its files, and in which it has worked since."""


class SharedWorkspace(Workspace):
    @classmethod
    def take(cls, folder: JobFolder, spec: Spec) -> SharedWorkspace:
        """Takes a free workspace. A job that has been requeued gets the one that it had."""
        if earlier := read_file(folder.file("workspace")):
            workspace = cls(folder.root, os.fsdecode(earlier))
            if (owner := workspace.owner()) and owner.name == folder.name:
                return workspace
        for number in itertools.count():
            slot = folder.root.folder("workspaces", spec["cluster"], spec["project"], f"{SHARED}-{number}")
            workspace = cls(folder.root, slot)
            if workspace.is_open_to(spec) and workspace._become_owner(folder):
                break
        remove_file(folder.file(STAGED_IN))
        replace_file(folder.file("workspace"), os.fsencode(slot))
        workspace.prepare(spec)
        return workspace

    @classmethod
    def beside(cls, folder: JobFolder, path: str) -> SharedWorkspace:
        """Joins the first node's workspace. The other nodes have placed none of its files, and so never remove one."""
        workspace = cls(folder.root, os.path.dirname(path))
        workspace.ledger = folder.file("ledger")
        return workspace

    def note_setup_by_node(self) -> None:
        """Notes that the engine keeps what `setup` has installed on each node's own disk."""
        self._slot = private_folder(os.path.join(os.path.dirname(self.path), "nodes", self._root.host))

    @contextlib.contextmanager
    def setup_lock(self, key: str | None, check: Callable[[], None], *, always: bool) -> Iterator[None]:
        """Lets a new `setup` run alone, since it may install into what jobs share. Later jobs find little to do."""
        slot = os.path.dirname(self.path)
        done = os.path.join(os.path.dirname(slot), f"{SHARED}.setup")
        lock = Lock(os.path.join(slot, "setup.lock") if always else done + ".lock").acquire_checking(check)
        try:
            if not always and (key is None or read_file(done) == key.encode()):
                lock.release()
            yield
            replace_file(done, (key or "").encode())
        finally:
            lock.release()

    def _become_owner(self, folder: JobFolder) -> bool:
        """Many parallel file systems keep a lock to the node that took it, but on all only one `mkdir` succeeds."""
        owner = os.path.join(self._slot, "owner")
        previous = read_file(owner)
        if not self.claim():
            return False
        try:
            os.mkdir(token := os.path.join(self._slot, f"after-{os.fsdecode(previous or b'nobody')}"))
        except FileExistsError:
            return False
        else:
            if won := read_file(owner) == previous:
                replace_file(owner, folder.name.encode())
            os.rmdir(token)
            return won
        finally:
            self.lock.release()


def own_part(folder: JobFolder, spec: Spec) -> Spec:
    """The spec for a node after the first, which fills only its own disks and mounts. Outputs keep their numbers."""

    def is_own(path: str) -> bool:
        outside = outside_path(path)
        return outside is not None and is_node_local(folder.root, outside)

    part, nothing = spec.copy(), folder.file("nothing")
    part["snapshot"] = None
    part["inputs"] = [given for given in spec["inputs"] if is_own(given["path"])]
    part["remote_inputs"] = [one for one in spec["remote_inputs"] if one["mode"] == "stream" or is_own(one["path"])]
    part["outputs"] = [path if is_own(path) else nothing for path in spec["outputs"]]
    part["remote_outputs"] = [output.copy() for output in spec["remote_outputs"]]
    for output in part["remote_outputs"]:
        if not is_own(output["path"]):
            output["path"], output["every"], output["restore"] = nothing, None, False
    return part
