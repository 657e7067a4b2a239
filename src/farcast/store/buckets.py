"""The list of buckets that the user has granted access to. Their credentials are among the secrets."""

import os

import msgspec

from farcast.model.buckets import BucketStatus
from farcast.runner.shared.files import Lock, replace_file
from farcast.store.documents import read_document
from farcast.store.home import Home

FORMAT = 1


class _File(msgspec.Struct):
    format: int
    buckets: list[BucketStatus] = []


class Buckets:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = os.path.join(home.path, "buckets.json")

    def all(self) -> list[BucketStatus]:
        stored = read_document(self._path, _File, FORMAT, "Remove it: the secrets stay.")
        return stored.buckets if stored else []

    def put(self, url: str, status: BucketStatus | None) -> None:
        with Lock(self._home.file("locks", "buckets")):
            kept = [bucket for bucket in self.all() if bucket.url != url] + ([status] if status else [])
            kept.sort(key=lambda bucket: bucket.url)
            replace_file(self._path, msgspec.json.encode(_File(FORMAT, kept)))
