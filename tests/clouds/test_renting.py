"""Consent, failover between clouds, budgets, and the parts of renting that are the same at every cloud."""

import contextlib
import json
import subprocess
import sys
import urllib.request

import pytest

from driver import eventually
from farcast.fleet.renting import SharedConsent
from farcast.model.clouds import Offer, Plan
from farcast.model.errors import UnreachableError
from farcast.providers.watchdog import decide
from farcast.store.store import Store
from lab import gpus


def test_nothing_is_rented_without_consent_or_for_a_job_that_fits_here(farcast, new_cloud):
    cloud = new_cloud("lambda")
    farcast.job_file(run="echo hello")
    assert farcast("run", "-y").stdout == "hello\n"
    assert not (farcast.home / "catalog").exists()
    assert "add `-y`" in farcast("run", "resources.gpus=A100", status=2).stderr
    terminal = farcast.terminal("run", "--on", "lambda")
    terminal.expect(r"for \$0.20 an hour")
    terminal.sendline("n")
    terminal.read()
    farcast("run", "-y", "--on", "lambda", "secrets=[ABSENT]", status=2)
    assert (set(cloud.calls), farcast.jobs()[1:]) == ({"GET /api/v1/instance-types"}, [])


def test_a_job_that_fits_no_own_target_gets_the_cheapest_gpu(farcast, new_cloud):
    cheap, _ = new_cloud("lambda"), new_cloud("gcp")
    cheap.programs = {"nvidia-smi": gpus.nvidia_smi(gpus.A100)}
    farcast.job_file(run="echo $FARCAST_GPUS_PER_NODE", teardown="echo bye ${#KEY}", resources={"gpus": "A100"})
    assert farcast("run", "-y", "secrets.KEY=123456789").stdout == "1\nbye 9\n"
    assert (len(cheap.machines), cheap.existing()) == (1, [])


def test_a_machine_that_cannot_run_the_job_is_deleted_at_once(farcast, new_cloud):
    cloud = new_cloud("lambda")
    assert "no GPU" in farcast("run", "-y", "resources.gpus=A100", "--", "true", status=2).stderr
    assert (len(cloud.machines), cloud.existing()) == (1, [])


def test_failover_skips_what_an_error_rules_out_and_crosses_clouds(farcast, new_cloud):
    first, second = new_cloud("gcp"), new_cloud("lambda")
    first.no_quota, first.full = {"us-central1"}, {"europe-west4-a": 0}
    second.sold_out = {"us-east-1"}
    farcast("run", "-y", "--on", "cloud", "resources.regions=[us,eu]", "--", "true")
    assert (first.asked, second.asked) == (["us-central1-a", "europe-west4-a"], ["us-west-1"])
    assert farcast.status()["target"] == "lambda"


def test_a_price_above_the_confirmed_one_is_not_paid(farcast, new_cloud):
    cloud = new_cloud("lambda")
    cloud.on_call = lambda _, moment: cloud.cents.update(cpu_4x_general=90) if moment == "after" else None
    assert "more than was confirmed" in farcast("run", "-y", "--on", "lambda", "--", "true", status=125).stderr
    assert cloud.asked == []


def cost_of(seconds):
    """On Lambda's cheapest machine. A job gets ten seconds fewer than it could pay for."""
    return round(0.2 / 3600 * seconds, 6)


def test_max_cost_ends_a_job(farcast, new_cloud):
    new_cloud("lambda")
    farcast("up", "-y", "--on", "lambda", "-c", "dev")  # So that however slowly it boots, the job does not pay for it.
    done = farcast("run", "-c", "dev", f"max_cost={cost_of(18):f}", "grace=0", "--", "sleep", "600", status=124)
    assert "`max_cost` leaves it" in done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("attempt", ["sleep 600", "sleep 1; false"])
def test_max_cost_covers_the_boot_and_every_attempt(farcast, new_cloud, attempt):
    cloud = new_cloud("lambda")
    farcast.job_file(run=attempt, max_cost=cost_of(45), grace=0, retry=1000, idle_timeout=5)
    farcast("run", "-y", "--on", "lambda", status=124 if "600" in attempt else 130)
    assert cloud.existing() == []


def test_the_timer_never_deletes_outputs_and_keeps_a_log_only_by_stopping():
    orders = {"on_idle": "down", "stop": None}
    assert [decide(orders, jobs) for jobs in ([], ["log"], ["nothing", "outputs"])] == ["delete", "delete", None]
    assert decide(orders | {"stop": {"command": []}}, ["log"]) == "stop"


