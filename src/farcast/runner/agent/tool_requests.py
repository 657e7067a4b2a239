"""The agent's requests for jobs with images or buckets. A plain job never imports this module."""

from __future__ import annotations

import json

from farcast.runner.buckets import uploads
from farcast.runner.buckets.access import Access, tools_folder
from farcast.runner.shared import releases
from farcast.runner.shared.files import Lock, private_folder, remove_file, temporary_name
from farcast.runner.storage.root import NodeError, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol import answers
    from farcast.runner.protocol.spec import ImageSpec, Release
    from farcast.runner.protocol.wire import Wire
    from farcast.runner.storage.root import JobFolder, Root


def inability(image: ImageSpec | None, *, streams: bool) -> str | None:
    from farcast.runner.buckets.mounts import require_fuse
    from farcast.runner.containers import engines

    try:
        needs_sharing = image is not None and engines.choose(image)[0].runs_as_daemon
        if streams:
            require_fuse(for_docker=needs_sharing)
    except NodeError as error:
        return str(error)
    return None


def equipment(root: Root) -> answers.Equipment:
    """What this node has for images and buckets. Nothing is installed."""
    from farcast.runner.buckets.mounts import fuse_lack
    from farcast.runner.containers import engines

    working, broken = engines.available()
    rclone = releases.find(tools_folder(root))
    return {"engines": working, "broken": broken, "fuse_lack": fuse_lack(for_docker=False), "rclone": rclone}


def find_rclone(root: Root, release: Release) -> answers.Problem:
    try:
        releases.obtain(tools_folder(root), release)
    except releases.ReleaseError as error:
        return {"problem": str(error), "platform": releases.platform()}
    return {"problem": None}


def install_rclone(root: Root, wire: Wire, release: Release, size: int) -> None:
    archive = temporary_name(private_folder(tools_folder(root)) + "/rclone.zip")
    try:
        with open(archive, "wb") as file:
            while file.tell() < size:
                file.write(wire.receive()[1])
        releases.install(tools_folder(root), archive, release)
    except releases.ReleaseError as error:
        raise NodeError(f"{error}.") from None
    finally:
        remove_file(archive)


def deliver(folder: JobFolder, private: str, under: str, beat: Callable[[], None]) -> answers.Uploads:
    from farcast.runner.storage.outputs import UPLOADED

    spec = folder.spec()
    if spec is None:
        return {"problems": [], "uploaded": []}
    with Lock(folder.file("uploading")).acquire_checking(beat):
        problems = uploads.deliver(folder, spec, Access(folder.root, json.loads(private)), beat, under, is_late=True)
    return {"problems": problems, "uploaded": list((read_json(folder.file(UPLOADED)) or {}).values())}
