"""A sweep is steered while it runs, and a job is taken over by another client, on every kind of target."""

import csv
import json

from driver import eventually


def test_trials_show_their_metrics_so_far_and_are_cancelled_one_by_one(farcast, target):
    farcast.job_file(grace=1, run="""echo '{"loss": 0.'$N'}' > $FARCAST_METRICS; [ $N != 1 ] || sleep 600""")
    sweep = farcast("sweep", "env.N=1,2,3", "-j", 1, "-d", "--on", target).stdout.strip()
    eventually(lambda: [trial["metrics"] for trial in farcast.trials()] == [{"loss": 0.1}, {}, {}])
    said = farcast("cancel", sweep, "--trial", 0, "--trial", 1).stderr
    assert ("Trial 0 (env.N=1) cancelled: loss=0.1" in said, "Trial 1 (env.N=2) cancelled" in said) == (True, True)
    assert "1 of 3 succeeded, 2 cancelled" in farcast("wait", sweep).stderr
    rows = csv.DictReader(farcast("trials", sweep, "--csv").stdout.splitlines())
    assert [(row["env.N"], row["state"], row["loss"]) for row in rows] == [
        ("1", "cancelled", "0.1"),
        ("2", "cancelled", ""),
        ("3", "succeeded", "0.3"),
    ]


def test_another_client_sees_what_runs_and_adopts_it(farcast, other, target, signals):
    save = "mkdir -p out; echo $FARCAST_NODE_RANK > out/$FARCAST_NODE_RANK"
    script = f"{signals.note('ran')}; echo started; {signals.wait()}; {save}"
    farcast.job_file(
        name="sent", nodes=2, retry=3, resources={"memory": "64MB"}, outputs={"out": "./theirs"}, run=script
    )
    farcast.await_log(job := farcast.submit("--on", target), "started")
    second = other()
    eventually(lambda: (job, "running") in [(row["id"], row["state"]) for row in second.jobs("--on", target)])
    usage = json.loads(second("top", "--on", target, "--json").stdout)
    claim = next(claim for claim in usage["claims"] if claim["job"] == job)
    assert (claim["name"], claim["state"], bool(usage["hosts"])) == ("sent", "running", True)
    assert claim["memory"] >= 1 / 16
    second("adopt", job, "--on", target)
    assert "[0] started\n" in second("logs", job).stdout
    signals.send()
    second("wait", job)
    assert (second.outputs(), second.status(job)["state"]) == ({"out/0": "0\n", "out/1": "1\n"}, "succeeded")
    farcast("wait", job, status=None)
    assert (farcast.status(job)["attempts"], signals.notes()) == (1, ["ran"] * 2)
