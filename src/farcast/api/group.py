"""A submitted sweep, suite or pipeline."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from farcast.api.handle import JobHandle
from farcast.controller import commands
from farcast.lifecycle import summaries
from farcast.lifecycle.context import Context
from farcast.model.errors import InputError
from farcast.model.events import Delivery, Event
from farcast.model.groups import Group, Trial, best_of
from farcast.model.status import JobStatus

if TYPE_CHECKING:
    from farcast.model.clouds import Consent


class GroupHandle:
    """Like a job's handle, it holds no state, and the group does not depend on it."""

    def __init__(self, context: Context, group: Group, *, owner: object) -> None:
        self.id = group.id
        self.group = group
        self._context = context
        self._owner = owner

    def __repr__(self) -> str:
        return f"<farcast {self.group.kind} {self.id}>"

    def status(self, *, refresh: bool = True) -> JobStatus:
        """Its row in `jobs`. With `refresh`, the nodes are asked first, for a few seconds at most."""
        if refresh:
            commands.catch_up_group(self._context, self.id)
        return summaries.status_of(self._context, self.group)

    def trials(self, *, refresh: bool = True) -> list[Trial]:
        if refresh:
            self.status()
        return summaries.trials_of(self._context, self.group)

    def best(self, metric: str | None = None, *, maximize: bool | None = None) -> Trial | None:
        """Of the trials that are known to have succeeded. The defaults are those that the sweep was given."""
        maximize = self.group.maximize if maximize is None else maximize
        return best_of(self.trials(refresh=False), metric or self.group.metric, maximize=maximize)

    def watch(self, timeout: float | None = None, *, pull: bool = True, logs: bool = False) -> Iterator[Trial]:
        """Yields each trial once it has ended, until all have. With `pull`, their outputs are fetched meanwhile.

        With `logs`, the output of a pipeline's steps goes to the client's listener.
        """
        from farcast.controller.groups import watch

        deadline = None if timeout is None else time.monotonic() + timeout
        return watch(self._context, self.group, pull=pull, deadline=deadline, logs=logs)

    def wait(self, timeout: float | None = None, *, pull: bool = True) -> JobStatus:
        """Waits for the end, and fetches the outputs. Raises TimeoutError after `timeout` seconds; the trials go on."""
        for _ in self.watch(timeout, pull=pull):
            pass
        for job in self.jobs() if pull else ():
            job.wait()
        return self.status(refresh=False)

    def events(self, *, follow: bool = False, trial: int | None = None) -> Iterator[Event]:
        """The output of every trial, or of one. A chunk's `node` is its trial's number, or -1 for `setup`."""
        from farcast.controller.groups import output

        self.status()
        return output(self._context, self.group, live=follow, only=trial)

    def cancel(self, *, wait: bool = True, force: bool = False) -> JobStatus:
        """Stops the trials that run, and starts no more."""
        from farcast.workloads import planned

        planned.cancel(self._context, self.id, force=force)
        commands.tell_controllers(self._context)
        return self.wait() if wait else self.status(refresh=False)

    def cancel_trial(self, number: int, *, wait: bool = True) -> Trial:
        """Stops one trial, or keeps it from starting. The others go on. With `wait`, until it has ended."""
        from farcast.workloads.sweeps import steering

        self.status()
        steering.cancel_trial(self._context, self.group, number)
        commands.tell_controllers(self._context)
        if wait and steering.find(self._context, self.group, number).active:
            with contextlib.closing(self.watch(pull=False)) as ended:  # type: ignore[type-var]
                next((trial for trial in ended if trial.number == number), None)
        return steering.find(self._context, self.group, number)

    def pull(self, directory: str | os.PathLike[str] | None = None) -> list[Delivery]:
        """Fetches the outputs of the trials that have ended, also while others run."""
        from farcast.workloads.sweeps.fetching import pull

        self.status()
        deliveries = pull(self._context, self.group, None if directory is None else os.path.expanduser(directory))
        commands.wind_down(self._context, [job.id for job in self.jobs()])
        return deliveries

    def resume(self) -> JobStatus:
        """Delivers what its paused jobs still hold."""
        for job in self.jobs():
            if not job.status().active:
                job.resume()
        return self.status(refresh=False)

    def rerun(
        self,
        *,
        failed: bool = False,
        on: str | None = None,
        cluster: str | None = None,
        setup: bool = False,
        yes: "Consent" = False,
        controller: str | None = None,
        controller_keys: Sequence[str] = (),
    ) -> "GroupHandle":
        """A new sweep or pipeline with this one's files. With `failed`, only what did not succeed runs again."""
        from farcast.workloads.sweeps.launching import rerun

        wanted = commands.controller_for(self._context, controller, controller_keys)
        if self.group.kind == "pipeline":
            from farcast.workloads.pipelines import freezing

            self.status()
            options = freezing.Options(on=on, cluster=cluster, force_setup=setup, yes=yes)
            again = freezing.rerun(self._context, self.group, options, failed=failed)
            commands.started(self._context, again.id, is_watched_over=wanted is not None)
            commands.hand_over(self._context, again.id, wanted, yes)
            return GroupHandle(self._context, again, owner=self._owner)
        if self.group.kind != "sweep":
            raise InputError(f"{self.id} is a suite. Run `farcast suite` again, with `--failed` for its failed tests.")
        self.status()
        again = rerun(self._context, self.group, failed=failed, on=on, cluster=cluster, force_setup=setup, yes=yes)
        commands.submitted(self._context, again.id)
        commands.hand_over(self._context, again.id, wanted, yes)
        return GroupHandle(self._context, again, owner=self._owner)

    def jobs(self) -> list[JobHandle]:
        """Those that run its trials, oldest first."""
        found = reversed(self._context.jobs.of_group(self.id))
        return [JobHandle(self._context, job.id, owner=self._owner) for job in found]
