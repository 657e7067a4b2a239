"""Terminals, ports, `cp`, `top` and `jobs --on`: scripts/lab run python benchmarks/daily.py [NAME...]"""

import contextlib
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pexpect

import farcast
from harness import FARCAST, Report, Work, command, in_turns, main, scratch
from lab import hosts

GIGABYTE = 2**30
SENDER = f"""
import socket
server, block = socket.create_server(("127.0.0.1", 7000)), bytes(2**20)
print("listening", flush=True)
while True:
    with server.accept()[0] as link:
        for _ in range({GIGABYTE} // len(block)):
            link.sendall(block)
"""


@contextlib.contextmanager
def host_and_client() -> Iterator[tuple[hosts.Host, farcast.Client]]:
    (host,) = hosts.start(1)
    with scratch(), farcast.Client() as client:
        try:
            yield host, client
        finally:
            for job in client.jobs():
                if job.active:
                    client.job(job.id).cancel()
            host.shut_down()


def echo(report: Report) -> None:
    def typing(*words: str) -> Work:
        """The node's own terminal is raw, so it is the program that echoes."""
        terminal = pexpect.spawn(words[0], [*words[1:], "stty raw -echo; echo ready; exec cat"])
        terminal.delaybeforesend = terminal.delayafterread = None
        terminal.expect_exact("ready\n")
        return lambda: (terminal.send("k"), terminal.expect_exact("k"))

    with host_and_client() as (host, _):
        on = f"ssh://{host.name}"
        both = typing(FARCAST, "run", "-i", "--on", on, "--", "sh", "-c"), typing("ssh", "-t", host.name)
        ours, theirs = (1000 * seconds for seconds in in_turns(301, *both, before=lambda: time.sleep(0.01)))
    report.row("A key's echo in `run -i`", f"{ours:.2f} ms", f"{theirs:.2f} ms, `ssh -t`", ours - theirs, 5, " ms more")


def port(report: Report) -> None:
    def receiving(number: int) -> Work:
        def receive() -> None:
            block, size = bytearray(2**20), 0
            with socket.create_connection(("127.0.0.1", number)) as link:
                while count := link.recv_into(block):
                    size += count
            assert size == GIGABYTE

        return receive

    with host_and_client() as (host, client):
        Path("sender.py").write_text(SENDER)
        job = client.run({"run": "python3 sender.py"}, on=f"ssh://{host.name}")
        next(job.logs(follow=True))
        plain = ["ssh", "-L", "7001:127.0.0.1:7000", host.name, "echo; cat"]
        with (
            subprocess.Popen([FARCAST, "forward", job.id, "0:7000"], stdout=subprocess.PIPE, text=True) as forward,
            subprocess.Popen(plain, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tunnel,
        ):
            tunnel.stdout.readline()
            number = int(re.search(r"127.0.0.1:(\d+)", forward.stdout.readline())[1])
            ours, theirs = in_turns(5, receiving(number), receiving(7001))
            forward.terminate()
    report.ratio("1 GB through a forwarded port", ours, "`ssh -L`", theirs, 1.43)


def copy(report: Report) -> None:
    with host_and_client() as (host, client):
        job = client.run({"run": f"head -c {GIGABYTE} /dev/urandom > big; pwd; sleep 3600"}, on=f"ssh://{host.name}")
        workspace = next(job.logs(follow=True)).strip()
        ours, theirs = in_turns(
            5,
            command(FARCAST, "cp", f"{job.id}:big", "big"),
            command("scp", "-O", f"{host.name}:{workspace}/big", "big"),
            before=lambda: (Path("big").unlink(missing_ok=True), os.sync()),
        )
        host.run(f"rm {workspace}/big")
    report.ratio("`cp` of 1 GB", ours, "`scp -O`", theirs, 1.43)


def many_jobs(report: Report) -> None:
    with host_and_client() as (host, client):
        on, (empty,) = f"ssh://{host.name}", hosts.start(1)
        (ended := client.run({"run": "true"}, on=on)).wait()
        running = client.run({"run": "echo; sleep 3600"}, on=on)
        next(running.logs(follow=True))
        host.run(f"""
            cd ~/.farcast/node/jobs || exit
            for number in $(seq -f 'j%07g' 998); do
                cp -a {ended.id}-1-0 $number-1-0 && sed -i s/{ended.id}/$number/g $number-1-0/spec.json
            done""")
        assert len(client.jobs_on(on)) == 1000
        looks = {
            "`jobs --on TARGET`, 1,000 jobs on the node": ["jobs", "--on", on],
            "The same with `--all`": ["jobs", "--all", "--on", on],
            "`top --on TARGET`, likewise": ["top", "--on", on],
            "`top JOB`, likewise": ["top", running.id],
        }
        no_op = command(FARCAST, "run", "--on", f"ssh://{empty.name}", "--", "true")
        theirs, *ours = in_turns(15, no_op, *(command(FARCAST, *words) for words in looks.values()))
        empty.shut_down()
    for work, seconds in zip(looks, ours, strict=True):
        report.ratio(work, seconds, "a warm no-op `run` on an empty host", theirs, 2)


if __name__ == "__main__":
    main({"echo": echo, "port": port, "copy": copy, "many_jobs": many_jobs})
