"""What a client and the nodes of a Ray job each work out for themselves, from the token of the head's launch."""

from __future__ import annotations

import hmac

OF_ANOTHER_CLUSTER = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_API_SERVER_ADDRESS", "RAY_JOB_ID", "RAY_RAYLET_PID")
"""Variables that a job inherits on a Ray cluster or from a login, and that would mislead its own Ray."""


def derived(token: str, purpose: str) -> str:
    return hmac.digest(token.encode(), f"ray {purpose}".encode(), "sha256").hex()


def auth_token(token: str) -> str:
    return derived(token, "auth")


def control_key(token: str) -> bytes:
    """What a client or the autoscaler logs in to `RayControl` with. Released runners derive it from this word."""
    return derived(token, "desk").encode()


def refusal(attempt: int, worker: int) -> str:
    """The file in the head's folder that says why a worker will not come."""
    return f"worker-{attempt}-{worker}.refused"


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
