"""`farcast forward`."""

import click

from farcast.cli import arguments
from farcast.cli.attached import sum_up
from farcast.cli.screen import connected


@click.command("forward")
@click.argument("job", shell_complete=arguments.job_names)
@click.argument("ports", nargs=-1, metavar="[PORT...]")
@arguments.node
def command(job: str, ports: tuple[str, ...], node: int) -> None:
    """Make a running job's ports reachable on this machine, until it ends. Ctrl-C leaves it running.

    PORT is a port, LOCAL:NODE, or a range such as 8000-8010. The default is the job's own `ports`.
    """
    with connected() as (client, screen):
        handle = client.job(job)
        with handle.forward(ports, node=node) as forwarding:
            for port in forwarding.ports:
                click.echo(f"{port.remote}  {port.url}")
            sum_up(screen, handle.wait(pull=False))
