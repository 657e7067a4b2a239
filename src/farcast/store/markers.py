"""The migration to version 2. Version 1 kept some facts of a job in marker files in `jobs/ID`, or only in sentences."""

import contextlib
import json
import os
import sqlite3

from farcast.runner.shared.files import list_folder, read_file

_ABANDONED = {
    "the command that was fetching them was stopped": "fetch_interrupted",
    "the command that was following it has gone away": "follower_gone",
}


def migrate(connection: sqlite3.Connection, home: str) -> None:
    """Copies the facts into the `jobs` table. The files stay until `gc`, and two of them go on as locks."""
    attempts = dict(connection.execute("SELECT job, max(attempt) FROM launches GROUP BY job"))
    first_jobs = {
        job: group for group, job, _ in connection.execute('SELECT "group", id, min(seq) FROM jobs GROUP BY 1')
    }
    for job, paused in connection.execute("SELECT id, paused FROM jobs").fetchall():
        folder = os.path.join(home, "jobs", job)
        names = list_folder(folder)
        facts: dict[str, object] = {name: True for name in ("attended", "fetching") if name in names}
        for fact, name in (("fetched", "fetched"), ("noticed", f"noticed-{attempts.get(job)}")):
            with contextlib.suppress(ValueError):  # The file is missing, or its command died while writing it.
                first, second = map(float, (read_file(os.path.join(folder, name)) or b"").split())
                facts[fact] = first, second
        if "asked" in names:
            facts["asked"] = os.stat(os.path.join(folder, "asked")).st_mtime
        if paused:
            facts["pause_code"] = _ABANDONED.get(paused, "fetch_failed")
        of_group = list_folder(os.path.join(home, "jobs", group)) if (group := first_jobs.get(job)) else []
        if notified := sorted(name.removeprefix("told-") for name in names + of_group if name.startswith("told-")):
            facts["notified"] = notified
        if facts:
            connection.execute("UPDATE jobs SET facts = ? WHERE id = ?", (json.dumps(facts), job))
        for name in list_folder(os.path.join(folder, "workers")) if "workers" in names else ():
            worker = read_file(os.path.join(folder, "workers", name)) or b""
            connection.execute("UPDATE jobs SET parent = ? WHERE id = ?", (job, worker.decode()))
