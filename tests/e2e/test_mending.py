"""Nodes that are purged, turn read-only, are renamed, lack something, or are shared by several clients."""

import os
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from driver import Farcast, eventually, files_in, processes
from farcast.transport.ssh import SshRoute
from lab import LAB, gpus, hosts
from lab.disks import Disk

PURGES = {
    "a file of the runner": "runners/*/farcast/runner/storage/sync.py",
    "the packs": "objects/packs/*.pack",
    "the manifests": "objects/manifests/*",
    "the ledgers": "workspaces/*/*/*/ledger",
    "what setup made, and the note of it": "workspaces/*/*/*/**/*made",
    "every file": "[!j]*/**/*",
}


def purge(root, pattern):
    """As a site does it: files go, and folders stay."""
    found = [path for path in root.glob(pattern) if path.is_file()]
    assert found, pattern
    for path in found:
        path.unlink()


@pytest.fixture
def other(farcast, tmp_path):
    """A second client, with a home of its own."""
    (tmp_path / "other").mkdir()
    yield (client := Farcast(tmp_path / "other"))
    client.clean_up()


@pytest.fixture
def box(new_host, farcast):
    """A host with one GPU, as the target `box`."""
    host = new_host()
    host.install("nvidia-smi", gpus.nvidia_smi(gpus.A100))
    farcast.add_target("box", type="ssh", hosts=[host.name], root="~/farcast")
    return host


def test_whatever_is_purged_is_sent_again(farcast):
    farcast.job_file(setup="echo built > made", run="cat made kept *.txt")
    farcast.write("kept", "kept\n")
    old = farcast.write("first.txt")
    farcast("run")
    for number, (what, pattern) in enumerate(PURGES.items()):
        purge(farcast.home / "node", "workspaces/*/*/*/work/kept")
        purge(farcast.home / "node", pattern)
        old.unlink()
        old = farcast.write(f"{number}.txt", f"{what}\n")
        done = farcast("run")
        assert (done.stdout, "sends it again" in done.stderr) == (f"built\nkept\n{what}\n", False)


def test_a_purge_under_a_running_and_a_queued_job_loses_neither_lease_nor_files(farcast, box, signals):
    farcast.write("code", "first")
    keys = ("--on", "box", "resources.gpus=1")
    running = farcast.submit(*keys, "--", "bash", "-c", f"echo up; {signals.wait()}; cat code")
    farcast.await_log(running, "up")
    farcast.write("code", "second")
    queued = farcast.submit(*keys, "--", "cat", "code")
    for pattern in ("objects/**/*", "hosts/**/*", "runners/**/*", "workspaces/*/*/*/lock", "workspaces/*/*/*/owner"):
        purge(box.home / "farcast", pattern)
    farcast.write("code", "third")
    assert farcast("run", "--on", "box", "--", "cat", "code").stdout == "third"
    assert "waiting for 1 GPU" in farcast.status(queued)["reason"]
    signals.send()
    farcast("wait", running, queued)
    assert [farcast("logs", job).stdout for job in (running, queued)] == ["up\nfirst", "second"]


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_a_job_whose_root_is_deleted_stops_before_its_retry_starts(farcast, kind, request, word):
    target = request.getfixturevalue(f"{kind}_target")
    first = f"trap '' TERM; flock -n ~/{word} sh -c 'echo up; while :; do sleep 0.1; done; : {word}-loop'"
    farcast.job_file(retry=2, run=f"if [ $FARCAST_ATTEMPT = 1 ]; then {first}; else flock -n ~/{word} echo alone; fi")
    job = farcast.submit("--on", target)
    farcast.await_log(job, "up")
    name = farcast.targets[target]["root"].removeprefix("~/")
    for root in LAB.glob(f"{'hosts' if kind == 'ssh' else 'sites'}/*/home/{name}"):
        shutil.rmtree(root)
    if kind == "slurm":  # The login node cannot end them, so that takes the runner's next look.
        eventually(lambda: not processes(f"{word}-loop"))
    farcast("wait", job)
    assert farcast("logs", job).stdout.endswith("alone\n")
    if kind == "slurm":
        eventually(lambda: not request.getfixturevalue("slurm").queue())


def test_a_renamed_host_keeps_its_leases_and_workspaces(farcast, box):
    keys = ("--on", "box", "resources.gpus=1")
    holder = farcast.submit(*keys, "--", "sh", "-c", "echo state > notes; echo up; sleep 600")
    farcast.await_log(holder, "up")
    box.run("hostname renamed", user="root")
    waiter = farcast.submit(*keys, "--", "cat", "notes")
    farcast.await_reason(waiter, "waiting for 1 GPU")
    farcast("cancel", holder)
    farcast("wait", waiter)
    assert farcast("logs", waiter).stdout == "state\n"


