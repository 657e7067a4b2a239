"""Whether the jobs that a job has to wait for have succeeded, as far as this node can see."""

from __future__ import annotations

from farcast.runner.protocol.outcomes import outcome
from farcast.runner.protocol.trials import RECORDS
from farcast.runner.storage.root import read_json_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Need, Order, Outcome
    from farcast.runner.storage.root import JobFolder, Root


def verdict(root: Root, order: Order) -> Outcome | None:
    """Returns `succeeded` if the job may start, `skipped` if it never will, and None while it has to wait."""
    for need in reversed(order["needs"]):  # Jobs tend to end in order, so the last is the likeliest to be running.
        if (has_succeeded := _has_succeeded(root, need, order["remote"])) is None:
            return None
        if not has_succeeded:
            return skipped(need)
    return outcome("succeeded")


def skipped(need: Need) -> Outcome:
    return outcome("skipped", f"it needs {need['name']}, which did not succeed")


def folder_of(root: Root, name: str) -> JobFolder:
    """Returns the folder itself if this node sees it, and otherwise the place of its copy."""
    return own if (own := root.job(name)).exists() else root.copy_of(name)


def _has_succeeded(root: Root, need: Need, remote: list[str]) -> bool | None:
    folders, causes = [folder_of(root, name) for name in need["folders"]], set()
    for folder in folders:
        if (ending := folder.ending()) is None:
            return None if folder.exists() or folder.name in remote else False
        causes.add(ending["cause"])
    if need["trials"] is None:
        return causes == {"succeeded"}
    records = (one for folder in folders for one in read_json_lines(folder.file(RECORDS)))
    return len({record["number"] for record in records if record["cause"] == "succeeded"}) == need["trials"]
