"""Ray's dashboard: its Jobs API, and the lists of nodes and logs that are served beside it."""

import http.client
import json
import os
import shlex
import urllib.parse
from typing import Any

from msgspec import Struct

from farcast.model.errors import InfrastructureError, InputError, UnreachableError
from farcast.transport import bootstrap

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")

_CONNECT_TIMEOUT, _TIMEOUT = 10, 60
_PROGRAM = "FARCAST_RAY_PROGRAM"


class Refused(InfrastructureError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Dashboard(Struct, frozen=True):
    address: str
    token_file: str | None = None
    python: str = "python"
    """The Python on the nodes that has Ray."""

    def nodes(self) -> dict[str, dict[str, Any]]:
        """The nodes that are alive, by address."""
        query = "limit=10000&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
        listed = self.ask("GET", f"/api/v0/nodes?{query}")["data"]["result"]["result"]
        return {node["node_ip"]: node for node in sorted(listed, key=lambda node: node["node_id"])}

    def usage(self) -> dict[str, dict[str, list[float]]]:
        """The used and total amount of each resource, by node id or address. Some clusters do not report it."""
        try:
            return dict(
                self.ask("GET", "/api/cluster_status")["data"]["clusterStatus"]["loadMetricsReport"]["usageByNode"]
            )
        except (Refused, KeyError, TypeError):
            return {}

    def job(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(self.ask("GET", f"/api/jobs/{name}"))
        except Refused as error:
            if error.status == 404:
                return None
            raise

    def submit(self, name: str, **request: object) -> None:
        """Does nothing if the cluster has a job of this name."""
        try:
            self.ask("POST", "/api/jobs/", json.dumps({"submission_id": name, **request}).encode())
        except Refused:
            if self.job(name) is None:
                raise

    def program(self, file: str, argument: str) -> tuple[str, dict[str, object]]:
        """The command and the `runtime_env` that run this file of the runner in Ray's Python."""
        command = [self.python, "-c", f'import os; exec(os.environ.pop("{_PROGRAM}"))', argument]
        # Ray would expand the dollar signs in a variable.
        return shlex.join(command), {
            "env_vars": {_PROGRAM: f"exec(bytes.fromhex('{bootstrap.source(file).encode().hex()}'))"}
        }

    def ask(self, method: str, path: str, body: bytes | None = None) -> Any:
        try:
            return json.loads(self.fetch(method, path, body) or b"null")
        except ValueError:
            raise self._no_dashboard() from None

    def fetch(self, method: str, path: str, body: bytes | None = None) -> bytes:
        url = urllib.parse.urlsplit(self.address)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers, connection = self.headers(), kind(url.netloc, timeout=_CONNECT_TIMEOUT)
        try:
            connection.connect()
            connection.sock.settimeout(_TIMEOUT)
            connection.request(method, url.path.rstrip("/") + path, body, headers)
            response = connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise self._unreachable(error) from None
        finally:
            connection.close()
        if response.status < 300:
            return answer
        if response.status in (401, 403):
            raise InputError(
                f"{self.address} {'refuses the token' if 'Authorization' in headers else 'wants a token'}. Put the "
                "cluster's in RAY_AUTH_TOKEN or ~/.ray/auth_token, or name its file as the target's `token_file`."
            )
        if response.status in (429, 502, 503, 504):
            raise self._unreachable(response.reason)
        if response.status == 404 and not path.startswith("/api/jobs/"):
            raise self._no_dashboard()
        said = [line for line in answer.decode(errors="replace").splitlines() if line.strip(". ")]
        raise Refused(f"{self.address}: {said[-1].strip()[:500] if said else response.reason}", response.status)

    def token(self) -> str:
        """Looks the token up as Ray's own client does. It is empty if there is none."""
        path = self.token_file or os.environ.get("RAY_AUTH_TOKEN_PATH")
        token = "" if self.token_file else os.environ.get("RAY_AUTH_TOKEN", "")
        if not token and (path or os.path.exists(os.path.expanduser("~/.ray/auth_token"))):
            try:
                with open(os.path.expanduser(path or "~/.ray/auth_token"), errors="replace") as file:
                    token = file.read()
            except OSError as error:
                raise InputError(f"cannot read Ray's token from {error.filename}: {error.strerror}.") from None
        if not ((token := token.strip()).isascii() and token.isprintable()):
            raise InputError("Ray's token is not one line of plain text. Copy it from `ray get-auth-token`.")
        return token

    def headers(self) -> dict[str, str]:
        token = self.token()
        try:
            more = {
                str(name): str(value) for name, value in json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}").items()
            }
        except (ValueError, AttributeError):
            raise InputError("RAY_JOB_HEADERS is not a JSON object. Fix it, or unset it.") from None
        return ({"Authorization": f"Bearer {token}"} if token else {}) | more

    def _unreachable(self, why: object) -> UnreachableError:
        return UnreachableError(f"{self.address} is unreachable ({getattr(why, 'strerror', None) or why})")

    def _no_dashboard(self) -> InputError:
        return InputError(f"{self.address} is no Ray dashboard. Give the target's `address` its port, usually 8265.")
