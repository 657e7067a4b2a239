"""PBS, against the lab's stand-in for its commands."""

import json

import pytest

from driver import SAVES_ON_TERM, eventually
from farcast.runner.protocol.outcomes import outcome

GOES_ON = '[ -e "$FARCAST_OUTPUT_DIR/state" ] && { echo resumed as $FARCAST_ATTEMPT; exit; }\n' + SAVES_ON_TERM


@pytest.mark.parametrize("launcher", ["pbsdsh", "ssh"])
def test_pbs_gets_the_request_and_each_host_of_the_node_file_one_rank(farcast, pbs, launcher):
    pbs.add_target(farcast, "pbs", queue="debug", account="lab", filesystems=["home", "eagle"], launcher=launcher)
    farcast.job_file(
        nodes=2,
        timeout="20m",
        resources={"gpus": 2, "cpus": 4, "memory": "1.5GB"},
        pbs={"select": "mpiprocs=3", "place": "excl", "modules": ["conda"]},
        run='test "$PBS_O_WORKDIR" = "$PWD"; echo $(hostname) $FARCAST_GPUS_PER_NODE$LOADED',
    )
    lines = sorted(farcast("run", "--on", "hpc").stdout.splitlines())
    assert lines == [f"[{rank}] {node.name} 2 conda" for rank, node in enumerate(pbs.nodes)]
    job = pbs.jobs[-1]
    assert job.resources == {
        "select": "2:ncpus=4:mem=1536mb:ngpus=2:mpiprocs=3",
        "place": "scatter:excl",
        "walltime": "00:20:00",
        "filesystems": "home:eagle",
    }
    assert (job.options["-q"], job.options["-A"]) == ("debug", "lab")
    assert job.script == farcast("render", "--on", "hpc").stdout


def test_an_oumi_file_for_polaris_logs_in_as_its_user_and_keeps_the_real_node_file(farcast, pbs):
    pbs.add_target(farcast, "pbs")
    farcast.add_target("polaris", **farcast.targets["hpc"] | {"site": "polaris"})
    farcast.write(
        "job.yaml",
        "user: zsh\nnum_nodes: 2\nresources: {cloud: polaris}\nworking_dir: .\n"
        "setup: |\n  #PBS -l walltime=00:10:00\n  #PBS -A science\n  #PBS -e /eagle/logs/\n"
        "run: echo $(cat $PBS_NODEFILE) $(ls $PBS_O_WORKDIR)\n",
    )
    assert farcast("run", "job.yaml").stdout == f"[0] {pbs.nodes[0].name} {pbs.nodes[1].name} job.yaml\n"
    assert "Accepted publickey for zsh" in (pbs.login.folder / "sshd.log").read_text()
    assert [pbs.jobs[-1].options[key] for key in ("-A", "-q", "-o")] == ["science", "debug", "batch.log"]


def test_queued_jobs_show_the_comment_from_one_query(farcast, pbs):
    eventually(lambda: not pbs.queue())  # An earlier test's job may still be ending.
    pbs.scheduling = False
    for _ in range(3):
        farcast.submit("--on", "hpc", "--", "true")
    whole = "Insufficient amount of resource: ncpus (R: 2 A: 0 T: 16)), expected to start at Fri Jan  1 10:00:00 2100"

    def calls_of_a_full_listing():
        pbs.calls.clear()
        return farcast("jobs", "--json").stdout.count(whole) == 3 and pbs.calls

    assert eventually(calls_of_a_full_listing) == ["qstat"]
    farcast("cancel", "last")
    assert len(pbs.queue()) == 2


@pytest.mark.parametrize(
    ("exit_status", "history", "status", "words"),
    [
        (None, True, 130, "was cancelled outside Farcast"),
        (None, False, 130, "was stopped from outside Farcast"),
        (-29, True, 124, "reached its time limit"),
        (-29, False, 124, "reached its time limit"),
        (-27, True, 125, "ran out of memory"),
        (-14, True, 125, "a node of PBS job"),
    ],
)
def test_each_way_that_pbs_ends_a_job_is_named(farcast, pbs, exit_status, history, status, words):
    pbs.history = history
    farcast.job_file(nodes=2, run=SAVES_ON_TERM)
    farcast.await_log(farcast.submit("--on", "hpc"), "ready", 2)
    pbs.end(pbs.jobs[-1], exit_status)
    assert words in farcast("wait", "last", status=status).stderr
    assert farcast.outputs() == {"state": "saved\n"}


@pytest.mark.parametrize("cluster", [(), ("-c", "dev")], ids=["alone", "held"])
def test_a_job_near_its_walltime_submits_itself_again(farcast, pbs, signals, cluster):
    farcast.job_file(
        retry={"attempts": 2, "when": ["timeout"]},
        pbs={"directives": ["-l walltime=00:00:24"]},
        run=f"{signals.note('$PBS_JOBID')}\n{GOES_ON}",
    )
    farcast.submit("--on", "hpc", *cluster)
    eventually(lambda: len(set(signals.notes())) == 2)
    farcast("wait", "last")
    assert farcast("logs", "last").stdout == "ready\nresumed as 2\n"


def test_a_job_that_pbs_reruns_goes_on(farcast, pbs):
    farcast.job_file(retry=2, run=GOES_ON)
    farcast.await_log(farcast.submit("--on", "hpc"), "ready")
    pbs.scheduling = False
    pbs.end(pbs.jobs[-1], rerun=True)
    assert farcast.await_reason("last", "retrying after")["state"] == "queued"
    pbs.schedule()
    farcast("wait", "last")
    assert farcast("logs", "last").stdout == "ready\nresumed as 2\n"


