"""A folder on the client shows one job's results, loses nothing, and says what did not arrive."""

import json
import os
import resource
import subprocess

import pytest

from driver import PROGRAM, eventually, files_in, require, require_lab
from farcast import Client, FarcastError

EPOCHS = "mkdir -p out/all; for n in $(seq $N); do echo $V > out/all/$n; done; touch -d @1700000000 out/all/*"


@pytest.fixture
def results(farcast):
    farcast.job_file(outputs={"out": "./results"}, env={"N": 1}, run=EPOCHS)
    return lambda: files_in(farcast.project / "results")


def ended(farcast, *arguments):
    farcast.await_state(job := farcast.submit(*arguments), "succeeded")
    return job


def on_node(farcast, job, *parts):
    return farcast.home.joinpath("node/jobs", f"{job}-1-0", *parts)


def test_a_shorter_run_takes_the_place_of_a_longer_one_and_spares_the_users_files(farcast, results, tmp_path):
    farcast("run", "env.V=A", "env.N=4")
    first = farcast.status()["id"]
    farcast.write("results/notes", "mine")
    farcast.write("results/all/4", "edited")
    farcast("run", "env.V=B", "env.N=2")
    assert results() == {"all/1": "B\n", "all/2": "B\n", "all/4": "edited", "notes": "mine"}
    farcast("pull", first, tmp_path / "first")
    assert files_in(tmp_path / "first/out/all") == dict.fromkeys("1234", "A\n")


def test_an_edit_that_keeps_the_size_and_the_time_is_still_the_users(farcast, results):
    farcast("run", "env.V=A")
    os.utime(farcast.write("results/all/1", "X\n"), (1_700_000_000, 1_700_000_000))
    farcast("run", "env.V=B")
    assert (results(), farcast.outputs()) == ({"all/1": "B\n"}, {"replaced/results/all/1": "X\n"})


def test_results_that_their_node_has_lost_are_moved_aside_and_not_deleted(farcast, results):
    farcast("run", "env.V=A", "env.N=2")
    on_node(farcast, farcast.status()["id"], "outputs/1/all/2").unlink()
    farcast("run", "env.V=B")
    assert (results(), farcast.outputs()) == ({"all/1": "B\n"}, {"replaced/results/all/2": "A\n"})


def test_an_older_job_never_replaces_a_newer_one(farcast, results):
    older = ended(farcast, "env.V=old", "env.N=2")
    farcast("run", "env.V=new")
    assert "which is newer" in farcast("wait", older).stderr
    assert (results(), farcast.outputs(older)) == ({"all/1": "new\n"}, {"out/all/1": "old\n", "out/all/2": "old\n"})


def test_down_keeps_both_jobs_of_a_rented_machine(farcast, new_cloud, results):
    new_cloud("lambda")
    first = ended(farcast, "--yes", "--on", "lambda", "-c", "dev", "env.V=A")
    farcast("run", "--yes", "-c", "dev", "env.V=B")
    farcast("run", "--yes", "-c", "dev", "env.V=C")
    farcast("down", "--yes", "dev")
    assert (results(), farcast.outputs(first)) == ({"all/1": "C\n"}, {"out/all/1": "A\n"})
    assert farcast.outputs() == {"replaced/results/all/1": "B\n"}


def test_a_folder_inside_another_jobs_destination_is_left_alone(farcast, results):
    farcast("run", "env.V=A", "name=../first try", "outputs.out=./results/{job_name}-{job_id}")
    first = farcast.status()["id"]
    farcast("run", "env.V=B")
    farcast("rerun", first)
    expected = {f"-first-try-{job}/all/1": "A\n" for job in (first, farcast.status()["id"])}
    assert results() == expected | {"all/1": "B\n"}


def test_a_sweep_takes_the_place_of_an_earlier_one_and_a_rerun_only_of_its_failed_trials(farcast, results, signals):
    farcast("sweep", "env.V=a,b,c")
    script = f"run={EPOCHS}; [ $V = x ] || test -e {signals.folder}/go"
    farcast("sweep", "env.V=x,y", script, status=1)
    assert results() == {"0/all/1": "x\n", "1/all/1": "y\n"}
    signals.send()
    farcast("rerun", "last", "--failed")
    assert results() == {"0/all/1": "x\n", "1/all/1": "y\n"}


def test_outputs_may_go_back_into_the_project(farcast):
    farcast.write("go.sh", "cat count; echo 2 > count")
    farcast.write("count", "1\n")
    farcast.job_file(outputs={".": "."}, run="chmod +x go.sh; ./go.sh > seen")
    job = ended(farcast)
    farcast.write("go.sh", "echo edited; cat count")
    farcast("wait", job)
    assert farcast.outputs(job) == {"replaced/project/count": "1\n"}
    farcast("run")
    assert (farcast.project / "seen").read_text() == "edited\n2\n"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("rm outputs/1/all/2", "out/all/2 vanished or changed"),
        ("echo X > outputs/1/all/2", "out/all/2 vanished or changed"),
        ("rm outputs.jsonl outputs/1/all/2", "1 file vanished from"),
    ],
)
def test_what_has_vanished_from_the_node_is_reported_as_lost(farcast, results, damage, words):
    job = ended(farcast, "env.V=A", "env.N=2")
    subprocess.run(damage, shell=True, cwd=on_node(farcast, job), check=True)
    for command in ("wait", "wait", "pull"):
        assert words in farcast(command, job, status=125).stderr
    assert (results(), farcast.status()["outputs"]) == ({"all/1": "A\n"}, "lost")


