"""Inputs from buckets and the web: tested first, then copied or mounted."""

import base64
import datetime
import hashlib
import json
import os
import zipfile

import pytest

from driver import eventually, files_in, processes, require
from lab import TOOLS, buckets, containers, messages, web

MB = 2**20
SHOW = "cd data; for file in $(find . -type f | sort); do echo $file $(head -c 20 $file); done"


@pytest.mark.parametrize("kind", ["s3", "az", "gs"])
def test_every_store_gives_inputs_and_takes_outputs(farcast, new_bucket, data_hosts, kind):
    (host,), bucket = data_hosts(), new_bucket(kind)
    bucket.put({"set/a": "a", "set/deep/ü b": "b", "one.txt": "one", "seen/s": "s"})
    farcast.job_file(
        inputs={"data": f"{bucket.url}/set/", "~/first": f"{bucket.url}/one.txt"}
        | {"mounted": {"from": f"{bucket.url}/seen", "mode": "stream", "writable": True}},
        outputs={"out": f"{bucket.url}/results"},
        run="mkdir out; cat data/a data/deep/* ~/first mounted/s > out/all; echo w > mounted/w\n"
        "env | grep -cE 'AWS|AZURE|RCLONE|private' || :",
    )
    done = farcast("run", "--on", "box")
    assert done.stdout == "0\n"
    assert f"Outputs: {bucket.url}/results (1 file, 6 B)" in done.stderr
    assert {name: text for name, text in bucket.files().items() if name.startswith(("results", "seen", "."))} == {
        "results/all": "abones",
        "seen/s": "s",
        "seen/w": "w\n",
    }
    assert farcast.status()["outputs"] == "delivered"
    left = "".join([*files_in(host.home / ".farcast/node/jobs").values(), *files_in(farcast.home).values()])
    assert buckets.KEYS["admin"][1] not in left
    assert buckets.AZURE_KEY not in left


def test_a_copy_is_fetched_once_and_then_only_what_changed(farcast, bucket, data_hosts):
    data_hosts()
    bucket.put({"big": b"x" * 4 * MB, "changes": "old", "goes": "goes", "damaged": "fine"})
    farcast.job_file(inputs={"data": bucket.url}, run=f"({SHOW}); echo broken > data/damaged")
    farcast("run", "--on", "box")
    assert bucket.relay.moved > 4 * MB
    bucket.put({"changes": "newer", "comes": "comes"})
    bucket.delete("goes")
    before = bucket.relay.moved
    lines = farcast("run", "--on", "box").stdout.splitlines()
    assert lines == [f"./big {'x' * 20}", "./changes newer", "./comes comes", "./damaged fine"]
    assert bucket.relay.moved - before < MB


def test_one_object_is_tested_without_listing_the_rest(farcast, bucket, data_hosts):
    data_hosts()
    bucket.put({f"set/{number:0200}": "" for number in range(300)} | {"set/one": "one"})
    farcast.job_file(inputs={"one": f"{bucket.url}/set/one"}, run="cat one")
    assert farcast("run", "--on", "box").stdout == "one"
    assert bucket.relay.moved < 300 * 200


@pytest.mark.parametrize("content", ["some", ""])
def test_a_sound_input_is_tested_in_one_run_of_rclone(farcast, bucket, data_hosts, tmp_path, content):
    data_hosts()
    bucket.put({"set/a": content, "set/b": content})
    farcast.install("rclone", f'#!/bin/sh\necho "$*" >> {tmp_path}/runs\nexec {buckets.RCLONE} "$@"\n')
    farcast.job_file(inputs={"data": f"{bucket.url}/set"}, run="cat data/a")
    assert farcast("run", "--on", "box").stdout == content
    assert (tmp_path / "runs").read_text().count("bucket:") == 1


def test_a_later_job_does_not_change_a_running_ones_copy(farcast, bucket, data_hosts, signals):
    data_hosts()
    bucket.put({"file": "first"})
    farcast.job_file(inputs={"data": bucket.url}, run=f"echo waiting; {signals.wait()}; cat data/file")
    farcast.await_log(job := farcast.submit("--on", "box"), "waiting")
    bucket.put({"file": "the second"})
    assert farcast("run", "--on", "box", "--", "cat", "data/file").stdout == "the second"
    signals.send()
    assert farcast("logs", "-f", job).stdout == "waiting\nfirst"


