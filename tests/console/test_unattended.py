"""What the console does with nobody attached, and what it reads of real jobs."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from driver import eventually, files_in
from lab import buckets, containers, gpus

MB = 2**20
BUSY = "python3 -c 'held = b\"x\" * 100 * 2**20\nwhile True: pass'"

SAMPLED = """until grep -qs '"memory":[1-9]' $FARCAST_OUTPUT_DIR/../../usage.jsonl; do sleep 0.1; done"""


def samples(console, job):
    return console(f"/jobs/{job}/history")["usage"]["0"]


def test_a_preempted_job_is_recovered_and_its_history_outlives_its_machines(farcast, new_cloud, new_console, signals):
    cloud = new_cloud("gcp")
    farcast.env["FARCAST_CLOUDS"] = "gcp"
    script = f"echo try $FARCAST_ATTEMPT; {signals.note('up')}; [ $FARCAST_ATTEMPT = 2 ] || sleep 600; {SAMPLED}"
    farcast.job_file(run=f"{script}; echo kept > $FARCAST_OUTPUT_DIR/result", resources={"spot": True})
    console, job = new_console(), farcast.submit("-y", "--on", "gcp")
    eventually(signals.notes)
    cloud.preempt(cloud.existing()[0])
    console.await_job(job, state="succeeded", outputs="delivered")
    eventually(lambda: not console("/clusters"))
    assert (files_in(farcast.project / "farcast-outputs" / job), cloud.existing()) == ({"result": "kept\n"}, [])
    history = console(f"/jobs/{job}/history")
    assert [attempt["outcome"] for attempt in history["attempts"]] == ["preemption", "succeeded"]
    second = [stage["name"] for stage in history["stages"] if stage["attempt"] == 2]
    assert second == ["provisioning", "upload", "queued", "setup", "run", "outputs", "outputs"]
    assert history["usage"]["0"]
    assert console(f"/jobs/{job}/log")["text"] == "try 2\n"
    assert "is gone" in console(f"/jobs/{job}/log", attempt=1)["problem"]
    assert console(f"/jobs/{job}/rerun", "POST", status=402)["plan"]["offers"][0]["target"] == "gcp"
    assert cloud.existing() == []
    (spend,) = console("/cost", by="job")
    assert abs(sum(day["dollars"] for day in console("/cost/daily")) / spend["dollars"] - 1) < 0.01


def test_a_failed_delivery_pauses_the_job_and_the_message_links_to_it(farcast, inbox, new_console):
    inbox.subscribe(when=["paused"])
    farcast.write("blocked")
    farcast.job_file(run="mkdir out; echo only > out/copy", outputs={"out": "blocked/results"})
    console, job = new_console(), farcast.submit("-c", "mine")
    console.await_job(job, state="paused")
    assert f"{console.url}/jobs/{job}" in eventually(lambda: inbox.webhook.received)[0][1]
    assert job in console("/clusters/mine/down", "POST", json={"force": True}, status=409)["error"]
    (file,) = console(f"/jobs/{job}/outputs")
    assert (file["path"], console.http.get(f"/api/v1/jobs/{job}/outputs/{file['key']}").text) == ("out/copy", "only\n")
    families = text_string_to_metric_families(console.http.get("/metrics").text)
    found = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert (found["farcast_jobs", "paused"], found["farcast_jobs", "succeeded"]) == (1, 0)
    assert found["farcast_undelivered_jobs",] == 1


def test_old_outputs_do_not_overwrite_those_of_a_later_job(farcast, new_console):
    farcast.job_file(run="mkdir out; echo $FARCAST_JOB_ID > out/id", outputs={"out": "results"})
    old = farcast.submit()
    farcast.await_state(old, "succeeded")
    farcast("wait", new := farcast.submit())
    last = farcast.submit("outputs.out=other")
    console = new_console()
    console.await_job(last, outputs="delivered")
    console.await_job(old, outputs="delivered")
    assert files_in(farcast.project / "results") == {"id": f"{new}\n"}
    assert list(files_in(farcast.project / "farcast-outputs" / old).values()) == [f"{old}\n"]
    first = console("/jobs", limit=2)
    assert [job["id"] for job in first["jobs"] + console("/jobs", before=first["next"])["jobs"]] == [last, new, old]


def test_no_download_leaves_the_jobs_files(farcast, console, tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "page.html").write_text("private")
    made = f"mkdir d; echo '<b>' > d/page.html; ln -s {private} dir; ln -s {private}/page.html file; touch $'\\xff'"
    job = farcast.submit("--", "bash", "-c", f"cd $FARCAST_OUTPUT_DIR; {made}")
    console.await_job(job, outputs="delivered")
    keys = {file["path"]: file["key"] for file in console(f"/jobs/{job}/outputs")}
    assert list(keys) == ["d/page.html", "dir/page.html", "file", "\ufffd"]  # The job's links were sealed as copies.

    def get(key):
        return console.http.get(f"/api/v1/jobs/{job}/outputs/{key}")

    page = get(keys["d/page.html"])
    assert (page.text, page.headers["content-type"]) == ("<b>\n", "application/octet-stream")
    assert page.headers["content-disposition"].startswith("attachment")
    assert "sandbox" in page.headers["content-security-policy"]
    folder = farcast.project / "farcast-outputs" / job / "d"
    folder.rename(tmp_path / "moved")
    folder.symlink_to(private)
    (linked := folder.with_name("file")).unlink()
    linked.symlink_to(private / "page.html")
    for key in keys["d/page.html"], keys["file"], "..%2F..%2Ffarcast.yaml", "%2e%2e":
        assert get(key).status_code in (400, 404)


def test_a_nodes_log_is_streamed_through_a_lost_connection_and_its_use_is_sampled(
    farcast, new_host, new_console, signals
):
    host = new_host()
    host.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))
    script = f"{BUSY} & seq 100000; {signals.wait()}; printf 'caf\\303'; sleep 0.5; printf '\\251\\n'"
    farcast.job_file(run=script, resources={"gpus": 1})
    console, job = new_console(), farcast.submit("--on", f"ssh://{host.name}")
    expected, text = "".join(f"{number}\n" for number in range(1, 100001)), ""
    with console.http.stream("GET", f"/api/v1/jobs/{job}/log/stream") as stream:
        for line in stream.iter_lines():
            text += json.loads(line[6:])["text"] if line.startswith("data: ") else ""
            if text == expected and not (signals.folder / "go").exists():
                busy = eventually(lambda: [s for s in samples(console, job) if s["memory"] > 100 * MB and s["cpus"]])
                host.drop_connections()
                signals.send()
    assert text == f"{expected}café\n" == console.http.get(f"/api/v1/jobs/{job}/log/download").text
    assert (busy[0]["gpus"], busy[0]["cpus"] < 1.5, busy[0]["memory"] < 200 * MB) == ({"0": [90, 512 * MB]}, True, True)
    assert [match["line"] for match in console(f"/jobs/{job}/log/search", q="99999")["matches"]] == ["99999"]
    assert "no place" in console(f"/jobs/{job}/log", after="7-0", status=400)["error"]
    console.await_job(job, state="succeeded")
    assert "no node 1" in console(f"/jobs/{job}/log", node=1, status=400)["error"]


@pytest.mark.parametrize("kind", ["slurm", "kubernetes"])
def test_a_job_in_a_schedulers_queue_is_seen_through(farcast, request, kind, new_console):
    target = request.getfixturevalue(f"{kind}_target")
    farcast.job_file(run=f"echo said; {SAMPLED}; touch $FARCAST_OUTPUT_DIR/made")
    console, job = new_console(), farcast.submit("--on", target)
    events = console.http.get(f"/api/v1/jobs/{job}/log/stream").text.splitlines()
    assert "".join(json.loads(line[6:])["text"] for line in events if line.startswith("data: ")) == "said\n"
    console.await_job(job, state="succeeded", outputs="delivered")
    assert [file["path"] for file in console(f"/jobs/{job}/outputs")] == ["made"]
    assert any(sample["memory"] for sample in eventually(lambda: samples(console, job)))
    assert {"queued", "run", "outputs"} <= {stage["name"] for stage in console(f"/jobs/{job}/history")["stages"]}


@pytest.mark.parametrize("kind", ["az", "gs"])
def test_access_to_a_bucket_is_tested_before_it_is_kept(farcast, new_bucket, new_console, kind):
    bucket = new_bucket(kind)
    farcast.env.pop("AZURE_STORAGE_CONNECTION_STRING", None)
    console, wish = new_console(), {"url": bucket.url, "writable": True}
    if kind == "az":
        wish["endpoint"] = f"{bucket.relay.url}/{buckets.AZURE_ACCOUNT}"
        wish["login"] = {
            "AZURE_STORAGE_ACCOUNT": buckets.AZURE_ACCOUNT,
            "AZURE_STORAGE_KEY": f"{buckets.AZURE_KEY}\r\n",
        }
    assert bucket.name in console("/buckets", "POST", json=wish | {"url": f"{bucket.url}x"}, status=400)["error"]
    assert "PATH is no part" in console("/buckets", "POST", json=wish | {"login": {"PATH": "/"}}, status=400)["error"]
    assert (console("/buckets"), console("/secrets")) == ([], {})
    console("/buckets", "POST", json=wish)
    assert console("/buckets/test", "POST", json={"url": bucket.url})["problem"] is None
    assert (list(console("/secrets")), bucket.files()) == (list(wish.get("login", ())), {})


def test_processes_under_dockers_daemon_are_sampled(farcast, use_engine, new_console):
    use_engine("docker")
    farcast.job_file(image=containers.IMAGE, run="held=$(head -c 40000000 /dev/zero | tr '\\0' x); sleep 600; echo")
    console, job = new_console(), farcast.submit("--on", "box")
    assert eventually(lambda: max([0, *(sample["memory"] for sample in samples(console, job))]) > 60 * MB)
