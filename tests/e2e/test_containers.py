"""Jobs with an image: rootless Podman, Apptainer, and Docker's client against a root daemon."""

import pytest

from driver import eventually, files_in, processes
from farcast import Client
from lab import containers, gpus
from lab.containers import APP_IMAGE, BASHLESS_IMAGE, IMAGE, LOGIN, PRIVATE_IMAGE, REGISTRY
from lab.hosts import UID

every_engine = pytest.mark.parametrize("engine", ["podman", "docker", "apptainer"])
with_containers = pytest.mark.parametrize("engine", ["podman", "docker"])


def ask(host, engine, arguments):
    return host.run(f"PATH={host.bin}:$PATH {engine} {arguments}")


def root_of(farcast, host):
    return host.home / farcast.targets["box"]["root"].removeprefix("~/")


@every_engine
def test_setup_and_run_happen_in_the_image_and_what_setup_installs_stays(farcast, use_engine, engine):
    host = use_engine(engine)
    farcast.write("code.txt", "code")
    farcast.write("given.txt", "given")
    farcast.job_file(
        image={"name": IMAGE, "post_launch": ["echo launched"]},
        env={"ODD": 'it\'s "$HOME"\n`x`'},
        secrets=["TOKEN"],
        inputs={"/data/given.txt": "given.txt"},
        outputs={"/output": "results", "~/models": "models"},
        setup="echo installing; printf '#!/bin/sh\\necho tool works' > /opt/bin/tool; chmod +x /opt/bin/tool",
        run='tool; command -v python3 || echo "no python, $FROM_IMAGE, $ODD, $TOKEN"; cat code.txt /data/given.txt\n'
        "umask 077; mkdir -p /output/deep; echo a > /output/deep/a; echo m > ~/models/m\n"
        "echo b > $FARCAST_OUTPUT_DIR/b",
    )
    said = 'tool works\nno python, yes, it\'s "$HOME"\n`x`, ***\ncodegiven'
    secret = {"TOKEN": "a-secret-of-the-job"}
    assert farcast("run", "--on", "box", env=secret).stdout == f"launched\ninstalling\n{said}"
    assert files_in(farcast.project / "results") == {"deep/a": "a\n"}
    assert files_in(farcast.project / "models") == {"m": "m\n"}
    assert farcast.outputs() == {"b": "b\n"}
    assert farcast("run", "--on", "box", env=secret).stdout == f"launched\n{said}"
    root = root_of(farcast, host)
    assert {path.lstat().st_uid for path in root.rglob("*")} == {UID}
    assert not [path for path, text in files_in(root / "jobs").items() if secret["TOKEN"] in text]
    before = engine != "apptainer" and ask(host, engine, "images").count("farcast-setup")
    farcast("down", "-y", farcast.status()["cluster"])
    assert engine == "apptainer" or ask(host, engine, "images").count("farcast-setup") == before - 1


def test_the_process_that_all_of_a_users_podman_commands_share_is_not_ended_with_a_job(farcast, use_engine):
    """Without it, other jobs' commands fail with "cannot re-exec process", and so may the user's own."""
    host = use_engine("podman")
    host.run("podman system migrate")  # This ends it, so that the job starts the next.
    farcast.job_file(image=IMAGE, grace=999, run="sleep 999 &")
    farcast("run", "--on", "box")
    pause = int(host.run("find /tmp -name pause.pid -exec cat {} + || :"))
    assert "_PODMAN_PAUSE=1" in host.run(f"cat /proc/{pause}/environ")


@every_engine
def test_a_job_without_code_runs_a_command_where_the_image_starts(farcast, use_engine, engine):
    use_engine(engine)
    farcast.job_file(image=APP_IMAGE, workdir=None, outputs={"made": "results"}, run="false")
    done = farcast(
        "run", "--on", "box", "--", "sh", "-c", "sh hello.sh; mkdir made/d; pwd > made/d/where; exit 7", status=7
    )
    assert done.stdout == "hello from the image\n"
    assert files_in(farcast.project / "results") == {"d/where": "/app\n"}


def test_an_image_without_bash_runs_a_command_with_no_job_file(farcast, use_engine):
    use_engine("podman")
    farcast.write("here", "this folder")
    done = farcast("run", "--on", "box", f"image={BASHLESS_IMAGE}", "--", "cat", "here")
    assert (done.stdout, "has no bash, so sh runs" in done.stderr) == ("this folder", True)
    farcast.job_file(image=BASHLESS_IMAGE, run="false | true; echo not reached")
    assert farcast("run", "--on", "box", status=1).stdout == ""
    assert "`zsh` is not in the image" in farcast("run", "--on", "box", "shell=zsh", status=127).stderr


