"""Which work has been handed to which controller. A controller is known by the id of its job."""

from msgspec import Struct

from farcast.model.status import outermost
from farcast.store.database import Database, decoded


class Control(Struct, frozen=True):
    job: str
    work: str
    has_ended: bool
    """The client has taken the work over."""
    cancels: list[str]
    """The jobs and groups that the user has cancelled since."""


class Controllers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, job: str, work: str) -> None:
        self._database.query("INSERT INTO controllers (job, work) VALUES (?, ?)", (job, work))

    def get(self, job: str) -> Control | None:
        return next(iter(self._select("job = ?", job)), None)

    def of(self, work: str) -> str | None:
        """Returns the controller that drives this job or group now. A pipeline's drives its sweeps too."""
        return next((one.job for one in self._select("work = ? AND NOT ended", outermost(work))), None)

    def unsettled(self) -> list[Control]:
        """Returns those that still drive their work, or whose cancels the client has yet to carry out."""
        return self._select("NOT ended OR cancels != '[]'")

    def add_cancel(self, job: str, cancelled: str) -> None:
        added = "json_insert(cancels, '$[#]', ?2)"
        sql = f"UPDATE controllers SET cancels = {added} WHERE job = ?1 AND NOT instr(cancels, ?3)"
        self._database.query(sql, (job, cancelled, f'"{cancelled}"'))

    def end(self, job: str) -> None:
        self._database.query("UPDATE controllers SET ended = 1 WHERE job = ?", (job,))

    def clear_cancels(self, job: str) -> None:
        self._database.query("UPDATE controllers SET cancels = '[]' WHERE job = ?", (job,))

    def _select(self, condition: str, *parameters: object) -> list[Control]:
        rows = self._database.query(f"SELECT job, work, ended, cancels FROM controllers WHERE {condition}", parameters)
        return [Control(job, work, bool(ended), decoded(cancels)) for job, work, ended, cancels in rows]
