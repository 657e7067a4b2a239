"""The record of sweeps, suites and pipelines. A sweep's trial has a row only once it has started."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from farcast.model.groups import Group, Trial
from farcast.model.status import Outputs, State
from farcast.store.database import Database, decoded, encoded, within

if TYPE_CHECKING:
    from farcast.model.launch import Snapshot

_OUTERMOST = "NOT instr(id, '-')"
"""A sweep that is a step of a pipeline is not listed by itself."""


class Groups:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, group: Group, plan: object = None, progress: object = None) -> None:
        """A group with a `plan` has jobs that are yet to be created, and is unfinished until `finish`."""
        row = (group.id, group.name, group.created, encoded(group), plan and encoded(plan), encoded(progress))
        self._database.query("INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?)", row)

    def unfinished(self) -> list[str]:
        return [group for (group,) in self._database.query("SELECT id FROM groups WHERE plan IS NOT NULL")]

    def plan(self, group: str) -> Any:
        """Returns the plan as plain data, or None once the group has finished."""
        rows = self._database.query("SELECT plan FROM groups WHERE id = ? AND plan IS NOT NULL", (group,))
        return decoded(rows[0][0]) if rows else None

    def progress(self, group: str) -> Any:
        return decoded(self._database.query("SELECT progress FROM groups WHERE id = ?", (group,))[0][0])

    def save_progress(self, group: str, progress: object) -> None:
        self._database.query("UPDATE groups SET progress = ? WHERE id = ?", (encoded(progress), group))

    def finish(self, group: str) -> None:
        self._database.query("UPDATE groups SET plan = NULL WHERE id = ?", (group,))

    def snapshots(self) -> "list[Snapshot]":
        """Returns those that plans have frozen. A finished pipeline has its plan in its progress, for `rerun`."""
        from farcast.model.launch import Snapshot

        finished = self._database.query("SELECT progress FROM groups WHERE plan IS NULL AND progress IS NOT NULL")
        plans = [*map(self.plan, self.unfinished()), *((decoded(one) or {}).get("plan") for (one,) in finished)]
        return [msgspec.convert(snapshot, Snapshot) for plan in filter(None, plans) for snapshot in plan["snapshots"]]

    def sources(self) -> dict[str, str]:
        """Returns the jobs and sweeps that unfinished plans need, each with the id of such a plan."""
        return {one: group for group in self.unfinished() for one in (self.plan(group) or {}).get("sources", ())}

    def get(self, group: str) -> Group | None:
        return next(iter(self._select("id = ?", group)), None)

    def find(self, reference: str) -> Group | None:
        """Finds a group by id, `last`, name (the newest) or a prefix of one id."""
        reference = reference.encode(errors="replace").decode()
        found = self.newest(1) if reference == "last" else self._select("id = ?", reference)
        found = found or self._select("name = ?", reference, limit=1)
        if reference and not found:
            found = self._select(f"id > ? AND id < ? AND {_OUTERMOST}", reference, reference + "~", limit=2)
        return found[0] if len(found) == 1 else None

    def newest(self, limit: int | None = None) -> list[Group]:
        return self._select(_OUTERMOST, limit=limit)

    def before(self, moment: float, limit: int) -> list[Group]:
        return self._select(f"created < ? AND {_OUTERMOST}", moment, limit=limit)

    def remove_empty(self, groups: Iterable[str]) -> None:
        """Removes those of the groups that have finished, and have no job left."""
        jobs = "SELECT 1 FROM jobs WHERE " + within('"group"', "?1")
        sql = f"DELETE FROM groups WHERE id = ?1 AND plan IS NULL AND NOT EXISTS ({jobs})"
        self._database.run_many(sql, [(group,) for group in groups])

    def save_trials(self, group: str, trials: Iterable[Trial]) -> None:
        rows = [(group, trial.number, trial.state, trial.job, trial.outputs, encoded(trial)) for trial in trials]
        self._database.run_many("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?)", rows)

    def trials(self, group: str) -> list[Trial]:
        rows = self._database.query('SELECT body FROM trials WHERE "group" = ? ORDER BY number', (group,))
        return [msgspec.convert(decoded(body), Trial) for (body,) in rows]

    def trial(self, group: str, number: int) -> Trial | None:
        rows = self._database.query('SELECT body FROM trials WHERE "group" = ? AND number = ?', (group, number))
        return msgspec.convert(decoded(rows[0][0]), Trial) if rows else None

    def changes(self, group: str, cursor: int) -> tuple[int, list[Trial]]:
        """Returns the next cursor, and the trials saved since an earlier call gave `cursor`, which is 0 at first."""
        sql = 'SELECT rowid, body FROM trials WHERE rowid > ? AND +"group" = ? ORDER BY rowid'
        rows = self._database.query(sql, (cursor, group))
        return rows[-1][0] if rows else cursor, [msgspec.convert(decoded(body), Trial) for _, body in rows]

    def offset(self, job: str, attempt: int) -> int:
        """Returns how far a trial worker's own record of its trials has been read."""
        rows = self._database.query("SELECT bytes FROM trials_read WHERE job = ? AND attempt = ?", (job, attempt))
        return int(rows[0][0]) if rows else 0

    def set_offset(self, job: str, attempt: int, offset: int) -> None:
        self._database.query("INSERT OR REPLACE INTO trials_read VALUES (?, ?, ?)", (job, attempt, offset))

    def tally(self, group: str) -> list[tuple[State, str | None, Outputs, int]]:
        """Counts the stored trials by their state, their job and the state of their outputs."""
        sql = 'SELECT state, job, outputs, count(*) FROM trials WHERE "group" = ? GROUP BY state, job, outputs'
        return self._database.query(sql, (group,))

    def _select(self, condition: str, *parameters: object, limit: int | None = None) -> list[Group]:
        sql = f"SELECT body FROM groups WHERE {condition} ORDER BY created DESC LIMIT ?"
        rows = self._database.query(sql, (*parameters, -1 if limit is None else limit))
        return [msgspec.convert(decoded(body), Group) for (body,) in rows]
