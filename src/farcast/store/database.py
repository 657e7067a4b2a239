"""The SQLite file: its schema, its version, and transactions that many commands can share."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from farcast.model.errors import InputError, StoreError
from farcast.store.home import Home


def _read_markers(connection: sqlite3.Connection, home: str) -> None:
    from farcast.store.markers import migrate

    migrate(connection, home)


MIGRATIONS: tuple[tuple[str | Callable[[sqlite3.Connection, str], None], ...], ...] = (
    (
        """CREATE TABLE jobs (
            seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL, state TEXT NOT NULL,
            exit_code INTEGER, reason TEXT, target TEXT NOT NULL, cluster TEXT NOT NULL, attempts INTEGER NOT NULL,
            project TEXT NOT NULL, nodes INTEGER NOT NULL, created REAL NOT NULL, started REAL, ended REAL,
            outputs TEXT NOT NULL, unreachable TEXT, last_contact REAL, "commit" TEXT, dirty INTEGER,
            "group" TEXT, kind TEXT NOT NULL DEFAULT 'job',
            open INTEGER NOT NULL DEFAULT 1, cancel INTEGER NOT NULL DEFAULT 0, paused TEXT)""",
        "CREATE INDEX jobs_by_name ON jobs (name)",
        "CREATE INDEX jobs_by_cluster ON jobs (cluster)",
        'CREATE INDEX jobs_by_group ON jobs ("group", created)',
        "CREATE INDEX jobs_by_age ON jobs (created, name, id)",
        "CREATE INDEX jobs_by_state ON jobs (state, created)",
        "CREATE INDEX jobs_by_target ON jobs (target, created)",
        "CREATE INDEX jobs_by_project ON jobs (project, created)",
        "CREATE INDEX paused_jobs ON jobs (created) WHERE paused IS NOT NULL",
        "CREATE INDEX undelivered_jobs ON jobs (seq) WHERE outputs = 'waiting'",
        "CREATE INDEX open_jobs ON jobs (seq) WHERE open",
        "CREATE TABLE submissions (job TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE, body BLOB NOT NULL)",
        """CREATE TABLE launches (
            job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, attempt INTEGER NOT NULL, body BLOB NOT NULL,
            PRIMARY KEY (job, attempt))""",
        "CREATE TABLE clusters (name TEXT PRIMARY KEY, body BLOB NOT NULL, created REAL NOT NULL, used REAL NOT NULL)",
        """CREATE TABLE delivered (
            path BLOB PRIMARY KEY, size INTEGER NOT NULL, mtime INTEGER NOT NULL, job TEXT NOT NULL) WITHOUT ROWID""",
        "CREATE TABLE groups (id TEXT PRIMARY KEY, name TEXT NOT NULL, created REAL NOT NULL, body BLOB NOT NULL)",
        "CREATE INDEX groups_by_age ON groups (created)",
        """CREATE TABLE trials (
            "group" TEXT NOT NULL REFERENCES groups (id) ON DELETE CASCADE, number INTEGER NOT NULL,
            state TEXT NOT NULL, job TEXT, outputs TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY ("group", number))""",
        """CREATE TABLE trials_read (
            job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, attempt INTEGER NOT NULL, bytes INTEGER NOT NULL,
            PRIMARY KEY (job, attempt))""",
    ),
    (
        "ALTER TABLE jobs ADD COLUMN parent TEXT",
        "ALTER TABLE jobs ADD COLUMN facts TEXT NOT NULL DEFAULT '{}'",
        "CREATE INDEX jobs_by_parent ON jobs (parent) WHERE parent IS NOT NULL",
        "ALTER TABLE groups ADD COLUMN plan BLOB",
        "ALTER TABLE groups ADD COLUMN progress BLOB",
        "CREATE INDEX unfinished_groups ON groups (id) WHERE plan IS NOT NULL",
        _read_markers,
    ),
    (
        "ALTER TABLE delivered ADD COLUMN ctime INTEGER",
        "ALTER TABLE delivered ADD COLUMN digest TEXT",
        "ALTER TABLE delivered ADD COLUMN destination BLOB",
        "ALTER TABLE delivered ADD COLUMN owner TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE delivered ADD COLUMN created REAL NOT NULL DEFAULT 0",
        "ALTER TABLE delivered ADD COLUMN live INTEGER NOT NULL DEFAULT 0",
        """UPDATE delivered SET
            owner = coalesce((SELECT coalesce("group", parent) FROM jobs WHERE id = job), job),
            created = coalesce((SELECT jobs.created FROM jobs WHERE id = job), 0)""",
    ),
    (
        """CREATE TABLE controllers (
            job TEXT PRIMARY KEY, work TEXT NOT NULL, ended INTEGER NOT NULL DEFAULT 0,
            cancels TEXT NOT NULL DEFAULT '[]')""",
        "CREATE INDEX live_controllers ON controllers (work) WHERE NOT ended",
    ),
)
"""Entry N takes the store from version N to N + 1, by SQL or by a function of the connection and the home.

Released entries are never edited.
"""

_LOCK_TIMEOUT = 120


class Database:
    """Safe to share between threads."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        with self._connected() as connection:
            return connection.execute(sql, parameters).fetchall()

    def run_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        with self.transaction(), self._connected() as connection:
            connection.executemany(sql, rows)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """May be nested. It takes the write lock first, so it waits for other writers instead of failing halfway."""
        with self._connected() as connection:
            if connection.in_transaction:
                yield
                return
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                yield

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._connection is None:
                    self._connection = self._open()
                yield self._connection
            except sqlite3.Error as error:
                path = os.path.join(self._home.path, "state.db")
                raise StoreError(f"cannot use {path}: {error}. Check its disk and permissions.") from error

    def _open(self) -> sqlite3.Connection:
        path = self._home.file("state.db")
        if not os.path.exists(path):  # Opening and closing an existing one would drop this process's locks on it.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        connection = sqlite3.connect(path, _LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)
        # Not WAL: that needs memory shared by all users of the file, which hosts on one NFS home do not have.
        connection.execute("PRAGMA journal_mode = PERSIST")
        connection.execute("PRAGMA journal_size_limit = 1000000")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA foreign_keys = ON")
        if _version(connection, path) < len(MIGRATIONS):
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                for migration in MIGRATIONS[_version(connection, path) :]:
                    for step in migration:
                        if isinstance(step, str):
                            connection.execute(step)
                        else:
                            step(connection, self._home.path)
                connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        return connection


def _version(connection: sqlite3.Connection, path: str) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        connection.close()
        raise InputError(f"{path} was written by a newer Farcast (store version {version}). Upgrade this one.")
    return version


def within(column: str, group: str) -> str:
    """Returns the SQL condition that the column names this group or one of its sweeps.

    The id of a sweep that is a step is its pipeline's, a dash and more.
    """
    return f"{column} >= {group} AND {column} < {group} || '.'"


def encoded(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A path that is not UTF-8, which only the standard library can write.
        import json

        return json.dumps(msgspec.to_builtins(value)).encode()


def decoded(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:  # It has such a path.
        import json

        return json.loads(body)
