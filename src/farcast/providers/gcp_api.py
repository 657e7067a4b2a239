"""Calls to one Google Cloud project: its credentials, pages and operations, and enabling the APIs that it lacks."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from farcast.providers.base import RIGHTS, CloudError, Scope, sdk, until
from farcast.providers.rest import Api, endpoint

DISABLED = "SERVICE_DISABLED"
QUOTAS_PAGE = "console.cloud.google.com/iam-admin/quotas"
_CLOUD_PLATFORM = "https://www.googleapis.com/auth/cloud-platform"
_VERSIONS = {"compute": "compute/v1", "tpu": "v2", "serviceusage": "v1", "cloudresourcemanager": "v1"}


class GcpApi:
    def __init__(self) -> None:
        self._api = Api("gcp", self._token, _refusal)

    def __call__(self, method: str, url: str, body: object = None, *, once: bool = False, absent: bool = False) -> Any:
        """With `absent`, an API that is not enabled gives None too, because the project then has nothing in it."""
        try:
            return self._api(method, url, body, once=once, absent=absent)
        except CloudError as error:
            if absent and error.code == DISABLED:
                return None
            raise

    @property
    def project(self) -> str:
        return self._account[1]

    def root(self, service: str) -> str:
        return f"{endpoint('gcp', f'https://{service}.googleapis.com')}/{_VERSIONS[service]}"

    def url(self, service: str) -> str:
        """The project's URL in that API."""
        return f"{self.root(service)}/projects/{self.project}"

    def pages(self, url: str) -> list[Any]:
        """Fetches every page of a list. `url` must have a query already."""
        from urllib.parse import quote

        pages = [self("GET", url, absent=True) or {}]
        while token := pages[-1].get("nextPageToken"):
            pages.append(self("GET", f"{url}&pageToken={quote(token, safe='')}"))
        return pages

    def wait(self, operation: Any, service: str = "compute") -> None:
        def is_done() -> bool:
            return bool(operation.get("done") or operation.get("status") == "DONE")

        def finished() -> bool:
            nonlocal operation
            if not is_done():
                operation = self("GET", operation.get("selfLink") or f"{self.root(service)}/{operation['name']}")
            return is_done()

        if operation and until(finished, "an operation at gcp") and (error := operation.get("error")):
            raise _refusal(0, {"error": (error.get("errors") or [error])[0]})

    def enabling(self, service: str, ask: Callable[[], Any]) -> Any:
        """Calls `ask`, and if the service's API is disabled, enables it and calls again. Enabling is free."""

        def answered() -> list[Any]:
            try:
                return [ask()]
            except CloudError as error:
                if error.code != DISABLED:
                    raise
                return []

        if found := answered():
            return found[0]
        name = f"{service}.googleapis.com"
        try:
            self.wait(self("POST", f"{self.url('serviceusage')}/services/{name}:enable", {}), "serviceusage")
        except CloudError as error:
            remedy = f"Run `gcloud services enable {name} --project {self.project}`"
            message = f"{name} could not be enabled ({error.detail}). {remedy}"
            raise CloudError(message, "cloud", obstacle="not allowed") from None
        return until(answered, f"{name} to be enabled")[0]

    @functools.cached_property
    def _account(self) -> tuple[Any, str]:
        auth = sdk("google.auth", "gcp")
        if not has_credentials():  # google-auth would go on to probe for a metadata server.
            raise CloudError("there are no credentials", "cloud")
        try:
            credentials, project = auth.default(scopes=[_CLOUD_PLATFORM])
        except auth.exceptions.GoogleAuthError as error:
            raise CloudError(str(error), "cloud") from None
        if not (project := project or credentials.quota_project_id):
            raise CloudError("no project is chosen", "cloud")
        return credentials, project

    def _token(self) -> str:
        credentials = self._account[0]
        try:
            if not credentials.valid:
                credentials.refresh(sdk("google.auth.transport.requests", "gcp").Request())
        except sdk("google.auth.exceptions", "gcp").GoogleAuthError as error:
            raise CloudError(str(error), "cloud") from None
        return str(credentials.token)


def has_credentials() -> bool:
    return bool(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")) or os.path.exists(credentials_file())


def credentials_file() -> str:
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    return os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or f"{folder}/application_default_credentials.json"


def _refusal(status: int, data: Any) -> CloudError:
    """`status` is 0 for the error of an operation."""
    error, code = data.get("error") or {}, str(status)
    message = f"{error.get('code', status)}: {str(error.get('message', '')).rstrip('.')}"
    if DISABLED in str(error) or "accessNotConfigured" in str(error):
        return CloudError(message, "cloud", DISABLED, "not allowed")
    if "quota" in message.lower():
        scope: Scope = "cloud" if "GPUS_ALL_REGIONS" in message else "quota"
        return CloudError(f"{message}. Ask for more at {QUOTAS_PAGE}", scope, code, "no quota")
    if re.search(r"RESOURCE_POOL_EXHAUSTED|(?i:capacity)", message):
        return CloudError(message, "zone", code, "no stock")
    if "constraints/" in message:  # An organisation's policy.
        return CloudError(message, "region" if "resourceLocations" in message else "cloud", code, "not allowed")
    if status == 403 and "locations/" in message:  # TPUs are opened to a project zone by zone.
        return CloudError(message, "zone", code, "not allowed")
    if status == 403:
        return CloudError(f"{message}. {RIGHTS}", "cloud", code, "not allowed")
    return CloudError(message, "cloud" if status == 401 else "zone", code)
