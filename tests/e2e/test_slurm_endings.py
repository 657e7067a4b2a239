"""What a real Slurm does to jobs, and what the user is told. The lab's has no accounting."""

import pytest

from driver import SAVES_ON_TERM, eventually, processes

GOES_ON = (
    "mkdir -p out; [ -e out/step ] && { echo resumed $(cat out/step) as $FARCAST_ATTEMPT with ${#KEY}; exit; }\n"
    "trap 'echo 7 > out/step; sleep 0.5; exit 0' TERM\necho ready\nwhile :; do sleep 0.1 || :; done\n"
)


def started(farcast, slurm, *arguments, times=1):
    job = farcast.submit("--on", "hpc", *arguments)
    farcast.await_log(job, "ready", times)
    return slurm.queue()[0]


def preempt(slurm):
    slurm.admin("sbatch --partition=urgent --exclusive --nodes=2 --output=/dev/null --wrap=true")


def ending(farcast, status):
    farcast("wait", "last", status=status)
    return farcast.status()["state"], farcast.status()["reason"]


@pytest.mark.parametrize("forgotten", [False, True])
@pytest.mark.parametrize(
    ("event", "status", "state", "words"),
    [("scancel", 130, "cancelled", "was cancelled outside Farcast"), ("preemption", 125, "failed", "was preempted")],
)
def test_a_job_that_is_taken_away_saves_its_work_and_says_why(farcast, slurm, forgotten, event, status, state, words):
    farcast.job_file(nodes=2, run=SAVES_ON_TERM)
    handle = started(farcast, slurm, times=2)
    if forgotten:
        slurm.forget_jobs()
    slurm.admin(f"scancel {handle}") if event == "scancel" else preempt(slurm)
    found, reason = ending(farcast, status)
    assert (found, words in reason) == (state, True), reason
    assert farcast.outputs() == {"state": "saved\n"}


def test_a_job_over_its_memory_is_told_to_ask_for_more(farcast, slurm):
    farcast.job_file(resources={"memory": "100MB"}, run="python3 -c 'import time; a = b\"x\" * 2**28; time.sleep(99)'")
    assert "ran out of memory. Ask for more" in farcast("run", "--on", "hpc", status=125).stderr


@pytest.mark.thorough
def test_slurms_own_time_limit_is_a_timeout(farcast, slurm, signals):
    farcast.job_file(slurm={"prologue": f"{signals.note('in')}; sleep 1000"}, run="true")
    farcast.submit("--on", "hpc")
    eventually(signals.notes)
    slurm.admin(f"scontrol update job={slurm.queue()[0]} EndTime=now+1")
    slurm.forget_jobs()
    eventually(lambda: not slurm.queue(), 120)
    state, reason = ending(farcast, 124)
    assert (state, "reached its time limit" in reason) == ("timed_out", True)


def test_a_job_is_signalled_before_the_queues_limit(farcast, slurm):
    farcast.job_file(grace=42, slurm={"partition": "short"}, run=SAVES_ON_TERM)
    assert "47s before the time limit" in farcast("run", "--on", "hpc", status=124).stderr
    assert farcast.outputs() == {"state": "saved\n"}


def test_a_job_requeues_itself_and_goes_on_without_a_client(farcast, slurm, signals):
    farcast("secrets", "set", "KEY", input="123456789\n")
    farcast.job_file(
        nodes=2,
        grace=38,
        slurm={"partition": "short"},
        secrets=["KEY"],
        retry={"attempts": 2, "when": ["timeout"]},
        outputs={"out": "./results"},
        setup=signals.note("setup"),
        run=GOES_ON,
    )
    farcast.submit("--on", "hpc")
    eventually(lambda: not slurm.queue(), 120)
    assert ending(farcast, 0) == ("succeeded", None)
    assert farcast("logs", "last", "--node", "1").stdout == "ready\nresumed 7 as 2 with 9\n"
    assert (farcast.status()["attempts"], signals.notes()) == (2, ["setup"])
    assert (farcast.project / "results/step").read_text() == "7\n"
    assert slurm.run(f"find {farcast.targets['hpc']['root']} -name secrets.json") == ""


