"""Compute Engine, Cloud TPU, Service Usage, a project's policy, and the endpoints for tokens. A page holds one item."""

import json
import re
import subprocess

from lab import LAB
from lab.clouds import rights
from lab.clouds.base import Cloud
from lab.clouds.schemas import google
from lab.services import first_to_need

_ACCOUNT = "1-compute@developer.gserviceaccount.com"
_REGIONS = ("us-central1", "europe-west4", "asia-east1")
_IMAGE_SIZE = 100
_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}
_STATUSES |= {409: "ALREADY_EXISTS", 412: "FAILED_PRECONDITION", 429: "RESOURCE_EXHAUSTED"}
_FAILURES = {
    "capacity": {"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "The zone does not have enough resources."},
    "quota": {"code": "QUOTA_EXCEEDED", "message": "Quota 'CPUS' exceeded.  Limit: 0.0 in region."},
}
_FOR_AN_INSTANCE = (
    *(f"compute.instances.set{what}" for what in ("Labels", "Metadata", "ServiceAccount", "Tags")),
    *("compute.disks.create", "compute.disks.setLabels", "compute.subnetworks.use"),
    *("compute.subnetworks.useExternalIp", "iam.serviceAccounts.actAs"),
)


class Gcp(Cloud):
    name = "gcp"
    places = ("us-central1-a", "us-central1-b", "europe-west4-a")
    DENIED = ("asia-east1",)

    def __init__(self):
        super().__init__()
        with first_to_need("gcp") as folder:
            if folder:
                subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
        account = {"type": "service_account", "project_id": "lab", "client_email": "lab@lab.iam.gserviceaccount.com"}
        account |= {"private_key": (LAB / "services/gcp/key").read_text(), "token_uri": f"{self.url}/token"}
        (path := LAB / f"services/gcp/{self._server.server_port}.json").write_text(json.dumps(account))
        self.variables |= {"FARCAST_GCP_ENDPOINT": self.url, "GOOGLE_APPLICATION_CREDENTIALS": str(path)}
        self.things = {}
        self.enabled = {"serviceusage"}
        self.has_timer_role = False
        self.reservations = []
        self.unreachable = []
        """Zones that an aggregated list cannot read."""
        self._operations = []

    def set_up(self):
        self.has_timer_role = True
        self.enabled |= {"compute", "cloudresourcemanager"}
        return super().set_up()

    def operation(self, method, path):
        return google.operation(method, path)

    def limits(self, method, path, body):
        return [("reads" if method == "GET" else "writes", 60 / 1500, 1500)]

    def too_fast(self, request, wait):
        _, error = _error(403, "Quota exceeded for quota metric 'Queries'", "RATE_LIMIT_EXCEEDED")
        return 403, {}, json.dumps(error).encode()

    def leftovers(self):
        return [name for name, thing in self.things.items() if "targetTags" in thing or "resourcePolicies" in name]

    def serve(self, request, path, query, body):
        if path.endswith("/token"):
            granted = self.authorised and (path == "/token" or request.headers["Metadata-Flavor"] == "Google")
            token = {"access_token": "user" if path == "/token" else "timer", "expires_in": 3600}
            return (200, token) if granted else (400, {"error": "invalid_grant"})
        given, name = json.loads(body or b"{}"), request.operation.name
        if refused := self._refused(request.headers["Authorization"].removeprefix("Bearer "), name, path, given):
            return refused
        parts = path.partition("/projects/")[2].split("/")[1:]
        match name.split("."):
            case ["serviceusage", "services", "enable"]:
                self.enabled.add(parts[-1].partition(".")[0])
                return 200, {"name": "operations/enable", "done": False}
            case ["serviceusage", *_]:
                return 200, {"name": "operations/enable", "done": True}
            case ["cloudresourcemanager", *_]:
                binding = {"role": "projects/lab/roles/farcastTimer", "members": [f"serviceAccount:{_ACCOUNT}"]}
                return 200, {"version": 3, "bindings": [binding] * self.has_timer_role}
            case ["tpu", *_]:
                return self._tpu(request, parts, query, given)
        return self._compute(request, parts, query, given)

    def _refused(self, token, name, path, given):
        service, needed = name.partition(".")[0], _permissions(name, path, given)
        if token not in ("user", "timer"):
            return _error(401, "Request had invalid authentication credentials.")
        if service not in self.enabled:
            return _error(
                403, f"{service} has not been used in project lab before or it is disabled.", "SERVICE_DISABLED"
            )
        if token == "timer":
            held = rights.granted()["gcp timer"] if self.has_timer_role else ()
            lacking = next((right for right in needed if right not in held), None)
        else:
            lacking = self.lacks(*needed)
        return lacking and _error(403, f"Required '{lacking}' permission for 'projects/lab'")

    def _compute(self, request, parts, query, given):
        label, _, value = query.get("filter", "").removeprefix("labels.").partition("=")
        scope = "/".join(parts[:1] if parts[:1] == ["global"] else parts[:2])

        def instances():
            machines = self.listed(request, first_page="pageToken" not in query)
            return [_instance(one) for one in machines if "machineType" in one.details]

        match request.command, parts:
            case "GET", []:
                return 200, {
                    "name": "lab",
                    "defaultServiceAccount": _ACCOUNT,
                    "quotas": self._quotas("GPUS_ALL_REGIONS"),
                }
            case "GET", ["regions"]:
                quotas = self._quotas("NVIDIA_T4_GPUS", "NVIDIA_L4_GPUS", "NVIDIA_A100_GPUS")
                quotas.append({"metric": "PREEMPTIBLE_NVIDIA_T4_GPUS", "limit": 0, "usage": 0})
                return _page([{"name": name, "quotas": quotas} for name in _REGIONS], query)
            case "GET", [*_, "operations", number]:
                return 200, {"status": "DONE", **self._operations[int(number)]}
            case "GET", ["global", "images", *_, name]:
                link = f"{self.url}{request.path}"
                return _MISSING if name == "absent" else (200, {"selfLink": link, "diskSizeGb": str(_IMAGE_SIZE)})
            case "GET", ["zones", zone, "reservations", name]:
                return next(((200, r) for r in self.reservations if (r["zone"], r["name"]) == (zone, name)), _MISSING)
            case "GET", ["zones", zone, "instances"]:
                return _page(
                    [one for one in instances() if one["zone"] == zone and one["labels"][label] == value], query
                )
            case "GET", ["aggregated", kind]:
                listed = {"disks": self.disks.values(), "reservations": self.reservations}.get(kind)
                listed = instances() if listed is None else listed
                _, page = _page([one for one in listed if not label or one["labels"].get(label) == value], query)
                items = {f"zones/{one['zone']}": {kind: [one]} for one in page.get("items", ())}
                return 200, page | {"items": items, "unreachables": [f"zones/{zone}" for zone in self.unreachable]}
            case "POST", ["zones", zone, "instances"]:
                return self._insert(zone, given)
            case method, ["zones", _, "instances", name, *verb]:
                if name not in [one.id for one in self.existing()]:
                    return _MISSING
                self._switch(self.machines[name], verb[0] if method == "POST" else "delete")
                return self._operation(scope)
            case method, ["zones", zone, "disks", *name]:
                return self._keep(self.disks, method, (name or [given["name"]])[0], given | {"zone": zone}, scope)
        key = "/".join(parts + ([given["name"]] if request.command == "POST" else []))
        made = given | ({"subnetworks": ["auto"]} if parts == ["global", "networks"] else {})
        return self._keep(self.things, request.command, key, made, scope)

    def _insert(self, zone, given):
        kind, scheduling = given["machineType"].rpartition("/")[2], given["scheduling"]
        model = scheduling.get("provisioningModel", "STANDARD")
        named = given.get("reservationAffinity", {}).get("values", ())
        is_dense = any(one["name"] in named and one.get("deploymentType") == "DENSE" for one in self.reservations)
        faults = {
            "The network is not found": given["networkInterfaces"][0]["network"] not in self.things,
            "The disk is smaller than the image": int(given["disks"][0]["initializeParams"]["diskSizeGb"])
            < _IMAGE_SIZE,
            "The type is not sold on demand": model == "STANDARD" and re.match(r"a3-highgpu-[124]g|a3-ultra|a4-", kind),
            "The reservation needs the reservation-bound model": is_dense != (model == "RESERVATION_BOUND"),
            "A label is not valid": not all(re.fullmatch(r"[a-z][a-z0-9_-]*", key) for key in given["labels"]),
        }
        if fault := next((text for text, holds in faults.items() if holds), None):
            return _error(400, fault)
        gpus = bool(re.match(r"[ag]\d-", kind) or given.get("guestAccelerators")) and not named
        if (why := self.refusal(zone.rpartition("-")[0], zone, gpus=gpus)) == "denied":
            return _error(412, f"Location ZONE:{zone} violates constraint constraints/gcp.resourceLocations")
        if why:
            return self._operation(f"zones/{zone}", error={"errors": [_FAILURES[why]]})
        metadata = {item["key"]: item["value"] for item in given["metadata"]["items"]}
        self._boot(given["name"], metadata, given | {"zone": zone})
        return self._operation(f"zones/{zone}")

    def _keep(self, things, method, key, given, scope):
        if method == "POST":
            if key in things:
                return _error(409, "The resource already exists")
            things[key] = given
        elif key not in things:
            return _MISSING
        elif method == "GET":
            return 200, things[key]
        else:
            del things[key]
        return self._operation(scope)

    def _tpu(self, request, parts, query, given):
        """One node is a whole slice, with a machine for each of its hosts."""
        (name, _, verb), zone, slices = parts[-1].partition(":"), parts[1], {}
        for one in self.existing():
            if "acceleratorType" in one.details:
                slices.setdefault(one.details["node"], []).append(one)
        if zone in self.denied:
            return _error(403, f"Permission denied on 'locations/{zone}' (or it may not exist).")
        if parts[-2] == "operations":
            return 200, {"done": True}
        if request.command == "GET" and name == "nodes":
            return _page(list(map(_node, slices.values())), query, "nodes")
        if name == "nodes":
            if f"global/networks/{given['networkConfig'].get('subnetwork', 'default')}" not in self.things:
                return _error(400, "the network has no such subnetwork")
            if why := self.refusal(zone.rpartition("-")[0], zone, gpus=1):
                limit = f"Quota 'TPUV6EPerProjectPerZoneForTPUAPI' exhausted. Limit 0 in zone {zone}"
                return _error(429, "There is no more capacity in the zone" if why == "capacity" else limit)
            chips = int(given["acceleratorType"].rpartition("-")[2])
            for host in range(1 if chips <= 8 else chips // 4):
                self._boot(
                    f"{query['nodeId']}-w{host}", given["metadata"], given | {"zone": zone, "node": query["nodeId"]}
                )
        elif name not in slices:
            return _MISSING
        elif request.command == "GET":
            return 200, _node(slices[name])
        else:
            for host in slices[name]:
                self._switch(host, verb or "delete")
        return 200, {"name": f"projects/lab/locations/{zone}/operations/1", "done": False}

    def _quotas(self, *metrics):
        return [{"metric": metric, "limit": self.gpu_quota, "usage": 0} for metric in metrics]

    def _boot(self, name, metadata, details):
        self.make(name, metadata["startup-script"], details, {"GCE_METADATA_HOST": self.url.removeprefix("http://")})

    def _switch(self, machine, verb):
        if verb != "start":
            machine.switch_off("stopped" if verb == "stop" else "deleted")
        elif machine.state == "stopped":
            machine.switch_on()

    def _operation(self, scope, **outcome):
        self._operations.append(outcome)
        link = f"{self.url}/compute/v1/projects/lab/{scope}/operations/{len(self._operations) - 1}"
        return 200, {"status": "RUNNING", "selfLink": link}


def _permissions(name, path, given):
    """What the reference lists for the method, and for the fields of its request. Public images need none."""
    service, *_, kind, verb = name.replace("cloudresourcemanager", "resourcemanager").split(".")
    verb = {"insert": "create", "aggregatedList": "list", "getFromFamily": "get"}.get(verb, verb)
    needed = [] if kind == "images" and "/projects/lab/" not in path else [f"{service}.{kind}.{verb}"]
    if kind == "firewalls" and verb != "get":
        needed.append("compute.networks.updatePolicy")
    if (kind, verb) == ("instances", "create"):
        needed += _FOR_AN_INSTANCE
        needed += ["compute.disks.use"] * (len(given["disks"]) > 1)
        needed += ["compute.resourcePolicies.use"] * bool(given["resourcePolicies"])
        needed += ["compute.images.useReadOnly"] * ("/lab/" in given["disks"][0]["initializeParams"]["sourceImage"])
    return needed


def _error(status, message, reason=None):
    details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason}] if reason else []
    return status, {"error": {"code": status, "message": message, "status": _STATUSES[status], "details": details}}


_MISSING = _error(404, "The resource was not found")


def _page(items, query, key="items"):
    start = int(query.get("pageToken", 0))
    more = {"nextPageToken": str(start + 1)} if start + 1 < len(items) else {}
    return 200, ({key: items[start : start + 1]} if items else {}) | more


def _instance(machine):
    running = machine.state == "running"
    card = {"networkIP": machine.address, "accessConfigs": [{"natIP": machine.address} if running else {}]}
    return machine.details | {"status": "RUNNING" if running else "TERMINATED", "networkInterfaces": [card]}


def _node(hosts):
    details = hosts[0].details
    return {
        "name": f"projects/lab/locations/{details['zone']}/nodes/{details['node']}",
        "labels": details["labels"],
        "state": "READY" if hosts[0].state == "running" else "STOPPED",
        "networkEndpoints": [{"ipAddress": one.address, "accessConfig": {"externalIp": one.address}} for one in hosts],
    }
