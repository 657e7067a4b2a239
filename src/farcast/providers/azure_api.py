"""Calls to one Azure subscription: its credentials and pages, and registering the resource providers that it lacks."""

import contextlib
import json
import os
import re
import time
from typing import Any

from farcast.providers.base import RIGHTS, CloudError, sdk, until
from farcast.providers.rest import Api, endpoint

GROUPS, COMPUTE, NETWORK, DISKS = (
    f"?api-version={version}" for version in ("2021-04-01", "2024-07-01", "2024-07-01", "2024-03-02")
)
SUBSCRIPTIONS, AUTHORIZATION, IDENTITIES, SCHEDULES = (
    f"?api-version={version}" for version in ("2022-12-01", "2022-04-01", "2024-11-30", "2018-09-15")
)
UNREGISTERED = "MissingSubscriptionRegistration"
QUOTAS_PAGE = "portal.azure.com/#view/Microsoft_Azure_Capacity/QuotaMenuBlade/~/myQuotas"
_SOLD_OUT = r".*Allocation(Failed|Request)|SkuNotAvailable|SpotPriceGreaterThanProvidedMaxPrice"


class AzureApi:
    def __init__(self) -> None:
        self.base = endpoint("azure", "https://management.azure.com")
        self._api = Api("azure", self._token, refusal)
        self._access: Any = None

    def __call__(self, method: str, path: str, body: object = None, *, absent: bool = False) -> Any:
        """Sends a request. A PUT registers its resource provider if need be, which is free and which `az` does too."""
        try:
            return self._api(method, self.base + path, body, absent=absent)
        except CloudError as error:
            if error.code != UNREGISTERED or method != "PUT":
                raise
        self._register(path.rpartition("/providers/")[2].partition("/")[0])
        return self._api(method, self.base + path, body)

    def put(self, path: str, body: dict[str, Any]) -> Any:
        """Creates a resource, waits until it is provisioned, and returns it."""
        made = self("PUT", path, body)

        def ready() -> Any:
            nonlocal made
            state = made.get("properties", {}).get("provisioningState", "Succeeded")
            if state in ("Failed", "Canceled"):
                raise CloudError(f"could not make {path.partition('?')[0]}", "region")
            if state == "Succeeded":
                return made
            made = self("GET", path)
            return None

        return until(ready, "a resource at azure")

    def all(self, path: str) -> list[Any]:
        """Lists every page. A resource provider that is not registered counts as having nothing."""
        found, url = [], self.base + path
        try:
            while url and (page := self._api("GET", url, absent=True)):
                found += page["value"]
                url = page.get("nextLink")
        except CloudError as error:
            if error.code != UNREGISTERED:
                raise
        return found

    def _register(self, namespace: str) -> None:
        path = f"/subscriptions/{subscription()}/providers/{namespace}"
        try:
            self("POST", f"{path}/register{GROUPS}")
        except CloudError as error:
            remedy = f"Have an owner run `az provider register --namespace {namespace}`"
            message = f"{namespace} could not be registered ({error.code}). {remedy}"
            raise CloudError(message, "cloud", obstacle="not allowed") from None
        until(lambda: self("GET", path + GROUPS)["registrationState"] == "Registered", f"{namespace} to be registered")

    def _token(self) -> str:
        if self._access is None or self._access.expires_on - time.time() < 300:
            import logging

            identity = sdk("azure.identity", "azure")
            logging.getLogger("azure.identity").addHandler(logging.NullHandler())  # It also logs what it raises.
            by_secret = os.environ.get("AZURE_CLIENT_ID") and os.environ.get("AZURE_TENANT_ID")
            try:
                credential = identity.EnvironmentCredential() if by_secret else identity.AzureCliCredential()
                self._access = credential.get_token("https://management.azure.com/.default")
            except (sdk("azure.core.exceptions", "azure").AzureError, ValueError) as error:
                raise CloudError(str(error), "cloud") from None
        return str(self._access.token)


def subscription() -> str:
    if given := os.environ.get("AZURE_SUBSCRIPTION_ID"):
        return given
    folder = os.environ.get("AZURE_CONFIG_DIR") or os.path.expanduser("~/.azure")
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError),
        open(f"{folder}/azureProfile.json", "rb") as file,
    ):
        return next((str(one["id"]) for one in json.load(file)["subscriptions"] if one["isDefault"]), "")
    return ""


def refusal(status: int, data: Any) -> CloudError:
    error = data.get("error") or {}
    code = str(error.get("code") or status)
    message = f"{code}: {str(error.get('message') or '').rstrip('.')}"
    if code.startswith(("LocationNotAvailable", "RequestDisallowed")):
        return CloudError(message, "region", code, "not allowed")
    if re.fullmatch(_SOLD_OUT, code):
        return CloudError(message, "quota", code, "no stock")
    if "quota" in message.lower():
        return CloudError(f"{message}. Ask for more at {QUOTAS_PAGE}", "quota", code, "no quota")
    if status == 403:
        return CloudError(f"{message}. {RIGHTS}", "cloud", code, "not allowed")
    ends_all = status == 401 or code in (UNREGISTERED, "ReadOnlyDisabledSubscription")
    return CloudError(message, "cloud" if ends_all else "quota", code)
