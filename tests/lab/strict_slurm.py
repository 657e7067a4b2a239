"""A real Slurm that is run as a site runs it: accounting, limits, a submit filter, Lmod, and no way out."""

import os
import random
from pathlib import Path

from lab import TOOLS, hosts
from lab.slurm import Slurm

LMOD = TOOLS / "lmod/lmod/lmod"

_DATABASE = """
AuthType=auth/munge
DbdHost=localhost
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
PidFile=/tmp/slurmdbd.pid
LogFile=/tmp/slurmdbd.log
"""
_FILTER = """
function slurm_job_submit(job, partitions, user)
  if user ~= 0 and job.time_limit == slurm.NO_VAL then
    slurm.log_user("this site refuses a job without a time limit")
    return slurm.ERROR
  end
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
_START = """
set -e; mkdir /tmp/state /tmp/sql
mariadb-install-db --no-defaults --datadir=/tmp/sql --skip-test-db --innodb-log-file-size=8M > /dev/null
/usr/sbin/mariadbd --no-defaults --user=root --datadir=/tmp/sql --socket=/tmp/sql/socket --skip-grant-tables \\
  --bind-address=127.0.0.1 --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=8M \\
  > /tmp/sql.log 2>&1 < /dev/null &
until mariadb --no-defaults --socket=/tmp/sql/socket -e 'select 1' > /dev/null 2>&1; do kill -0 $!; sleep 0.1; done
slurmdbd
until sacctmgr -n list cluster > /dev/null 2>&1; do sleep 0.1; done
sacctmgr -i add cluster lab
{limits}
sacctmgr -i add account lab
sacctmgr -i add user researcher account=lab
slurmctld -c
"""


class AccountingSlurm(Slurm):
    """It keeps accounts in a database on the login node, so `sacct` answers."""

    limits = ""

    def __init__(self, nodes=2, **settings):
        storage = "accounting_storage/slurmdbd"
        super().__init__(nodes, before_boot=type(self)._configure, AccountingStorageType=storage, **settings)

    def _configure(self):
        with open(self.folder / "etc/slurm.conf", "a") as file:
            file.write(f"AccountingStorageHost={self.login.name}\n")
        (self.folder / "etc/slurmdbd.conf").write_text(_DATABASE)
        (self.folder / "etc/slurmdbd.conf").chmod(0o600)

    def _start_controller(self):
        self.login.boot().run(_START.format(limits=self.limits), user="root")


class StrictSlurm(AccountingSlurm):
    """The account `lab` may have four jobs of up to an hour each. An ended job is forgotten after two seconds."""

    limits = "sacctmgr -i modify qos normal set MaxWall=60 MaxSubmitJobsPerUser=4"

    def __init__(self):
        super().__init__(AccountingStorageEnforce="associations,limits,qos", JobSubmitPlugins="lua", MinJobAge=2)
        self.admin(
            "sacctmgr -i modify qos normal set Flags=DenyOnLimit; scontrol update PartitionName=main GraceTime=60"
        )
        for node in self.nodes:
            node.run(f"ip route add unreachable {hosts.CLIENT_ADDRESS}", user="root")

    def _configure(self):
        super()._configure()
        (self.folder / "etc/job_submit.lua").write_text(_FILTER)
        profile = f"PATH={self.bin}:{hosts.PATH}; export MODULEPATH={self.modules}; . {LMOD}/init/bash\n"
        (self.folder / "profile.d/site.sh").write_text(profile)


def guard_login(site, processes):
    """Makes the login node ask for a password, allow one session on a connection, and limit a user's processes.

    Returns a new user. The kernel counts the processes of a user id on the whole machine, so it has an id of its own.
    """
    number = random.randrange(20000, 60000)
    user, home = f"guarded{number}", site.home / "guarded"
    hashed = next(line for line in Path("/etc/passwd").read_text().splitlines() if line.startswith("otp:")).split(":")[
        1
    ]
    with open("/etc/passwd", "a") as users:
        users.write(f"{user}:{hashed}:{number}:{hosts.UID}::{hosts.HOME}/guarded:/bin/bash\n")
    home.mkdir()
    os.chown(home, number, hosts.UID)
    with open(site.login.folder / "sshd_config", "a") as config:
        config.write(f"Match User {user}\n  AuthenticationMethods password\n  MaxSessions 1\n")
    site.login.stop_sshd()
    site.login.start_sshd()
    site.admin(f"prlimit --nproc={processes} --pid $(pgrep -o sshd)")
    return user


class ConfinedSlurm(Slurm):
    """It tracks processes and hands out devices by control groups of version 1. Its GPUs' files have no driver.

    The nodes share a kernel, so each has a group of its own as the root of all that it sees.
    """

    CONTROLLERS = ("freezer", "devices")

    @classmethod
    def is_possible(cls):
        return all(os.access(f"/sys/fs/cgroup/{name}/tasks", os.W_OK) for name in cls.CONTROLLERS)

    def __init__(self):
        prepare = "for n in 0 1; do rm /run/munge/gpu$n; mknod -m 666 /run/munge/gpu$n c 240 $n; done"
        settings = {"ProctrackType": "proctrack/cgroup", "TaskPlugin": "task/cgroup"}
        super().__init__(prepare=prepare, before_boot=ConfinedSlurm._configure, **settings)

    def stop(self):
        super().stop()
        for name in self.CONTROLLERS:
            for top in Path("/sys/fs/cgroup", name).glob(f"farcast-lab-{self.folder.name}-*"):
                for group, _, _ in os.walk(top, topdown=False):
                    os.rmdir(group)

    def _configure(self):
        (self.folder / "etc/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")

    def _start_node(self, node):
        each = f"for name in {' '.join(self.CONTROLLERS)}; do"
        own = f"/sys/fs/cgroup/$name/farcast-lab-{self.folder.name}-{node.name}"
        mounts = f"{each} mkdir /sys/fs/cgroup/$name; mount -t cgroup -o $name $name /sys/fs/cgroup/$name; done"
        inside = f"mount -t tmpfs groups /sys/fs/cgroup; {mounts}; slurmd"
        join = f"{each} mkdir {own}; echo $$ > {own}/cgroup.procs; done"
        node.run(f"set -e; {join}; unshare --cgroup --mount sh -ec '{inside}'", user="root")
