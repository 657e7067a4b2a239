"""Azure, over Resource Manager's REST API with azure-identity's credentials. A rental is one resource group.

A machine that has switched itself off still bills. It deallocates or deletes itself through the API, with an identity
that has rights in its own group only.
"""

import base64
import functools
import math
import os
import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from farcast.model.clouds import LabelRule, Offer, Rental, Restriction, Stray, Traits
from farcast.model.errors import InputError
from farcast.model.mandate import Credentials
from farcast.model.resources import Machine
from farcast.providers.azure_api import (
    AUTHORIZATION,
    COMPUTE,
    DISKS,
    GROUPS,
    IDENTITIES,
    NETWORK,
    SCHEDULES,
    SUBSCRIPTIONS,
    AzureApi,
    refusal,
    subscription,
)
from farcast.providers.base import CloudError, Node, Provider, State, rank_in, until

if TYPE_CHECKING:
    from farcast.model.status import Finding
    from farcast.providers.boot import Boot

_FAST_TYPES = r"Standard_ND\d+[a-z]*r"
_LEAST_DISK = 64
_BOOT_EXPIRY = 3600
"""Seconds until the auto-shutdown. Azure puts off until the next day one that is due within half an hour."""
_CONTRIBUTOR = "b24988ac-6180-42a0-ab88-20f7382dd24c"
_IMAGE = "microsoft-dsvm:ubuntu-hpc:2204:latest"
_V100_IMAGE = "microsoft-dsvm:ubuntu-hpc:2204-v100:latest"
"""The default image's driver does not support the V100."""
_TIERS = {"low": "Standard_LRS", "medium": "StandardSSD_LRS", "high": "Premium_LRS", "best": "Premium_LRS"}
_STATES: dict[str, State] = {
    "PowerState/running": "running",
    "PowerState/deallocating": "stopping",
    "PowerState/stopping": "stopping",
    "PowerState/deallocated": "stopped",
    "PowerState/stopped": "stopped",
}
_TOKEN = {
    "url": "{}/metadata/identity/oauth2/token?api-version=2018-02-01&resource=https://management.azure.com/",
    "variable": "AZURE_POD_IDENTITY_AUTHORITY_HOST",
    "default": "http://169.254.169.254",
    "headers": {"Metadata": "true"},
}


