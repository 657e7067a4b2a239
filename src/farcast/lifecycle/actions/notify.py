"""Tells the user about a job, unless its first node has. Each event is sent once on each channel."""

import contextlib
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.observations import Notified
from farcast.model.errors import FarcastError

if TYPE_CHECKING:
    from farcast.transport.agent import AgentClient

_NODE_TIMEOUT = 60


def notify(context: NodeContext, job: str, *, node_will: bool = False) -> None:
    """Sends the message for the job's state. With `node_will`, a first node that cannot be asked sends it itself."""
    if not context.home.mentions_notify():
        return
    from farcast.lifecycle.credentials import notify_of
    from farcast.runner.shared import messages

    status, submission = context.jobs.get(job), context.jobs.submission(job)
    settings, holder = submission.job, job
    if submission.trial_worker and (sweep := context.groups.get(submission.group or "")):
        from farcast.lifecycle.summaries import status_of

        status, settings = status_of(context, sweep), replace(settings, notify=submission.trial_worker.notify)
        holder = context.jobs.of_group(sweep.id)[-1].id
    event = messages.event_of(status.state)
    try:
        wanted = notify_of(context.home, context.secrets.get, settings)
        if wanted is None or event is None or event not in wanted["when"]:
            return
        if not writer.apply(context.jobs, holder, Notified(event)).changed:
            return
    except (FarcastError, OSError) as error:
        context.warn(f"no message about {job} was sent: {error}")
        return
    channels = messages.channels(wanted)
    if not submission.trial_worker:
        try:
            agent, folder = _first_node(context, job)
            channels = agent.claim_message(folder=folder, event=event, channels=channels)
        except FarcastError:
            channels = [] if node_will else channels
    for channel in channels:
        try:
            messages.send(
                wanted,
                channel,
                *messages.compose(status.id, status.name, status.state, status.reason, wanted["console"]),
            )
        except messages.MessageError as error:
            context.warn(f"{error}. Check `notify` in {context.home.config}.")


def tell_attendance(context: NodeContext, job: str, *, present: bool) -> bool:
    """Tells the first node whether a command means to fetch the outputs. Returns whether that node has the job."""
    with contextlib.suppress(FarcastError):
        agent, folder = _first_node(context, job)
        return agent.attend(folder=folder, present=present)
    return False


def _first_node(context: NodeContext, job: str) -> "tuple[AgentClient, str]":
    launch = context.jobs.latest_launch(job)
    return context.agent(context.route(launch, 0), may_prompt=False, timeout=_NODE_TIMEOUT), launch.folder(0)
