"""Brings an ended job's outputs where they belong. It can be repeated for as long as the nodes keep theirs."""

import functools
import json
import os
import time

from msgspec import Struct

from farcast.data.destination import Destination, ignored_folder
from farcast.data.download import DamagedError, download
from farcast.data.merging import OutputFile, checked, merge
from farcast.data.meter import Meter
from farcast.lifecycle.actions.notify import notify
from farcast.lifecycle.context import Context
from farcast.lifecycle.packing import OUTPUTS_FOLDER
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.decide import Notify
from farcast.lifecycle.state.observations import FetchBegan, Fetched, FetchFailed, Replaced
from farcast.model.errors import FarcastError, GoneError, InfrastructureError, InputError, NotYetError, UnreachableError
from farcast.model.events import Delivery, Notice
from farcast.model.job import is_url
from farcast.model.launch import Launch
from farcast.model.status import Outputs
from farcast.model.submission import Submission
from farcast.model.transfers import deliverables
from farcast.model.units import counted
from farcast.runner.protocol.answers import OutputEntry
from farcast.runner.shared.filters import Filters
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.transport.channel import Route
from farcast.transport.parallel import do_each, try_each

_TRIES = 3
_DOUBTFUL_TIMEOUT = 5


class _Source(Struct, frozen=True):
    """One of the job's folders on a node."""

    route: Route
    folder: str
    label: str
    """Where its files go when another source has different ones of the same name."""
    doubtful: bool
    """Its node may be gone for good."""


def collect(
    context: Context, job: str, directory: str | None = None, *, insist: bool = False, quiet: bool = False
) -> list[Delivery]:
    """Delivers the outputs where the job says, or all under `directory`. With `quiet`, nothing is announced.

    Without `insist`, a node that was silent when the job or an attempt ended gets a few seconds, and then a warning.
    """
    if not any(map(context.has_files, context.jobs.launches(job))):
        if directory is None or context.jobs.get(job).outputs == "none":
            context.listener(Notice(f"The nodes of {job} are gone, so there is nothing more to fetch."))
            return []
        raise InputError(f"the nodes of {job} are gone. Its outputs were delivered where its file says: copy them.")
    with context.job_lock(job), context.job_lock(job, "fetching"):
        began = time.time()
        writer.apply(context.jobs, job, FetchBegan())
        try:
            deliveries, outputs = _run(context, job, directory, insist=insist, quiet=quiet)
        except (OSError, FarcastError) as error:
            raise _paused(context, job, error) from None
        if writer.apply(context.jobs, job, Fetched(outputs, began)).actions:
            notify(context, job)
    return deliveries


def _paused(context: Context, job: str, error: OSError | FarcastError) -> FarcastError:
    """Pauses the job if its nodes still hold outputs, and returns the error to raise."""
    reason = str(error).rstrip(".")
    if isinstance(error, OSError):
        place = f" to {os.fsdecode(error.filename)}" if error.filename else ""
        reason = f"cannot write the outputs of {job}{place}: {error.strerror}"
    kind = UnreachableError if isinstance(error, UnreachableError) else InfrastructureError
    decision = writer.apply(context.jobs, job, FetchFailed(reason, link_failed=type(error) is UnreachableError))
    if not decision.actions:
        return kind(f"{reason}.")
    notify(context, job, node_will=Notify(node_will=True) in decision.actions)
    return kind(
        f"{reason}. Job {job} is paused, and its outputs are safe on the nodes: "
        f"fix that and run `farcast resume {job}`, or `farcast pull {job} DIR`."
    )


def collect_trials(context: Context, job: str, trials: set[str], directory: str | None) -> tuple[list[Delivery], bool]:
    """Fetches these trials' folders from a worker that is still running, and says whether that was all."""
    with context.job_lock(job):
        try:
            return _Collector(context, job, directory, _sources(context, job, insist=False)).run_early(trials)
        except OSError as error:
            raise InfrastructureError(f"cannot write the outputs of {job}: {error.strerror}.") from None


