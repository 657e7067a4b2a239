"""GPUs, CPUs and ports: leased on the node, in order, with no client."""

import pytest

from driver import eventually
from lab import gpus


def test_jobs_wait_in_order_and_start_without_a_client(farcast, signals):
    farcast.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))
    farcast.job_file(run=f"{signals.note('$NAME $CUDA_VISIBLE_DEVICES $PET_NPROC_PER_NODE')}; {signals.wait('$NAME')}")
    ids = {
        name: farcast.submit(f"env.NAME={name}", f"resources.gpus={count}")
        for name, count in zip("abcd", (1, 2, 1, 1), strict=True)
    }
    farcast.await_state(ids["a"], "running")
    farcast.await_reason(ids["b"], "waiting for 2 GPUs on local")
    assert [farcast.status(job)["state"] for job in ids.values()] == ["running", "queued", "queued", "queued"]
    farcast.write("farcast.yaml", "run: exit 1")
    farcast("cancel", ids["c"])
    for name in "abd":
        signals.send(name)
    eventually(lambda: len(signals.notes()) == 3)
    assert signals.notes() == ["a 0 1", "b 0,1 2", "d 0 1"]


def test_a_higher_priority_goes_first(farcast, signals):
    farcast.install("nvidia-smi", gpus.nvidia_smi(gpus.T4))
    farcast.job_file(resources={"gpus": 1}, run=f"{signals.note('$NAME')}; {signals.wait()}")
    farcast.await_state(farcast.submit("env.NAME=first"), "running")
    waiting = [farcast.submit("env.NAME=plain"), farcast.submit("env.NAME=urgent", "priority=5")]
    signals.send()
    farcast("wait", *waiting)
    assert signals.notes() == ["first", "urgent", "plain"]


@pytest.mark.parametrize(
    ("wanted", "leased"),
    [("H100", "2"), ("t4:1", "0"), ("{vram: 40GB, count: 2}", "1,2"), ("{compute_capability: 9.0}", "2"), ("0", "")],
)
def test_only_gpus_that_suit_are_leased(farcast, wanted, leased):
    farcast.install("nvidia-smi", gpus.nvidia_smi(gpus.T4, gpus.A100, gpus.H100))
    assert farcast("run", f"resources.gpus={wanted}", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == leased + "\n"


def test_amd_gpus_are_leased_too(farcast):
    farcast.install("rocm-smi", gpus.rocm_smi(4))
    done = farcast("run", "nodes=2", "resources.gpus=MI300X:2", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert sorted(line[4:] for line in done.stdout.splitlines()) == ["0,1", "2,3"]


@pytest.mark.parametrize("wanted", ["gpus=3", "gpus=A10", "gpus=A100-80GB", "cpus=9999", "memory=99TB", "disk=999TB"])
def test_a_job_that_can_never_fit_is_refused_with_what_there_is(farcast, wanted):
    farcast.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))
    refusal = farcast("run", f"resources.{wanted}", "--", "true", status=2).stderr
    assert "can never run on local" in refusal
    assert "2 x NVIDIA A100-SXM4-40GB (40 GB)" in refusal
    assert farcast.jobs() == []


def test_a_broken_driver_is_named(farcast):
    farcast.install(
        "nvidia-smi", "#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'; exit 18\n"
    )
    assert "version mismatch" in farcast("run", "resources.gpus=1", "--", "true", status=2).stderr


def test_concurrent_jobs_get_different_ports(farcast, signals):
    (farcast.home / "config.yaml").write_text("targets:\n  local: {ports: 31001-31004}\n")
    for _ in range(4):
        farcast.submit("--", "bash", "-c", f"{signals.note('$MASTER_PORT')}; {signals.wait()}")
    eventually(lambda: len(signals.notes()) == 4)
    assert sorted(signals.notes()) == ["31001", "31002", "31003", "31004"]


def test_a_job_goes_to_the_target_and_the_hosts_that_can_run_it(farcast, own_pool, signals):
    own_pool[0].install("nvidia-smi", gpus.nvidia_smi(gpus.T4, gpus.T4))
    own_pool[1].install("nvidia-smi", gpus.nvidia_smi(gpus.H100, gpus.H100))
    assert farcast("run", "resources.gpus=H100", "--", "hostname").stdout == f"{own_pool[1].name}\n"
    total = farcast("run", "resources.gpus={total: 4}", "--", "printenv", "FARCAST_GPUS_PER_NODE")
    assert sorted(total.stdout.splitlines()) == ["[0] 2", "[1] 2"]
    for _ in range(2):
        farcast.submit("resources.gpus=2", "--", "bash", "-c", f"{signals.note('$(hostname)')}; {signals.wait()}")
    eventually(lambda: sorted(signals.notes()) == sorted(host.name for host in own_pool))
    assert "needs 3 nodes" in farcast("run", "--on", "pool", "nodes=3", "--", "true", status=2).stderr
    farcast.clean_up()  # While the hosts are still there to hear it.


def test_multi_node_jobs_that_race_never_deadlock_or_share(farcast, own_pool, signals):
    for host in own_pool:
        host.install("nvidia-smi", gpus.nvidia_smi(gpus.T4))
    farcast.add_target("pool", type="ssh", hosts=[host.name for host in own_pool])
    farcast.add_target("reversed", type="ssh", hosts=[host.name for host in reversed(own_pool)])
    script = f"mkdir ~/held; {signals.note('$FARCAST_JOB_ID')}; sleep 0.1; rmdir ~/held"
    farcast.job_file(nodes=2, resources={"gpus": 1}, run=script)
    clients = [farcast.start("run", "-d", "--on", target) for target in ("pool", "reversed") * 4]
    ids = [client.communicate()[0].strip() for client in clients]
    eventually(lambda: len(signals.notes()) == 16)
    farcast("wait", *ids)
    assert signals.notes()[::2] == signals.notes()[1::2]


def test_dstacks_utilization_policy_stops_a_job_with_one_idle_gpu_whatever_it_prints(farcast):
    farcast.install("nvidia-smi", gpus.nvidia_smi(gpus.A100, gpus.A100))  # They are 90% and 89% busy.
    policy = "utilization_policy: {min_gpu_utilization: 90, time_window: 1s}"
    farcast.write("task.dstack.yml", f"type: task\nresources: {{gpu: 2}}\n{policy}\ncommands: [yes | head; sleep 600]")
    farcast.write("farcast.yaml", farcast("convert", "task.dstack.yml").stdout)
    words = ("run", "dependencies=null")
    assert "it stalled: GPU 1 was less than 90% busy for 1s" in farcast(*words, status=125).stderr
    farcast(*words, "min_gpu_utilization=89", "run=sleep 2")
    assert "needs `stall_timeout`" in farcast(*words, "stall_timeout=null", status=2).stderr
