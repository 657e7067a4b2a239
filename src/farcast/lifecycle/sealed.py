"""An ended job's sealed outputs, wherever they are by now: on its nodes, or delivered to this machine."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from farcast.data.download import download
from farcast.data.merging import OutputFile, checked
from farcast.data.meter import Meter
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InfrastructureError, InputError
from farcast.model.job import is_url
from farcast.model.launch import Launch
from farcast.model.transfers import deliverables
from farcast.runner.protocol.answers import OutputEntry
from farcast.runner.protocol.manifest import EMPTY_FOLDER, digest_of_file
from farcast.runner.shared import parts
from farcast.runner.shared.files import read_file, remove_file, replace_file
from farcast.store.database import decoded, encoded
from farcast.transport.parallel import do_each

if TYPE_CHECKING:
    from farcast.runner.shared.objects import Content

_FILE, _FORMAT = "sealed.json", 1


class _Listing(Struct):
    format: int
    ranks: list[list[OutputEntry]]
    single: list[int]


def keep_listing(
    context: NodeContext, job: str, files: Iterable[tuple[int, OutputFile]], single: Iterable[int]
) -> None:
    """Notes what each rank has sealed, since the nodes may go. A trial worker's files are added to those known."""
    ranks = len(context.jobs.latest_launch(job).placements)
    known = _stored(context, job) if context.jobs.submission(job).trial_worker else None
    listing = known or _Listing(_FORMAT, [[] for _ in range(ranks)], [])
    for rank, file in files:
        listing.ranks[rank].append(msgspec.structs.astuple(file)[1:])
    listing.single += single
    replace_file(context.job_file(job, _FILE), encoded(_merged([listing])))


def forget_listing(context: NodeContext, job: str) -> None:
    remove_file(context.job_file(job, _FILE))


def read(context: NodeContext, *jobs: str) -> parts.Sealed:
    """Several jobs are the workers of one sweep."""
    submission, listing = context.jobs.submission(jobs[0]), _merged([_listing(context, job) for job in jobs])
    paths, by_trial = list(submission.job.outputs), bool(submission.trial_worker)
    return parts.Sealed(listing.ranks, paths, listing.single, by_trial=by_trial)


@contextlib.contextmanager
def paths(context: NodeContext, jobs: Sequence[str], contents: "Sequence[Content]") -> Iterator[dict[str, str]]:
    """Provides a path on this machine for each of these contents of the jobs' outputs, by its digest."""
    found: dict[str, str] = {}
    with contextlib.ExitStack() as held:
        for own in (Contents(context, job, read(context, job)) for job in jobs):
            found |= held.enter_context(own.paths([one for one in contents if one[0] not in found and own.has(one[0])]))
        yield found


def is_whole(context: NodeContext, job: str) -> bool:
    """Returns whether every file that the job has left can still be had, from its nodes or from this machine."""
    outputs, launch = read(context, job), context.jobs.latest_launch(job)
    lacking = {entry[6] for _, entry in outputs.files if entry[5] is None and entry[6] not in (None, EMPTY_FOLDER)}
    for rank in range(len(launch.placements)) if lacking and context.has_files(launch) else ():
        with contextlib.suppress(FarcastError):
            held = context.agent(context.route(launch, rank)).outputs(folder=launch.folder(rank))
            lacking -= {entry[6] for entry in held["files"] or ()}
    if not outputs.files and context.jobs.get(job).outputs != "none":  # Its folder has been purged unseen.
        return False
    contents = Contents(context, job, outputs)
    return all(contents.is_delivered(str(digest)) for digest in lacking)


def _stored(context: NodeContext, job: str) -> _Listing | None:
    data = decoded(stored) if (stored := read_file(context.job_file(job, _FILE))) else None
    return msgspec.convert(data, _Listing) if data and data["format"] <= _FORMAT else None