def test_results_on_a_read_only_disk_arrive_and_new_jobs_are_told_why_not(farcast, new_host, word):
    disk = Disk(LAB / "disks" / word, hosts.UID)
    host = new_host(home=disk.path)
    target, save = f"ssh://{host.name}", "echo weights > $FARCAST_OUTPUT_DIR/model; echo saved"
    ended, cut = (farcast.submit("--on", target, "--", "sh", "-c", save + rest) for rest in ("", "; sleep 600"))
    for job, text in (ended, '"ended"'), (cut, "saved"):
        eventually(
            lambda job=job, text=text: host.run(f"grep -ls '{text}' .farcast/node/jobs/{job}*/journal", check=False)
        )
    host.shut_down()
    shutil.rmtree(disk.path / ".farcast/node/runners")
    eventually(disk.protect)
    host.boot()
    farcast("wait", ended)
    assert "its disk is read-only" in farcast("wait", cut, status=None).stderr
    assert [farcast.outputs(job) for job in (ended, cut)] == [{"model": "weights\n"}] * 2
    for command in ("run", "--on", target, "--", "true"), ("doctor", target):
        done = farcast(*command, status=None)
        assert done.returncode
        assert "Read-only file system" in " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        ("import fcntl\ndef refuse(*_): raise OSError(38, 'Function not implemented')\nfcntl.flock = refuse", "flock"),
        ("sys.modules['zlib'] = None", "`zlib`"),
    ],
    ids=["flock", "zlib"],
)
def test_run_and_doctor_name_what_a_node_lacks(farcast, ssh_target, word, patch, named):
    python = LAB / f"python-{word}"
    python.write_text(f"#!/usr/bin/python3 -IS\nimport sys\n{patch}\nexec(sys.argv[3])\n")
    python.chmod(0o755)
    farcast.add_target("lab", **farcast.targets[ssh_target] | {"python": str(python)})
    for command in ("run", "--on", "lab", "--", "true"), ("doctor", "lab"):
        done = farcast(*command, status=None)
        assert done.returncode
        assert named in done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_down_and_gc_leave_another_clients_cluster_of_the_same_name(farcast, other, kind, request):
    target = request.getfixturevalue(f"{kind}_target")
    settings = farcast.targets[target] | ({"hosts": farcast.targets[target]["hosts"][:1]} if kind == "ssh" else {})
    places = []
    for client in farcast, other:
        client.add_target(target, **settings)
        client.job_file(project="same", run=f"echo {client.home} > notes; pwd")
        places.append(client("run", "--on", target, "-c", "dev").stdout.strip())
    other("down", "-y", "dev")
    other("gc", "--older-than", "0s", "-y")
    if kind == "slurm":  # The other's allocation may make its folder again as it ends.
        request.getfixturevalue("slurm").run(f"mkdir -p {settings['root']}/allocations/dev/2")
    done = farcast("run", "-c", "dev", "--", "sh", "-c", f"cat notes; [ ! -e {places[1]} ]")
    assert done.stdout == f"{farcast.home}\n"
    if kind == "slurm":
        eventually(lambda: len(request.getfixturevalue("slurm").queue()) == 1)
    farcast("down", "-y", "dev")


def test_channels_beyond_a_connections_room_share_a_second_login(box):
    route = SshRoute(box.name, "~/farcast")
    with ThreadPoolExecutor(16) as pool:
        channels = list(pool.map(lambda _: route.open("print(1, flush=True); input()", may_prompt=False), range(16)))
    assert [os.read(channel.incoming, 1) for channel in channels] == [b"1"] * 16
    for channel in channels:
        channel.close()
    assert box.logins() == 2


def test_this_machine_plays_a_limited_number_of_nodes(farcast):
    assert "at most 64" in farcast("run", "--on", "local", "nodes=1000000", "--", "true", status=2).stderr
    assert farcast.jobs() == []


def test_an_input_outside_the_workspace_is_still_farcasts_after_its_ledger_is_purged(farcast, tmp_path):
    target = tmp_path / "placed"
    farcast.job_file(inputs={str(target): "../given"}, run=f"cat {target}/a")
    for text in "old", "new":
        farcast.write("../given/a", text)
        assert farcast("run").stdout == text
        purge(farcast.home / "node", "placed/**/*")
    (target / "a").write_text("the user's edit")
    assert "which Farcast did not put there" in " ".join(farcast("run", status=None).stderr.split())


def test_a_sweep_whose_trial_queue_is_deleted_runs_each_trial_once(farcast, tmp_path):
    farcast.job_file(run=f"echo $N >> {tmp_path}/ran; [ $N != 2 ] || rm -r {farcast.home}/node/sweeps")
    farcast("sweep", "env.N=1,2,3,4", "--parallel", "1")
    assert (tmp_path / "ran").read_text().split() == ["1", "2", "3", "4"]