@pytest.mark.parametrize("directive", ["--requeue", "--no-requeue"], ids=["by-slurm", "by-the-client"])
def test_a_preempted_job_is_tried_again_from_its_checkpoint(farcast, slurm, directive):
    farcast.job_file(retry=2, slurm={"directives": [directive]}, outputs={"out": "./results"}, run=GOES_ON)
    follower = farcast.start("run", "--on", "hpc")
    assert follower.stdout.readline() == "ready\n"
    preempt(slurm)
    assert follower.stdout.read() == "resumed 7 as 2 with 0\n"
    assert follower.wait() == 0


def test_a_requeued_job_that_wants_no_retry_leaves_the_queue(farcast, slurm):
    farcast.job_file(retry={"attempts": 2, "when": ["failure"]}, run=SAVES_ON_TERM)
    slurm.admin(f"scontrol requeuehold {started(farcast, slurm)}")
    assert "was preempted" in ending(farcast, 125)[1]
    assert (slurm.queue(), farcast.outputs()) == ([], {"state": "saved\n"})


@pytest.mark.parametrize("rank", [0, 1])
def test_a_node_that_fails_ends_the_job_and_keeps_its_outputs(farcast, new_slurm, word, rank):
    slurm = new_slurm(peer_timeout=3)
    farcast.job_file(
        nodes=2,
        outputs={"out": "./results"},
        run=f"mkdir -p out; touch out/kept; echo ready; exec -a {word} sleep 1000",
    )
    started(farcast, slurm, times=2)
    slurm.nodes[rank].power_off()
    eventually(lambda: not processes(word))
    slurm.admin(f"scontrol update node={slurm.nodes[rank].name} state=down reason=dead")
    state, reason = ending(farcast, 125)
    assert (state, reason.startswith(f"node {rank} ({slurm.nodes[rank].name})")) == ("failed", True), reason
    assert (farcast.project / "results/kept").exists()


def test_after_a_node_fails_the_job_goes_on_elsewhere_however_slowly_it_starts(farcast, new_slurm):
    slurm = new_slurm(nodes=3, peer_timeout=3)
    farcast.job_file(nodes=2, retry=2, outputs={"out": "./results"}, run=GOES_ON)
    started(farcast, slurm, times=2)
    slurm.install("srun", '#!/bin/sh\nsleep 4\nexec /usr/bin/srun "$@"\n')
    second = slurm.run(f"scontrol show hostnames {slurm.queue('%N')[0]}").split()[1]
    next(node for node in slurm.nodes if node.name == second).power_off()
    eventually(lambda: slurm.queue("%T") != ["RUNNING"])
    slurm.admin(f"scontrol update node={second} state=down reason=dead")
    assert ending(farcast, 0) == ("succeeded", None)
    assert farcast("logs", "last", "--node", "1").stdout == "ready\nresumed 7 as 2 with 0\n"


@pytest.mark.parametrize(
    ("row", "status", "words"),
    [("CANCELLED by 0", 130, "CANCELLED by root"), ("NODE_FAIL", 125, "a node of"), (None, 125, "no longer knows why")],
)
def test_accounting_explains_a_job_that_left_no_log(farcast, slurm, row, status, words):
    farcast.job_file(slurm={"directives": ["--hold"]}, run="true")
    farcast.submit("--on", "hpc")
    (handle,) = slurm.queue()
    slurm.forget_jobs()
    if row:
        slurm.install("sacct", f"#!/bin/sh\necho '{handle}|{row}'\n")
    slurm.admin(f"scancel {handle}")
    assert words in ending(farcast, status)[1]


@pytest.mark.parametrize(
    ("override", "words"),
    [("slurm.modules=[missing]", "No module missing"), ("slurm.srun_args=[--colour]", "unrecognized option")],
)
@pytest.mark.parametrize("shape", [("nodes=1",), ("nodes=2", "run_on=first")], ids=["one", "two"])
def test_a_batch_script_that_fails_shows_its_log(farcast, slurm, override, words, shape):
    assert words in farcast("run", "--on", "hpc", override, *shape, "--", "true", status=125).stderr


