"""Closes a job's folder. Its supervisor does that, or whoever finds that the supervisor is gone."""

from __future__ import annotations

import contextlib
import os

from farcast.runner.protocol import PRIVATE_FILES
from farcast.runner.protocol.manifest import EMPTY_FOLDER
from farcast.runner.protocol.outcomes import last_attempt, outcome, reported_ending
from farcast.runner.resources.leases import Queue
from farcast.runner.resources.processes import Family
from farcast.runner.resources.recovery import end_orphans
from farcast.runner.shared.entries import DIGEST, NUMBER, SIZE
from farcast.runner.shared.files import list_folder, remove_file, remove_tree
from farcast.runner.storage import outputs
from farcast.runner.storage.faults import UnlessReadOnly
from farcast.runner.storage.record import Record
from farcast.runner.storage.root import BASELINE, CONTAINER, MOUNTS, REGISTRY_LOGIN, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.events import Ended, Event
    from farcast.runner.protocol.spec import Outcome
    from farcast.runner.storage.root import JobFolder, Root

_GRACE_WITHOUT_SUPERVISOR = 3
_MOST_OMITTED = 20


def close(
    folder: JobFolder,
    record: Record,
    result: Outcome,
    attempt: int,
    release: Callable[[], None] | None = None,
    deliver: Callable[[], str | None] | None = None,
    beat: Callable[[], None] = lambda: None,
) -> None:
    """No process of the job may be left. `release` frees the workspace, before anyone is told that the job is over.

    `deliver` uploads the outputs that go to buckets, and returns why it could not. Without it, they are left.
    """
    from farcast.runner.storage import sealing

    remove_file(folder.file("secrets.json"))
    record.event("decided", **result, attempt=attempt)
    clear_leftovers(folder, record, supervised=deliver is not None)
    sealing.seal_last(folder, beat)
    sealed = outputs.sealed(folder)
    files = [entry for entry in sealed["files"] if entry[DIGEST] != EMPTY_FOLDER]
    remarks = {
        "omitted": _first(sealed["omitted"]),
        "unmatched": _unmatched(folder, {entry[NUMBER] for entry in files}),
    }
    if release:
        release()
    with contextlib.suppress(OSError):  # On a full disk; a dead job's ticket is dropped by the next one to look.
        Queue(folder.root).leave(folder.name)
    if record.dropped:
        record.notice(f"{record.dropped:,} bytes of the log were dropped because the disk was full")
    paused = deliver() if deliver else _left_undelivered(folder)
    uploaded = read_json(folder.file(outputs.UPLOADED)) or {}
    sizes = [entry[SIZE] for entry in files if str(entry[NUMBER]) not in uploaded]
    arrived = [delivery for delivery in uploaded.values() if delivery["files"]]
    delivery = {
        "files": len(sizes) + len(sealed["unreadable"]),
        "bytes": sum(sizes),
        "uploaded": arrived,
        "paused": paused,
    }
    record.event("ended", **result, attempt=attempt, **delivery, **remarks)


def _first(sentences: list[str]) -> list[str]:
    """The end of a job has to fit into the room that is kept for it on a full disk."""
    first = [sentence[:300] for sentence in sentences[:_MOST_OMITTED]]
    more = len(sentences) - len(first)
    return [*first, f"{more:,} more links and special files are like these"] if more else first


def _unmatched(folder: JobFolder, matched: set[int]) -> dict[str, str]:
    spec = folder.spec()
    if spec is None or matched.issuperset(range(1, len(spec["outputs"]) + 1)):
        return {}
    has_run = any(event.get("phase") == "run" for event in folder.events())
    if spec["lane"]:
        has_run = any(name.isdigit() for name in list_folder(outputs.output_dir(folder)))
    if not (has_run or spec["rank"]):
        return {}
    from farcast.runner.job import unmatched

    return unmatched.sentences(spec, matched, folder.workspace())


