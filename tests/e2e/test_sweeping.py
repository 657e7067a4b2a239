"""What sweeps do on particular targets, and when things go wrong."""

import re
import subprocess
import sys

import pytest

import farcast as library
from driver import eventually, files_in
from lab import gpus
from lab.containers import IMAGE


def states(farcast, *sweep):
    return [trial["state"] for trial in farcast.trials(*sweep)]


def test_trials_are_packed_onto_the_free_gpus_of_a_pool(farcast, own_pool, signals):
    for host, count in zip(own_pool, (2, 1), strict=True):
        host.install("nvidia-smi", gpus.nvidia_smi(*[gpus.A100] * count))
    note = signals.note("$(hostname) $CUDA_VISIBLE_DEVICES")
    farcast.job_file(resources={"gpus": 1}, setup=signals.note("", "setups"), run=f"{note}; {signals.wait()}")
    farcast("sweep", "env.N=range(12)", "-d", "--on", "pool")
    eventually(lambda: len(signals.notes()) == 3)
    first, second = (host.name for host in own_pool)
    assert sorted(signals.notes()) == sorted([f"{first} 0", f"{first} 1", f"{second} 0"])
    signals.send()
    eventually(lambda: len(signals.notes()) == 12)
    farcast("wait", "last")
    assert (len(signals.notes("setups")), len(set(signals.notes()))) == (3, 3)


def test_a_worker_that_never_starts_leaves_its_trials_to_the_other(farcast, new_host, signals):
    (host := new_host()).install("nvidia-smi", gpus.nvidia_smi(gpus.T4, gpus.T4))
    farcast.add_target("box", type="ssh", hosts=[host.name])
    farcast.job_file(target="box", resources={"gpus": 1}, run=f"{signals.wait('both')}; echo $CUDA_VISIBLE_DEVICES")
    blocker = farcast.submit("--", "bash", "-c", signals.wait())
    farcast.await_state(blocker, "running")
    farcast("sweep", "env.N=range(4)", "-d")
    signals.send("both")
    farcast("wait", "last")
    assert farcast("logs", "last").stdout == "".join(f"[{number}] 1\n" for number in range(4))
    assert [job["state"] for job in farcast.jobs()] == ["succeeded", "running"]
    farcast("cancel", blocker)


def test_a_worker_that_waits_to_retry_its_trial_is_not_cancelled_as_idle(farcast, new_host, signals):
    (host := new_host()).install("nvidia-smi", gpus.nvidia_smi(gpus.T4, gpus.T4))
    farcast.add_target("box", type="ssh", hosts=[host.name])
    run = f"{signals.wait('$N')}; [ $N$FARCAST_ATTEMPT != lost1 ] || {{ kill -KILL $PPID; sleep 600; }}"
    farcast.job_file(target="box", resources={"gpus": 1}, retry=2, run=run)
    sweep = farcast("sweep", "env.N=lost,fine", "-d").stdout.strip()
    eventually(lambda: [trial["state"] for trial in farcast.trials(sweep)] == ["running"] * 2)
    blocker = farcast.submit("--", "bash", "-c", signals.wait())
    signals.send("lost")
    farcast.await_state(blocker, "running")
    eventually(lambda: farcast.trials(sweep) and len(list(host.home.glob(".farcast/node/jobs/*-2-0/spec.json"))) == 1)
    signals.send("fine")
    farcast("wait", sweep)
    assert [(trial["state"], trial["attempts"]) for trial in farcast.trials(sweep)] == [
        ("succeeded", 2),
        ("succeeded", 1),
    ]
    farcast("cancel", blocker)


