"""Copies the records of one piece of work from one home to another: to a controller, and back from it."""

import contextlib
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from farcast.model.clouds import Rental
from farcast.model.record import JobRecord
from farcast.store.database import encoded, within
from farcast.store.rentals import Rentals
from farcast.store.store import Store

_ROWS_OF_A_JOB = {"submissions": "job", "launches": "job, attempt", "trials_read": "job, attempt"}
"""Each table with its primary key."""


def copy_records(source: Store, to: Store, ids: Sequence[str], *, without: Collection[str] = ()) -> list[JobRecord]:
    """Copies these jobs and groups with all that belongs to them, apart from the jobs in `without`.

    Returns the records that it has copied.
    """
    records = [record for record in reversed(source.jobs.records(ids, ids)) if record.id not in without]
    with to.database.transaction():
        for one in ids:
            _copy_rows(source, to, "groups", "id", within("id", "?1"), one)
            _copy_rows(source, to, "trials", '"group", number', within('"group"', "?1"), one)
        jobs, listed = encoded([record.id for record in records]).decode(), "IN (SELECT value FROM json_each(?1))"
        _copy_rows(source, to, "jobs", "id", f"id {listed}", jobs)
        for table, key in _ROWS_OF_A_JOB.items():
            _copy_rows(source, to, table, key, f"job {listed}", jobs)
        launches = [launch for record in records for launch in source.jobs.launches(record.id)]
        for name in {launch.cluster for launch in launches}:
            if cluster := source.clusters.get(name):
                to.clusters.use(cluster, list(cluster.hosts), source.clusters.created(name))
            else:
                to.clusters.remove(name)
    to.jobs.forget_cached()
    return records


def copy_rental(source: Store, to: Store, rental: Rental, jobs: Collection[str], controller: str | None) -> None:
    """Both homes may use a named cluster at once. Of a rental that both know, each has the say about its own `jobs`."""
    rentals = Rentals(to.home)
    if os.path.exists(pinned := source.home.file("ssh", f"{rental.id}.hosts")):
        shutil.copy(pinned, to.home.folder("ssh"))
    known = rentals.get(rental.id)
    if known and known.named and not known.controller and rental.state != "ended":
        own = {folder for folder in rental.launches if folder.partition("-")[0] in jobs}
        rentals.change(
            rental.id,
            lambda now: {
                "launches": tuple(own | {one for one in now.launches if one.partition("-")[0] not in jobs}),
                "uses": now.uses | {job: times for job, times in rental.uses.items() if job in jobs},
            },
        )
    elif not (known and known.state == "ended") and known != (rental := replace(rental, controller=controller)):
        rentals.save(rental)


def archive(store: Store) -> bytes:
    """Returns all that `copy_records` and `copy_rental` read of a home."""
    with tempfile.TemporaryDirectory(dir=store.home.folder()) as folder, io.BytesIO() as data:
        store.database.query("VACUUM INTO ?", (copy := os.path.join(folder, "state.db"),))
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
            packed.write(copy, "state.db")
            for top in ("rentals", "rentals/ended", "ssh"):
                for name in os.listdir(store.home.folder(*top.split("/"))):
                    with contextlib.suppress(FileNotFoundError):  # A rental has just ended.
                        if name.endswith((".json", ".hosts")):
                            packed.write(os.path.join(store.home.path, top, name), f"{top}/{name}")
        return data.getvalue()


@contextlib.contextmanager
def unpacked(data: bytes, under: str) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(dir=under) as folder:
        with zipfile.ZipFile(io.BytesIO(data)) as packed:
            packed.extractall(folder)
        with opened(folder) as store:
            yield store


@contextlib.contextmanager
def opened(home: str) -> Iterator[Store]:
    with contextlib.closing((store := Store(home)).database):
        yield store


def _copy_rows(source: Store, to: Store, table: str, key: str, condition: str, value: str) -> None:
    """Leaves rows alone that are the same, since a follower takes a trial's new row for news."""
    names = [f'"{row[1]}"' for row in source.database.query(f"PRAGMA table_info({table})") if row[1] != "seq"]
    select = f"SELECT {', '.join(names)} FROM {table} WHERE {condition} ORDER BY rowid"
    known = set(to.database.query(select, (value,)))
    rows = [row for row in source.database.query(select, (value,)) if row not in known]
    into = f"INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
    # Replacing a job or a group would delete what refers to it.
    update = f"INSERT {into} ON CONFLICT ({key}) DO UPDATE SET {', '.join(f'{one} = excluded.{one}' for one in names)}"
    to.database.run_many(update if key == "id" else f"INSERT OR REPLACE {into}", rows)
