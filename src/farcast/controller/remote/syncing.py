"""The client's side while a controller drives: it copies that one's records, and takes over at its end."""

import contextlib
import os

from farcast.controller.remote import files
from farcast.controller.remote.handing import HANDING
from farcast.controller.remote.recovery import recover
from farcast.fleet.machines import Machines
from farcast.lifecycle.cancel import cancel
from farcast.lifecycle.context import Context
from farcast.lifecycle.finalize import finalize
from farcast.lifecycle.journals import logs
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.reconcile import QUICK_TIMEOUT, reconcile
from farcast.model.errors import FarcastError, InfrastructureError, UnreachableError
from farcast.model.events import LogChunk
from farcast.model.record import JobRecord
from farcast.runner.shared.files import is_held, list_folder, private_folder, read_file, remove_tree, replace_file
from farcast.schedulers.base import ANSWER_TIMEOUT
from farcast.schedulers.capabilities import WithQueue
from farcast.store import transfer
from farcast.store.controllers import Control
from farcast.store.rentals import Rentals
from farcast.store.store import Store
from farcast.transport.agent import AgentSession
from farcast.workloads import planned


def sync(context: Context, job: str, *, quick: bool) -> None:
    """Makes one look at a controller, unless another command is at it. A `quick` look starts no stopped machine."""
    if not (lock := context.job_lock(job, "control")).acquire(wait=False):
        return
    with lock:
        control = context.controllers.get(job)
        assert control is not None
        if not control.has_ended and not is_held(context.job_file(job, HANDING)):
            _look(context, control, quick=quick)
        if (control := context.controllers.get(job)) and control.has_ended:
            for cancelled in control.cancels:
                planned.cancel(context, cancelled)
            context.controllers.clear_cancels(job)


def is_under_way(context: NodeContext, job: str) -> bool:
    """Returns whether there is nothing more to wait for at a controller's start. A batch queue may take hours."""
    record, control = context.jobs.record(job), context.controllers.get(job)
    is_queued = record.state == "queued" and isinstance(context.scheduler(record.launch.target), WithQueue)
    return is_queued or not control or control.has_ended or os.path.exists(context.job_file(job, files.PROGRESS))


def require_begun(context: NodeContext, job: str) -> None:
    """Raises if the controller has failed. One that got as far as running says why in its last line."""
    if (record := context.jobs.record(job)).active or record.code == "succeeded":
        return
    if not (record.ran and record.exit_code):
        raise InfrastructureError(f"the controller did not start: {record.reason or record.state}")
    log = b"".join(event.data for event in logs.read(context, [record.launch], 0, 5) if isinstance(event, LogChunk))
    last = log.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
    raise InfrastructureError(last or f"the controller has ended: {record.reason}")


def _look(context: Context, control: Control, *, quick: bool) -> None:
    if not context.jobs.launches(control.job):  # The command that was to submit it has failed or died.
        _end(context, control)
        return
    reconcile(context, [control.job], quick=quick)
    record = context.jobs.record(control.job)
    if not record.active:
        _take_over(context, control, record, quick=quick)
    elif record.started and not record.unreachable:
        with contextlib.suppress(UnreachableError):  # The next look at its job records that.
            _exchange(context, control, record, quick=quick)
    elif record.unreachable:
        context.warn_once(
            f"the controller of {control.work} does not answer ({record.unreachable.rstrip('.')}). If its machine is "
            f"gone for good, `farcast cancel --force {control.job}` takes the work back."
        )
    elif control.cancels:
        cancel(context, control.job)


def _exchange(context: Context, control: Control, record: JobRecord, *, quick: bool) -> None:
    route, folder = context.route(record.launch, 0), record.launch.folder(0)
    timeout = QUICK_TIMEOUT if quick else ANSWER_TIMEOUT
    agent = context.agent(route, may_prompt=not quick, timeout=timeout)
    for cancelled in control.cancels:
        agent.write_job_file(folder=folder, name=files.CANCEL + cancelled, text="")
    stamp = read_file(path := context.job_file(control.job, files.PROGRESS))
    with context.sessions.borrow(route, may_prompt=not quick) as session:
        copy = AgentSession(session, timeout=timeout).read_job_file(
            folder=folder, name=files.PROGRESS, unless=stamp.decode() if stamp else None
        )
    if copy:
        with transfer.unpacked(copy[1], context.home.folder()) as source:
            _copy(source, context, control, is_final=False)
        replace_file(path, copy[0].encode())


def _take_over(context: Context, control: Control, record: JobRecord, *, quick: bool) -> None:
    """The controller's outputs are its last records, and the logs and outputs of the nodes that it has given back."""
    if record.outputs == "waiting":
        if quick and context.scheduler(record.launch.target).is_stopped(record.launch, 0):
            context.warn_once(f"the controller of {control.work} has stopped. `farcast wait {control.work}` starts it.")
            return
        finalize(context, control.job, quiet=True)
    if record.code not in ("succeeded", "cancelled") and os.path.exists(context.job_file(control.job, files.PROGRESS)):
        context.warn(
            f"the controller of {control.work} has ended early ({record.reason}), so commands carry the work on. "
            f"`farcast logs {control.job}` has its log."
        )
    home = context.jobs.submission(control.job).outputs_path(control.job)
    if os.path.exists(os.path.join(home, "state.db")) and context.jobs.get(control.job).outputs == "delivered":
        with transfer.opened(home) as source:
            _copy(source, context, control, is_final=True)
        _move_files(home, context.home.path)
        _end(context, control)
    elif record.started or record.code == "given_up":
        recover(context, control, lambda: _end(context, control))
    else:
        _end(context, control)
    remove_tree(home)


def _copy(source: Store, context: Context, control: Control, *, is_final: bool) -> None:
    """A job that the controller is done with has become the client's again, and its record here is the newer."""
    own = {record.id for record in context.jobs.of_work(control.work) if not record.controller}
    jobs = {record.id for record in source.jobs.of_work(control.work)}
    for rental in Rentals(source.home).all():
        transfer.copy_rental(source, context, rental, jobs, control.job)
        known = context.fleet.rentals.get(rental.id)
        if known and known.state == "running":
            with contextlib.suppress(FarcastError):  # The next look at its job says so.
                Machines(context.fleet, rental.id).find_addresses()
    transfer.copy_records(source, context, [control.work], without=own)
    if is_final:
        for name in os.listdir(source.home.folder("jobs")):
            if name not in jobs or name in own:
                remove_tree(os.path.join(source.home.path, "jobs", name))


def _move_files(source: str, home: str) -> None:
    """Moves the copies of job folders and of logs. Those that the client has saved itself may be less complete."""
    for name in list_folder(kept := os.path.join(source, "kept", "jobs")):
        remove_tree(goal := os.path.join(private_folder(os.path.join(home, "kept", "jobs")), name))
        os.rename(os.path.join(kept, name), goal)
    for job in list_folder(jobs := os.path.join(source, "jobs")):
        for file in os.scandir(os.path.join(jobs, job)):
            goal = os.path.join(private_folder(os.path.join(home, "jobs", job)), file.name)
            if file.stat().st_size or not os.path.exists(goal):  # A lock is empty, and may be held.
                os.replace(file, goal)


def _end(context: Context, control: Control) -> None:
    for rental in context.fleet.rentals.active():
        if rental.controller == control.job:
            context.fleet.rentals.change(rental.id, lambda _: {"controller": None})
    context.controllers.end(control.job)
