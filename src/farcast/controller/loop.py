"""The loop. Each step reads the records in its scope and starts the work that is due, each piece in a thread.

Between steps it sleeps until work ends, a node sends an event, or something is due.
"""

import contextlib
import math
import queue
import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from farcast.controller import pacing
from farcast.controller.fetching import Fetcher
from farcast.controller.following import Follower, Stream
from farcast.controller.ray_heads import RayHeads
from farcast.controller.scope import Following, Scope
from farcast.controller.tasks import Tasks
from farcast.fleet import has_rentals, rental_of
from farcast.lifecycle import validation
from farcast.lifecycle.actions import attend
from farcast.lifecycle.context import Context
from farcast.lifecycle.journals.feeds import Frames, new_inbox
from farcast.lifecycle.reconcile import Look, advance, reconcile
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.assess import assess
from farcast.lifecycle.state.decide import WAIT_FOR_WORKERS
from farcast.lifecycle.state.observations import Asked
from farcast.model.errors import FarcastError, InputError, StoreError, UnreachableError
from farcast.model.events import Event
from farcast.model.launch import NodeReport
from farcast.model.record import JobRecord
from farcast.model.status import outermost
from farcast.schedulers.capabilities import WithQueue, WithTransientNodes

if TYPE_CHECKING:
    from farcast.lifecycle.clusters import Steps
    from farcast.store.controllers import Control
    from farcast.workloads.planned import Due, Planned

News = tuple[str, Event]
"""A job's id, and an event from its stream."""

_TICK = 1.0
_NOTE_CONTACT_EVERY = 30
_SUBMIT_TRIES = 2
"""The tries at a hand-over to nodes that do not answer, after the first."""
_SYNC_EVERY = 0.5
_UNINTERRUPTED = ("rentals", "look", "plan", "control")
"""The kinds of work that may be renting machines. A timeout lets them finish."""
_AWAITED = (*_UNINTERRUPTED, "fetch", "live", "trials", "workers", "driver")
"""The kinds of work that the loop does not end before."""


