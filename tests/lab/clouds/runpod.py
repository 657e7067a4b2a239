"""RunPod's REST API, version 2. Its lists have no pages."""

import http
import json
import shlex
import uuid

from lab import gpus
from lab.clouds.base import Cloud
from lab.clouds.schemas import openapi

_REFUSALS = {
    "capacity": (400, "There are no instances currently available"),
    "quota": (402, "Insufficient balance"),
    "denied": (403, "Your account cannot access the requested pool"),
}
_STATES = {"running": "RUNNING", "stopped": "EXITED", "failed": "ERROR"}


class RunPod(Cloud):
    name = "runpod"
    places = ("US-KS-2", "US-TX-3", "EU-RO-1")
    DENIED = ("EU-RO-1",)

    def __init__(self):
        super().__init__()
        self.variables |= {"FARCAST_RUNPOD_ENDPOINT": self.url, "RUNPOD_API_KEY": "runpod-key"}
        self.programs = {"nvidia-smi": gpus.nvidia_smi(gpus.A100)}
        self.price = 1.39
        self.sold_out = set()
        self.cuda = dict.fromkeys(self.places, "12.8")
        """The version of each data center's hosts. The default image does not start on an older one."""

    def operation(self, method, path):
        return (schema := openapi.load("runpod-v2")) and schema.operation(method, path)

    def limits(self, method, path, body):
        return [("minute", 1, 60)]

    def too_fast(self, request, wait):
        return 429, {"Retry-After": str(round(wait))}, json.dumps(_problem(429, "rate limit exceeded")[1]).encode()

    def serve(self, request, path, query, body):
        given, key = json.loads(body or b"{}"), request.headers["Authorization"].removeprefix("Bearer ")
        parts = path.split("/")[2:]
        if not ((key == "runpod-key" and self.authorised) or (parts[1:] and key == f"key-of-{parts[1]}")):
            return _problem(401, "invalid API key")
        match request.command, parts:
            case "GET", ["catalog", "gpus"]:
                return 200, {"gpus": [self._gpu(query.get("minCudaVersion", "0"))]}
            case "GET", ["pods"]:
                return 200, {"pods": list(map(_pod, self.listed(request)))}
            case "POST", ["pods"]:
                return self._create(given)
            case _, ["pods", name, *_] if name not in [one.id for one in self.existing()]:
                return _problem(404, "pod not found")
            case "POST", ["pods", name, "action"]:
                if given["action"] not in _pod(machine := self.machines[name])["actions"]:
                    return _problem(409, "action not valid for current pod status")
                machine.switch_on() if given["action"] == "start" else machine.switch_off("stopped")
                return 200, _pod(machine)
            case "DELETE", ["pods", name]:
                self.machines[name].switch_off("deleted")
            case "GET", ["network-volumes"]:
                return 200, {"networkVolumes": list(self.disks.values())}
            case "POST", ["network-volumes"]:
                self.disks[name] = given | {"id": (name := uuid.uuid4().hex[:10]), "type": "STANDARD"}
                return 201, self.disks[name]
            case "DELETE", ["network-volumes", name]:
                del self.disks[name]
            case _:
                return _problem(404, "not found")
        return 204, None

    def _create(self, given):
        center = given["dataCenterIds"][0]
        if not self._has_cuda(center, given["gpu"].get("minCudaVersion", "0")):
            return _problem(*_REFUSALS["capacity"])
        if why := self.refusal(center):
            return _problem(*_REFUSALS[why])
        name, start = uuid.uuid4().hex[:14], json.loads(given["args"])
        variables = given["env"] | {"RUNPOD_POD_ID": name, "RUNPOD_API_KEY": f"key-of-{name}"}
        machine = self.make(name, shlex.join(start["entrypoint"] + start["cmd"]), given, variables)
        if not self._has_cuda(center, "12.8"):
            machine.switch_off("failed")
        return 201, _pod(machine)

    def _has_cuda(self, center, least):
        return list(map(int, self.cuda[center].split("."))) >= list(map(int, least.split(".")))

    def _gpu(self, cuda):
        levels = {
            one: "LOW" if one not in self.sold_out and self._has_cuda(one, cuda) else "NONE" for one in self.places
        }
        return {
            "id": "NVIDIA A100 80GB PCIe",
            "name": "A100 PCIe",
            "pool": None,
            "manufacturer": "NVIDIA",
            "memory": 80,
            "secure": True,
            "community": False,
            "price": {"secure": self.price, "community": 0},
            "maxCount": {"secure": 8, "community": 0},
            "dataCenters": [{"id": one, "name": one, "availability": level} for one, level in levels.items()],
        }


def _pod(machine):
    given, running = machine.details, machine.state == "running"
    direct = {"host": machine.address, "port": 22, "username": "root", "command": "ssh"}
    return {key: given[key] for key in ("name", "image", "args", "disk", "ports", "env", "cloud", "mounts")} | {
        "id": machine.id,
        "status": _STATES[machine.state],
        "actions": ["stop", "restart", "terminate"] if running else ["start", "terminate"],
        "gpu": {key: given["gpu"][key] for key in ("id", "count")},
        "dataCenterId": given["dataCenterIds"][0],
        "ssh": {"proxy": None, "direct": direct if running else None},
        "cost": 1.39 * running,
        "locked": False,
        "globalNetworking": {"enabled": False},
        "createdAt": "2026-01-01T00:00:00Z",
        **dict.fromkeys(("registry", "cudaVersion", "template", "runtime", "startedAt")),
    }


def _problem(status, detail):
    return status, {"title": http.HTTPStatus(status).phrase, "status": status, "detail": detail}