def test_a_held_allocation_that_is_purged_finishes_its_job_and_is_replaced(farcast, slurm, signals):
    script = f"echo up; {signals.wait()}; sleep 2"  # The batch script looks at its job twice a second.
    job = farcast.submit("--on", "hpc", "-c", "dev", "--", "bash", "-c", script)
    farcast.await_log(job, "up")
    purge(slurm.home / farcast.targets["hpc"]["root"].removeprefix("~/"), "allocations/**/*")
    assert farcast.status(job)["state"] == "running"
    signals.send()
    farcast("wait", job)
    assert farcast("run", "-c", "dev", "--", "echo", "again").stdout == "again\n"
    farcast("down", "-y", "dev")
    eventually(lambda: not slurm.queue())


def test_a_queued_batch_job_survives_a_purge_of_its_runner_and_its_files(farcast, pbs):
    farcast.write("code", "submitted")
    pbs.scheduling = False
    job = farcast.submit("--on", "hpc", "nodes=2", "--", "cat", "code")
    purge(pbs.home / farcast.targets["hpc"]["root"].removeprefix("~/"), "[or]*/**/*")
    farcast.write("code", "edited")
    pbs.schedule()
    eventually(lambda: any('"started"' in path.read_text() for path in pbs.home.glob(f"*/jobs/{job}-1-1/events.jsonl")))
    farcast("wait", job)
    assert farcast("logs", job).stdout.count("submitted") == 2


@pytest.mark.parametrize("lost", ["its owner", "its workspace", "its workspace, and an earlier one is free"])
def test_a_requeued_job_finds_its_code_and_delivers_its_outputs_whatever_its_workspace_has_lost(
    farcast, pbs, word, lost
):
    root = pbs.home / farcast.targets["hpc"]["root"].removeprefix("~/")
    farcast.write("code", "code")
    if is_second := lost.endswith("free"):
        farcast.await_log(other := farcast.submit("--on", "hpc", "--", "sh", "-c", "echo up; sleep 999"), "up")
    script = f"mkdir -p out ~/{word}; cp code out/$FARCAST_ATTEMPT; touch ~/{word}/$FARCAST_ATTEMPT"
    farcast.job_file(
        nodes=1 if is_second else 2,
        run_on="first",
        retry=2,
        outputs={"out": "./results", f"~/{word}": "./outside"},
        run=f"{script}; echo ready; [ $FARCAST_ATTEMPT = 2 ] || sleep 999",
    )
    farcast.await_log(job := farcast.submit("--on", "hpc"), "ready")
    pbs.scheduling = False
    pbs.end(pbs.jobs[-1], rerun=True)
    eventually(lambda: pbs.jobs[-1].state == "Q")
    if is_second:
        farcast("cancel", other)
    (slot,) = root.glob(f"workspaces/*/*/all-nodes-{int(is_second)}")
    if lost == "its owner":
        (slot / "owner").unlink()
        events = root / f"jobs/{job}-1-1/events.jsonl"  # The second node is the last to have started there.
        events.write_text(re.sub(r'(?<="started", "time": )1', "2", events.read_text()))
    else:
        shutil.rmtree(slot)
    pbs.scheduling = True
    pbs.schedule()
    farcast("wait", job)
    assert files_in(farcast.project / "results") == dict.fromkeys("12" if lost == "its owner" else "2", "code")
    assert files_in(farcast.project / "outside") == {"1": "", "2": ""}


def test_a_runner_that_is_purged_during_a_submission_is_sent_again_and_makes_no_partial_spare(farcast, slurm, signals):
    """The client asks git for its files while the agent is starting, and submits only after git's answer."""
    root = slurm.home / farcast.targets["hpc"]["root"].removeprefix("~/")
    purge = f"until [ -e {root}/objects/lock ]; do sleep 0.05; done; rm {root}/runners/*/farcast/runner/batch/head.py"
    farcast.install("git", f'#!/bin/sh\n! mkdir {signals.folder}/once || {{ {purge}; }}\nexec /usr/bin/git "$@"\n')
    farcast.job_file(run="echo ran")
    assert farcast("run", "--on", "hpc").stdout == "ran\n"
    (spare,) = root.glob("runners/*/runner.zip")
    assert "farcast/runner/batch/head.py" in zipfile.ZipFile(spare).namelist()


def test_a_batch_job_starts_although_a_purge_takes_the_runner_just_after_it_was_counted(farcast, slurm):
    """Dangling links are counted like files, and cannot be imported."""
    sources = "$SLURM_SUBMIT_DIR/../../../runners/*/farcast/runner/{job,protocol,launchers}/*.py"
    purge = f'for file in {sources}; do [ -f "$file" ] || exit; ln -sf /gone "$file"; done'
    farcast.job_file(
        nodes=2, run_on="first", slurm={"prologue": purge}, run="ssh ${FARCAST_NODE_IPS##*$'\\n'} echo ran"
    )
    assert farcast("run", "--on", "hpc").stdout == "[0] ran\n"
