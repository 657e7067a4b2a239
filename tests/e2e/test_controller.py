"""A controller drives work while no command runs, and hands it back."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml

import lab
from driver import eventually, files_in, processes

KEY = ("--controller-key", lab.LAB / "user_key")
PROGRAM = "farcast.controller.standalone"


@pytest.fixture
def desk(farcast, new_host, new_index):
    """The target `desk`: a stock host that stays on, has no key of its own, and can install from an index."""
    farcast.env |= new_index().variables
    host = new_host()
    farcast.add_target("desk", type="ssh", hosts=[host.name])
    return host


def controller_of(farcast, work):
    return next(job for job in farcast.jobs() if job["name"] == f"controller-{work}")


def await_its_end(host):
    """Without any command of the client's."""
    eventually(lambda: '"ended"' in "".join(path.read_text() for path in folder_on(host).glob("events.jsonl")), 100)


def folder_on(host):
    specs = host.home.glob(".farcast/node/jobs/*/spec.json")
    return next(spec.parent for spec in specs if json.loads(spec.read_text())["carried"] is not None)


def test_the_example_loses_its_client_and_a_node_and_the_report_is_there(farcast, desk, own_pool, new_host):
    pool = [*own_pool, new_host()]
    farcast.add_target("pool", type="ssh", hosts=[host.name for host in pool], peer_timeout=3)
    farcast.copy_example("pipeline")
    stuck = "PAUSE=$((FARCAST_ATTEMPT == 1 ? 999 : 0)) python3 train.py data $FARCAST_OUTPUT_DIR"
    client = farcast.start("run", "--on", "pool", "--controller", "desk", *KEY, f"steps.train.run={stuck}")
    next(line for line in client.stdout if "epoch 1" in line)
    client.kill()
    specs = {path: host for host in pool for path in host.home.glob(".farcast/node/jobs/*-1-1/spec.json")}
    (second_node,) = specs.values()
    second_node.power_off()
    await_its_end(desk)
    assert not processes("train.py data")

    farcast("wait", "last")
    assert json.loads((farcast.project / "results/report.json").read_text())["epochs"] == 40
    assert [step["attempts"] for step in farcast.trials("last")] == [1, 2, 1]


def test_it_has_only_the_secrets_of_its_work_and_none_after_its_end(farcast, desk, ssh_target, signals):
    for name in ("WANTED", "OTHER"):
        farcast("secrets", "set", name, input=f"value-of-{name}")
    steps = {
        "first": {"target": "desk", "run": f"{signals.wait()}; echo made > $FARCAST_OUTPUT_DIR/it"},
        "second": {
            "secrets": ["WANTED"],
            "inputs": {"in": "step://first"},
            "run": signals.note("$(cat in/it) $WANTED"),
        },
    }
    farcast.job_file(target=ssh_target, steps=steps)
    done = farcast("run", "-d", "--controller", "desk", *KEY)
    assert f"It has the SSH key {KEY[1]}, the secret WANTED, until it ends" in done.stderr
    held = "".join(files_in(desk.home).values())
    assert ("value-of-WANTED" in held, "value-of-OTHER" in held, KEY[1].read_text() in held) == (True, False, True)
    signals.send()
    await_its_end(desk)
    assert signals.notes() == ["made value-of-WANTED"]
    held = "".join(files_in(desk.home).values())
    assert ("value-of-WANTED" in held, KEY[1].read_text().split("\n")[2] in held) == (False, False)
    assert farcast.status(done.stdout.strip())["state"] == "succeeded"


def test_without_a_named_key_it_says_so_and_the_job_stays_the_clients(farcast, desk, ssh_target, signals):
    done = farcast(
        "run", "-d", "--on", ssh_target, "--controller", "desk", "--", "sh", "-c", signals.wait(), status=125
    )
    assert "`--controller-key FILE` gives it an SSH key" in done.stderr
    assert "PRIVATE KEY" not in "".join(files_in(folder_on(desk)).values())
    signals.send()
    farcast("wait", "last")
    refused = farcast("run", "--controller", "desk", "--controller-key", "nothing", "--", "true", status=2)
    assert "nothing is no private SSH key" in refused.stderr


def test_a_preempted_job_goes_on_and_its_machines_go_while_the_client_is_off(farcast, desk, new_cloud, signals):
    cloud = new_cloud("gcp")
    script = f"{signals.note('$FARCAST_ATTEMPT')}; {signals.wait()}; echo trained | tee $FARCAST_OUTPUT_DIR/model"
    farcast.job_file(run=script, resources={"spot": True})
    done = farcast("run", "-d", "-y", "--on", "gcp", "--controller", "desk")
    assert "your Google Cloud login" in done.stderr
    eventually(signals.notes)
    cloud.preempt(cloud.existing()[0])
    eventually(lambda: signals.notes() == ["1", "2"], 100)
    signals.send()
    await_its_end(desk)
    assert cloud.existing() == []

    job = done.stdout.strip()
    farcast("wait", job)
    assert (farcast.outputs(job), farcast("logs", job).stdout) == ({"model": "trained\n"}, "trained\n")
    farcast("gc", "--older-than", "0s", "-y")
    assert (farcast.jobs(), list(farcast.home.glob("kept/jobs/*"))) == ([], [])


