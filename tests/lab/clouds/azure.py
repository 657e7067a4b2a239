"""Azure Resource Manager, a machine's identity endpoint, and `az` for the client's token. A page holds one item."""

import base64
import json
import os
import re

from lab import LAB
from lab.clouds.base import Cloud
from lab.clouds.schemas import azure

_TOKEN = {"accessToken": "user", "expires_on": 4102444800, "expiresOn": "2100-01-01 00:00:00.000000"}
_POWER = {"running": "running", "stopped": "deallocated", "off": "stopped"}
_GPU_FAMILIES = ("Standard NCASv3_T4 Family", "Standard NDASv4_A100 Family")
_LINKED = {
    "virtualNetworks": ("Network/networkSecurityGroups/join/action",),
    "virtualMachines": (
        *("ManagedIdentity/userAssignedIdentities/assign/action", "Network/virtualNetworks/subnets/join/action"),
        *(
            f"Network/{kind}/{verb}"
            for kind in ("networkInterfaces", "publicIPAddresses")
            for verb in ("write", "join/action")
        ),
    ),
}
"""What making a resource needs for the others that it names."""


class Azure(Cloud):
    name = "azure"
    places = ("eastus", "westus2", "westeurope")
    DENIED = ("brazilsouth",)

    def __init__(self):
        super().__init__()
        (folder := LAB / f"services/az-{self._server.server_port}").mkdir(parents=True, exist_ok=True)
        (folder / "az").write_text(f"#!/bin/sh\necho '{json.dumps(_TOKEN)}'\n")
        (folder / "az").chmod(0o755)
        self.variables |= {"FARCAST_AZURE_ENDPOINT": self.url, "AZURE_SUBSCRIPTION_ID": "lab"}
        self.variables["PATH"] = f"{folder}:{os.environ['PATH']}"
        self.groups = {}
        """Each one's resources by their path in it. Its own is the empty one."""
        self.registered = {"Microsoft.Authorization", "Microsoft.Resources"}
        self._registering = set()

    def set_up(self):
        self.registered.add("Microsoft.Compute")
        return super().set_up()

    def operation(self, method, path):
        return azure.operation(method, path)

    def limits(self, method, path, body):
        return [("reads", 1 / 25, 250) if method == "GET" else ("writes", 1 / 10, 200)]

    def schedules(self):
        return [one for things in self.groups.values() for path, one in things.items() if "/schedules/" in path]

    def powered_off(self, machine):
        machine.switch_off("off")  # It goes on billing.

    def leftovers(self):
        return [name for name in self.groups if name not in self.disks]

    def serve(self, request, path, query, body):
        if path == "/metadata/identity/oauth2/token":
            own = next(one for one in self.existing() if one.address == request.client_address[0])
            return 200, {"access_token": own.details["group"]}
        given, token = json.loads(body or b"{}"), request.headers["Authorization"].removeprefix("Bearer ")
        _, group, rest = re.fullmatch(r"/subscriptions/lab(/resourceGroups/([^/]+))?(.*)", path).groups()
        has_role = token == group and any("roleAssignments" in name for name in self.groups.get(group, ()))
        if not (self.authorised and (token == "user" or has_role)):
            return _error(403, "AuthorizationFailed")
        if token == "user" and self.lacks(*_actions(request.command, group, rest)):
            return _error(403, "AuthorizationFailed")
        if "api-version" not in query:
            return _error(400, "MissingApiVersionParameter")
        if given.get("location") in self.denied:
            self.asked.append(given["location"])
            return _error(403, "RequestDisallowedByPolicy")
        if rest == "/resourcegroups":
            owner = re.search(r"tagValue eq '(\w+)'", query["$filter"])[1]
            groups = [things[""] | {"name": name} for name, things in self.groups.items()]
            return self._page([one for one in groups if one["tags"].get("farcast-owner") == owner], request, query)
        if group is None:
            return self._in_subscription(request, rest.split("/")[1:], query)
        if request.command == "PUT" and rest and rest.split("/")[2] not in self.registered:
            return _error(409, "MissingSubscriptionRegistration")
        if request.command == "PUT" and not rest:
            self.groups.setdefault(group, {})
        if group not in self.groups:
            return _error(404, "ResourceGroupNotFound")
        return self._in_group(request, group, rest, query, given)

    def _in_subscription(self, request, parts, query):
        match parts:
            case ["locations"]:
                regions = [{"name": name, "metadata": {"regionType": "Physical"}} for name in self.places]
                return 200, {"value": [*regions, {"name": "europe", "metadata": {"regionType": "Logical"}}]}
            case ["providers", namespace, "register"]:
                self._registering.add(namespace)
                return 200, {"namespace": namespace, "registrationState": "Registering"}
            case ["providers", namespace]:
                self.registered |= {namespace} & self._registering
                state = "Registered" if namespace in self.registered else "NotRegistered"
                return 200, {"namespace": namespace, "registrationState": state}
            case ["providers", _, "permissions"]:
                return 200, {"value": [{"actions": sorted(self.rights), "notActions": []}]}
            case ["providers", namespace, "locations", _, "usages"]:
                limits = dict.fromkeys(("cores", "lowPriorityCores", "standardDASv5Family"), 1000)
                limits |= dict.fromkeys(_GPU_FAMILIES, self.gpu_quota)
                usages = [
                    {"name": {"value": name, "localizedValue": f"{name} vCPUs"}, "limit": limit}
                    | {"unit": "Count", "currentValue": 0}
                    for name, limit in limits.items()
                ]
                return self._page(usages if namespace in self.registered else [], request, query, 3)
        return 200, {"displayName": "lab"}

    def _in_group(self, request, group, rest, query, given):
        things, machines = self.groups[group], {m.id: m for m in self.existing() if m.details["group"] == group}
        match request.command, rest.split("/")[3:]:
            case "DELETE", []:
                for machine in machines.values():
                    machine.switch_off("deleted")
                del self.groups[group]
                self.disks.pop(group, None)
            case "PUT", ["virtualMachines", name]:
                if "availabilitySet" in given["properties"] and "priority" in given["properties"]:
                    return _error(400, "AzureSpotVMNotSupportedInAvailabilitySet")
                size = re.match(r"Standard_N[CD](\d+)", given["properties"]["hardwareProfile"]["vmSize"])
                if (why := self.refusal(given["location"], gpus=int(size[1]) if size else 0)) == "quota":
                    return _error(409, "OperationNotAllowed", "It results in exceeding approved Cores quota.")
                if why:
                    things[name] = "ProvisioningState/failed/AllocationFailed"
                else:
                    script = base64.b64decode(given["properties"]["osProfile"]["customData"]).decode()
                    self.make(name, script, given | {"group": group}, {"AZURE_POD_IDENTITY_AUTHORITY_HOST": self.url})
                return 201, {"location": given["location"], "properties": {"provisioningState": "Creating"}}
            case "GET", ["virtualMachines"]:
                listed = self.listed(request, first_page="$skiptoken" not in query)
                names = [{"name": m.id, "location": m.details["location"]} for m in listed if m.id in machines]
                return self._page(names, request, query)
            case "GET", ["virtualMachines", name, "instanceView"] if name in things:
                return 200, {"statuses": [{"code": things[name], "message": "no capacity"}]}
            case _, ["virtualMachines", name, *_] if name not in machines:
                return _error(404, "ResourceNotFound")
            case "GET", ["virtualMachines", name, "instanceView"]:
                codes = ("ProvisioningState/succeeded", f"PowerState/{_POWER[machines[name].state]}")
                return 200, {"statuses": [{"code": code} for code in codes]}
            case "POST", ["virtualMachines", name, "start"]:
                if machines[name].state != "running":
                    machines[name].switch_on()
            case _, ["virtualMachines", name, *verb]:
                machines[name].switch_off("stopped" if verb == ["deallocate"] else "deleted")
            case "GET", ["publicIPAddresses"]:
                listed = [{"id": f"/IP/{m.id}", "properties": {"ipAddress": m.address}} for m in machines.values()]
                return self._page(listed, request, query)
            case "GET", ["networkInterfaces"]:
                return self._page(list(map(_card, machines.values())), request, query)
            case "PUT", ["roleAssignments", _] if "principalType" not in given["properties"]:
                return _error(400, "PrincipalNotFound")  # A new identity is not in the directory yet.
            case "PUT", parts:
                things[rest] = given
                kind = parts[0] if parts else ""
                if kind == "disks":
                    self.disks[group] = given
                state = {"provisioningState": "Updating"} if kind.startswith(("virtualNet", "networkSec")) else {}
                own = {"principalId": "timer"} if kind == "userAssignedIdentities" else state
                return 201, given | {"properties": given.get("properties", {}) | own}
            case _ if rest not in things:
                return _error(404, "ResourceNotFound")
            case "GET", _:
                return 200, things[rest]
            case "DELETE", _:
                del things[rest]
        return 202, None

    def _page(self, items, request, query, size=1):
        start = int(query.get("$skiptoken", 0))
        link = f"{self.url}{request.path.partition('&$skiptoken=')[0]}&$skiptoken={start + size}"
        return 200, {"value": items[start : start + size]} | ({"nextLink": link} if start + size < len(items) else {})


def _actions(method, group, rest):
    """Azure names an action after the path's types."""
    parts = rest.split("/")[1:]
    if len(parts) > 2 and parts[0] == "providers":
        names = [parts[1], *parts[2::2]]
    else:
        names = ["Microsoft.Resources", "subscriptions", *(["resourceGroups"] if group else parts[:1])]
    action = "/".join(names).replace("resourcegroups", "resourceGroups")
    verb = {"GET": "read", "PUT": "write", "DELETE": "delete", "POST": "action"}[method]
    linked = _LINKED.get(names[-1], ()) if method == "PUT" else ()
    return [f"{action}/{verb}", *(f"Microsoft.{one}" for one in linked)]


def _card(machine):
    own = {"privateIPAddress": machine.address, "publicIPAddress": {"id": f"/ip/{machine.id}"}}
    return {"properties": {"virtualMachine": {"id": f"/vm/{machine.id}"}, "ipConfigurations": [{"properties": own}]}}


def _error(status, code, message="No."):
    return status, {"error": {"code": code, "message": message}}
