"""Lists a job's output files and opens them: here once they are delivered, and otherwise on its nodes.

A file is opened by the key of its entry in the list, so no path ever comes from the caller.
"""

import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterator

from farcast.data.download import verified
from farcast.data.merging import OutputFile, checked
from farcast.lifecycle.actions.holdings import output_filters
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, GoneError, InputError, NotYetError
from farcast.model.history import Artifact
from farcast.model.job import is_url
from farcast.model.submission import OUTPUTS_FOLDER
from farcast.model.transfers import deliverables
from farcast.runner.protocol.wire import CHUNK
from farcast.runner.shared.parts import plain
from farcast.transport.agent import AgentSession
from farcast.transport.channel import Route
from farcast.transport.parallel import try_each

_TIMEOUT = 10

Entry = tuple[Artifact, Callable[[], Iterator[bytes]]]


def listing(context: NodeContext, job: str) -> list[Artifact]:
    return sorted((artifact for artifact, _ in _entries(context, job)), key=lambda artifact: artifact.path)


def open_artifact(context: NodeContext, job: str, key: str) -> tuple[Artifact, Iterator[bytes]]:
    for artifact, read in _entries(context, job):
        if artifact.key == key and artifact.link is None:
            return artifact, read()
    raise InputError(f"job {job} has no such file among its outputs. List them again.")


def _entries(context: NodeContext, job: str) -> list[Entry]:
    state = context.jobs.get(job).outputs
    here = list(_delivered(context, job)) if state in ("delivered", "replaced", "lost") else []
    return here if here and state != "replaced" else _on_nodes(context, job) or here


def _delivered(context: NodeContext, job: str) -> Iterator[Entry]:
    submission = context.jobs.submission(job)
    sweep = submission.group if submission.trial_worker else None
    own = os.path.join(
        os.path.realpath(os.path.join(submission.origin, OUTPUTS_FOLDER)), submission.outputs_folder(job)
    )
    trials = {str(trial.number) for trial in context.groups.trials(sweep) if trial.job == job} if sweep else None
    for folder, folders, files in () if os.path.islink(own) else os.walk(own):
        if folder == own and trials is not None:  # The workers of a sweep share this folder.
            folders[:] = trials.intersection(folders)
        for name in (*files, *folders):
            path = os.path.join(folder, name)
            yield from _local(path, os.path.relpath(path, own), None)
    for shown, output in deliverables(submission.job):
        top = os.path.realpath(os.path.expanduser(output.to))
        for raw, (size, mtime, owner) in (
            {} if is_url(output.to) else context.deliveries.under(os.fsencode(top))
        ).items():
            if owner == job:
                name = os.fsdecode(raw)
                yield from _local(os.path.join(top, name), _joined(shown, name), (size, mtime))


def _local(path: str, shown: str, expected: tuple[int, int] | None) -> Iterator[Entry]:
    """Yields nothing if the file is no longer the one that was delivered."""
    try:
        found = os.lstat(path)
        link = os.readlink(path) if stat.S_ISLNK(found.st_mode) else None
    except OSError:
        return
    if (link or stat.S_ISREG(found.st_mode)) and expected in (None, (found.st_size, found.st_mtime_ns)):
        artifact = _artifact(path, shown, found.st_size, found.st_mtime_ns, None, link)
        yield artifact, functools.partial(_read_here, path, found)


def _read_here(path: str, listed: os.stat_result) -> Iterator[bytes]:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        if not os.path.samestat(os.fstat(file.fileno()), listed) or os.path.realpath(path) != path:
            raise InputError(f"{path} has been replaced, or lies behind a link.")
        yield from iter(lambda: file.read(CHUNK), b"")


def _on_nodes(context: NodeContext, job: str) -> list[Entry]:
    launch = context.jobs.latest_launch(job)
    if not (launch.submitted and context.has_files(launch)):
        return []
    submission = context.jobs.submission(job)
    names, filters = ["", *(shown for shown, _ in deliverables(submission.job))], output_filters(submission)
    routes = context.ranks_by_route(launch)

    def ask(route: Route) -> list[Entry]:
        entries: list[Entry] = []
        for rank in routes[route]:
            folder, prefix = launch.folder(rank), f"node-{rank}/" if launch.placements[1:] else ""
            answer = (agent := context.agent(route, may_prompt=False)).outputs(folder=folder)
            unsealed = agent.live_outputs(folder=folder, numbers=[0])["files"] if answer["at_work"] else []
            listed = {entry[:2]: entry for entry in (*unsealed, *(answer["files"] or ()))}
            for file in checked(rank, listed.values(), len(names), route.name):
                if filters[file.number].keep(file.name) and not file.is_folder:
                    identity, shown = f"{folder}/{file.number}/{file.name}", _joined(names[file.number], file.name)
                    artifact = _artifact(identity, prefix + shown, file.size, file.mtime, route.name, file.link)
                    entries.append((artifact, functools.partial(_read_there, context, route, folder, file)))
        return entries

    found: list[Entry] = []
    for answer in try_each(ask, routes, _TIMEOUT, lambda route: route.name).values():
        if not isinstance(answer, FarcastError):
            found += answer
        elif not isinstance(answer, NotYetError | GoneError):
            raise answer
    return found


def _read_there(context: NodeContext, route: Route, folder: str, file: OutputFile) -> Iterator[bytes]:
    with context.sessions.borrow(route, may_prompt=False) as session:
        yield from verified(AgentSession(session, timeout=60).fetch(folder=folder, wanted=[file.wanted()]), file)


def _joined(output: str, name: str) -> str:
    inner = plain(output)
    return inner if os.path.basename(inner) == name else f"{inner}/{name}".lstrip("/")


def _artifact(identity: str, path: str, size: int, mtime: int, host: str | None, link: str | None) -> Artifact:
    def printable(text: str) -> str:
        return os.fsencode(text).decode(errors="replace")

    key = hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]
    return Artifact(
        key=key, path=printable(path), size=size, modified=mtime / 1e9, host=host, link=link and printable(link)
    )
