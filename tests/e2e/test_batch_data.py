"""Images and buckets on Slurm, whose compute nodes cannot reach the registry or the store."""

import json
import shutil

import pytest

from driver import eventually, files_in, processes, require
from lab import containers, gpus, hosts, pyxis
from lab.hosts import CLIENT_ADDRESS

SETUP = "echo installed > /opt/bin/tool; echo built > built; echo setting up"
RUN = "echo $(cat /opt/bin/tool built) $(ls /app) $FARCAST_NODE_RANK | tee $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK"
LINES = [f"[{rank}] installed built hello.sh {rank}" for rank in (0, 1)]


def cut_off(slurm):
    for node in slurm.nodes:
        node.run(f"ip route add unreachable {CLIENT_ADDRESS}", user="root")


def lines_of(done):
    return sorted(done.stdout.splitlines())


def test_apptainer_pulls_on_the_login_node_and_sets_up_once_for_all_nodes(farcast, new_slurm):
    require(containers.APPTAINER.exists(), "needs apptainer")
    slurm = new_slurm(prepare=containers.prepare("apptainer"))
    containers.equip(slurm, "apptainer")
    cut_off(slurm)
    farcast.job_file(nodes=2, image={"name": containers.IMAGE, "pull": "always"}, setup=SETUP, run=RUN)
    assert lines_of(farcast("run", "--on", "hpc")) == sorted([*LINES, "[0] setting up"])
    assert lines_of(farcast("run", "--on", "hpc", "image.pull=missing")) == LINES
    assert len(farcast.outputs()) == 2


def test_apptainer_sets_up_in_a_file_where_an_overlay_folder_cannot_be_written(farcast, new_slurm):
    require(containers.APPTAINER.exists() and shutil.which("fuse2fs"), "needs apptainer and fuse2fs")
    slurm = new_slurm(prepare=containers.prepare("apptainer"))
    containers.equip(slurm, "apptainer")
    # The lab has no NFS. By Apptainer's admin guide, an overlay folder there works only for reading.
    as_on_nfs = 'for word; do shift; case $word in --overlay=*/overlay) word=$word:ro; esac; set -- "$@" "$word"; done'
    slurm.install("apptainer", (slurm.bin / "apptainer").read_text().replace("\n", f"\n{as_on_nfs}\n", 1))
    farcast.job_file(nodes=2, image=containers.IMAGE, setup=SETUP, run=f"{RUN}\ntouch ~/cache")
    assert lines_of(farcast("run", "--on", "hpc")) == sorted([*LINES, "[0] setting up"])
    assert lines_of(farcast("run", "--on", "hpc")) == LINES
    (overlay,) = slurm.home.glob("farcast-*/workspaces/*/*/*/layer/overlay.img")
    assert overlay.stat().st_blocks * 512 < overlay.stat().st_size / 20


@pytest.mark.thorough
def test_docker_sets_up_each_node_and_takes_hyperpods_options(farcast, new_slurm):
    require(shutil.which("docker"), "needs docker")
    own_store = "mkdir -p /run/home/.podman-of-root; mount -t tmpfs images /run/home/.podman-of-root\n"
    slurm = new_slurm(prepare=own_store + containers.prepare("docker"))
    containers.equip(slurm, "docker")
    options = {"docker_args": ["--env FROM=arguments"], "post_launch_commands": ["echo post > /tmp/launched"]}
    config = {
        "training_cfg": {"entry_script": "train.py", "run": {"name": "sum", "nodes": 2}},
        "cluster": {"cluster_type": "slurm"},
        "container": containers.IMAGE,
        "slurm_docker_cfg": options,
    }
    farcast.write("config.yaml", json.dumps(config))
    done = farcast("run", "config.yaml", "--", "sh", "-c", "echo $FROM $(cat /tmp/launched)")
    assert lines_of(done) == ["[0] arguments post", "[1] arguments post"]
    farcast.job_file(nodes=2, image=containers.IMAGE, setup=SETUP, run=RUN)
    assert lines_of(farcast("run", "--on", "hpc")) == sorted([*LINES, "[0] setting up", "[1] setting up"])
    assert lines_of(farcast("run", "--on", "hpc")) == LINES


@pytest.fixture
def with_pyxis(slurm):
    pyxis.install(slurm)
    (slurm.home / "imports").unlink(missing_ok=True)
    return slurm


def test_pyxis_imports_on_the_login_node_and_sets_up_once_for_all_nodes(farcast, with_pyxis):
    farcast.job_file(nodes=2, image=containers.IMAGE, setup=SETUP, run=RUN)
    assert lines_of(farcast("run", "--on", "hpc")) == sorted([*LINES, "[0] setting up"])
    assert lines_of(farcast("run", "--on", "hpc")) == LINES
    assert lines_of(farcast("run", "--on", "hpc", "setup_mode=always")) == sorted([*LINES, "[0] setting up"])
    imports = (with_pyxis.home / "imports").read_text()
    assert imports == f"{with_pyxis.login.name} docker://{containers.REGISTRY}#plain:1\n"
    assert [node.run("ls /tmp/enroot") for node in with_pyxis.nodes] == ["", ""]
    assert "cannot import nothing: [ERROR] 404" in farcast("run", "--on", "hpc", "image=nothing", status=125).stderr


