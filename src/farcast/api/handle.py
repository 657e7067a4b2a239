"""A submitted job."""

import codecs
import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

from farcast.controller import commands
from farcast.controller.scope import Following
from farcast.fleet import rental_of
from farcast.lifecycle.context import Context
from farcast.model.errors import InputError
from farcast.model.events import Delivery, Event, LogChunk, Notice, Step
from farcast.model.status import JobStatus

if TYPE_CHECKING:
    from farcast.lifecycle.access.ports import Forwarding
    from farcast.lifecycle.journals.excerpts import Log
    from farcast.model.clouds import Consent, Spend
    from farcast.model.differences import Difference
    from farcast.model.environments import Versions
    from farcast.model.failures import Failure
    from farcast.model.history import Artifact, History
    from farcast.model.usage import NodeUsage


class JobHandle:
    """It holds no state but the id, and the job does not depend on it. `Client.job` gives another at any time."""

    def __init__(self, context: Context, id: str, *, owner: object) -> None:
        self.id = id
        self._context = context
        self._owner = owner  # Its connections close when it is dropped.

    def __repr__(self) -> str:
        return f"<farcast job {self.id}>"

    @property
    def by_hand(self) -> bool:
        """Whether it was only made ready, for the user to give to the scheduler."""
        return self._context.jobs.latest_launch(self.id).by_hand

    def status(self, *, refresh: bool = True) -> JobStatus:
        """With `refresh`, the nodes are asked first, for a few seconds at most."""
        if refresh:
            commands.catch_up_job(self._context, self.id)
        return self._context.jobs.get(self.id)

    def wait(self, timeout: float | None = None, *, pull: bool = True) -> JobStatus:
        """Waits for the end, and fetches the outputs. Raises TimeoutError after `timeout` seconds; the job goes on."""
        status = self._context.jobs.get(self.id)
        if status.active or self._context.jobs.record(self.id).controller:
            deadline = None if timeout is None else time.monotonic() + timeout
            for event in commands.follow(self._context, self.id, Following(logs=False, drives=True), deadline):
                self._context.listener(event)
        if status.active or (pull and status.outputs == "waiting"):
            from farcast.lifecycle.finalize import finalize

            finalize(self._context, self.id, fetch=pull)
        commands.wind_down(self._context, [self.id])
        for warning in self.warnings() if pull else ():
            self._context.warn_once(f"{warning}.")
        return self._context.jobs.get(self.id)

    def warnings(self) -> list[str]:
        """Sentences about an ended job's outputs that matched nothing, were left out or are lost."""
        return list(self._context.jobs.record(self.id).warnings)

    def events(
        self, *, follow: bool = False, node: int | None = None, tail: int | None = None, drive: bool = False
    ) -> Iterator[Event]:
        """The job's output as bytes, with its steps and notices, each node's in order. `follow` goes on to the end.

        With `drive` too, a script that is to run on the client runs here, as it does in `wait`.
        """
        if follow:
            return commands.follow(self._context, self.id, Following(node=node, tail=tail, drives=drive))
        from farcast.lifecycle.journals import logs

        if (record := self._context.jobs.record(self.id)).controller and record.launch.released:
            self._context.warn(f"the controller {record.controller} has this log, and hands it over when it ends.")
        if not record.launch.submitted:
            self.status()
        return logs.read(self._context, self._context.jobs.launches(self.id), node, tail)

    def attach(self) -> Generator[Event, None, None]:
        """Yields the job's events from its start to its end, and meanwhile forwards its `ports`.

        An interactive job gets this process's standard input, and its terminal prints on standard output. Raises
        Detached when the user leaves that, or another client attaches. Closing the generator detaches too.
        """
        submission, events = self._context.jobs.submission(self.id), self.events(follow=True, drive=True)
        if submission.interactive or submission.job.ports:
            from farcast.lifecycle.access.attaching import attached

            events = attached(self._context, self.id, events)
        yield from events

    @property
    def ports(self) -> tuple[str, ...]:
        """As its file names them."""
        return self._context.jobs.submission(self.id).job.ports

    @property
    def has_terminal(self) -> bool:
        """Whether its script was given a terminal, which `attach` joins to this process's."""
        return self._context.jobs.submission(self.id).window is not None

    def forward(self, ports: Sequence[str | int] = (), *, node: int = 0, or_any: bool = False) -> "Forwarding":
        """Makes these ports of a node, or else the job's own, reachable on this machine until the result is closed.

        It waits for a queued job to start. A port that is taken here raises InputError, unless `or_any`.
        """
        from farcast.lifecycle.access import links
        from farcast.lifecycle.access.ports import Forwarding
        from farcast.model.ports import pairs_of

        wanted = list(map(str, ports)) or self.ports
        if not pairs_of(wanted):
            raise InputError(f"job {self.id} has no `ports`. Name one, as in `farcast forward {self.id} 6006`.")
        link = links.NodeLink(self._context, self.id, node)
        if self.status().state == "queued":
            self._context.listener(Notice(f"Waiting for job {self.id} to start"))
            with contextlib.closing(commands.follow(self._context, self.id, Following(node=node))) as events:  # type: ignore[type-var]
                next((event for event in events if isinstance(event, Step) and event.step == "started"), None)
        if not (status := self._context.jobs.get(self.id)).active:
            raise InputError(f"job {self.id} has ended ({status.state}), so nothing of it listens. Run it again.")
        forwarding = Forwarding(self._context, self.id, link)
        forwarding.open(wanted, or_any=or_any)
        return forwarding

    def shell(self, command: Sequence[str] = (), *, node: int = 0, terminal: bool = False) -> int | None:
        """Runs a shell or a command beside the job's script, on this process's standard input and output.

        It has the job's variables, GPUs and container, and ends with the job. Returns its exit status, or None if the
        script is not running; `Client.shell_command` then opens the workspace.
        """
        from farcast.lifecycle.access import shell
        from farcast.lifecycle.shells import as_line

        if self.status().state not in ("starting", "running"):
            return None
        return shell.run(self._context, self.id, node, as_line(command) or None, terminal=terminal)

    def logs(self, *, follow: bool = False, node: int | None = None, tail: int | None = None) -> Iterator[str]:
        """Lines of stdout and stderr with their line ends. With several nodes, each starts with `[rank] `."""
        prefix = "[{}] " if node is None and self._context.jobs.get(self.id).nodes > 1 else ""
        streams: dict[tuple[int, str], tuple[codecs.IncrementalDecoder, list[str]]] = {}
        for event in self.events(follow=follow, node=node, tail=tail):
            if isinstance(event, Notice):
                self._context.listener(event)
            elif isinstance(event, LogChunk):
                fresh = (codecs.getincrementaldecoder("utf-8")("replace"), list[str]())
                decoder, held = streams.setdefault((event.node, event.stream), fresh)
                *lines, rest = decoder.decode(event.data).split("\n")
                for line in lines:
                    yield f"{prefix.format(event.node)}{''.join(held)}{line}\n"
                    held.clear()
                held.append(rest)
        for (rank, _), (decoder, held) in streams.items():
            if rest := "".join(held) + decoder.decode(b"", True):
                yield prefix.format(rank) + rest

    def log(self, node: int = 0, attempt: int | None = None, *, trial: int | None = None) -> "Log":
        """One node's log, to page through and search at any length. By default, that of the latest attempt."""
        from farcast.lifecycle.journals.excerpts import Log

        return Log(self._context, self.id, node, attempt, trial)

    def history(self, *, refresh: bool = True) -> "History":
        """Its stages, its attempts, and what it has used of each node. With `refresh`, the nodes are asked first."""
        from farcast.lifecycle.journals.history import history

        return history(self._context, self.id, refresh=refresh)

    def versions(self) -> "Versions | None":
        """The Python and the packages that it ran with. None until it has an environment of Farcast's."""
        return self.history().versions if self._context.jobs.submission(self.id).environment else None

    def cost(self) -> "Spend | None":
        """An estimate. None if nothing was rented for it."""
        from farcast.fleet.spending import of_job

        rentals = (rental_of(launch.target) for launch in self._context.jobs.launches(self.id))
        return of_job(self._context.fleet, self.id, filter(None, rentals))

    def file(self) -> str:
        """The native job file that it runs, with every override applied and without the credentials of URLs."""
        from farcast.formats.writer import native_text
        from farcast.model.transfers import without_credentials

        return native_text([without_credentials(self._context.jobs.submission(self.id).job)])

    def artifacts(self) -> "list[Artifact]":
        """Its output files, whether they have been delivered or are still on its nodes."""
        from farcast.lifecycle.artifacts import listing

        return listing(self._context, self.id)

    def open_artifact(self, key: str) -> "tuple[Artifact, Iterator[bytes]]":
        from farcast.lifecycle.artifacts import open_artifact

        return open_artifact(self._context, self.id, key)

    def copy(self, path: str, destination: str | os.PathLike[str], *, node: int = 0) -> Delivery:
        """Copies any file or folder of the job. A relative `path` is in its workspace or its FARCAST_OUTPUT_DIR."""
        from farcast.lifecycle.copies import copy

        if path.startswith("/"):
            self.status()
        return copy(self._context, self.id, path, os.path.expanduser(destination), node)

    def diff(self, other: "JobHandle") -> "Difference":
        """The settings, package versions and submitted files in which the `other` job differs from this one."""
        from farcast.lifecycle.differences import compare

        return compare(self._context, self.id, other.id)

    def usage(self) -> "list[NodeUsage]":
        """The latest sample of each node's CPUs, memory and GPUs."""
        from farcast.lifecycle.usage import of_jobs

        return of_jobs(self._context, [self.id])

    def failure(self) -> "Failure | None":
        """Of a job that is known to have failed: the node that failed first, its error, and the likely remedy."""
        from farcast.lifecycle.failures import failure

        return failure(self._context, self.id)

    def cancel(self, *, wait: bool = True, force: bool = False) -> JobStatus:
        """Stops the job; with `wait`, until its processes are gone and its outputs are fetched.

        Raises UnreachableError if no node could be told. It then stays to be cancelled by the next call that reaches
        one. With `force` it counts as cancelled even so.
        """
        from farcast.lifecycle.cancel import cancel

        cancel(self._context, self.id, force=force)
        commands.tell_controllers(self._context)
        return self.wait() if wait else self._context.jobs.get(self.id)

    def pull(self, directory: str | os.PathLike[str] | None = None) -> list[Delivery]:
        """Fetches the outputs to where the job says, or all under `directory`. Files that are there are skipped."""
        from farcast.lifecycle.finalize import pull

        if (status := self.status()).active:
            detail = f" as far as is known ({status.unreachable})" if status.unreachable else ""
            raise InputError(f"job {self.id} is {status.state}{detail}. `farcast wait {self.id}` fetches at its end.")
        folder = None if directory is None else os.path.expanduser(directory)
        for warning in self.warnings() if status.outputs != "lost" else ():
            self._context.warn_once(f"{warning}.")
        deliveries = pull(self._context, self.id, folder)
        commands.wind_down(self._context, [self.id])
        return deliveries

    def resume(self) -> JobStatus:
        """Delivers what a paused job still holds. If that fails again, it raises and the job stays paused."""
        if (status := self.status()).active or status.outputs == "waiting":
            self.pull()
        return self._context.jobs.get(self.id)

    def attend(self) -> Callable[[], None]:
        """This process will fetch the outputs, so the job pauses if it dies first. Calling the result undoes that."""
        from farcast.lifecycle.actions.attend import Attendant

        return Attendant(self._context, self.id).leave

    def rerun(
        self,
        overrides: Sequence[str] = (),
        *,
        command: Sequence[str] | None = None,
        continuing: bool = False,
        interactive: bool = False,
        on: str | None = None,
        cluster: str | None = None,
        setup: bool = False,
        yes: "Consent" = False,
        controller: str | None = None,
        controller_keys: Sequence[str] = (),
    ) -> "JobHandle":
        """A new job with this one's settings and files, whatever has been edited since.

        `overrides` are `key=value` in the keys of a native file, and `command` replaces `run`. With `continuing`, the
        new job finds this one's outputs where this one wrote them.
        """
        from farcast.api.sources import changed
        from farcast.lifecycle import reruns

        job, secrets = changed(reruns.earlier_job(self._context, self.id), overrides, command, self._context)
        wanted = commands.controller_for(self._context, controller, controller_keys)
        again = reruns.rerun(
            self._context,
            self.id,
            job,
            secrets,
            continuing=continuing,
            interactive=interactive,
            on=on,
            cluster=cluster,
            force_setup=setup,
            yes=yes,
        )
        commands.hand_over(self._context, commands.submitted(self._context, again), wanted, yes)
        return JobHandle(self._context, again, owner=self._owner)
