"""RunPod, through version 2 of its REST API. A machine is a container, which ends itself with its pod's own key."""

import base64
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from farcast.model.clouds import Offer, Rental, Stray, Traits
from farcast.model.mandate import Credentials
from farcast.model.resources import Machine
from farcast.providers.base import CloudError, Node, Provider, ask_each, rental_in, required
from farcast.providers.limits import Pace, Shared
from farcast.providers.quotas import STOCK_AGE, sold_out, sold_out_error
from farcast.providers.rest import Api, api_key, endpoint, key_name

if TYPE_CHECKING:
    from farcast.providers.boot import Boot

_IMAGE, _IMAGES_CUDA = "runpod/pytorch:2.8.0-py3.11-cuda12.8.1-cudnn-devel-ubuntu22.04", "12.8"
_CONTAINER_DISK = 50
_LEAST_VOLUME = 10
_GPU_IDS = {
    "A100-80GB": "NVIDIA A100 80GB PCIe",
    "A100-80GB-SXM": "NVIDIA A100-SXM4-80GB",
    "H100": "NVIDIA H100 PCIe",
    "H100-SXM": "NVIDIA H100 80GB HBM3",
    "H200-SXM": "NVIDIA H200",
}
"""The ids of the GPUs that cannot be found by the names that RunPod displays."""
_START = {
    "entrypoint": ["/bin/sh", "-c"],
    "cmd": ['echo "$FARCAST_BOOT" | base64 -d > /tmp/boot; sh /tmp/boot; rm /tmp/boot; sleep infinity'],
}
"""A start command in this form also replaces the image's entry point."""


