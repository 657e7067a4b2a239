"""Makes sure that a node has the programs that a job needs beside the runner, before it gets the job."""

import os
import threading
from typing import TYPE_CHECKING

from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.transfers import is_web, needs_rclone
from farcast.runner.protocol import PRIVATE
from farcast.runner.protocol.wire import CHUNK
from farcast.runner.shared.files import private_folder, remove_file
from farcast.schedulers.base import SchedulerContext
from farcast.schedulers.renamed import accepts_released_keywords
from farcast.schedulers.specs import image_spec
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Release

_downloading = threading.Lock()


@accepts_released_keywords
def require_abilities(context: SchedulerContext, route: Route, job: Job, engine: str) -> None:
    """Raises InputError if this node cannot run the job's image or mount its buckets. Ask only a node that runs it."""
    image = image_spec(job, engine)
    streams = any(given.mode == "stream" and not is_web(given.source) for given in job.inputs.values())
    if (image or streams) and (problem := context.agent(route).abilities(image=image, streams=streams)):
        raise InputError(f"{route.name}: {problem}.")


@accepts_released_keywords
def provide_rclone(context: SchedulerContext, route: Route, job: Job, secrets: dict[str, str]) -> None:
    """Makes sure that the node has rclone: its own, one that it downloads, or one that the client sends."""
    if not needs_rclone(job):
        return
    import json

    from farcast.runner.shared import releases

    release = json.loads(secrets[PRIVATE])["release"]
    answer = context.agent(route).find_rclone(release=release)
    if not answer["problem"]:
        return
    try:
        archive = _archive(context.home, release, answer["platform"])
    except releases.ReleaseError as error:
        oldest = ".".join(map(str, releases.OLDEST))
        raise InputError(
            f"buckets need rclone, which {route.name} lacks, and neither it nor this machine could get: {error}. "
            f"Install rclone {oldest} or newer there, or set FARCAST_RCLONE_URL to a mirror."
        ) from None
    with context.sessions.borrow(route) as session, open(archive, "rb") as file:
        chunks = iter(lambda: file.read(CHUNK), b"")
        AgentSession(session).install_rclone(chunks, release=release, size=os.path.getsize(archive))


def _archive(home: str, release: "Release", platform: str) -> str:
    from farcast.runner.shared import releases

    tools = private_folder(os.path.join(home, "tools"))
    path = os.path.join(tools, f"rclone-{release['sha256'].get(platform, '')[:16]}.zip")
    with _downloading:
        if not os.path.exists(path):
            fresh = releases.download(tools, release, platform)
            try:
                os.replace(fresh, path)
            finally:
                remove_file(fresh)
    return path