class Azure(Provider):
    name = "azure"
    login = "farcast"
    remedy = (
        "Run `az login`, or export AZURE_SUBSCRIPTION_ID, AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
    )
    honours = frozenset({"labels", "resources.disk_tier"})
    traits = Traits(
        stops_spot=True,
        disk_prices={"low": 0.045, "medium": 0.075, "high": 0.15, "best": 0.15},
        least_disk=_LEAST_DISK,
        disk_sizes_double=True,
        address_price=0.005,
        keeps_address=True,
        fast_types=_FAST_TYPES,
        labels=LabelRule(
            r"[^<>%&\\?/]{1,512}", r".{0,256}", "A key has none of `<>%&\\?/`, and a value up to 256 characters"
        ),
        restrictions=(
            Restriction(
                types=f"{_FAST_TYPES}.*",
                unless=("on demand", "one node"),
                why="joins several nodes only in an availability set, which takes no spot machines",
            ),
        ),
    )

    def __init__(self) -> None:
        self._api = AzureApi()
        self._schedules: set[str] = set()

    def is_set_up(self) -> bool:
        return bool(subscription())

    def check(self) -> str:
        found = self._api("GET", f"/subscriptions/{subscription()}{SUBSCRIPTIONS}")
        return f"subscription {found['displayName']}"

    def export_credentials(self) -> Credentials:
        names = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET")
        if not all(map(os.environ.get, names)):
            raise InputError(
                "a login by `az login` works only on this machine. For a controller elsewhere, make a service "
                f"principal with `az ad sp create-for-rbac`, and export {', '.join(names)}."
            )
        variables = {name: os.environ[name] for name in (*names, "AZURE_AUTHORITY_HOST") if name in os.environ}
        words = f"the Azure service principal {variables['AZURE_CLIENT_ID']}"
        return Credentials(words=words, variables=variables | {"AZURE_SUBSCRIPTION_ID": subscription()}, extra="azure")

    def account(self) -> str:
        return f"subscription {subscription()}"

    def screen(self, offers: Sequence[Offer], machines: Sequence[Machine]) -> list[Offer]:
        from farcast.providers.azure_account import AzureAccount

        return AzureAccount(self._api).screen(offers)

    def diagnose(self) -> "list[Finding]":
        from farcast.providers.azure_account import AzureAccount

        return AzureAccount(self._api).diagnose()

    def create(self, rental: Rental, boot: "Boot") -> None:
        import uuid

        group, place = _group(rental.id), {"location": rental.offer.region, "tags": rental.tags}
        self._api.put(group + GROUPS, place)
        identity = f"{group}/providers/Microsoft.ManagedIdentity/userAssignedIdentities/timer"
        role = {
            "principalId": self._api.put(f"{identity}{IDENTITIES}", place)["properties"]["principalId"],
            "principalType": "ServicePrincipal",
            "roleDefinitionId": f"/subscriptions/{subscription()}/providers/Microsoft.Authorization"
            f"/roleDefinitions/{_CONTRIBUTOR}",
        }
        assignment = (
            f"{group}/providers/Microsoft.Authorization/roleAssignments/{uuid.uuid5(uuid.NAMESPACE_URL, group)}"
        )
        self._api.put(f"{assignment}{AUTHORIZATION}", {"properties": role})
        network = f"{_group(rental.joins or rental.id)}/providers/Microsoft.Network/virtualNetworks/nodes"
        if not rental.joins:
            self._make_network(network, group, place)
        together = {}
        if rental.offer.nodes > 1 and re.match(self.traits.fast_types or "", rental.offer.instance_type or ""):
            # InfiniBand joins only the machines of one availability set.
            name = f"{group}/providers/Microsoft.Compute/availabilitySets/nodes"
            domains = {"platformFaultDomainCount": 1, "platformUpdateDomainCount": 1}
            self._api.put(name + COMPUTE, place | {"sku": {"name": "Aligned"}, "properties": domains})
            together = {"availabilitySet": {"id": name}}
        for host in rental.hosts:
            body = place | {
                "identity": {"type": "UserAssigned", "userAssignedIdentities": {identity: {}}},
                "properties": self._machine(rental, host, boot, f"{network}/subnets/nodes") | together,
            }
            self._api("PUT", f"{_machines(rental)}/{host}{COMPUTE}", body)
            self._set_boot_expiry(rental, host)
        for host in rental.hosts:
            until(functools.partial(self._is_provisioned, rental, host), "the machines to be allocated")

    def lift_boot_expiry(self, rental: Rental) -> None:
        for host in rental.hosts:
            if (schedule := _schedule(rental, host)) in self._schedules:
                self._api("DELETE", schedule, absent=True)
                self._schedules.remove(schedule)

    def nodes(self, rental: Rental) -> list[Node]:
        found, network = [], f"{_group(rental.id)}/providers/Microsoft.Network"
        for name in self._names(rental):
            codes = [status["code"] for status in self._statuses(rental, name)]
            if codes and "ProvisioningState/deleting" not in codes:
                state: State = next((_STATES[code] for code in codes if code in _STATES), "starting")
                found.append(Node(rank_in(name), state))
        if not any(node.state == "running" for node in found):
            return found
        public = self._api.all(f"{network}/publicIPAddresses{NETWORK}")
        addresses = {one["id"].lower(): one["properties"].get("ipAddress") for one in public}
        cards = {}
        for card in self._api.all(f"{network}/networkInterfaces{NETWORK}"):
            if machine := card["properties"].get("virtualMachine"):
                own = card["properties"]["ipConfigurations"][0]["properties"]
                outside = addresses.get(own.get("publicIPAddress", {}).get("id", "").lower())
                cards[rank_in(machine["id"])] = outside, own.get("privateIPAddress")
        return [Node(node.rank, node.state, *cards.get(node.rank, (None, None))) for node in found]

    def stop(self, rental: Rental) -> None:
        for name in self._names(rental):
            self._api("POST", f"{_machines(rental)}/{name}/deallocate{COMPUTE}")

    def start(self, rental: Rental) -> None:
        for name in self._names(rental):
            self._api("POST", f"{_machines(rental)}/{name}/start{COMPUTE}")

    def delete(self, rental: Rental) -> bool:
        url = _group(rental.id) + GROUPS
        return self._api("DELETE", url, absent=True) is None or self._api("GET", url, absent=True) is None

    def survey(self, owner: str) -> list[Stray]:
        own = f"&$filter=tagName eq 'farcast-owner' and tagValue eq '{owner}'"
        return [
            Stray(
                cloud=self.name,
                id=group["name"],
                region=group["location"],
                kind="disk" if "farcast-disk" in group["tags"] else "machines",
            )
            for group in self._api.all(f"/subscriptions/{subscription()}/resourcegroups{GROUPS}{own}")
        ]

    def provide_disk(self, rental: Rental) -> tuple[str, bool]:
        """The disk gets a resource group of its own, whose name serves as the disk's id."""
        name = f"{rental.disk_name}-{rental.offer.region}"
        if self._api("GET", f"{_disk(name)}{DISKS}", absent=True):
            return name, False
        tags = rental.labels | {"farcast-owner": rental.owner, "farcast-disk": name}
        place = {"location": rental.offer.region, "tags": tags}
        self._api.put(_group(name) + GROUPS, place)
        empty = {"creationData": {"createOption": "Empty"}, "diskSizeGB": rental.persistent_size}
        self._api.put(_disk(name) + DISKS, place | {"sku": {"name": _TIERS[rental.tier]}, "properties": empty})
        return name, True

    def delete_disk(self, disk: Stray) -> None:
        self._api("DELETE", f"{_group(disk.id)}{GROUPS}", absent=True)

    def _set_boot_expiry(self, rental: Rental, host: str) -> None:
        """Schedules Azure's auto-shutdown.

        Some regions and policies do not allow it, and the plan has warned of that.
        """
        shutdown = {
            "status": "Enabled",
            "taskType": "ComputeVmShutdownTask",
            "dailyRecurrence": {"time": time.strftime("%H%M", time.gmtime(time.time() + _BOOT_EXPIRY))},
            "timeZoneId": "UTC",
            "targetResourceId": f"{_machines(rental)}/{host}",
        }
        self._schedules.add(schedule := _schedule(rental, host))
        try:
            self._api("PUT", schedule, {"location": rental.offer.region, "properties": shutdown})
        except CloudError as error:
            if error.is_definite:
                self._schedules.remove(schedule)

    def _make_network(self, network: str, group: str, place: dict[str, Any]) -> None:
        # The default rules let a virtual network's machines reach each other, and nothing else in.
        rules = f"{group}/providers/Microsoft.Network/networkSecurityGroups/ssh"
        ssh = {"priority": 100, "direction": "Inbound", "access": "Allow", "protocol": "Tcp"}
        ssh |= dict.fromkeys(("sourceAddressPrefix", "sourcePortRange", "destinationAddressPrefix"), "*")
        ssh |= {"destinationPortRange": "22"}
        self._api.put(rules + NETWORK, place | {"properties": {"securityRules": [{"name": "ssh", "properties": ssh}]}})
        subnet = {
            "name": "nodes",
            "properties": {"addressPrefix": "10.0.0.0/16", "networkSecurityGroup": {"id": rules}},
        }
        layout = {"addressSpace": {"addressPrefixes": ["10.0.0.0/16"]}, "subnets": [subnet]}
        self._api.put(network + NETWORK, place | {"properties": layout})

    def _machine(self, rental: Rental, host: str, boot: "Boot", subnet: str) -> dict[str, Any]:
        url = f"{self._api.base}{_machines(rental)}/{host}"
        image = rental.image or (_V100_IMAGE if (rental.offer.gpu or "").startswith("V100") else _IMAGE)
        script = boot.script(
            stop={"method": "POST", "url": f"{url}/deallocate{COMPUTE}", "token_from": _TOKEN},
            delete={"method": "DELETE", "url": url + COMPUTE, "token_from": _TOKEN},
            devices=("/dev/disk/azure/scsi1/lun0", "/dev/disk/azure/data/by-lun/0") if rental.disk else (),
        )
        parts = dict(zip(("publisher", "offer", "sku", "version"), image.split(":"), strict=False))
        public = {"name": host, "sku": {"name": "Standard"}}
        public_settings = {"deleteOption": "Delete", "publicIPAllocationMethod": "Static"}
        address = {"subnet": {"id": subnet}, "publicIPAddressConfiguration": public | {"properties": public_settings}}
        card = {"primary": True, "deleteOption": "Delete", "ipConfigurations": [{"name": host, "properties": address}]}
        key = {"path": f"/home/{boot.user}/.ssh/authorized_keys", "keyData": boot.user_key}
        data = {"lun": 0, "createOption": "Attach", "deleteOption": "Detach"}
        ceiling = {"maxPrice": math.ceil(rental.most_per_node * 1e5) / 1e5}  # It takes five decimals.
        spot = {"priority": "Spot", "evictionPolicy": "Delete", "billingProfile": ceiling}
        return {
            "hardwareProfile": {"vmSize": rental.offer.instance_type},
            "storageProfile": {
                "imageReference": {"id": image} if image.startswith("/") else parts,
                "osDisk": {
                    "createOption": "FromImage",
                    "deleteOption": "Delete",
                    "diskSizeGB": max(_LEAST_DISK, rental.disk_size),
                    "managedDisk": {"storageAccountType": _TIERS[rental.tier]},
                },
                "dataDisks": [data | {"managedDisk": {"id": _disk(rental.disk)}}] if rental.disk else [],
            },
            "osProfile": {
                "computerName": host,
                "adminUsername": boot.user,
                "customData": base64.b64encode(script.encode()).decode(),
                "linuxConfiguration": {"disablePasswordAuthentication": True, "ssh": {"publicKeys": [key]}},
            },
            "networkProfile": {
                "networkApiVersion": "2020-11-01",
                "networkInterfaceConfigurations": [{"name": host, "properties": card}],
            },
            **(spot if rental.offer.spot else {}),
        }

    def _is_provisioned(self, rental: Rental, host: str) -> bool:
        statuses = self._statuses(rental, host)
        for status in statuses:
            if (code := status["code"]).startswith("ProvisioningState/failed"):
                raise refusal(0, {"error": {"code": code.rpartition("/")[2], "message": status.get("message")}})
        return any(status["code"] == "ProvisioningState/succeeded" for status in statuses)

    def _statuses(self, rental: Rental, name: str) -> list[Any]:
        view = self._api("GET", f"{_machines(rental)}/{name}/instanceView{COMPUTE}", absent=True)
        return list((view or {}).get("statuses", ()))

    def _names(self, rental: Rental) -> list[str]:
        return [machine["name"] for machine in self._api.all(_machines(rental) + COMPUTE)]


def _group(name: str) -> str:
    return f"/subscriptions/{subscription()}/resourceGroups/{name}"


def _machines(rental: Rental) -> str:
    return f"{_group(rental.id)}/providers/Microsoft.Compute/virtualMachines"


def _schedule(rental: Rental, host: str) -> str:
    return f"{_group(rental.id)}/providers/Microsoft.DevTestLab/schedules/shutdown-computevm-{host}{SCHEDULES}"


def _disk(name: str) -> str:
    return f"{_group(name)}/providers/Microsoft.Compute/disks/persistent"
