"""Amazon EC2, through boto3, in each region's default VPC.

A machine has no role. It switches itself off, and `guard` chooses whether that stops or terminates it.
"""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from farcast.model.clouds import LabelRule, Offer, Rental, Restriction, Stray, Traits
from farcast.model.errors import FarcastError
from farcast.model.mandate import Credentials
from farcast.model.resources import Machine
from farcast.providers.aws_api import AwsApi, filters
from farcast.providers.base import CloudError, Node, PartlySurveyed, Provider, State, ask_each, sdk, until
from farcast.providers.limits import Pace

if TYPE_CHECKING:
    from farcast.model.status import Finding
    from farcast.providers.aws_account import AwsAccount
    from farcast.providers.boot import Boot

_STATES: dict[str, State] = {"pending": "starting", "running": "running", "stopping": "stopping", "stopped": "stopped"}
_DISKS: dict[str, dict[str, Any]] = {
    "low": {"VolumeType": "gp3"},
    "medium": {"VolumeType": "gp3", "Iops": 3500, "Throughput": 220},
    "high": {"VolumeType": "gp3", "Iops": 7000, "Throughput": 440},
    "best": {"VolumeType": "gp3", "Iops": 16000, "Throughput": 1000},
}
_BURSTABLE = r"t\d.*"
_GPU_IMAGE = "/aws/service/deeplearning/ami/{arch}/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id"
_NEURON_IMAGE = "/aws/service/neuron/dlami/multi-framework/ubuntu-24.04/latest/image_id"
_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED", "AWS_USE_FIPS_ENDPOINT")
_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_CONFIG_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)


