"""Farcast beside other launchers: scripts/peers run [ENVIRONMENT...]

Without names it measures all, and writes the tables into docs/performance.md. With names it only prints them.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import command, in_turns, publish, scratch  # First: it puts the lab on the path.

# isort: split

from contenders import tables
from contenders.base import DELAY, ENVIRONMENTS, CannotRunError, Contender
from contenders.dstack import Dstack
from contenders.ours import Farcast, FarcastHolding, FarcastOnLoginNode
from contenders.plain import Plain
from contenders.ray_jobs import RayJobs
from contenders.skypilot import SkyPilot
from contenders.submitit import Submitit
from contenders.torchx import TorchX, TorchXOnSlurm
from lab import hosts
from lab.slurm import Slurm
from lab.strict_slurm import AccountingSlurm

PLACES: dict[str, tuple[type[Contender], ...]] = {
    "SSH": (Farcast, RayJobs, Dstack, Plain),
    f"SSH, {DELAY * 1000:.0f} ms": (Farcast, RayJobs, Plain),
    "Slurm, held": (FarcastHolding, SkyPilot),
    "Slurm, over SSH": (Farcast,),
    "Slurm, login node": (FarcastOnLoginNode, Submitit, TorchXOnSlurm),
    "Local": (Farcast, TorchX, Submitit),
}
STARTS = {
    Farcast: ("farcast", "--help"),
    SkyPilot: ("sky", "--help"),
    Dstack: ("dstack", "--help"),
    RayJobs: ("ray", "job", "--help"),
    TorchX: ("torchx", "--help"),
    Submitit: ("python", "-c", "import submitit"),
}
_ROUNDS = 3
_QUEUED = ("Slurm, over SSH", "Slurm, login node")
_QUEUED_ROUNDS = 9
"""There every launch waits for the scheduler's next pass, which is one a second, so one figure says little."""


def installations(top: Path, chosen: Callable[[type[Contender]], bool]) -> list[tables.Installation]:
    kinds = [kind for kind in STARTS if chosen(kind)]
    works = []
    for kind in kinds:
        variables = [f"{name}={value}" for name, value in kind("", top).env.items()]
        works.append(command("env", "-i", *variables, *STARTS[kind]))
    found = []
    for kind, seconds in zip(kinds, in_turns(_ROUNDS, *works), strict=True):
        (packages,) = (ENVIRONMENTS / kind.environment).glob("lib/python*/site-packages")
        (own,) = packages.glob(f"{kind.environment}-*.dist-info")
        size = int(subprocess.check_output(["du", "-sb", packages]).split()[0])
        count = len(list(packages.glob("*.dist-info")))
        found.append(tables.Installation(kind.name, own.stem.partition("-")[2], count, size, seconds))
    return found


@contextlib.contextmanager
def entered(kind: type[Contender], place: str, top: Path) -> Iterator[Contender]:
    """On machines of its own, which end with it."""
    site = AccountingSlurm if place == "Slurm, login node" else Slurm  # TorchX asks `sacct` for a job's state.
    where = site(nodes=1) if "Slurm" in place else hosts.Host().boot() if "SSH" in place else None
    contender = kind(place, top, where, slow=place.endswith("ms"))
    contender.make_project()
    try:
        yield contender
    finally:
        contender.stop()
        if where is not None:
            where.stop() if isinstance(where, Slurm) else where.shut_down()


def launch(contender: Contender, how: Callable[[], str], number: int) -> float:
    if contender.place in _QUEUED:  # Evenly over the scheduler's cycle: nine random points would leave it to luck.
        time.sleep(number / _QUEUED_ROUNDS)
    text, began = contender.edit(), time.perf_counter()
    printed = how()
    assert text in printed, printed
    return time.perf_counter() - began


def measure(contender: Contender, top: Path) -> tables.Result:
    def timed(work: Callable[[], object]) -> float | None:
        began = time.perf_counter()
        return None if work() is False else time.perf_counter() - began

    def first_elsewhere(number: int) -> float:
        with entered(type(contender), contender.place, top) as other:
            return launch(other, other.first, number)

    result, is_queued = tables.Result(contender.place, contender.name), contender.place in _QUEUED
    try:
        firsts = [first_elsewhere(number) for number in range(1, _QUEUED_ROUNDS if is_queued else 1)]
        result.figures["First launch"] = statistics.median([*firsts, launch(contender, contender.first, 0)])
        edits = [launch(contender, contender.run, n) for n in range(_QUEUED_ROUNDS if is_queued else _ROUNDS)]
        result.figures["Edit and run"] = statistics.median(edits)
        result.figures["Sweep"] = timed(contender.sweep)
        contender.before_status()
        listings = [seconds for _ in range(_ROUNDS) if (seconds := timed(contender.status))]
        result.figures["Status"] = statistics.median(listings) if listings else None
        cancel = contender.start_sleeper()
        result.figures["Cancel"] = cancel and timed(cancel)
    except CannotRunError as error:
        result.excuse = str(error)
    except (subprocess.CalledProcessError, TimeoutError, AssertionError) as error:
        traceback.print_exc()
        print(getattr(error, "output", ""), file=sys.stderr)
        result.failed = True
    time.sleep(1)
    result.figures[tables.MEMORY] = sum(map(_memory, contender.own_processes()))
    return result


def _memory(pid: int) -> int:
    """Its proportional set size, so that shared pages count once."""
    try:
        return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def main() -> None:
    names, began, loads, results = set(sys.argv[1:]), time.monotonic(), [os.getloadavg()[0]], []
    if unknown := names - {kind.environment for kinds in PLACES.values() for kind in kinds}:
        sys.exit(f"no launcher {unknown.pop()}. There are: none, {', '.join(kind.environment for kind in STARTS)}")
    if not (ENVIRONMENTS / "farcast.installed").exists():
        sys.exit("The launchers are not installed. Use `scripts/peers run`.")

    def chosen(kind: type[Contender]) -> bool:
        return not names or kind.environment in names

    with scratch() as top:
        top.chmod(0o755)
        installed = installations(top, chosen)
        for place, kinds in PLACES.items():
            for kind in filter(chosen, kinds):
                for _ in range(2):  # Ray gives up starting if the machine is busy for half a minute.
                    with entered(kind, place, top) as contender:
                        result = measure(contender, top)
                    if not result.failed:
                        break
                results.append(result)
                loads.append(os.getloadavg()[0])
                print(f"{time.monotonic() - began:4.0f} s  {tables.row(results[-1])}", file=sys.stderr, flush=True)
    text, missed = tables.render(installed, results, loads)
    print(text)
    if not names:
        publish("peers.py", text)
    sys.exit(missed or any(result.failed for result in results))


if __name__ == "__main__":
    main()
