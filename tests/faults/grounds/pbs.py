"""The stand-in for PBS, with two nodes."""

import contextlib

from faults.grounds.site import Site
from lab.pbs import Pbs


class PbsSite(Site):
    kind = "pbs"

    def _start(self):
        return Pbs(2, before_boot=self._equip)

    def strays(self):
        return super().strays() + [f"PBS still has {job.id} in state {job.state}" for job in self._site.queue()]

    @contextlib.contextmanager
    def preempt(self, fault):
        """The server requeues a job. By default it preempts none that may not be rerun."""
        if running := [job for job in self._site.queue() if job.state == "R" and job.options.get("-r") != "n"]:
            self._site.end(running[fault.choice % len(running)], rerun=True)
        yield bool(running)
