"""What a command that stays with a job does besides following it: it forwards its ports, and lends it the terminal."""

import contextlib
import threading
from collections.abc import Generator, Iterator

from farcast.lifecycle.access.links import NodeLink
from farcast.lifecycle.access.ports import Forwarding
from farcast.lifecycle.access.terminal import Terminal
from farcast.lifecycle.nodes import NodeContext
from farcast.model.backoff import Backoff
from farcast.model.errors import FarcastError
from farcast.model.events import Event, Notice, Step

_MOST_NAMED = 10


def attached(context: NodeContext, job: str, events: Iterator[Event]) -> Generator[Event, None, None]:
    """Passes on the `events` of a follower that starts at the beginning of the job's log."""
    submission, status, over = context.jobs.submission(job), context.jobs.get(job), threading.Event()
    link, ports = NodeLink(context, job), submission.job.ports
    forwarding = Forwarding(context, job, link)

    def forward() -> None:
        for pause in Backoff(0.2, 5).pauses():
            with contextlib.suppress(FarcastError):  # The follower says when the node cannot be reached.
                forwarding.open(ports, or_any=True)
                break
            if over.wait(pause):
                return
        if over.is_set():
            forwarding.close()
            return
        for port in forwarding.ports[:_MOST_NAMED]:
            context.listener(Notice(f"Port {port.remote}: {port.url}"))

    with contextlib.ExitStack() as leaving:
        leaving.enter_context(forwarding)
        leaving.callback(over.set)
        if submission.interactive and status.active:
            terminal = Terminal(link, is_terminal=bool(submission.window), replays=status.state == "running")
            events = leaving.enter_context(contextlib.closing(terminal.among(events)))  # type: ignore[type-var]
        is_due = bool(ports) and status.active
        for event in events:
            if is_due and isinstance(event, Step) and event.node == 0 and event.step == "started":
                is_due = False
                threading.Thread(target=forward, daemon=True).start()
            yield event
