"""`farcast ssh`."""

import os
import signal

import click

from farcast.cli import arguments
from farcast.cli.screen import connected
from farcast.model.errors import Detached

_HUNG_UP = 129


@click.command("ssh", cls=arguments.WithCommand)
@click.argument("place", required=False, metavar="CLUSTER|JOB [-- COMMAND...]", shell_complete=arguments.cluster_names)
@arguments.node
@click.option("--host", is_flag=True, help="On the node itself, outside the running job and its container.")
@click.option("--config", is_flag=True, help="Print the line for ~/.ssh/config that makes each job an SSH host.")
@click.option("--stdio", is_flag=True, hidden=True)
def command(place: str | None, node: int, host: bool, config: bool, stdio: bool, words: list[str] | None) -> int:
    """Open a shell, or run COMMAND, in the workspace of a job or of a cluster's latest job.

    While the job's script runs, the shell has its variables, its GPUs and its container, and ends with it.
    """
    with connected() as (client, screen):
        if config:
            click.echo(f'Include "{client.ssh_config()}"')
            name = f"{f'node{node}.' if node else ''}{place or 'JOB'}.farcast"
            screen.say(f"Put that line at the top of ~/.ssh/config. Then use {name} with ssh, scp, rsync or an editor.")
            return 0
        if place is None:
            raise click.MissingParameter(param_hint="CLUSTER|JOB", param_type="argument")
        if stdio:
            client.serve_ssh(place)
            return 0
        terminal = os.isatty(0) and os.isatty(1)
        try:
            if (
                not host
                and (status := client.job_at(place).shell(words or (), node=node, terminal=terminal)) is not None
            ):
                return status
        except Detached:
            return _HUNG_UP
        line = client.shell_command(place, words or (), node=node, host=host, terminal=terminal)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the shell would inherit that.
    return os.execvp(line[0], line)
