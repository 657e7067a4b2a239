"""A provider written for release 0.1.0. Never update it: it stands for the plugins that users have.

Its cloud speaks the API of the lab's stand-in for Lambda.
"""

import os

from farcast.model.clouds import Offer, Rental, Stray, Traits
from farcast.providers.base import CloudError, Node, Provider, rank_in, rental_in, until
from farcast.providers.boot import POWER_OFF, Boot
from farcast.providers.rest import Api


class TinyCloud(Provider):
    name = "tinycloud"
    login = "ubuntu"
    remedy = "Export TINYCLOUD_URL."
    traits = Traits(stops=False, spot=False)

    def __init__(self) -> None:
        self._api = Api(self.name, lambda: "lambda-key", lambda status, data: CloudError(f"{status}: {data}", "zone"))

    def is_set_up(self) -> bool:
        return "TINYCLOUD_URL" in os.environ

    def check(self) -> str:
        self._call("GET", "instances")
        return "its key is accepted"

    def quote(self, offer: Offer) -> float:
        return 0.07 * offer.nodes

    def create(self, rental: Rental, boot: Boot) -> None:
        self._call("POST", "ssh-keys", {"name": rental.id, "public_key": boot.user_key})
        for host in rental.hosts:
            where = {"name": host, "region_name": rental.offer.region, "ssh_key_names": [rental.id]}
            script = boot.script(stop=None, delete=POWER_OFF)
            self._call("POST", "instance-operations/launch", where | {"user_data": script})
        until(lambda: self.nodes(rental), "the machines")

    def nodes(self, rental: Rental) -> list[Node]:
        return [Node(rank_in(one["name"]), "running", one["ip"], one["private_ip"]) for one in self._machines(rental)]

    def delete(self, rental: Rental) -> bool:
        ids = [one["id"] for one in self._machines(rental)]
        self._call("POST", "instance-operations/terminate", {"instance_ids": ids})
        return True

    def survey(self, owner: str) -> list[Stray]:
        return []

    def provide_disk(self, rental: Rental) -> tuple[str, bool]:
        raise CloudError("tinycloud has no disks", "cloud")

    def delete_disk(self, disk: Stray) -> None:
        raise CloudError("tinycloud has no disks", "cloud")

    def _machines(self, rental: Rental) -> list[dict]:
        return [one for one in self._call("GET", "instances") if rental_in(one["name"], rental.owner) == rental.id]

    def _call(self, method: str, path: str, body: object = None):
        return self._api(method, f"{os.environ['TINYCLOUD_URL']}/api/v1/{path}", body)["data"]