@every_engine
def test_cancelling_gives_every_process_its_grace_and_removes_the_container(farcast, use_engine, engine, word):
    host = use_engine(engine)
    saver = f"trap 'sleep 0.5; echo saved > $FARCAST_OUTPUT_DIR/last; exit' TERM; echo {word}; sleep 1000 & wait"
    farcast.job_file(image=IMAGE, env={"SAVER": saver}, run='setsid sh -c "$SAVER" & sleep 1000')
    job = farcast.submit("--on", "box")
    farcast.await_log(job, word)
    farcast("cancel", job)
    assert farcast.outputs(job) == {"last": "saved\n"}
    assert not processes(word)
    assert engine == "apptainer" or job not in ask(host, engine, "ps --all")


@pytest.mark.parametrize(("engine", "monitor_too"), [("podman", False), ("podman", True), ("docker", True)])
def test_a_container_does_not_outlive_its_killed_runner(farcast, use_engine, engine, word, monitor_too):
    host = use_engine(engine)
    farcast.job_file(
        image=IMAGE, run=f"umask 077; echo kept > $FARCAST_OUTPUT_DIR/a; sh -c 'echo {word}; sleep 1000; :'"
    )
    job = farcast.submit("--on", "box")
    farcast.await_log(job, word)
    monitor = "$(ps -o ppid= $supervisor)" * monitor_too
    host.run(f"supervisor=$(cat {farcast.targets['box']['root']}/jobs/{job}-1-0/pid); kill -KILL {monitor} $supervisor")
    eventually(lambda: not processes(word))
    farcast("wait", job, status=125)
    assert farcast.outputs(job) == {"a": "kept\n"}
    assert not processes(word)
    assert job not in ask(host, engine, "ps --all")


@with_containers
def test_mounts_options_network_and_shared_memory(farcast, use_engine, engine, word):
    host = use_engine(engine)
    host.run(f"mkdir {word} {word}-rw; echo shared > {word}/file")
    mounts = [f"~/{word}:/shared:ro", f"~/{word}-rw:/scratch"]
    farcast.job_file(
        image={"name": IMAGE, "mounts": mounts, "options": ["--env", "OPTION=given"]},
        outputs={"/scratch/out": "results"},
        run="cat /shared/file; touch /shared/no || echo $OPTION; mkdir /scratch/out; echo o > /scratch/out/o\n"
        "ip -o -4 address show eth0 | awk '{print $4}'; df -m /dev/shm | awk 'END {print ($2 > 1000)}'",
    )
    assert farcast("run", "--on", "box").stdout.split() == ["shared", "given", f"{host.address}/16", "1"]
    assert files_in(farcast.project / "results") == {"o": "o\n"}
    assert (host.home / f"{word}-rw/out/o").stat().st_uid == UID
    failed = farcast("run", "--on", "box", "image.mounts=[/nowhere]", status=125)
    assert "`image.mounts` names /nowhere, which this node lacks" in failed.stderr


@every_engine
def test_a_private_registry_takes_a_login_that_the_job_never_sees(farcast, use_engine, engine):
    host = use_engine(engine)
    image = {"name": PRIVATE_IMAGE, "pull": "always", "username": LOGIN[0], "password_secret": "PASSWORD"}
    farcast.job_file(image=image, run="echo ${PASSWORD:-unset}")
    assert "farcast secrets set PASSWORD" in farcast("run", "--on", "box", status=2).stderr
    assert f"cannot pull {PRIVATE_IMAGE}" in farcast("run", "--on", "box", env={"PASSWORD": "no"}, status=125).stderr
    assert farcast("run", "--on", "box", env={"PASSWORD": LOGIN[1]}).stdout == "unset\n"
    assert not list(root_of(farcast, host).rglob("config.json"))


@pytest.mark.parametrize("engine", ["podman", "apptainer"])
def test_the_pull_policy_decides_and_a_new_image_is_set_up_again(farcast, use_engine, engine, word):
    use_engine(engine)
    name = f"{REGISTRY}/{word}:latest"
    containers.push(name, "ENV VERSION=1")
    farcast.job_file(image=name, setup="echo setup", run="echo $VERSION")
    assert "`pull` is `never`" in farcast("run", "--on", "box", "image.pull=never", status=125).stderr
    assert farcast("run", "--on", "box").stdout == "setup\n1\n"
    assert farcast("run", "--on", "box", "image.pull=always").stdout == "1\n"
    containers.push(name, "ENV VERSION=2")
    assert farcast("run", "--on", "box").stdout == "1\n"
    assert farcast("run", "--on", "box", "image.pull=always").stdout == "setup\n2\n"


def test_gc_deletes_a_stored_image_with_its_last_job(farcast, use_engine):
    host = use_engine("apptainer")
    farcast.job_file(image=IMAGE, run="true")
    farcast("run", "--on", "box")
    farcast("run", "--on", "box", "image=null")
    images = root_of(farcast, host) / "images"
    with Client(farcast.home) as client:
        plain, contained = (job.id for job in client.jobs())
        client.gc(0, only={plain})
        client.gc(0, dry_run=True)
        (image,) = images.glob("*.sif")
        assert image.stat().st_size < client.gc(0, only={contained}).bytes
    assert list(images.iterdir()) == []


