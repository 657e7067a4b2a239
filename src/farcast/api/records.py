"""The part of the client that a long-running front needs: pages of jobs, buckets, and a controller for every job."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from farcast.api.clouds import Clouds

if TYPE_CHECKING:
    from farcast.controller.commands import Tender
    from farcast.lifecycle.presence import Presence
    from farcast.model.buckets import BucketStatus
    from farcast.model.listing import Choices, JobFilter, JobPage


class Records(Clouds):
    def job_page(self, wanted: "JobFilter", *, before: float | None = None, limit: int = 50) -> "JobPage":
        """As far as is known without asking. Without a filter, a sweep or suite is one row."""
        from farcast.lifecycle.listing import page

        return page(self._context, wanted, before, max(1, limit))

    def job_choices(self) -> "Choices":
        from farcast.lifecycle.listing import choices

        return choices(self._context)

    def job_counts(self) -> dict[str, int]:
        """By state."""
        return self._context.jobs.count_by_state()

    def buckets(self) -> "list[BucketStatus]":
        from farcast.lifecycle import buckets

        return buckets.known(self._context)

    def add_bucket(
        self, url: str, login: Mapping[str, str] = {}, *, endpoint: str | None = None, writable: bool = False
    ) -> "BucketStatus":
        """Tests the bucket, and raises if that fails. Only then do the secrets in `login` replace its vendor's."""
        from farcast.lifecycle import buckets
        from farcast.model.buckets import BucketStatus

        bucket = BucketStatus(url=url.strip().rstrip("/"), endpoint=(endpoint or "").strip() or None, writable=writable)
        return buckets.add(self._context, bucket, login)

    def test_bucket(self, url: str) -> "BucketStatus":
        """One that has been added, with the credentials of now. A failure is in the result."""
        from farcast.lifecycle import buckets

        return buckets.retest(self._context, url)

    def remove_bucket(self, url: str) -> None:
        """From the list. Its data and the secrets stay."""
        from farcast.lifecycle import buckets

        buckets.forget(self._context, url)

    def tender(self) -> "Tender":
        """While its `tend` is called every second or so, jobs are retried, fetched and reported as if followed."""
        from farcast.controller.commands import Tender

        return Tender(self._context)

    def console_presence(self) -> "Presence":
        from farcast.lifecycle.presence import Presence

        return Presence(self._context)

    def rest(self, seconds: float) -> None:
        """Ends the agents on nodes that have not been asked anything for so long."""
        self._context.sessions.close_idle(seconds)
