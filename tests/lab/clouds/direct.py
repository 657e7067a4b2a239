"""A provider in this process, against a stand-in whose machines never boot. It shows what the vendor is sent."""

import os
import sys

from msgspec.structs import replace

from farcast import plugins
from farcast.model.clouds import Offer, Rental
from farcast.model.resources import Machine
from farcast.providers.boot import Boot
from lab.clouds.base import Hollow

OWNER = "0123456789"
_OFFERS = {
    "aws": {"region": "us-east-1", "zone": "use1-az1", "instance_type": "m5.large"},
    "azure": {"region": "eastus", "instance_type": "Standard_D2as_v5"},
    "gcp": {"region": "us-central1", "zone": "us-central1-a", "instance_type": "n2-standard-2"},
    "lambda": {"region": "us-east-1", "instance_type": "cpu_4x_general"},
    "runpod": {"region": "US", "zone": "US-KS-2", "instance_type": "1x_A100-80GB_SECURE"}
    | {"gpu": "A100-80GB", "gpus_per_node": 1},
}


class Direct:
    """The stand-in's variables must be in the environment."""

    def __init__(self, cloud):
        cloud.machine_type = Hollow
        if boto3 := sys.modules.get("boto3"):
            boto3.DEFAULT_SESSION = None  # It keeps the credentials that it found first.
        self.cloud, self.provider = cloud, plugins.load("farcast.providers", cloud.name)()

    def offer(self, **changes):
        return Offer(target=self.cloud.name, **{"price_per_hour": 0.1, "cpus": 2} | _OFFERS[self.cloud.name] | changes)

    def rent(self, offer=None, machine=None, **settings):
        name = f"fc-{OWNER}-{os.urandom(4).hex()}"
        rental = Rental(
            id=name,
            owner=OWNER,
            cluster="dev",
            offer=offer or self.offer(),
            machine=Machine(**machine or {}),
            **settings,
        )
        if rental.machine.persistent_disk:
            rental = replace(rental, disk_name=f"fc-{OWNER}-disk-0")
            rental = replace(rental, disk=self.provider.provide_disk(rental)[0])
        keys = {"user_key": "ssh-ed25519 user", "host_key": "k" * 400, "host_public": "ssh-ed25519 host"}
        self.provider.create(rental, Boot(rental=rental, user=self.provider.login, can_stop=True, **keys))
        return rental

    def sent(self, *arguments, **settings):
        """Rents, and returns the request that made the last machine."""
        self.rent(*arguments, **settings)
        return self.cloud.existing()[-1].details

    def screened(self, offer, **machine):
        return self.provider.screen([offer], [Machine(**machine)])[0]