class Controller:
    def __init__(self, context: Context, scope: Scope, plans: "Sequence[Planned]" = ()) -> None:
        """`plans` are the suites and pipelines that this command has begun. The loop loads any others in its scope."""
        self._context = context
        self._scope = scope
        self._inbox = new_inbox()
        self._tasks = Tasks(self._wake)
        self._pacer = pacing.Pacer(scope.lifetime)
        self._heads = RayHeads(context, scope, self._tasks)
        self.fetcher = Fetcher(context, scope, self._tasks)
        self._plans = {plan.id: plan for plan in plans}
        self._followers: dict[str, Follower] = {}
        self._looking: set[str] = set()
        self._news: list[News] = []
        self._began, self._tick = writer.now(), time.monotonic() + _TICK
        self._is_pending = True

    def run(self, deadline: float | None = None) -> Generator[News | None, None, None]:
        """Yields the events of the streams, and None after each step. Raises TimeoutError at `deadline`.

        It closes the streams at its end, so a controller runs only once.
        """
        try:
            while True:
                yield from self.step()
                yield None
                if not (self._is_pending or self._tasks.running(*_AWAITED)):
                    return
                if deadline is not None and time.monotonic() >= deadline:
                    self._tasks.join(*_UNINTERRUPTED)
                    if (
                        self._unfinished()
                        or self._sync()
                        or any(r.active and self._scope.names(r) for r in self._records())
                    ):
                        raise TimeoutError
                    deadline = None
                yield from self._sleep(min(self._tasks.due, self._tick, deadline or math.inf))
        finally:
            for follower in self._followers.values():
                if follower.stream:
                    follower.stream.feeds.close()

    def step(self) -> Iterator[News]:
        """Starts what is due, and returns at once."""
        scope = self._scope
        if is_tick := time.monotonic() >= self._tick:
            self._tick = time.monotonic() + _TICK

        # 1. Take in the results of the work that has ended.
        for error in self._tasks.finish():
            if not isinstance(error, FarcastError) or (scope.waits and isinstance(error, InputError | StoreError)):
                raise error
            self._context.warn(str(error))
        news, self._news = self._news, []
        yield from news

        # 2. Check on the rentals. A listing does that first, since the clouds' word explains silent nodes.
        if scope.rentals and has_rentals(self._context.home.path):
            self._tasks.start(("rentals",), self._reap, every=scope.interval(60))
            if scope.lifetime == "once" and self._tasks.running("rentals"):
                return

        # 3. Look at the jobs: through their controllers, their streams if they are followed, or by polling.
        controls = self._sync()
        driven = {control.work for control in controls}
        plans = [self._plan(group) for group in self._unfinished() if group not in driven]
        known = self._records()
        for record in known:
            yield from self._follow(record, is_tick=is_tick)
        records = [record for record in known if not record.controller]
        self._poll(records)

        # 4. Let the workloads create the jobs that are due.
        self._heads.serve(records)
        for plan in plans:
            self._carry_on(plan)

        # 5. Bring home what has ended, and what running jobs deliver as they go.
        self.fetcher.start_due(records)

        unfinished = [*driven, *(plan.id for plan in plans if not plan.is_left_to_client())]
        has_plan = scope.lifetime == "ended" and any(one in scope.jobs or scope.has_group(one) for one in unfinished)
        self._is_pending = has_plan or any(map(self._is_awaited, known))
        if scope.lifetime == "forever":
            self._forget(records)

    def _sync(self) -> "list[Control]":
        """Copies the records of the controllers that drive anything in scope, and returns those controllers."""
        context, scope = self._context, self._scope
        if not (controls := context.controllers.unsettled()):
            return []
        from farcast.controller.remote import syncing

        wanted = {outermost(one) for one in (*scope.jobs, *scope.groups, *self._awaited())}
        wanted.update(record.controller or "" for record in context.jobs.records(scope.jobs))
        controls = [one for one in controls if scope.everything or {one.job, one.work} & wanted]
        for control in controls:
            targets = (record.launch.target for record in context.jobs.records([control.job]))
            is_queued = any(context.has_capability(target, WithQueue) for target in targets)
            every = scope.interval(10 if is_queued or not scope.waits else _SYNC_EVERY)
            work = partial(syncing.sync, context, control.job, quick=not scope.waits)
            self._tasks.start(("control", control.job), work, every=every, news=control.cancels)
        return controls

    def _records(self) -> list[JobRecord]:
        jobs, scope = self._context.jobs, self._scope
        if scope.everything:
            return jobs.unsettled()
        awaited = self._awaited()
        return jobs.records([*scope.jobs, *awaited], [*scope.groups, *awaited])

    def _unfinished(self) -> list[str]:
        """Returns the suites and pipelines to carry on."""
        scope = self._scope
        found = self._context.groups.unfinished() if scope.everything or scope.groups else []
        return [group for group in found if scope.everything or group in scope.groups or group in self._awaited()]

    def _awaited(self) -> list[str]:
        """Returns what the pipelines in scope run after. The loop looks at that too."""
        return [one for plan in self._plans.values() for one in plan.awaited]

    def _is_awaited(self, record: JobRecord) -> bool:
        """Returns whether the loop has to go on for this job."""
        scope, follower = self._scope, self._followers.get(record.id)
        if record.controller:
            return scope.lifetime == "ended" and scope.names(record)
        if follower and not follower.is_done(record):
            return scope.names(record) or record.launch.submitted or not self._is_given_up(record)
        if not (record.active and scope.waits and scope.names(record)):
            return self._is_winding_down(record)
        if scope.lifetime == "submitted" and self._is_given_up(record):
            raise UnreachableError(record.unreachable)
        return scope.lifetime == "ended" or not record.launch.submitted or self._heads.lacks_first_workers(record)

    def _is_given_up(self, record: JobRecord) -> bool:
        is_cut_off = not record.launch.submitted and record.unreachable is not None
        return is_cut_off and self._pacer.looks_in_vain(record) >= _SUBMIT_TRIES

    def _is_winding_down(self, record: JobRecord) -> bool:
        """A Ray worker ends soon after its head, and the head's machines go soon after that."""
        if not record.active:
            return record.open and self._pacer.wanted_in(record.id) is not None
        heads = self._context.jobs.records([record.parent]) if record.parent and not record.unreachable else []
        noticed = next((head.noticed for head in heads if head.id == record.parent), None)
        return noticed is not None and writer.now().since(noticed) < WAIT_FOR_WORKERS and not self._is_teardown(record)

    def _is_teardown(self, record: JobRecord) -> bool:
        return record.parent is not None and not self._context.jobs.submission(record.id).joins

    def _follow(self, record: JobRecord, *, is_tick: bool) -> Iterator[News]:
        if (follower := self._followers.get(record.id) or self._new_follower(record)) is None:
            return
        yield from self._told(record.id, follower.advance(record))
        if (stream := follower.stream) is None:
            if self._pacer.looks_in_vain(record):
                yield from self._told(record.id, follower.explain(record))
            if follower.is_done(record) and not self._scope.names(record):
                self._end_teardown(record.id)
            return
        if record.controller and record.active and record.launch.attempt == stream.launch.attempt:
            return  # Only the controller draws conclusions from what the nodes say.
        self._heads.looks[record.id] = Look(stream.launch, stream.reports[0])
        key, then = ("look", record.id), partial(self._looked, [record.id])
        if stream.is_over(record):
            if self._tasks.start(key, partial(self._conclude, stream), then=then):
                self._looking.add(record.id)
                stream.feeds.close()
                follower.stream = None
            return
        reports = stream.reports
        if is_tick and stream.has_heard_all and not ((found := assess(stream.launch, reports)) and found.cause):
            news, every = (found or reports[0], record.cancel), self._pacer.wanted_in(record.id) or _NOTE_CONTACT_EVERY
            self._tasks.start(key, partial(self._advance, stream, reports), every=every, news=news, then=then)
        if (moment := stream.next_question()) is not None and self._tasks.is_due(moment):
            self._tasks.start(("ask", record.id), partial(self._ask, stream), then=partial(self._asked, stream))

    def _new_follower(self, record: JobRecord) -> Follower | None:
        """A teardown is followed by the command that has started it, and by those that wait for its job."""
        scope = self._scope
        if scope.names(record):
            following = scope.following if scope.following and (record.active or scope.following.replays) else None
            if following and not following.trial_workers and record.group not in scope.groups:
                following = None
        else:
            is_ours = scope.lifetime == "ended" or (scope.lifetime == "once" and record.created >= self._began.wall)
            following = Following() if is_ours and record.active and self._is_teardown(record) else None
        if following:
            self._followers[record.id] = Follower(self._context, record, following, self._inbox)
        return self._followers.get(record.id)

    def _end_teardown(self, job: str) -> None:
        from farcast.lifecycle.actions.teardown import problem

        del self._followers[job]
        if message := problem(self._context.jobs.get(job)):
            self._context.warn(message)

    def _told(self, job: str, events: Iterator[Event]) -> Iterator[News]:
        """The events of a teardown go to the client's listener, since they are no part of its job's log."""
        is_own = None
        for event in events:
            if is_own is None:
                is_own = job in self._scope.jobs or self._scope.has_group(self._context.jobs.get(job).group or "")
            if is_own:
                yield job, event
            else:
                self._context.listener(event)

    def _advance(self, stream: Stream, reports: Sequence[NodeReport]) -> list[Look]:
        return [advance(self._context, stream.launch, reports)]

    def _conclude(self, stream: Stream) -> list[Look]:
        return self._advance(stream, stream.final_reports())

    def _ask(self, stream: Stream) -> list[NodeReport] | None:
        with contextlib.suppress(FarcastError):  # The feeds report a target that cannot be reached.
            return stream.ask_scheduler()
        return None

    def _asked(self, stream: Stream, told: list[NodeReport] | None) -> None:
        if told:
            self._news += self._told(stream.launch.job, stream.hear_scheduler(told))

    def _poll(self, records: list[JobRecord]) -> None:
        """The jobs of one target are asked about together, as soon as one of them is due."""
        batches: dict[tuple[object, ...], list[JobRecord]] = {}
        for record in filter(self._is_polled, records):
            target, is_quick = record.launch.target, not (self._scope.waits and self._scope.names(record))
            batches.setdefault((is_quick, target.name, rental_of(target), record.active), []).append(record)
        for key, batch in batches.items():
            is_quick, is_active = bool(key[0]), batch[0].active
            has_queue = self._scope.lifetime != "once" and self._context.has_capability(
                batch[0].launch.target, WithQueue
            )
            pace = partial(self._pacer.due, has_queue=has_queue)
            due = [one for one in batch if self._tasks.is_due(pace(one, is_winding_down=self._is_winding_down(one)))]
            chosen = batch if due and is_active and self._scope.lifetime != "once" else due
            jobs = [record.id for record in chosen]
            look = partial(self._look, chosen, quick=is_quick)
            every = pacing.PER_JOB * len(chosen) if is_active and self._scope.lifetime != "once" else 0
            if chosen and self._tasks.start(("look", *key), look, every=every, then=partial(self._looked, jobs)):
                self._looking.update(jobs)

    def _is_polled(self, record: JobRecord) -> bool:
        scope, follower = self._scope, self._followers.get(record.id)
        if not record.open or record.id in self._looking or (follower and follower.stream):
            return False
        if scope.lifetime == "forever":
            return not attend.is_attended(self._context, record)
        if scope.waits and record.code == "missing_secret" and self._pacer.looks_in_vain(record):
            validation.secrets_again(self._context, record.id)  # It raises what it lacks, which no wait would bring.
        if scope.lifetime == "submitted":
            return scope.names(record) and self._is_awaited(record)
        return scope.lifetime == "once" or record.active or self._is_winding_down(record)

    def _look(self, records: list[JobRecord], *, quick: bool) -> list[Look]:
        jobs = []
        for record in records:
            if record.unreachable and not record.active and record.id not in self._scope.jobs:
                holds_nodes = self._context.has_capability(record.launch.target, WithTransientNodes)
                if not pacing.is_worth_asking(record, holds_nodes=holds_nodes):
                    continue
                writer.apply(self._context.jobs, record.id, Asked())
            jobs.append(record.id)
        return reconcile(self._context, jobs, quick=quick)

    def _looked(self, jobs: list[str], looks: list[Look] | None) -> None:
        found = {look.launch.job: look for look in looks or ()}
        self._heads.looks |= found
        self._looking.difference_update(jobs)
        for job in jobs:
            self._pacer.note(job, found[job].due if job in found else None)

    def _plan(self, group: str) -> "Planned":
        if group not in self._plans:
            from farcast.workloads.planned import load

            self._plans[group] = load(self._context, group)
        return self._plans[group]

    def _carry_on(self, plan: "Planned") -> None:
        every = {"once": math.inf, "submitted": math.inf, "forever": 30}.get(self._scope.lifetime, _TICK)
        for action in plan.due():
            self._tasks.start(
                ("plan", plan.id, action.key), partial(self._take, plan, action), every=every, news=action
            )

    def _take(self, plan: "Planned", action: "Due") -> None:
        take_steps(self._context, plan.take(action))

    def _reap(self) -> None:
        from farcast.fleet.reaping import reap

        reap(self._context.fleet)

    def _forget(self, records: list[JobRecord]) -> None:
        """Drops what is no longer needed, so that a loop which never ends does not grow."""
        jobs, unfinished = {record.id for record in records}, self._unfinished()
        self.fetcher.forget()
        self._pacer.keep_only(jobs)
        self._tasks.forget(pacing.SETTLED)
        self._heads.looks = {job: look for job, look in self._heads.looks.items() if job in jobs}
        self._plans = {group: plan for group, plan in self._plans.items() if group in unfinished}

    def _wake(self) -> None:
        with contextlib.suppress(queue.Full):  # Then the loop is not asleep.
            self._inbox.put_nowait(None)

    def _sleep(self, until: float) -> Iterator[News]:
        """Passes log lines on as they come. Any other news ends the sleep."""
        streams = {one.stream.feeds: one.stream for one in self._followers.values() if one.stream}
        with contextlib.suppress(queue.Empty):
            while entry := self._inbox.get(timeout=max(0, until - time.monotonic())):
                if stream := streams.get(entry[0]):
                    yield from self._told(stream.launch.job, stream.take(entry[1]))
                if not isinstance(entry[1], Frames) or time.monotonic() >= until:
                    return


def complete(context: Context, scope: Scope, plans: "Sequence[Planned]" = ()) -> None:
    """Runs the loop for the scope's lifetime. The events of any streams go to the client's listener."""
    for news in Controller(context, scope, plans).run():
        if news:
            context.listener(news[1])


def take_steps(context: Context, steps: "Steps") -> None:
    """Runs a procedure that has to wait for jobs in between, such as `down`."""
    with contextlib.suppress(StopIteration):
        wanted = next(steps)
        while True:
            try:
                if wanted.is_teardown:
                    complete(context, Scope(lifetime="submitted", jobs=[wanted.job]))
                following = Following(logs=wanted.is_teardown)
                complete(context, Scope(lifetime="ended", jobs=[wanted.job], following=following))
            except FarcastError as error:
                wanted = steps.throw(error)
            else:
                wanted = next(steps)
