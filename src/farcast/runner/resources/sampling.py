"""Notes what a job uses of its node, in a file that stays small however long the job runs."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time

from farcast.runner.resources.processes import descendants, read_each
from farcast.runner.shared.files import read_file, replace_file
from farcast.runner.storage.root import CONTAINER, last_json_line, read_json, read_json_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.answers import Sample
    from farcast.runner.storage.root import JobFolder


FILE = "usage.jsonl"
"""In a job's folder: one `Sample` on each line."""

_WATCHED, _WATCHED_FOR = "watched", 15
"""For so many seconds after this file in a job's folder was touched, samples are taken as often as at the start."""
_SOONEST, _LATEST = 1.0, 10.0
_MOST = 600


def read(folder: JobFolder) -> list[Sample]:
    return list(read_json_lines(folder.file(FILE)))


def watch(folder: JobFolder) -> Sample | None:
    """Returns the latest sample of a job that is at work, and has the next ones taken sooner."""
    if not folder.is_at_work():
        return None
    with contextlib.suppress(OSError):
        folder.mark(_WATCHED)
        os.utime(folder.file(_WATCHED))
    return last_json_line(folder.file(FILE))  # type: ignore[no-any-return]


def thinned(samples: list[Sample], most: int) -> list[Sample]:
    """Merges those in each of `most` equal stretches of time. Use is averaged, and memory keeps its peak."""
    times = [sample["time"] for sample in samples]
    first, width = min(times), (max(times) - min(times)) / (most - 1) or 1
    stretches: dict[int, list[Sample]] = {}
    for sample in samples:
        stretches.setdefault(int((sample["time"] - first) / width), []).append(sample)
    return [_merged(stretch) for _, stretch in sorted(stretches.items())]


def _merged(samples: list[Sample]) -> Sample:
    def mean(weighted: list[tuple[float, float]]) -> float:
        return round(sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted), 3)

    gpus = {}
    for index in {index for sample in samples for index in sample["gpus"]}:
        own = [(sample["gpus"][index], sample["seconds"]) for sample in samples if index in sample["gpus"]]
        gpus[index] = [mean([(gpu[0], seconds) for gpu, seconds in own]), max(gpu[1] for gpu, _ in own)]
    return {
        "time": samples[-1]["time"],
        "seconds": round(sum(sample["seconds"] for sample in samples), 3),
        "cpus": mean([(sample["cpus"], sample["seconds"]) for sample in samples]),
        "memory": max(sample["memory"] for sample in samples),
        "gpus": gpus,
    }


class Sampler:
    """Samples one attempt. It works in a thread, and nothing that goes wrong there reaches the job."""

    def __init__(self, folder: JobFolder, gpus: list[int] | None) -> None:
        """`gpus` is None where another scheduler has chosen them."""
        self._folder = folder
        self._gpus = gpus
        self._container_group: bytes | None = None
        self._stopped = threading.Event()
        if sys.platform == "linux":
            threading.Thread(target=self._run, args=(sum(os.times()[2:4]),), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, spent: float) -> None:
        began = last = time.monotonic()
        while not self._stopped.wait(
            _SOONEST if self._is_watched() else min(_LATEST, max(_SOONEST, (last - began) / 20))
        ):
            with contextlib.suppress(OSError, ValueError):
                now, (total, memory) = time.monotonic(), self._processes()
                sample: Sample = {
                    "time": round(time.time(), 2),
                    "seconds": round(now - last, 3),
                    "cpus": round(max(0, total - spent) / (now - last), 3),
                    "memory": memory,
                    "gpus": self._gpu_use(),
                }
                last, spent = now, total
                self._append(sample)

    def _is_watched(self) -> bool:
        try:
            return abs(time.time() - os.stat(self._folder.file(_WATCHED)).st_mtime) < _WATCHED_FOR
        except OSError:
            return False

    def _append(self, sample: Sample) -> None:
        if self._stopped.is_set():
            return
        with open(self._folder.file(FILE), "ab") as file:
            file.write(_line(sample))
            lines = file.tell() / len(_line(sample))
        if lines > _MOST:
            replace_file(self._folder.file(FILE), b"".join(map(_line, thinned(read(self._folder), _MOST // 2))))

    def _processes(self) -> tuple[float, int]:
        """Seconds of CPU so far, and bytes in memory. Mapped files and shared memory count once."""
        stats = {pid: text.rpartition(b")")[2].split() for pid, text in read_each("stat").items() if text}
        own = os.getpid()
        members = descendants({pid: int(fields[1]) for pid, fields in stats.items()}, {own}) | self._contained()
        ticks, private, shared = int(stats[own][13]) + int(stats[own][14]), 0, 0
        for pid in members & stats.keys() - {own}:
            ticks += sum(map(int, stats[pid][11:15]))
            with contextlib.suppress(OSError, ValueError):
                _, resident, mapped = map(int, (read_file(f"/proc/{pid}/statm") or b"").split()[:3])
                private, shared = private + resident - mapped, max(shared, mapped)
        return ticks / os.sysconf("SC_CLK_TCK"), (private + shared) * os.sysconf("SC_PAGE_SIZE")

    def _contained(self) -> set[int]:
        """The processes of the job's container.

        Docker's descend from its daemon, so their control group identifies them.
        """
        if self._container_group is None and (record := read_json(self._folder.file(CONTAINER))):
            from farcast.runner.shared import programs

            found = programs.run([record["program"], "inspect", "--format={{.State.Pid}}", record["name"]], seconds=10)
            if found.ok and (group := read_file(f"/proc/{int(found.output)}/cgroup")):
                self._container_group = b"" if group == read_file("/proc/self/cgroup") else group
        if not self._container_group:
            return set()
        return {pid for pid, group in read_each("cgroup").items() if group == self._container_group}

    def _gpu_use(self) -> dict[str, list[float]]:
        if self._gpus == []:
            return {}
        from farcast.runner.resources import gpus

        return gpus.use(self._gpus)


def _line(sample: Sample) -> bytes:
    return json.dumps(sample, separators=(",", ":")).encode() + b"\n"
