"""`farcast trials`."""

import sys

import click

from farcast.cli import arguments, trials
from farcast.cli.screen import connected
from farcast.cli.tables import print_json
from farcast.model.groups import ranked


@click.command("trials")
@click.argument("groups", nargs=-1, metavar="[SWEEP...]", shell_complete=arguments.job_names)
@arguments.least
@arguments.most
@arguments.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print one table of all, for pandas or a spreadsheet.")
def command(groups: tuple[str, ...], least: str | None, most: str | None, as_json: bool, as_csv: bool) -> None:
    """List the trials of sweeps, or the tests of suites, with their metrics. With a metric, the best comes first.

    A trial that is running shows what it has last written to $FARCAST_METRICS.
    """
    metric, maximize = arguments.metric(least, most), most is not None
    if as_json and (as_csv or groups[1:]):
        raise click.UsageError("`--json` is for one sweep. `--csv` joins several.")
    with connected(remind=not (as_json or as_csv)) as (client, screen):
        handles = [client.group(group) for group in groups or ["last"]]
        if as_json:
            print_json(ranked(handles[0].trials(), metric, maximize=maximize))
        elif as_csv:
            table = client.trials_csv([handle.id for handle in handles], metric, maximize=maximize)
            sys.stdout.buffer.write(table.encode(errors="replace"))
        else:
            for handle in handles:
                if groups[1:]:
                    screen.say(f"{handle.group.kind.capitalize()} {handle.id} ({handle.group.name})", "note")
                trials.show(screen, handle, handle.trials(), metric, maximize=maximize)
