"""The last release starts the work, and this checkout carries it on with the same home, node folders and machines."""

import json

from driver import eventually, files_in
from farcast import Client


def test_a_running_job_is_followed_to_its_end(farcast, as_release, target, signals):
    script = f"{signals.note('ran')}; echo begun; {signals.wait()}; mkdir out; echo ended | tee out/last"
    farcast.job_file(outputs={"out": "./results"}, run=script)
    with as_release():
        job = farcast.submit("--on", target)
        eventually(signals.notes)
    farcast.await_state(job, "running")  # A kubelet reports a container's start some time after it.
    follower = farcast.start("logs", "-f", job)
    assert follower.stdout.readline() == "begun\n"
    signals.send()
    farcast("wait", job)
    assert (follower.stdout.read(), follower.wait()) == ("ended\n", 0)
    assert (files_in(farcast.project / "results"), signals.notes()) == ({"last": "ended\n"}, ["ran"])
    assert (farcast.status(job)["state"], farcast.status(job)["outputs"]) == ("succeeded", "delivered")


def test_a_paused_job_stays_paused_and_safe_until_it_is_resumed(farcast, as_release, ssh_target, signals):
    script = f"{signals.wait()}; mkdir out; echo weights > out/model; exit 3"
    farcast.job_file(outputs={"out": "./blocked/results"}, run=script)
    with as_release():
        job = farcast.submit("--on", ssh_target)
        obstacle = farcast.write("blocked", "a file where the folder is to be")
        signals.send()
        farcast("wait", job, status=125)
        paused = farcast.status(job)
    assert paused["state"] == "paused"
    assert paused.items() <= farcast.status(job).items()
    assert f"Keeping {job}" in farcast("gc", "--older-than", "0s", "-y").stderr
    obstacle.unlink()
    farcast("resume", job, status=None)
    assert files_in(farcast.project / "blocked/results") == {"model": "weights\n"}
    status = farcast.status(job)
    assert (status["state"], status["exit_code"], status["outputs"]) == ("failed", 3, "delivered")


def test_a_cancel_reaches_the_released_runner(farcast, as_release, ssh_target, signals):
    farcast.job_file(run=f"echo partial > $FARCAST_OUTPUT_DIR/log; {signals.note('ran')}; sleep 1000")
    with as_release():
        job = farcast.submit("--on", ssh_target)
    eventually(signals.notes)
    farcast("cancel", job)
    assert (farcast.status(job)["state"], farcast.outputs(job)) == ("cancelled", {"log": "partial\n"})


def test_a_sweep_that_is_half_done_runs_each_other_trial_once(farcast, as_release, ssh_target, signals):
    metrics = 'echo "{\\"loss\\": $N}" > "$FARCAST_METRICS"'
    farcast.job_file(
        run=f"{signals.note('$N')}; [ $N -lt 2 ] || {signals.wait()}; {metrics}; echo $N > $FARCAST_OUTPUT_DIR/n"
    )
    half = ["succeeded", "succeeded", "running", "queued"]
    with as_release():
        sweep = farcast("sweep", "env.N=range(4)", "-j", 1, "--max", "loss", "-d", "--on", ssh_target).stdout.strip()
        eventually(lambda: [trial["state"] for trial in farcast.trials(sweep)] == half)
    assert [trial["state"] for trial in farcast.trials(sweep)] == half
    signals.send()
    farcast("wait", sweep)
    with Client(farcast.home) as client:
        assert client.group(sweep).best().number == 3
    assert [(trial["state"], trial["metrics"]) for trial in farcast.trials(sweep)] == [
        ("succeeded", {"loss": number}) for number in range(4)
    ]
    assert [farcast.outputs(sweep)[f"{number}/n"] for number in range(4)] == ["0\n", "1\n", "2\n", "3\n"]
    assert signals.notes() == ["0", "1", "2", "3"]


def test_a_machine_rented_for_a_job_is_deleted_once_its_outputs_are_here(farcast, as_release, new_cloud, signals):
    cloud = new_cloud("lambda")
    farcast.job_file(run=f"{signals.note('ran')}; {signals.wait()}; echo done | tee $FARCAST_OUTPUT_DIR/result")
    with as_release():
        job = farcast.submit("--on", "lambda", "-y")
    eventually(signals.notes)
    assert (farcast.status(job)["state"], cloud.states()) == ("running", ["running"])
    signals.send()
    farcast("wait", job)
    assert (farcast.outputs(job), len(cloud.machines), cloud.existing()) == ({"result": "done\n"}, 1, [])
    assert farcast("logs", job).stdout == "done\n"


def test_a_rented_cluster_is_used_without_a_new_setup_and_then_deleted(farcast, as_release, new_cloud):
    cloud = new_cloud("lambda")
    farcast.job_file(setup="echo setting up; echo built > marker", run="cat marker")
    with as_release():
        farcast("up", "-c", "dev", "--on", "lambda", "-y")
    assert [(one["name"], one["target"]) for one in json.loads(farcast("clusters", "--json").stdout)] == [
        ("dev", "lambda")
    ]
    assert farcast("run", "-c", "dev").stdout == "built\n"
    assert (len(cloud.machines), cloud.states()) == (1, ["running"])
    farcast("down", "dev", "-y")
    assert cloud.existing() == []


def test_a_job_whose_released_follower_was_killed_pauses_at_its_end(farcast, as_release, ssh_target, signals):
    """The release noted that follower only in a marker file."""
    farcast.job_file(run=f"echo begun; {signals.wait()}; echo done > $FARCAST_OUTPUT_DIR/result")
    with as_release():
        follower = farcast.start("run", "--on", ssh_target)
        assert follower.stdout.readline() == "begun\n"
    follower.kill()
    follower.wait()
    signals.send()
    assert "following it has gone away" in farcast.await_state("last", "paused")["reason"]
    farcast("resume", "last")
    assert (farcast.status()["state"], farcast.outputs()) == ("succeeded", {"result": "done\n"})