def test_on_the_cheapest_cloud_machine_it_drives_a_pipeline_and_leaves_nothing(farcast, new_index, new_cloud):
    cloud = new_cloud("lambda")
    farcast.env |= new_index().variables
    steps = {
        "a": "echo 1 > $FARCAST_OUTPUT_DIR/n",
        "b": {"inputs": {"a": "step://a"}, "run": "cp a/n $FARCAST_OUTPUT_DIR"},
    }
    farcast.job_file(steps=steps)
    farcast("run", "-y", "--on", "lambda", "--controller", "cloud")
    assert (farcast.outputs()["b/n"], cloud.existing()) == ("1\n", [])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["aws", "runpod"])
def test_it_rents_with_the_login_that_it_was_given(farcast, desk, new_cloud, signals, name):
    cloud = new_cloud(name)
    steps = {"a": {"target": "desk", "run": signals.wait()}}
    steps["b"] = {"target": name, "needs": "a", "run": "echo 1 > $FARCAST_OUTPUT_DIR/n"}
    steps["b"] |= {"resources": {"gpus": 1}} if name == "runpod" else {}  # It rents nothing without a GPU.
    farcast.job_file(steps=steps)
    pipeline = farcast.submit("-y", "--controller", "desk")
    signals.send()
    await_its_end(desk)
    assert (len(cloud.machines), cloud.existing()) == (1, [])
    farcast("wait", pipeline)
    assert farcast.outputs(pipeline)["b/n"] == "1\n"


@pytest.mark.thorough
def test_it_starts_a_step_that_writes_to_a_bucket_and_reports_its_success(
    farcast, desk, new_bucket, with_rclone, inbox, signals
):
    bucket = new_bucket("s3")
    desk.install("rclone", f'#!/bin/sh\nexec {with_rclone}/rclone "$@"\n')
    farcast.add_target("same", type="ssh", hosts=[desk.name], root="~/other")
    inbox.subscribe(when=["finished"], after=0.001)
    last = {"target": "same", "needs": "first", "outputs": {"out": f"{bucket.url}/{{job_id}}"}, "run": "echo 1 > out"}
    farcast.job_file(steps={"first": {"target": "desk", "run": signals.wait()}, "last": last})
    done = farcast("run", "-d", "--controller", "desk")
    assert f"for {bucket.url}" in done.stderr
    signals.send()
    await_its_end(desk)
    assert list(bucket.files().values()) == ["1\n"]
    eventually(lambda: len(inbox.subjects()) == 2)


def test_on_a_login_node_it_runs_a_suite_through_slurm_with_no_key(farcast, slurm, new_index, signals):
    farcast.env |= new_index().variables
    farcast.add_target("login", type="ssh", hosts=[slurm.login.name], root=farcast.targets["hpc"]["root"])
    tests = [{"name": name, "run": f"{signals.wait()}; {signals.note('$SLURM_JOB_ID')}"} for name in "ab"]
    farcast.write("tests.yaml", yaml.safe_dump(tests))
    done = farcast("suite", "-d", "tests.yaml", "--on", "hpc", "--controller", "login")
    assert "It needs no credentials" in done.stderr
    signals.send()
    eventually(lambda: len(signals.notes()) == 2)
    farcast("wait", done.stdout.strip())


def test_a_suite_goes_on_and_is_judged_by_its_results_once_they_are_here(farcast, desk, signals):
    tests = [
        {"name": "good", "run": f"{signals.wait()}; {signals.note('good')}; echo '{{\"a\": 1}}' > $TEST_OUTPUT_JSON"},
        {"name": "garbled", "run": f"{signals.note('garbled')}; echo nonsense > $TEST_OUTPUT_JSON"},
    ]
    farcast.write("tests.yaml", yaml.safe_dump(tests))
    assert "Add `--controller TARGET`" in farcast("suite", "-d", "tests.yaml", status=2).stderr
    suite = farcast("suite", "-d", "tests.yaml", "--on", "desk", "--controller", "desk").stdout.strip()
    signals.send()
    await_its_end(desk)
    assert signals.notes() == ["good", "garbled"]
    farcast("wait", suite, status=1)
    report = json.loads((farcast.project / "farcast-outputs" / suite / "report.json").read_text())
    assert [(test["verdict"], test["results"]) for test in report["tests"]] == [("passed", {"a": 1}), ("failed", {})]


