"""Asks an image's registry for the image's own command. A runner that was started inside it has no other way."""

from __future__ import annotations

import base64
import ipaddress
import json
import os
import re
import shlex
import ssl
import urllib.error
import urllib.parse
import urllib.request

from farcast.runner.containers.docker import registry_of
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KINDS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_TIMEOUT = 30


def own_command(name: str, login: list[str] | None) -> str:
    """Returns shell text that runs it in the image's working folder."""
    name = name.replace("docker://", "", 1)
    host = registry_of(name)
    path, at, reference = (name[len(host) + 1 :] if name.startswith(host + "/") else name).partition("@")
    path, _, tag = path.partition(":")
    if host == "docker.io":
        host, path = "registry-1.docker.io", path if "/" in path else f"library/{path}"
    repository = _Repository(f"{host}/v2/{path}", login)
    try:
        manifest = repository.get(f"manifests/{reference if at else tag or 'latest'}")
        if "manifests" in manifest:
            wanted = _ARCHITECTURES.get(os.uname().machine, os.uname().machine)
            own = [one for one in manifest["manifests"] if one.get("platform", {}).get("architecture") == wanted]
            manifest = repository.get(f"manifests/{own[0]['digest']}")
        config = repository.get(f"blobs/{manifest['config']['digest']}")["config"]
    except (OSError, ValueError, LookupError) as error:
        raise NodeError(f"{host} does not tell the command of {name} ({error}). Give the job a command") from None
    words = [*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ())]
    return f"cd {shlex.quote(config.get('WorkingDir') or '.')} && exec {shlex.join(words)}" if words else ""


def _is_nearby(url: str) -> bool:
    address = urllib.parse.urlsplit(url).hostname or ""
    try:
        return address == "localhost" or ipaddress.ip_address(address).is_private
    except ValueError:
        return False


class _Repository:
    def __init__(self, url: str, login: list[str] | None) -> None:
        self._url = f"https://{url}"
        self._basic = login and "Basic " + base64.b64encode(os.fsencode(":".join(login))).decode()
        self._authorization: str | None = None

    def get(self, path: str) -> Any:
        try:
            return _get(f"{self._url}/{path}", self._authorization)
        except urllib.error.HTTPError as error:
            if error.code != 401 or self._authorization:
                raise
            self._authorization = self._answer(error.headers.get("WWW-Authenticate", ""))
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ssl.SSLError) or not _is_nearby(self._url):
                raise
            # A registry at a private address often has no certificate. The login is never sent unencrypted.
            self._url, self._basic = self._url.replace("https", "http", 1), None
        return _get(f"{self._url}/{path}", self._authorization)

    def _answer(self, challenge: str) -> str | None:
        if not challenge.lower().startswith("bearer"):
            return self._basic or None
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        granted = _get(f"{fields.pop('realm')}?{urllib.parse.urlencode(fields)}", self._basic or None)
        return f"Bearer {granted.get('token') or granted['access_token']}"


def _get(url: str, authorization: str | None) -> Any:
    request = urllib.request.Request(url, headers={"Accept": ", ".join(_KINDS)})
    if authorization:  # A blob lies at another host, which must not get it.
        request.add_unredirected_header("Authorization", authorization)
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as answer:
        return json.load(answer)