def clear_leftovers(folder: JobFolder, record: Record, *, supervised: bool) -> None:
    if folder.has(CONTAINER) or folder.has(REGISTRY_LOGIN):
        from farcast.runner.containers import leftovers

        leftovers.clear(folder, record.notice, stopped=supervised)
    if folder.has(MOUNTS):
        from farcast.runner.buckets import mounts

        mounts.clear(folder, record.notice)
    if folder.has(PRIVATE_FILES):
        remove_tree(folder.file(PRIVATE_FILES))
    folder.remove_temporary()


def _left_undelivered(folder: JobFolder) -> str | None:
    spec, uploaded = folder.spec(), read_json(folder.file(outputs.UPLOADED)) or {}
    if spec is None or spec.get("offline"):
        return None
    due = {output["number"] for output in spec.get("remote_outputs", ())} - set(map(int, uploaded))
    if due and any(entry[NUMBER] in due for _, entry in outputs.listing(folder)):
        return "its runner ended before it had uploaded them"
    return None


def close_abandoned(folder: JobFolder, reason: Outcome | None, family: Family) -> None:
    """Closes the folder of a dead supervisor. `reason` is the outcome, unless the supervisor had decided one."""
    family.end(_GRACE_WITHOUT_SUPERVISOR)
    events, spec = folder.events(), folder.spec()
    attempt = max(spec["attempt"] if spec else 1, last_attempt(events))
    if reason is None:
        reason = outcome("lost", "its runner is gone: it was killed, or the machine restarted", spec and spec["rank"])
    with Record(folder) as record:
        close(folder, record, _decided(events) or reason, attempt)


def cancel(folder: JobFolder) -> None:
    """Cancels a job. This also works before the job has arrived, and then it never starts."""
    if folder.is_gone():
        end_orphans(folder.root)
    with folder.guard():
        folder.mark("cancel")
        close_if_new(folder, outcome("cancelled"))
    folder.nudge()


def close_if_new(folder: JobFolder, reason: Outcome) -> None:
    """Ends a job that no runner has taken. The caller holds the folder's guard."""
    if folder.is_new():
        with Record(folder) as record:
            close(folder, record, reason, spec["attempt"] if (spec := folder.spec()) else 1)


def finalize(folder: JobFolder, reason: Outcome | None = None) -> None:
    """Closes the folder if its runner has died. With `reason`, the job's scheduler vouches that it has."""

    def abandoned() -> bool:
        return (reason is not None or not folder.is_alive()) and folder.ending() is None

    if folder.has("spec.json") and (reason is not None or folder.has("owner.json")) and abandoned():
        with folder.guard():
            if abandoned():
                close_abandoned(folder, reason, Family(folder.name, adopting=False))


def report(folder: JobFolder, reason: Outcome | None = None) -> list[Event] | None:
    """Finalizes the folder, and returns its events. None means that nothing of the job is on this node."""
    if folder.is_gone():
        end_orphans(folder.root)
        return None
    with UnlessReadOnly() as closing:
        finalize(folder, reason)
    return [*folder.events(), _unwritten_ending(folder)] if closing.was_refused else folder.events()


def _unwritten_ending(folder: JobFolder) -> Ended:
    """The end of a job whose runner is gone, on a disk that cannot record it."""
    spec = folder.spec()
    lost = outcome("lost", "its runner is gone, and its disk is read-only", spec and spec["rank"])
    ending = reported_ending(_decided(folder.events()) or lost)
    has_files = any(files for _, _, files in os.walk(folder.file("outputs")))
    ending["files"] = int(has_files or is_unsealed(folder))
    return ending


def is_unsealed(folder: JobFolder) -> bool:
    """Whether the job's `outputs` have yet to be taken from the places where it wrote them."""
    spec = folder.spec()
    return bool(spec and spec["outputs"]) and folder.has(BASELINE)


def _decided(events: list[Event]) -> Outcome | None:
    for event in reversed(events):
        if event["event"] == "decided":
            return outcome(event["cause"], event["message"], event["node"], event["exit_code"])
    return None


def finalize_dead(root: Root) -> bool:
    """Frees what dead runners hold in this host's queue. True if there was any."""
    queue = Queue(root)
    dead = [folder for ticket in queue.tickets() if not (folder := root.job(ticket["folder"])).is_alive()]
    for folder in dead:
        finalize(folder)
        queue.leave(folder.name)
    return bool(dead)
