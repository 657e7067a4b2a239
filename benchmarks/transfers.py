"""How fast data moves, and in how much memory: scripts/lab run python benchmarks/transfers.py [NAME...]"""

import hashlib
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from farcast.runner.storage import baseline, outputs
from farcast.runner.storage.root import Root
from farcast.runner.storage.sealing import seal
from harness import FARCAST, Report, command, in_turns, main, peak_megabytes, scratch, shell
from lab import buckets, hosts

SHAPES = {
    "10,000 files of 4 KB": "mkdir out; cd out; head -c 40000K /dev/urandom | split -a 5 -b 4K",
    "one file of 2 GB": "mkdir out; head -c 2G /dev/urandom > out/large",
}
FLAGS = "--transfers=32 --checkers=16 --fast-list --use-server-modtime --buffer-size=4M"
FILLING = "--transfers=32 --no-check-dest --s3-no-head --s3-chunk-size=32M"


def pull(report: Report) -> None:
    (host,) = hosts.start(1)
    for shape, script in SHAPES.items():
        with scratch() as top:
            _run_on(host, run=script, outputs="{out: results}")
            kept = next(host.home.glob(".farcast/node/jobs/*/outputs/1")).relative_to(host.home)
            ours, theirs, tuned = in_turns(
                3,
                command(FARCAST, "pull", "last", top / "copy"),
                shell(f"rsync -a {host.name}:{kept}/ {top}/copy"),
                shell(f"rsync -a -e 'ssh -c aes256-gcm@openssh.com' {host.name}:{kept}/ {top}/copy"),
                before=lambda: _remove(top / "copy"),
            )
            _remove(top / "copy")
            peak = peak_megabytes(FARCAST, "pull", "last", top / "copy")
            command(FARCAST, "gc", "--older-than", "0s", "-y")()
        report.ratio(f"`pull` of {shape}", ours, "`rsync -a`", theirs, 1.1)
        report.ratio("The same", ours, "`rsync -a` with Farcast's cipher", tuned, None)
        report.row(f"The client's memory for {shape}", f"{peak:.0f} MB", "", peak, 100, " MB")
    host.shut_down()


def sealing(report: Report) -> None:
    """Calls the runner's own code in this process, on files that are in the page cache for both."""
    for shape, script in SHAPES.items():
        with scratch() as top:
            _seal(report, top, shape, script)


def _seal(report: Report, top: Path, shape: str, script: str) -> None:
    folder, spec = Root(str(top / "node")).job("job"), {"outputs": ["out"], "remote_inputs": []}
    workspace, kept = top / "project", Path(folder.file("outputs", "1"))
    shell(f"{script}; cd {workspace}; mkdir -p {kept.parent}; mv out {kept}; sync")()
    space = _megabytes(top)

    def put_back() -> None:
        if kept.exists():
            Path(folder.file(outputs.MANIFEST)).unlink(missing_ok=True)
            baseline.note(folder, "start", str(workspace), spec)
            kept.rename(workspace / "out")

    def read_and_hash() -> None:
        for name in os.listdir("out"):
            with open(f"out/{name}", "rb", buffering=0) as file:
                digest = hashlib.sha256()
                while data := file.read(2**18):
                    digest.update(data)
                digest.hexdigest()

    theirs, ours = in_turns(7, read_and_hash, lambda: seal(folder), before=put_back)
    assert len(outputs.listing(folder)) == len(os.listdir(kept))
    report.ratio(f"Sealing {shape}", ours, "reading and hashing once", theirs, 1.2)
    more = _megabytes(top) - space
    report.row("The disk space that this adds", f"{more} MB", "", more, 2, " MB")


def _megabytes(folder: Path) -> int:
    return int(subprocess.check_output(["du", "-sm", folder]).split()[0])


def small_objects(report: Report) -> None:
    _copy_bucket(report, "small", "5,000 objects of 64 KB", "head -c 320000K /dev/urandom | split -a 5 -b 64K")


def large_objects(report: Report) -> None:
    _copy_bucket(report, "large", "6 objects of 256 MB", "head -c 256M /dev/urandom > 0; seq 5 | xargs -n1 ln 0")


def _copy_bucket(report: Report, bucket: str, shape: str, script: str) -> None:
    """The copy by itself, and the whole of `farcast run` with its test of the bucket and its launch."""
    buckets.start("s3")
    (host,) = hosts.start(1, path=f"{buckets.tools()}:/usr/bin:/bin")
    os.environ.update(buckets.variables("s3"), PATH=f"{buckets.tools()}:{os.environ['PATH']}")
    remote = " ".join(f"{name}={value}" for name, value in buckets.remote("s3").items())
    copies = [host.home / name for name in ("bare", ".farcast/node/mirrors", ".farcast/node/workspaces")]
    with scratch() as top:
        shell(f"mkdir {top}/data; cd {top}/data; {script}")()
        buckets.rclone("s3", "copy", *FILLING.split(), top / "data", f"lab:{bucket}")
        _remove(top / "data")
        _run_on(host, run="'true'")
        Path("farcast.yaml").write_text(f"inputs: {{data: 's3://{bucket}'}}\nrun: 'true'\n")
        run = (FARCAST, "run", "--on", f"ssh://{host.name}")
        # On one ext4, a commit to the client's store waits for the journal, and so for all that the host has written.
        apart = ("env", f"FARCAST_HOME={(memory := tempfile.mkdtemp(dir='/dev/shm'))}", *run)
        command(*apart, "inputs={}")()
        ours, ours_apart, theirs = in_turns(
            7,
            command(*run),
            command(*apart),
            # Linux shares busy processors out by session, and a runner has its own.
            lambda: host.run(f"{remote} setsid -w {buckets.RCLONE} copy {FLAGS} lab:{bucket} bare"),
            before=lambda: _remove(*copies, sync=False),
            warm_up=False,
        )
    report.ratio(f"Copying {shape} into a workspace", statistics.median(_copy_times(host)), "bare rclone", theirs, 1.15)
    report.ratio("The whole `run`", ours, "bare rclone", theirs, 1.15)
    report.ratio("The same, with the client's store off the host's disk", ours_apart, "bare rclone", theirs, 1.15)
    _remove(*copies, Path(memory))
    host.shut_down()


def _copy_times(host: hosts.Host) -> Iterator[float]:
    for path in host.home.glob(".farcast/node/jobs/*/events.jsonl"):
        began = {event.get("phase"): event["time"] for event in map(json.loads, path.read_text().splitlines())}
        if "inputs" in began:
            yield began["run"] - began["inputs"]


def _run_on(host: hosts.Host, **keys: str) -> None:
    Path("farcast.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    command(FARCAST, "run", "--on", f"ssh://{host.name}")()


def _remove(*folders: Path, sync: bool = True) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    if sync:
        os.sync()


if __name__ == "__main__":
    main({each.__name__: each for each in (sealing, pull, small_objects, large_objects)})
