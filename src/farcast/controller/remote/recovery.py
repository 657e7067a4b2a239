"""Takes work back from a controller whose last records are lost with its machine, so that nothing runs twice.

The client has the copy that it last fetched. The nodes and the clouds know what the controller has launched since.
"""

from collections.abc import Callable, Iterable

from farcast.fleet import accounts, is_for_rent, reaping, rental_of
from farcast.fleet.context import Fleet
from farcast.lifecycle import inventory
from farcast.lifecycle.context import Context
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.observations import LaunchFound, NoMoreLaunches
from farcast.lifecycle.targets import Targets
from farcast.model.errors import UnreachableError
from farcast.model.launch import Target
from farcast.store.controllers import Control
from farcast.workloads import planned


def recover(context: Context, control: Control, take_back: Callable[[], None]) -> None:
    """Goes on with a job's later launch. If it finds anything else that has no record, nothing more is launched."""
    work = control.work
    plan = planned.unfinished(context, work)
    records = {record.id: record for record in context.jobs.of_work(work)}
    places = [record.launch.target for record in records.values()]
    places += [Targets(context).get(name, submission.job) for submission, name in (plan.to_come() if plan else ())]
    ours = {*records, *(plan.job_ids() if plan else ())}
    later, unknown = [], []
    for name in {target.name for target in places if not is_for_rent(target)}:
        for found in inventory.find(context, name):
            job, group = found.status.id, found.status.group or ""
            if job in records and found.launch.attempt > records[job].launch.attempt:
                later.append(found.launch)
            elif job not in records and (job in ours or group.startswith(work)):
                unknown.append(f"job {job}, which `farcast adopt {job} --on {name}` follows")
    if clouds := _clouds(context.fleet, places):
        search = reaping.search(context.fleet, force=True, disks=False, only=clouds)
        if unread := search.unread.keys() - search.closed:  # It had this login, and so has nothing in a closed region.
            raise UnreachableError(f"the controller of {work} is lost, and {min(unread)} cannot be searched.")
        unknown += [f"{stray}, which `farcast gc --force` deletes" for stray in search.doomed if stray.kind != "disk"]
    if unknown and plan:
        plan.halt("never started: its controller was lost")
    with context.database.transaction():  # A command that saw the work without these findings could launch it again.
        take_back()
        for launch in later:
            writer.apply(context.jobs, launch.job, LaunchFound(launch))
        for job in records if unknown else ():
            writer.apply(context.jobs, job, NoMoreLaunches())
    if unknown:
        context.warn(
            f"the controller of {work} is lost with its records, so nothing more of that is launched. "
            f"It may have left {'; '.join(unknown)}."
        )


def _clouds(fleet: Fleet, places: Iterable[Target]) -> set[str]:
    """Returns the clouds at which the work may have rented, for these targets or in place of their machines."""
    found = set[str]()
    for target in filter(is_for_rent, places):
        rental = fleet.rentals.get(rental_of(target) or "")
        found.update(accounts.meant_by(target.name), (offer.target for offer in (rental.confirmed if rental else ())))
    return found