class RunPod(Provider):
    name = "runpod"
    login = "root"
    remedy = "Make a key at console.runpod.io/user/settings, and export it as RUNPOD_API_KEY."
    traits = Traits(
        spot=False,
        several_nodes=False,
        containers=False,
        stops_with_disk=False,
        disk_prices=dict.fromkeys(("low", "medium", "high", "best"), 0.1),
        least_disk=_LEAST_VOLUME,
        scratch_disk=_CONTAINER_DISK,
        stopped_disk_price=0.2,
        persistent_disk_price=0.07,
        caveats=("a stopped machine at runpod keeps only its workspaces, and starts only if its GPUs are free.",),
    )

    def __init__(self) -> None:
        self._url = endpoint(self.name, "https://api.runpod.io") + "/v2"
        self._api = Api(self.name, _key, _refusal)
        # Polling may use half of the 60 requests that a minute allows.
        self._listed = Shared(lambda: self._api("GET", f"{self._url}/pods")["pods"], Pace(self.name, 2, burst=5))
        self._stocks: dict[str, Shared[list[Any]]] = {}

    def is_set_up(self) -> bool:
        return bool(_key())

    def check(self) -> str:
        self._listed()
        return "its API key is accepted"

    def export_credentials(self) -> Credentials:
        return Credentials(words="your RunPod API key", variables={"RUNPOD_API_KEY": _key()}, extra="runpod")

    def account(self) -> str:
        return key_name(_key())

    def caveats(self, offer: Offer, machine: Machine) -> list[str]:
        if machine.cpus or machine.memory:
            return ["runpod takes no least number of CPUs or memory. Those shown are usual for the GPU, not promised."]
        return []

    def screen(self, offers: Sequence[Offer], machines: Sequence[Machine]) -> list[Offer]:
        own_image = [bool(machine.image_id or machine.image_ids) for machine in machines]
        queries = [_stock_query(offer, any_cuda=own_image[offer.choice]) for offer in offers]
        stocks = ask_each(self._stock, queries)
        return [_with_stock(offer, required(stocks[query])) for offer, query in zip(offers, queries, strict=True)]

    def quote(self, offer: Offer) -> float:
        if offer.spot:  # A spot rental that an earlier release made may be asking for a replacement.
            raise CloudError("runpod sells no spot machines any more. Run the job without `resources.spot`", "cloud")
        if (found := _with_stock(offer, self._stock(_stock_query(offer, any_cuda=True), STOCK_AGE))).obstacle:
            raise sold_out_error()
        return found.price_per_hour

    def create(self, rental: Rental, boot: "Boot") -> None:
        from farcast.providers.boot import FOLDER, PERSISTENT

        offer = rental.offer
        kind = _gpu_type(offer, self._stock(_stock_query(offer, any_cuda=True), STOCK_AGE))
        if not (kind and (centers := _centers(offer, kind))):
            raise sold_out_error()
        pod = f"{self._url}/pods/$RUNPOD_POD_ID"
        script = boot.script(
            stop=_runpodctl_action("stop", "stop")
            | {"method": "POST", "url": f"{pod}/action", "body": '{"action": "stop"}'},
            delete=_runpodctl_action("delete", "remove") | {"method": "DELETE", "url": pod},
        )
        cuda = {} if rental.image else {"minCudaVersion": _IMAGES_CUDA}
        body: dict[str, Any] = {
            "name": rental.hosts[0],
            "image": rental.image or _IMAGE,
            "cloud": _tier(offer),
            "gpu": {"id": kind["id"], "count": offer.gpus_per_node, **cuda},
            "dataCenterIds": centers,
            "ports": ["22/tcp"],
            "env": {"FARCAST_BOOT": base64.b64encode(script.encode()).decode()},
            "args": json.dumps(_START),
        }
        if rental.disk:  # It takes the place of the pod's own volume.
            body |= {"disk": rental.disk_size, "mounts": {"network": [{"volumeId": rental.disk, "path": PERSISTENT}]}}
        else:
            volume = {"size": max(_LEAST_VOLUME, rental.disk_size), "path": FOLDER}
            body |= {"disk": _CONTAINER_DISK, "mounts": {"persistent": volume}}
        try:
            self._api("POST", f"{self._url}/pods", body, once=True)
        except CloudError as error:
            if error.code == "403":  # It denies one pool of machines.
                raise CloudError(error.detail, "zone", error.code, "not allowed") from None
            if error.code == "400" and re.search("(?i)available|capacity|resources", error.detail):
                raise CloudError(error.detail, "zone", error.code, "no stock") from None
            raise

    def nodes(self, rental: Rental) -> list[Node]:
        return list(map(_node, self._pods(rental)))

    def stop(self, rental: Rental) -> None:
        self._act(rental, "stop")

    def start(self, rental: Rental) -> None:
        self._act(rental, "start")

    def delete(self, rental: Rental) -> bool:
        for pod in self._pods(rental):
            self._api("DELETE", f"{self._url}/pods/{pod['id']}", absent=True)
        return True

    def survey(self, owner: str) -> list[Stray]:
        rentals = {rental_in(pod["name"], owner) for pod in self._pods()}
        return [Stray(cloud=self.name, id=rental) for rental in rentals if rental] + [
            Stray(cloud=self.name, id=disk["id"], zone=disk["dataCenter"], kind="disk")
            for disk in self._volumes()
            if disk["name"].startswith(f"fc-{owner}-disk-")
        ]

    def provide_disk(self, rental: Rental) -> tuple[str, bool]:
        for disk in self._volumes():
            if (disk["name"], disk["dataCenter"]) == (rental.disk_name, rental.offer.zone):
                return disk["id"], False
        size = max(_LEAST_VOLUME, rental.persistent_size)
        body = {"name": rental.disk_name, "size": size, "dataCenter": rental.offer.zone}
        return self._api("POST", f"{self._url}/network-volumes", body, once=True)["id"], True

    def delete_disk(self, disk: Stray) -> None:
        self._api("DELETE", f"{self._url}/network-volumes/{disk.id}", absent=True)

    def _act(self, rental: Rental, action: str) -> None:
        for pod in self._pods(rental):
            if action in pod["actions"]:
                self._api("POST", f"{self._url}/pods/{pod['id']}/action", {"action": action})

    def _pods(self, rental: Rental | None = None) -> list[Any]:
        pods = [pod for pod in self._listed() if pod["status"] != "TERMINATED"]
        return [pod for pod in pods if rental is None or pod["name"] == f"{rental.id}-0"]

    def _volumes(self) -> list[Any]:
        return list(self._api("GET", f"{self._url}/network-volumes")["networkVolumes"])

    def _stock(self, query: str, age: float = 0) -> list[Any]:
        reading = Shared(lambda: list(self._api("GET", f"{self._url}/catalog/gpus?{query}")["gpus"]))
        return self._stocks.setdefault(query, reading)(age)


