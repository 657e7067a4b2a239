"""How fast jobs start, here and on SSH hosts: scripts/lab run python benchmarks/launch.py [NAME...]"""

import itertools
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import (
    FARCAST,
    Report,
    command,
    in_turns,
    main,
    peak_megabytes,
    peak_memory,
    scratch,
    shell,
)
from lab import hosts


def edit_and_run(report: Report) -> None:
    _against_floor(report, 5000, 0, 1.7)


def large_project(report: Report) -> None:
    _against_floor(report, 100_000, 0, 1)


def far_host(report: Report) -> None:
    _against_floor(report, 5000, 0.05, 1)


def _against_floor(report: Report, count: int, round_trip: float, most: float) -> None:
    """The floor is what a researcher's own script does: `rsync` and `ssh` on a shared connection."""
    (host,) = hosts.start(1)
    with scratch() as top:
        _make_project(count)
        ssh = f"ssh -F {_reach(host, top, round_trip)} -oControlMaster=auto -oControlPath=/run/client/%C"
        ssh += " -oControlPersist=60"
        run, edits = (FARCAST, "run", "--on", "far", "--", "cat", "pkg0/file0.py"), itertools.count()
        floor = shell(
            f"rsync -a --exclude .git -e '{ssh}' . {host.name}:copy; {ssh} {host.name} cat copy/pkg0/file0.py"
        )

        def edit() -> None:
            Path("pkg0/file0.py").write_text(f"edit = {next(edits)}\n")

        in_turns(1, command(*run), floor, before=edit)
        os.sync()
        ours, theirs = in_turns(21, command(*run), floor, before=edit)
        edit()
        peak = peak_megabytes(*run)
        if Path("pkg0/file0.py").read_bytes() != subprocess.check_output([FARCAST, "logs", "last"]):
            sys.exit("The job did not get the edit.")
    work = f"Edit one file of {count:,} and `run`" + f", {round_trip * 1000:.0f} ms away" * bool(round_trip)
    report.ratio(work, ours, "`rsync` and `ssh`", theirs, most)
    if count > 5000:
        report.row("Its peak memory, client", f"{peak:.0f} MB", "", peak, 100, " MB")
    host.shut_down()


def _reach(host: hosts.Host, top: Path, round_trip: float) -> Path:
    """Makes the host the target `far`, with a proxy that delays each round trip. Returns the SSH configuration."""
    proxy = f"ProxyCommand {sys.executable} {Path(__file__).with_name('slow_link.py')} %h %p {round_trip / 2}\n"
    (config := top / f"ssh-{round_trip}").write_text(proxy * bool(round_trip) + hosts.ssh_config())
    target = f"targets: {{far: {{type: ssh, hosts: [{host.name}], ssh_config: {config}}}}}"
    (top / "home/config.yaml").write_text(target)
    return config


def round_trips(report: Report) -> None:
    """How much later the script starts when a round trip takes longer, which counts SSH's own round trips too."""
    (host,) = hosts.start(1)
    delays = (0.2, 0.4)
    with scratch() as top:
        _make_project()
        starts = []
        for delay in delays:
            _reach(host, top, 2 * delay)
            waits = []
            for number in range(4):
                Path("pkg0/file0.py").write_text(f"edit = {delay}, {number}\n")
                began = time.time()
                started = subprocess.check_output(
                    [FARCAST, "run", "--on", "far", "--", "date", "+%s.%N"], stderr=subprocess.DEVNULL
                )
                waits.append(float(started) - began)
            starts.append(statistics.median(waits[1:]))
    trips = (starts[1] - starts[0]) / (2 * (delays[1] - delays[0]))
    report.row(
        "Round trips before the script starts",
        f"{starts[1]:.2f} s at 800 ms",
        f"{starts[0]:.2f} s at 400 ms",
        trips,
        3,
        "",
    )
    host.shut_down()


