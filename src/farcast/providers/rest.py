"""A cloud's JSON API: waits out rate limits, repeats what is safe to repeat, and turns refusals into CloudError."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from farcast.model.errors import UnreachableError
from farcast.providers.base import CloudError, sdk
from farcast.providers.limits import THROTTLED, THROTTLED_FOR, Pace

_TRIES = 3


def endpoint(name: str, default: str) -> str:
    return (os.environ.get(f"FARCAST_{name.upper()}_ENDPOINT") or default).rstrip("/")


def api_key(variable: str, path: str, pattern: str) -> str:
    """Reads a key from the environment, or else by `pattern` from the vendor's own file. Empty if there is none."""
    if key := os.environ.get(variable, "").strip():
        return key
    with contextlib.suppress(OSError), open(os.path.expanduser(path), errors="replace") as file:
        if match := re.search(pattern, file.read()):
            return match[1]
    return ""


def key_name(key: str) -> str:
    """Identifies a key without showing it, for a cloud that does not say whose a key is."""
    import hashlib

    return f"an API key whose SHA-256 starts with {hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"


class Api:
    def __init__(
        self, cloud: str, token: Callable[[], str], refusal: Callable[[int, Any], CloudError], pace: Pace | None = None
    ) -> None:
        """`pace` is for a cloud that limits all of its requests together."""
        self._cloud = cloud
        self._token = token
        self._refusal = refusal
        self._pace = pace
        self._client: Any = None
        self._lock = threading.Lock()

    def __call__(
        self,
        method: str,
        url: str,
        body: object = None,
        *,
        once: bool = False,
        absent: bool = False,
        pace: Pace | None = None,
    ) -> Any:
        """Sends a request, and returns the decoded answer.

        `once` marks a request that is not idempotent, which is repeated only after a rate limit. With `absent`, a 404
        gives None. `pace` is for a request that has a rate limit of its own.
        """
        httpx = sdk("httpx", self._cloud)
        tries, pauses, deadline = 1 if once else _TRIES, THROTTLED.pauses(), None
        while True:
            pause = next(pauses)
            try:
                answer = self._send(method, url, body, [one for one in (pace, self._pace) if one])
            except httpx.HTTPError as error:
                if (tries := tries - 1) == 0:
                    raise self._unreachable(str(error) or type(error).__name__) from None
            else:
                status, data = answer.status_code, _decoded(answer)
                if status < 300:
                    return data
                if status == 404 and absent:
                    return None
                if _is_rate_limit(status, data):
                    deadline = deadline or time.monotonic() + THROTTLED_FOR
                    if (asked := answer.headers.get("Retry-After", "")).isdigit():
                        pause = int(asked)
                    if time.monotonic() + pause > deadline:
                        raise self._unreachable("its rate limit is used up")
                elif status < 500:
                    raise self._refusal(status, data)
                elif (tries := tries - 1) == 0:
                    failure = self._refusal(status, data)
                    failure.is_definite = False
                    raise failure
            time.sleep(pause)

    def _send(self, method: str, url: str, body: object, paces: Sequence[Pace]) -> Any:
        with self._lock:
            self._client = self._client or sdk("httpx", self._cloud).Client(timeout=150)
            headers = {"Authorization": f"Bearer {self._token()}"}
        with contextlib.ExitStack() as waiting:
            for pace in paces:
                waiting.enter_context(pace)
        return self._client.request(method, url, json=body, headers=headers)

    def _unreachable(self, problem: str) -> UnreachableError:
        return UnreachableError(f"{self._cloud} is unreachable ({problem})")


def _is_rate_limit(status: int, data: Any) -> bool:
    """Google also answers 429 when a quota or its stock is used up."""
    text = str(data).lower()
    if re.search(r"rate_?limit_?exceeded", text):
        return status in (403, 429)
    return status == 429 and "capacity" not in text and "resource_exhausted" not in text


def _decoded(answer: Any) -> Any:
    try:
        return answer.json() if answer.content else {}
    except ValueError:
        if answer.status_code < 300:
            raise UnreachableError(f"{answer.url.host} answered with something that is no JSON") from None
        return {"error": {"message": answer.text[:200]}}
