"""Tests a job's buckets from the client, with the program and the settings that its nodes will use."""

import json
import os
import time
from typing import TYPE_CHECKING

from farcast.lifecycle.context import HomeContext
from farcast.model.errors import InfrastructureError, InputError
from farcast.model.job import Input, Job, Output
from farcast.model.transfers import is_web, remote_transfers, shown, store_key, url_of
from farcast.model.units import format_duration
from farcast.runner.protocol import PRIVATE
from farcast.runner.shared import releases
from farcast.runner.shared.rclone import Bucket, BucketError
from farcast.transport.parallel import try_each

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Private

_LONG_JOB = 86400


def test_buckets(context: HomeContext, job: Job, secrets: dict[str, str]) -> None:
    """Raises InputError with every problem that it finds."""
    private: Private = json.loads(secrets.get(PRIVATE, '{"stores": {}}'))
    transfers = [transfer for transfer in remote_transfers(job) if transfer.credentials == "client"]
    program = _rclone(context, private) if any(not is_web(url_of(transfer)) for transfer in transfers) else None

    def test(transfer: Input | Output) -> None:
        try:
            if is_web(url_of(transfer)):
                _test_web(transfer)
            elif program:
                _test_bucket(Bucket(program, private["stores"][store_key(transfer)]), transfer)
        except BucketError as error:
            if error.kind == "away":
                raise InfrastructureError(f"{error}. If only the nodes can, say `credentials: node`.") from None
            raise InputError(f"{error}.") from None

    if problems := [problem for problem in try_each(test, dict.fromkeys(transfers)).values() if problem]:
        kind = InputError if any(isinstance(problem, InputError) for problem in problems) else InfrastructureError
        raise kind("\n".join(dict.fromkeys(map(str, problems))))
    for key, expires in private.get("expiry", {}).items():
        if (left := expires - time.time()) < (job.timeout or _LONG_JOB):
            context.warn(
                f"the credentials for {private['stores'][key]['url']} expire in {format_duration(max(0, left))}. "
                "After that a mount fails, and an upload pauses the job until `farcast resume` brings new ones."
            )


def _rclone(context: HomeContext, private: "Private") -> str | None:
    tools = os.path.join(context.home.path, "tools")
    try:
        return releases.obtain(tools, private["release"])
    except releases.ReleaseError as error:
        context.warn(f"the buckets are not tested before the job starts, since that takes rclone here: {error}.")
        return None


def _test_web(transfer: Input | Output) -> None:
    from farcast.runner.shared import web

    if isinstance(transfer, Output) or transfer.writable:
        raise InputError(f"{shown(url_of(transfer))} is no bucket, so nothing can be written to it. Name a bucket.")
    web.test(transfer.source, shown(transfer.source))


def _test_bucket(bucket: Bucket, transfer: Input | Output) -> None:
    if isinstance(transfer, Input):
        bucket.test_reading(may_be_empty=transfer.writable, create=transfer.create)
        if transfer.mode == "stream" and bucket.is_file():
            raise InputError(f"{bucket.url} is one file, and only a folder can be mounted. Use `mode: copy`.")
    elif transfer.restore:
        bucket.test_reading(may_be_empty=True)
    if isinstance(transfer, Output) or transfer.writable:
        bucket.test_writing()
