"""A sweep is watched and steered while it runs, on every kind of target."""

import csv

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
