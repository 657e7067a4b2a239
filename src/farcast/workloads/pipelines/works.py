"""Reads from the store how the jobs and sweeps of a pipeline stand."""

from collections import Counter
from collections.abc import Iterable, Sequence

from farcast.lifecycle import summaries
from farcast.model.groups import Group
from farcast.model.record import JobRecord
from farcast.model.status import State
from farcast.model.submission import Need
from farcast.store.store import Store
from farcast.workloads.pipelines.plan import Work


class Works:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._needs: dict[str, tuple[Need, ...]] = {}

    def of(self, ids: Sequence[str], pipeline: str | None = None) -> dict[str, Work]:
        """Returns those of these jobs and groups that are on record, and all that the pipeline has submitted."""
        records = self._store.jobs.records(ids, [*ids, *filter(None, [pipeline])])
        found, groups = {}, dict[str, list[JobRecord]]()
        for record in (record for record in records if record.parent is None):
            if record.id in ids or record.group == pipeline:
                found[record.id] = self._of_job(record)
            if record.group and record.group != pipeline:
                groups.setdefault(record.group, []).append(record)
        for group in filter(None, map(self._store.groups.get, {*groups, *ids} - found.keys())):
            if group.id in ids or group.id.startswith(f"{pipeline}-"):
                found[group.id] = self._of_group(group, groups.get(group.id, []))
        return found

    def _of_job(self, record: JobRecord) -> Work:
        is_lost = record.state == "succeeded" and record.outputs == "lost"
        return Work(
            id=record.id,
            name=f"job {record.id}",
            state="lost" if is_lost else record.state,
            reason=record.warnings[-1] if is_lost and record.warnings else record.reason or record.unreachable,
            exit_code=record.exit_code,
            jobs=(record,),
            needs=self._needs_of(record.id),
        )

    def _of_group(self, group: Group, jobs: list[JobRecord]) -> Work:
        """Only a sweep has a fixed set of jobs, for which nodes could wait."""
        status, is_sweep = summaries.status_of(self._store, group), group.kind == "sweep"
        state = status.state
        if state == "paused":  # Its outputs are safe on the nodes.
            state = _state_of(trial.state for trial in summaries.trials_of(self._store, group))
        return Work(
            id=group.id,
            name=f"{group.kind} {group.id}",
            state="lost" if (state, status.outputs) == ("succeeded", "lost") else state,
            reason=status.reason,
            exit_code=status.exit_code,
            jobs=tuple(jobs) if is_sweep else (),
            trials=group.size,
            needs=self._needs_of(jobs[0].id) if jobs and is_sweep else (),
        )

    def _needs_of(self, job: str) -> tuple[Need, ...]:
        if job not in self._needs:
            self._needs[job] = step.needs if (step := self._store.jobs.submission(job).step) else ()
        return self._needs[job]


def _state_of(states: Iterable[State]) -> State:
    return "succeeded" if Counter(states).keys() == {"succeeded"} else "failed"
