"""The record of jobs: what was asked for, where it was sent, and what was last heard."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from farcast.model.errors import InputError, suggest
from farcast.model.status import JobStatus
from farcast.store.database import Database, decoded, encoded, within

if TYPE_CHECKING:
    from farcast.model.launch import Launch, Snapshot, Target
    from farcast.model.listing import JobFilter
    from farcast.model.record import JobRecord
    from farcast.model.submission import Submission

_FIELDS = JobStatus.__struct_fields__
_COLUMNS = ", ".join(f'"{name}"' for name in _FIELDS)
_WHILE_PAUSED = {
    "state": "CASE WHEN paused IS NULL THEN state ELSE 'paused' END",
    "reason": "coalesce(replace(state, '_', ' ') || ', but its outputs are not delivered: ' || paused, reason)",
}
"""How the job ended stays stored, and shows again once `paused` is cleared."""
_SHOWN = ", ".join(_WHILE_PAUSED.get(name, f'"{name}"') for name in _FIELDS)
_RECORD_COLUMNS = (
    *("id", "project", "created", "target", "group", "parent", "state", "reason", "exit_code", "attempts", "started"),
    *("ended", "cancel", "open", "unreachable", "last_contact", "outputs", "paused"),
)
"""The fields of a `JobRecord` that queries need. The others are in the column `facts`, as JSON."""
_GROUP = """coalesce(jobs."group", (SELECT "group" FROM jobs AS served WHERE served.id = jobs.parent))"""
_CONTROLLER = f"""SELECT controllers.job FROM controllers WHERE NOT controllers.ended
    AND (work IN (jobs.id, jobs.parent) OR instr({_GROUP}, work) = 1)
    AND (jobs.open OR EXISTS (SELECT 1 FROM launches WHERE launches.job = jobs.id
        AND instr(body, '"released":true')))"""
"""A controller has a job until that is closed. If it has given nodes back, it has what they held until its own end."""
_DIRTY = _FIELDS.index("dirty")
_BOOLEANS = {None: None, 0: False, 1: True}


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._submissions: dict[str, Submission] = {}

    def add(self, status: JobStatus, submission: "Submission", launch: "Launch", parent: str | None) -> None:
        with self._database.transaction():
            values = (*msgspec.structs.astuple(status), parent)
            marks = ", ".join("?" * len(values))
            self._database.query(f"INSERT INTO jobs ({_COLUMNS}, parent) VALUES ({marks})", values)
            self._database.query("INSERT INTO submissions VALUES (?, ?)", (status.id, encoded(submission)))
            self._save_launch(launch)
        self._submissions = {status.id: submission}

    def compare_and_set(self, before: "JobRecord", after: "JobRecord") -> bool:
        """Stores `after` if the record is still `before`. Only `lifecycle.state.writer` calls this."""
        with self._database.transaction():
            if self.record(before.id) != before:
                return False
            facts = msgspec.structs.asdict(after)
            del facts["controller"]
            if facts.pop("launch") != before.launch:
                self._save_launch(after.launch)
            columns = {name: facts.pop(name) for name in _RECORD_COLUMNS}
            changed = {name: value for name, value in columns.items() if value != getattr(before, name)}
            changed["facts"] = encoded(facts).decode()
            assignments = ", ".join(f'"{name}" = ?' for name in changed)
            self._database.query(f"UPDATE jobs SET {assignments} WHERE id = ?", (*changed.values(), after.id))
        return True

    def record(self, job: str) -> "JobRecord":
        if not (found := self._records("id = ?", job)):
            raise _unknown(job)
        return found[0]

    def records(self, jobs: Sequence[str] = (), groups: Sequence[str] = ()) -> "list[JobRecord]":
        """Returns the records of these jobs, of the jobs of these groups, and of the jobs that serve any of those."""
        of_groups = "SELECT jobs.id FROM json_each(?2) CROSS JOIN jobs WHERE " + within('"group"', "value")
        chosen = f"SELECT id FROM jobs WHERE id IN (SELECT value FROM json_each(?1)) UNION {of_groups}"
        condition = f"id IN ({chosen} UNION SELECT id FROM jobs WHERE parent IN ({chosen}))"
        return self._records(condition, encoded(jobs).decode(), encoded(groups).decode())

    def of_work(self, work: str) -> "list[JobRecord]":
        """Returns `records` for one id, which may be a job's or a group's."""
        return self.records([work], [work])

    def unsettled(self) -> "list[JobRecord]":
        """Returns the records of the jobs that are open, or whose outputs are only on their nodes."""
        waiting = "SELECT seq FROM jobs WHERE outputs = 'waiting'"
        return self._records(f"seq IN (SELECT seq FROM jobs WHERE open UNION {waiting})")

    def children(self, job: str) -> list[JobStatus]:
        return self._select("parent = ?", job)

    def open_children(self, job: str) -> list[JobStatus]:
        return self._select("parent = ? AND +open", job)

    def needs_a_look(self, job: str | None = None) -> bool:
        """Returns whether this job, or any, is open or has undelivered outputs that a command was to fetch."""
        claimed = "json_extract(facts, '$.attended') OR json_extract(facts, '$.fetching')"
        conditions = ("open", f"outputs = 'waiting' AND paused IS NULL AND ({claimed})")
        which, values = (" AND id = ?", (job,)) if job else ("", ())
        return any(self._database.query(f"SELECT 1 FROM jobs WHERE {one}{which} LIMIT 1", values) for one in conditions)

    def remove(self, jobs: list[str]) -> None:
        self._database.run_many("DELETE FROM jobs WHERE id = ?", [(job,) for job in jobs])
        self._database.run_many("DELETE FROM controllers WHERE job = ?", [(job,) for job in jobs])

    def forget_cached(self) -> None:
        self._submissions = {}

    def get(self, job: str) -> JobStatus:
        found = self._select("id = ?", job)
        if not found:
            raise _unknown(job)
        return found[0]

    def find(self, reference: str) -> JobStatus:
        """Finds a job by id, `last`, name (the newest) or a prefix of one id."""
        reference = reference.encode(errors="replace").decode()
        last = "id NOT IN (SELECT job FROM controllers)"
        found = self._select(last, limit=1) if reference == "last" else self._select("id = ?", reference)
        found = found or self._select("name = ?", reference, limit=1)
        found = found or (self._select("id > ? AND id < ?", reference, reference + "~", limit=6) if reference else [])
        if len(found) > 1:
            raise InputError(f"`{reference}` starts several ids: {', '.join(job.id for job in found)}. Type more.")
        if not found:
            known = [word for job in self.newest(200) for word in (job.id, job.name)]
            raise InputError(
                f"there is no job `{reference}`.{suggest(reference, known) or ' `farcast jobs` lists them.'}"
            )
        return found[0]

    def newest(self, limit: int | None = None) -> list[JobStatus]:
        return self._select("1", limit=limit)

    def last_target(self, name: str | None) -> "Target | None":
        """Returns the target of the newest job that was sent to this name, or of the newest of all."""
        from farcast.model.launch import Target

        condition, values = ("target = ?", (name.encode(errors="replace").decode(),)) if name else ("1", ())
        newest = f"SELECT id FROM jobs WHERE {condition} ORDER BY created DESC LIMIT 1"
        rows = self._database.query(f"SELECT body FROM launches WHERE job = ({newest}) ORDER BY attempt", values)
        return msgspec.convert(decoded(rows[-1][0])["target"], Target) if rows else None

    def ungrouped(self, limit: int | None = None) -> list[JobStatus]:
        return self._select('"group" IS NULL', limit=limit, order="created")

    def of_group(self, group: str) -> list[JobStatus]:
        return self._select(within('"group"', "?1"), group)

    def named_with(self, name: str, text: str) -> list[str]:
        """Returns the jobs of this name whose submissions may hold the text, newest first."""
        sql = "SELECT id FROM jobs JOIN submissions ON job = id WHERE name = ? AND instr(body, ?) ORDER BY seq DESC"
        return [job for (job,) in self._database.query(sql, (name, text.encode()))]

    def open(self) -> list[JobStatus]:
        return self._select("open")

    def undelivered(self) -> list[JobStatus]:
        """Returns the ended jobs with outputs that are only on their nodes."""
        return self._select("outputs = 'waiting' AND ended IS NOT NULL")

    def matching(self, wanted: "JobFilter", before: float, limit: int) -> list[JobStatus]:
        """An empty filter leaves out the jobs of sweeps and suites."""
        given = {name: value for name in ("target", "project", "group") if (value := getattr(wanted, name))}
        conditions, values = [f'"{name}" = ?' for name in given], [*given.values()]
        if wanted.state == "paused":
            conditions.append("paused IS NOT NULL")
        elif wanted.state:
            conditions.append("state = ? AND +paused IS NULL")
            values.append(wanted.state)
        if wanted.text:
            literal = "".join(f"\\{letter}" if letter in "\\%_" else letter for letter in wanted.text)
            conditions.append("(name LIKE ? ESCAPE '\\' OR id LIKE ? ESCAPE '\\')")
            values += [f"%{literal}%", f"{literal}%"]
        condition = " AND ".join(conditions) or '"group" IS NULL'
        return self._select(f"{condition} AND created < ?", *values, before, limit=limit, order="created")

    def distinct(self, column: Literal["target", "project"]) -> list[str]:
        """Hops through the index from each value to the next, where DISTINCT would read all of it."""
        following = f"SELECT (SELECT min({column}) FROM jobs WHERE {column} > value) FROM found WHERE value NOT NULL"
        sql = f"WITH RECURSIVE found (value) AS (SELECT min({column}) FROM jobs UNION ALL {following})"
        return [value for (value,) in self._database.query(f"{sql} SELECT value FROM found WHERE value NOT NULL")]

    def count_paused(self) -> int:
        return int(self._database.query("SELECT count(*) FROM jobs WHERE paused IS NOT NULL")[0][0])

    def count_by_state(self) -> dict[str, int]:
        counts = dict(self._database.query("SELECT state, count(*) FROM jobs GROUP BY state"))
        for (state,) in self._database.query("SELECT state FROM jobs WHERE paused IS NOT NULL"):
            counts |= {state: counts.get(state, 1) - 1, "paused": counts.get("paused", 0) + 1}
        return counts

    def delivered_since(self, created: float) -> list[JobStatus]:
        """Returns the jobs that were submitted later, and whose outputs have arrived."""
        return self._select("created > ? AND outputs = 'delivered'", created)

    def is_open(self, job: str) -> bool:
        return bool(self._database.query("SELECT 1 FROM jobs WHERE id = ? AND open", (job,)))

    def of_cluster(self, cluster: str, since: float = 0) -> list[JobStatus]:
        return self._select("cluster = ? AND created >= ?", cluster, since)

    def ended_before(self, moment: float) -> list[JobStatus]:
        return self._select("ended <= ?", moment)

    def count(self) -> int:
        return int(self._database.query("SELECT count(*) FROM jobs")[0][0])

    def submission(self, job: str) -> "Submission":
        if (known := self._submissions.get(job)) is None:
            from farcast.model.submission import Submission

            ((body,),) = self._database.query("SELECT body FROM submissions WHERE job = ?", (job,))
            known = msgspec.convert(decoded(body), Submission)
            self._submissions = {job: known}
        return known

    def save_submission(self, job: str, submission: "Submission") -> None:
        self._database.query("UPDATE submissions SET body = ? WHERE job = ?", (encoded(submission), job))
        self._submissions = {job: submission}

    def snapshots(self, *, without: set[str]) -> "list[Snapshot]":
        """Returns the snapshots of every job but these."""
        from farcast.model.launch import Snapshot

        rows = self._database.query("SELECT job, body FROM submissions")
        bodies = (decoded(body) for job, body in rows if job not in without)
        each = (
            (body["code"], *body["inputs"].values(), *body.get("parts", {}).values(), *(body.get("carried") or ()))
            for body in bodies
        )
        found = (snapshot for own in each for snapshot in own if snapshot)
        return [msgspec.convert(snapshot, Snapshot) for snapshot in found]

    def launches(self, job: str) -> "list[Launch]":
        """Returns the oldest first."""
        from farcast.model.launch import Launch

        rows = self._database.query("SELECT body FROM launches WHERE job = ? ORDER BY attempt", (job,))
        return [msgspec.convert(decoded(body), Launch) for (body,) in rows]

    def latest_launch(self, job: str) -> "Launch":
        return self.launches(job)[-1]

    def _save_launch(self, launch: "Launch") -> None:
        row = (launch.job, launch.attempt, encoded(launch))
        self._database.query("INSERT OR REPLACE INTO launches VALUES (?, ?, ?)", row)

    def _records(self, condition: str, *parameters: object) -> "list[JobRecord]":
        """Returns the newest first. One query reads a row and its launch, so the two always agree."""
        from farcast.model.record import JobRecord

        columns = ", ".join(f'"{name}"' for name in _RECORD_COLUMNS)
        latest = "SELECT body FROM launches WHERE job = jobs.id ORDER BY attempt DESC LIMIT 1"
        sql = f"SELECT facts, ({latest}), ({_CONTROLLER}), {columns} FROM jobs WHERE {condition} ORDER BY seq DESC"
        found = []
        for facts, launch, controller, *values in self._database.query(sql, parameters):
            fields = decoded(facts) | dict(zip(_RECORD_COLUMNS, values, strict=True), launch=decoded(launch))
            fields["controller"] = controller
            found.append(msgspec.convert(fields, JobRecord, strict=False))  # SQLite's booleans are integers.
        return found

    def _select(
        self, condition: str, *parameters: object, limit: int | None = None, order: str = "seq"
    ) -> list[JobStatus]:
        sql = f"SELECT {_SHOWN} FROM jobs WHERE {condition} ORDER BY {order} DESC LIMIT ?"
        rows = self._database.query(sql, (*parameters, -1 if limit is None else limit))
        fields: list[Any] = [(*row[:_DIRTY], _BOOLEANS[row[_DIRTY]], *row[_DIRTY + 1 :]) for row in rows]
        return [JobStatus(*values) for values in fields]


def _unknown(job: str) -> InputError:
    return InputError(f"there is no job `{job}`. `farcast jobs` lists them.")
