"""Lambda Cloud's API, version 1. Its lists have no pages."""

import json
import uuid

from lab.clouds.base import Cloud
from lab.clouds.schemas import openapi

_ERRORS = {
    "capacity": (400, "instance-operations/launch/insufficient-capacity"),
    "quota": (400, "global/quota-exceeded"),
    "denied": (403, "global/account-inactive"),
}
_ACTIONS = {name: {"available": True} for name in ("migrate", "rebuild", "restart", "cold_reboot", "terminate")}


class Lambda(Cloud):
    name = "lambda"
    places = ("us-east-1", "us-west-1", "europe-central-1")

    def __init__(self):
        super().__init__()
        self.variables |= {"FARCAST_LAMBDA_ENDPOINT": self.url, "LAMBDA_API_KEY": "lambda-key"}
        self.cents = {"cpu_4x_general": 20, "gpu_1x_a100": 129}
        self.sold_out = set()
        self.booting = False
        """Whether its machines are listed as still booting."""
        self._keys = []

    def operation(self, method, path):
        return (schema := openapi.load("lambda")) and schema.operation(method, path)

    def limits(self, method, path, body):
        return [("all", 1, 1), *([("launch", 12, 1)] if path.endswith("/launch") else [])]

    def too_fast(self, request, wait):
        return 429, {}, super().too_fast(request, wait)[2]

    def powered_off(self, machine):
        machine.shut_down()  # It goes on billing.

    def serve(self, request, path, query, body):
        if request.headers["Authorization"] != "Bearer lambda-key" or not self.authorised:
            return _error(401, "global/invalid-api-key")
        given = json.loads(body or b"{}")
        match request.command, path.removeprefix("/api/v1/").split("/"):
            case "GET", ["instance-types"]:
                regions = [_region(name) for name in self.places if name not in self.sold_out]
                stock = {"regions_with_capacity_available": regions}
                data = {name: {"instance_type": self._type(name), **stock} for name in self.cents}
            case "GET", ["ssh-keys"]:
                data = self._keys
            case "POST", ["ssh-keys"]:
                if given["name"] in [key["name"] for key in self._keys]:
                    return _error(400, "global/invalid-parameters")
                self._keys.append(data := given | {"id": uuid.uuid4().hex})
            case "GET", ["instances"]:
                data = list(map(self._instance, self.listed(request)))
            case "POST", ["instance-operations", "launch"]:
                if given["ssh_key_names"] not in [[key["name"]] for key in self._keys]:
                    return _error(400, "global/invalid-parameters")
                if why := self.refusal(given["region_name"]):
                    return _error(*_ERRORS[why])
                data = {"instance_ids": [self.make(uuid.uuid4().hex, given["user_data"], given).id]}
            case "POST", ["instance-operations", "terminate"]:
                for name in given["instance_ids"]:
                    self.machines[name].switch_off("deleted")
                data = {"terminated_instances": [self._instance(self.machines[name]) for name in given["instance_ids"]]}
            case "GET", ["file-systems"]:
                data = list(self.disks.values())
            case "POST", ["filesystems"]:
                data = {"id": uuid.uuid4().hex, "name": given["name"], "region": _region(given["region"])}
                data |= {"mount_point": f"/lambda/nfs/{given['name']}", "created": "2026-01-01T00:00:00Z"}
                data |= {"created_by": {"id": "1", "email": "lab@example.com", "status": "active"}, "is_in_use": False}
                self.disks[data["id"]] = data
            case "DELETE", ["filesystems", name]:
                data = {"deleted_ids": [self.disks.pop(name)["id"]]}
            case _:
                return _error(404, "global/object-does-not-exist")
        return 200, {"data": data}

    def _type(self, name):
        specs = {"vcpus": 4, "memory_gib": 16, "storage_gib": 512, "gpus": int(name.startswith("gpu"))}
        words = dict.fromkeys(("name", "description", "gpu_description"), name)
        return words | {"price_cents_per_hour": self.cents.get(name, 0), "specs": specs}

    def _instance(self, machine):
        given, status = machine.details, "terminating" if machine.state == "deleted" else "active"
        addresses = {"status": "booting"} if self.booting else {"ip": machine.address, "private_ip": machine.address}
        return {
            "id": machine.id,
            "name": given["name"],
            "status": status,
            "region": _region(given["region_name"]),
            "instance_type": self._type(given.get("instance_type_name", "")),
            "ssh_key_names": given["ssh_key_names"],
            "file_system_names": [],
            "actions": _ACTIONS,
        } | addresses


def _region(name):
    return {"name": name, "description": name}


def _error(status, code):
    return status, {"error": {"code": code, "message": "No.", "suggestion": "Contact Support."}}
