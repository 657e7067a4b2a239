"""Files behind `https://`: testing one, and keeping a copy current. Errors give `shown`, never the URL."""

from __future__ import annotations

import base64
import http.client
import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request

from farcast.runner.shared.files import read_file, remove_file, replace_file
from farcast.runner.shared.rclone import BucketError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_TIMEOUT = 30
_TRIES = 4
"""How many tries in a row may fail without getting any further."""


def test(url: str, shown: str) -> None:
    try:
        _open(url, {"Range": "bytes=0-0"}).close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        if getattr(error, "code", None) != 416:  # An empty file.
            raise _explained(shown, error) from None


def mirror(url: str, shown: str, path: str, check: Callable[[], None]) -> None:
    """Fetches nothing if the server says that `path` is current, and carries on where an earlier try stopped."""
    failures = furthest = 0
    while True:
        try:
            return _mirror(url, path, check)
        except (OSError, ValueError, http.client.HTTPException) as error:
            code = getattr(error, "code", None)
            if code == 304:
                return None
            if code == 416:
                remove_file(path + ".part")
            have = os.path.getsize(path + ".part") if os.path.exists(path + ".part") else 0
            failures, furthest = 0 if have > furthest else failures + 1, max(have, furthest)
            if failures == _TRIES or (code and code < 500 and code not in (416, 429)):
                raise _explained(shown, error) from None
            time.sleep(0.5 * failures)


def _mirror(url: str, path: str, check: Callable[[], None]) -> None:
    part, known = path + ".part", json.loads(read_file(path + ".json") or b"{}")
    version, headers = known.get("version"), {}
    if version and os.path.exists(part) and not version.startswith("W/"):
        headers = {"Range": f"bytes={os.path.getsize(part)}-", "If-Range": version}
    elif version and os.path.exists(path) and known.get("stamp") == _stamp(path):
        headers = {"If-None-Match" if version.endswith('"') else "If-Modified-Since": version}
    with _open(url, headers) as response, open(part, "ab" if response.status == 206 else "wb") as file:
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        replace_file(path + ".json", json.dumps({"version": version}).encode())
        while data := response.read(2**20):
            file.write(data)
            check()
        if response.length:
            raise ConnectionResetError("the connection closed before the end of the file")
    os.replace(part, path)
    replace_file(path + ".json", json.dumps({"version": version, "stamp": _stamp(path)}).encode())


def _stamp(path: str) -> list[int]:
    return [os.stat(path).st_size, os.stat(path).st_mtime_ns]


def _open(url: str, headers: dict[str, str]) -> http.client.HTTPResponse:
    parts = urllib.parse.urlsplit(url)
    login, _, server = parts.netloc.rpartition("@")
    # A space or an accent is taken as typed, as a browser does.
    path, query = (urllib.parse.quote(part, safe="%/:=&?~+!$,;'@()*[]") for part in (parts.path, parts.query))
    address = urllib.parse.urlunsplit((parts.scheme, server, path, query, ""))
    request = urllib.request.Request(address, headers={"User-Agent": "farcast", **headers})
    if login:
        pair = urllib.parse.unquote_to_bytes(login if ":" in login else login + ":")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    return urllib.request.urlopen(request, timeout=_TIMEOUT)  # type: ignore[no-any-return]


def _explained(shown: str, error: Exception) -> BucketError:
    code = getattr(error, "code", None)
    if code in (404, 410):
        return BucketError("missing", f"{shown} does not exist (HTTP {code}). Check the address")
    if code in (401, 403):
        return BucketError("denied", f"no permission to read {shown} (HTTP {code}). Use a public or signed URL")
    reason = error if code else getattr(error, "reason", error)
    return BucketError("away", f"cannot fetch {shown}: {reason}")