def rescue(context: Context, job: str) -> None:
    """Delivers what an attempt has left, before its nodes go. The caller holds the job's lock."""
    try:
        writer.apply(context.jobs, job, Fetched(_run(context, job, None, insist=False, quiet=False)[1]))
    except OSError as error:
        raise UnreachableError(f"cannot write the outputs of its last attempt: {error.strerror}") from None


def _run(
    context: Context, job: str, directory: str | None, *, insist: bool, quiet: bool
) -> tuple[list[Delivery], Outputs]:
    """Tries again after a failure that passes by itself, as when a pod has just ended and its volume is there."""
    first_failure = None
    while True:
        try:
            return _Collector(context, job, directory, _sources(context, job, insist=insist)).run(quiet=quiet)
        except UnreachableError as error:
            first_failure = first_failure or time.monotonic()
            timeout = context.scheduler(context.jobs.launches(job)[-1].target).retry_timeout_for(error)
            if time.monotonic() - first_failure >= timeout:
                raise
        time.sleep(0.5)


def output_filters(submission: Submission) -> list[Filters]:
    """Returns each output's filters. A trial worker has a folder for each trial, which no pattern names."""
    skipped = int(bool(submission.trial_worker))
    return [Filters(()), *(Filters(output.filters, skipped=skipped) for _, output in deliverables(submission.job))]


