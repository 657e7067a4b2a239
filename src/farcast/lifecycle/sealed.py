"""An ended job's sealed outputs, wherever they are by now: on its nodes, or delivered to this machine."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from farcast.data.download import download
from farcast.data.merging import OutputFile, checked
from farcast.data.meter import Meter
from farcast.lifecycle.context import Context
from farcast.lifecycle.packing import OUTPUTS_FOLDER
from farcast.model.errors import FarcastError, InfrastructureError, InputError
from farcast.model.job import is_url
from farcast.model.transfers import deliverables
from farcast.runner.protocol.answers import OutputEntry
from farcast.runner.protocol.manifest import digest_of_file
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


def keep_listing(context: Context, job: str, files: Iterable[OutputFile], single: Iterable[int]) -> None:
    """Notes what the last launch has sealed, since its nodes may go. Each file's `source` is its rank."""
    ranks: list[list[OutputEntry]] = [[] for _ in context.jobs.launches(job)[-1].placements]
    for file in files:
        ranks[file.source].append(msgspec.structs.astuple(file)[1:])
    replace_file(context.job_file(job, _FILE), encoded(_Listing(_FORMAT, ranks, sorted(single))))


def forget_listing(context: Context, job: str) -> None:
    remove_file(context.job_file(job, _FILE))


def read(context: Context, job: str) -> parts.Sealed:
    submission, launch = context.jobs.submission(job), context.jobs.launches(job)[-1]
    listing = _Listing(_FORMAT, [], [])
    if (stored := read_file(context.job_file(job, _FILE))) and (data := decoded(stored))["format"] <= _FORMAT:
        listing = msgspec.convert(data, _Listing)
    elif context.jobs.get(job).outputs != "none":
        if not context.has_files(launch):
            raise InputError(f"the nodes of job {job} are gone, and it has no list of its outputs. Name their copy.")
        ranks = range(len(launch.placements))
        asked = do_each(
            lambda rank: context.agent(context.route(launch, rank)).outputs(folder=launch.folder(rank)), ranks
        )
        for rank in ranks:
            listing.ranks.append([*(asked[rank]["files"] or ()), *asked[rank]["gone"]])
            listing.single += asked[rank]["single"]
            checked(rank, listing.ranks[rank], len(deliverables(submission.job)) + 1, launch.node_name(rank))
    paths, by_trial = list(submission.job.outputs), bool(submission.trial_worker)
    return parts.Sealed(listing.ranks, paths, listing.single, by_trial=by_trial)


class Contents:
    """Gets a job's sealed files by their digests: a delivered copy that is unchanged, or else the node's."""

    def __init__(self, context: Context, job: str, sealed: parts.Sealed) -> None:
        self._context = context
        self._job = job
        self._files = {entry[6]: OutputFile(rank, *entry) for rank, entry in reversed(sealed.files) if entry[6]}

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
        owner = (submission.trial_worker and submission.group) or self._job
        folders = [own := os.path.join(submission.origin, OUTPUTS_FOLDER, owner)]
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
        launch = self._context.jobs.launches(self._job)[-1]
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
