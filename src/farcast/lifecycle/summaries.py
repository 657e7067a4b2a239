"""The status of a sweep or suite, from its stored trials and its jobs. It asks no node."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from farcast.model.groups import Group, Trial
from farcast.model.status import ACTIVE, JobStatus, Outputs, State
from farcast.store.store import Store

_MOST_URGENT: tuple[Outputs, ...] = ("waiting", "lost", "replaced", "delivered", "none")


def trials_of(store: Store, group: Group) -> list[Trial]:
    """Returns every trial, in order."""
    jobs = {job.id: job for job in store.jobs.of_group(group.id)}
    stored = {trial.number: trial for trial in store.groups.trials(group.id)}
    is_planned = group.id in store.groups.unfinished()
    state, reason = _unstarted(list(jobs.values()), is_planned=is_planned)
    found = []
    for number in group.numbers:
        trial = stored.get(number) or Trial(number=number, state=state, reason=reason)
        if group.kind == "pipeline":
            trial = _as_step(trial, jobs)
        elif job := jobs.get(trial.job or ""):
            if shared := _shared_state(group, trial.state, trial.outputs, job, is_planned=is_planned):
                reason_ = job.reason if trial.active else f"its outputs were lost with its node: {job.reason}"
                trial = replace(trial, state=shared, reason=reason_, exit_code=job.exit_code, ended=job.ended)
            if trial.outputs == "waiting" and not job.active:
                trial = replace(trial, outputs=job.outputs)
        found.append(described(group, trial))
    return found


def _as_step(step: Trial, jobs: Mapping[str, JobStatus]) -> Trial:
    """A step that waits to be submitted has an id, and no job yet."""
    name = step.job or ""
    own = [jobs[name]] if name in jobs else [job for job in jobs.values() if job.group == name] if "-" in name else []
    outputs = min((job.outputs for job in own), key=_MOST_URGENT.index, default=step.outputs)
    return replace(step, job=step.job if own or not step.active else None, outputs=outputs)


def described(group: Group, trial: Trial) -> Trial:
    if group.kind == "suite":  # Its one axis holds the names of its tests.
        return replace(trial, name=group.parameters(trial.number).get("test", trial.name))
    return replace(trial, parameters=group.parameters(trial.number)) if group.axes else trial


def _counts(store: Store, group: Group, jobs: Sequence[JobStatus], *, is_planned: bool) -> Counter[State]:
    by_id, counts = {job.id: job for job in jobs}, Counter[State]()
    for state, job, outputs, count in store.groups.tally(group.id):
        has_job = job in by_id and group.kind != "pipeline"
        shared = _shared_state(group, state, outputs, by_id[str(job)], is_planned=is_planned) if has_job else None
        counts[shared or state] += count
    counts[_unstarted(jobs, is_planned=is_planned)[0]] += group.size - counts.total()
    return +counts


def status_of(store: Store, group: Group) -> JobStatus:
    """Returns the group as one row among the jobs."""
    is_planned, jobs = group.id in store.groups.unfinished(), store.jobs.of_group(group.id)
    counts = _counts(store, group, jobs, is_planned=is_planned)
    state = _state(counts - _dropped(store, group, jobs) or counts, jobs)
    if is_planned and state not in ACTIVE:  # Its clusters have yet to be given back, or its reports to be written.
        state = "running"
    told = [f"{counts.pop('succeeded', 0)} of {group.size} succeeded"]
    told += [f"{count} {name.replace('_', ' ')}" for name, count in sorted(counts.items())]
    why = next((job.reason for job in reversed(jobs) if job.reason and job.state == state), None)
    if group.kind == "pipeline" and state != "paused":
        steps = (step for step in store.groups.trials(group.id) if step.state not in ("succeeded", "skipped"))
        why = next((f"{step.name}: {step.reason}" for step in steps if step.reason and step.state != "queued"), None)
    return JobStatus(
        id=group.id,
        name=group.name,
        state=state,
        exit_code=_exit_code(store, group, state),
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


def _dropped(store: Store, group: Group, jobs: Sequence[JobStatus]) -> Counter[State]:
    """Counts the trials that were cancelled one by one, which says nothing about how their sweep has ended."""
    stopped = {job.id for job in jobs if job.state == "cancelled"}
    rows = store.groups.tally(group.id) if group.kind == "sweep" else []
    return Counter({"cancelled": sum(n for state, job, _, n in rows if state == "cancelled" and job not in stopped)})


def _exit_code(store: Store, group: Group, state: State) -> int | None:
    """A job that runs after another is a pipeline of one step, and keeps its own exit code."""
    if state == "failed" and (group.kind, group.size) == ("pipeline", 1):
        return store.groups.trials(group.id)[0].exit_code
    return {"succeeded": 0, "failed": 1}.get(state)


def _state(counts: Counter[State], jobs: Sequence[JobStatus]) -> State:
    states = {*counts, *(job.state for job in jobs if job.active or job.state == "paused")}
    if states & set(ACTIVE):
        return "running" if states - {"queued", "starting"} else "starting" if "starting" in states else "queued"
    if "paused" in states:
        return "paused"
    return "cancelled" if "cancelled" in states else "failed" if states - {"succeeded"} else "succeeded"


def _shared_state(group: Group, state: State, outputs: Outputs, job: JobStatus, *, is_planned: bool) -> State | None:
    """Returns the state that a trial takes from its job, or None if its own state holds.

    Until a test has a verdict, it reports its job's state, but never that job's end. A sweep's trial that was still
    running when its job ended has ended with it.
    """
    if (state, outputs) == ("succeeded", "waiting") and job.outputs == "none" and job.state in ("failed", "lost"):
        return None if job.unreachable else "lost"
    if state not in ACTIVE or (job.active and group.kind == "sweep") or (is_planned and not job.active):
        return None
    return "lost" if group.kind == "sweep" and job.state in ("succeeded", "paused") else job.state


def _unstarted(jobs: Sequence[JobStatus], *, is_planned: bool) -> tuple[State, str | None]:
    if any(job.active for job in jobs) or is_planned:
        return "queued", None
    if broken := next((job for job in jobs if job.state in ("failed", "lost", "timed_out")), None):
        return "failed", f"never started: {broken.reason}"
    return "cancelled", "never started"
