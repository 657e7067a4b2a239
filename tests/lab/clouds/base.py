"""What the five stand-ins share: machines, faults, limits, and a record of the client's calls.

Each starts as a new account does, and holds every request and answer to its vendor's schema and the manual's policy.
"""

import json
import re
import shlex
import sys
import threading
import time
import traceback
import urllib.parse
from pathlib import Path

from lab import hosts
from lab.clouds import rights
from lab.clouds.schemas import Violation
from lab.web import Server

SPEED = 50
"""How many times their vendors' rate limits the stand-ins allow, so that a test does not wait 12 s for a launch."""
_LIMITS = threading.Lock()


class Machine(hosts.Host):
    """It knows neither the lab's host key nor its user key: the boot script has to bring both."""

    def __init__(self, cloud, name, script, variables, details):
        super().__init__()
        self.cloud, self.id, self.details, self.state = cloud, name, details, "stopped"
        self.script, self._variables = script, variables
        for folder in ("ssh", "opt", "mnt", "sudoers"):
            (self.folder / folder).mkdir()
        (self.folder / "ssh/ssh_host_ed25519_key").write_bytes((hosts.LAB / "host_key").read_bytes())
        (self.folder / "ssh/ssh_host_ed25519_key").chmod(0o600)
        users = re.sub(r"(?m)^root:.*$", f"root:*:0:0::{hosts.HOME}:/bin/bash", Path("/etc/passwd").read_text())
        users += "".join(
            f"{user}:*:{hosts.UID}:{hosts.UID}::{hosts.HOME}:/bin/bash\n" for user in ("ubuntu", "farcast")
        )
        (self.folder / "passwd").write_text(users)
        (self.folder / "fstab").touch()
        config = self.folder / "sshd_config"
        own = "HostKey /etc/ssh/ssh_host_ed25519_key\n"
        config.write_text(own + re.sub(r"(HostKey|AuthorizedKeysFile) .*\n", "", config.read_text()))
        places = {"ssh": "/etc/ssh", "opt": "/var/opt", "mnt": "/mnt", "passwd": "/etc/passwd", "fstab": "/etc/fstab"}
        places["sudoers"] = "/etc/sudoers.d"
        binds = (f"[ ! -e {path} ] || mount --bind {self.folder}/{own} {path}" for own, path in places.items())
        self._prepare = "; ".join([*binds, f"mount --bind {hosts.WITH_SUDO} /usr"])
        switch = f"import urllib.request as r; r.urlopen('{cloud.url}/poweroff/{name}', b'')"
        self.install("poweroff", f"#!/bin/sh\nexec python3 -c {shlex.quote(switch)}\n")
        for tool in ("lsblk", "blkid", "mount", "usermod"):  # There are no block devices here.
            self.install(tool, f'#!/bin/sh\necho {tool} "$@" >> /tmp/disk-commands\n')
        for tool, text in cloud.programs.items():
            self.install(tool, text)

    def switch_on(self):
        self.boot()
        (self.folder / "tmp/user-data").write_text(self.script)
        exported = "".join(f"{name}={shlex.quote(value)} " for name, value in self._variables.items())
        self.run(
            f"PATH={self.bin}:$PATH {exported} setsid sh /tmp/user-data >/tmp/boot.log 2>&1 </dev/null &", user="root"
        )
        self.state = "running"

    def switch_off(self, state):
        self.state = state
        self.shut_down()

    def hurry_timer(self, seconds=1):
        """As if its waits had all but passed. False until the boot script has set the timer."""
        path = self.folder / "opt/farcast/orders.json"
        if not (path.exists() and (path.parent / "watchdog.lock").exists()):
            return False
        new = path.with_suffix(".new")
        new.write_text(json.dumps(json.loads(path.read_text()) | {"idle": seconds, "first": seconds}))
        new.replace(path)
        return True


class Hollow:
    """A machine that only the API knows of, for tests that log in to none."""

    address = "192.0.2.1"

    def __init__(self, cloud, name, script, variables, details):
        self.id, self.script, self.details, self.state = name, script, details, "stopped"

    def switch_on(self):
        self.state = "running"

    def switch_off(self, state):
        self.state = state