class Aws(Provider):
    name = "aws"
    login = "ubuntu"
    remedy = "Run `aws configure` or `aws sso login`, or export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    honours = frozenset({"labels", "resources.disk_tier", "resources.reservation"})
    traits = Traits(
        disk_prices=dict.fromkeys(_DISKS, 0.08),
        disk_fees={"medium": 6.3, "high": 32.6, "best": 100},  # For the operations and throughput beyond gp3's own.
        least_disk=75,
        address_price=0.005,
        labels=LabelRule(
            r"(?!(?i:aws:)).{1,128}", r".{0,256}", "A key has up to 128 characters and no `aws:`, and a value up to 256"
        ),
        restrictions=(
            Restriction(types=_BURSTABLE, unless=("named",), why="is slowed down under a steady load"),
            Restriction(
                gpus=r"K80|M60|V100.*|Inferentia|Radeon.*|Gaudi.*",
                unless=("own image",),
                why="has an accelerator that the default image has no driver for. Name one in `resources.image_id`",
            ),
        ),
        fast_types=r"p[4-6]\w*(-\w+)?\.(24|48)|p3dn|trn\w+\.(32|48)|g(4dn|5|6e?)\.(8|12|16|24|48)x|hpc|c\dg?i?n\.(9|1\d)",
    )

    def __init__(self) -> None:
        self._call = AwsApi()
        self._all = self._call.all
        self._launches = Pace(self.name, 0.5, burst=5)
        self._number = ""

    def is_set_up(self) -> bool:
        files = (os.path.expanduser(f"~/.aws/{name}") for name in ("credentials", "config"))
        return any(map(os.environ.get, _VARIABLES)) or any(map(os.path.exists, files))

    def check(self) -> str:
        return str(self._call("us-east-1", "get_caller_identity", service="sts")["Arn"])

    def export_credentials(self) -> Credentials:
        whose, key = self.check(), sdk("boto3", "aws").Session().get_credentials().get_frozen_credentials()
        variables = {"AWS_ACCESS_KEY_ID": key.access_key, "AWS_SECRET_ACCESS_KEY": key.secret_key}
        variables |= {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
        return Credentials(
            words=f"the AWS key of {whose}",
            warning=key.token and "your AWS login is temporary. Once it expires, the controller rents nothing more.",
            variables=variables | ({"AWS_SESSION_TOKEN": key.token} if key.token else {}),
            extra="aws",
        )

    def account(self) -> str:
        self._number = self._number or self._call("us-east-1", "get_caller_identity", service="sts")["Account"]
        return f"account {self._number}"

    def screen(self, offers: Sequence[Offer], machines: Sequence[Machine]) -> list[Offer]:
        return self._account.screen(offers, machines)

    def diagnose(self) -> "list[Finding]":
        return self._account.diagnose()

    def create(self, rental: Rental, boot: "Boot") -> None:
        from farcast.providers.boot import POWER_OFF

        offer, region = rental.offer, rental.offer.region
        subnet, image, extra = self._subnet(rental), self._image(rental), self._market(rental)
        groups = [self._security_group(rental, f"fc-{rental.owner}-ssh", subnet["VpcId"], own=False)]
        interface = {"DeviceIndex": 0, "SubnetId": subnet["SubnetId"], "AssociatePublicIpAddress": True}
        if rental.network:
            groups.append(self._security_group(rental, rental.network, subnet["VpcId"], own=True))
        if offer.nodes > 1:
            kind = self._call(region, "describe_instance_types", InstanceTypes=[offer.instance_type])["InstanceTypes"]
            if kind and kind[0].get("NetworkInfo", {}).get("EfaSupported"):
                interface["InterfaceType"] = "efa"
                if not rental.machine.reservation:
                    tags = _tag_specifications(rental.tags, "placement-group")
                    self._call(region, "create_placement_group", GroupName=rental.id, Strategy="cluster", **tags)
                    extra["Placement"] = {"GroupName": rental.id}
        if re.fullmatch(_BURSTABLE, offer.instance_type or ""):  # By default, a steady load would cost extra.
            extra["CreditSpecification"] = {"CpuCredits": "standard"}
        root: Any = next((m for m in image["BlockDeviceMappings"] if m["DeviceName"] == image["RootDeviceName"]), {})
        size = max(rental.disk_size, root.get("Ebs", {}).get("VolumeSize", 0))
        disk = {"VolumeSize": size, "DeleteOnTermination": True, "Encrypted": True, **_DISKS[rental.tier]}
        nvme = f"/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{(rental.disk or '').replace('-', '')}"
        devices = (nvme, "/dev/xvdf") if rental.disk else ()
        self._launches.wait()
        made = self._call(
            region,
            "run_instances",
            ClientToken=rental.id,
            ImageId=image["ImageId"],
            InstanceType=offer.instance_type,
            MinCount=offer.nodes,
            MaxCount=offer.nodes,
            UserData=boot.script(stop=POWER_OFF, delete=POWER_OFF, devices=devices),
            InstanceInitiatedShutdownBehavior="terminate",
            MetadataOptions={"HttpTokens": "required"},
            NetworkInterfaces=[interface | {"Groups": groups}],
            BlockDeviceMappings=[{"DeviceName": image["RootDeviceName"], "Ebs": disk}],
            **_tag_specifications({"Name": rental.cluster} | rental.tags, "instance", "volume"),
            **extra,
        )
        if rental.disk:
            until(lambda: any(node.state == "running" for node in self.nodes(rental)), "the machine to start")
            first = made["Instances"][0]["InstanceId"]
            self._call(region, "attach_volume", Device="/dev/sdf", InstanceId=first, VolumeId=rental.disk)

    def nodes(self, rental: Rental) -> list[Node]:
        return [
            Node(
                one["AmiLaunchIndex"],
                _STATES[one["State"]["Name"]],
                one.get("PublicIpAddress"),
                one.get("PrivateIpAddress"),
            )
            for one in self._instances(rental.offer.region, "farcast-rental", rental.id)
        ]

    def guard(self, rental: Rental, *, keep: bool) -> None:
        if rental.offer.spot:
            return
        behaviour: dict[str, Any] = {"InstanceInitiatedShutdownBehavior": {"Value": "stop" if keep else "terminate"}}
        for instance in self._instance_ids(rental):
            self._call(rental.offer.region, "modify_instance_attribute", InstanceId=instance, **behaviour)

    def stop(self, rental: Rental) -> None:
        self._call_for_instances(rental, "stop_instances")

    def start(self, rental: Rental) -> None:
        self._call_for_instances(rental, "start_instances")

    def delete(self, rental: Rental) -> bool:
        region, own = rental.offer.region, filters({"tag:farcast-rental": rental.id})
        self._call_for_instances(rental, "terminate_instances")
        try:
            for group in self._all(region, "describe_security_groups", "SecurityGroups", **own):
                self._call(region, "delete_placement_group", "InvalidPlacementGroup.Unknown", GroupName=rental.id)
                self._call(region, "delete_security_group", "InvalidGroup.NotFound", GroupId=group["GroupId"])
        except CloudError as error:
            if error.code in ("DependencyViolation", "InvalidPlacementGroup.InUse"):  # The machines are still going.
                return False
            raise
        return True

    def survey(self, owner: str) -> list[Stray]:
        def look(region: str) -> list[Stray]:
            own = filters({"tag:farcast-owner": owner})
            things = self._instances(region, "farcast-owner", owner)
            things += self._all(region, "describe_security_groups", "SecurityGroups", **own)
            rentals = {_tags(thing).get("farcast-rental") for thing in things}
            return [Stray(cloud=self.name, id=rental, region=region) for rental in rentals if rental] + [
                Stray(cloud=self.name, id=volume["VolumeId"], region=region, kind="disk")
                for volume in self._all(region, "describe_volumes", "Volumes", **own)
                if "farcast-disk" in _tags(volume)
            ]

        answers = ask_each(look, self._call.regions())
        strays = [stray for found in answers.values() if isinstance(found, list) for stray in found]
        if unread := {region: found for region, found in answers.items() if isinstance(found, FarcastError)}:
            raise PartlySurveyed(strays, unread)
        return strays

    def provide_disk(self, rental: Rental) -> tuple[str, bool]:
        region, zone = rental.offer.region, self._subnet(rental)["AvailabilityZone"]
        own = filters({"tag:farcast-disk": rental.disk_name, "availability-zone": zone})
        found = self._all(region, "describe_volumes", "Volumes", **own)
        if not found:
            tags = rental.labels | {"farcast-owner": rental.owner, "farcast-disk": str(rental.disk_name)}
            settings: dict[str, Any] = {"Size": rental.persistent_size, "Encrypted": True, "ClientToken": rental.id}
            settings |= _DISKS[rental.tier] | _tag_specifications(tags, "volume")
            self._call(region, "create_volume", AvailabilityZone=zone, **settings)

        def free() -> list[Any]:
            return [v for v in self._all(region, "describe_volumes", "Volumes", **own) if v["State"] == "available"]

        return until(free, "the persistent disk to be free", 300)[0]["VolumeId"], not found

    def delete_disk(self, disk: Stray) -> None:
        self._call(disk.region, "delete_volume", "InvalidVolume.NotFound", VolumeId=disk.id)

    @property
    def _account(self) -> "AwsAccount":
        from farcast.providers.aws_account import AwsAccount

        return AwsAccount(self._call)

    def _market(self, rental: Rental) -> dict[str, Any]:
        """The arguments of `run_instances` that choose a reservation or the spot market."""
        from farcast.providers.aws_account import reservation_problem

        if name := rental.machine.reservation:
            reservation = self._account.reservation(rental.offer.region, name)
            if why := reservation_problem(reservation, rental.offer):
                raise CloudError(why, "zone", obstacle="not allowed")
            target = {"CapacityReservationTarget": {"CapacityReservationId": name}}
            is_block = reservation.get("ReservationType") == "capacity-block"
            block = {"InstanceMarketOptions": {"MarketType": "capacity-block"}} if is_block else {}
            return {"CapacityReservationSpecification": target, **block}
        if rental.offer.spot:
            options = {"SpotInstanceType": "one-time", "MaxPrice": f"{rental.most_per_node:.6f}"}
            return {"InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": options}}
        return {}

    def _subnet(self, rental: Rental) -> Any:
        from farcast.providers.aws_account import no_subnet

        for subnet in self._account.subnets(rental.offer.region):
            if rental.offer.zone in (None, subnet["AvailabilityZoneId"]):
                return subnet
        raise CloudError(no_subnet(rental.offer.region), "zone", obstacle="not allowed")

    def _image(self, rental: Rental) -> Any:
        offer, image = rental.offer, rental.image
        if image is None:
            name = _GPU_IMAGE.format(arch="arm64" if offer.arch == "arm" else "x86_64")
            name = _NEURON_IMAGE if (offer.gpu or "").startswith(("Trainium", "Inferentia")) else name
            image = self._call(offer.region, "get_parameter", service="ssm", Name=name)["Parameter"]["Value"]
        if found := self._call(offer.region, "describe_images", ImageIds=[image])["Images"]:
            return found[0]
        raise CloudError(f"there is no image {image} there", "region")

    def _security_group(self, rental: Rental, name: str, vpc: str, *, own: bool) -> str:
        """Finds or makes a security group.

        With `own` it lets the rental's nodes reach each other, else it opens SSH.
        """
        region, wanted = rental.offer.region, filters({"group-name": name, "vpc-id": vpc})

        def listed() -> list[Any]:
            return self._all(region, "describe_security_groups", "SecurityGroups", **wanted)

        found = [] if own else listed()
        if found and found[0]["IpPermissions"]:
            return str(found[0]["GroupId"])
        if not found:
            tags = _tag_specifications(rental.tags if own else {"farcast-owner": rental.owner}, "security-group")
            settings = {"GroupName": name, "Description": "Farcast", "VpcId": vpc, **tags}
            made = self._call(region, "create_security_group", "InvalidGroup.Duplicate", **settings)
            found = [made] if made else until(listed, "a security group", 60)
        group = str(found[0]["GroupId"])
        ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
        rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]} if own else ssh
        # EFA's packets match no address, so the way out needs the rule too.
        for way in ("ingress", "egress") if own else ("ingress",):
            operation = f"authorize_security_group_{way}"
            self._call(region, operation, "InvalidPermission.Duplicate", GroupId=group, IpPermissions=[rule])
        return group

    def _instances(self, region: str | None, tag: str, value: str) -> list[Any]:
        groups = self._all(region, "describe_instances", "Reservations", **filters({f"tag:{tag}": value}))
        return [one for group in groups for one in group["Instances"] if one["State"]["Name"] in _STATES]

    def _instance_ids(self, rental: Rental) -> list[str]:
        return [one["InstanceId"] for one in self._instances(rental.offer.region, "farcast-rental", rental.id)]

    def _call_for_instances(self, rental: Rental, operation: str) -> None:
        if ids := self._instance_ids(rental):
            self._call(rental.offer.region, operation, InstanceIds=ids)


def _tag_specifications(tags: dict[str, str], *kinds: str) -> dict[str, Any]:
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    return {"TagSpecifications": [{"ResourceType": kind, "Tags": listed} for kind in kinds]}


def _tags(thing: Any) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in thing.get("Tags", ())}
