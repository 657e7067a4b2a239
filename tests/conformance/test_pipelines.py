"""A pipeline behaves the same on every target."""

import pytest

from driver import eventually


def states(farcast, pipeline="last"):
    return {step["name"]: step["state"] for step in farcast.trials(pipeline)}


def test_data_goes_from_step_to_step_and_a_failure_skips_only_what_needs_it(farcast, target):
    farcast.write("recipe", "as submitted\n")
    steps = {
        "report": {
            "inputs": {"raw": "step://prep/data", "runs": "step://train", "models": "step://train/ckpt"},
            "needs": ["prep"],
            "run": "cat raw/rows runs/*/metrics.json models/*/model | tee $FARCAST_OUTPUT_DIR/report",
        },
        "prep": "mkdir $FARCAST_OUTPUT_DIR/data; cp recipe $FARCAST_OUTPUT_DIR/data/rows; echo changed > recipe",
        "train": {
            "inputs": {"in": "step://prep"},
            "sweep": {"env.N": [1, 2]},
            "outputs": {"ckpt": "./models"},
            "run": "mkdir ckpt; echo $N $(cat in/data/rows recipe) > ckpt/model; echo spoilt >> in/data/rows\n"
            'echo "{\\"n\\": $N}" > $FARCAST_METRICS',
        },
        "check": {"needs": "prep", "secrets": ["FIXED"], "run": "[ $FIXED = yes-indeed ]"},
        "publish": {"needs": ["check"], "inputs": {"in": "step://prep/data/rows"}, "run": "cat in"},
    }
    farcast.job_file(name="flow", steps=steps)
    done = farcast("run", "--on", target, status=1, env={"FIXED": "not-at-all"})
    assert ("takes an attached command" in done.stderr) == (
        farcast.targets.get(target, {}).get("type") in ("kubernetes", "ray")
    )
    report = 'as submitted\n{"n": 1}\n{"n": 2}\n1 as submitted as submitted\n2 as submitted as submitted\n'
    assert done.stdout == "".join(f"[report] {line}\n" for line in report.splitlines())
    (row,) = farcast.jobs()
    assert (row["kind"], row["name"], row["state"]) == ("pipeline", "flow", "failed")
    assert row["reason"] == "3 of 5 succeeded, 1 failed, 1 skipped; check: run exited with status 1"
    assert states(farcast) == dict.fromkeys(steps, "succeeded") | {"check": "failed", "publish": "skipped"}
    outputs = farcast.outputs()
    assert (outputs["report/report"], outputs["prep/data/rows"]) == (report, "as submitted\n")

    farcast.write("recipe", "edited\n")
    again = farcast("rerun", "flow", "--failed", env={"FIXED": "yes-indeed"})
    assert again.stdout == "[publish] as submitted\n"
    assert again.stderr.count("succeeded: reused the result of") == 3


@pytest.mark.not_on("kubernetes", "ray", reason="there a pipeline needs an attached command or a controller")
def test_a_pipeline_on_one_target_runs_to_its_end_with_no_client(farcast, target, signals):
    steps = {
        "prep": f"{signals.wait()}; echo rows > $FARCAST_OUTPUT_DIR/data",
        "train": {
            "nodes": 2,
            "inputs": {"in": "step://prep"},
            "run": "echo $(cat in/data) $FARCAST_NODE_RANK > $FARCAST_OUTPUT_DIR/shard$FARCAST_NODE_RANK",
        },
        "broken": {"needs": ["prep"], "run": "exit 3"},
        "never": {"needs": ["broken"], "nodes": 2, "run": signals.note("never")},
        "report": {"inputs": {"in": "step://train"}, "run": signals.note("$(cat in/shard0) $(cat in/shard1)")},
    }
    farcast.job_file(steps=steps)
    pipeline = farcast.submit("--on", target)
    assert farcast.trials(pipeline)[-1]["reason"] == "waiting for train"
    last = farcast.submit(
        "--after",
        farcast.trials(pipeline)[-1]["job"],
        "--on",
        target,
        ".",
        "steps=null",
        "run=" + signals.note("after"),
    )
    signals.send()
    eventually(lambda: signals.notes() == ["rows 0 rows 1", "after"])
    farcast("wait", pipeline, status=1)
    assert states(farcast, pipeline) == dict.fromkeys(steps, "succeeded") | {"broken": "failed", "never": "skipped"}
    farcast("wait", last)
    assert signals.notes() == ["rows 0 rows 1", "after"]
