"""Brings a job's outputs where they belong. It can be repeated for as long as the nodes keep theirs."""

import contextlib
import json
import os
import time

from farcast.data.merging import OutputFile
from farcast.lifecycle.actions import holdings
from farcast.lifecycle.actions.deliver import Deliverer
from farcast.lifecycle.actions.holdings import Holdings, Source, sources_of
from farcast.lifecycle.actions.keep import keep
from farcast.lifecycle.actions.notify import notify
from farcast.lifecycle.context import CommandContext
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.decide import Notify
from farcast.lifecycle.state.observations import FetchBegan, Fetched, FetchFailed
from farcast.model.errors import FarcastError, InfrastructureError, InputError, OutputsLostError, UnreachableError
from farcast.model.events import Delivery, Notice
from farcast.model.job import is_url
from farcast.model.transfers import deliverables, shown
from farcast.model.units import abridged, counted
from farcast.transport.parallel import do_each

_MOST_NAMED = 5


def collect(
    context: CommandContext, job: str, directory: str | None = None, *, insist: bool = False, quiet: bool = False
) -> list[Delivery]:
    """Delivers the outputs where the job says, or all under `directory`. With `quiet`, nothing is announced.

    Without `insist`, a node that was silent when the job or an attempt ended gets a few seconds, and then a warning.
    If some files can no longer be had, it delivers the rest and then raises OutputsLostError.
    """
    if controller := context.jobs.record(job).controller:
        raise InputError(f"the controller {controller} has the outputs of {job}. `farcast wait {job}` gets them.")
    if context.posting:
        with context.job_lock(job):
            keep(context, job)
        return []
    if not any(map(context.has_files, context.jobs.launches(job))):
        if directory is None or context.jobs.get(job).outputs == "none":
            context.listener(Notice(f"The nodes of {job} are gone, so there is nothing more to fetch."))
            return []
        raise InputError(f"the nodes of {job} are gone. Its outputs were delivered where its file says: copy them.")
    with context.job_lock(job), context.job_lock(job, "fetching"):
        began = time.time()
        writer.apply(context.jobs, job, FetchBegan())
        try:
            collector = _run(context, job, directory, insist=insist, quiet=quiet)
        except (OSError, FarcastError) as error:
            raise _paused(context, job, error) from None
        if writer.apply(context.jobs, job, collector.observation(began)).actions:
            notify(context, job)
    if collector.loss:
        raise OutputsLostError(f"{collector.loss}.")
    return collector.deliveries


def _paused(context: NodeContext, job: str, error: OSError | FarcastError) -> FarcastError:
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


def collect_trials(
    context: CommandContext, job: str, trials: set[str], directory: str | None
) -> tuple[list[Delivery], bool]:
    """Fetches these trials' folders from a worker that is still running, and says whether that was all."""
    with context.job_lock(job):
        try:
            return _Collector(context, job, directory, sources_of(context, job, insist=False)).run_early(trials)
        except OSError as error:
            raise InfrastructureError(f"cannot write the outputs of {job}: {error.strerror}.") from None


def collect_live(context: NodeContext, job: str, numbers: list[int]) -> None:
    """Fetches what a running job has finished writing to these outputs. The next round makes up for a failure."""
    with context.job_lock(job, "live"), contextlib.suppress(UnreachableError):
        if not context.jobs.get(job).active:
            return
        sources = [source for source in sources_of(context, job, insist=False) if source.rank is not None]
        submission = context.jobs.submission(job)
        files, is_all = holdings.live(context, submission, sources, numbers)
        try:
            Deliverer(context, job, sources, None, is_live=True).bring(
                files, [], is_all=is_all and not submission.trial_worker
            )
        except OSError as error:
            raise InfrastructureError(f"cannot write the outputs of {job} so far: {error.strerror}.") from None


def rescue(context: CommandContext, job: str) -> None:
    """Delivers what an attempt has left, before its nodes go. The caller holds the job's lock."""
    if context.posting:
        keep(context, job)
        return
    try:
        collector = _run(context, job, None, insist=False, quiet=False)
    except OSError as error:
        raise UnreachableError(f"cannot write the outputs of its last attempt: {error.strerror}") from None
    if collector.loss:  # The next attempt makes its own.
        context.warn(f"{collector.loss}.")
    collector.loss = None
    writer.apply(context.jobs, job, collector.observation(None))