def test_a_job_folder_that_is_gone_has_lost_its_outputs(farcast, results):
    job = ended(farcast, "env.V=A")
    subprocess.run(["rm", "-r", on_node(farcast, job)], check=True)
    assert "1 file vanished from" in farcast("wait", job, status=125).stderr


def test_what_vanishes_after_it_has_been_delivered_is_not_lost(farcast, results):
    farcast("run", "env.V=A")
    on_node(farcast, job := farcast.status()["id"], "outputs/1/all/1").unlink()
    farcast("pull", job)
    farcast("pull", job, "elsewhere", status=125)
    assert farcast.status()["outputs"] == "delivered"


def test_a_download_from_the_node_fails_if_the_content_has_changed(farcast, results):
    job = ended(farcast, "env.V=A")
    with Client(farcast.home) as client:
        (artifact,) = client.job(job).artifacts()
        assert b"".join(client.job(job).open_artifact(artifact.key)[1]) == b"A\n"
        on_node(farcast, job, "outputs/1/all/1").write_text("X\n")
        with pytest.raises(FarcastError, match="has changed on its node"):
            next(client.job(job).open_artifact(artifact.key)[1])


def test_every_follows_logs_in_place_and_never_shows_half_a_checkpoint(farcast, signals):
    script = f"""
mkdir out; exec 3> out/events.out.tfevents.1 4> out/half.pt
echo one >&3; echo first half >&4; echo whole > out/1.pt
{signals.wait("second")}
echo two >&3; echo second half >&4; exec 4>&-; rm out/1.pt
{signals.wait()}
echo three >&3
"""
    farcast.job_file(outputs={"out": {"to": "./results", "every": 0.2}}, run=script)
    command, folder = farcast.start("run"), farcast.project / "results"
    eventually(lambda: (folder / "1.pt").exists() and (folder / "events.out.tfevents.1").exists())
    with open(folder / "events.out.tfevents.1") as follower:
        assert (follower.read(), (folder / "half.pt").exists()) == ("one\n", False)
        signals.send("second")
        eventually(lambda: (folder / "half.pt").exists() and not (folder / "1.pt").exists())
        assert (folder / "half.pt").read_text() == "first half\nsecond half\n"
        signals.send()
        assert (command.wait(), follower.read()) == (0, "two\nthree\n")
    assert (sorted(os.listdir(folder)), farcast.outputs()) == (["events.out.tfevents.1", "half.pt"], {})


@pytest.fixture
def usb_stick(tmp_path):
    """A real FAT file system: it ignores case, has no links, and refuses many characters."""
    require_lab()
    (image := tmp_path / "stick.img").write_bytes(bytes(2**23))
    (folder := tmp_path / "stick").mkdir()
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    try:
        require(not subprocess.run(["mount.exfat-fuse", device, folder], capture_output=True).returncode, "needs exFAT")
        yield folder
        subprocess.run(["umount", folder], check=True)
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def test_a_disk_without_case_links_or_colons_gets_every_file(farcast, usb_stick):
    script = "mkdir out; cd out; echo $V > Model; echo small > model; echo time > 12:30; ln -s Model best"
    farcast.job_file(outputs={"out": str(usb_stick / "results")}, run=script)
    for value in ("first", "second"):
        said = farcast("run", f"env.V={value}").stderr
        found = files_in(usb_stick / "results")
        assert [found.pop(name) for name in ("Model", "best", "12%3A30")] == [f"{value}\n", f"{value}\n", "time\n"]
        assert list(found.values()) == ["small\n"]
        assert ("cannot hold every name" in said, "has no links, so best" in said) == (True, True)


def test_a_file_that_is_too_large_for_the_disk_holds_nothing_else_up(farcast):
    farcast.job_file(outputs={"out": "./results"}, run="mkdir out; head -c 9000000 /dev/zero > out/a; echo w > out/b")
    job = ended(farcast)
    options = {"cwd": farcast.project, "env": farcast.env, "capture_output": True, "text": True}
    limit = (2**23, 2**23)
    done = subprocess.run(
        [PROGRAM, "wait", job], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit), **options
    )
    assert (done.returncode, "cannot hold a" in done.stderr) == (125, True)
    assert (files_in(farcast.project / "results"), farcast.status()["state"]) == ({"b": "w\n"}, "paused")
    assert json.loads(farcast("gc", "--older-than", "0", "-y", "--json").stdout)["jobs"] == []
