"""Clients, links, runners and whole nodes fail, and the promises hold."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from driver import eventually, processes, require, staged_bytes
from farcast.lifecycle.state.assess import assess
from farcast.model.launch import Launch, NodeReport, Seat, Target


def test_a_client_killed_at_any_moment_loses_nothing_and_repeats_nothing(farcast, ssh_target, signals):
    script = f"{signals.note('$FARCAST_JOB_ID $FARCAST_NODE_RANK')}; cp data $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK"
    farcast.job_file(nodes=2, run=script)
    farcast.write("data", "warm" * 10**5)
    farcast("run", "--on", "lab")
    began = time.monotonic()
    farcast("run", "--on", "lab")
    whole, draw = min(5, time.monotonic() - began), random.Random(1)
    for number in range(12):
        farcast.write("data", f"{number:04}" * 10**5)
        client = farcast.start("run", "--on", "lab", f"name={number:04}")
        if number:
            time.sleep(whole * draw.uniform(0.3, 1.1))
        else:  # However slow the machine is, one kill comes after its job is recorded.
            eventually(lambda: len(os.listdir(farcast.home / "jobs")) == 3)
        client.kill()
        client.wait()
    jobs = farcast.jobs()
    farcast("wait", *(job["id"] for job in jobs))
    assert sorted(signals.notes()) == sorted(f"{job['id']} {rank}" for job in jobs for rank in (0, 1))
    for job in jobs[:-2]:
        assert farcast.outputs(job["id"]) == dict.fromkeys("01", job["name"] * 10**5)


@pytest.fixture
def stalled_upload(farcast, new_host):
    """A client that has recorded its job, and is stuck in the upload."""
    host = new_host()
    farcast.job_file(target=f"ssh://{host.name}", run="echo ran >> ~/runs; wc -c < data")
    farcast.write("data", os.urandom(2**20))
    farcast("up")
    farcast.write("more", os.urandom(2**24))
    with host.slow_link():
        client = farcast.start("run", "name=stalled")
        eventually(lambda: list(host.home.glob(".farcast/node/objects/packs/*.tmp")))
        host.unplug()
    return host, client


def test_the_next_command_finishes_a_submission_that_was_cut_off(farcast, stalled_upload):
    host, client = stalled_upload
    client.kill()
    host.plug_in()
    farcast("wait", "stalled")
    assert (host.home / "runs").read_text() == "ran\n"


def test_an_interrupted_submission_never_starts(farcast, stalled_upload):
    host, client = stalled_upload
    client.send_signal(signal.SIGINT)
    assert client.wait() == 130
    host.plug_in()
    farcast("wait", "stalled", status=130)
    farcast("run")
    assert farcast.status("stalled")["state"] == "cancelled"
    assert (host.home / "runs").read_text() == "ran\n"


def test_following_survives_cut_connections_with_every_line_once(farcast, new_host, signals):
    host = new_host()
    script = f"n=0; until [ -e {signals.folder}/go ]; do seq $((n + 1)) $((n += 500)); sleep 0.02; done; echo $n >&2"
    client = farcast.start("run", "--on", f"ssh://{host.name}", "--", "bash", "-c", script)
    lines = []
    for logins in range(1, 4):
        while host.logins() < logins or len(lines) < 2000 * logins:
            lines += [client.stdout.readline() for _ in range(500)]
        host.drop_connections()
    signals.send()
    lines += client.stdout.readlines()
    assert client.wait() == 0
    assert f"\n{len(lines)}\n" in client.stderr.read()
    assert lines == [f"{number + 1}\n" for number in range(len(lines))]
    host.power_off()
    assert farcast("logs", "last").stdout == "".join(lines)


def test_an_unreachable_node_is_shown_as_such_and_hears_of_a_cancel_later(farcast, new_host, word):
    host = new_host()
    job = farcast.submit("--on", f"ssh://{host.name}", "--", "bash", "-c", f"exec -a {word} sleep 1000")
    farcast.await_state(job, "running")
    host.stop_sshd()
    status = farcast.status(job)
    assert (status["state"], "refused" in status["unreachable"]) == ("running", True)
    assert "last contact" in farcast("jobs").stdout
    assert "--force" in farcast("cancel", job, status=125).stderr
    assert processes(word)
    host.start_sshd()
    assert farcast.await_state(job, "cancelled")["unreachable"] is None
    assert not processes(word)


def test_a_node_that_is_back_without_its_runner_has_lost_the_job(farcast, new_host):
    host = new_host()
    job = farcast.submit(
        "--on", f"ssh://{host.name}", "--", "bash", "-c", "echo 1 > $FARCAST_OUTPUT_DIR/a; echo ready; sleep 999"
    )
    farcast.await_log(job, "ready")
    host.drop_connections()
    host.power_off()
    host.boot()
    assert "machine restarted" in farcast("wait", job, status=125).stderr
    assert farcast.status()["state"] == "lost"
    assert farcast.outputs() == {"a": "1\n"}


@pytest.mark.parametrize("victim", [0, 1])
def test_a_vanished_node_stops_the_others_and_is_named(farcast, own_pool, word, signals, victim):
    script = f"date > $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK; {signals.note('up')}; exec -a {word} sleep 999"
    job = farcast.submit("--on", "pool", "nodes=2", "--", "bash", "-c", script)
    eventually(lambda: len(signals.notes()) == 2)
    own_pool[victim].power_off()
    eventually(lambda: not processes(word))
    farcast("wait", job, status=125)
    status = farcast.jobs()[0]
    assert (status["state"], status["outputs"]) == ("failed", "waiting")
    assert status["reason"] == f"node {victim} ({own_pool[victim].name}): it stopped answering for 3s"
    assert os.listdir(farcast.project / "farcast-outputs" / job) == [str(1 - victim)]
    own_pool[victim].boot()
    farcast("pull", job)
    assert set(farcast.outputs()) == {"0", "1"}
    assert farcast.status()["reason"] == status["reason"]


@pytest.mark.parametrize("victims", ["$PPID", "$(ps -o ppid= -p $PPID) $PPID"], ids=["supervisor", "both"])
def test_a_killed_runner_leaves_no_process_and_frees_its_lease(farcast, word, victims):
    farcast.job_file(
        resources={"cpus": len(os.sched_getaffinity(0))},
        run=f"setsid bash -c 'exec -a {word} sleep 999' & kill -KILL {victims}; wait",
    )
    farcast("run", status=125)
    assert farcast.status()["state"] == "lost"
    assert processes(word) == []
    farcast("run", "--", "true")


@pytest.fixture
def small_memory(word):
    """A script that puts its shell into a control group with little memory."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    first = "memory" in groups
    group = Path(f"/sys/fs/cgroup/memory{groups['memory']}" if first else "/sys/fs/cgroup") / word
    require(os.access(group.parent, os.W_OK), "needs to make a control group")
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if first else "memory.max")).write_text(str(2**27))
        (group / ("memory.swappiness" if first else "memory.swap.max")).write_text("0")
        yield f"echo $$ > {group}/cgroup.procs"
    finally:
        eventually(lambda: subprocess.run(["rmdir", group], capture_output=True).returncode == 0)