def test_nodes_that_share_a_folder_fetch_once_between_them(farcast, bucket, data_hosts, signals):
    (signals.folder / "home").mkdir()
    data_hosts(2, home=signals.folder / "home")
    bucket.put({"big": b"x" * 4 * MB})
    farcast.job_file(nodes=2, inputs={"data": bucket.url}, run="wc -c < data/big")
    assert farcast("run", "--on", "box").stdout.count(str(4 * MB)) == 2
    assert bucket.relay.moved < 5 * MB
    farcast("down", "-y", farcast.status()["cluster"])
    assert not list(signals.folder.rglob("big"))


def test_filters_choose_what_is_copied(farcast, bucket):
    bucket.put({"a.csv": "a", "a.bin": "no", "raw/b.csv": "no", "more/c.csv": "c"})
    farcast.job_file(inputs={"data": {"from": bucket.url, "filters": ["- raw/", "+ */", "+ *.csv", "- *"]}}, run=SHOW)
    assert farcast("run").stdout == "./a.csv a\n./more/c.csv c\n"


def test_a_copy_never_overwrites_the_users_own_file(farcast, bucket, data_hosts):
    (host,) = data_hosts()
    bucket.put({"mine": "from the bucket", "other": "other"})
    host.run("mkdir data; echo my own > data/mine")
    farcast.job_file(inputs={"~/data": bucket.url}, run=f"cd; {SHOW}")
    assert "would overwrite /run/home/data/mine" in farcast("run", "--on", "box", status=125).stderr
    farcast.job_file(inputs={"~/data": {"from": bucket.url, "existing": "keep"}}, run=f"cd; {SHOW}")
    assert farcast("run", "--on", "box").stdout == "./mine my own\n./other other\n"


def test_a_mount_reads_on_demand_within_its_cache_and_ends_with_the_job(farcast, bucket, data_hosts, signals):
    (host,) = data_hosts()
    bucket.put({f"part{number}": os.urandom(2 * MB) for number in range(8)} | {"unread": b"x" * 40 * MB})
    farcast.job_file(
        inputs={"~/data": {"from": bucket.url, "mode": "stream", "cache": "4MB"}},
        run=f"cat ~/data/part* | wc -c; touch ~/data/new || echo read-only; {signals.wait()}",
    )
    farcast.await_log(job := farcast.submit("--on", "box"), "read-only")
    eventually(lambda: int(host.run("du -sk .farcast/node/jobs/*/mounts", check=False).split()[0]) < 4500)
    assert not processes(buckets.KEYS["admin"][1])
    farcast("cancel", job)
    assert farcast("logs", job).stdout.startswith(f"{16 * MB}\n")
    assert bucket.relay.moved < 50 * MB  # Not the unread file. What the small cache drops may be fetched twice.
    assert "fuse.rclone" not in host.run("cat /proc/mounts")
    assert not processes(f"bucket:{bucket.name}")


def test_a_mount_whose_runner_is_killed_is_removed_and_harms_no_bucket(farcast, bucket, data_hosts):
    (host,) = data_hosts()
    bucket.put({"precious": "data"})
    farcast.job_file(
        inputs={"data": {"from": bucket.url, "mode": "stream", "writable": True}},
        run="echo new > data/new; echo up; sleep 1000",
    )
    farcast.await_log(job := farcast.submit("--on", "box"), "up")
    host.run(f"kill -KILL $(cat .farcast/node/jobs/{job}-1-0/pid)")
    farcast("wait", job, status=125)
    assert "fuse.rclone" not in host.run("cat /proc/mounts")
    farcast("down", "-y", farcast.status()["cluster"])
    assert bucket.files() == {"precious": "data", "new": "new\n"}


