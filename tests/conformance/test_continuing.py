"""A job goes on from another job's outputs, on every kind of target and from one to another."""

from driver import files_in

TRAIN = """
mkdir -p ck; step=$(($(cat ck/step 2>/dev/null || echo 0) + STEPS)); echo $step > ck/step; echo $step > ck/at-$step
ln -sf at-$step ck/latest; echo "$(cat code) $step" >> $FARCAST_OUTPUT_DIR/history; echo $step > best.txt
"""


def test_a_job_continues_another_with_other_settings_and_takes_a_part_of_it(farcast, target):
    farcast.write("code", "old")
    outputs = {"ck": "./results", "best.txt": "./best/{job_id}"}
    farcast.job_file(name="train", env={"STEPS": "2"}, outputs=outputs, run=TRAIN)
    farcast("run", "--on", target)
    farcast.write("code", "new")
    farcast("rerun", "train", "env.STEPS=3", "--continue")
    second = farcast.status()
    assert (second["target"], farcast.outputs()["history"]) == (target, "old 2\nold 5\n")
    assert files_in(farcast.project / "results") == {"step": "5\n", "at-2": "2\n", "at-5": "5\n", "latest": "5\n"}
    assert files_in(farcast.project / "best" / second["id"]) == {"best.txt": "5\n"}

    # The next job is on this machine, so it gets the files from the client: their edited copy must not be taken.
    if farcast.targets.get(target, {}).get("type") != "kubernetes":  # Its pods are gone by now.
        farcast.write("results/at-5", "9\n")
    inputs = {"base": "job://train/ck", "one/": "job://train/best.txt", "log": f"job://{second['id']}"}
    farcast.job_file(inputs=inputs, run="cat base/at-5 one/best.txt log/history; readlink base/latest")
    assert farcast("run", "--on", "local").stdout == "5\n5\nold 2\nold 5\nat-5\n"