def test_each_trial_has_its_own_timeout_retries_and_processes(farcast, word):
    script = f"""
    pgrep -f "^{word}" && exit 7
    (exec -a {word} sleep 600) &
    [ $N != slow ] || sleep 600
    case $N in flaky) mkdir -p out; echo $FARCAST_ATTEMPT >> out/tries; [ $FARCAST_ATTEMPT = 2 ];; esac
    """
    farcast.job_file(run=script, timeout=8, grace=0, retry=2, outputs={"out": "got"})
    farcast("sweep", "env.N=flaky,slow,fine", "-j", 1, status=1)
    trials = farcast.trials()
    assert [(t["state"], t["attempts"]) for t in trials] == [("succeeded", 2), ("timed_out", 1), ("succeeded", 1)]
    assert files_in(farcast.project / "got") == {"0/tries": "1\n2\n"}


def test_any_key_can_be_swept(farcast):
    farcast.job_file(run="exit 1", env={"KEPT": "k"})
    done = farcast("sweep", "run='echo $KEPT a$X',echo $FARCAST_NUM_NODES", "nodes=1,2", "+env.X=007", "-j", 1)
    assert "up to 2 trials run at once" in done.stderr
    said = [sorted(farcast("logs", "last", "--trial", number).stdout.splitlines()) for number in range(4)]
    assert said == [["k a007"], ["k a007"] * 2, ["1"], ["2", "2"]]


def test_a_file_of_another_format_is_swept_by_its_own_keys(farcast):
    farcast.write("task.yaml", "envs: {LR: '1'}\nnum_nodes: 1\nrun: echo $LR\n")
    farcast("sweep", "task.yaml", "envs.LR=3e-4,0.10", "--on", "local")
    assert sorted(farcast("logs", "last").stdout.splitlines()) == ["[0] 3e-4", "[1] 0.10"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["env.A=1"], "nothing is swept"),
        (["env.A=range(1,2,0)"], "its step is 0"),
        (["env.A=interval(0,1)"], "needs a sampler"),
        (["env.A=[1,2"], "lacks a `]`"),
        (["env.A=range(1000)", "env.B=range(1000)"], "1,000,000 trials"),
        (["nodes=1,many"], "nodes"),
        (["resources.gpus=0,64"], "can never run"),
        (["env.A=1,2", "--min", "a", "--max", "b"], "not both"),
    ],
)
def test_a_bad_sweep_launches_nothing(farcast, words, said):
    farcast.job_file(run="true")
    assert said in farcast("sweep", "--on", "local", *words, status=2).stderr
    assert farcast.jobs() == []


def test_a_failed_setup_is_the_reason_of_every_trial(farcast):
    farcast.job_file(setup="echo $V; exit 3", run="true")
    done = farcast("sweep", "env.V=1,2,3", "-j", 1, status=1)
    assert "sees only V=1" in done.stderr
    assert {trial["reason"] for trial in farcast.trials()} == {"never started: setup exited with status 3"}


def test_bad_metrics_are_named_and_secrets_stay_out_of_them(farcast):
    script = """case $N in 0) echo '{"a":';; 1) echo '[1]';; 2) echo "{\\"key\\": \\"$KEY\\", \\"x\\": NaN}";; esac"""
    farcast.job_file(secrets=["KEY"], run=f"{script} > $FARCAST_METRICS")
    done = farcast("sweep", "env.N=range(3)", "--max", "x", env={"KEY": "hunter2-hunter2"})
    assert "no trial that succeeded has a number for `x`" in done.stderr
    first, second, third = farcast.trials()
    assert ("is not JSON" in first["reason"], "is no object" in second["reason"]) == (True, True)
    assert third["metrics"] == {"key": "***", "x": "nan"}


def test_from_python_and_gc_leaves_nothing(farcast, monkeypatch):
    monkeypatch.chdir(farcast.project)
    with library.Client(farcast.home) as client:
        job = {"run": 'echo "{\\"score\\": $X}" > $FARCAST_METRICS'}
        sweep = client.sweep(job, ["env.X=sort(3,10,2)"], metric="score", maximize=True, on="local")
        assert sorted(trial.number for trial in sweep.watch()) == [0, 1, 2]
        assert (sweep.wait().state, sweep.best().parameters) == ("succeeded", {"env.X": "10"})
        client.gc(0)
        assert client.jobs() == []
    assert [list((farcast.home / name).iterdir()) for name in ("jobs", "node/jobs", "node/sweeps")] == [[], [], []]