def _run(context: CommandContext, job: str, directory: str | None, *, insist: bool, quiet: bool) -> "_Collector":
    """Tries again after a failure that passes by itself, as when a pod has just ended and its volume is there."""
    first_failure = None
    while True:
        try:
            collector = _Collector(context, job, directory, sources_of(context, job, insist=insist))
            with context.job_lock(job, "live"):
                collector.run(quiet=quiet)
        except UnreachableError as error:
            first_failure = first_failure or time.monotonic()
            timeout = context.scheduler(context.jobs.latest_launch(job).target).retry_timeout_for(error)
            if time.monotonic() - first_failure >= timeout:
                raise
        else:
            return collector
        time.sleep(0.5)


class _Collector:
    def __init__(self, context: CommandContext, job: str, directory: str | None, sources: list[Source]) -> None:
        self.deliveries: list[Delivery] = []
        self.loss: str | None = None
        """A sentence about the files that can no longer be had."""
        self._context = context
        self._record = context.jobs.record(job)
        self._submission = context.jobs.submission(job)
        self._sources = sources
        self._deliverer = Deliverer(context, job, sources, directory)
        self._outputs = deliverables(self._submission.job)
        self._remote = {n for n, (_, output) in enumerate(self._outputs, 1) if is_url(output.to) and not directory}
        self._is_whole = True
        self._had_files = False

    def run(self, *, quiet: bool) -> None:
        held = self._list(is_final=True)
        local = [[file for file in files if file.number not in self._remote] for files in (held.files, held.gone)]
        arrival = self._deliverer.bring(*local, is_all=not held.failures)
        self._announce(arrival.deliveries, quiet=quiet)
        if uploaders := sorted({file.source for file in held.files if file.number in self._remote}):
            self._announce(self._upload([self._sources[index] for index in uploaders]), quiet=quiet)
            held.gone = holdings.sealed(self._context, self._submission, self._sources, is_final=True).gone
        unsent = [f for f in held.gone if f.number in self._remote and f.number not in held.uploaded.get(f.source, ())]
        self.loss = self._loss(held, arrival.lost + unsent)
        self._had_files = any(not file.is_folder for file in (*held.files, *held.gone))
        if not held.failures:
            self._keep_listing(held)
        holders = [source for source, count in held.counts.items() if count]
        do_each(lambda source: self._context.agent(source.route).delivered(folder=source.folder), holders)
        self._conclude(held.failures)

    def run_early(self, trials: set[str]) -> tuple[list[Delivery], bool]:
        held = self._list(is_final=False)
        files = [file for file in held.files if file.name.partition("/")[0] in trials]
        local = [file for file in files if file.number not in self._remote]
        with self._context.job_lock(self._record.id, "live"):
            arrival = self._deliverer.bring(local, [], is_all=False)
        self._keep_listing(held)
        is_flawed = held.failures or held.gone or held.unreadable or arrival.lost
        return arrival.deliveries, not is_flawed and len(local) == len(files)

    def observation(self, began: float | None) -> Fetched:
        """What vanishes from a node after it has been delivered is not lost."""
        before = self._record.outputs
        if not self._is_whole:
            return Fetched("waiting", began)
        if self.loss and before in ("delivered", "replaced"):
            return Fetched(before, began)
        if self.loss:
            return Fetched("lost", began, self.loss)
        return Fetched("delivered" if self._had_files else "none", began)

    def _keep_listing(self, held: Holdings) -> None:
        """Only a trial worker's earlier launches have results that a later job may ask for."""
        sources = [(self._sources[file.source], file) for file in (*held.files, *held.gone)]
        is_worker = bool(self._submission.trial_worker)
        files = [
            (int(one.folder.rpartition("-")[2]), file) for one, file in sources if is_worker or one.rank is not None
        ]
        if files:
            from farcast.lifecycle.sealed import keep_listing

            keep_listing(self._context, self._record.id, reversed(files), held.single)

    def _list(self, *, is_final: bool) -> Holdings:
        held = holdings.sealed(self._context, self._submission, self._sources, is_final=is_final)
        for error in held.vanished:
            self._context.warn(f"{error}. Any outputs that it still held went with it.")
        return held

    def _loss(self, held: Holdings, files: list[OutputFile]) -> str | None:
        tops = ["$FARCAST_OUTPUT_DIR", *(path for path, _ in self._outputs)]
        names = [os.path.normpath(f"{tops[file.number]}/{file.name}") for file in files]
        parts = [f"{_named(names)} vanished or changed on the node"] if names else []
        parts += [f"the node could not read {_named(held.unreadable)}"] if held.unreadable else []
        sealed = dict(enumerate(self._record.sealed)) if self._waits_for_files() else {}
        for source, count in held.counts.items():
            if source.rank is not None and (lacking := sealed.get(source.rank, 0) - count) > 0:
                parts.append(f"{counted(lacking, 'file')} vanished from {source.route.name}")
        return f"outputs of {self._record.id} are lost: {'; '.join(parts)}" if parts else None

    def _waits_for_files(self) -> bool:
        """A trial worker's files may all have been fetched while it was running."""
        if self._submission.trial_worker and self._record.group:
            trials = self._context.groups.trials(self._record.group)
            return any(trial.job == self._record.id and trial.outputs == "waiting" for trial in trials)
        return True

    def _upload(self, sources: list[Source]) -> list[Delivery]:
        """Has the nodes upload what they could not before, with the credentials of now."""
        from farcast.lifecycle import credentials

        context = self._context
        private = credentials.private_of(context, self._submission.job, context.secrets.get, only_stores=True)
        aside = self._folder_in_bucket() if self._record.outputs == "waiting" else ""

        def ask(source: Source) -> list[Delivery]:
            # An earlier attempt's checkpoint must not replace a later one's.
            under = os.path.join(aside, source.label) if source.rank is None else aside
            answer = context.agent(source.route).upload_outputs(
                folder=source.folder, private=json.dumps(private), under=under
            )
            if answer["problems"]:
                raise InfrastructureError(f"{source.route.name}: {'; '.join(answer['problems'])}")
            return [Delivery(sent["to"], sent["files"], sent["bytes"]) for sent in answer["uploaded"] if sent["files"]]

        return [delivery for found in do_each(ask, sources).values() for delivery in found]

    def _folder_in_bucket(self) -> str:
        """Returns a folder of the job's own if a newer job has delivered to the same place, and otherwise nothing."""
        jobs, owner = self._context.jobs, self._record.group or self._record.id
        places = {output.to.rstrip("/") for _, output in self._outputs if is_url(output.to)}
        for newer in jobs.delivered_since(self._record.created):
            theirs = {output.to.rstrip("/") for output in jobs.submission(newer.id).job.outputs.values()}
            if (newer.group or newer.id) != owner and (shared := places & theirs):
                self._context.warn(
                    f"{shown(min(shared))} has the results of {newer.group or newer.id}, which is newer. "
                    f"Those of {owner} go to the folder {owner} in it."
                )
                return owner
        return ""

    def _announce(self, deliveries: list[Delivery], *, quiet: bool) -> None:
        self.deliveries += deliveries
        for delivery in () if quiet else deliveries:
            self._context.listener(delivery)

    def _conclude(self, failures: dict[Source, FarcastError]) -> None:
        if not failures:
            return
        job, self._is_whole = self._record.id, False
        why = "; ".join(dict.fromkeys(str(error).rstrip(".") for error in failures.values()))
        if not all(source.doubtful for source in failures) or len(failures) == len(self._sources):
            writer.apply(self._context.jobs, job, Fetched("waiting"))
            raise UnreachableError(why)
        self._context.warn(f"{why}. Any outputs of {job} there stay until `farcast pull {job}` reaches them.")


def _named(names: list[str]) -> str:
    return os.fsencode(abridged(names, _MOST_NAMED)).decode(errors="replace")