def test_a_rerun_job_whose_second_node_has_given_up_is_launched_anew(farcast, pbs):
    """A runner that was starting when the signal went out misses it, finds no first node, and closes its folder."""
    farcast.job_file(nodes=2, retry=2, run="echo ready $FARCAST_ATTEMPT; [ $FARCAST_ATTEMPT = 2 ] || sleep 999")
    farcast.await_log(job := farcast.submit("--on", "hpc"), "ready", 2)
    pbs.scheduling = False
    pbs.end(pbs.jobs[-1], rerun=True)
    eventually(lambda: pbs.jobs[-1].state == "Q")
    (events,) = pbs.home.glob(f"*/jobs/{job}-1-1/events.jsonl")
    gave_up = outcome("infrastructure", "it could not connect to node 0", 1)
    with events.open("a") as file:
        print(json.dumps({"event": "ended", "time": 1, "attempt": 1, "files": 0, **gave_up}), file=file)
    pbs.scheduling = True
    pbs.schedule()
    farcast("wait", job)
    assert farcast.status()["attempts"] == 2
    assert farcast("logs", job, "--node", "1").stdout.splitlines()[-1] == "ready 2"


@pytest.mark.parametrize("obstacle", ["node", "prologue"])
def test_a_requeued_job_that_cannot_start_has_failed(farcast, pbs, word, obstacle):
    prologue = f"[ ! -e ~/{word} ] || {{ echo no such module; exit 1; }}"
    farcast.job_file(retry=2, pbs={"prologue": prologue}, run=GOES_ON)
    farcast.await_log(farcast.submit("--on", "hpc"), "ready")
    (pbs.home / word).touch()
    pbs.jobs[-1].fails_to_start = obstacle == "node"
    pbs.end(pbs.jobs[-1], rerun=True)
    farcast("wait", "last", status=125)
    status, sign = farcast.status(), "Exit_status -1" if obstacle == "node" else "no such module"
    assert (status["state"], sign in status["reason"]) == ("failed", True)
    assert farcast.outputs() == {"state": "saved\n"}


def test_each_node_keeps_its_own_variables_and_gets_the_scripts(farcast, pbs):
    run = 'touch "$TMPDIR/mine"; echo $PBS_NODENUM $USER $OMP_NUM_THREADS $PBS_QUEUE'
    farcast.job_file(nodes=2, resources={"cpus": 3}, run=run)
    lines = sorted(farcast("run", "--on", "hpc").stdout.splitlines())
    assert lines == [f"[{rank}] {rank} researcher 3 workq" for rank in (0, 1)]


@pytest.mark.parametrize(
    ("override", "words", "setting"),
    [("pbs.queue=nowhere", "qsub: Unknown queue", "`pbs.queue`"), ("pbs.select=colour=red", "colour", "`pbs.select`")],
)
def test_a_rejection_has_the_servers_words_and_the_setting_to_change(farcast, pbs, override, words, setting):
    said = farcast("run", "--on", "hpc", override, "--", "true", status=2).stderr
    assert words in said
    assert f"Change {setting}" in said


def test_a_submission_whose_answer_is_lost_is_found_and_not_repeated(farcast, pbs):
    (pbs.folder / "real").mkdir(exist_ok=True)
    (pbs.bin / "qsub").rename(pbs.folder / "real/qsub")
    pbs.install("qsub", f'#!/bin/sh\n{pbs.folder}/real/qsub "$@" >/dev/null\necho "qsub: End of File" >&2; exit 1\n')
    pbs.scheduling, before = False, len(pbs.jobs)
    farcast.submit("--on", "hpc", "--", "true")
    pbs.schedule()
    farcast("wait", "last")
    assert len(pbs.jobs) == before + 1


def test_a_server_that_is_down_ends_no_job(farcast, pbs):
    pbs.scheduling = False
    farcast.submit("--on", "hpc", "--", "true")
    pbs.install("qstat", "#!/bin/sh\necho 'qstat: cannot connect to server pbs (errno=15010)' >&2; exit 255\n")
    assert farcast.await_reason("last", "cannot connect")["state"] == "queued"


def test_doctor_lists_the_queues(farcast, pbs):
    assert "queues workq, debug" in farcast("doctor", "hpc").stdout


def test_a_further_node_keeps_its_own_gpus_and_reaches_the_first_past_a_proxy(farcast, pbs):
    prologue = "export CUDA_VISIBLE_DEVICES=GPU-of-the-first http_proxy=http://proxy.invalid no_proxy=localhost"
    pbs.add_target(farcast, "pbs", launcher="ssh", prologue=prologue)
    farcast.job_file(nodes=2, resources={"gpus": 2, "cpus": 2}, run="echo $CUDA_VISIBLE_DEVICES $no_proxy")
    direct = ",".join(["localhost", *(node.address for node in pbs.nodes)])
    lines = sorted(farcast("run", "--on", "hpc").stdout.splitlines())
    assert lines == [f"[0] GPU-of-the-first {direct}", f"[1] 0,1 {direct}"]


def test_a_pbs_script_gets_what_it_asks_for(farcast, pbs):
    farcast.write(
        "job.pbs", "#PBS -l select=2:ncpus=4:mpiprocs=3 -q debug\n#PBS -l walltime=20:00\nwc -l < $PBS_NODEFILE\n"
    )
    assert farcast("run", "job.pbs", "--on", "hpc").stdout == "[0] 6\n"
    assert pbs.jobs[-1].resources == {"select": "2:ncpus=4:mpiprocs=3", "place": "scatter", "walltime": "00:20:00"}
