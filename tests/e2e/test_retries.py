"""Attempts that take a new launch, because a node or its runner is gone."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from driver import eventually
from farcast import Client
from farcast.lifecycle import reconcile
from farcast.model.launch import NodeReport

DIES_ONCE = "[ $FARCAST_ATTEMPT = 2 ] || kill -KILL $PPID; echo ${#KEY}"


def test_a_retry_replaces_a_node_that_vanished_and_the_other_keeps_its_rank(farcast, own_pool, new_host):
    spare = new_host()  # It is first in the pool, so that the pool's order alone would make it node 0.
    farcast.add_target("pool", type="ssh", hosts=[host.name for host in (spare, *own_pool)], peer_timeout=3)
    script = "hostname >> $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK; echo up; (( FARCAST_ATTEMPT > 1 )) || sleep 999"
    farcast.job_file(nodes=2, retry={"attempts": 2, "when": ["node_failure"]}, run=script)
    spare.stop_sshd()
    client = farcast.start("run", "--on", "pool")
    assert sorted([client.stdout.readline(), client.stdout.readline()]) == ["[0] up\n", "[1] up\n"]
    spare.start_sshd()
    own_pool[1].power_off()
    assert client.wait() == 0, client.stderr.read()
    assert farcast.status()["attempts"] == 2
    outputs = farcast.outputs()
    assert (outputs["0"].split(), outputs["1"].split()) == ([own_pool[0].name] * 2, [spare.name])


def test_a_node_that_comes_back_gives_the_outputs_of_the_attempt_that_it_lost(farcast, own_pool, new_host, signals):
    pool = [*own_pool, new_host()]
    farcast.add_target("pool", type="ssh", hosts=[host.name for host in pool], peer_timeout=3)
    script = f"mkdir -p out; touch out/$FARCAST_ATTEMPT-$(hostname); {signals.note('$(hostname)')}; {signals.wait()}"
    farcast.job_file(nodes=2, retry={"attempts": 2, "when": ["node_failure"]}, outputs={"out": "results"}, run=script)
    job = farcast.submit("--on", "pool")
    eventually(lambda: len(signals.notes()) == 2)
    lost = next(host for host in reversed(pool) if host.name in signals.notes())
    lost.power_off()
    eventually(lambda: farcast.status()["attempts"] == 2 and len(signals.notes()) == 4)
    signals.send()
    eventually(lambda: farcast.status()["state"] == "succeeded")
    lost.boot()
    farcast("pull", job)
    assert (farcast.project / f"results/1-{lost.name}").exists()


def test_a_failure_is_retried_though_a_node_goes_while_the_job_stops(farcast, ssh_target, signals):
    script = f"""
    [ $FARCAST_ATTEMPT = 1 ] || exit 0
    if [ $FARCAST_NODE_RANK = 0 ]; then {signals.wait()}; exit 7; fi
    trap 'kill -KILL $PPID' TERM; touch {signals.folder}/go; while :; do sleep 0.1 || :; done
    """
    farcast.job_file(nodes=2, retry={"attempts": 2, "when": ["failure"]}, run=script)
    farcast("run", "--on", "lab")
    assert farcast.status()["attempts"] == 2


def test_a_trial_keeps_its_count_of_attempts_when_its_worker_moves(farcast, new_cloud, signals):
    cloud = new_cloud("gcp")
    script = f"{signals.note('$FARCAST_ATTEMPT')}; case $FARCAST_ATTEMPT in 1) exit 7;; 2) kill -KILL $PPID;; esac"
    farcast.job_file(retry=3, grace=0, run=script)
    farcast("sweep", "env.N=range(1)", "--on", "gcp", "-y")
    assert (signals.notes(), len(cloud.machines)) == (["1", "2", "3"], 2)


def test_a_worker_whose_runner_is_killed_repeats_no_other_workers_trial(farcast, ssh_target, signals):
    script = f"""
    {signals.note("$N $FARCAST_ATTEMPT $(hostname)")}
    [ $N$FARCAST_ATTEMPT != 01 ] || kill -KILL $PPID
    """
    farcast.job_file(retry=2, grace=0, run=script)
    farcast("sweep", "env.N=range(4)", "--on", "lab", "--parallel", 2)
    runs = sorted(note.split() for note in signals.notes())
    assert [run[:2] for run in runs] == [["0", "1"], ["0", "2"], ["1", "1"], ["2", "1"], ["3", "1"]]
    assert runs[0][2] == runs[1][2]


@pytest.mark.thorough
def test_a_retry_does_not_delete_a_rented_node_that_is_only_restarting(farcast, new_cloud, signals):
    cloud = new_cloud("lambda")
    script = "touch $FARCAST_OUTPUT_DIR/$FARCAST_ATTEMPT-$FARCAST_NODE_RANK; "
    farcast.job_file(nodes=2, retry=2, grace=0, run=f"{script}{signals.note('up')}; {signals.wait()}")
    job = farcast.submit("--on", "lambda", "-y")
    eventually(lambda: len(signals.notes()) == 2)
    (machine := cloud.existing()[1]).shut_down()
    farcast.await_reason(job, "waiting for the results on node 1")
    machine.switch_on()
    signals.send()
    farcast("wait", job)
    assert {Path(name).name for name in farcast.outputs()} == {"1-0", "1-1", "2-0", "2-1"}


def test_a_retry_has_the_secrets_that_the_command_was_given(farcast):
    farcast.job_file(retry=2, run=DIES_ONCE)
    assert farcast("run", "secrets.KEY=123456789").stdout.splitlines()[-1] == "9"


def test_a_retry_waits_for_a_command_that_has_its_secret(farcast):
    farcast.job_file(secrets=["KEY"], retry=2, run=DIES_ONCE)
    farcast("run", "-d", env={"KEY": "123456789"})
    assert farcast.await_reason("last", "needs the secret KEY")["state"] == "queued"
    assert "needs the secret KEY" in farcast("wait", "last", status=2).stderr
    farcast("wait", "last", env={"KEY": "123456789"})
    assert farcast.status()["attempts"] == 2


def test_attempts_go_on_counting_after_a_preemption_and_late_news_of_it_changes_nothing(farcast, new_cloud, signals):
    cloud = new_cloud("gcp")
    script = f"{signals.note('$FARCAST_ATTEMPT')}; [ $FARCAST_ATTEMPT != 1 ] || exit 7; {signals.wait()}"
    farcast.job_file(resources={"spot": True}, retry={"attempts": 3, "when": ["failure", "preemption"]}, run=script)
    job = farcast.submit("-y", "--on", "gcp")
    eventually(lambda: len(signals.notes()) == farcast.status()["attempts"] == 2)
    cloud.preempt(cloud.existing()[0])
    eventually(lambda: farcast.status() and len(signals.notes()) == 3)
    with Client(farcast.home) as client:
        context = client.find(job)._context
        reconcile.advance(context, context.jobs.launches(job)[0], [NodeReport()])
        assert context.jobs.is_open(job)
        assert not context.jobs.launches(job)[-1].released
    signals.send()
    farcast("wait", job)
    assert (signals.notes(), cloud.existing()) == (["1", "2", "3"], [])


def test_a_job_that_is_cancelled_while_its_retry_rents_leaves_no_machine(farcast, new_cloud, signals):
    cloud = new_cloud("gcp")
    farcast.job_file(resources={"spot": True}, run=f"{signals.note('ran')}; sleep 600")
    job = farcast.submit("-y", "--on", "gcp")
    eventually(signals.notes)
    cloud.programs = {"nvidia-smi": f"#!/bin/sh\n{signals.note('probed', 'new')}; {signals.wait()}\n"}
    cloud.preempt(cloud.existing()[0])
    waiting = farcast.start("wait", job)
    eventually(lambda: signals.notes("new"))
    farcast("cancel", job)
    signals.send()
    waiting.wait()
    assert farcast.status()["state"] not in ("queued", "starting", "running")
    assert (signals.notes(), len(cloud.machines), cloud.existing()) == (["ran"], 2, [])


@pytest.mark.parametrize("nodes", [2, pytest.param(3, marks=pytest.mark.thorough)])
def test_a_retry_never_deletes_a_machine_that_has_stopped_with_a_checkpoint(farcast, new_cloud, signals, nodes):
    cloud = new_cloud("gcp")
    script = f"touch $FARCAST_OUTPUT_DIR/$FARCAST_ATTEMPT-$FARCAST_NODE_RANK; {signals.note('up')}; {signals.wait()}"
    farcast.job_file(nodes=nodes, resources={"spot": True}, retry=2, idle_timeout=20, grace=0, run=script)
    job = farcast.submit("-y", "--on", "gcp")
    eventually(lambda: len(signals.notes()) == nodes)
    first, second, *_ = cloud.existing()
    second.run("pkill -KILL farcast-runner", user="root")  # So that the others need not wait to find it gone.
    cloud.preempt(second)
    signals.send()
    eventually(first.hurry_timer)
    eventually(lambda: first.state == "stopped")
    first.hurry_timer(600)
    farcast.jobs()
    with contextlib.closing(sqlite3.connect(farcast.home / "state.db")) as store, store:
        store.execute("UPDATE jobs SET facts = json_set(facts, '$.noticed', json('[-1000, -1000]'))")
    farcast.jobs()
    farcast("wait", job)
    assert "1-0" in {Path(name).name for name in farcast.outputs()}
    assert (farcast.status()["attempts"], cloud.existing()) == (2, [])


def test_a_new_launch_starts_with_the_earlier_ones_files_in_place_of_those_submitted(farcast):
    farcast.write("state/step", "submitted\n")
    script = "[ $FARCAST_ATTEMPT = 2 ] || { echo 1 > model.pt; echo 2 > state/step; kill -KILL $PPID; sleep 600; }"
    farcast.job_file(retry=2, outputs={"model.pt": "got", "state": "got"}, run=f"{script}; cat model.pt state/step")
    assert farcast("run").stdout == "1\n2\n"


def test_a_job_that_is_cancelled_between_two_attempts_ends_as_cancelled(farcast, ssh_target, signals):
    farcast.job_file(retry={"attempts": 2, "delay": 600}, run=f"{signals.note('ran')}; {DIES_ONCE}")
    job = farcast.submit("--on", ssh_target)
    assert farcast.await_reason(job, "retrying after")["state"] == "queued"
    farcast("cancel", job)
    farcast("wait", job, status=130)
    assert (farcast.status(job)["state"], farcast.status(job)["attempts"], signals.notes()) == ("cancelled", 1, ["ran"])
