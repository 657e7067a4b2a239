"""Compute Engine and Cloud TPU, over REST with google-auth's credentials, in a network of the owner's own.

Switching off stops a machine. To be deleted it calls the API, as the project's default service account.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from farcast.model.clouds import LabelRule, Offer, Rental, Restriction, Stray, Traits
from farcast.model.mandate import PRIVATE_FOLDER, Credentials
from farcast.model.resources import Machine
from farcast.providers.base import CloudError, Node, PartlySurveyed, Provider, State, rank_in, rental_in, until
from farcast.providers.gcp_api import DISABLED, GcpApi, credentials_file, has_credentials
from farcast.runner.shared.files import read_file

if TYPE_CHECKING:
    from farcast.model.status import Finding
    from farcast.providers.boot import Boot
    from farcast.providers.gcp_account import GcpAccount

_GPU_IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580"
_ARM_IMAGE = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts-arm64"
_TPU_RUNTIMES = {"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_SPOT = {"provisioningModel": "SPOT", "instanceTerminationAction": "DELETE", "automaticRestart": False}
_RESERVED_ONLY = r"a3-ultragpu-.*|a4-.*"
_LOCAL_SSDS = r"a2-ultra.*|a[34]-.*|z3-.*|.*-lssd"
_LONGEST_RUN = 120 * 86400
"""The most seconds that `maxRunDuration` takes."""
_STATES: dict[str, State] = {
    **dict.fromkeys(("RUNNING", "READY", "REPAIRING"), "running"),
    **dict.fromkeys(("PENDING_STOP", "STOPPING", "SUSPENDING", "DEPROVISIONING"), "stopping"),
    **dict.fromkeys(("TERMINATED", "STOPPED", "SUSPENDED"), "stopped"),
}
_TOKEN = {
    "url": "http://{}/computeMetadata/v1/instance/service-accounts/default/token",
    "variable": "GCE_METADATA_HOST",
    "default": "metadata.google.internal",
    "headers": {"Metadata-Flavor": "Google"},
}


class Gcp(Provider):
    name = "gcp"
    login = "farcast"
    remedy = "Run `gcloud auth application-default login` and `gcloud config set project PROJECT`."
    honours = frozenset({"labels", "resources.disk_tier", "resources.reservation", "resources.tpu_runtime"})
    traits = Traits(
        stops_spot=True,
        disk_prices={"low": 0.04, "medium": 0.1, "high": 0.17, "best": 0.17},
        least_disk=100,
        address_price=0.005,
        fast_types=r"a[234]-|g2-",
        labels=LabelRule(
            r"[^\W\dA-Z_](?:[^\WA-Z]|-){0,62}",
            r"(?:[^\WA-Z]|-){0,63}",
            "Keys and values have up to 63 small letters, digits, `-` and `_`, and a key starts with a letter",
        ),
        restrictions=(
            Restriction(types=r"a3-highgpu-[124]g", unless=("spot",), why="is sold only as spot. Set `resources.spot`"),
            Restriction(
                types=_RESERVED_ONLY,
                unless=("spot", "reservation"),
                why="is not sold on demand. Set `resources.spot` or `resources.reservation`",
            ),
            Restriction(
                gpus=r"P4|V100",
                unless=("own image",),
                why="has a GPU that the default image's driver may not know. Name one in `resources.image_id`",
            ),
            Restriction(types=r".*-metal|n(1|2d)-\d.*", why="is bare metal or a TPU's host, which Farcast cannot rent"),
            Restriction(types=r".*-lssd", unless=("named",), why="has local SSDs that the catalog does not price"),
        ),
    )

    def __init__(self) -> None:
        self._api = GcpApi()
        self._await = self._api.wait

    def is_set_up(self) -> bool:
        return has_credentials()

    def check(self) -> str:
        try:
            self._api("GET", self._compute)
        except CloudError as error:
            if error.code != DISABLED:
                raise
        return self.account()

    def export_credentials(self) -> Credentials:
        project = self._api.project
        return Credentials(
            words=f"your Google Cloud login for {project}",
            variables={"GOOGLE_APPLICATION_CREDENTIALS": f"{PRIVATE_FOLDER}/gcp.json", "GOOGLE_CLOUD_PROJECT": project},
            files={"gcp.json": (read_file(credentials_file()) or b"").decode()},
            extra="gcp",
        )

    def account(self) -> str:
        return f"project {self._api.project}"

    def caveats(self, offer: Offer, machine: Machine) -> list[str]:
        if offer.is_tpu and (machine.disk or machine.disk_tier):
            return ["`resources.disk` and `disk_tier` have no effect on a TPU, whose disk has 100 GB."]
        return []

    def screen(self, offers: Sequence[Offer], machines: Sequence[Machine]) -> list[Offer]:
        return self._account.screen(offers, machines)

    def diagnose(self) -> "list[Finding]":
        return self._account.diagnose()

    def create(self, rental: Rental, boot: "Boot") -> None:
        self._account.check_timer(self._enable_compute(), tpu=rental.offer.is_tpu)
        if rental.offer.is_tpu:
            self._create_tpu(rental, boot, self._network(rental))
            return
        image, scheduling = self._image(rental), self._scheduling(rental)
        network, zone, policies = self._network(rental), self._zone(rental), []
        is_fast = re.match(self.traits.fast_types or "", rental.offer.instance_type or "")
        if rental.offer.nodes > 1 and is_fast and not rental.machine.reservation:  # A reservation has its own place.
            policy = {"name": rental.id, "groupPlacementPolicy": {"collocation": "COLLOCATED"}}
            self._await(self._insert(self._policies(rental), policy))
            policies = [f"{self._policies(rental)}/{rental.id}"]
            scheduling["automaticRestart"] = False
        shared = {"resourcePolicies": policies, "scheduling": scheduling}
        bodies = [self._instance(rental, host, boot, network, image) | shared for host in rental.hosts]
        for operation in [self._insert(f"{zone}/instances", body) for body in bodies]:
            self._await(operation)

    def nodes(self, rental: Rental) -> list[Node]:
        if rental.offer.is_tpu:
            tpu = self._api("GET", self._tpu(rental), absent=True)
            if tpu is None or tpu["state"] in ("DELETING", "PREEMPTED", "TERMINATED"):
                return []
            ends = tpu.get("networkEndpoints") or [{}] * rental.offer.nodes
            state = _STATES.get(tpu["state"], "starting")
            return [
                Node(rank, state, end.get("accessConfig", {}).get("externalIp"), end.get("ipAddress"))
                for rank, end in enumerate(ends)
            ]
        return [
            Node(
                rank_in(one["name"]),
                _STATES.get(one["status"], "starting"),
                card["accessConfigs"][0].get("natIP"),
                card.get("networkIP"),
            )
            for one in self._instances(rental)
            for card in one["networkInterfaces"][:1]
        ]

    def stop(self, rental: Rental) -> None:
        self._call_for_instances(rental, "POST", ":stop" if rental.offer.is_tpu else "/stop?discardLocalSsd=true")

    def start(self, rental: Rental) -> None:
        self._call_for_instances(rental, "POST", ":start" if rental.offer.is_tpu else "/start")

    def delete(self, rental: Rental) -> bool:
        self._call_for_instances(rental, "DELETE", "")
        self._await(self._api("DELETE", f"{self._policies(rental)}/{rental.id}", absent=True))
        self._await(self._api("DELETE", f"{self._compute}/global/firewalls/{rental.id}", absent=True))
        return True

    def survey(self, owner: str) -> list[Stray]:
        found, unread = set(), dict[str, object]()
        own = f"?filter=labels.farcast-owner%3D{owner}"
        for kind in ("instances", "disks"):
            for page in self._api.pages(f"{self._compute}/aggregated/{kind}{own}"):
                unread |= {scope.rpartition("/")[2]: "Google cannot reach it" for scope in page.get("unreachables", ())}
                for scope, listed in page.get("items", {}).items():
                    for one in listed.get(kind, ()):
                        if kind == "instances":
                            found.add(_stray(one["labels"]["farcast-rental"], scope, "machines"))
                        elif "farcast-disk" in one["labels"]:
                            found.add(_stray(one["name"], scope, "disk"))
        try:
            for page in self._api.pages(f"{self._tpus}/-/nodes?pageSize=100"):
                unread |= {zone.rpartition("/")[2]: "Google cannot reach it" for zone in page.get("unreachable", ())}
                for tpu in page.get("nodes", ()):
                    *_, zone, _, name = tpu["name"].split("/")
                    if tpu.get("labels", {}).get("farcast-owner") == owner and rental_in(name, owner):
                        found.add(_stray(name, zone, "tpu"))
        except CloudError as error:
            unread["TPUs"] = error
        if unread:
            raise PartlySurveyed(list(found), unread)
        return list(found)

    def provide_disk(self, rental: Rental) -> tuple[str, bool]:
        self._enable_compute()
        name, disks = str(rental.disk_name), f"{self._zone(rental)}/disks"
        if self._api("GET", f"{disks}/{name}", absent=True):
            return name, False
        labels = rental.labels | {"farcast-owner": rental.owner, "farcast-disk": name}
        body = {"name": name, "sizeGb": str(rental.persistent_size), "type": _disk_type(rental), "labels": labels}
        self._await(self._insert(disks, body))
        return name, True

    def delete_disk(self, disk: Stray) -> None:
        self._await(self._api("DELETE", f"{self._compute}/zones/{disk.zone}/disks/{disk.id}", absent=True))

    @property
    def _account(self) -> "GcpAccount":
        from farcast.providers.gcp_account import GcpAccount

        return GcpAccount(self._api)

    def _enable_compute(self) -> Any:
        """Enables the Compute Engine API if need be, and returns the project."""
        return self._api.enabling("compute", lambda: self._api("GET", self._compute))

    def _image(self, rental: Rental) -> Any:
        path = (rental.image or (_ARM_IMAGE if rental.offer.arch == "arm" else _GPU_IMAGE)).rpartition("compute/v1/")[2]
        base = self._api.root("compute") if path.startswith("projects/") else self._compute
        if found := self._api("GET", f"{base}/{path}", absent=True):
            return found
        raise CloudError(f"there is no image {path}. Write it as projects/PROJECT/global/images/NAME", "region")

    def _scheduling(self, rental: Rental) -> dict[str, Any]:
        """An instance's `scheduling`. A spot machine gets no expiry, which could only delete it with its outputs."""
        offer, kind = rental.offer, rental.offer.instance_type or ""
        found: dict[str, Any] = {"onHostMaintenance": "TERMINATE"} if offer.gpu or offer.spot else {}
        if offer.spot:
            return found | _SPOT
        if self._is_reservation_bound(rental):
            found |= {"provisioningModel": "RESERVATION_BOUND", "instanceTerminationAction": "STOP"}
        elif rental.lifetime and rental.lifetime <= _LONGEST_RUN:
            found |= {"maxRunDuration": {"seconds": f"{rental.lifetime:.0f}"}, "instanceTerminationAction": "STOP"}
        if "instanceTerminationAction" in found and re.fullmatch(_LOCAL_SSDS, kind):
            found["onInstanceStopAction"] = {"discardLocalSsd": True}
        return found

    def _is_reservation_bound(self, rental: Rental) -> bool:
        """Whether the reservation is a dense one, which takes only `RESERVATION_BOUND` machines."""
        if not (name := rental.machine.reservation):
            return False
        if "/" in name:  # It is another project's, which this account need not be able to read.
            return bool(re.fullmatch(_RESERVED_ONLY, rental.offer.instance_type or ""))
        if found := self._api("GET", f"{self._zone(rental)}/reservations/{name}", absent=True):
            return bool(found.get("deploymentType") == "DENSE")
        raise CloudError(f"there is no reservation `{name}` in this zone", "zone", obstacle="not allowed")

    def _instance(self, rental: Rental, host: str, boot: "Boot", network: str, image: Any) -> dict[str, Any]:
        from farcast.providers.boot import POWER_OFF

        offer, zone = rental.offer, f"zones/{rental.offer.zone}"
        delete = {"method": "DELETE", "url": f"{self._zone(rental)}/instances/{host}", "token_from": _TOKEN}
        devices = ("/dev/disk/by-id/google-persistent",) if rental.disk else ()
        root = {
            "sourceImage": image["selfLink"],
            "diskSizeGb": str(max(rental.disk_size, int(image["diskSizeGb"]))),
            "diskType": _disk_type(rental),
            "labels": rental.tags,
        }
        script = boot.script(stop=POWER_OFF, delete=delete, devices=devices)
        card = {"network": network, "nicType": "GVNIC", "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}
        body: dict[str, Any] = {
            "name": host,
            "machineType": f"{zone}/machineTypes/{offer.instance_type}",
            "labels": rental.tags,
            "tags": {"items": [rental.network or rental.id]},
            "disks": [{"boot": True, "autoDelete": True, "initializeParams": root}],
            "networkInterfaces": [card],
            "metadata": {"items": [{"key": key, "value": text} for key, text in _metadata(boot, script).items()]},
            "serviceAccounts": [{"email": "default", "scopes": ["https://www.googleapis.com/auth/compute"]}],
        }
        if offer.gpu and (offer.instance_type or "").startswith("n1-"):
            kind = f"{zone}/acceleratorTypes/nvidia-tesla-{offer.gpu.lower()}"
            body["guestAccelerators"] = [{"acceleratorType": kind, "acceleratorCount": offer.gpus_per_node}]
        if rental.disk:
            body["disks"].append({"source": f"{zone}/disks/{rental.disk}", "deviceName": "persistent"})
        if reservation := rental.machine.reservation:
            body["reservationAffinity"] = {
                "consumeReservationType": "SPECIFIC_RESERVATION",
                "key": "compute.googleapis.com/reservation-name",
                "values": [reservation],
            }
        return body

    def _create_tpu(self, rental: Rental, boot: "Boot", network: str) -> None:
        kind, url = (rental.offer.gpu or "").removeprefix("tpu-"), self._tpu(rental)
        stop = {"method": "POST", "url": f"{url}:stop", "body": "{}", "token_from": _TOKEN}
        own = {"url": url, "token_from": _TOKEN}
        peers = own if rental.offer.nodes > 1 else None
        script = boot.script(stop=stop, delete=own | {"method": "DELETE"}, peers=peers)
        runtime = rental.machine.tpu_runtime or _TPU_RUNTIMES.get(kind.partition("-")[0], "tpu-ubuntu2204-base")
        name = network.rpartition("/")[2]  # Its subnetworks have the same one. Unnamed, a TPU looks for `default`.
        body = {
            "acceleratorType": kind,
            "runtimeVersion": runtime,
            "labels": rental.tags,
            "tags": [rental.network or rental.id],
            "metadata": _metadata(boot, script),
            "networkConfig": {"network": name, "subnetwork": name, "enableExternalIps": True},
            "schedulingConfig": {"spot": rental.offer.spot, "reserved": bool(rental.machine.reservation)},
        }
        nodes = f"{self._tpus}/{rental.offer.zone}/nodes?nodeId={rental.id}"
        self._await(self._api.enabling("tpu", lambda: self._api("POST", nodes, body, once=True)), "tpu")

    def _network(self, rental: Rental) -> str:
        """Finds or makes the owner's network. In the project's default one, every machine can reach every other."""
        name, base = f"fc-{rental.owner}", f"{self._compute}/global"
        network = f"global/networks/{name}"
        if not self._api("GET", f"{base}/firewalls/{name}-ssh", absent=True):
            self._await(self._insert(f"{base}/networks", {"name": name, "autoCreateSubnetworks": True}))
            until(lambda: self._api("GET", f"{base}/networks/{name}").get("subnetworks"), "the network")
            ssh = {"allowed": [{"IPProtocol": "tcp", "ports": ["22"]}], "sourceRanges": ["0.0.0.0/0"]}
            self._await(self._insert(f"{base}/firewalls", {"name": f"{name}-ssh", "network": network, **ssh}))
        if rental.network == rental.id:
            own = {"allowed": [{"IPProtocol": "all"}], "sourceTags": [rental.id], "targetTags": [rental.id]}
            self._await(self._insert(f"{base}/firewalls", {"name": rental.id, "network": network, **own}))
        return network

    def _insert(self, url: str, body: dict[str, Any]) -> Any:
        """Creates a resource, and returns the operation. Returns None if one of this name exists."""
        try:
            return self._api("POST", url, body)
        except CloudError as error:
            if error.code != "409":
                raise
            return None

    def _call_for_instances(self, rental: Rental, method: str, suffix: str) -> None:
        if rental.offer.is_tpu:
            self._await(self._api(method, self._tpu(rental) + suffix, absent=True), "tpu")
            return
        # The list may not show a new machine yet, and the number of nodes of a stray is not known.
        names = sorted({*rental.hosts, *(one["name"] for one in self._instances(rental))})
        urls = [f"{self._zone(rental)}/instances/{name}{suffix}" for name in names]
        for operation in [self._api(method, url, absent=True) for url in urls]:
            self._await(operation)

    def _instances(self, rental: Rental) -> list[Any]:
        url = f"{self._zone(rental)}/instances?filter=labels.farcast-rental%3D{rental.id}"
        return [one for page in self._api.pages(url) for one in page.get("items", ())]

    def _zone(self, rental: Rental) -> str:
        return f"{self._compute}/zones/{rental.offer.zone}"

    def _policies(self, rental: Rental) -> str:
        return f"{self._compute}/regions/{rental.offer.region}/resourcePolicies"

    def _tpu(self, rental: Rental) -> str:
        return f"{self._tpus}/{rental.offer.zone}/nodes/{rental.id}"

    @property
    def _compute(self) -> str:
        return self._api.url("compute")

    @property
    def _tpus(self) -> str:
        return f"{self._api.url('tpu')}/locations"


def _metadata(boot: "Boot", script: str) -> dict[str, str]:
    return {"startup-script": script, "ssh-keys": f"{boot.user}:{boot.user_key}", "enable-oslogin": "FALSE"}


def _disk_type(rental: Rental) -> str:
    series = rental.offer.instance_type or ""
    kind = {"low": "pd-standard", "medium": "pd-balanced"}.get(rental.tier, "pd-ssd")
    if re.match(r"[acgmn]4|a3-ultra", series):
        kind = "hyperdisk-balanced"
    elif kind == "pd-standard" and re.match(r"g2|a3|c3|h3|m3", series):
        kind = "pd-balanced"
    return f"zones/{rental.offer.zone}/diskTypes/{kind}"


def _stray(name: str, scope: str, kind: Any) -> Stray:
    zone = scope.rpartition("/")[2]
    return Stray(cloud="gcp", id=name, region=zone.rpartition("-")[0], zone=zone, kind=kind)
