"""A Slurm of two nodes."""

import contextlib

from faults.grounds.site import Site
from lab.slurm import Slurm


class Batch(Site):
    kind = "slurm"
    _was_off = False

    def _start(self):
        return Slurm(2, before_boot=self._equip, SlurmdTimeout=10, KillWait=3, MessageTimeout=5)

    def strays(self):
        """The jobs in the partition `urgent` are those of `preempt`, and Slurm may keep one whose node restarted.

        A job that ended while Slurm's controller was off can stay `COMPLETING` for a minute. Its processes count.
        """
        jobs = [line for line in self._site.queue("%P %i %T %r") if not line.startswith("urgent ")]
        self._was_off &= bool(jobs)
        left = [line for line in jobs if not (self._was_off and " COMPLETING " in line)]
        return super().strays() + [f"Slurm still has {line}" for line in left]

    @contextlib.contextmanager
    def preempt(self, fault):
        """A job in a partition of higher priority takes a whole node."""
        running = self._on(self._site.login, "squeue -h -t running -p main -o %N | xargs -r scontrol show hostnames")
        if nodes := running.split():
            urgent = f"-p urgent --exclusive --no-requeue --time=1 -w {nodes[fault.choice % len(nodes)]} -o /dev/null"
            running = self._on(self._site.login, f"sbatch {urgent} --wrap 'sleep 1'")
        yield bool(running)

    def _power_off(self, node):
        """The controller saves its state first. Otherwise Slurm itself would start jobs again that it had forgotten."""
        if node is self._site.login:
            self._was_off = True
            self._on(node, "pkill -TERM -x slurmctld; while pgrep -x slurmctld; do sleep 0.1; done")
        node.power_off()

    def _boot(self, node):
        node.boot().run("slurmctld" if node is self._site.login else "slurmd -b", user="root")
