"""How time and memory grow with ten times the work: scripts/lab run python benchmarks/scale.py [NAME...]

Time is the processor time of the whole lab, client and hosts, which other work on the machine hardly changes.
Without names it measures all, and writes the table into benchmarks/README.md.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harness import FARCAST, command, copy_first_job, format_time, peak_memory, publish, scratch, shell
from lab import hosts


class Cost(NamedTuple):
    processor: float
    clock: float
    client: int
    node: int
    """The peak in MB of the largest of the runners' processes."""


Costs = dict[str, Cost]


def nodes(count: int) -> Costs:
    size = 2**24
    pool = hosts.start(count)
    with scratch():
        Path("weights.bin").write_bytes(os.urandom(size))
        run = ("run", "--on", f"ssh://{','.join(host.name for host in pool)}", f"nodes={count}", "--", "true")
        costs = {"first run, 16 MB": measure(*run)}
        received = [host.received_over_ssh() for host in pool]
        Path("edit.py").write_text("pass")
        costs["edit and run"] = measure(*run)
    copies = sum(one // size for one in received)
    others = (sum(received) - size * copies) / count
    _notes.append(
        f"To {count} nodes the client sent {sum(received) / 2**20:.1f} MB: {copies} x the 16 MB of files, "
        f"and {others / 1024:.0f} KB a node for the runner and the job."
    )
    for host in pool:
        host.shut_down()
    return costs


def files(count: int) -> Costs:
    (host,) = hosts.start(1)
    with scratch():
        for number in range(count):
            (folder := Path(f"pkg{number // 100}")).mkdir(exist_ok=True)
            (folder / f"file{number}.py").write_text(f"number = {number}\n" * 30)
        time.sleep(0.1)  # A file of the last tick is read again.
        run = ("run", "--on", f"ssh://{host.name}", "--", "true")
        costs = {"first run": measure(*run)}
        Path("pkg0/file0.py").write_text("pass")
        costs["edit and run"] = measure(*run)
    _remove(host)
    return costs


def jobs(count: int) -> Costs:
    run = ("run", "--on", "local", "--", "true")
    with scratch() as top:
        command(FARCAST, *run)()
        copy_first_job(top / "home/state.db", count - 1)
        return {"`run`": measure(*run), "`jobs`": measure("jobs"), "`jobs --json`": measure("jobs", "--json")}


def log(gigabytes: int) -> Costs:
    (host,) = hosts.start(1)
    try:
        with scratch():
            script = f"yes {'x' * 99} | head -c {gigabytes}G"
            return {
                "`run`": measure("run", "--on", f"ssh://{host.name}", "--", "sh", "-c", script),
                "`logs --tail 10`": measure("logs", "--tail", "10"),
            }
    finally:
        _remove(host)


def measure(*arguments: str) -> Cost:
    before, began = _processor_time(), time.perf_counter()
    client = subprocess.Popen([FARCAST, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    peaks, over = [0, 0], threading.Event()

    def watch() -> None:
        while True:
            looked = time.thread_time()
            peaks[0] = max(peaks[0], peak_memory(client.pid))
            peaks[1] = max([peaks[1], *map(peak_memory, _runners())])
            if over.wait(max(0.01, 10 * (time.thread_time() - looked))):
                return

    (watcher := threading.Thread(target=watch)).start()
    said = client.communicate()[1]
    clock = time.perf_counter() - began
    over.set()
    watcher.join()
    if client.returncode:
        sys.exit(f"{arguments[0]} failed: {said.decode(errors='replace')}")
    return Cost(_processor_time() - before, clock, *peaks)


def _processor_time() -> float:
    """Of every process in the lab but this one, and of those that they have collected."""
    ticks = 0
    for pid, stat in _of_processes("stat"):
        ticks += sum(map(int, stat.rpartition(b")")[2].split()[13 if pid == os.getpid() else 11 : 15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _runners() -> list[int]:
    found = _of_processes("cmdline")
    return [pid for pid, line in found if line.startswith(b"/usr/bin/python3") and b"farcast-runner" in line]


def _of_processes(name: str) -> list[tuple[int, bytes]]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
                found.append((int(pid), file.read()))
        except OSError:
            continue
    return found


def _remove(host: hosts.Host) -> None:
    host.shut_down()
    shell(f"rm -rf {host.home}")()


_notes: list[str] = []
_SIZES: dict[str, tuple[Callable[[int], Costs], int, int, str]] = {
    "nodes": (nodes, 13, 128, "nodes"),
    "files": (files, 10_000, 100_000, "files"),
    "jobs": (jobs, 10_000, 100_000, "jobs"),
    "log": (log, 1, 10, "GB of log"),
}
_SLACK = 1.2
"""Each figure is from one run, so growth up to this much above the work's counts as noise."""


def main() -> None:
    if unknown := set(sys.argv[1:]) - _SIZES.keys():
        sys.exit(f"no benchmark {unknown.pop()}. There are: {', '.join(_SIZES)}")
    lines = ["| Work | Processor time | Growth | On the clock | Client's memory | A runner's |", "|---" * 6 + "|"]
    print(*lines, sep="\n")
    missed = False
    for name in sys.argv[1:] or _SIZES:
        work, few, many, unit = _SIZES[name]
        small, large = work(few), work(many)
        for step, one in small.items():
            ten, most = large[step], _SLACK * many / few
            met = all(ten[at] <= most * one[at] for at in (0, 2, 3) if one[at])
            missed |= not met
            cells = (
                f"{few:,} → {many:,} {unit}: {step}",
                f"{format_time(one.processor)} → {format_time(ten.processor)}",
                f"{ten.processor / one.processor:.1f}x" + ": MISSED" * (not met),
                f"{format_time(one.clock)} → {format_time(ten.clock)}",
                f"{one.client} → {ten.client} MB",
                f"{one.node} → {ten.node} MB" if one.node and ten.node else "",
            )
            lines.append(f"| {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    print(notes := "".join(f"\n- {note}" for note in [*_notes, f"The machine's load was {os.getloadavg()[1]:.1f}."]))
    if not sys.argv[1:]:
        publish("scale.py", "\n".join([*lines, notes]))
    sys.exit(missed)


if __name__ == "__main__":
    main()
