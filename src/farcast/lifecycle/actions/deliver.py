"""Brings output files from a job's nodes into folders on the client, each of which shows one job's results."""

import contextlib
import errno
import os
import shutil
import stat

from msgspec import Struct

from farcast.data.destination import Destination, ignored_folder
from farcast.data.download import DamagedError, Fetched, download
from farcast.data.merging import OutputFile, merge
from farcast.data.meter import Meter
from farcast.lifecycle.actions.holdings import Source
from farcast.lifecycle.actions.succession import Succession
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.observations import Replaced
from farcast.model.delivered import Delivered
from farcast.model.errors import UnreachableError
from farcast.model.events import Delivery
from farcast.model.submission import OUTPUTS_FOLDER
from farcast.model.transfers import deliverables
from farcast.model.units import abridged, counted
from farcast.runner.protocol.manifest import digest_of, is_log
from farcast.runner.shared.files import Lock
from farcast.runner.shared.parts import plain
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.transport.parallel import do_each

_TRIES = 3


class Arrival(Struct):
    deliveries: list[Delivery] = []
    lost: list[OutputFile] = []
    """The nodes no longer have these as they were listed, and neither has the destination."""


class _Folder:
    """One destination, and what is to become of it."""

    def __init__(self, place: Destination, known: dict[str, Delivered]) -> None:
        self.place = place
        self.known = known
        self.names: dict[OutputFile, str] = {}
        self.submitted: dict[str, str] = {}
        self.due: list[OutputFile] = []
        self.earlier: dict[str, Delivered] = {}
        self.arrived: dict[str, Delivered] = {}


