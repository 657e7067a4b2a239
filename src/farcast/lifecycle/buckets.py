"""Tests a bucket as a job would use it, and keeps a login only once it has worked."""

import os
import time
from collections.abc import Mapping

from msgspec.structs import replace

from farcast.data.stores.chain import Variables
from farcast.data.stores.resolve import access_to, store_of
from farcast.lifecycle import credentials
from farcast.lifecycle.context import HomeContext
from farcast.model.buckets import SECRETS, BucketStatus
from farcast.model.errors import FarcastError, InfrastructureError, InputError
from farcast.model.job import Input
from farcast.runner.shared import releases
from farcast.runner.shared.rclone import Bucket, BucketError
from farcast.store.buckets import Buckets


def known(context: HomeContext) -> list[BucketStatus]:
    return Buckets(context.home).all()


def add(context: HomeContext, bucket: BucketStatus, given: Mapping[str, str]) -> BucketStatus:
    scheme = bucket.url.partition("://")[0]
    if scheme not in SECRETS or "?" in bucket.url:
        raise InputError("a bucket is written `s3://BUCKET`, `gs://BUCKET` or `az://CONTAINER`, maybe with a prefix.")
    if unknown := given.keys() - set(SECRETS[scheme]):
        raise InputError(f"{min(unknown)} is no part of a login to {scheme}://. Use {', '.join(SECRETS[scheme])}.")
    login = {name: plain for name, value in given.items() if (plain := value.lstrip("\ufeff").strip())}
    if any("\0" in value or len(value) > 20_000 for value in login.values()):
        raise InputError("a part of the login is no short text. Copy it again.")
    replaced = SECRETS[scheme] if login else ()
    tested = _tested(context, bucket, lambda name: login.get(name) if name in replaced else context.secrets.get(name))
    for name in replaced:
        if name in login:
            context.secrets.set(name, login[name])
        elif name in context.secrets.names():
            context.secrets.remove(name)
    Buckets(context.home).put(bucket.url, tested)
    return tested


def retest(context: HomeContext, url: str) -> BucketStatus:
    bucket = _require(context, url)
    try:
        bucket = _tested(context, bucket, context.secrets.get)
    except FarcastError as error:
        bucket = replace(bucket, tested=time.time(), problem=str(error))
    Buckets(context.home).put(url, bucket)
    return bucket


def forget(context: HomeContext, url: str) -> None:
    Buckets(context.home).put(_require(context, url).url, None)


def _require(context: HomeContext, url: str) -> BucketStatus:
    for bucket in known(context):
        if bucket.url == url:
            return bucket
    raise InputError(f"{url} is not among the buckets. Add it first.")


def _tested(context: HomeContext, status: BucketStatus, secret: credentials.Lookup) -> BucketStatus:
    transfer = Input(source=status.url, endpoint=status.endpoint)
    store = store_of(transfer, access_to(transfer, Variables(secret), writing=status.writable))
    try:
        bucket = Bucket(releases.obtain(os.path.join(context.home.path, "tools"), credentials.release()), store)
        bucket.test_reading(may_be_empty=True)
        if status.writable:
            bucket.test_writing()
    except releases.ReleaseError as error:
        raise InfrastructureError(f"testing a bucket takes rclone: {error}.") from None
    except BucketError as error:
        raise (InfrastructureError if error.kind == "away" else InputError)(f"{error}.") from None
    return replace(status, tested=time.time(), credentials=store["whose"], problem=None)
