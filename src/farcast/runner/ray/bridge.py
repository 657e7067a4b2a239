"""A Ray job that starts commands on its node and carries their input and output, with only the dashboard to go by.

Input arrives as packages of the Jobs API, which are taken out of Ray's store at once. Output goes to files among Ray's
logs, which the dashboard serves. All clients of a node share one bridge, which ends once it has been idle. Its text
travels in the job's variables and runs in Ray's Python, so it imports nothing of Farcast's.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import queue
import signal
import struct
import subprocess
import sys
import threading
import time
from typing import IO

FRAME = struct.Struct("!cI")
"""In a file: `1` and `2` for the streams, `n` for "go on in the next file", `x` for the exit status."""
_SMALL, _LARGE, _YOUNG = 2**13, 2**22, 0.1
_UNREAD = 4
_SILENCE = 45
"""Seconds of silence after which a client counts as gone. A client sends something every few seconds."""
_IDLE = 120


class Channel:
    """One command. A package starts with `o` (open), `d` (data), `e` (end of input), `r` (file read), `k` or `x`."""

    def __init__(self, stem: str, script: str) -> None:
        self.heard = time.monotonic()
        self._stem = stem
        self._segment = self._read = 0
        self._closed = False
        self._changed = threading.Condition()
        self._file = self._open()
        self._write(b"1", b"")  # A busy dashboard serves a missing file as an empty one, so a client waits for this.
        self._input: queue.Queue[bytes] = queue.Queue()
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            ["sh", "-c", script], bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        threading.Thread(target=self._feed, daemon=True).start()
        threading.Thread(target=self._carry, daemon=True).start()

    def take(self, kind: bytes, data: bytes) -> None:
        self.heard = time.monotonic()
        if kind in (b"d", b"e"):
            self._input.put(data)
        elif kind == b"r":
            with self._changed:
                os.unlink(f"{self._stem}-{self._read}")
                self._read += 1
                self._changed.notify_all()

    def close(self) -> None:
        self._input.put(b"")
        if self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGHUP)
        with self._changed:
            self._closed = True
            self._file.close()
            for segment in range(self._read, self._segment + 1):
                os.unlink(f"{self._stem}-{segment}")
            self._changed.notify_all()

    def _open(self) -> IO[bytes]:
        self._begun = time.monotonic()
        return open(os.open(f"{self._stem}-{self._segment}", os.O_WRONLY | os.O_CREAT, 0o600), "wb")

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), open(os.dup(self._process.stdin.fileno()), "wb") as pipe:
            self._process.stdin.close()
            while data := self._input.get():
                pipe.write(data)
                pipe.flush()

    def _carry(self) -> None:
        errors = threading.Thread(target=self._copy, args=(b"2", self._process.stderr), daemon=True)
        errors.start()
        self._copy(b"1", self._process.stdout)
        errors.join(1)
        self._write(b"x", b"%d" % self._process.wait())

    def _copy(self, kind: bytes, pipe: IO[bytes] | None) -> None:
        assert pipe is not None
        with pipe:
            while not self._closed and (data := pipe.read(2**16)):
                self._write(kind, data)

    def _write(self, kind: bytes, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._segment - self._read < _UNREAD)
            if self._closed:
                return
            self._file.write(FRAME.pack(kind, len(data)) + data)
            self._file.flush()
            self.rotate()

    def rotate(self) -> None:
        """Starts the next file if this one is large. A client can only fetch a file whole."""
        with self._changed:
            size, age = self._file.tell(), time.monotonic() - self._begun
            if size > _LARGE or (size > _SMALL and age > _YOUNG):
                self._segment += 1
                with self._file as full:
                    self._file = self._open()
                    full.write(FRAME.pack(b"n", 0))


def holds_results(root: str) -> bool:
    """Whether a job under `root` has undelivered results. The bridge then stays, so the autoscaler keeps the node."""
    for spec in glob.glob(os.path.join(glob.escape(os.path.expanduser(os.path.expandvars(root))), "jobs/*/spec.json")):
        folder = os.path.dirname(spec)
        if not os.path.exists(f"{folder}/delivered"):
            with contextlib.suppress(OSError), open(f"{folder}/events.jsonl") as events:
                if not any(map(_is_end_without_files, events)):
                    return True
    return False


def _is_end_without_files(line: str) -> bool:
    try:
        event = json.loads(line)
    except ValueError:  # A kill or a full disk has torn it.
        return False
    return bool(event["event"] == "ended" and not event["files"])


def serve(name: str) -> None:
    import ray
    from ray.experimental import internal_kv as store

    ray.init(log_to_driver=False)
    logs, prefix = ray._private.worker._global_node.get_logs_dir_path(), f"gcs://_ray_pkg_{name}_"
    channels: dict[str, Channel] = {}
    roots: set[str] = set()
    busy = time.monotonic()
    while True:
        for key in sorted(store._internal_kv_list(prefix)):
            package, channel = store._internal_kv_get(key), key.decode()[len(prefix) :].partition("_")[0]
            store._internal_kv_del(key)
            kind, data = package[:1], package[1:]
            busy = busy if kind == b"k" else time.monotonic()
            if kind == b"o":
                request = json.loads(data)
                roots.add(request["root"])
                channels[channel] = Channel(os.path.join(logs, f"farcast-{channel}"), request["script"])
            elif kind == b"x" and channel in channels:
                channels.pop(channel).close()
            elif channel in channels:
                channels[channel].take(kind, data)
        for own in channels.values():
            own.rotate()
        for channel in [channel for channel, own in channels.items() if time.monotonic() - own.heard > _SILENCE]:
            channels.pop(channel).close()
        if not channels and time.monotonic() - busy > _IDLE:
            if not any(map(holds_results, roots)):
                return
            busy = time.monotonic() - _IDLE / 2
        time.sleep(min(0.1, 0.005 + (time.monotonic() - busy) / 20))


if __name__ == "__main__":
    serve(sys.argv[1])
