"""Outputs to buckets: at the end, while the job runs, and back again for a retry."""

from driver import eventually, files_in


def test_a_failed_jobs_outputs_are_uploaded_by_the_node_alone(farcast, bucket, data_hosts):
    data_hosts()
    bucket.put({"run/theirs": "not the job's"})
    farcast.write("out/came-with-the-code", "old")
    farcast.job_file(
        outputs={"out": {"to": f"{bucket.url}/run", "filters": ["- *.tmp"]}, "model.pt": f"{bucket.url}/run"},
        run="echo a > 'out/a *b'; echo t > out/a.tmp; ln -s 'a *b' out/last; echo m > model.pt; exit 3",
    )
    job = farcast.submit("--on", "box")
    expected = {"run/theirs": "not the job's", "run/a *b": "a\n", "run/last.rclonelink": "a *b", "run/model.pt": "m\n"}
    eventually(lambda: bucket.files() == expected)
    status = farcast.await_state(job, "failed")
    assert (status["exit_code"], status["outputs"]) == (3, "delivered")
    assert "/run also has theirs, which this job did not leave" in farcast("logs", job).stderr
    farcast("pull", job, "copy")
    assert files_in(farcast.project / "copy") == {"out/a *b": "a\n", "out/last": "a\n", "model.pt": "m\n"}


def test_links_arrive_as_content_in_a_folder_of_the_jobs_own(farcast, bucket, data_hosts):
    data_hosts()
    outputs = {".": "./results", "out": f"{bucket.url}/{{job_id}}"}
    farcast.job_file(
        outputs=outputs, run="mkdir out; echo w > last; ln -s ../last out/best; ln last out/m; chmod 0 out"
    )
    farcast("run", "--on", "box")
    job = farcast.status()["id"]
    assert bucket.files() == {f"{job}/best": "w\n", f"{job}/m": "w\n"}
    assert files_in(farcast.project / "results") == {"last": "w\n"}


def test_nodes_with_different_files_of_one_name_lose_none(farcast, bucket, data_hosts):
    data_hosts(2)
    script = "mkdir out; cd out; echo same > config; echo $FARCAST_NODE_RANK | tee log > shard-$FARCAST_NODE_RANK"
    farcast.job_file(nodes=2, outputs={"out": bucket.url}, run=script)
    farcast("run", "--on", "box")
    assert bucket.files() == {"config": "same\n", "log": "0\n", "node-1/log": "1\n", "shard-0": "0\n", "shard-1": "1\n"}


def test_outputs_are_in_the_bucket_before_teardown_runs(farcast, bucket, data_hosts):
    data_hosts()
    farcast.job_file(
        inputs={"seen": {"from": bucket.url, "mode": "stream", "writable": True}},
        outputs={"out": bucket.url},
        run="mkdir out; echo result > out/a",
        teardown="cat seen/a",
    )
    farcast.submit("--on", "box", "-c", "mine")
    farcast.await_state("last", "succeeded")
    assert farcast("down", "-y", "mine").stdout == "result\n"


def test_a_job_resumes_from_its_checkpoint_on_another_machine(farcast, bucket, data_hosts):
    pool = data_hosts(2)
    farcast.job_file(
        outputs={"ckpt": {"to": f"{bucket.url}/run", "every": "1s", "restore": True}},
        retry=2,
        run='mkdir -p ckpt; if [ -e ckpt/last ]; then echo "resumed from $(cat ckpt/last)" | tee ckpt/final; exit; fi\n'
        "hostname; exec 3> ckpt/half.pt 4> ckpt/train.log; echo half >&3; echo loss >&4\n"
        "echo 40 > ckpt/40.pt; ln -s 40.pt ckpt/last\n"
        "sleep 1000",
    )
    job = farcast.submit("--on", "box")
    eventually(lambda: bucket.files().keys() >= {"run/40.pt", "run/last.rclonelink", "run/train.log"})
    assert "run/half.pt" not in bucket.files()
    first = next(host for host in pool if host.name == farcast("logs", job).stdout.strip())
    first.power_off()
    first.boot()
    farcast("wait", job)
    assert "resumed from 40" in farcast("logs", job).stdout
    assert not list(first.home.glob(f".farcast/node/jobs/{job}-2-*"))
    files = bucket.files()
    assert (files["run/final"], files["run/attempt-1-node-0/half.pt"]) == ("resumed from 40\n", "half\n")


def test_a_bucket_that_is_down_for_a_while_does_not_stop_the_job(farcast, bucket, data_hosts, signals):
    data_hosts()
    script = f"{signals.wait('write')}; mkdir out; echo a > out/a; {signals.wait()}"
    farcast.job_file(outputs={"out": {"to": bucket.url, "every": "1s"}}, run=script)
    job = farcast.submit("--on", "box")
    bucket.relay.go_down()
    signals.send("write")
    eventually(lambda: "The job goes on" in farcast("logs", job).stderr)
    bucket.relay.come_back()
    eventually(lambda: bucket.files() == {"a": "a\n"})
    signals.send()
    farcast("wait", job)