class Deliverer:
    def __init__(
        self, context: NodeContext, job: str, sources: list[Source], directory: str | None, *, is_live: bool = False
    ) -> None:
        """With `directory`, everything goes there instead of where the job says. `is_live`: the job is running."""
        self._is_live = is_live
        self._context = context
        self._job = job
        self._submission = submission = context.jobs.submission(job)
        self._sources = sources
        self._directory = directory and os.path.realpath(directory)
        top = os.path.realpath(os.path.join(submission.origin, OUTPUTS_FOLDER))
        self._own_folder = os.path.join(top, submission.outputs_folder(job))
        self._succession = Succession(context, job)
        self._folders: dict[str, _Folder] = {}

    def bring(self, files: list[OutputFile], gone: list[OutputFile], *, is_all: bool) -> Arrival:
        """`gone` have vanished from their nodes. With `is_all`, the job has no other files for these destinations."""
        with contextlib.ExitStack() as held:
            paths = self._paths([*files, *gone], held)
            for file, name in merge(files, paths, [source.label for source in self._sources]).items():
                self._folder(paths[file.number]).names[file] = name
            self._leave_out_submitted()
            folders = [folder for folder in self._folders.values() if folder.names]
            for folder in folders:
                self._plan(folder)
            fetched = self._fetch({file: folder.place for folder in folders for file in folder.due if file.has_content})
            for folder in folders:
                self._install(folder, fetched, is_all=is_all)
        self._report(folders)
        if fetched.too_large:
            raise OSError(
                errno.EFBIG,
                f"its file system cannot hold {fetched.too_large[0].name}",
                paths[fetched.too_large[0].number],
            )
        lost = [file for file in gone if not self._folder(paths[file.number]).place.has(file, file.name, None)]
        sizes = {path: _sizes(self._folders[path], fetched) for path in paths if path in self._folders}
        return Arrival(
            [Delivery(path, len(own), sum(own)) for path, own in sizes.items() if own], lost + fetched.damaged
        )

    def _paths(self, files: list[OutputFile], held: contextlib.ExitStack) -> list[str]:
        """Returns the real path of each output's folder, by number, and locks those that other jobs may name too."""
        outputs = deliverables(self._submission.job)
        names = [{file.name for file in files if file.number == number} for number in range(len(outputs) + 1)]
        top = self._directory or self._own_folder
        paths = [top, *(_under(top, path, names[number]) for number, (path, _) in enumerate(outputs, 1))]
        named = {
            number: os.path.realpath(os.path.expanduser(output.to))
            for number, (_, output) in enumerate(outputs, 1)
            if names[number] and not self._submission.adopted
        }
        for path in [self._directory] if self._directory else sorted({*named.values()}):
            held.enter_context(Lock(os.path.join(self._context.home.folder("locks"), digest_of(os.fsencode(path)))))
        for number, path in {} if self._directory else named.items():
            folder = self._folder(path)
            if newer := self._succession.newer(self._succession.earlier(folder.place, folder.known, names[number])):
                owner = self._succession.owner
                message = f"{path} has the results of {newer}, which is newer. Those of {owner} go to {paths[number]}."
                self._context.warn_once(message)
            else:
                paths[number] = path
        return paths

    def _folder(self, path: str) -> _Folder:
        def shelter() -> str:
            ignored_folder(os.path.dirname(self._own_folder))
            return os.path.join(self._own_folder, "replaced")

        if path not in self._folders:
            known = self._context.deliveries.records(path)
            place = Destination(
                path, self._job, shelter, lambda name: self._succession.is_expendable(place, name, known.get(name))
            )
            self._folders[path] = _Folder(place, known)
        return self._folders[path]

    def _submitted(self, folder: _Folder) -> dict[str, str]:
        """Returns the digests of the job's own files that came from this folder, by their names in it."""
        code, path = self._submission.code, folder.place.path
        if code is None or not (f"{path}/".startswith(f"{code.source}/") or code.source.startswith(f"{path}/")):
            return {}
        inside = os.fsencode(f"{path}/"[len(code.source) + 1 :])
        entries = self._context.snapshots.rows(code).starting_with(inside).items()
        files = ((f"{code.source}/{os.fsdecode(name)}", entry) for name, entry in entries)
        return {
            name[len(path) + 1 :]: entry.split()[1].decode() for name, entry in files if name.startswith(f"{path}/")
        }

    def _leave_out_submitted(self) -> None:
        """A file of the user's that the job has only touched is no result, and the user may have edited it since."""
        for folder in self._folders.values():
            folder.submitted = self._submitted(folder) if folder.names else {}
            folder.names = {
                file: name
                for file, name in folder.names.items()
                if name in folder.known or file.digest is None or folder.submitted.get(name) != file.digest
            }

    def _plan(self, folder: _Folder) -> None:
        place = folder.place
        if (place.path + "/").startswith(self._own_folder + "/"):
            ignored_folder(os.path.dirname(self._own_folder))
        folder.earlier = self._succession.earlier(place, folder.known, {*folder.names.values()})
        folder.due = [file for file, name in folder.names.items() if not place.has(file, name, folder.known.get(name))]
        if folder.due:
            place.begin()
        for file in folder.due:
            if self._is_own_log(folder, file) and not os.path.exists(staged := place.staged(file)):
                shutil.copyfile(f"{place.path}/{folder.names[file]}", staged)  # Only its new end has to be fetched.
                place.resuming = True

    def _is_own_log(self, folder: _Folder, file: OutputFile) -> bool:
        known = folder.known.get(name := folder.names[file])
        if not (known and known.live and known.job == self._job and file.has_content and is_log(name)):
            return False
        return folder.place.is_as_delivered(name, known) and not os.path.islink(f"{folder.place.path}/{name}")

    def _fetch(self, due: dict[OutputFile, Destination]) -> Fetched:
        def fetch(index: int) -> Fetched:
            source, done = self._sources[index], Fetched()
            staged = {file: place.staged(file) for file, place in due.items() if file.source == index}
            resuming = any(place.resuming for place in {*due.values()})
            for tries_left in reversed(range(_TRIES)):
                try:
                    with self._context.sessions.borrow(source.route) as session:
                        found = download(session, source.folder, staged, meter, resuming=resuming)
                except (UnreachableError, DamagedError):
                    resuming = True
                    if not tries_left:
                        raise
                    continue
                done = Fetched(done.digests | found.digests, found.damaged, done.too_large + found.too_large)
                if not (resuming and found.damaged):  # Otherwise, what was staged before may have been at fault.
                    break
                staged, resuming = {file: staged[file] for file in found.damaged}, False
            return done

        with Meter("Fetching", self._context.listener) as meter:
            parts = do_each(fetch, {file.source for file in due}).values()
        return Fetched(
            {file: digest for part in parts for file, digest in part.digests.items()},
            [file for part in parts for file in part.damaged],
            [file for part in parts for file in part.too_large],
        )

    def _install(self, folder: _Folder, fetched: Fetched, *, is_all: bool) -> None:
        place, due, retired = folder.place, set(folder.due), []
        wanted = {name for file, name in folder.names.items() if file not in due}
        try:
            for name in sorted(folder.earlier.keys() - wanted, reverse=True) if self._directory is None else ():
                place.retire(name)
                retired.append(name)
            for file, name in sorted(folder.names.items(), key=lambda item: item[0].link is not None):
                if file in due and file.has_content and file not in fetched.digests:
                    continue
                if file in due and not (self._is_own_log(folder, file) and place.extend(place.staged(file), name)):
                    name = place.install(place.staged(file), file, name)
                self._note(folder, file, name, fetched.digests.get(file, file.digest))
            stale = [name for name, one in folder.known.items() if one.live and one.job == self._job]
            for name in stale if is_all and not (fetched.damaged or fetched.too_large) else ():
                if name not in folder.arrived and self._succession.is_expendable(place, name, folder.known[name]):
                    place.retire(name)  # The job has deleted it since.
                    retired.append(name)
        finally:
            self._record(folder, retired)
        scheduler = self._context.scheduler(self._context.jobs.latest_launch(self._job).target)
        if isinstance(scheduler, WithTransientNodes):  # This is about to be the only copy.
            place.flush([name for name, one in folder.arrived.items() if one.digest and one.size >= 0])
        place.finish()

    def _note(self, folder: _Folder, file: OutputFile, name: str, digest: str | None) -> None:
        found, own = os.lstat(f"{folder.place.path}/{name}"), self._succession
        if digest is None and file.has_content:  # It was fetched in an earlier round.
            digest = folder.known[name].digest
        size = -1 if stat.S_ISDIR(found.st_mode) else found.st_size
        details = (digest, os.fsencode(folder.place.path), own.owner, own.created, self._is_live)
        folder.arrived[name] = Delivered(size, found.st_mtime_ns, self._job, found.st_ctime_ns, *details)

    def _record(self, folder: _Folder, retired: list[str]) -> None:
        """A file that has taken the place of one of the user's is the user's, and is uploaded with the next job."""
        context, path = self._context, folder.place.path
        arrived = {name: one for name, one in folder.arrived.items() if name not in folder.submitted}
        if path == self._own_folder:
            arrived = {}
        taken = (folder.known.get(name) for name in {*retired, *folder.arrived} - {*folder.place.sheltered})
        replaced = sorted({one.job for one in taken if one and one.job != self._job})
        with context.database.transaction():
            context.deliveries.remove(f"{path}/{name}" for name in retired)
            context.deliveries.add({f"{path}/{name}": one for name, one in arrived.items()})
            for job in (replaced := list(filter(context.jobs.launches, replaced))):  # `gc` may have deleted it.
                writer.apply(context.jobs, job, Replaced())
        known = (one for one in folder.known.values() if one.job in replaced)
        if owners := sorted({one.job if one.owner == self._succession.owner else one.owner for one in known}):
            again = f"`farcast pull {owners[0]} DIR` gets them again"
            context.warn_once(f"files of job {', '.join(owners)} were replaced. {again}.")

    def _report(self, folders: list[_Folder]) -> None:
        warn = self._context.warn
        moved = [name for folder in folders for file, name in folder.names.items() if name != file.name]
        if moved and not self._is_live:
            warn(
                "several nodes or attempts wrote different files of the same name. All are kept: "
                f"{abridged(moved, 1)} got a folder in front."
            )
        for folder, place in ((folder, folder.place) for folder in folders):
            if place.sheltered:
                warn(
                    f"{counted(len(place.sheltered), 'file')} with no other copy in {place.path}, "
                    f"such as {place.sheltered[0]}, "
                    f"stood in the way and moved to {os.path.join(self._own_folder, 'replaced')}."
                )
            if self._directory and (others := [name for name in folder.earlier if name not in folder.arrived]):
                warn(f"{place.path} also has {abridged(others, 1)} from job {folder.earlier[others[0]].owner}.")
            if renamed := [f"{name!r} is {other!r}" for name, other in place.renamed.items()]:
                warn(f"the file system of {place.path} cannot hold every name, so {abridged(renamed, 1)}.")
            if place.unlinked:
                warn(
                    f"the file system of {place.path} has no links, so {abridged(place.unlinked, 1)} arrived as a copy."
                )


def _sizes(folder: _Folder, fetched: Fetched) -> list[int]:
    damaged = set(fetched.damaged)
    return [file.size for file in folder.names if not file.is_folder and file not in damaged]


def _under(top: str, path: str, names: set[str]) -> str:
    """Returns the folder for an output under one that takes all of a job's."""
    inner = plain(path)
    return os.path.normpath(os.path.join(top, os.path.dirname(inner) if names == {os.path.basename(inner)} else inner))
