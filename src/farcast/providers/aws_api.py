"""Calls to AWS through boto3: waits out rate limits and new resources, and turns refusals into CloudError."""

import threading
import time
from typing import Any

from farcast.model.clouds import Obstacle
from farcast.model.errors import UnreachableError
from farcast.providers.base import RIGHTS, CloudError, Scope, sdk
from farcast.providers.limits import THROTTLED, THROTTLED_FOR

_CLOSED = "The key is wrong, or the region is not enabled: `aws account enable-region --region-name {region}`"
_MORE = "Ask for more at {region}.console.aws.amazon.com/servicequotas/home/services/ec2/quotas"
_REFUSALS: tuple[tuple[tuple[str, ...], Scope, Obstacle | None, str], ...] = (
    (("InsufficientInstanceCapacity", "InsufficientCapacity", "Unsupported"), "zone", "no stock", ""),
    (("SpotMaxPriceTooLow", "ReservationCapacityExceeded"), "zone", "no stock", ""),
    (("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded"), "quota", "no quota", _MORE),
    (("AuthFailure", "OptInRequired", "UnrecognizedClientException"), "region", "not allowed", _CLOSED),
    (("UnauthorizedOperation", "AccessDeniedException"), "region", "not allowed", RIGHTS),
    (("VPCIdNotSpecified", "PendingVerification"), "region", "not allowed", ""),
    (("InvalidClientTokenId", "ExpiredToken", "RequestExpired", "SignatureDoesNotMatch", "Blocked"), "cloud", None, ""),
)
"""For each kind of refusal: its error codes, what it rules out, the obstacle and the remedy."""
_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "TooManyRequestsException")
_NOT_YET = ("InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown", "InvalidInstanceID.NotFound")
_VISIBLE_WITHIN = 60
"""Seconds for which EC2 may deny knowing what it has just made."""


class AwsApi:
    def __init__(self) -> None:
        self._clients: dict[tuple[str, str | None], Any] = {}
        self._lock = threading.Lock()

    def __call__(
        self, region: str | None, operation: str, *harmless: str, service: str = "ec2", **arguments: Any
    ) -> Any:
        """Returns None for an error whose code is `harmless`."""
        errors, began, pauses = sdk("botocore.exceptions", "aws"), time.monotonic(), THROTTLED.pauses()
        while True:
            try:
                return getattr(self._client(service, region), operation)(**arguments)
            except errors.ClientError as error:
                code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
                if code in harmless:
                    return None
                timeout = THROTTLED_FOR if code in _THROTTLED else _VISIBLE_WITHIN if code in _NOT_YET else 0
                if time.monotonic() - began >= timeout:
                    raise _refusal(code, message, region) from None
                time.sleep(next(pauses))
            except (errors.ConnectionError, errors.HTTPClientError) as error:
                raise UnreachableError(f"aws is unreachable ({error})") from None
            except sdk("botocore.parsers", "aws").ResponseParserError:
                raise UnreachableError("aws answered with something that is no XML") from None
            except errors.BotoCoreError as error:
                raise CloudError(str(error), "cloud") from None

    def all(self, region: str | None, operation: str, key: str, **arguments: Any) -> list[Any]:
        pages = [self(region, operation, **arguments)]
        while token := pages[-1].get("NextToken"):
            pages.append(self(region, operation, NextToken=token, **arguments))
        return [one for page in pages for one in page[key]]

    def regions(self) -> list[str]:
        """The regions that the account has enabled."""
        return [region["RegionName"] for region in self("us-east-1", "describe_regions")["Regions"]]

    def _client(self, service: str, region: str | None) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                settings = {"retries": {"mode": "standard"}, "connect_timeout": 10, "max_pool_connections": 32}
                config = sdk("botocore.config", "aws").Config(**settings)
                self._clients[service, region] = sdk("boto3", "aws").client(service, region_name=region, config=config)
            return self._clients[service, region]


def filters(wanted: dict[str, Any]) -> dict[str, Any]:
    return {"Filters": [{"Name": name, "Values": [value]} for name, value in wanted.items()]}


def _refusal(code: str, message: str, region: str | None) -> CloudError:
    said = f"{code}: {message.partition(' Encoded authorization failure message')[0].rstrip('.')}"
    for codes, scope, obstacle, remedy in _REFUSALS:
        if code in codes:
            if "service control policy" in message:
                remedy = "Only your organisation can change that"
            return CloudError(f"{said}. {remedy.format(region=region)}" if remedy else said, scope, code, obstacle)
    error = CloudError(said, "quota", code)
    error.is_definite = code not in ("InternalError", "InternalFailure", "ServiceUnavailable", "Unavailable")
    return error