class _Collector:
    def __init__(self, context: Context, job: str, directory: str | None, sources: list[_Source]) -> None:
        self._context = context
        self._job = job
        self._submission = context.jobs.submission(job)
        self._directory = directory
        self._own_folder = os.path.join(
            self._submission.origin, OUTPUTS_FOLDER, (self._submission.trial_worker and self._submission.group) or job
        )
        self._sources = sources
        self._outputs = [output for _, output in deliverables(self._submission.job)]
        self._remote = {number for number, output in enumerate(self._outputs, 1) if is_url(output.to) and not directory}
        self._earlier: dict[str, dict[bytes, tuple[int, int, str]]] = {}

    def run(self, *, quiet: bool) -> tuple[list[Delivery], Outputs]:
        files, holders, failures = self._list(is_final=True)
        uploaders = {file.source for file in files if file.number in self._remote}
        deliveries = self._bring([file for file in files if file.number not in self._remote])
        self._announce(deliveries, quiet=quiet)
        deliveries += self._announce(self._upload([self._sources[index] for index in sorted(uploaders)]), quiet=quiet)
        do_each(lambda source: self._context.agent(source.route).delivered(folder=source.folder), holders)
        return deliveries, self._conclude(failures, delivered=bool(deliveries or uploaders))

    def run_early(self, trials: set[str]) -> tuple[list[Delivery], bool]:
        files, _, failures = self._list(is_final=False)
        files = [file for file in files if file.name.partition("/")[0] in trials]
        local = [file for file in files if file.number not in self._remote]
        return self._bring(local), not failures and len(local) == len(files)

    def _bring(self, files: list[OutputFile]) -> list[Delivery]:
        folders = _folders(self._submission, self._own_folder, self._directory, files)
        names = merge(files, folders, [source.label for source in self._sources], self._digests)
        if any(folders[file.number] == self._own_folder for file in names):
            ignored_folder(os.path.dirname(self._own_folder))
        places = {folder: self._destination(folder) for folder in {folders[file.number] for file in names}}
        due = {
            file: places[folders[file.number]]
            for file, name in names.items()
            if not places[folders[file.number]].has(file, name)
        }
        for destination in {*due.values()}:
            destination.begin()
        self._fetch({file: place for file, place in due.items() if file.link is None})
        self._install(due, names)
        scheduler = self._context.scheduler(self._context.jobs.launches(self._job)[-1].target)
        for folder, destination in places.items():
            if isinstance(scheduler, WithTransientNodes):  # This is about to be the only copy.
                destination.flush([names[f] for f in names if folders[f.number] == folder and f.link is None])
            destination.finish()
        self._report(names, list(places.values()))
        return [
            Delivery(folder, len(sizes), sum(sizes))
            for folder in dict.fromkeys(folders)
            if (sizes := [file.size for file in names if folders[file.number] == folder])
        ]

    def _list(self, *, is_final: bool) -> tuple[list[OutputFile], list[_Source], dict[_Source, FarcastError]]:
        def ask(source: _Source) -> list[OutputEntry] | None:
            answer = self._context.agent(source.route, may_prompt=not source.doubtful).outputs(folder=source.folder)
            if is_final and answer["at_work"]:
                raise UnreachableError(f"{source.route.name} has not finished stopping the job")
            return answer["files"]

        answers = try_each(ask, [source for source in self._sources if not source.doubtful])
        doubtful = [source for source in self._sources if source.doubtful]
        answers |= try_each(ask, doubtful, _DOUBTFUL_TIMEOUT, name=lambda source: source.route.name)
        filters = output_filters(self._submission)
        files, holders, failures = [], [], {}
        for index, source in enumerate(self._sources):
            if isinstance(answer := answers[source], GoneError):
                self._context.warn(f"{answer}. Any outputs that it still held went with it.")
            elif isinstance(answer, NotYetError):
                continue
            elif isinstance(answer, FarcastError):
                failures[source] = answer
            elif answer:
                holders.append(source)
                listed = checked(index, answer, len(filters), source.route.name)
                files += [file for file in listed if filters[file.number].keep(file.name)]
        return files, holders, failures

    def _upload(self, sources: list[_Source]) -> list[Delivery]:
        """Has the nodes upload what they could not before, with the credentials of now."""
        if not sources:
            return []
        from farcast.lifecycle import credentials

        private = credentials.private_of(
            self._context, self._submission.job, self._context.secrets.get, only_stores=True
        )

        def ask(source: _Source) -> list[Delivery]:
            # An earlier attempt's checkpoint must not replace a later one's.
            under = source.label if source.label.startswith("attempt-") else ""
            answer = self._context.agent(source.route).upload_outputs(
                folder=source.folder, private=json.dumps(private), under=under
            )
            if answer["problems"]:
                raise InfrastructureError(f"{source.route.name}: {'; '.join(answer['problems'])}")
            return [Delivery(sent["to"], sent["files"], sent["bytes"]) for sent in answer["uploaded"] if sent["files"]]

        return [delivery for found in do_each(ask, sources).values() for delivery in found]

    def _announce(self, deliveries: list[Delivery], *, quiet: bool) -> list[Delivery]:
        for delivery in () if quiet else deliveries:
            self._context.listener(delivery)
        return deliveries

    def _digests(self, files: list[OutputFile]) -> list[str]:
        def ask(index: int) -> dict[OutputFile, str]:
            source, own = self._sources[index], [file for file in files if file.source == index]
            wanted = [(file.number, file.name, 0) for file in own]
            digests = self._context.agent(source.route).digests(folder=source.folder, wanted=wanted)
            return dict(zip(own, digests, strict=True))

        found = do_each(ask, {file.source for file in files})
        return [found[file.source][file] for file in files]

    def _destination(self, folder: str) -> Destination:
        earlier = self._earlier[folder] = self._context.deliveries.under(os.fsencode(folder))

        def shelter() -> str:
            ignored_folder(os.path.dirname(self._own_folder))
            return os.path.join(self._own_folder, "replaced")

        @functools.cache
        def has_copy(job: str) -> bool:
            launches = self._context.jobs.launches(job)  # None after `gc`.
            return bool(launches) and all(map(self._context.has_files, launches))

        def is_ours(name: str) -> bool:
            known, found = earlier.get(os.fsencode(name)), os.lstat(os.path.join(folder, name))
            return known is not None and known[:2] == (found.st_size, found.st_mtime_ns) and has_copy(known[2])

        return Destination(folder, self._job, shelter, is_ours)

    def _fetch(self, due: dict[OutputFile, Destination]) -> None:
        def fetch(index: int) -> None:
            source = self._sources[index]
            staged = {file: place.staged(file) for file, place in due.items() if file.source == index}
            resuming = any(place.resuming for place in {*due.values()})
            for tries_left in reversed(range(_TRIES)):
                try:
                    with self._context.sessions.borrow(source.route) as session:
                        return download(session, source.folder, staged, meter, resuming=resuming)
                except (UnreachableError, DamagedError):
                    resuming = True
                    if not tries_left:
                        raise
            return None

        with Meter("Fetching", self._context.listener) as meter:
            do_each(fetch, {file.source for file in due})

    def _install(self, due: dict[OutputFile, Destination], names: dict[OutputFile, str]) -> None:
        installed, replaced = [], set()
        try:
            for file in sorted(due, key=lambda file: file.link is not None):
                place, name = due[file], names[file]
                earlier = self._earlier[place.path].get(os.fsencode(name))
                if place.install(place.staged(file), file, name) and earlier:
                    replaced.add(earlier[2])
                if place.path != self._own_folder:
                    found = os.lstat(path := os.fsencode(f"{place.path}/{name}"))
                    installed.append((path, found.st_size, found.st_mtime_ns))
        finally:
            with self._context.database.transaction():
                self._context.deliveries.add(self._job, installed)
                for job in filter(self._context.jobs.launches, replaced - {self._job}):  # `gc` may have deleted it.
                    writer.apply(self._context.jobs, job, Replaced())
        if earlier_jobs := sorted(replaced - {self._job}):
            self._context.warn(
                f"files of job {', '.join(earlier_jobs)} were replaced. "
                f"`farcast pull {earlier_jobs[0]} DIR` gets them again."
            )

    def _report(self, names: dict[OutputFile, str], places: list[Destination]) -> None:
        if moved := [name for file, name in names.items() if name != file.name]:
            self._context.warn(
                f"several nodes or attempts wrote different files of the same name. All are kept: "
                f"{moved[0]}{f' and {len(moved) - 1} more' if len(moved) > 1 else ''} got a folder in front."
            )
        for place in places:
            if place.sheltered:
                self._context.warn(
                    f"{counted(len(place.sheltered), 'file')} with no other copy in {place.path}, "
                    f"such as {place.sheltered[0]}, "
                    f"stood in the way and moved to {os.path.join(self._own_folder, 'replaced')}."
                )

    def _conclude(self, failures: dict[_Source, FarcastError], *, delivered: bool) -> Outputs:
        if not failures:
            return "delivered" if delivered else "none"
        why = "; ".join(dict.fromkeys(str(error).rstrip(".") for error in failures.values()))
        if not all(source.doubtful for source in failures) or len(failures) == len(self._sources):
            writer.apply(self._context.jobs, self._job, Fetched("waiting"))
            raise UnreachableError(why)
        self._context.warn(
            f"{why}. Any outputs of {self._job} there stay until `farcast pull {self._job}` reaches them."
        )
        return "waiting"


