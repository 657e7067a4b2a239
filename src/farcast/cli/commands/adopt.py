"""`farcast adopt`."""

import click

from farcast.cli import arguments
from farcast.cli.screen import connected


@click.command("adopt")
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@click.option("--on", required=True, metavar="TARGET", shell_complete=arguments.target_names, help="Where they are.")
def command(jobs: tuple[str, ...], on: str) -> None:
    """Take over jobs or sweeps that `jobs --on TARGET` lists, to follow, cancel and fetch them from here.

    Their outputs will go to farcast-outputs in the current folder.
    """
    with connected() as (client, screen):
        statuses = [handle.status(refresh=False) for handle in client.adopt(jobs, on=on)]
        for status in statuses:
            screen.say(f"Adopted {status.id} ({status.name}): {status.state.replace('_', ' ')}")
        screen.say(f"Next: farcast wait {' '.join(status.id for status in statuses)}", "note")