def first_upload(report: Report) -> None:
    for work, make, rounds in (("5,000 files", _make_project, 7), ("one 1 GB file", _make_large_file, 3)):
        (host,) = hosts.start(1)
        with scratch() as top:
            make()
            run = command(FARCAST, "run", "--on", f"ssh://{host.name}", "--", "true")
            tar = shell(f"tar c --exclude .git . | ssh {host.name} 'mkdir copy; tar xC copy'")
            # Moved, not deleted: ext4 is slow to make files for some seconds after many were deleted.
            forget = shell(
                f"for old in {top}/home/* {host.home}/.farcast {host.home}/copy; do "
                f"[ ! -e $old ] || mv $old $(mktemp -d -p {top}); done; find {top}/tmp.* -size +9M -delete || true; "
                f"for socket in /run/client/farcast-0/*; do ssh -Oexit -S $socket x || true; done; sync"
            )
            ours, theirs = in_turns(rounds, run, tar, before=forget)
        report.ratio(f"First upload of {work}", ours, "`tar` through `ssh`", theirs, 1.5)
        host.shut_down()


def many_hosts(report: Report) -> None:
    pool = hosts.start(32)
    names = [host.name for host in pool]
    with scratch():
        ours, theirs = in_turns(
            5,
            command(FARCAST, "run", "--on", f"ssh://{','.join(names)}", "nodes=32", "--", "true"),
            shell(f"for host in {' '.join(names)}; do ssh $host true & done; wait"),
        )
    report.ratio("No-op on 32 hosts", ours, "32 parallel `ssh host true`", theirs, 2)
    for host in pool:
        host.shut_down()


def large_log(report: Report) -> None:
    (host,) = hosts.start(1)
    host.run("head -c 805306368 /dev/urandom | base64 -w 99 | head -c 1G > log")
    run = [FARCAST, "run", "--on", f"ssh://{host.name}", "--", "cat", f"{hosts.HOME}/log"]
    with scratch():
        clear = shell(f"{FARCAST} gc --older-than 0 -y; sync")
        ours, theirs = in_turns(3, command(*run), command("ssh", host.name, "cat log"), before=clear)
        client = subprocess.Popen(run, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        peaks = {"client": 0, "runner": 0}
        while client.poll() is None:
            runners = subprocess.run(["pgrep", "-f", "^/usr/bin/python3.*farcast-runner"], capture_output=True).stdout
            peaks["client"] = max(peaks["client"], peak_memory(client.pid))
            peaks["runner"] = max(peaks["runner"], sum(peak_memory(int(pid)) for pid in runners.split()))
            time.sleep(0.1)
    report.ratio("1 GB of log through `run`", ours, "`ssh host cat`", theirs, 2)
    report.row("Its peak memory, client", f"{peaks['client']} MB", "", peaks["client"], 100, " MB")
    report.row("Its peak memory, the node's three processes", f"{peaks['runner']} MB", "", peaks["runner"], 100, " MB")
    host.shut_down()


def _make_project(count: int = 5000) -> None:
    """A git repository of text files of 1 to 8 KB, 50 to a folder."""
    draw = random.Random(0)
    for number in range(count):
        (folder := Path(f"pkg{number % (count // 50)}")).mkdir(exist_ok=True)
        (folder / f"file{number}.py").write_text(draw.randbytes(draw.randrange(500, 4000)).hex())
    time.sleep(1.1)  # Git reads a file again each time if it is no older than the index.
    shell("git init -q; git add .; git -c user.name=b -c user.email=b@example.org -c gc.auto=0 commit -qm files")()


def _make_large_file() -> None:
    with open("weights.bin", "wb") as file:
        for _ in range(1024):
            file.write(os.urandom(2**20))


if __name__ == "__main__":
    warm = (edit_and_run, far_host, large_project, round_trips)
    main({each.__name__: each for each in (*warm, first_upload, many_hosts, large_log)})
