"""`farcast cancel`."""

import click

from farcast.cli import arguments
from farcast.cli.attached import summary
from farcast.cli.screen import connected
from farcast.model.errors import FarcastError


@click.command("cancel")
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=arguments.job_names)
@click.option("--force", is_flag=True, help="Count a job as cancelled even if none of its nodes can be reached.")
@click.option(
    "--trial", "numbers", type=click.IntRange(0), multiple=True, metavar="NUMBER", help="Of a sweep, only this trial."
)
@arguments.yes
def command(jobs: tuple[str, ...], force: bool, numbers: tuple[int, ...], yes: bool) -> int:
    """Stop jobs: SIGTERM, their grace period, then SIGKILL. What they have produced so far is fetched."""
    status = 0
    with connected() as (client, screen):
        if numbers:
            from farcast.cli import trials

            if jobs[1:]:
                raise click.UsageError("`--trial` is for one sweep.")
            sweep = client.group(jobs[0])
            for number in sorted(numbers, reverse=True):  # Or ending one trial would let the next start.
                sweep.cancel_trial(number, wait=False)
            for number in numbers:
                screen.say(trials.line(sweep.cancel_trial(number)))
            return 0
        handles = [client.find(job) for job in jobs]
        # Newest first and before any waiting, or ending one job would let the next in the queue start.
        for handle in sorted(handles, key=lambda handle: -handle.status(refresh=False).created):
            try:
                handle.cancel(wait=False, force=force)
            except FarcastError as error:
                screen.say(f"error: {error}", "bad")
                handles.remove(handle)
                status = error.exit_status
        for handle in handles:
            screen.say(summary(handle.wait(pull=False)))
            handle.wait()
    return status
