"""A sweep behaves the same on every target."""

from driver import eventually, files_in

TRIAL = """
echo "training with $LR and $SEED"
mkdir checkpoints; echo "$LR $SEED" > checkpoints/model
[ "$LR $SEED" != "1e-4 1" ] || [ "$FIXED" = yes-indeed ]
echo "{\\"loss\\": $((5 - FARCAST_TRIAL)), \\"eval\\": {\\"lr\\": $LR}}" > "$FARCAST_METRICS"
"""


def test_each_trial_starts_from_the_submitted_files_and_keeps_its_own_results(farcast, target):
    farcast.write("ck/model", "base\n")
    farcast.write("config", "submitted\n")
    script = "cat config > last; echo $V | tee -a last config >> ck/model; ln last $FARCAST_OUTPUT_DIR/best"
    farcast.job_file(outputs={"ck": "./results"}, run=script)
    farcast("sweep", "env.V=a,b,c", "--parallel", "1", "--on", target)
    assert files_in(farcast.project / "results") == {f"{n}/model": f"base\n{v}\n" for n, v in enumerate("abc")}
    assert farcast.outputs() == {f"{n}/best": f"submitted\n{v}\n" for n, v in enumerate("abc")}


def test_trials_share_setups_report_metrics_and_the_failed_one_runs_again(farcast, target):
    farcast.job_file(name="tune", setup="echo installing", secrets=["FIXED"], outputs={"checkpoints": "got"}, run=TRIAL)
    words = ("env.LR=1e-3,1e-4", "env.SEED=range(3)", "--parallel", 2, "--min", "loss", "--on", target)
    done = farcast("sweep", *words, status=1, env={"FIXED": "not-at-all"})
    assert "Best: trial 5 (env.LR=1e-4 env.SEED=2) with loss=0" in done.stderr
    assert done.stdout.split()[:7] == ["TRIAL", "env.LR", "env.SEED", "STATE", "TOOK", "loss", "eval.lr"]
    (row,) = farcast.jobs()
    assert (row["kind"], row["state"], row["reason"]) == ("sweep", "failed", "5 of 6 succeeded, 1 failed")
    trials = farcast.trials("tune")
    assert [trial["state"] == "failed" for trial in trials] == [False] * 4 + [True, False]
    assert trials[1]["parameters"] == {"env.LR": "1e-3", "env.SEED": "1"}
    assert (trials[1]["metrics"], trials[4]["exit_code"]) == ({"loss": 4, "eval.lr": 0.001}, 1)
    assert files_in(farcast.project / "got") == {
        f"{3 * first + seed}/model": f"{rate} {seed}\n"
        for first, rate in enumerate(("1e-3", "1e-4"))
        for seed in range(3)
    }
    assert 1 <= farcast("logs", "tune").stdout.count("[setup] installing") <= 2
    assert farcast("logs", "tune", "--trial", 3).stdout == "training with 1e-4 and 0\n"
    farcast.write("farcast.yaml", "run: exit 9")
    farcast("rerun", "tune", "--failed", env={"FIXED": "yes-indeed"})
    assert [(trial["number"], trial["metrics"]["loss"]) for trial in farcast.trials()] == [(4, 1)]


def test_trials_of_several_nodes_go_on_with_no_client(farcast, target):
    farcast.job_file(
        nodes=2, run='echo "$N" > "$FARCAST_OUTPUT_DIR/rank$FARCAST_NODE_RANK"; [ $N$FARCAST_NODE_RANK != b1 ]'
    )
    sweep = farcast("sweep", "env.N=a,b,c", "-j", 1, "-d", "--on", target).stdout.strip()
    farcast("wait", sweep, status=1)
    assert [trial["state"] for trial in farcast.trials()] == ["succeeded", "failed", "succeeded"]
    found = farcast.outputs(sweep)
    assert [found[f"{number}/rank{rank}"] for number in (0, 2) for rank in (0, 1)] == ["a\n", "a\n", "c\n", "c\n"]


def test_finished_trials_can_be_pulled_early_and_cancel_ends_the_rest(farcast, target):
    farcast.job_file(grace=1, run='echo $N > "$FARCAST_OUTPUT_DIR/n"; [ $N = 0 ] || sleep 600')
    sweep = farcast("sweep", "env.N=range(4)", "-j", 1, "-d", "--on", target).stdout.strip()
    eventually(lambda: [trial["state"] for trial in farcast.trials()] == ["succeeded", "running", "queued", "queued"])
    farcast("pull", sweep)
    assert farcast.outputs(sweep) == {"0/n": "0\n"}
    assert "1 of 4 succeeded, 3 cancelled" in farcast("cancel", sweep).stderr
    assert farcast.status(sweep)["state"] == "cancelled"