def test_a_machine_that_cannot_stop_says_that_its_outputs_wait(farcast, new_cloud, inbox, signals):
    cloud = new_cloud("lambda")
    inbox.subscribe(after=1, when=["paused"])
    farcast.submit("-y", "--on", "lambda", "--", "sh", "-c", f"{signals.wait()}; date > $FARCAST_OUTPUT_DIR/result")
    signals.send()
    sender, subject = eventually(inbox.subjects)[0]
    assert (sender, "paused" in subject, cloud.states()) == (cloud.existing()[0].address, True, ["running"])


@pytest.mark.thorough
def test_a_cluster_that_lost_one_spot_node_gets_all_new_ones(farcast, new_cloud, signals):
    cloud = new_cloud("gcp")
    script = f'{signals.note("$FARCAST_ATTEMPT")}; [ "$FARCAST_ATTEMPT" = 2 ] || sleep 600'
    farcast.job_file(run=script, nodes=2, grace=0, resources={"spot": True})
    farcast.submit("-y", "--on", "gcp", "-c", "dev")
    eventually(lambda: len(signals.notes()) == 2)
    cloud.preempt(cloud.existing()[1])
    farcast("wait", "last")
    assert signals.notes() == ["1", "1", "2", "2"]
    assert [machine.state for machine in cloud.machines.values()] == ["deleted", "deleted", "running", "running"]


def test_the_next_command_restores_a_preempted_job_from_its_checkpoint(farcast, bucket, with_rclone, new_cloud):
    cloud = new_cloud("gcp")
    cloud.programs = {"rclone": f'#!/bin/sh\nexec {with_rclone}/rclone "$@"\n'}
    farcast.env |= bucket.variables() | {"FARCAST_CLOUDS": "gcp"}
    script = "mkdir -p saved; [ -e saved/step ] || { echo 41 > saved/step; sleep 600; }; cat saved/step"
    outputs = {"saved": {"to": bucket.url, "every": 1, "restore": True}}
    farcast.job_file(run=script, outputs=outputs, resources={"spot": True})
    farcast.submit("-y", "--on", "gcp")
    eventually(bucket.files)
    cloud.preempt(cloud.existing()[0])
    assert farcast.jobs()[0]["attempts"] == 2
    farcast("wait", "last")
    assert (farcast("logs").stdout, cloud.existing()) == ("41\n", [])


@pytest.mark.thorough
def test_a_job_waits_for_capacity(farcast, new_cloud):
    cloud = new_cloud("lambda")
    cloud.sold_out = set(cloud.places)
    cloud.on_call = lambda number, moment: cloud.sold_out.clear() if (number, moment) == (2, "after") else None
    done = farcast("run", "-y", "--on", "lambda", "retry.wait_for_capacity=20", "--", "echo", "ran")
    assert (done.stdout, "Asking again" in done.stderr) == ("ran\n", True)


def test_a_step_that_waits_for_capacity_holds_no_command_up(farcast, new_cloud):
    cloud = new_cloud("lambda")
    cloud.sold_out = set(cloud.places)
    farcast.job_file(target="lambda", retry={"wait_for_capacity": "1h"}, steps={"fit": "echo ran"})
    pipeline = farcast.submit("-y")
    calls = len(cloud.calls)
    (step,) = farcast.trials(pipeline)
    assert (step["state"], step["reason"].startswith("waiting for capacity"), len(cloud.calls)) == (
        "queued",
        True,
        calls,
    )

    cloud.sold_out.clear()
    with contextlib.closing(Store(str(farcast.home)).database) as database:  # A minute passes.
        database.query("UPDATE groups SET progress = json_set(CAST(progress AS TEXT), '$.capacity.fit.due', 0)")
    farcast("wait", pipeline)
    assert (farcast("logs", pipeline).stdout, cloud.existing()) == ("[fit] ran\n", [])


@pytest.mark.parametrize("kind", ["pipeline", "suite"])
def test_planned_work_asks_once_more_at_the_end_of_its_wait_and_then_fails(farcast, new_cloud, kind):
    cloud = new_cloud("lambda")
    cloud.sold_out = set(cloud.places)
    job = {"name": "fit", "run": "true", "target": "lambda", "retry": {"wait_for_capacity": 2}}
    farcast.write("work.json", json.dumps([job] if kind == "suite" else {"steps": {job.pop("name"): job}}))
    said = farcast(
        "suite" if kind == "suite" else "run", "work.json", "-y", status=2 if kind == "suite" else 125
    ).stderr
    (trial,) = farcast.trials("last")
    assert (trial["state"], "no machine was to be had" in trial["reason"]) == ("failed", True)
    assert (said.count("PER HOUR"), cloud.calls.count("GET /api/v1/instance-types") > 1) == (1, True)


