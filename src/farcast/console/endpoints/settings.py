"""Secrets, buckets and targets."""

from typing import Annotated

from fastapi import Query
from pydantic import Field

from farcast.console.backend import Shared
from farcast.console.endpoints.routing import Api, Body, Done
from farcast.model.buckets import BucketStatus
from farcast.model.status import Finding

api = Api("Settings")


class SecretValue(Body):
    value: str


class BucketName(Body):
    url: str = Field(description="`s3://BUCKET`, `gs://BUCKET` or `az://CONTAINER`, maybe with a prefix.")


class NewBucket(BucketName):
    endpoint: str | None = None
    writable: bool = Field(False, description="Test writing too.")
    login: dict[str, str] = Field({}, description="Secrets by name. Without any, those that are there are tried.")


@api.route("GET", "/secrets")
def list_secrets(backend: Shared) -> dict[str, float]:
    """The secrets' names, each with the time when it was set. No request returns a value."""
    return backend.client.secrets()


@api.route("PUT", "/secrets/{name}")
def set_secret(backend: Shared, name: str, body: SecretValue) -> Done:
    """Adds or replaces a secret."""
    backend.client.set_secret(name, body.value)
    return Done([])


@api.route("DELETE", "/secrets/{name}")
def delete_secret(backend: Shared, name: str) -> Done:
    """Deletes a secret. Jobs that are running keep their copy."""
    backend.client.remove_secret(name)
    return Done([])


@api.route("GET", "/buckets")
def list_buckets(backend: Shared) -> list[BucketStatus]:
    """Lists the buckets, each with the result of its last test."""
    return backend.client.buckets()


@api.route("POST", "/buckets", waits=True)
def add_bucket(backend: Shared, body: NewBucket) -> BucketStatus:
    """Tests a bucket. Only if that works does `login` replace the secrets of its vendor."""
    return backend.client.add_bucket(body.url, body.login, endpoint=body.endpoint, writable=body.writable)


@api.route("POST", "/buckets/test", waits=True)
def test_bucket(backend: Shared, body: BucketName) -> BucketStatus:
    """Tests a bucket again. A failure is returned in `problem`."""
    return backend.client.test_bucket(body.url)


@api.route("POST", "/buckets/remove")
def remove_bucket(backend: Shared, body: BucketName) -> Done:
    """Takes a bucket off the list. Its data and the secrets stay."""
    backend.client.remove_bucket(body.url)
    return Done([])


@api.route("GET", "/targets")
def list_targets(backend: Shared) -> list[str]:
    """This machine, and those in the configuration."""
    return backend.client.targets()


@api.route("GET", "/doctor", waits=True)
def examine_targets(backend: Shared, target: Annotated[list[str] | None, Query()] = None) -> list[Finding]:
    """What `farcast doctor` finds."""
    with backend.recording_client() as (client, _):
        return client.doctor(target or ())
