"""`farcast cp`."""

import click

from farcast.cli import arguments
from farcast.cli.screen import connected, shorten
from farcast.model.units import counted, format_bytes


@click.command("cp")
@click.argument("source", metavar="JOB:PATH", shell_complete=arguments.job_names)
@click.argument("destination", metavar="DEST", type=click.Path(readable=False))
@arguments.node
def command(source: str, destination: str, node: int) -> None:
    """Copy any file or folder from a job that is running or has ended.

    PATH is in the job's workspace, or else in its FARCAST_OUTPUT_DIR, unless it starts with `/` or `~`.
    """
    job, colon, path = source.partition(":")
    if not (job and colon):
        raise click.UsageError(f"`{source}` names no job. Write JOB:PATH, such as `last:checkpoints`.")
    with connected() as (client, screen):
        done = client.job(job).copy(path, destination, node=node)
        screen.say(f"Copied {shorten(done.destination)} ({counted(done.files, 'file')}, {format_bytes(done.bytes)})")
