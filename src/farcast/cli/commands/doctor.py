"""`farcast doctor`."""

import click

from farcast.cli import arguments
from farcast.cli.screen import connected
from farcast.cli.tables import print_json, print_table
from farcast.model.errors import InfrastructureError


@click.command("doctor")
@click.argument("targets", nargs=-1, metavar="[TARGET...]", shell_complete=arguments.target_names)
@click.option(
    "--test", is_flag=True, help="Rent a cloud's cheapest machine, run a job, and see the machine end itself."
)
@click.option("--on", metavar="CLOUD", help="The cloud to test.", shell_complete=arguments.target_names)
@arguments.yes
@arguments.as_json
def command(targets: tuple[str, ...], test: bool, on: str | None, yes: bool, as_json: bool) -> int:
    """Check this machine and the targets, and show what each has. The exit status is 125 if any has an error."""
    if test != bool(on) or (test and targets):
        raise click.UsageError("write `farcast doctor --test --on CLOUD`, or `farcast doctor TARGET` to rent nothing.")
    with connected() as (client, _):
        findings = client.test_cloud(on, yes=arguments.consent(yes)) if on else client.doctor(targets)
    if as_json:
        print_json(findings)
    else:
        print_table((), [(finding.level, finding.subject, finding.message) for finding in findings])
    return InfrastructureError.exit_status if any(finding.level == "error" for finding in findings) else 0
