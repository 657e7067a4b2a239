"""Other launchers' files, written for their own clouds, run on the SSH lab with nothing but `--on`."""

import importlib.util
import subprocess
from textwrap import dedent

import pytest

from driver import files_in, processes, require
from lab import LAB, gpus

A100 = ("NVIDIA A100-SXM4-80GB", 81920, "8.0")


@pytest.fixture
def hosts(farcast, new_host):
    """The target `lab`: two hosts of the test's own, each reporting two A100s."""
    started = [new_host(), new_host()]
    for host in started:
        host.install("nvidia-smi", gpus.nvidia_smi(A100, A100))
    farcast.add_target("lab", type="ssh", hosts=[host.name for host in started])
    return started


def run(farcast, name, text, *overrides, **options):
    farcast.write(name, dedent(text))
    done = farcast("run", name, "--on", "lab", *overrides, **options)
    done.lines = sorted(done.stdout.splitlines())
    return done


def test_wisp(farcast, hosts):
    farcast.write("data/clips.txt", "three clips")
    text = """
        project:
            type: local
            project_id: speech-1
            name: Speech model
            env:
                HF_TOKEN: {{secrets.HUB}}
        setup:
            script: |
                echo built > environment.txt
        run:
            script: |
                false
                mkdir -p ~/checkpoints
                cat environment.txt ~/clips/clips.txt > ~/checkpoints/model.txt
                echo "token of ${#HF_TOKEN} letters on GPUs $CUDA_VISIBLE_DEVICES"
        teardown:
            script: |
                touch ~/torn-down
        resources:
            clouds: [aws, gcp]
            regions: None
            accelerators:
                name: [H100, A100]
                compute_capability: 7.0+
                vram: 40
                n_accelerators: 2
        io:
            inputs:
                folder: "./data:~/clips"
            outputs:
                folder: "~/checkpoints:./checkpoints"
    """
    farcast("secrets", "set", "HUB", input="hunter22")
    done = run(farcast, "wisp.yaml", text, "-c", "speech")
    assert done.lines == ["token of 8 letters on GPUs 0,1"]
    assert files_in(farcast.project / "checkpoints") == {"model.txt": "built\nthree clips"}
    farcast("down", "speech", "-y")
    assert sum((host.home / "torn-down").exists() for host in hosts) == 1


def test_oumi_for_a_cloud(farcast, hosts):
    farcast.write("netrc", "mine")
    hosts[0].write(".netrc", "theirs")
    for command in ("init -q", "-c user.name=a -c user.email=a@example.org commit -q --allow-empty -m a", "tag v1.2"):
        subprocess.run(["git", *command.split()], cwd=farcast.project, env=farcast.env, check=True)
    text = """
        name: tiny-sft
        num_nodes: 2
        resources:
          cloud: gcp
          accelerators: "A100:2"
          use_spot: true
        working_dir: .
        file_mounts:
          ~/.netrc: ./netrc
        envs:
          LR: 3e-4
        setup: |
          git describe --tags > version.txt
        run: |
          set -e
          peers=$(echo "${SKYPILOT_NODE_IPS}" | wc -l)
          echo "${SKYPILOT_NODE_RANK}/$peers ${SKYPILOT_NUM_GPUS_PER_NODE} ${LR} $(cat version.txt) $(cat ~/.netrc)"
    """
    done = run(farcast, "configs/gcp_job.yaml", text, "envs.LR=1e-5")
    assert [line.rpartition(" ")[0] for line in done.lines] == ["[0] 0/2 2 1e-5 v1.2", "[1] 1/2 2 1e-5 v1.2"]
    assert {line.rpartition(" ")[2] for line in done.lines} == {"theirs", "mine"}


def test_oumi_for_a_supercomputer(farcast, ssh_target):
    text = """
        user: someone
        num_nodes: 2
        resources:
          cloud: polaris
        working_dir: .
        setup: |
          #PBS -l walltime=00:10:00
          greeting=hello
        run: |
          cd "${PBS_O_WORKDIR}"
          echo "$greeting from the first of $(wc -l < "$PBS_NODEFILE")"
    """
    for _ in range(2):
        assert run(farcast, "polaris_job.yaml", text).lines == ["[0] hello from the first of 2"]


