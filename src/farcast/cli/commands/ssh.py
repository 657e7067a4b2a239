"""`farcast ssh`."""

import os
import signal

import click

from farcast.cli import arguments
from farcast.cli.screen import connected


@click.command("ssh", cls=arguments.WithCommand)
@click.argument("place", metavar="CLUSTER|JOB [-- COMMAND...]", shell_complete=arguments.cluster_names)
@arguments.node
@click.option("--host", is_flag=True, help="On the node itself, though the job is running in a container.")
def command(place: str, node: int, host: bool, words: list[str] | None) -> None:
    """Open a shell, or run COMMAND, in the workspace of a job or of a cluster's latest job."""
    with connected() as (client, _):
        line = client.shell_command(place, words or (), node=node, host=host, terminal=os.isatty(0) and os.isatty(1))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the shell would inherit that.
    os.execvp(line[0], line)
