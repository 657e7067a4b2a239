"""Lambda Cloud. A machine there bills until it is terminated through the API, so its timer is given the API key."""

import threading
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from farcast.model.clouds import LabelRule, Offer, Rental, Stray, Traits
from farcast.model.mandate import Credentials
from farcast.model.resources import Machine
from farcast.providers.base import CloudError, Node, Provider, rank_in, rental_in
from farcast.providers.limits import Pace, Shared
from farcast.providers.quotas import STOCK_AGE, sold_out, sold_out_error
from farcast.providers.rest import Api, api_key, endpoint, key_name

if TYPE_CHECKING:
    from farcast.providers.boot import Boot

_GONE = ("terminating", "terminated", "preempted")
_MOUNT = "/lambda/nfs/persistent"
"""The API mounts only under /home, /lambda/nfs and /data."""


class Lambda(Provider):
    name = "lambda"
    login = "ubuntu"
    remedy = "Make a key at cloud.lambda.ai/api-keys, and export it as LAMBDA_API_KEY."
    honours = frozenset({"labels"})
    traits = Traits(
        stops=False,
        spot=False,
        persistent_disk_price=0.2,
        boot_timeout=2400,
        labels=LabelRule(
            r"[a-z][a-z0-9:-]{1,54}",
            r".{0,128}",
            "A key has 2 to 55 small letters, digits, hyphens and colons, and a value up to 128 characters",
        ),
        caveats=("a machine at lambda holds your API key, readable by root, to end its own billing.",),
    )

    def __init__(self) -> None:
        self._url = endpoint(self.name, "https://cloud.lambda.ai") + "/api/v1"
        self._api = Api(self.name, _key, _refusal, Pace(self.name, 1))
        self._launches = Pace(self.name, 12)
        self._listed = Shared(lambda: self._list("instances"))
        self._quoted = Shared(self._stock)
        self._keys: set[str] = set()
        self._adding_key = threading.Lock()
        self._unlisted: dict[str, str] = {}
        """The rental of each machine that this process has launched and no list has shown yet."""

    def is_set_up(self) -> bool:
        return bool(_key())

    def check(self) -> str:
        self._list("instances")
        return "its API key is accepted"

    def export_credentials(self) -> Credentials:
        return Credentials(words="your Lambda API key", variables={"LAMBDA_API_KEY": _key()}, extra="lambda")

    def account(self) -> str:
        return key_name(_key())

    def screen(self, offers: Sequence[Offer], machines: Sequence[Machine]) -> list[Offer]:
        stock = self._stock()
        return [_with_stock(offer, stock) for offer in offers]

    def quote(self, offer: Offer) -> float:
        if (found := _with_stock(offer, self._quoted(STOCK_AGE))).obstacle:
            raise sold_out_error()
        return found.price_per_hour

    def create(self, rental: Rental, boot: "Boot") -> None:
        key = f"fc-{rental.owner}-{zlib.crc32(boot.user_key.encode()):08x}-key"
        self._add_key(key, boot.user_key)
        for host in rental.hosts:
            terminate = {
                "method": "POST",
                "url": f"{self._url}/instance-operations/terminate",
                "token": _key(),
                "find": {"url": f"{self._url}/instances", "name": host, "as": "instance_ids"},
            }
            body: dict[str, Any] = {
                "name": host,
                "region_name": rental.offer.region,
                "instance_type_name": rental.offer.instance_type,
                "ssh_key_names": [key],
                "user_data": boot.script(stop=None, delete=terminate, mounted=_MOUNT if rental.disk else None),
                "tags": [{"key": name, "value": value} for name, value in rental.tags.items()],
            }
            if rental.image:
                body["image"] = {"id": rental.image}
            if rental.disk:
                body["file_system_mounts"] = [{"file_system_id": rental.disk, "mount_point": _MOUNT}]
            made = self._api("POST", f"{self._url}/instance-operations/launch", body, once=True, pace=self._launches)
            self._unlisted |= dict.fromkeys(made["data"]["instance_ids"], rental.id)

    def nodes(self, rental: Rental) -> list[Node]:
        return [
            Node(
                rank_in(one["name"]),
                "starting" if one["status"] == "booting" else "running",
                one.get("ip"),
                one.get("private_ip"),
            )
            for one in self._instances(rental.owner).get(rental.id, ())
        ]

    def delete(self, rental: Rental) -> bool:
        url = f"{self._url}/instance-operations/terminate"
        if ids := [one["id"] for one in self._instances(rental.owner).get(rental.id, ())]:
            self._api("POST", url, {"instance_ids": ids})
        for instance, whose in self._unlisted.copy().items():
            if whose == rental.id:
                self._api("POST", url, {"instance_ids": [instance]}, absent=True)
                self._unlisted.pop(instance, None)
        return True

    def survey(self, owner: str) -> list[Stray]:
        return [
            Stray(cloud=self.name, id=rental, region=found[0]["region"]["name"])
            for rental, found in self._instances(owner).items()
        ] + [
            Stray(cloud=self.name, id=disk["id"], region=disk["region"]["name"], kind="disk")
            for disk in self._list("file-systems")
            if disk["name"].startswith(f"fc-{owner}-disk-")
        ]

    def provide_disk(self, rental: Rental) -> tuple[str, bool]:
        for disk in self._list("file-systems"):
            if (disk["name"], disk["region"]["name"]) == (rental.disk_name, rental.offer.region):
                return disk["id"], False
        body = {"name": rental.disk_name, "region": rental.offer.region}
        return self._api("POST", f"{self._url}/filesystems", body, once=True)["data"]["id"], True

    def delete_disk(self, disk: Stray) -> None:
        self._api("DELETE", f"{self._url}/filesystems/{disk.id}", absent=True)

    def _stock(self) -> dict[str, Any]:
        return dict(self._api("GET", f"{self._url}/instance-types")["data"])

    def _add_key(self, name: str, public_key: str) -> None:
        def is_there() -> bool:
            return name in [known["name"] for known in self._list("ssh-keys")]

        with self._adding_key:
            if name not in self._keys and not is_there():
                try:
                    self._api("POST", f"{self._url}/ssh-keys", {"name": name, "public_key": public_key}, once=True)
                except CloudError:
                    if not is_there():  # Another command may have added it meanwhile.
                        raise
            self._keys.add(name)

    def _instances(self, owner: str) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for one in self._listed():
            self._unlisted.pop(one["id"], None)
            if one["status"] not in _GONE and (rental := rental_in(one.get("name") or "", owner)):
                found.setdefault(rental, []).append(one)
        return found

    def _list(self, kind: str) -> list[Any]:
        return list(self._api("GET", f"{self._url}/{kind}")["data"])


def _key() -> str:
    return api_key("LAMBDA_API_KEY", "~/.lambda_cloud/lambda_keys", r"api_key\s*=\s*([!-~]+)")


def _with_stock(offer: Offer, stock: dict[str, Any]) -> Offer:
    """Returns the offer with today's price, and marked if it is sold out."""
    if kind := stock.get(offer.instance_type or ""):
        price = kind["instance_type"]["price_cents_per_hour"] * offer.nodes / 100
        offer = replace(offer, price_per_hour=price)
        if offer.region in [region["name"] for region in kind["regions_with_capacity_available"]]:
            return offer
    return sold_out(offer)


def _refusal(status: int, data: Any) -> CloudError:
    error = data.get("error") or {}
    code = error.get("code", "")
    message = " ".join(filter(None, [f"{code or status}:", error.get("message"), error.get("suggestion")]))
    if code == "global/quota-exceeded":
        return CloudError(message, "cloud", code, "no quota")
    if code.endswith("insufficient-capacity"):
        return CloudError(message, "zone", code, "no stock")
    if status in (401, 403):
        return CloudError(message, "cloud", code, "not allowed" if status == 403 else None)
    return CloudError(message, "quota", code)
