"""`farcast run`."""

from typing import Any

import click

from farcast.cli import arguments, attached
from farcast.cli.screen import connected
from farcast.model.reading import ArrayError


@click.command("run", cls=arguments.WithCommand)
@arguments.given("[FILE] [KEY=VALUE...] [-- COMMAND...]")
@arguments.launching
@arguments.interactive
def command(
    given: tuple[str, ...],
    words: list[str] | None,
    on: str | None,
    cluster: str | None,
    detach: bool,
    setup: bool,
    format: str | None,
    yes: bool,
    interactive: bool,
) -> int:
    """Run a job, follow it, and bring its outputs back.

    FILE is a job file, or a folder with a farcast.yaml; the default is the current folder. KEY=VALUE overrides a
    setting, as in `nodes=2` or `env.LR=1e-4`. COMMAND replaces `run`, and needs no job file. For a Slurm
    or PBS script, it is the script's arguments.

    The exit status is the job's own, or 2 for bad input, 124 for a timeout, 125 for a failure of the machines and 130
    when cancelled.
    """
    file, overrides = arguments.file_and_overrides(given)
    with connected(remind=True) as (client, screen):
        options: dict[str, Any] = {"on": on, "cluster": cluster, "command": words, "setup": setup, "format": format}
        options["yes"] = arguments.consent(yes)
        try:
            return attached.launch(
                screen, lambda: client.run(file, overrides, interactive=interactive, **options), detach=detach
            )
        except ArrayError:
            if interactive:
                raise
            return attached.launch_sweep(screen, lambda: client.sweep(file, overrides, **options), detach=detach)
