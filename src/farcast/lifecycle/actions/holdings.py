"""Asks a job's nodes which outputs they hold."""

from msgspec import Struct

from farcast.data.merging import OutputFile, checked
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, GoneError, NotYetError, UnreachableError
from farcast.model.launch import Launch
from farcast.model.submission import Submission
from farcast.model.transfers import deliverables
from farcast.runner.protocol.answers import Outputs
from farcast.runner.shared.filters import Filters
from farcast.transport.channel import Route
from farcast.transport.parallel import try_each

DOUBTFUL_TIMEOUT = 5


class Source(Struct, frozen=True):
    """One of the job's folders on a node."""

    route: Route
    folder: str
    label: str
    """Where its files go when another source has different ones of the same name."""
    doubtful: bool
    """Its node may be gone for good."""
    rank: int | None
    """None for a launch before the latest."""


class Holdings(Struct):
    sources: list[Source]
    files: list[OutputFile] = []
    gone: list[OutputFile] = []
    """These were sealed, and have vanished since."""
    unreadable: list[str] = []
    counts: dict[Source, int] = {}
    """For each source that has answered or is known to be gone, how many files it accounts for."""
    uploaded: dict[int, list[int]] = {}
    """By the source's index, the numbers of its outputs that are in their bucket."""
    single: set[int] = set()
    """The numbers of the outputs that are one file."""
    failures: dict[Source, FarcastError] = {}
    vanished: list[GoneError] = []


def sources_of(context: NodeContext, job: str, *, insist: bool) -> list[Source]:
    """Lists the last launch's folders first."""
    launches = context.jobs.launches(job)

    def may_be_gone(launch: Launch, rank: int) -> bool:
        if launch is launches[-1] or launch.kept:
            return rank in launch.silent
        return not context.scheduler(launch.target).files_outlast_nodes

    return [
        Source(
            context.route(launch, rank),
            launch.folder(rank),
            f"node-{rank}" if launch is launches[-1] else f"attempt-{launch.attempt}-node-{rank}",
            doubtful=not insist and may_be_gone(launch, rank),
            rank=rank if launch is launches[-1] else None,
        )
        for launch in filter(context.has_files, reversed(launches))
        for rank in range(len(launch.placements))
    ]


def output_filters(submission: Submission) -> list[Filters]:
    """Returns each output's filters. A trial worker has a folder for each trial, which no pattern names."""
    skipped = int(bool(submission.trial_worker))
    return [Filters(()), *(Filters(output.filters, skipped=skipped) for _, output in deliverables(submission.job))]


def sealed(context: NodeContext, submission: Submission, sources: list[Source], *, is_final: bool) -> Holdings:
    """With `is_final`, a node that is still stopping the job counts as one that has not answered."""

    def ask(source: Source) -> Outputs:
        answer = context.agent(source.route, may_prompt=not source.doubtful).outputs(folder=source.folder)
        if is_final and answer["at_work"]:
            raise UnreachableError(f"{source.route.name} has not finished stopping the job")
        return answer

    answers = try_each(ask, [source for source in sources if not source.doubtful])
    doubtful = [source for source in sources if source.doubtful]
    answers |= try_each(ask, doubtful, DOUBTFUL_TIMEOUT, name=lambda source: source.route.name)
    filters, held = output_filters(submission), Holdings(sources)
    for index, source in enumerate(sources):
        if isinstance(answer := answers[source], GoneError):
            held.vanished.append(answer)
            held.counts[source] = 0
        elif isinstance(answer, NotYetError):
            continue
        elif isinstance(answer, FarcastError):
            held.failures[source] = answer
        else:
            held.counts[source] = len(answer["unreadable"])
            held.unreadable += answer["unreadable"]
            held.uploaded[index] = answer["uploaded"]
            held.single.update(answer["single"])
            for entries, kept in ((answer["files"] or (), held.files), (answer["gone"], held.gone)):
                listed = checked(index, entries, len(filters), source.route.name)
                held.counts[source] += sum(not file.is_folder for file in listed)
                kept += [file for file in listed if filters[file.number].keep(file.name)]
    return held


def live(
    context: NodeContext, submission: Submission, sources: list[Source], numbers: list[int]
) -> tuple[list[OutputFile], bool]:
    """Returns what a running job has finished writing to these outputs, and whether that is all that it has there."""
    answers = try_each(
        lambda source: context.agent(source.route, may_prompt=False).live_outputs(
            folder=source.folder, numbers=numbers
        ),
        sources,
    )
    files, is_complete, count = [], True, len(deliverables(submission.job)) + 1
    for index, source in enumerate(sources):
        answer = answers[source]
        if not isinstance(answer, FarcastError):
            files += checked(index, answer["files"], count, source.route.name)
        is_complete = is_complete and not isinstance(answer, FarcastError) and answer["complete"]
    return files, is_complete