def test_a_sweep_sends_one_message(farcast, inbox):
    inbox.subscribe(when=["failed", "finished"])
    farcast.job_file(name="tune", run="[ $N != 2 ]")
    farcast("sweep", "env.N=range(4)", "-j", 2, status=1)
    assert [bool(re.search("tune.*failed", subject)) for _, subject in inbox.subjects()] == [True, True]


def test_trials_run_in_an_image(farcast, use_engine):
    use_engine("podman")
    run = "cat /opt/bin/made > /output/seen; echo $N >> /output/seen"
    farcast.job_file(
        image=IMAGE, setup="echo once > /opt/bin/made", setup_mode="always", outputs={"/output": "got"}, run=run
    )
    farcast("sweep", "env.N=a,b", "-j", 1, "--on", "box")
    assert files_in(farcast.project / "got") == {"0/seen": "once\na\n", "1/seen": "once\nb\n"}


def test_each_trial_uploads_its_outputs_as_it_ends(farcast, bucket, signals):
    outputs = {"out": {"to": f"{bucket.url}/runs", "filters": ["+ /model", "- *"]}}
    farcast.job_file(
        outputs=outputs, run=f"mkdir out; echo $N | tee out/model out/junk; [ $N = a ] || {signals.wait()}"
    )
    farcast("sweep", "env.N=a,b", "-j", 1, "-d")
    eventually(lambda: states(farcast) == ["succeeded", "running"])
    assert bucket.files() == {"runs/0/model": "a\n"}
    signals.send()
    farcast("wait", "last")
    assert bucket.files() == {"runs/0/model": "a\n", "runs/1/model": "b\n"}


def test_slurm_gets_one_array_whose_jobs_requeue_until_no_trial_is_left(farcast, slurm, signals):
    calls = slurm.count_calls()
    run = f"{signals.note('$SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID')}; {signals.wait()}; [ $N -gt 1 ] || sleep 7"
    farcast.job_file(timeout=60, grace=1, run=run)
    sweep = farcast("sweep", "env.N=range(4)", "-j", 2, "-d", "--on", "hpc").stdout.strip()
    eventually(lambda: len(signals.notes()) == 2)
    assert (
        farcast("ssh", eventually(lambda: farcast.trials()[0]["job"]), "--", "printenv", "SLURM_JOB_ID")
        .stdout.strip()
        .isdigit()
    )
    signals.send()
    eventually(lambda: not slurm.queue(), 120)
    farcast("wait", sweep)
    arrays, indexes = zip(*map(str.split, signals.notes()), strict=True)
    assert (len(arrays), len(set(arrays)), set(indexes), calls().count("sbatch")) == (4, 1, {"0", "1"}, 1)
    assert farcast.status(sweep)["attempts"] >= 2  # A slow lane goes back once more.


def test_a_preempted_worker_tries_its_trial_again_and_goes_on(farcast, slurm, signals):
    run = f"mkdir -p out; echo $FARCAST_ATTEMPT >> out/seen; {signals.note('$N')}; "
    run += "[ $N$FARCAST_ATTEMPT != 11 ] || sleep 600"
    farcast.job_file(retry={"attempts": 2, "when": ["preemption"]}, grace=1, outputs={"out": "got"}, run=run)
    farcast("sweep", "env.N=range(3)", "-j", 1, "-d", "--on", "hpc")
    eventually(lambda: len(signals.notes()) == 2)
    slurm.admin(f"scontrol requeue {slurm.queue()[0]}")
    farcast("wait", "last")
    assert signals.notes() == ["0", "1", "1", "2"]
    assert files_in(farcast.project / "got") == {"0/seen": "1\n", "1/seen": "1\n2\n", "2/seen": "1\n"}


