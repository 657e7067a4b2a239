"""A real Slurm, without accounting: `strict_slurm` has that. The controller runs on the login node."""

import os
import time

from lab.batch import Site

_PREPARE = """
mount --bind {folder}/etc /etc/slurm
mkdir -p /run/munge; mount -t tmpfs -o mode=755 munge /run/munge
for n in 0 1; do mknod /run/munge/gpu$n c 1 3; done
/usr/sbin/munged -f --key-file={folder}/munge.key --log-file=/tmp/munge.log --seed-file=/tmp/munge.seed
"""
_ALIVE_ONLY = "--states=pending,running,completing"
_SETTINGS = {
    "ClusterName": "lab",
    "SlurmUser": "root",
    "StateSaveLocation": "/tmp/state",
    "SlurmdSpoolDir": "/tmp/spool",
    "SlurmctldPidFile": "/tmp/slurmctld.pid",
    "SlurmdPidFile": "/tmp/slurmd.pid",
    "SlurmctldLogFile": "/tmp/slurmctld.log",
    "SlurmdLogFile": "/tmp/slurmd.log",
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "MpiDefault": "none",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 512,
    "SlurmdParameters": "config_overrides",
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
    "AuthInfo": "cred_expire=5",  # A requeued job waits this long, not two minutes.
    "GresTypes": "gpu",
    "ReturnToService": 2,
    "EnforcePartLimits": "ALL",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "JobAcctGatherType": "jobacct_gather/linux",  # With no control groups, this is what enforces `--mem`.
    "JobAcctGatherParams": "OverMemoryKill",
    "JobAcctGatherFrequency": "task=1",
}


class Slurm(Site):
    """Each node has 8 CPUs and 2 GPUs of the type `a100`. Jobs in `urgent` preempt; `short` allows a minute."""

    def __init__(self, nodes=2, prepare="", before_boot=lambda site: None, **settings):
        super().__init__(nodes, _PREPARE + prepare)
        names = ",".join(node.name for node in self.nodes)
        lines = [f"{name}={value}" for name, value in (_SETTINGS | settings).items()]
        lines += [
            f"SlurmctldHost={self.login.name}",
            f"NodeName={names} CPUs=8 RealMemory=16384 Gres=gpu:a100:2 Features=fast",
            f"PartitionName=main Nodes={names} Default=YES MaxTime=2-0 PriorityTier=1",
            f"PartitionName=urgent Nodes={names} MaxTime=60 PriorityTier=2",
            f"PartitionName=short Nodes={names} MaxTime=1 PriorityTier=1",
        ]
        (self.folder / "etc").mkdir()
        (self.folder / "etc/slurm.conf").write_text("\n".join(lines) + "\n")
        (self.folder / "etc/gres.conf").write_text("Name=gpu Type=a100 File=/run/munge/gpu[0-1]\n")
        (self.folder / "munge.key").write_bytes(os.urandom(64))
        (self.folder / "munge.key").chmod(0o600)
        before_boot(self)
        self._start_controller()
        for node in self.nodes:
            self._start_node(node.boot())
        deadline = time.monotonic() + 60
        while self.run("sinfo -h -p main -o '%T %D'", check=False).split() != ["idle", str(nodes)]:
            assert time.monotonic() < deadline, (self.login.folder / "tmp/slurmctld.log").read_text()
            time.sleep(0.1)

    def _start_controller(self):
        self.login.boot().run("mkdir /tmp/state; slurmctld -c", user="root")

    def _start_node(self, node):
        node.run("slurmd", user="root")

    def admin(self, script):
        return self.run(script, user="root")

    def queue(self, columns="%i"):
        """A line for each job that has not ended."""
        return self.run(f"/usr/bin/squeue -h -o '{columns}'").splitlines()

    def empty(self):
        """Removes what a test has left: its jobs, and its commands in `bin`."""
        for path in self.bin.iterdir():
            path.unlink()
        self.admin("scancel --user=researcher; scancel --user=root")
        deadline = time.monotonic() + 60
        while self.queue() and time.monotonic() < deadline:  # The next test counts on an empty queue.
            self.admin("scancel --user=researcher --full --signal=KILL || true")
            time.sleep(0.2)

    def forget_jobs(self):
        """As after `MinJobAge`, which is five minutes at most sites: `squeue` no longer lists jobs that have ended."""
        self.install("squeue", f'#!/bin/sh\nexec /usr/bin/squeue "$@" {_ALIVE_ONLY}\n')

    def count_calls(self, *, forgetting=False):
        """Returns a function that lists the names of Slurm's commands that have been run since."""
        log = self.home / f"calls-{time.time_ns()}"
        for name in ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue"):
            more = _ALIVE_ONLY * (forgetting and name == "squeue")
            self.install(name, f'#!/bin/sh\necho {name} >> ~/{log.name}\nexec /usr/bin/{name} "$@" {more}\n')
        return lambda: log.read_text().split() if log.exists() else []
