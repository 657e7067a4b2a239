"""`farcast run`."""

from typing import Any

import click

from farcast.cli import arguments, attached
from farcast.cli.screen import connected
from farcast.model.reading import ArrayError, PipelineError


@click.command("run", cls=arguments.WithCommand)
@arguments.given("[FILE] [KEY=VALUE...] [-- COMMAND...]")
@click.option(
    "--after",
    multiple=True,
    metavar="JOB",
    shell_complete=arguments.job_names,
    help="Start once this job, sweep or pipeline has succeeded. May be repeated.",
)
@arguments.launching
@arguments.interactive
@arguments.controller
def command(
    given: tuple[str, ...],
    words: list[str] | None,
    after: tuple[str, ...],
    on: str | None,
    cluster: str | None,
    detach: bool,
    setup: bool,
    format: str | None,
    yes: bool,
    interactive: bool,
    controller: str | None,
    controller_keys: tuple[str, ...],
) -> int:
    """Run a job or a pipeline, follow it, and bring its outputs back.

    FILE is a job file, or a folder with a farcast.yaml; the default is the current folder. KEY=VALUE overrides a
    setting, as in `nodes=2` or `env.LR=1e-4`. COMMAND replaces `run`, and needs no job file. For a Slurm
    or PBS script, it is the script's arguments.

    The exit status is the job's own, or 2 for bad input, 124 for a timeout, 125 for a failure of the machines and 130
    when cancelled.
    """
    file, overrides = arguments.file_and_overrides(given)
    with connected(remind=True) as (client, screen):
        client.connect_ahead(on)
        options: dict[str, Any] = {"on": on, "cluster": cluster, "command": words, "setup": setup, "format": format}
        options |= {"yes": arguments.consent(yes), "controller": controller, "controller_keys": controller_keys}
        try:
            if not after:
                return attached.launch(
                    screen, lambda: client.run(file, overrides, interactive=interactive, **options), detach=detach
                )
        except (ArrayError, PipelineError) as error:
            if interactive:
                raise
            if isinstance(error, ArrayError):
                return attached.launch_group(screen, lambda: client.sweep(file, overrides, **options), detach=detach)
        if interactive:
            raise click.UsageError("`-i` is for a job that starts now. Leave out `--after`.")
        options["after"] = after
        return attached.launch_group(screen, lambda: client.pipeline(file, overrides, **options), detach=detach)