def _sources(context: Context, job: str, *, insist: bool) -> list[_Source]:
    """Lists the last launch's folders first."""
    launches = context.jobs.launches(job)

    def may_be_gone(launch: Launch, rank: int) -> bool:
        if launch is launches[-1]:
            return rank in launch.silent
        return not context.scheduler(launch.target).files_outlast_nodes

    return [
        _Source(
            context.route(launch, rank),
            launch.folder(rank),
            f"node-{rank}" if launch is launches[-1] else f"attempt-{launch.attempt}-node-{rank}",
            doubtful=not insist and may_be_gone(launch, rank),
        )
        for launch in filter(context.has_files, reversed(launches))
        for rank in range(len(launch.placements))
    ]


def _folders(submission: Submission, own_folder: str, directory: str | None, files: list[OutputFile]) -> list[str]:
    """Returns the real path of each output's folder on the client, by number."""
    if directory is None:
        return [own_folder, *(os.path.realpath(os.path.expanduser(o.to)) for _, o in deliverables(submission.job))]
    folders = [directory]
    for number, (path, _) in enumerate(deliverables(submission.job), 1):
        inner = os.path.normpath(path).removeprefix("~").lstrip("/")
        is_one_file = {file.name for file in files if file.number == number} == {os.path.basename(inner)}
        folders.append(os.path.join(directory, os.path.dirname(inner) if is_one_file else inner))
    top = os.path.realpath(directory)
    return [os.path.normpath(os.path.join(top, os.path.relpath(folder, directory))) for folder in folders]
