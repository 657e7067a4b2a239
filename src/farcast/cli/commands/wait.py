"""`farcast wait`."""

import time

import click

from farcast.api.handle import JobHandle
from farcast.cli import arguments
from farcast.cli.attached import explain, sum_up
from farcast.cli.screen import connected
from farcast.model.errors import FarcastError

_TIMED_OUT = 124


@click.command("wait")
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=arguments.job_names)
@click.option("--timeout", type=arguments.duration, help="Give up after this long, with status 124. The jobs go on.")
def command(jobs: tuple[str, ...], timeout: float | None) -> int:
    """Wait for jobs to end, and fetch their outputs. The exit status is that of the first that did not succeed."""
    deadline = None if timeout is None else time.monotonic() + timeout
    statuses = []
    with connected() as (client, screen):
        for handle in [client.find(job) for job in jobs]:
            try:
                # A group's first jobs must not hold their machines until its last has ended.
                left = deadline and max(0.5, deadline - time.monotonic())
                status = handle.wait(left, pull=not isinstance(handle, JobHandle))
                sum_up(screen, handle.wait() if status.state == "paused" else status)  # Fetching ends a pause.
                statuses.append(handle.wait().exit_status)
                if isinstance(handle, JobHandle):
                    explain(screen, handle, was_shown=False)
            except TimeoutError as error:
                screen.say(f"Gave up waiting: {error}")
                statuses.append(_TIMED_OUT)
            except FarcastError as error:
                screen.say(f"error: {error}", "bad")
                statuses.append(error.exit_status)
    return next(filter(None, statuses), 0)
