"""`farcast gc`."""

import click

from farcast.cli import arguments
from farcast.cli.screen import connected
from farcast.cli.tables import print_json
from farcast.model.errors import InfrastructureError
from farcast.model.units import counted, format_bytes


@click.command("gc")
@click.option("--older-than", type=arguments.duration, default="7d", show_default=True, help="Since the job ended.")
@click.option("--replaced", is_flag=True, help="Also jobs whose fetched outputs a later job has overwritten.")
@click.option("--force", is_flag=True, help="Also jobs with unfetched outputs or silent nodes, and their pods.")
@click.option("--disks", is_flag=True, help="Also persistent disks that no cluster has.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@arguments.yes
@arguments.as_json
def command(
    older_than: float, replaced: bool, force: bool, disks: bool, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Delete old jobs with their logs and snapshots, here and on their nodes. Fetched outputs and workspaces stay.

    It also searches the clouds for what Farcast rented for you and has lost track of. The exit status is 125 if a
    cloud or a region could not be searched.
    """
    with connected() as (client, screen):
        found = client.search_clouds(force=force, disks=disks)
        strays = found.doomed
        for stray, reason in found.kept.items():
            screen.say(f"Keeping {stray}: {reason}.")
        if listed := ", ".join(map(str, strays)):
            if not dry_run:
                arguments.confirm(f"Delete {listed}, with all that is on them?", yes=yes)
                client.delete_strays(strays)
            screen.say(f"{'Would delete' if dry_run else 'Deleted'} {listed}.")
        swept = client.gc(older_than, force=force, replaced=replaced, dry_run=True)
        for job, reason in swept.kept.items():
            screen.say(f"Keeping {job}: {reason}.")
        if swept.destroyed_outputs:
            screen.say(
                f"warning: this destroys the only copy of the outputs of {', '.join(swept.destroyed_outputs)}.",
                "warning",
            )
        amount = f"{counted(len(swept.jobs), 'job')} ({format_bytes(swept.bytes)})"
        if not (swept.jobs or swept.bytes):
            screen.say("Nothing else to delete." if strays else "Nothing to delete.")
        elif dry_run:
            screen.say(f"Would delete {amount}.")
        else:
            arguments.confirm(f"Delete {amount}?", yes=yes)
            swept = client.gc(older_than, force=force, replaced=replaced, only={*swept.jobs, *swept.kept})
            screen.say(f"Deleted {counted(len(swept.jobs), 'job')} ({format_bytes(swept.bytes)}).")
    if as_json:
        print_json(swept)
    if found.unread:
        lines = [f"{place}: {why}" for place, why in found.unread.items()]
        raise InfrastructureError(
            "\n  ".join(["these could not be searched, so machines may still bill there.", *lines])
        )