def test_hyperpod(farcast, hosts):
    require(importlib.util.find_spec("torch"), "needs torch: install the `lab` extra")
    for host in hosts:  # Without a container, a HyperPod job counts on its cluster's PyTorch.
        (host.bin / "torchrun").symlink_to(LAB / "bin/torchrun")
    farcast.write(
        "sum.py",
        dedent("""
            import os, sys, torch, torch.distributed as dist

            dist.init_process_group("gloo")
            total = torch.tensor(dist.get_rank() + 1)
            dist.all_reduce(total)
            print(int(total), os.environ["NCCL_DEBUG"], sys.argv[1:])
            dist.destroy_process_group()
        """),
    )
    text = """
        defaults:
          - override hydra/job_logging: stdout
        training_cfg:
          entry_script: ???
          script_args:
            - "--tag": "${training_cfg.run.name}"
            - "--steps": 3
          run:
            name: all-reduce
            nodes: 2
            ntasks_per_node: 1
        cluster:
          cluster_type: slurm
          instance_type: p4de.24xlarge
          cluster_config:
            exclusive: True
        container_mounts:
          - null
        container: null
        env_vars:
          NCCL_DEBUG: WARN
    """
    assert "training_cfg.entry_script=VALUE" in run(farcast, "config.yaml", text, status=2).stderr
    done = run(farcast, "config.yaml", text, "training_cfg.entry_script=sum.py")
    results = [line for line in done.lines if "WARN" in line]
    assert results == [f"[{rank}] 3 WARN ['--tag', 'all-reduce', '--steps', '3']" for rank in (0, 1)]


def test_skypilot(farcast, hosts):
    farcast.write(".gitignore", "sent.txt")
    farcast.write(".skyignore", "kept.txt")
    for name in ("sent.txt", "kept.txt", "vocabulary/words"):
        farcast.write(name, "words\n")
    for host in hosts:
        host.write(".bashrc", "case $- in *i*) ;; *) return ;; esac\n")
    text = """
        num_nodes: 2
        workdir: .
        resources:
          infra: aws/us-east-1
          accelerators: {H100:8, A100:1}
          cpus: 1+
        envs:
          NAME: vocabulary
        file_mounts:
          ~/${NAME}: ./${NAME}
        setup: |
          echo 'export TOOL=installed' >> ~/.bashrc
        run: |
          source ~/.bashrc
          false
          cd ~/sky_workdir
          echo $SKYPILOT_NODE_RANK $SKYPILOT_NUM_GPUS_PER_NODE $TOOL *.txt $(cat ~/vocabulary/words)
    """
    done = run(farcast, "task.yaml", text)
    assert done.lines == [f"[{rank}] {rank} 1 installed sent.txt words" for rank in (0, 1)]


def test_a_skypilot_script_with_an_interactive_environment_keeps_its_streams_and_status(farcast, ssh_target):
    done = run(farcast, "task.yaml", "num_nodes: 1\nrun: source ~/.bashrc; echo oops >&2; exit 7", status=7)
    assert "oops" in done.stderr
    assert "job control" not in done.stderr


def test_dstack(farcast, hosts):
    farcast.write(".dstackignore", "kept.txt")
    for name in ("src/sent.txt", "src/kept.txt"):
        farcast.write(name)
    text = """
        type: task
        name: reward-model
        nodes: 2
        repos: [.]
        working_dir: src
        env:
          - HF_TOKEN
          - EPOCHS=3
        commands:
          - export SHARD=$DSTACK_NODE_RANK/$DSTACK_NODES_NUM
          - echo $SHARD $DSTACK_GPUS_NUM $EPOCHS ${#HF_TOKEN} *.txt ${{ run.args }}
        resources:
          gpu: 24GB..:2
        backends: [gcp]
    """
    done = run(farcast, ".dstack.yml", text, "run.args=--fast", env={"HF_TOKEN": "hunter22"})
    assert done.lines == [f"[{rank}] {rank}/2 4 3 8 sent.txt --fast" for rank in (0, 1)]


def test_dstack_workers_run_until_the_master_is_done(farcast, ssh_target, signals, word):
    text = f"""
        type: task
        stop_criteria: master-done
        groups:
          - commands:
              - {signals.wait("up")}
              - {signals.note("asked", "request")}
              - {signals.wait("reply")}
          - commands:
              - {signals.note("", "up")}
              - {signals.wait("request")}
              - echo served
              - {signals.note("", "reply")}
              - exec -a {word} sleep infinity
    """
    assert run(farcast, ".dstack.yml", text).lines == ["[1] served"]
    assert processes(word) == []


def test_a_path_that_check_only_warns_of_stops_a_launch(farcast, ssh_target):
    text = "working_dir: .\nfile_mounts:\n  ~/data: ./absent\nrun: echo ran"
    assert "job.yaml:3:11: " in run(farcast, "job.yaml", text, status=2).stderr
    assert "1 warning" in farcast("check", "job.yaml").stdout
    assert farcast.jobs() == []
