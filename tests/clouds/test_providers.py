"""What every cloud has to do, from the command line to a real sshd."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess

import pytest

from driver import eventually
from lab.clouds import client

KEEPS = 'echo kept > "$FARCAST_OUTPUT_DIR/result"'


def needs(cloud, **more):
    """RunPod rents nothing without a GPU."""
    return {"clouds": [cloud.name], **({"gpus": 1} if cloud.name == "runpod" else {}), **more}


def idle(cloud):
    for machine in cloud.existing():
        eventually(machine.hurry_timer)


def test_a_job_fails_over_runs_delivers_and_leaves_nothing(farcast, cloud):
    nodes = 1 if cloud.name == "runpod" else 2
    cloud.full[cloud.places[0]], cloud.throttle = nodes - 1, 1
    farcast.write("input", "from the client")
    farcast.job_file(run=f"cat input; {KEEPS}", nodes=nodes, resources=needs(cloud), labels={"team": "vision"})
    done = farcast("run", "-y")
    assert done.stdout.count("from the client") == nodes
    assert "PER HOUR" in done.stderr
    assert farcast.outputs() == {"result": "kept\n"}
    assert list(dict.fromkeys(cloud.asked)) == list(cloud.places[:2])
    assert cloud.existing() == cloud.leftovers() == []
    assert ("`labels` has no effect" in done.stderr) == (cloud.name == "runpod")
    assert cloud.name == "runpod" or all("vision" in str(one.details) for one in cloud.machines.values())
    assert "from the client" in farcast("logs").stdout
    assert json.loads(farcast("clusters", "--json").stdout) == []
    (spend,) = json.loads(farcast("cost", "--by", "job", "--json").stdout)
    assert (spend["name"], spend["price_per_hour"]) == (farcast.status()["id"], 0)
    assert 0 < spend["dollars"] < 0.1


def test_a_cluster_is_reused_stopped_started_and_deleted(farcast, cloud):
    farcast.job_file(setup="echo built >> mark", run="cat mark", resources=needs(cloud))
    farcast("up", "-c", "dev", "-y")
    (config,) = (farcast.home / "ssh").glob("*.conf")
    (machine,) = cloud.existing()
    assert subprocess.check_output(["ssh", "-F", config, "dev", "hostname"], text=True) == f"{machine.name}\n"
    if cloud.name == "lambda":
        assert "cannot stop" in farcast("stop", "dev", status=2).stderr
    else:
        farcast("stop", "dev")
        assert cloud.states() == ["stopped"]
        assert "add `-y`" in farcast("start", "dev", status=2).stderr
        farcast("start", "dev", "-y")
    assert farcast("run", "-c", "dev").stdout == farcast("ssh", "dev", "--", "cat mark").stdout == "built\n"
    farcast("down", "dev", "-y")
    assert (len(cloud.machines), cloud.existing(), cloud.leftovers()) == (1, [], [])


def test_an_idle_machine_deletes_itself(farcast, cloud):
    cloud.set_up()
    farcast.job_file(run="true", resources=needs(cloud), idle_timeout=10)
    farcast("up", "-c", "dev", "-y")
    idle(cloud)
    eventually(lambda: not cloud.existing())
    assert [one["state"] for one in json.loads(farcast("clusters", "--json").stdout)] == ["gone"]
    assert cloud.leftovers() == []


def test_a_machine_with_outputs_is_never_deleted(farcast, cloud, signals):
    spot = cloud.name == "gcp"
    farcast.job_file(run=f"{signals.wait()}; {KEEPS}", resources=needs(cloud, spot=spot), idle_timeout=10)
    done = farcast("run", "-d", "-y")
    (machine,) = cloud.existing()
    idle(cloud)
    signals.send()
    if cloud.name == "lambda":
        assert "Send them to a bucket" in done.stderr
        farcast.await_state("last", "succeeded")
        assert cloud.states() == ["running"]
    else:
        eventually(lambda: cloud.states() == ["stopped"])
        machine.hurry_timer(600)
        assert "farcast wait" in farcast.status()["unreachable"]
    farcast("wait", "last")
    assert (farcast.outputs(), cloud.existing()) == ({"result": "kept\n"}, [])


def test_a_preempted_job_is_launched_again(farcast, cloud, signals):
    if cloud.name in ("lambda", "runpod"):
        said = farcast("plan", "--on", cloud.name, "resources.spot=true", "resources.gpus=1", status=2).stderr
        assert f"{cloud.name} sells no spot machines. Drop `resources.spot`" in said
        return
    script = f'{signals.note("$FARCAST_ATTEMPT")}; [ "$FARCAST_ATTEMPT" = 2 ] || sleep 600; {KEEPS}'
    farcast.job_file(run=script, resources=needs(cloud, spot=True))
    running = farcast.start("run", "-y")
    eventually(signals.notes)
    cloud.preempt(cloud.existing()[0])
    said = running.communicate()[1]
    assert (running.returncode, signals.notes()) == (0, ["1", "2"]), said
    assert (farcast.outputs(), cloud.existing(), cloud.asked) == ({"result": "kept\n"}, [], list(cloud.places[:2]))


def test_an_unwatched_spot_job_that_may_have_finished_is_not_run_again(farcast, new_cloud, signals):
    cloud = new_cloud("aws")
    farcast.job_file(run=f"{signals.note('ran')}; sleep 600", resources=needs(cloud, spot=True))
    farcast.submit("-y")
    eventually(signals.notes)
    cloud.preempt(cloud.existing()[0])
    with contextlib.closing(sqlite3.connect(farcast.home / "state.db")) as store, store:
        store.execute("UPDATE jobs SET last_contact = last_contact - 3600")
    assert "may have finished" in farcast("wait", "last", status=125).stderr
    assert (signals.notes(), cloud.existing()) == (["ran"], [])


def test_gc_finds_only_its_owners_machines_without_any_record(farcast, cloud):
    cloud.denied.clear()
    farcast.job_file(run="true", resources=needs(cloud, persistent_disk=10))
    farcast("up", "-c", "dev", "-y")
    shutil.rmtree(farcast.home)
    farcast("gc", "-y", "--force", "--disks", env={"FARCAST_OWNER": "someone else"})
    assert "`--force` deletes them" in farcast("gc", "-y").stderr
    assert cloud.states() == ["running"]
    farcast("gc", "-y", "--force")
    assert (cloud.existing(), cloud.leftovers(), len(cloud.disks)) == ([], [], 1)
    farcast("run", "-y", "-c", "dev")
    farcast("down", "-y", "dev")
    assert len(cloud.disks) == 1
    farcast("gc", "-y", "--disks")
    assert cloud.disks == {}


def test_machines_that_another_account_cannot_see_are_not_written_off(farcast, new_cloud):
    cloud = new_cloud("aws")
    farcast("up", "-c", "dev", "-y", "--on", "aws")
    with cloud.other_account():
        assert "was rented with account" in farcast("jobs").stderr
        assert "Switch back" in farcast("down", "dev", "-y", status=125).stderr
    farcast("down", "dev", "-y")
    assert cloud.existing() == []


def test_doctor_says_how_to_mend_credentials(farcast, cloud):
    farcast("doctor", cloud.name)
    cloud.authorised = False
    done = farcast("doctor", cloud.name, status=None)
    assert done.returncode
    assert any(word in done.stdout for word in ("export", "gcloud auth"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.thorough), "after"])
def test_a_client_killed_at_any_call_leaves_nothing_billing(farcast, cloud, moment):
    job = {"run": "true", "workdir": None, "idle_timeout": 10, "resources": needs(cloud)}
    for fatal in range(1, 100):
        victim = client.process(client.run, farcast, job, cloud.name)

        def kill(number, now, victim=victim, fatal=fatal):
            if (number, now) == (fatal, moment):
                os.kill(victim.pid, signal.SIGKILL)
                return True
            return False

        cloud.calls, cloud.on_call = [], kill
        victim.start()
        victim.join()
        calls, cloud.on_call = list(cloud.calls), lambda *_: None
        following = client.process(client.catch_up, farcast)
        following.start()
        following.join()
        assert (following.exitcode, cloud.existing(), cloud.leftovers()) == (0, [], []), calls
        if victim.exitcode != -signal.SIGKILL:
            break
    assert (victim.exitcode, len(calls)) == (0, fatal - 1)


def test_a_machine_whose_client_died_in_mid_launch_ends_itself(farcast, cloud):
    cloud.set_up()
    farcast.job_file(run="true", resources=needs(cloud), idle_timeout=5)
    with cloud.lock:
        running = farcast.start("run", "-y")
        cloud.on_call = lambda *_: running.kill() if cloud.machines else None
    assert running.wait() == -signal.SIGKILL
    idle(cloud)
    eventually(lambda: not cloud.existing())
