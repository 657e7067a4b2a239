"""Two clients that share a login, and a client that has lost its home."""

import json
import shutil

import pytest

from driver import Farcast, eventually, files_in


@pytest.fixture
def other(farcast, tmp_path):
    """Returns a function that makes a second client, with the first one's targets."""

    def make():
        (tmp_path / "other").mkdir()
        clients.append(Farcast(tmp_path.resolve() / "other"))
        shutil.copy(farcast.home / "config.yaml", clients[-1].home)
        return clients[-1]

    clients = []
    yield make
    for client in clients:
        client.clean_up()


def test_outputs_land_under_the_current_folder_whatever_the_node_says(farcast, other, tmp_path):
    farcast.add_target("box", type="local", root=str(tmp_path / "node"))
    script = "mkdir out; echo 1 > out/a; echo 2 > model.pt"
    farcast.job_file(name="train", outputs={"out": str(tmp_path / "theirs"), "model.pt": "."}, retry=2, run=script)
    job = farcast.submit("--on", "box")
    farcast.await_state(job, "succeeded")
    (spec,) = (tmp_path / "node/jobs").glob("*/spec.json")
    spec.write_text(spec.read_text().replace('"path": "out"', '"path": "../../../out"'))
    (bad := tmp_path / "node/jobs/bad-1-0").mkdir()
    (bad / "spec.json").write_text(json.dumps(json.loads(spec.read_text()) | {"job": "../../bad"}))
    second = other()
    assert [(row["id"], row["outputs"]) for row in second.jobs("--on", "box")] == [(job, "waiting")]
    assert "has no job `trian`. Did you mean `train`?" in second("adopt", "trian", "--on", "box", status=2).stderr
    second("adopt", job[:4], "train", "--on", "box")
    second("wait", job)
    assert (second.outputs(), (tmp_path / "theirs").exists()) == ({"out/a": "1\n", "model.pt": "2\n"}, False)
    assert "sent by another client" in second("rerun", job, status=2).stderr
    farcast("wait", job)
    assert files_in(tmp_path / "theirs") == {"a": "1\n"}


def test_only_the_sender_launches_again_and_never_a_job_that_the_other_has_cleaned_up(
    farcast, other, tmp_path, signals
):
    farcast.add_target("box", type="local", root=str(tmp_path / "node"))
    farcast.job_file(retry=5, run=f"{signals.note('$FARCAST_ATTEMPT')}; {signals.wait()}")
    job = farcast.submit("--on", "box")
    eventually(signals.notes)
    second = other()
    assert "only the client that has sent it" in second("adopt", job, "--on", "box").stderr
    shutil.rmtree(tmp_path / f"node/jobs/{job}-1-0")
    second("wait", job, status=125)
    eventually(lambda: farcast.status(job)["attempts"] == 2 and len(signals.notes()) == 2)
    assert "This is its attempt 2" in second("adopt", job, "--on", "box").stderr
    signals.send()
    second("wait", job)
    second("gc", "--older-than", "0", "-y")
    assert second.jobs("--on", "box") == []
    farcast("wait", job)
    assert signals.notes() == ["1", "2"]


def test_a_sweep_is_adopted_after_the_home_is_lost(farcast, ssh_target, signals):
    script = f"""echo '{{"n": '$N'}}' > $FARCAST_METRICS; mkdir ck; echo $N > ck/m; [ $N = 1 ] || {signals.wait()}"""
    farcast.job_file(name="tune", outputs={"ck": "./got"}, run=script)
    sweep = farcast("sweep", "env.N=1,2,3", "-j", 2, "-d", "--on", ssh_target).stdout.strip()
    shutil.rmtree(farcast.home)
    farcast.home.mkdir()
    farcast.add_target(ssh_target, **farcast.targets[ssh_target])
    assert [(row["id"], row["kind"]) for row in farcast.jobs("--on", ssh_target)] == [(sweep, "sweep")]
    farcast("adopt", "tune", "--on", ssh_target)
    signals.send()
    farcast("wait", sweep)
    assert [(one["parameters"], one["metrics"]) for one in farcast.trials()] == [
        ({"env.N": str(n)}, {"n": n}) for n in (1, 2, 3)
    ]
    assert [farcast.outputs()[f"ck/{n}/m"] for n in range(3)] == ["1\n", "2\n", "3\n"]
