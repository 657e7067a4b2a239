"""A cloud's stand-in, whose machines last for one round."""

import contextlib

from faults.grounds.base import Ground
from lab import clouds
from lab.clouds import catalog
from lab.disks import Disk


class Rented(Ground):
    def __init__(self, name):
        super().__init__()
        self._cloud = clouds.start(name)
        self._cloud.on_machine = self._equip
        self.variables |= self._cloud.variables | {"FARCAST_CLOUDS": name}
        self.variables["FARCAST_CATALOG"] = str(catalog.write(self.folder / "catalog"))

    def _equip(self, machine):
        self.disks[machine] = Disk(machine.folder / "opt")
        self._give_clock(machine)

    def begin(self, plan, farcast):
        # A spot job without `retry` would get five attempts.
        spot = plan.attempts > 1 and self._cloud.name not in ("lambda", "runpod")
        resources = {"spot": spot} | ({"gpus": 1} if self._cloud.name == "runpod" else {})
        return self._cloud.name, {"resources": resources}

    def live(self):
        return [machine for machine in self._cloud.existing() if machine.state == "running"]

    def strays(self):
        machines = [f"the machine {machine.id} is {machine.state}" for machine in self._cloud.existing()]
        return machines + self._cloud.leftovers() + self._cloud.errors

    def is_destroyed(self):
        return True

    def forget(self):
        for disk in self.disks.values():
            disk.remove()
        self.disks, self.clocks = {}, {}

    def close(self):
        self._cloud.close()

    @contextlib.contextmanager
    def restart_node(self, fault):
        """The cloud says `running` throughout."""
        with self.power:
            with self._cloud.lock:
                if machine := self.victim(fault):
                    machine.power_off()
            yield bool(machine)
            with self._cloud.lock:
                if machine and machine.state == "running":
                    machine.switch_on()

    @contextlib.contextmanager
    def preempt(self, fault):
        with self._cloud.lock:
            if machine := self.victim(fault):
                self._cloud.preempt(machine)
        yield bool(machine)
