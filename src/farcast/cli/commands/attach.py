"""`farcast attach`."""

import click

from farcast.cli import arguments, attached
from farcast.cli.screen import connected


@click.command("attach")
@click.argument("job", default="last", shell_complete=arguments.job_names)
def command(job: str) -> int:
    """Stay with a job as `run` does: show its output, forward its ports, and fetch its outputs.

    A job that was started with -i gets this terminal. Ctrl-] detaches again.
    """
    with connected() as (client, screen):
        return attached.again(screen, client.job(job))
