"""How a sweep or suite stands, from its stored trials and its jobs. It asks no node."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from farcast.model.groups import Group, Trial
from farcast.model.status import ACTIVE, JobStatus, Outputs, State
from farcast.runner.shared.files import is_held
from farcast.store.store import Store

_MOST_URGENT: tuple[Outputs, ...] = ("waiting", "replaced", "delivered", "none")


def suite_lock(store: Store, group: str) -> str:
    """The file that the command holds which submits a suite's tests one after another."""
    return store.home.file("locks", group)


def trials_of(store: Store, group: Group) -> list[Trial]:
    """Every trial, in order."""
    jobs = {job.id: job for job in store.jobs.of_group(group.id)}
    stored = {trial.number: trial for trial in store.groups.trials(group.id)}
    state, reason = _unstarted(store, group, list(jobs.values()))
    found = []
    for number in group.numbers:
        trial = stored.get(number) or Trial(number=number, state=state, reason=reason)
        if job := jobs.get(trial.job or ""):
            if shared := _shared_state(group, trial.state, trial.outputs, job):
                reason_ = job.reason if trial.active else f"its outputs were lost with its node: {job.reason}"
                trial = replace(trial, state=shared, reason=reason_, exit_code=job.exit_code, ended=job.ended)
            if trial.outputs == "waiting" and not job.active:
                trial = replace(trial, outputs=job.outputs)
        found.append(described(group, trial))
    return found


def described(group: Group, trial: Trial) -> Trial:
    if group.kind == "suite":  # Its one axis holds the names of its tests.
        return replace(trial, name=group.parameters(trial.number).get("test", trial.name))
    return replace(trial, parameters=group.parameters(trial.number)) if group.axes else trial


def counts_of(store: Store, group: Group, jobs: Sequence[JobStatus]) -> Counter[State]:
    by_id, counts = {job.id: job for job in jobs}, Counter[State]()
    for state, job, outputs, count in store.groups.tally(group.id):
        counts[(job in by_id and _shared_state(group, state, outputs, by_id[job])) or state] += count
    counts[_unstarted(store, group, jobs)[0]] += group.size - counts.total()
    return +counts


def status_of(store: Store, group: Group) -> JobStatus:
    """The group as one row among the jobs."""
    jobs = store.jobs.of_group(group.id)
    counts = counts_of(store, group, jobs)
    state = _state(counts, jobs)
    told = [f"{counts.pop('succeeded', 0)} of {group.size} succeeded"]
    told += [f"{count} {name.replace('_', ' ')}" for name, count in sorted(counts.items())]
    why = next((job.reason for job in reversed(jobs) if job.reason and job.state == state), None)
    return JobStatus(
        id=group.id,
        name=group.name,
        state=state,
        exit_code={"succeeded": 0, "failed": 1}.get(state),
        reason=", ".join(told) + (f"; {why}" if why else ""),
        target=group.target,
        cluster=jobs[-1].cluster if jobs else "",
        attempts=max((job.attempts for job in jobs), default=1),
        project=group.project,
        nodes=sum(job.nodes for job in jobs),
        created=group.created,
        started=min((job.started for job in jobs if job.started), default=None),
        ended=None if state in ACTIVE else max((job.ended for job in jobs if job.ended), default=group.created),
        outputs=min((job.outputs for job in jobs), key=_MOST_URGENT.index, default="none"),
        unreachable=next((job.unreachable for job in jobs if job.unreachable and job.active), None),
        last_contact=min((job.last_contact for job in jobs if job.last_contact and job.active), default=None),
        commit=jobs[-1].commit if jobs else None,
        dirty=jobs[-1].dirty if jobs else None,
        kind=group.kind,
    )


def _state(counts: Counter[State], jobs: Sequence[JobStatus]) -> State:
    states = {*counts, *(job.state for job in jobs if job.active or job.state == "paused")}
    if states & set(ACTIVE):
        return "running" if states - {"queued", "starting"} else "starting" if "starting" in states else "queued"
    if "paused" in states:
        return "paused"
    return "cancelled" if "cancelled" in states else "failed" if states - {"succeeded"} else "succeeded"


def _shared_state(group: Group, state: State, outputs: Outputs, job: JobStatus) -> State | None:
    """A test is its job until it has been judged. A sweep's trial that its job has not seen out ended with it."""
    if (state, outputs) == ("succeeded", "waiting") and job.outputs == "none" and job.state in ("failed", "lost"):
        return None if job.unreachable else "lost"
    if state not in ACTIVE or (job.active and group.kind == "sweep"):
        return None
    return "lost" if group.kind == "sweep" and job.state in ("succeeded", "paused") else job.state


def _unstarted(store: Store, group: Group, jobs: Sequence[JobStatus]) -> tuple[State, str | None]:
    if any(job.active for job in jobs) or (group.kind == "suite" and is_held(suite_lock(store, group.id))):
        return "queued", None
    if broken := next((job for job in jobs if job.state in ("failed", "lost", "timed_out")), None):
        return "failed", f"never started: {broken.reason}"
    return "cancelled", "never started"
