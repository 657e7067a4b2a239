"""Inputs from other jobs: what travels, what is refused, and a job that is submitted before its source ends."""

import os

import pytest
from msgspec.structs import replace

import farcast as api
from driver import files_in
from farcast.lifecycle import packing, targets
from farcast.lifecycle.actions.submit import submit_again
from farcast.model.events import Progress
from farcast.model.job import Input, Job

RANKS = "head -c 3000000 /dev/urandom > $FARCAST_OUTPUT_DIR/w; md5sum < $FARCAST_OUTPUT_DIR/w > $FARCAST_OUTPUT_DIR/sum"


def moved(farcast, *overrides, **options):
    """Runs the job file, and returns its log and the bytes that passed through the client before it started."""
    heard = []
    with api.Client(farcast.home, listener=heard.append) as client:
        job = client.run(farcast.project, overrides, **options)
        totals = {event.label: event.total for event in heard if isinstance(event, Progress)}
        assert job.wait(pull=False).state == "succeeded", "".join(job.logs())
        return "".join(job.logs()), round(sum(totals.values()) / 1e6)


def test_only_what_a_node_lacks_passes_through_the_client(farcast, ssh_target, shared_hosts):
    for number, host in enumerate(shared_hosts):
        farcast.add_target(f"host{number}", **farcast.targets[ssh_target] | {"hosts": [host.name]})
    farcast.job_file(name="first", run=RANKS)
    moved(farcast, on="host0")
    farcast.job_file(inputs={"in": "job://first"}, run='test "$(md5sum < in/w)" = "$(cat in/sum)"')
    assert moved(farcast, on="host0")[1] == 0
    assert moved(farcast, "nodes=2", on=ssh_target)[1] == 6  # Down from the first host, and up to the second.
    assert moved(farcast, on="host1")[1] == 0


def test_each_rank_continues_from_its_own_files(farcast, ssh_target):
    script = "echo $FARCAST_NODE_RANK >> $FARCAST_OUTPUT_DIR/shard; touch $FARCAST_OUTPUT_DIR/of$FARCAST_NODE_RANK"
    farcast.job_file(nodes=2, run=script)
    farcast("run", "--on", ssh_target)
    done = farcast("rerun", "last", "--continue", "--", "sh", "-c", "cd $FARCAST_OUTPUT_DIR; echo $(cat shard; ls)")
    assert sorted(done.stdout.splitlines()) == ["[0] 0 of0 of1 shard", "[1] 1 of0 of1 shard"]


def test_a_trial_is_an_input_and_a_wrong_source_launches_nothing(farcast, signals):
    farcast.job_file(name="tune", outputs={"ck": "./got"}, run="mkdir ck; echo $V > ck/model")
    farcast("sweep", "env.V=a,b")
    assert farcast("run", "name=use", "inputs.m=job://tune/1/ck/model", "--", "cat", "m").stdout == "b\n"
    farcast("run", "name=train", "env.V=c")
    running = farcast.submit("name=slow", "--", "bash", "-c", signals.wait())
    for source, words in {
        "job://train/ckk": "has left no `ckk`. Did you mean `ck`?",
        "job://train": "has left nothing in its FARCAST_OUTPUT_DIR. It has `ck`.",
        "job://use": "has left no outputs",
        "job://tune/9/ck": "is a sweep. Name a trial",
        "job://nobody/ck": "there is no job `nobody`",
        "job://train/../x": "Write `job://ID` or `job://ID/PATH`",
        "job://slow": f"Run `farcast wait {running}`",
    }.items():
        assert words in farcast("run", f"inputs.m={source}", status=2).stderr
    assert "which never changes" in farcast("run", "outputs.ck=job://train", status=2).stderr
    assert "`evn`" in farcast("rerun", "train", "evn.V=1", status=2).stderr
    assert farcast.status()["id"] == running
    assert files_in(farcast.project / "got") == {"model": "c\n"}


@pytest.mark.parametrize(("on", "path"), [("local", "a"), ("elsewhere", "a"), ("local", "b"), ("elsewhere", "b")])
def test_a_job_finds_the_outputs_of_one_that_ends_after_it_was_submitted(farcast, signals, tmp_path, on, path):
    farcast.add_target("elsewhere", type="local", root=str(tmp_path / "other"))
    cpus = f"resources.cpus={len(os.sched_getaffinity(0))}"
    first = farcast.submit(cpus, "--", "bash", "-c", f"{signals.wait()}; echo made > $FARCAST_OUTPUT_DIR/a")
    holder = farcast.submit("--on", on, cpus, "--", "bash", "-c", signals.wait("later"))
    job = Job(inputs={"in": Input(source=f"job://{first}/{path}")}, run="cat in")
    job = replace(job, resources=replace(job.resources, cpus=1))
    with api.Client(farcast.home) as client:
        context = client._context
        frozen = packing.pack(context, job, "p", str(farcast.project), force_setup=False)
        second = submit_again(context, frozen, targets.destinations(context, job, "p", on, None), awaited=[first])
    signals.send()
    farcast("wait", first)
    assert "has its outputs as an input" in farcast("gc", "--older-than", "0", "-y").stderr
    signals.send("later")
    said = farcast("wait", holder, second, status=0 if path == "a" else 125).stderr
    assert farcast("logs", second).stdout == "made\n" if path == "a" else "has left no `b`" in said


def test_a_job_moves_from_a_host_to_a_cloud_and_back(farcast, ssh_target, new_cloud):
    cloud = new_cloud("lambda")
    farcast.job_file(name="train", outputs={"ck": "./ck"}, run="mkdir -p ck; echo $WHERE >> ck/way")
    farcast.await_state(farcast.submit("--on", ssh_target, "env.WHERE=lab"), "succeeded")
    farcast("rerun", "train", "env.WHERE=cloud", "--continue", "--on", "lambda", "-y")
    assert cloud.existing() == []
    farcast("rerun", "train", "env.WHERE=back", "--continue", "--on", ssh_target)
    assert files_in(farcast.project / "ck") == {"way": "lab\ncloud\nback\n"}