def test_pbs_gets_one_array(farcast, pbs):
    before = pbs.calls.count("qsub")
    farcast.job_file(run="echo $PBS_JOBID")
    farcast("sweep", "env.N=range(6)", "-j", 3, "--on", "hpc")
    arrays = re.findall(r"\] (\d+)\[[012]\]\.pbs", farcast("logs", "last").stdout)
    assert (len(arrays), len(set(arrays)), pbs.calls.count("qsub") - before) == (6, 1, 1)


def test_a_client_that_dies_while_submitting_leaves_the_rest_to_the_next_command(farcast, slurm, signals):
    slurm.install("sbatch", f'#!/bin/sh\n{signals.note("asked")}\n{signals.wait()}\nexec /usr/bin/sbatch "$@"\n')
    farcast.job_file(run=signals.note("$N", "ran"))
    client = farcast.start("sweep", "env.N=range(4)", "-j", 2, "--on", "hpc")
    eventually(signals.notes)
    client.kill()
    signals.send()
    farcast("wait", "last")
    assert (signals.notes(), sorted(signals.notes("ran"))) == (["asked"], ["0", "1", "2", "3"])


def test_machines_are_rented_after_one_question_and_all_go_again(farcast, new_cloud):
    cloud = new_cloud("lambda")
    farcast.job_file(run='hostname > "$FARCAST_OUTPUT_DIR/host"')
    words = ("sweep", "env.N=range(4)", "-j", 2, "--on", "lambda")
    assert re.search(r"Rent 2 times \S+ at .* for \$0.40 an hour", farcast(*words, status=2).stderr)
    assert not cloud.machines
    farcast(*words, "-y")
    assert (len(farcast.outputs()), len(set(farcast.outputs().values()))) == (4, 2)
    assert (len(cloud.machines), cloud.existing()) == (2, [])


def test_down_runs_the_teardown_of_a_sweep_once_and_as_no_trial(farcast, ssh_target, signals):
    farcast.job_file(grace=0, run=f"{signals.note('trial $N')}; sleep 600", teardown=signals.note("teardown"))
    sweep = farcast("sweep", "env.N=range(3)", "-j", 1, "-d", "--on", ssh_target, "-c", "dev").stdout.strip()
    eventually(signals.notes)
    farcast("cancel", sweep)
    farcast("down", "dev", "-y")
    assert (signals.notes(), states(farcast, sweep)) == (["trial 0", "teardown"], ["cancelled"] * 3)


def test_down_runs_the_teardown_of_a_sweep_that_has_no_trial_left(farcast, ssh_target, signals):
    farcast.job_file(run="true", teardown=signals.note("teardown"))
    sweep = farcast("sweep", "env.N=range(2)", "-j", 1, "-d", "--on", ssh_target, "-c", "dev").stdout.strip()
    farcast("wait", sweep)
    farcast("down", "dev", "-y")
    assert (signals.notes(), states(farcast, sweep)) == (["teardown"], ["succeeded"] * 2)


def test_cancelling_a_sweep_leaves_its_teardown_alone(farcast, new_cloud, signals):
    new_cloud("lambda")
    farcast.job_file(run="true", teardown=f"{signals.note('began')}; {signals.wait()}; {signals.note('ended')}")
    client = farcast.start("sweep", "env.N=1,2", "-j", "1", "--on", "lambda", "-y")
    eventually(signals.notes)
    (sweep,) = (job["id"] for job in farcast.jobs() if job["kind"] == "sweep")
    program = f"import farcast; farcast.Client().group({sweep!r}).cancel(wait=False)"
    subprocess.run([sys.executable, "-c", program], env=farcast.env, check=True)
    (teardown,) = (job["id"] for job in farcast.jobs() if job["kind"] == "job")
    signals.send()
    assert (client.wait(), signals.notes()) == (0, ["began", "ended"])
    assert farcast.status(teardown)["state"] == "succeeded"
