"""Pages through the jobs. It asks no node, and takes no longer for a long record."""

from collections import Counter

from farcast.lifecycle import summaries
from farcast.model.listing import Choices, JobFilter, JobPage
from farcast.store.store import Store

_GROUPS_OFFERED = 50


def page(store: Store, wanted: JobFilter, before: float | None, limit: int) -> JobPage:
    """Without a filter, a sweep or suite is one row. A filter finds single jobs, theirs among them."""
    before = float("inf") if before is None else before
    rows = store.jobs.matching(wanted, before, limit + 1)
    if wanted == JobFilter():
        oldest = rows[-1].created if len(rows) > limit else 0
        groups = [group for group in store.groups.before(before, limit + 1) if group.created >= oldest]
        rows += [summaries.status_of(store, group) for group in groups]
        rows.sort(key=lambda row: -row.created)
    return JobPage(rows[:limit], rows[limit - 1].created if len(rows) > limit else None)


def choices(store: Store) -> Choices:
    unfinished = Counter(job.state for job in store.jobs.open() if job.active)
    unfinished["paused"] = store.jobs.count_paused()
    return Choices(
        targets=store.jobs.distinct("target"),
        projects=store.jobs.distinct("project"),
        groups={group.id: group.name for group in store.groups.newest(_GROUPS_OFFERED)},
        unfinished=dict(+unfinished),
    )
