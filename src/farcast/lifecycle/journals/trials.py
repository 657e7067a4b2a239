"""Brings what the trial workers have written down about their trials into the store."""

from collections.abc import Sequence

from msgspec.structs import replace

from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, GoneError, NotYetError
from farcast.model.groups import Trial
from farcast.model.launch import Launch
from farcast.model.record import END_STATES, end_code
from farcast.model.submission import Submission
from farcast.runner.protocol.trial_records import LatestMetrics, TrialPage, TrialRecord
from farcast.schedulers.base import ANSWER_TIMEOUT
from farcast.store.store import Store
from farcast.transport.channel import Route
from farcast.transport.parallel import try_each


def fetch(context: NodeContext, launches: Sequence[Launch]) -> FarcastError | None:
    """Makes one request to each route. Returns the error of a route that may still have news."""
    by_route: dict[Route, dict[str, Launch]] = {}
    for launch in filter(context.has_files, launches):
        by_route.setdefault(context.route(launch, 0), {})[launch.folder(0)] = launch

    def ask(route: Route) -> None:
        offsets = {folder: context.groups.offset(one.job, one.attempt) for folder, one in by_route[route].items()}
        while offsets:
            pages = context.agent(route, may_prompt=False, timeout=ANSWER_TIMEOUT).trials(offsets=offsets)
            for folder, page in pages.items():
                if page["offset"] != offsets[folder]:
                    _keep(context, by_route[route][folder], offsets[folder], page)
                if latest := page["latest"]:
                    _keep_latest(context, by_route[route][folder].job, latest)
            offsets = {folder: page["offset"] for folder, page in pages.items() if page["full"]}

    problems = try_each(ask, by_route).values()
    return next((one for one in problems if one and not isinstance(one, GoneError | NotYetError)), None)


def carried_on(store: Store, job: str, submission: Submission, *, outputs_survive: bool) -> Submission:
    """Prepares a trial worker for other nodes, where it goes on with its own trial and repeats no other."""
    assert submission.trial_worker is not None
    assert submission.group is not None
    trials = store.groups.trials(submission.group)
    done = tuple(one.number for one in trials if one.job != job or outputs_survive or one.outputs != "waiting")
    begun = next(((one.number, one.attempts) for one in trials if one.job == job and one.active), None)
    return replace(submission, lane=replace(submission.trial_worker, done=done, begun=begun))


def _keep(store: Store, launch: Launch, offset: int, page: TrialPage) -> None:
    latest = {record["number"]: record for record in page["records"]}
    with store.database.transaction():
        is_next = store.groups.offset(launch.job, launch.attempt) == offset
        if is_next and (group := store.jobs.get(launch.job).group):
            store.groups.save_trials(group, [_trial(launch.job, record) for record in latest.values()])
            store.groups.set_offset(launch.job, launch.attempt, page["offset"])


def _keep_latest(store: Store, job: str, latest: LatestMetrics) -> None:
    group = store.jobs.get(job).group or ""
    with store.database.transaction():
        trial = store.groups.trial(group, latest["number"])
        if (
            trial
            and trial.active
            and (trial.job, trial.attempts) == (job, latest["attempt"])
            and trial.metrics != latest["metrics"]
        ):
            store.groups.save_trials(group, [replace(trial, metrics=latest["metrics"])])


def _trial(job: str, record: TrialRecord) -> Trial:
    retrying = f"retrying after: {record['last']['message']}" if "last" in record else None
    return Trial(
        number=record["number"],
        state=END_STATES[end_code(record["cause"])] if record["cause"] else "running",
        exit_code=record.get("exit_code"),
        reason=record.get("message") or retrying,
        metrics=record.get("metrics", {}),
        job=job,
        attempts=record["attempts"],
        started=record["started"],
        ended=record.get("ended"),
        outputs="waiting" if record.get("held") else "none",
    )