def _listing(context: NodeContext, job: str) -> _Listing:
    """A trial worker has outputs from each of its launches, and what is stored may cover only its first trials."""
    submission, launches = context.jobs.submission(job), context.jobs.launches(job)
    state = context.jobs.get(job).outputs
    stored, is_worker = _stored(context, job), bool(submission.trial_worker)
    if state == "none" or (stored and not (is_worker and state == "waiting")):
        return stored or _Listing(_FORMAT, [], [])
    if not (stored or context.has_files(launches[-1])):
        raise InputError(f"the nodes of job {job} are gone, and it has no list of its outputs. Name their copy.")

    def ask(launch: Launch) -> _Listing:
        ranks, listing = range(len(launch.placements)), _Listing(_FORMAT, [], [])
        asked = do_each(
            lambda rank: context.agent(context.route(launch, rank)).outputs(folder=launch.folder(rank)), ranks
        )
        for rank in ranks:
            listing.ranks.append([*(asked[rank]["files"] or ()), *asked[rank]["gone"]])
            listing.single += asked[rank]["single"]
            checked(rank, listing.ranks[rank], len(deliverables(submission.job)) + 1, launch.node_name(rank))
        return listing

    asked = filter(context.has_files, launches if is_worker else launches[-1:])
    return _merged([*filter(None, [stored]), *map(ask, asked)])


def _merged(listings: Sequence[_Listing]) -> _Listing:
    """Of two files with one name, the later counts."""
    by_rank = itertools.zip_longest(*(listing.ranks for listing in listings), fillvalue=list[OutputEntry]())
    ranks = [list({entry[:2]: entry for own in rank for entry in own}.values()) for rank in by_rank]
    return _Listing(_FORMAT, ranks, sorted({number for listing in listings for number in listing.single}))


class Contents:
    """Gets a job's sealed files by their digests: a delivered copy that is unchanged, or else the node's."""

    def __init__(self, context: NodeContext, job: str, sealed: parts.Sealed) -> None:
        self._context = context
        self._job = job
        self._files = {entry[6]: OutputFile(rank, *entry) for rank, entry in reversed(sealed.files) if entry[6]}

    def is_delivered(self, digest: str) -> bool:
        return self._delivered(self._files[digest]) is not None

    def has(self, digest: str) -> bool:
        return digest in self._files

    @contextlib.contextmanager
    def paths(self, contents: "Sequence[Content]") -> Iterator[dict[str, str]]:
        """Provides a path on this machine for each digest."""
        found = {digest: path for digest, _, _ in contents if (path := self._delivered(self._files[digest]))}
        lacking = [self._files[digest] for digest, _, _ in contents if digest not in found]
        with tempfile.TemporaryDirectory(dir=self._context.home.folder("fetching")) as folder:
            staged = {file: os.path.join(folder, str(file.digest)) for file in lacking}
            with Meter("Fetching", self._context.listener) as meter:
                do_each(lambda rank: self._fetch(rank, staged, meter), {file.source for file in lacking})
            yield found | {str(file.digest): path for file, path in staged.items()}

    def _delivered(self, file: OutputFile) -> str | None:
        submission = self._context.jobs.submission(self._job)
        folders = [own := submission.outputs_path(self._job)]
        if file.number:
            path, output = list(submission.job.outputs.items())[file.number - 1]
            folders = [inner := os.path.join(own, parts.plain(path)), os.path.dirname(inner)]
            folders += [] if is_url(output.to) else [os.path.expanduser(output.to)]
        for path in (os.path.join(one, node, file.name) for one in folders for node in ("", f"node-{file.source}")):
            with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as copy:
                if os.path.getsize(path) == file.size and digest_of_file(copy.fileno(), file.size) == file.digest:
                    return path
        return None

    def _fetch(self, rank: int, staged: dict[OutputFile, str], meter: Meter) -> None:
        launch = self._context.jobs.latest_launch(self._job)
        own = {file: path for file, path in staged.items() if file.source == rank}
        lost = list(own)
        if self._context.has_files(launch):
            try:
                with self._context.sessions.borrow(self._context.route(launch, rank)) as session:
                    fetched = download(session, launch.folder(rank), own, meter, resuming=False)
            except FarcastError as error:
                raise InfrastructureError(f"the outputs of job {self._job} are needed, and {error}") from None
            lost = [file for file in own if file not in fetched.digests]
        if lost:
            raise InputError(
                f"{lost[0].name} of job {self._job} is neither on its node nor, as that job left it, on this machine. "
                "Name a copy of it as the input."
            )