class Cloud(Server):
    """A subclass has `name`, `variables` for the client, `serve`, and `operation` to find a request in its schema."""

    def __init__(self):
        self.machines = {}
        self.disks = {}
        self.programs = {}
        """What is installed on new machines."""
        self.on_machine = lambda machine: None
        """Called before a new machine boots."""
        self.full = {}
        """Region or zone: how many more machines it has room for."""
        self.no_quota = set()
        """Regions where it has none for any machine."""
        self.gpu_quota = 0
        """In each region, in the unit that the cloud counts."""
        self.denied = set(getattr(self, "DENIED", ()))
        """Places that a policy forbids."""
        self.machine_type = Machine
        self.strict = True
        self.rights = set(rights.granted().get(self.name, ()))
        self.used_rights = set()
        self.speed = SPEED
        self.throttled = 0
        self.delay = 0
        """Seconds that each answer takes."""
        self._due = {}
        self._lists = {}
        self.asked = []
        """The place of each request for machines."""
        self.calls = []
        self.on_call = lambda number, moment: None
        self.throttle = 0
        self.authorised = True
        self.lock = threading.RLock()
        super().__init__()
        handler = self._server.RequestHandlerClass
        handler.do_PUT = handler.do_DELETE = handler.do_GET
        self._server.handle_error = self._note_error
        self._server.socket.listen(256)
        self.errors = []
        self.variables = {f"FARCAST_{self.name.upper()}_RATE": str(SPEED)}

    def set_up(self):
        """Does what only an account's owner can."""
        self.gpu_quota, self.denied = 1000, set()
        return self

    def answer(self, request):
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        request.from_client = request.client_address[0] == hosts.CLIENT_ADDRESS
        is_api = "token" not in url.path
        if request.from_client and is_api and (wait := self._over_limit(self.limits(request.command, url.path, body))):
            return self.too_fast(request, wait)
        time.sleep(self.delay)
        with self.lock:
            if url.path.startswith("/poweroff/"):
                self.powered_off(self.machines[url.path.rpartition("/")[2]])
                return 200, {}, b""
            if request.from_client:
                self.calls.append(f"{request.command} {url.path}")
                if self.on_call(len(self.calls), "before"):
                    return 503, {}, b""
                if self.throttle and is_api:
                    self.throttle -= 1
                    return self.too_fast(request, 0)
            try:
                status, data = (self.checked if is_api else self.serve)(request, url.path, query, body)
            except Violation as violation:
                self.errors.append(str(violation))
                status, data = 400, {"error": {"code": "Violation", "message": str(violation)}}
            if request.from_client:
                self.on_call(len(self.calls), "after")
        if isinstance(data, bytes):
            return status, {}, data
        return status, {"Content-Type": "application/json"}, b"" if data is None else json.dumps(data).encode()

    def checked(self, request, path, query, body):
        request.operation = operation = self.operation(request.command, path) if self.strict else None
        if operation:
            operation.check_request(query, json.loads(body) if body else None)
        status, data = self.serve(request, path, query, body)
        if operation:
            operation.check_answer(status, data)
        return status, data

    def lacks(self, *needed):
        """The first of these rights that a test has taken away. One that the manual does not list is a fault."""
        if unlisted := set(needed) - rights.granted()[self.name]:
            raise Violation(f"the manual's policy lacks {sorted(unlisted)}")
        self.used_rights.update(needed)
        return next((right for right in needed if right not in self.rights), None)

    def limits(self, method, path, body):
        """The token buckets that a request draws on, each as its name, the seconds for a token, and its size."""
        return []

    def too_fast(self, request, wait):
        error = {"error": {"code": "TooManyRequests", "message": "slow down"}}
        return 429, {"Retry-After": str(round(wait))}, json.dumps(error).encode()

    def listed(self, request, *, first_page=True):
        """The machines that a list shows. The client's first list after a machine is made leaves it out."""
        if request.from_client and first_page:
            self._lists |= {machine.id: self._lists.get(machine.id, 0) + 1 for machine in self.existing()}
        return [one for one in self.existing() if not request.from_client or self.has_listed(one)]

    def has_listed(self, machine):
        return self._lists.get(machine.id, 0) > 1

    def powered_off(self, machine):
        machine.switch_off("stopped")

    def refusal(self, region, zone=None, count=1, gpus=0):
        """`denied`, `quota`, `capacity` or None. `gpus` is what it counts against `gpu_quota`."""
        self.asked.append(place := zone or region)
        if {region, zone} & self.denied:
            return "denied"
        if region in self.no_quota or gpus > self.gpu_quota:
            return "quota"
        if self.full.get(place, count) < count:
            return "capacity"
        if place in self.full:
            self.full[place] -= count
        return None

    def make(self, name, script, details, variables=None):
        self.machines[name] = machine = self.machine_type(self, name, script, variables or {}, details)
        self.on_machine(machine)
        machine.switch_on()
        return machine

    def existing(self):
        with self.lock:
            return [machine for machine in self.machines.values() if machine.state != "deleted"]

    def states(self):
        return [machine.state for machine in self.existing()]

    def preempt(self, machine):
        with self.lock:
            machine.switch_off("deleted")

    def leftovers(self):
        """What belongs to a rental, apart from machines."""
        return []

    def close(self):
        super().close()
        for machine in self.existing():
            machine.switch_off("deleted")

    def _over_limit(self, buckets):
        """The seconds until the request would be allowed. 0 if it is, and then it has taken its tokens."""
        with _LIMITS:
            now = time.monotonic()
            waits = [
                self._due.get(name, 0) - (size - 1) * seconds / self.speed - now for name, seconds, size in buckets
            ]
            if max(waits, default=0) > 0:
                self.throttled += 1
                return max(waits)
            for name, seconds, _ in buckets:
                self._due[name] = max(self._due.get(name, 0), now) + seconds / self.speed
            return 0

    def _note_error(self, *_):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            self.errors.append(traceback.format_exc())