def test_a_job_goes_on_without_its_guardian(farcast, slurm):
    farcast.job_file(run="kill -KILL $(ps -o ppid= -p $PPID); sleep 1; echo done")
    assert farcast("run", "--on", "hpc").stdout == "done\n"


def test_a_killed_runner_leaves_no_process_on_a_further_node_and_is_retried(farcast, slurm, word):
    farcast.job_file(
        nodes=2,
        retry=2,
        run=f"""[ $FARCAST_ATTEMPT$FARCAST_NODE_RANK = 11 ] || exit 0
        setsid bash -c 'exec -a {word} sleep 999' & kill -KILL $(ps -o ppid= -p $PPID) $PPID; wait""",
    )
    farcast("run", "--on", "hpc")
    assert (farcast.status()["attempts"], processes(word)) == (2, [])


@pytest.mark.parametrize("directive", ["--requeue", "--no-requeue"], ids=["by-slurm", "by-the-client"])
def test_a_retry_ends_what_a_killed_runner_left_when_the_batch_script_died_too(farcast, new_slurm, word, directive):
    slurm = new_slurm(nodes=3)
    farcast.job_file(
        nodes=2,
        retry=2,
        slurm={"directives": [directive]},
        run=f"""[ $FARCAST_ATTEMPT = 1 ] || {{ ! pgrep -f '^{word}'; exit; }}
        [ $FARCAST_NODE_RANK = 0 ] || setsid bash -c 'exec -a {word} sleep 999' &
        echo ready $(ps -o ppid= -p $PPID) $PPID; sleep 999""",
    )
    started(farcast, slurm, times=2)
    names = slurm.run(f"scontrol show hostnames {slurm.queue('%N')[0]}").split()
    first, second = (next(node for node in slurm.nodes if node.name == name) for name in names)
    runners = farcast("logs", "last", "--node", "1").stdout.split()[1:]
    eventually(lambda: processes(word))
    first.power_off()
    second.run(f"kill -KILL {' '.join(runners)}")
    slurm.admin(f"scontrol update node={first.name} state=down reason=dead")
    assert ending(farcast, 0) == ("succeeded", None)
    assert (farcast.status()["attempts"], processes(word)) == (2, [])


@pytest.mark.parametrize(
    "said",
    [
        "srun: error: Unable to confirm allocation for job 8: Unable to contact slurm controller (connect failure)",
        "slurmstepd-node2: error: *** JOB 8 ON node2 CANCELLED AT 2026-12-25T18:55:03 DUE TO PREEMPTION ***",
    ],
    ids=["controller", "preemption"],
)
def test_a_launcher_that_fails_for_a_passing_reason_is_retried(farcast, slurm, signals, said):
    once = f"mkdir {signals.folder}/failed 2>/dev/null && echo '{said}' >&2 && exit 1"
    slurm.install("srun", f'#!/bin/sh\n{once}\nexec /usr/bin/srun "$@"\n')
    farcast.job_file(nodes=2, retry=2, run="echo $FARCAST_ATTEMPT")
    assert sorted(farcast("run", "--on", "hpc").stdout.splitlines()) == ["[0] 2", "[1] 2"]


def test_a_requeued_job_keeps_its_changes_to_a_checkpoint_that_it_was_submitted_with(farcast, slurm):
    farcast.write("state/step", "submitted\n")
    script = "cat state/step; [ $FARCAST_ATTEMPT = 2 ] || { echo later > state/step; echo ready; sleep 600; }"
    farcast.job_file(retry=2, outputs={"state": "got"}, run=script)
    handle = started(farcast, slurm)
    slurm.admin(f"scontrol requeue {handle}")
    eventually(lambda: slurm.queue("%T") != ["RUNNING"])
    slurm.admin(f"scontrol update job={handle} StartTime=now || :")
    farcast("wait", "last")
    assert farcast("logs", "last").stdout == "submitted\nready\nlater\n"