def test_a_mount_outlasts_an_outage_of_the_store_as_the_job_starts(farcast, bucket, data_hosts, signals):
    data_hosts()
    bucket.put({"file": "there"})
    farcast.job_file(resources={"cpus": os.cpu_count()}, run=signals.wait())
    farcast.submit("--on", "box")
    mounted = {"data": {"from": bucket.url, "mode": "stream"}}
    farcast.job_file(resources={"cpus": 1}, inputs=mounted, run="cat data/file")
    job = farcast.submit("--on", "box")
    bucket.relay.go_down()
    signals.send()
    eventually(lambda: "Trying again" in farcast("logs", job).stderr)
    bucket.relay.come_back()
    assert farcast("logs", "-f", job).stdout == "there"


def test_without_fuse_the_error_offers_a_copy(farcast, bucket, data_hosts):
    data_hosts(prepare="mount --bind /dev/null /bin/fusermount3")
    bucket.put({"a": "a"})
    farcast.job_file(inputs={"data": {"from": bucket.url, "mode": "stream"}}, run="true")
    said = farcast("run", "--on", "box", status=2).stderr
    assert "needs FUSE" in said
    assert "Use `mode: copy`" in said


@pytest.mark.parametrize("engine", ["podman", "docker", "apptainer"])
def test_a_container_sees_copies_and_mounts_at_any_path(farcast, bucket, data_hosts, engine, signals):
    (signals.folder / "fuse.conf").write_text("user_allow_other\n" * (engine == "docker"))
    (host,) = data_hosts(
        prepare=f"{containers.prepare(engine)}\nmount --bind {signals.folder}/fuse.conf /etc/fuse.conf"
    )
    containers.equip(host, engine)
    bucket.put({"in/a": "a"})
    farcast.job_file(
        image=containers.IMAGE,
        inputs={"/copied": f"{bucket.url}/in", "/gcs_dir": {"from": bucket.url, "mode": "stream", "writable": True}},
        outputs={"/output": f"{bucket.url}/out"},
        run="umask 077; cat /copied/a /gcs_dir/in/a > /gcs_dir/both; echo o > /output/o",
    )
    farcast("run", "--on", "box")
    assert bucket.files() == {"in/a": "a", "both": "aa", "out/o": "o\n"}


def test_what_is_wrong_with_a_bucket_is_said_before_anything_starts(farcast, bucket):
    bucket.put({"data/a": "a"})

    def refusal(env=None, status=2, **job):
        farcast.job_file(run="true", **job)
        return farcast("run", env=env, status=status).stderr

    reading, writing = {"inputs": {"d": f"{bucket.url}/data"}}, {"outputs": {"o": f"{bucket.url}/out"}}
    assert "the bucket `no-such` of s3://no-such/x does not exist" in refusal(inputs={"d": "s3://no-such/x"})
    assert "the bucket `no-such` of s3://no-such/x does not exist" in refusal(outputs={"o": "s3://no-such/x"})
    assert f"there is nothing at {bucket.url}/dta" in refusal(inputs={"d": f"{bucket.url}/dta"})
    assert f"no permission to read {bucket.url}/data" in refusal(bucket.variables("stranger"), **reading)
    assert f"no permission to write to {bucket.url}/out" in refusal(bucket.variables("reader"), **reading, **writing)
    assert "wrong, or have expired" in refusal({"AWS_SECRET_ACCESS_KEY": "wrong"}, **reading)
    assert "with no credentials. Store AWS_ACCESS_KEY_ID" in refusal({"AWS_ACCESS_KEY_ID": ""}, **reading)
    assert "give cos://b/x its `endpoint`" in refusal(inputs={"d": "cos://b/x"})
    assert "farcast.yaml:3:6: `inputs.d` names no bucket" in refusal(inputs={"d": "s3:///x"})
    assert "farcast.yaml:3:6: `outputs.o` is on a web server" in refusal(outputs={"o": f"{bucket.relay.url}/x"})
    assert "names no place in a bucket" in refusal(inputs={"d": f"{bucket.url}/../x"})
    assert "only a folder can be mounted" in refusal(inputs={"d": {"from": f"{bucket.url}/data/a", "mode": "stream"}})
    bucket.relay.go_down()
    assert "cannot reach the store" in refusal(status=125, **reading)
    assert farcast.jobs() == []
    assert bucket.files() == {"data/a": "a"}


