"""`farcast doctor`."""

import click

from farcast.cli import arguments
from farcast.cli.screen import connected
from farcast.cli.tables import print_json, print_table
from farcast.model.errors import InfrastructureError


@click.command("doctor")
@click.argument("targets", nargs=-1, metavar="[TARGET...]", shell_complete=arguments.target_names)
@click.option("--test", is_flag=True, help="Run a short job there. On a cloud, this rents its cheapest machine.")
@click.option("--on", metavar="TARGET", help="The target or cloud to test.", shell_complete=arguments.target_names)
@arguments.yes
@arguments.as_json
def command(targets: tuple[str, ...], test: bool, on: str | None, yes: bool, as_json: bool) -> int:
    """Check this machine and the targets, and show what each has. The exit status is 125 if any has an error.

    With --test, KEY=VALUE changes the job on a target of your own, as in `resources.gpus=1` or `slurm.account=NAME`.
    """
    usage = click.UsageError("write `farcast doctor --test --on TARGET`, or `farcast doctor TARGET` to run nothing.")
    if test != bool(on) or (test and not all("=" in word for word in targets)):
        raise usage
    with connected() as (client, screen):
        screen.deliveries = False  # The test's outputs go to a temporary folder.
        if on is None:
            findings = client.doctor(targets)
        elif not client.is_cloud(on):
            arguments.confirm(f"Run a job of about a minute on up to two nodes of {on}?", yes=yes)
            findings = client.test_target(on, targets)
        elif targets:
            raise usage
        else:
            findings = client.test_cloud(on, yes=arguments.consent(yes))
    if as_json:
        print_json(findings)
    else:
        print_table((), [(finding.level, finding.subject, finding.message) for finding in findings])
    return InfrastructureError.exit_status if any(finding.level == "error" for finding in findings) else 0