def test_python_rents_only_with_yes(farcast, new_cloud):
    cloud = new_cloud("lambda")
    program = "import farcast; print(farcast.run({'run': 'true'}, on='lambda'%s).wait().state)"
    options = {"env": farcast.env, "cwd": farcast.project, "capture_output": True, "text": True}
    assert "Pass `yes=True`" in subprocess.run([sys.executable, "-c", program % ""], **options).stderr
    assert cloud.calls == ["GET /api/v1/instance-types"]
    assert subprocess.run([sys.executable, "-c", program % ", yes=True"], **options).stdout == "succeeded\n"
    farcast("rerun", "last", status=2)
    farcast("rerun", "last", "-y")
    assert (len(cloud.machines), cloud.existing()) == (2, [])


def test_a_tpu_is_rented_and_ends_itself(farcast, new_cloud):
    cloud = new_cloud("gcp").set_up()
    farcast("run", "-y", "-c", "tpu", "resources.gpus=v6e-8", "idle_timeout=10", "--", "true")
    (tpu,) = cloud.machines.values()
    assert (tpu.details["acceleratorType"], tpu.details["runtimeVersion"]) == ("v6e-8", "v2-alpha-tpuv6e")
    eventually(tpu.hurry_timer)
    eventually(lambda: not cloud.existing())


def test_a_rented_machine_has_its_port_and_terminal_reached(farcast, new_cloud):
    cloud = new_cloud("lambda")
    farcast.job_file(ports=["0:8000"], run="read -r word; echo $word > said; python3 -m http.server -b 127.0.0.1")
    terminal = farcast.terminal("run", "-i", "-y", "--on", "lambda")
    terminal.expect(r"(http://127.0.0.1:\d+/)")
    link = terminal.match[1]
    terminal.sendline("hello")
    terminal.expect("Serving HTTP")
    assert urllib.request.urlopen(f"{link}said").read() == b"hello\n"
    terminal.sendintr()
    terminal.read()
    assert (terminal.wait(), cloud.existing()) == (0, [])


def test_only_the_pinned_host_key_is_accepted(farcast, new_cloud):
    cloud = new_cloud("lambda")
    farcast("up", "-y", "-c", "dev", "--on", "lambda")
    (machine,) = cloud.existing()
    key = "/etc/ssh/ssh_host_ed25519_key"
    machine.run(f"rm {key}*; ssh-keygen -q -t ed25519 -N '' -f {key}", user="root")
    machine.drop_connections()
    assert "host key has changed" in farcast("ssh", "dev", "--", "true", status=125).stderr


def test_gc_needs_no_force_when_only_the_database_is_gone(farcast, new_cloud):
    cloud = new_cloud("lambda")
    farcast("up", "-y", "-c", "dev", "--on", "lambda")
    assert json.loads(farcast("cost", "--json").stdout)[0]["price_per_hour"] == 0.2
    (farcast.home / "state.db").unlink()
    farcast("gc", "-y")
    assert cloud.existing() == []


def test_a_machine_that_is_taken_away_before_its_first_login_is_replaced(farcast, new_cloud):
    cloud = new_cloud("lambda")

    def take_away(number, moment):
        machines = list(cloud.machines.values())
        if moment == "after" and [(one.state, cloud.has_listed(one)) for one in machines] == [("running", True)]:
            cloud.preempt(machines[0])

    cloud.on_call = take_away
    assert "taken away while it started" in farcast("run", "-y", "--on", "lambda", "--", "true").stderr
    assert (len(cloud.machines), cloud.existing()) == (2, [])


def test_down_stops_at_a_silent_machine_that_may_have_outputs(farcast, new_cloud, signals):
    cloud = new_cloud("lambda")
    script = f"[ $FARCAST_NODE_RANK = 0 ] || touch $FARCAST_OUTPUT_DIR/only; {signals.note('up')}; sleep 600"
    farcast.job_file(nodes=2, grace=0, run=script)
    job = farcast.submit("-y", "--on", "lambda", "-c", "dev")
    eventually(lambda: len(signals.notes()) == 2)
    (silent := cloud.existing()[1]).stop_sshd()
    silent.run("pkill -KILL farcast-runner", user="root")
    farcast.await_state(job, "failed", "lost")
    assert "dev is still there" in farcast("down", "dev", "-y", status=125).stderr
    silent.start_sshd()
    farcast("down", "dev", "-y")
    assert (farcast.outputs(job), cloud.existing()) == ({"only": ""}, [])


