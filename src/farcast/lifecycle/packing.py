"""Freezes a job's code and local inputs into snapshots."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from farcast.lifecycle.context import CommandContext
from farcast.lifecycle.nodes import NodeContext
from farcast.model.environments import Environment
from farcast.model.errors import InputError
from farcast.model.events import Notice
from farcast.model.job import Input, Job, Workdir, is_url, names_folder
from farcast.model.launch import Snapshot
from farcast.model.submission import OUTPUTS_FOLDER, Submission
from farcast.model.transfers import templates_of
from farcast.runner.protocol.manifest import ITSELF, digest_of

if TYPE_CHECKING:
    from farcast.data.listing import Listing


_DEPENDENCIES = (
    rb"(?:^|/)(?:(?:requirements|constraints)[^/]*\.(?:txt|in)|requirements/[^/]+\.(?:txt|in)|pyproject\.toml"
    rb"|setup\.py|setup\.cfg|environment\.ya?ml|Pipfile|pixi\.toml|[^/]*\.lock|[^/]*-lock\.\w+|pylock[^/]*\.toml)\Z"
)
_DEPENDENCY_ENDINGS = (
    b".txt",
    b".in",
    b".toml",
    b"setup.py",
    b".cfg",
    b".yml",
    b".yaml",
    b"Pipfile",
    b"lock",
    b".json",
)


def sources(job: Job) -> list[str]:
    """The real paths that `pack` reads."""
    paths = [given.source for given in job.inputs.values() if not is_url(given.source)]
    return [_real(path) for path in [*([job.workdir.path] if job.workdir and job.workdir.path else []), *paths]]


def pack(
    context: CommandContext,
    job: Job,
    project: str,
    origin: str,
    *,
    force_setup: bool,
    given_secrets: Mapping[str, str] | None = None,
    earlier: Submission | None = None,
) -> Submission:
    """The files of `earlier` are used again where the job names the same ones."""
    kept = {path for path, given in earlier.job.inputs.items() if job.inputs.get(path) == given} if earlier else set()
    listing: Listing | Submission | None = None
    try:
        if earlier and earlier.job.workdir == job.workdir:
            code, listing = earlier.code, earlier
        elif job.workdir and job.workdir.git:
            code, listing = _cloned(context, job.workdir, origin, given_secrets or {})
        else:
            code, listing = _code(context, job.workdir, origin) if job.workdir and job.workdir.path else (None, None)
        inputs = {
            path: earlier.inputs[path] if earlier and path in kept else _input(context, given)
            for path, given in job.inputs.items()
            if not is_url(given.source)
        }
        environment = _environment(context, job, code, origin) if job.has_environment else None
    except OSError as error:
        place = f" {os.fsdecode(error.filename)}" if error.filename else ""
        raise InputError(f"cannot take a snapshot:{place}: {error.strerror}. Fix that, and run it again.") from None
    file_paths = {path: file for path, file in _file_paths(job).items() if path not in kept}
    file_paths |= {path: file for path, file in earlier.file_paths.items() if path in kept} if earlier else {}
    placed = {file_paths.get(path, path): snapshot for path, snapshot in inputs.items()}
    return Submission(
        job=job,
        project=project,
        origin=origin,
        code=code,
        inputs=inputs,
        file_paths=file_paths,
        parts={path: snapshot for path, snapshot in earlier.parts.items() if path in kept} if earlier else {},
        environment=environment,
        templates=templates_of(job),
        setup_key=_setup_key(context, job, {"": code, **placed}) if job.setup or job.ray else None,
        force_setup=force_setup,
        commit=listing.commit if listing else None,
        dirty=listing.dirty if listing else None,
    )


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _code(context: NodeContext, workdir: Workdir, origin: str) -> tuple[Snapshot, "Listing"]:
    from farcast.data.listing import Exclusions, list_workdir

    source = _real(workdir.path or ".")
    top = os.fsencode(source)
    ours = (os.fsencode(_real(path)) for path in (context.home.path, os.path.join(origin, OUTPUTS_FOLDER)))
    inside = top.rstrip(b"/") + b"/"
    own = Exclusions([path[len(inside) :] for path in ours if path.startswith(inside)], context.deliveries.under(top))
    cache = context.snapshots.stat_cache(source)
    listing = list_workdir(cache, workdir, own, os.path.join(context.home.folder(), "empty.git"), context.warn)
    return context.snapshots.take(cache, listing), listing


def _cloned(
    context: NodeContext, workdir: Workdir, origin: str, given: Mapping[str, str]
) -> tuple[Snapshot, "Listing"]:
    from farcast.data.checkouts import check_out
    from farcast.data.listing import list_checkout
    from farcast.lifecycle.credentials import required

    token = workdir.token and (given.get(workdir.token) or required(workdir.token, context.secrets.get, "`workdir`"))
    cache = _real(context.home.folder("checkouts"))
    folder, commit = check_out(cache, workdir, origin, token, lambda message: context.listener(Notice(message)))
    known = context.snapshots.stat_cache(folder)
    listing = list_checkout(known, workdir, commit, context.warn)
    return context.snapshots.take(known, listing), listing


def _input(context: NodeContext, given: Input) -> Snapshot:
    from farcast.data.listing import list_input

    cache = context.snapshots.stat_cache(_real(given.source))
    return context.snapshots.take(cache, list_input(cache, context.warn, given.filters))


def _file_paths(job: Job) -> dict[str, str]:
    return {
        path: posixpath.join(path, os.path.basename(given.source))
        for path, given in job.inputs.items()
        if names_folder(path) and not is_url(given.source) and not os.path.isdir(_real(given.source))
    }


def _environment(context: CommandContext, job: Job, code: Snapshot | None, origin: str) -> Environment | None:
    from farcast.data import dependencies

    manifest = context.snapshots.rows(code)

    def content(path: bytes) -> bytes:
        assert code is not None
        return context.snapshots.content(code, path, manifest[path])

    return dependencies.read(job, manifest, content, context.places.get(origin, {}))


def _setup_key(context: NodeContext, job: Job, snapshots: dict[str, Snapshot | None]) -> str:
    """Changes when `setup` has to run again: with its text, the image, or a file that lists dependencies."""
    parts = [os.fsencode(job.setup or ""), os.fsencode(job.image.name if job.image else "")]
    for at, snapshot in snapshots.items():
        manifest = context.snapshots.rows(snapshot)
        if ITSELF in manifest:
            named = {os.fsencode(at): manifest[ITSELF]}
        else:
            named = {} if at else manifest.part(path for path in manifest if path.endswith(_DEPENDENCY_ENDINGS))
        for path, entry in named.items():
            if path.endswith(_DEPENDENCY_ENDINGS) and re.search(_DEPENDENCIES, path):
                parts += [path, entry]
    return digest_of(b"\0".join(parts))