def _runpodctl_action(verb: str, older_verb: str) -> dict[str, Any]:
    """Ends the pod with the `runpodctl` that RunPod puts into it. Older versions have another word order."""
    commands = [["runpodctl", "pod", verb, "$RUNPOD_POD_ID"], ["runpodctl", older_verb, "pod", "$RUNPOD_POD_ID"]]
    return {"commands": commands, "token": "$RUNPOD_API_KEY"}


def _node(pod: Any) -> Node:
    """A pod in ERROR still has its volume, and can be started again."""
    if pod["status"] in ("EXITED", "ERROR"):
        return Node(0, "stopped")
    if pod["status"] == "RUNNING" and (direct := pod["ssh"]["direct"]):
        return Node(0, "running", direct["host"], "127.0.0.1", direct["port"])
    return Node(0, "starting")


def _tier(offer: Offer) -> str:
    return "COMMUNITY" if (offer.instance_type or "").endswith("COMMUNITY") else "SECURE"


def _stock_query(offer: Offer, *, any_cuda: bool) -> str:
    query = f"include=AVAILABILITY&product=POD&count={offer.gpus_per_node}&cloud={_tier(offer)}"
    return query if any_cuda else f"{query}&minCudaVersion={_IMAGES_CUDA}"


def _with_stock(offer: Offer, stock: list[Any]) -> Offer:
    """Returns the offer with today's price, and marked if it is sold out."""
    if (kind := _gpu_type(offer, stock)) and (price := kind["price"][_tier(offer).lower()]):
        offer = replace(offer, price_per_hour=round(price * offer.gpus_per_node, 6))
        if _centers(offer, kind):
            return offer
    return sold_out(offer)


def _gpu_type(offer: Offer, stock: list[Any]) -> Any:
    if (gpu := offer.gpu or "") in _GPU_IDS:
        return next((kind for kind in stock if kind["id"] == _GPU_IDS[gpu]), None)
    return next((kind for kind in stock if _plain(kind["name"]) == _plain(gpu)), None)


def _centers(offer: Offer, kind: Any) -> list[str]:
    """The offer's data centers that have the GPU in stock. A region is a country, such as the `RO` in `EU-RO-1`."""
    stocked = [center["id"] for center in kind.get("dataCenters", ()) if center["availability"] != "NONE"]
    return [name for name in stocked if (name == offer.zone if offer.zone else offer.region in name.split("-")[:2])]


def _plain(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", name.upper())


def _key() -> str:
    return api_key("RUNPOD_API_KEY", "~/.runpod/config.toml", r"""(?ai)api_?key\s*=\s*["']([\w-]+)""")


def _refusal(status: int, data: Any) -> CloudError:
    details = [data.get("detail") or data.get("error"), *data.get("errors", ())] if isinstance(data, dict) else [data]
    message = f"{status}: {'; '.join(map(str, details))}"
    if status == 402:
        remedy = "Add an hour's credit at console.runpod.io/user/billing"
        return CloudError(f"{message.rstrip('.')}. {remedy}", "cloud", str(status), "not allowed")
    if status == 403:
        return CloudError(message, "cloud", str(status), "not allowed")
    return CloudError(message, "cloud" if status in (401, 422) else "zone", str(status))