@pytest.mark.parametrize("kind", ["az", "gs"])
def test_the_other_stores_tell_a_missing_bucket_too(farcast, new_bucket, kind):
    bucket = new_bucket(kind)
    farcast.job_file(inputs={"d": f"{kind}://no-such/x"}, run="true")
    assert "the bucket `no-such`" in farcast("run", status=2).stderr
    if kind == "az":
        wrong = bucket.variables()["AZURE_STORAGE_CONNECTION_STRING"].replace(buckets.AZURE_KEY, "d3Jvbmc=")
        farcast.job_file(outputs={"o": bucket.url}, run="true")
        assert (
            "no permission to write" in farcast("run", env={"AZURE_STORAGE_CONNECTION_STRING": wrong}, status=2).stderr
        )


def test_create_makes_a_bucket_that_is_missing(farcast, bucket):
    farcast.job_file(inputs={"data": {"from": f"{bucket.url}-new", "create": True}}, run="ls -A data")
    assert farcast("run").stdout == ""
    assert f"{bucket.name}-new/" in buckets.rclone("s3", "lsf", "lab:")


def test_credentials_come_from_secrets_a_profile_or_the_node(farcast, bucket, data_hosts, tmp_path):
    (host,) = data_hosts()
    bucket.put({"a": "a"})
    for name in bucket.variables():
        del farcast.env[name]
    identifier, secret = buckets.KEYS["reader"]
    keys = f"aws_access_key_id = {identifier}\naws_secret_access_key = {secret}\n"
    given = {"from": bucket.url, "endpoint": bucket.relay.url}

    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(f"[work]\n{keys}")
    (tmp_path / ".aws/config").write_text(f"[profile work]\nendpoint_url = {bucket.relay.url}\n")
    farcast.job_file(inputs={"data": bucket.url}, run="cat data/a")
    assert farcast("run", "--on", "box", env={"AWS_PROFILE": "work"}).stdout == "a"

    farcast("secrets", "set", "R2_ACCESS_KEY_ID", input=identifier)
    farcast("secrets", "set", "R2_SECRET_ACCESS_KEY", input=secret)
    farcast.job_file(inputs={"data": given | {"from": f"r2://{bucket.name}"}}, run=f"cat data/a; echo {secret}")
    assert farcast("run", "--on", "box").stdout == "a***\n"

    host.run("mkdir .aws")
    host.write(".aws/credentials", f"[default]\n{keys}")
    farcast.job_file(inputs={"data": given | {"credentials": "node"}}, run="cat data/a")
    assert farcast("run", "--on", "box").stdout == "a"
    assert "there is nothing at" in farcast("run", "--on", "box", f"inputs.data.from={bucket.url}/x", status=125).stderr
    farcast.job_file(
        outputs={"o": {"to": bucket.url, "endpoint": bucket.relay.url, "credentials": "node"}}, run="echo ran"
    )
    done = farcast("run", "--on", "box", status=125)
    assert (done.stdout, "with the node's own credentials" in done.stderr) == ("", True)