def test_a_machine_stays_until_its_log_could_be_written_here(farcast, new_cloud):
    cloud = new_cloud("lambda")
    job = farcast.submit("-y", "--on", "lambda", "--", "echo", "precious")
    (copy := farcast.home / f"jobs/{job}/{job}-1-0.journal").symlink_to("/dev/full")
    assert "not be written here" in farcast("wait", job).stderr
    assert cloud.states() == ["running"]
    copy.unlink()
    eventually(lambda: farcast.jobs() and not cloud.existing())
    assert farcast("logs", job).stdout == "precious\n"


def test_a_job_whose_machines_have_no_record_holds_up_no_command(farcast, new_cloud):
    cloud = new_cloud("lambda")
    job = farcast.submit("-y", "--on", "lambda", "--", "sleep", "600")
    for record in farcast.home.glob("rentals/*.json"):
        record.unlink()
    assert "no record of the machines" in farcast.status()["unreachable"]
    farcast("cancel", "--force", job)
    farcast("gc", "--older-than", "0", "--force", "-y")
    assert (farcast.jobs(), cloud.existing()) == ([], [])


def test_down_stops_at_a_machine_whose_job_was_given_up_unheard(farcast, new_cloud):
    cloud = new_cloud("lambda")
    job = farcast.submit("-y", "--on", "lambda", "-c", "dev", "--", "sleep", "600")
    cloud.existing()[0].stop_sshd()
    farcast("cancel", "--force", job)
    assert "dev is still there" in farcast("down", "dev", "-y", status=125).stderr
    assert cloud.states() == ["running"]


def test_wait_gives_back_a_machine_that_was_silent_at_the_end(farcast, new_cloud, signals):
    cloud = new_cloud("lambda")
    script = f"touch $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK; {signals.note('up')}; {signals.wait()}"
    farcast.job_file(nodes=2, run=script)
    job = farcast.submit("-y", "--on", "lambda")
    eventually(lambda: len(signals.notes()) == 2)
    (silent := cloud.existing()[1]).stop_sshd()
    signals.send()
    farcast.await_state(job, "succeeded")
    silent.start_sshd()
    eventually(lambda: not silent.run("pgrep -x farcast-runner", check=False))
    farcast("wait", job)
    assert (set(farcast.outputs(job)), cloud.existing()) == ({"0", "1"}, [])


def test_a_job_whose_client_died_just_after_recording_it_keeps_its_machine(farcast, new_cloud):
    cloud = new_cloud("lambda")
    program = (
        "import os, farcast; from farcast.lifecycle.actions import start; start.hand_over = lambda *_: os._exit(9)\n"
        "farcast.run({'run': 'echo ran'}, on='lambda', yes=True)"
    )
    assert subprocess.run([sys.executable, "-c", program], env=farcast.env, cwd=farcast.project).returncode == 9
    farcast.jobs()
    farcast("wait", "last")
    assert (farcast("logs", "last").stdout, len(cloud.machines), cloud.existing()) == ("ran\n", 1, [])


def test_a_machine_that_boots_for_too_long_rules_out_only_its_place(farcast, new_cloud):
    cloud = new_cloud("lambda")
    cloud.on_machine = lambda _: setattr(cloud, "booting", len(cloud.machines) == 1)
    program = (
        "import farcast, msgspec; from farcast.providers.lambda_cloud import Lambda\n"
        "assert Lambda.traits.boot_timeout > 1800\n"
        "Lambda.traits = msgspec.structs.replace(Lambda.traits, boot_timeout=1)\n"
        "print(farcast.run({'run': 'true'}, on='lambda', yes=True).wait().state)"
    )
    done = subprocess.run([sys.executable, "-c", program], env=farcast.env, cwd=farcast.project, capture_output=True)
    assert (done.stdout, cloud.asked, cloud.existing()) == (b"succeeded\n", list(cloud.places[:2]), []), done.stderr


def test_one_question_for_a_sweep_does_not_cover_a_dearer_plan():
    asked, (cheap, dear) = [], (Plan(offers=(Offer(target="lambda", price_per_hour=price),)) for price in (1, 2))
    consent = SharedConsent(lambda plan: not asked.append(plan.most_hourly), 4)
    assert (consent(cheap), consent(cheap), asked) == (True, True, [4])
    with pytest.raises(UnreachableError, match="cost more"):
        consent(dear)
    assert SharedConsent(False, 4)(cheap) is False