def test_under_pyxis_a_job_has_cuda_its_results_folder_and_no_invented_world(farcast, with_pyxis, word):
    with_pyxis.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))
    script = f"echo $LAB_DRIVER ${{WORLD_SIZE-none}} | tee {hosts.HOME}/{word}/$FARCAST_NODE_RANK"
    farcast.job_file(
        nodes=2, image=containers.IMAGE, resources={"gpus": 1}, results_dir=f"{hosts.HOME}/{word}", run=script
    )
    assert lines_of(farcast("run", "--on", "hpc")) == ["[0] compute,utility none", "[1] compute,utility none"]
    assert sorted(files_in(with_pyxis.home / word)) == ["0", "1"]


def test_a_script_under_pyxis_has_a_terminal_and_a_shell_beside_it(farcast, with_pyxis):
    farcast.job_file(image=containers.IMAGE, env={"MINE": "set"}, run="sh")
    terminal = farcast.terminal("run", "-i", "--on", "hpc")
    terminal.expect("Ctrl-] detaches")
    terminal.sendline("[ -t 0 ] && echo $MINE-up | tee /opt/made")
    terminal.expect("set-up")
    assert farcast("ssh", "last", "--", "cat /opt/made").stdout == "set-up\n"
    terminal.sendline("exit 5")
    terminal.read()
    assert terminal.wait() == 5


def test_a_job_under_pyxis_gets_its_grace(farcast, with_pyxis, word):
    saves = "trap 'sleep 0.5; echo saved > $FARCAST_OUTPUT_DIR/state; exit' TERM"
    farcast.job_file(image=containers.IMAGE, run=f"{saves}; bash -c 'sleep 1000; :' {word} & echo ready; wait")
    farcast.await_log(farcast.submit("--on", "hpc"), "ready")
    farcast("cancel", "last")
    assert farcast.outputs() == {"state": "saved\n"}
    eventually(lambda: not processes(word))


def test_buckets_go_through_the_login_node(farcast, new_slurm, bucket, with_rclone):
    slurm = new_slurm()
    slurm.install("rclone", f'#!/bin/sh\nexec {with_rclone}/rclone "$@"\n')
    cut_off(slurm)
    bucket.put({"data/rows": "rows\n"})
    farcast.job_file(
        nodes=2,
        inputs={"data": {"from": f"{bucket.url}/data", "mode": "stream"}},
        outputs={"out": f"{bucket.url}/results"},
        run="mkdir -p out; cp data/rows out/$FARCAST_NODE_RANK",
    )
    assert "data will be copied once, through the login node" in farcast("run", "--on", "hpc").stderr
    assert bucket.files() == {"data/rows": "rows\n", "results/0": "rows\n", "results/1": "rows\n"}


def test_an_older_job_whose_upload_was_put_off_does_not_replace_a_newer_one(farcast, bucket, new_slurm, with_rclone):
    new_slurm().install("rclone", f'#!/bin/sh\nexec {with_rclone}/rclone "$@"\n')
    farcast.job_file(target="hpc", outputs={"out": bucket.url}, run="mkdir out; echo $V > out/m")
    farcast.await_state(older := farcast.submit("env.V=old"), "succeeded")
    farcast("run", "env.V=new")
    assert "which is newer" in farcast("wait", older).stderr
    assert bucket.files() == {"m": "new\n", f"{older}/m": "old\n"}


def test_a_retry_goes_on_though_a_node_was_still_mounting_when_setup_failed(
    farcast, new_slurm, bucket, with_rclone, signals
):
    slurm = new_slurm(prepare=containers.FUSE)
    slurm.add_target(farcast, "slurm", internet=True)
    stalls = f"[ $SLURM_NODEID = 1 ] && mkdir {signals.folder}/stalled 2>/dev/null && sleep 3"
    slurm.install("rclone", f'#!/bin/sh\ncase "$*" in *--head=1*) {stalls};; esac\nexec {with_rclone}/rclone "$@"\n')
    bucket.put({"data/rows": "rows\n"})
    setup = f"{signals.wait('stalled')}; [ $FARCAST_ATTEMPT = 2 ]"
    farcast.job_file(
        nodes=2,
        retry=2,
        inputs={"data": {"from": f"{bucket.url}/data", "mode": "stream"}},
        setup=setup,
        run="cat data/rows",
    )
    assert lines_of(farcast("run", "--on", "hpc")) == ["[0] rows", "[1] rows"]