def test_an_output_named_like_a_file_needs_a_folder_around_it(farcast, use_engine):
    use_engine("podman")
    farcast.job_file(image=IMAGE, outputs={"/model.pt": "results"}, run="true")
    assert "`/model.pt` is named like a file" in farcast("run", "--on", "box", status=2).stderr
    assert farcast.jobs() == []
    farcast.job_file(image=APP_IMAGE, workdir=None, outputs={"model.pt": "results"}, run="echo ran")
    done = farcast("run", "--on", "box", status=125)
    assert (done.stdout, "from the image's /app only folders" in done.stderr) == ("", True)
    outputs = {"/out": "all", "/out/model.pt": "one", "/run.d/": "folder"}
    farcast.job_file(image=IMAGE, outputs=outputs, run="echo m > /out/model.pt; echo f > /run.d/f")
    farcast("run", "--on", "box")
    assert [files_in(farcast.project / name) for name in ("one", "folder")] == [{"model.pt": "m\n"}, {"f": "f\n"}]


def test_ssh_enters_the_container_while_there_is_one(farcast, use_engine):
    use_engine("podman")
    farcast.write("code.txt", "code")
    farcast.job_file(image=IMAGE, grace="1s", run="echo up; sleep 1000")
    farcast.await_log(job := farcast.submit("--on", "box"), "up")
    where = "cat code.txt; echo ' '${FROM_IMAGE:-no}"
    assert farcast("ssh", job, "--", f"{where}; exit 3", status=3).stdout == "code yes\n"
    assert farcast("ssh", job, input=where).stdout == "code yes\n"
    assert farcast("ssh", job, "--host", "--", where).stdout == "code no\n"
    farcast("cancel", job)
    assert farcast("ssh", job, "--", where).stdout == "code no\n"


def test_doctor_says_what_a_node_has_for_images_and_buckets(farcast, data_hosts, with_rclone):
    (host,) = data_hosts(prepare=containers.prepare("podman"))
    assert f"Podman; FUSE; {with_rclone}/rclone" in farcast("doctor", "box").stdout
    (host,) = data_hosts(prepare=f"{containers.prepare('none')}\nmount --bind /dev/null /bin/fusermount3", path="/bin")
    host.install("docker", "#!/bin/sh\necho 'permission denied' >&2; exit 1")
    said = farcast("doctor", "box").stdout
    assert "no container engine, so no `image`; no `mode: stream`, as " in said
    assert "no recent rclone" in said
    assert "docker does not work (permission denied)" in said


def test_a_job_in_rootless_podman_survives_the_end_of_the_one_that_came_first(farcast, new_host, word):
    host = new_host(prepare=containers.prepare("podman"))
    farcast.add_target("box", type="ssh", hosts=[host.name])
    host.run("mkdir signals")
    wait = "echo waiting; until [ -e /signals/$FARCAST_JOB_ID ]; do sleep 0.05; done"
    farcast.job_file(image={"name": IMAGE, "mounts": ["~/signals:/signals"]}, prepare=wait, run="echo done")
    jobs = []
    for _ in range(2):
        jobs.append(farcast.submit("--on", "box"))
        farcast.await_log(jobs[-1], "waiting")
    for job in jobs:
        host.run(f"touch signals/{job}")
        farcast("wait", job)
    eventually(lambda: "conmon" not in host.run("ps -e"))


def test_a_node_without_a_working_engine_is_refused_before_anything_starts(farcast, new_host):
    host = new_host(prepare=containers.prepare("none"))
    host.install("docker", "#!/bin/sh\necho 'permission denied while trying to connect to the daemon' >&2; exit 1")
    farcast.job_file(image=IMAGE, run="true")
    said = farcast("run", "--on", f"ssh://{host.name}", status=2).stderr
    assert "docker does not work (permission denied" in said
    assert "podman is not installed; apptainer is not installed" in said
    assert farcast.jobs() == []


@pytest.mark.parametrize(
    ("engine", "expected"), [("docker", '--gpus "device=GPU-'), ("podman", "--device=nvidia.com/gpu=0")]
)
def test_leased_gpus_are_asked_of_the_engine(farcast, new_host, engine, expected):
    """There is no GPU here, so the engine is shown the request and then spared it."""
    host = containers.equip(new_host(prepare=containers.prepare(engine)), engine)
    host.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))
    real = host.bin / "real" if engine == "docker" else "/usr/bin/podman"
    if engine == "docker":
        (host.bin / "docker").rename(real)
    host.install(
        engine,
        '#!/bin/bash\necho "$*" >> ~/asked; kept=()\n'
        'for word; do case $word in --gpus|\\"device=*|--device=nvidia*) ;; *) kept+=("$word") ;; esac; done\n'
        f'exec {real} "${{kept[@]}}"',
    )
    farcast.job_file(image=IMAGE, resources={"gpus": 2}, run="echo $CUDA_VISIBLE_DEVICES $FARCAST_GPUS_PER_NODE")
    assert farcast("run", "--on", f"ssh://{host.name}").stdout == "0,1 2\n"
    assert expected in host.run("cat asked")
