"""Tells the user about a job, unless its first node has. Each event is sent once on each channel."""

import os
from typing import Any

from msgspec.structs import replace

from farcast.lifecycle.context import Context
from farcast.model.errors import FarcastError

_NODE_TIMEOUT = 60


def tell(context: Context, job: str, *, node_will: bool = False) -> None:
    """Sends the event that the job's state stands for. `node_will`: if its node cannot be asked, it sends this one."""
    if not context.home.mentions_notify():
        return
    from farcast.lifecycle.credentials import notify_of
    from farcast.runner.shared import messages

    status, submission = context.jobs.get(job), context.jobs.submission(job)
    settings = submission.job
    if submission.trial_worker and (sweep := context.groups.get(submission.group or "")):
        from farcast.lifecycle.summaries import status_of

        status, settings = status_of(context, sweep), replace(settings, notify=submission.trial_worker.notify)
    event = messages.event_of(status.state)
    told = context.job_file(status.id, f"told-{event}")
    try:
        notify = notify_of(context, settings)
        if notify is None or event is None or event not in notify["when"]:
            return
        os.close(os.open(told, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return
    except (FarcastError, OSError) as error:
        context.warn(f"no message about {job} was sent: {error}")
        return
    channels = messages.channels(notify)
    answer: dict[str, Any] | None = {"channels": channels}
    if not submission.trial_worker:
        answer = ask_first_node(context, job, "claim_message", event=event, channels=channels)
    for channel in answer["channels"] if answer else () if node_will else channels:
        try:
            messages.send(
                notify,
                channel,
                *messages.compose(status.id, status.name, status.state, status.reason, notify["console"]),
            )
        except messages.MessageError as error:
            context.warn(f"{error}. Check `notify` in {context.home.config}.")


def ask_first_node(context: Context, job: str, do: str, **arguments: object) -> dict[str, Any] | None:
    launch = context.jobs.launches(job)[-1]
    try:
        route = context.scheduler(launch.target).route(launch.placements[0].host)
        return context.sessions.ask(
            route, do, may_prompt=False, patience=_NODE_TIMEOUT, folder=launch.folder(0), **arguments
        )
    except FarcastError:
        return None
