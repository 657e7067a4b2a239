"""moto's server, behind a front that adds policies, quotas, prices, pages, images and real machines."""

import base64
import contextlib
import json
import random
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from xml.etree import ElementTree

from lab.clouds.base import Cloud
from lab.clouds.schemas import amazon
from lab.hosts import CLIENT_ADDRESS
from lab.services import first_to_need, serve

_PORT = 5555
_REGIONS = ("us-east-1", "eu-west-1", "ap-south-1", "eu-north-1")
_IMAGE = "ami-0123456789abcdef0"
_ERRORS = {"capacity": "InsufficientInstanceCapacity", "quota": "VcpuLimitExceeded"}
_STANDARD_QUOTAS = ("L-1216C47A", "L-34B43A08")
_PAGES = {"DescribeInstances": 1, "DescribeSecurityGroups": 1, "DescribeVolumes": 1, "DescribeSubnets": 4}
_NO_DISKS = {"blockDeviceMapping": ""}
_RESERVATION = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId"
_BY_POLICY = "You are not authorized to perform this operation, with an explicit deny in a service control policy"


class Aws(Cloud):
    name = "aws"
    places = ("use1-az1", "use1-az2", "euw1-az1")
    DENIED = ("ap-south-1",)

    def __init__(self):
        with first_to_need("moto") as folder:
            if folder:
                env = {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
                serve(folder, [sys.executable, "-m", "moto.server", "-H", CLIENT_ADDRESS, "-p", _PORT], _PORT, env=env)
        self._account = str(random.SystemRandom().randrange(10**11, 10**12))
        self._tokens = {}
        super().__init__()
        self.variables |= {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}
        self.without_network = {"eu-north-1"}
        self.spot_prices = {}
        """By instance type and zone. It knows no others."""
        self.reservations = {}
        """By id: the region, and the other elements of its description."""
        self.parameters = []
        self._new_groups = set()

    def set_up(self):
        self.without_network = set()
        return super().set_up()

    @contextlib.contextmanager
    def other_account(self):
        """As if the user had chosen another profile."""
        own, self._account = self._account, self._account[::-1]
        yield
        self._account = own

    def limits(self, method, path, body):
        if b"Action=RunInstances" in body:
            return [("launches", 1 / 2, 5)]
        return [("reads", 1 / 20, 100) if b"Action=Describe" in body or body[:1] == b"{" else ("writes", 1 / 5, 200)]

    def too_fast(self, request, wait):
        if request.headers["X-Amz-Target"]:
            return 400, {}, json.dumps({"__type": "TooManyRequestsException"}).encode()
        if "/sts/" in request.headers["Authorization"]:
            return 400, {}, b"<ErrorResponse><Error><Code>Throttling</Code></Error></ErrorResponse>"
        return 503, {}, _error("RequestLimitExceeded")

    def checked(self, request, path, query, body):
        region, service = re.search(r"Credential=[^/]*/\d+/([^/]+)/(\w+)", request.headers["Authorization"]).groups()
        if target := request.headers["X-Amz-Target"]:
            action, given = target.rpartition(".")[2], json.loads(body)
            status, data = self._serve_json(region, f"{service}:{action}", given)
            amazon.check_json(service, action, given, status, data)
            return status, data
        form = dict(urllib.parse.parse_qsl(body.decode()))
        amazon.check_form(service, form)
        if not self.authorised:
            return 401, _error("AuthFailure" if service == "ec2" else "InvalidClientTokenId")
        if service == "sts":
            status, text = self.moto(region, form, service)
            return status, text.encode()
        needed = [f"ec2:{form['Action']}", *["ec2:CreateTags"] * ("TagSpecification.1.ResourceType" in form)]
        needed += ["iam:CreateServiceLinkedRole"] * (form.get("InstanceMarketOptions.MarketType") == "spot")
        if self.lacks(*needed) or region in self.denied:
            return 403, _error("UnauthorizedOperation", _BY_POLICY if region in self.denied else "No.")
        status, text = self._serve_ec2(request, region, form)
        if status == 200:
            amazon.check_xml(form["Action"], ElementTree.fromstring(text))
        return status, text.encode() if isinstance(text, str) else text

    def _serve_json(self, region, action, given):
        if not self.authorised:
            return 400, {"__type": "UnrecognizedClientException", "message": "No."}
        if self.lacks(action) or region in self.denied:
            return 400, {"__type": "AccessDeniedException", "message": _BY_POLICY if region in self.denied else "No."}
        if action == "ssm:GetParameter":
            self.parameters.append(given["Name"])
            return 200, {"Parameter": {"Value": _IMAGE}}
        return 200, {"Quota": {"Value": 1000 if given["QuotaCode"] in _STANDARD_QUOTAS else self.gpu_quota}}

    def _serve_ec2(self, request, region, form):
        match action := form["Action"]:
            case "DescribeImages":
                return _items("imagesSet", [{"imageId": form["ImageId.1"], "rootDeviceName": "/dev/sda1", **_NO_DISKS}])
            case "DescribeRegions":
                return _items("regionInfo", [{"regionName": name} for name in _REGIONS])
            case "DescribeSubnets" if region in self.without_network:
                return _items("subnetSet", [])
            case "DescribeSpotPriceHistory":
                rows = [
                    {
                        "instanceType": kind,
                        "availabilityZoneId": zone,
                        "spotPrice": price,
                        "timestamp": form["StartTime"],
                    }
                    for (kind, zone), price in self.spot_prices.items()
                ]
                return _items("spotPriceHistorySet", rows)
            case "DescribeCapacityReservations":
                where, found = self.reservations.get(form["CapacityReservationId.1"], (None, None))
                absent = 400, _error("InvalidCapacityReservationId.NotFound")
                return _items("capacityReservationSet", [found]) if where == region else absent
            case "CreatePlacementGroup" | "DeletePlacementGroup":
                return 200, "<R/>"
            case "AuthorizeSecurityGroupIngress" if form["GroupId"] in self._new_groups:
                self._new_groups.remove(form["GroupId"])
                return 400, _error("InvalidGroup.NotFound")
            case "RunInstances":
                return self._run(region, form)
        start = int(form.pop("NextToken", 0))
        status, text = self.moto(region, form)
        if status != 200:
            return status, text
        self._follow(action, form, text)
        text = re.sub(r"(?s)<instanceId>(i-\w+)</instanceId>", self._addressed, self._plain(text))
        answer = _pruned(action, text)
        if size := _PAGES.get(action):
            (items,) = [child for child in answer if child.tag.endswith(("Set", "Info"))]
            kept = list(items)
            if action == "DescribeInstances":
                new = {one.id for one in self.existing()} - {
                    one.id for one in self.listed(request, first_page=not start)
                }
                kept = [item for item in kept if item.findtext("instancesSet/item/instanceId") not in new]
            items[:] = kept[start : start + size]
            if start + size < len(kept):
                ElementTree.SubElement(answer, "nextToken").text = str(start + size)
        return 200, ElementTree.tostring(answer, "unicode")

    def _follow(self, action, form, text):
        """Does to the real machines what moto has done to its own."""
        named = [self.machines[value] for key, value in form.items() if key.startswith("InstanceId")]
        for machine in named:
            if action == "ModifyInstanceAttribute":
                machine.details["InstanceInitiatedShutdownBehavior"] = form["InstanceInitiatedShutdownBehavior.Value"]
            elif action == "StartInstances" and machine.state == "stopped":
                machine.switch_on()
            elif action in ("StopInstances", "TerminateInstances"):
                machine.switch_off("stopped" if action == "StopInstances" else "deleted")
        if action == "CreateVolume":
            self.disks[re.search(r"<volumeId>(.*?)<", text)[1]] = form
        if action == "DeleteVolume":
            del self.disks[form["VolumeId"]]
        if action == "CreateSecurityGroup":
            self._new_groups.add(re.search(r"<groupId>(.*?)<", text)[1])

    def moto(self, region, form, service="ec2"):
        headers = {
            "Authorization": f"AWS4-HMAC-SHA256 Credential=id/20250101/{region}/{service}/aws4_request, Signature=0",
            "x-moto-account-id": self._account,
        }
        data = urllib.parse.urlencode({"Version": "2016-11-15"} | form).encode()
        try:
            with urllib.request.urlopen(
                urllib.request.Request(f"http://{CLIENT_ADDRESS}:{_PORT}/", data, headers)
            ) as r:
                return 200, r.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def powered_off(self, machine):
        if machine.details["InstanceInitiatedShutdownBehavior"] == "terminate":
            return self.preempt(machine)
        self.moto(machine.details["region"], {"Action": "StopInstances", "InstanceId.1": machine.id})
        return machine.switch_off("stopped")

    def preempt(self, machine):
        self.moto(machine.details["region"], {"Action": "TerminateInstances", "InstanceId.1": machine.id})
        super().preempt(machine)

    def leftovers(self):
        groups = self.moto(_REGIONS[0], {"Action": "DescribeSecurityGroups"})[1]
        return re.findall(r"<groupName>(fc-\w+-[0-9a-f]{8})<", groups)

    def _run(self, region, form):
        if form["ClientToken"] in self._tokens:
            return 200, self._tokens[form["ClientToken"]]
        script = base64.b64decode(form["UserData"]).decode()
        assert len(script) <= 16384
        subnet = self.moto(region, {"Action": "DescribeSubnets", "SubnetId.1": form["NetworkInterface.1.SubnetId"]})[1]
        zone = re.search(r"<availabilityZoneId>(.*?)<", subnet)[1]
        _, reservation = self.reservations.get(form.get(_RESERVATION), (None, {}))
        market, kind, count = form.get("InstanceMarketOptions.MarketType"), form["InstanceType"], int(form["MinCount"])
        if (reservation.get("reservationType") == "capacity-block") != (market == "capacity-block"):
            return 400, _error("InvalidParameterCombination")
        if float(form.get("InstanceMarketOptions.SpotOptions.MaxPrice", "inf")) < self.spot_prices.get((kind, zone), 0):
            return 400, _error("SpotMaxPriceTooLow")
        if why := self.refusal(region, zone, count, gpus=kind.startswith(("g", "p", "trn")) and not reservation):
            return 400, _error(_ERRORS[why])
        status, text = self.moto(region, {key: value for key, value in form.items() if value != "capacity-block"})
        if status != 200:
            return status, text
        for name in dict.fromkeys(re.findall(r"<instanceId>(i-\w+)<", text)):
            self.make(name, script, form | {"region": region})
        self._tokens[form["ClientToken"]] = text = ElementTree.tostring(_pruned("RunInstances", text), "unicode")
        return status, text

    def _plain(self, text):
        return re.sub(r"<(ipAddress|privateIpAddress)>[^<]*</\1>", "", text)

    def _addressed(self, match):
        address = self.machines[match[1]].address
        return f"{match[0]}<ipAddress>{address}</ipAddress><privateIpAddress>{address}</privateIpAddress>"


def _pruned(action, text):
    """moto's answer, without the elements that EC2's model does not have."""
    answer = ElementTree.fromstring(re.sub(r' xmlns="[^"]*"', "", text))
    amazon.check_xml(action, answer, prune=True)
    return answer


def _items(name, rows):
    items = "".join(f"<item>{''.join(f'<{key}>{value}</{key}>' for key, value in row.items())}</item>" for row in rows)
    return 200, f"<R><{name}>{items}</{name}></R>"


def _error(code, message="No."):
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return f"<Response><Errors>{error}</Errors><RequestID>0</RequestID></Response>".encode()