def test_a_sweep_is_followed_and_fetched_through_it(farcast):
    farcast.job_file(run="echo $N > $FARCAST_OUTPUT_DIR/n; sleep 1")
    farcast("sweep", "env.N=1,2,3", "-j", "2", "--controller", "local")
    assert sorted(text for path, text in farcast.outputs().items() if path.endswith("/n")) == ["1\n", "2\n", "3\n"]
    assert [trial["outputs"] for trial in farcast.trials("last")] == ["delivered"] * 3


def two_targets(farcast, ssh_target, signals):
    signals.send("notes")
    (signals.folder / "notes").chmod(0o666)  # The two targets have different users.
    steps = {
        "first": {"target": "local", "run": f"{signals.note('first')}; {signals.wait()}"},
        "second": {"target": ssh_target, "needs": "first", "run": f"{signals.note('second')}; {signals.wait('end')}"},
        "third": {"target": "local", "needs": "second", "run": signals.note("third")},
    }
    farcast.job_file(steps=steps)


def test_a_cancellation_reaches_it_and_the_default_applies_only_where_one_is_needed(farcast, ssh_target, signals):
    with open(farcast.home / "config.yaml", "a") as config:
        config.write("controller: local\n")
    assert "controller" not in farcast("run", "--", "true").stderr
    two_targets(farcast, ssh_target, signals)
    pipeline = farcast.submit()
    eventually(signals.notes)
    farcast("cancel", pipeline)
    assert (farcast.status(pipeline)["state"], signals.notes()) == ("cancelled", ["first"])
    assert controller_of(farcast, pipeline)["state"] == "succeeded"


def test_if_it_is_killed_its_jobs_live_and_a_later_command_runs_nothing_twice(farcast, ssh_target, signals):
    two_targets(farcast, ssh_target, signals)
    pipeline = farcast.submit("--controller", "local")
    signals.send()
    eventually(lambda: signals.notes() == ["first", "second"])
    own = str(farcast.home).encode()
    (pid,) = (pid for pid in processes(PROGRAM) if own in Path(f"/proc/{pid}/environ").read_bytes())
    os.kill(pid, signal.SIGKILL)
    signals.send("end")
    assert "has ended early" in farcast("wait", pipeline).stderr
    assert signals.notes() == ["first", "second", "third"]


def test_if_its_machine_is_lost_with_its_records_nothing_runs_twice(farcast, desk, ssh_target, signals):
    steps = {
        "first": {"target": "desk", "run": f"{signals.note('first')}; {signals.wait()}"},
        "second": {"target": ssh_target, "needs": "first", "run": signals.note("second")},
    }
    farcast.job_file(steps=steps)
    pipeline = farcast.submit("--controller", "desk", *KEY)
    controller = controller_of(farcast, pipeline)["id"]
    signals.send()
    await_its_end(desk)
    desk.run(f"rm -rf {folder_on(desk).relative_to(desk.home)}")
    said = farcast("wait", pipeline, status=1).stderr
    assert "is lost with its records" in said
    assert "farcast adopt" in said
    assert (farcast.status(controller)["state"], signals.notes()) == ("lost", ["first", "second"])


def test_a_region_that_is_closed_to_the_account_does_not_keep_the_work_with_a_lost_controller(
    farcast, new_cloud, signals
):
    cloud = new_cloud("aws")
    farcast.job_file(run=f"{signals.wait()}; echo 1 > $FARCAST_OUTPUT_DIR/n")
    job = farcast.submit("-y", "--on", "aws", "--controller", "local")
    shutil.rmtree(farcast.home / f"node/jobs/{controller_of(farcast, job)['id']}-1-0")
    signals.send()
    farcast("wait", job)
    assert (farcast.outputs(job), cloud.DENIED, cloud.existing()) == ({"n": "1\n"}, ("ap-south-1",), [])


def test_in_a_pod_it_drives_other_pods(farcast, kube, new_index, signals):
    farcast.env |= new_index().variables
    steps = {"a": f"{signals.wait()}; echo 1 > $FARCAST_OUTPUT_DIR/n"}
    steps["b"] = {"inputs": {"a": "step://a"}, "run": f"cp a/n $FARCAST_OUTPUT_DIR; {signals.note('b')}"}
    farcast.job_file(steps=steps)
    pipeline = farcast.submit("--on", "kube", "--controller", "kube")
    signals.send()
    eventually(signals.notes)
    farcast("wait", pipeline)
    assert farcast.outputs(pipeline)["b/n"] == "1\n"
    eventually(lambda: kube.leftovers() == [])
