"""The loop with the scope and lifetime of each command. The loop itself is imported only if there is work."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from farcast.controller.scope import Following, Scope
from farcast.fleet import has_rentals
from farcast.lifecycle.context import Context
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InfrastructureError, UnreachableError
from farcast.model.events import Event, Notice
from farcast.model.units import abridged

if TYPE_CHECKING:
    from farcast.controller.remote.handing import Request
    from farcast.model.clouds import Consent


def load() -> None:
    """Imports the loop ahead of its use, in time that would otherwise be spent waiting for nodes."""
    import farcast.controller.loop  # noqa: F401


def catch_up(context: Context, *, rentals: bool = True) -> None:
    """Looks at everything once, without a prompt or a long wait, and takes the steps that are due."""
    is_open = context.jobs.needs_a_look() or context.groups.unfinished() or context.controllers.unsettled()
    if is_open or (rentals and has_rentals(context.home.path)):
        _complete(context, Scope(lifetime="once", everything=True, rentals=rentals))


def catch_up_job(context: Context, job: str) -> None:
    if context.jobs.needs_a_look(job) or context.controllers.unsettled():
        _complete(context, Scope(lifetime="once", jobs=[job]))


def catch_up_group(context: Context, group: str) -> None:
    is_open = group in context.groups.unfinished() or any(str(j.group).startswith(group) for j in context.jobs.open())
    if is_open or context.controllers.of(group):
        _complete(context, Scope(lifetime="once", groups=[group]))


def submitted(context: Context, identifier: str) -> str:
    """Waits until the nodes have the job or sweep that has just been recorded. An interrupt withdraws it."""
    from farcast.lifecycle.actions.start import withdraw

    records = context.jobs.of_work(identifier)
    jobs = [record.id for record in records]
    if all(record.launch.submitted for record in records) and not context.jobs.submission(jobs[0]).worker_offers:
        return identifier
    try:
        _complete(context, Scope(lifetime="submitted", jobs=jobs))
        for record in context.jobs.records(jobs):
            if record.code == "not_submitted" and record.id in jobs:
                raise InfrastructureError(record.reason)
    except UnreachableError as error:
        kind = "Job" if identifier in jobs else "Sweep"
        raise UnreachableError(
            f"{error}. {kind} {identifier} is recorded: `farcast wait {identifier}` goes on submitting it, as does "
            f"`farcast jobs`, and `farcast cancel {identifier}` drops it."
        ) from None
    except (KeyboardInterrupt, FarcastError) as error:
        for record in context.jobs.records(jobs):
            withdraw(context, record.launch, error)
        raise
    return identifier


def started(context: Context, group: str, *, is_watched_over: bool = False) -> None:
    """Waits until the nodes have all of a new pipeline that they can take yet. An interrupt or an error cancels it."""
    from farcast.controller.loop import complete
    from farcast.workloads import planned
    from farcast.workloads.pipelines.steps import Pipeline

    pipeline = Pipeline(context, group)
    try:
        complete(context, Scope(lifetime="submitted", groups=[group]), [pipeline])
    except UnreachableError as error:
        raise UnreachableError(
            f"{error}. Pipeline {group} is recorded: `farcast wait {group}` goes on submitting it, as does "
            f"`farcast jobs`, and `farcast cancel {group}` drops it."
        ) from None
    except (KeyboardInterrupt, FarcastError):
        planned.cancel(context, group, force=True)
        raise
    if (names := pipeline.unsubmitted()) and not is_watched_over:
        steps = abridged(names, 3)
        advice = f"`farcast wait {group}` is one, and `--controller TARGET` needs none"
        context.listener(
            Notice(f"The nodes cannot start {steps} by themselves, so that takes an attached command. {advice}.")
        )


def controller_for(context: NodeContext, target: str | None, keys: Sequence[str]) -> "Request | None":
    """Returns the controller that the arguments or `config.yaml` ask for. Call it before anything is launched."""
    if not (target or keys or context.home.mentions("controller")):
        return None
    from farcast.controller.remote.handing import request

    return request(context, target, keys)


def hand_over(context: Context, work: str, wanted: "Request | None", yes: "Consent") -> None:
    """Waits until the controller has taken the work on, or is in a queue. If it fails, the work stays the client's."""
    if wanted is None:
        return
    from farcast.controller.loop import Controller
    from farcast.controller.remote import handing, syncing

    try:
        if (handed := handing.hand_over(context, work, wanted, yes)) is None:
            return
        job, words = handed
        submitted(context, job)
        given = f"It has {', '.join(words)}, until it ends." if words else "It needs no credentials."
        context.listener(Notice(f"The controller of {work} is job {job} on {context.jobs.get(job).target}. {given}"))
        with contextlib.closing(Controller(context, Scope(lifetime="ended", jobs=[work], groups=[work])).run()) as loop:
            next((None for _ in loop if syncing.is_under_way(context, job)), None)
        syncing.require_begun(context, job)
    except FarcastError as error:
        catch_up_job(context, work)
        message = f"{str(error).rstrip('.')}.\n{work} goes on without a controller. `farcast cancel {work}` stops it."
        if not wanted.is_default:
            raise InfrastructureError(message) from None
        context.warn(message)


def tell_controllers(context: Context) -> None:
    """Passes cancellations on to the controllers that drive the work."""
    for control in context.controllers.unsettled():
        if control.cancels:
            from farcast.controller.remote.syncing import sync

            sync(context, control.job, quick=False)


def follow(context: Context, job: str, following: Following, deadline: float | None = None) -> Iterator[Event]:
    """Yields the job's events until it has ended. Raises TimeoutError at the monotonic `deadline`."""
    from farcast.controller.loop import Controller

    if following.node is not None:
        context.jobs.latest_launch(job).require_rank(following.node)
    running = Controller(context, Scope(lifetime="ended", jobs=[job], following=following)).run(deadline)
    try:
        with contextlib.closing(running):
            yield from (news[1] for news in running if news)
    except TimeoutError:
        raise TimeoutError(f"job {job} has not ended yet") from None


def wind_down(context: Context, jobs: Sequence[str]) -> None:
    """Waits for the teardowns that have begun because these jobs' outputs are safe."""
    if served := [job for job in jobs if not context.jobs.get(job).active and context.jobs.open_children(job)]:
        _complete(context, Scope(lifetime="ended", jobs=served))


def down(context: Context, cluster: str, *, force: bool) -> None:
    from farcast.controller.loop import take_steps
    from farcast.lifecycle import clusters

    take_steps(context, clusters.down(context, cluster, force=force))


class Tender:
    """Does for every job what an attached command does for one: notices its end, retries it and fetches its outputs."""

    def __init__(self, context: Context) -> None:
        from farcast.controller.loop import Controller

        scope = Scope(lifetime="forever", everything=True, rentals=True, fetches=True)
        self._controller = Controller(context, scope)

    def tend(self) -> None:
        """Starts what is due, and returns at once. Call it every second or so."""
        for _ in self._controller.step():
            pass


def _complete(context: Context, scope: Scope) -> None:
    from farcast.controller.loop import complete

    complete(context, scope)