def test_the_vendors_commands_turn_a_login_into_credentials_for_the_nodes(farcast, new_bucket, data_hosts, tmp_path):
    data_hosts()
    s3, azure = new_bucket("s3"), new_bucket("az")
    s3.put({"a": "a"})
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_CONNECTION_STRING"):
        del farcast.env[name]
    soon = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)).isoformat()
    exported = dict(zip(("AccessKeyId", "SecretAccessKey"), buckets.KEYS["reader"], strict=True), Expiration=soon)
    for name, answer in (("aws", json.dumps(exported)), ("az", buckets.azure_signature(azure.name))):
        farcast.install(name, f"#!/bin/sh\necho '{answer}'")
    (tmp_path / "config").write_text("[default]\nsso_session = work\n")
    farcast.env["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    account = buckets.AZURE_ACCOUNT
    to = {"to": f"abfss://{azure.name}@{account}.dfs.core.windows.net/run", "endpoint": f"{azure.relay.url}/{account}"}
    farcast.job_file(inputs={"data": s3.url}, outputs={"out": to}, run="cp -r data out")
    assert f"the credentials for {s3.url} expire in" in farcast("run", "--on", "box").stderr
    assert azure.files() == {"run/a": "a"}


def test_the_oldest_python_runs_images_buckets_and_messages(farcast, bucket, data_hosts, inbox):
    require((python := TOOLS / "oldest-python/bin/python").exists(), "needs Python 3.8")
    (host,) = data_hosts(prepare=containers.prepare("podman"))
    farcast.add_target("box", type="ssh", hosts=[host.name], python=str(python))
    inbox.subscribe()
    bucket.put({"in/a": "a"})
    given = f"{bucket.url}/in"
    farcast.job_file(
        image=containers.IMAGE,
        inputs={"copy": {"from": given, "filters": ["+ a/***"]}, "mount": {"from": given, "mode": "stream"}},
        outputs={"out": {"to": bucket.url, "every": "1s"}},
        setup="mkdir out",
        run="cat copy/a mount/a > out/both",
    )
    farcast("run", "--on", "box")
    assert bucket.files()["both"] == "aa"
    assert [sender for sender, _ in inbox.subjects()] == [host.address] * 2


def test_a_google_key_is_exchanged_for_a_token_without_resting_on_the_node(farcast, new_bucket, data_hosts):
    class Tokens(web.Server):
        def answer(self, request):
            asked.append((request.client_address[0], request.rfile.read(int(request.headers["Content-Length"]))))
            return 200, {"Content-Type": "application/json"}, b'{"access_token": "t", "expires_in": 3600}'

    asked, (host,), bucket, tokens = [], data_hosts(), new_bucket("gs"), Tokens()
    bucket.put({"a": "a"})
    del farcast.env["STORAGE_EMULATOR_HOST"]
    key = {"type": "authorized_user", "client_id": "c", "client_secret": "s", "refresh_token": "refresh-me"}
    farcast("secrets", "set", "GOOGLE_APPLICATION_CREDENTIALS", input=json.dumps(key | {"token_uri": tokens.url}))
    look = "grep -rl refresh-m[e] ~/.farcast /tmp || :"
    farcast.job_file(
        inputs={"d": {"from": bucket.url, "endpoint": bucket.relay.url, "mode": "stream"}}, run=f"cat d/a; {look}"
    )
    assert farcast("run", "--on", "box").stdout == "a"
    assert any(sender == host.address and b"refresh-me" in body for sender, body in asked)
    tokens.close()


def test_a_web_file_is_resumed_and_fetched_again_only_when_it_changes(farcast, with_rclone, tmp_path):
    authority, tls = messages.certificate(tmp_path)
    site = web.Files(tls=tls)
    farcast.env["SSL_CERT_FILE"] = str(authority)
    site.files["/w.bin"], site.cut_once_after = (data := os.urandom(3 * MB)), 2 * MB
    farcast.job_file(inputs={"models/": f"{site.url}/w.bin"}, run="md5sum < models/w.bin")
    for _ in range(2):
        assert farcast("run").stdout.split()[0] == hashlib.md5(data).hexdigest()
    assert site.sent < 3 * MB + 10
    site.files["/w.bin"] = b"new"
    assert farcast("run", "--", "cat", "models/w.bin").stdout == "new"
    farcast.job_file(inputs={"w": f"{site.url}/none?signature=hush"}, run="true")
    assert f"{site.url}/none does not exist" in farcast("run", status=2).stderr
    site.close()


def test_a_download_that_is_cut_again_and_again_goes_on_while_it_gets_further(farcast):
    class Unsteady(web.Files):
        def answer(self, request):
            self.cut_once_after = 10
            return super().answer(request)

    site = Unsteady(address="127.0.0.1")
    site.files["/w"] = b"0123456789" * 8
    farcast.job_file(inputs={"w": f"{site.url}/w"}, run="cat w")
    assert farcast("run", env={"no_proxy": "127.0.0.1"}).stdout == "0123456789" * 8
    site.close()


def test_a_signature_or_login_in_a_url_is_in_no_job_folder_and_no_message(farcast, new_bucket, data_hosts):
    class Private(web.Files):
        def answer(self, request):
            is_known = request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hush@1').decode()}"
            return super().answer(request) if is_known or "?" in request.path else (401, {}, b"")

    (host,), bucket, site = data_hosts(), new_bucket("az"), Private()
    bucket.put({"in/a": "a"})
    site.files = {"/b%20%C3%BC?sig=hush": b"b", "/c": b"c"}
    del farcast.env["AZURE_STORAGE_CONNECTION_STRING"]
    signature, account = buckets.azure_signature(bucket.name), buckets.AZURE_ACCOUNT
    azure, endpoint = f"https://{account}.blob.core.windows.net/{bucket.name}", f"{bucket.relay.url}/{account}"
    farcast.job_file(
        workdir=None,
        inputs={"in": {"from": f"{azure}/in?{signature}", "endpoint": endpoint}, "b": f"{site.url}/b ü?sig=hush"}
        | {"c": site.url.replace("://", "://me:hush%401@") + "/c"},
        outputs={"out": {"to": f"{azure}/out?{signature}", "endpoint": endpoint}},
        run="cat in/a b c > out",
    )
    said = [farcast("run", "--on", "box").stderr, farcast("jobs", "last").stdout]
    assert bucket.files()["out/out"] == "abc"
    for url in (site.url.replace("://", "://me:hush@") + "/c", "s3://id:hush/1@bucket/x", "az://b/../x?sig=hush"):
        farcast.job_file(inputs={"x": url}, run="true")
        said.append(farcast("run", status=2).stderr)
    left = [*said, *files_in(host.home / ".farcast").values()]
    assert [text for text in left if "hush" in text or signature.partition("sig=")[2] in text] == []
    site.close()


def test_a_node_without_rclone_gets_the_pinned_release_itself_or_through_the_client(
    farcast, bucket, data_hosts, site, tmp_path
):
    online, offline = data_hosts(2, path="/usr/bin:/bin")
    online.install("rclone", "#!/bin/sh\necho rclone v1.53.3")
    site.refused.add(offline.address)
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        archive.writestr("rclone-v1-linux/rclone", f'#!/bin/sh\nexec {buckets.RCLONE} "$@"\n')
    site.files["/rclone.zip"] = release = (tmp_path / "release.zip").read_bytes()
    farcast.env["FARCAST_RCLONE_URL"] = f"{site.url}/rclone.zip"
    bucket.put({"a": "a\n"})
    farcast.job_file(nodes=2, inputs={"data": bucket.url}, run="cat data/a")
    assert "does not have the pinned checksum" in farcast("run", "--on", "box", status=2).stderr
    assert not list(online.home.glob(".farcast/node/tools/*"))
    farcast.env["FARCAST_RCLONE_SHA256"] = hashlib.sha256(release).hexdigest()
    assert sorted(farcast("run", "--on", "box").stdout.splitlines()) == ["[0] a", "[1] a"]
    site.files.clear()
    farcast("run", "--on", "box")


def test_a_retry_fetches_again_what_the_attempt_before_was_still_fetching(
    farcast, bucket, data_hosts, with_rclone, signals
):
    stalls = f"mkdir {signals.folder}/stalled 2>/dev/null && exec sleep 600"
    script = f'#!/bin/sh\ncase "$*" in *sync*) {stalls};; esac\nexec {with_rclone}/rclone "$@"\n'
    data_hosts(2)[1].install("rclone", script)
    bucket.put({"data/rows": "rows\n"})
    setup = f"{signals.wait('stalled')}; [ $FARCAST_ATTEMPT = 2 ]"
    farcast.job_file(nodes=2, retry=2, inputs={"data": f"{bucket.url}/data"}, setup=setup, run="cat data/rows")
    assert sorted(farcast("run", "--on", "box").stdout.splitlines()) == ["[0] rows", "[1] rows"]
