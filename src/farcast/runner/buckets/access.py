"""The way from a node to a job's buckets."""

from __future__ import annotations

import functools
import os

from farcast.runner.shared import releases
from farcast.runner.shared.rclone import Bucket
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.spec import Private, RemoteInput
    from farcast.runner.storage.root import Root


def tools_folder(root: Root) -> str:
    return os.path.join(root.path, "tools")


class Access:
    def __init__(self, root: Root, private: Private) -> None:
        self._root = root
        self._private = private

    def bucket(self, store: str, check: Callable[[], None] | None) -> Bucket:
        return Bucket(self._program, self._private["stores"][store], check)

    def address(self, given: RemoteInput) -> str:
        """The whole URL of a file on the web."""
        return self._private["addresses"][given["address"]] if given["address"] else given["url"]

    @functools.cached_property
    def _program(self) -> str:
        try:
            return releases.obtain(tools_folder(self._root), self._private["release"])
        except releases.ReleaseError as error:
            oldest = ".".join(map(str, releases.OLDEST))
            raise NodeError(f"buckets need rclone, and {error}. Install rclone {oldest} or newer there") from None
