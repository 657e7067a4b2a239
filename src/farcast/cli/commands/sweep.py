"""`farcast sweep`."""

import click

from farcast.cli import arguments, attached
from farcast.cli.screen import connected


@click.command("sweep", cls=arguments.WithCommand)
@arguments.given("[FILE] KEY=A,B... [-- COMMAND...]")
@click.option(
    "-j", "--parallel", type=click.IntRange(1), metavar="N", help="Trials at once. Default: as many as the target fits."
)
@arguments.least
@arguments.most
@arguments.launching
@arguments.controller
def command(
    given: tuple[str, ...],
    words: list[str] | None,
    parallel: int | None,
    least: str | None,
    most: str | None,
    on: str | None,
    cluster: str | None,
    detach: bool,
    setup: bool,
    format: str | None,
    yes: bool,
    controller: str | None,
    controller_keys: tuple[str, ...],
) -> int:
    """Run a job once for each combination of values, as in `env.LR=1e-3,1e-4 'env.SEED=range(5)'`.

    The syntax is Hydra's. A trial reports its metrics as a JSON object in the file $FARCAST_METRICS.
    The exit status is 0 if every trial succeeded.
    """
    file, overrides = arguments.file_and_overrides(given)
    metric = arguments.metric(least, most)
    with connected(remind=True) as (client, screen):
        client.connect_ahead(on)
        return attached.launch_group(
            screen,
            lambda: client.sweep(
                file,
                overrides,
                parallel=parallel,
                metric=metric,
                maximize=most is not None,
                on=on,
                cluster=cluster,
                command=words,
                setup=setup,
                format=format,
                yes=arguments.consent(yes),
                controller=controller,
                controller_keys=controller_keys,
            ),
            detach=detach,
        )
