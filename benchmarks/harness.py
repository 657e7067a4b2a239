"""Measures a piece of work beside its baseline. They take turns, so that a busy spell on the machine hits both."""

import os
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles what it installs, but not a checkout.

FARCAST = str(Path(sys.executable).with_name("farcast"))
Work = Callable[[], object]

_PAGES = [Path(__file__).resolve().parents[1] / page for page in ("docs/performance.md", "benchmarks/README.md")]


class Report:
    """Prints rows of a Markdown table as they are measured."""

    def __init__(self) -> None:
        self.missed = 0
        self.lines = ["| Work | Farcast | Baseline | Ratio | Target |", "|---" * 5 + "|"]
        print(*self.lines, sep="\n", flush=True)

    def ratio(self, work: str, ours: float, baseline: str, theirs: float, most: float | None) -> None:
        self.row(work, format_time(ours), f"{format_time(theirs)}, {baseline}", ours / theirs, most, "x")

    def row(self, work: str, ours: str, theirs: str, figure: float, most: float | None, unit: str) -> None:
        met = most is None or figure <= most
        self.missed += not met
        target = "none" if most is None else f"≤ {most:g}{unit}{'' if met else ': MISSED'}"
        shown = f"{figure:.2f}{unit}" if figure >= 0 else f"{-figure:.2f}{unit.replace('more', 'less')}"
        self.lines.append(f"| {work} | {ours} | {theirs} | {shown if theirs else ''} | {target} |")
        print(self.lines[-1], flush=True)


def in_turns(rounds: int, *works: Work, before: Work = lambda: None, warm_up: bool = True) -> list[float]:
    """The median seconds of each. `before` runs, untimed, ahead of every one."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + warm_up):
        for work, taken in zip(works, times, strict=True):
            before()
            began = time.perf_counter()
            work()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[warm_up:]) for taken in times]


def command(*words: object) -> Work:
    def run() -> None:
        done = subprocess.run(
            list(map(str, words)), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        if done.returncode:
            sys.exit(f"{words} failed: {done.stderr.decode(errors='replace')}")

    return run


def shell(script: str) -> Work:
    return command("bash", "-eo", "pipefail", "-c", script)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty project folder as the current one, with a new FARCAST_HOME beside it."""
    top = Path(tempfile.mkdtemp(dir="/var/tmp"))
    (top / "project").mkdir()
    (top / "home").mkdir(0o700)
    os.environ["FARCAST_HOME"] = str(top / "home")
    os.chdir(top / "project")
    try:
        yield top
    finally:
        os.chdir("/")
        shutil.rmtree(top)


def peak_memory(pid: int) -> int:
    """In MB, and 0 once the process is gone."""
    try:
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024
    except (OSError, IndexError):
        return 0


def peak_megabytes(*words: object) -> float:
    """Runs a command, and returns the peak memory of the largest of its processes."""
    process = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed")
    return usage.ru_maxrss / 1024


def copy_first_job(database: Path, times: int) -> None:
    with sqlite3.connect(database) as store:
        columns = ", ".join(f'"{row[1]}"' for row in store.execute("PRAGMA table_info(jobs)").fetchall()[2:])
        copy = f"INSERT INTO jobs (id, {columns}) SELECT ?, {columns} FROM jobs WHERE seq = 1"
        store.executemany(copy, ids := [(f"j{number:07}",) for number in range(times)])
        store.executemany("INSERT INTO launches SELECT ?, attempt, body FROM launches WHERE rowid = 1", ids)
    store.close()


def publish(name: str, text: str) -> None:
    """Replaces what stands between the comments `name` and `end`, on whichever page of figures has them."""
    marked = re.compile(f"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in _PAGES:
        page.write_text(marked.sub(lambda _: f"\n{text}\n\n", page.read_text(), count=1))


def main(benchmarks: dict[str, Callable[[Report], None]]) -> None:
    """Runs those named on the command line, or runs all and publishes their table. Exits with 1 after a miss."""
    if unknown := set(sys.argv[1:]) - benchmarks.keys():
        sys.exit(f"no benchmark {unknown.pop()}. There are: {', '.join(benchmarks)}")
    report = Report()
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name](report)
    if not sys.argv[1:]:
        publish(Path(sys.argv[0]).name, "\n".join(report.lines))
    sys.exit(bool(report.missed))


def format_time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"