def test_running_out_of_memory_is_named(farcast, small_memory, new_host):
    host = new_host(prepare=small_memory)
    done = farcast("run", "--on", f"ssh://{host.name}", "--", "python3", "-c", "x = b'x' * 2**30", status=137)
    assert "ran out of memory" in done.stderr


def test_a_full_disk_on_the_node_is_named_and_gets_over(farcast, new_host):
    host = new_host(prepare="mount -t tmpfs -o size=4m,mode=1777 small /tmp")
    farcast.add_target("small", type="ssh", hosts=[host.name], root="/tmp/farcast")
    big = farcast.write("big", os.urandom(2**23))
    assert "No space left" in farcast("run", "--on", "small", "--", "true", status=125).stderr
    big.unlink()
    done = farcast(
        "run", "--on", "small", "--", "bash", "-c", "echo 1 > $FARCAST_OUTPUT_DIR/a; yes | head -c 9M; exit 3", status=3
    )
    assert "dropped because the disk was full" in done.stderr
    assert farcast.outputs() == {"a": "1\n"}


def test_a_fetch_that_is_cut_carries_on(farcast, new_host):
    host = new_host()
    job = farcast.submit(
        "--on",
        f"ssh://{host.name}",
        "--",
        "bash",
        "-c",
        "cd $FARCAST_OUTPUT_DIR; head -c 24M /dev/urandom > big; md5sum big",
    )
    farcast.await_state(job, "succeeded")
    folder = farcast.project / "farcast-outputs" / job
    with host.slow_link():
        client = farcast.start("pull", job)
        eventually(lambda: staged_bytes(folder) > 2**20)
        client.kill()
        client.wait()
    assert not (folder / "big").exists()
    farcast("pull", job)
    assert os.listdir(folder) == ["big"]
    assert subprocess.check_output(["md5sum", "big"], cwd=folder, text=True) == farcast("logs", job).stdout


def test_twenty_commands_at_once_share_a_new_store(farcast):
    clients = [
        farcast.start("run", f"name=job{number}", "--", "bash", "-c", f"echo {number} | tee $FARCAST_OUTPUT_DIR/n")
        if number % 4
        else farcast.start("jobs", "--json")
        for number in range(24)
    ]
    for number, client in enumerate(clients):
        stdout, stderr = client.communicate()
        assert client.returncode == 0, stderr
        assert stdout == f"{number}\n" or not number % 4
    assert [(job["state"], job["outputs"]) for job in farcast.jobs()] == [("succeeded", "delivered")] * 18
    # A write-ahead log needs shared memory, which hosts with one home folder on NFS do not have.
    assert not list(farcast.home.glob("state.db-[ws]*"))


def test_a_runner_that_dies_before_the_nodes_meet_is_not_blamed_on_the_network():
    launch = Launch(
        job="j", attempt=1, target=Target("lab", "ssh"), cluster="c", priority=0, token="", seats=(Seat(host="a"),) * 2
    )
    ending = {"event": "ended", "exit_code": None, "message": "", "files": 0}
    reports = [NodeReport([ending | {"cause": cause, "node": n}]) for n, cause in enumerate(["lost", "infrastructure"])]
    assert assess(launch, reports).cause == "lost"
