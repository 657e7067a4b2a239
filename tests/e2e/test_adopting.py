"""Two clients that share a login, and a client that has lost its home."""

import json
import re
import shutil
import urllib.request

import pytest

from driver import eventually, files_in
from lab import gpus, hosts, kubernetes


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


def test_pods_that_another_client_has_fetched_end_and_are_not_retried(farcast, other, kube):
    farcast.job_file(name="sent", retry=3, env={"N": "1"}, run="echo $N > $FARCAST_OUTPUT_DIR/n")
    job = farcast.submit("--on", "kube", "secrets.KEY=hidden")
    waiting = farcast.submit("--on", "kube", "name=big", "resources.cpus=999")
    second = other()

    def listed():
        return [
            (row["id"], row["state"], "cannot be scheduled" in (row["reason"] or ""))
            for row in second.jobs("--on", "kube")
        ]

    eventually(lambda: sorted(listed()) == sorted([(waiting, "queued", True), (job, "succeeded", False)]))
    assert re.search(rf"{waiting} +big +queued +999\b", second("top", "--on", "kube").stdout)
    assert "once it has started" in second("adopt", "big", "--on", "kube", status=2).stderr
    farcast("cancel", waiting)
    second("adopt", "sent", "--on", "kube")
    second("wait", job)
    eventually(lambda: kube.get("pods") == [])
    assert (second.outputs(), listed(), [name for name in kube.leftovers() if name.endswith("secrets")]) == (
        {"n": "1\n"},
        [],
        [],
    )
    assert "another client has adopted it" in farcast("wait", job, status=130).stderr
    eventually(lambda: kube.leftovers() == [])


@pytest.mark.thorough
def test_a_job_on_a_volume_is_adopted_after_its_pods_have_ended(farcast, other, kube):
    kubernetes.make_claim(kube.name, "shared")
    kube.target(volume="shared")
    job = farcast.submit("--on", "kube", "retry=3", "--", "sh", "-c", "echo 1 > $FARCAST_OUTPUT_DIR/n")
    kube("wait", "--for", "condition=complete", "--timeout", "90s", "jobs", "--all")
    second = other()
    second("adopt", job, "--on", "kube")
    for client in second, farcast:
        client("wait", job)
        assert (client.outputs(), client.status(job)["attempts"]) == ({"n": "1\n"}, 1)


def test_what_is_free_is_shown_to_one_who_may_list_the_nodes(farcast, kube):
    farcast.await_state(
        farcast.submit("--on", "kube", "-c", "dev", "resources.memory=100MB", "--", "sleep", "600"), "running"
    )
    assert "to see the nodes" in farcast("top", "--on", "kube").stdout
    farcast.env["KUBECONFIG"] = str(kubernetes.FOLDER / "admin")
    kube.target(namespace=kube.name)
    usage = json.loads(farcast("top", "--on", "kube", "--json").stdout)
    (node,), (_, pods) = usage["hosts"], usage["claims"]
    assert (node["host"], pods["name"], pods["hosts"]) == (kubernetes.NODE, "the cluster dev", [kubernetes.NODE])
    assert node["memory"] - node["free_memory"] >= pods["memory"] - 1e-6 > 0.09


def test_slurm_shows_who_holds_its_gpus_and_who_waits(farcast, new_slurm):
    slurm = new_slurm()
    slurm.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))
    mine = farcast.submit("--on", "hpc", "resources.gpus=A100:1", "--", "sleep", "600")
    farcast.await_state(mine, "running")
    slurm.login.run("sbatch -J 'a|b' --gpus=4 --wrap 'sleep 600'; sbatch -J held --hold -N2 --gres=gpu:2 --wrap true")
    usage = json.loads(farcast("top", "--on", "hpc", "--json").stdout)
    main = next(host for host in usage["hosts"] if host["host"] == "main")
    assert [main[key] for key in ("gpus", "free_gpus", "gpu_name", "cpus", "note")] == [
        4,
        3,
        "a100",
        16,
        "1 of 2 nodes idle",
    ]
    first, *others = usage["claims"]
    assert (first["job"], first["gpus"], first["user"]) == (mine, 1, None)
    assert sorted((one["name"], one["state"], one["gpus"], one["user"]) for one in others) == [
        (name, "queued", 4, hosts.USER) for name in ("a|b", "held")
    ]
    farcast("cancel", mine)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["slurm", "pbs", "kubernetes"])
def test_a_job_on_held_nodes_is_reached_on_its_second_and_cancelled_by_another_client(
    farcast, other, kind, request, word, free_port
):
    target = request.getfixturevalue(f"{kind}_target")
    serve = f"echo own > /tmp/{word}; python3 -m http.server -b 127.0.0.1 {free_port}"
    farcast.job_file(nodes=2, grace=0, run=f"[ $FARCAST_NODE_RANK = 1 ] || sleep 600; {serve}")
    farcast.await_log(job := farcast.submit("--on", target, "-c", "dev"), "Serving")
    farcast("cp", f"{job}:/tmp/{word}", "copy", "--node", 1)
    forward = farcast.start("forward", job, f"0:{free_port}", "--node", 1)
    assert urllib.request.urlopen(forward.stdout.readline().split()[1]).status == 200
    second = other()
    second("adopt", job, "--on", target)
    second("cancel", job)
    forward.wait()
    assert (farcast.status(job)["state"], (farcast.project / "copy").read_text()) == ("cancelled", "own\n")
    assert farcast("run", "-c", "dev", "nodes=1", "--", "echo", "again").stdout == "again\n"
